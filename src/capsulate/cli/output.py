"""Results on standard output, with users' text kept as text."""

import json
from collections.abc import Iterable, Sequence

from capsulate.console import printable
from capsulate.markup import terminal_table


def say(line: object = "") -> None:
    print(printable(line))


def say_json(value: object) -> None:
    print(json.dumps(value))


def say_table(rows: Iterable[Sequence[object]], text_columns: int = 1) -> None:
    """Print a line for each row. The first `text_columns` are aligned to the left, and the rest to the right."""
    print(terminal_table(list(rows), text_columns))

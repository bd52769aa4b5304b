"""Results on standard output, with users' text kept as text."""

import json
from collections.abc import Iterable, Sequence

from rich.cells import cell_len

from capsulate.console import printable


def say(line: object = "") -> None:
    print(printable(line))


def say_json(value: object) -> None:
    print(json.dumps(value))


def say_table(rows: Iterable[Sequence[object]], text_columns: int = 1) -> None:
    """The first `text_columns` are aligned to the left, and the rest to the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        gaps = (" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        aligned = (
            cell + gap if i < text_columns else gap + cell for i, (cell, gap) in enumerate(zip(row, gaps, strict=True))
        )
        print("  ".join(aligned).rstrip())

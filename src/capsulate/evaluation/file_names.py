"""Other names for a file whose own name is taken."""

import os
from collections.abc import Iterator
from itertools import count
from pathlib import Path

_LONGEST_STEM = 200  # In bytes. File systems allow 255, which leaves room for a number and a suffix.


def numbered_paths(path: Path) -> Iterator[Path]:
    """Yield `table.tex`, `table-2.tex`, `table-3.tex` and so on, without end."""
    yield path
    for number in count(2):
        yield path.with_name(f"{shortened(path.stem)}-{number}{path.suffix}")


def shortened(stem: str) -> str:
    """Return as much of a file's stem as is sure to fit in a name."""
    stem = stem[:_LONGEST_STEM]
    while len(os.fsencode(stem)) > _LONGEST_STEM:
        stem = stem[:-1]
    return stem

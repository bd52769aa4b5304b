"""The rows of a table in a file, and where among them the header is. Text files and workbooks share these rules."""

import datetime
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from capsulate.errors import CapsulateError

LEAST_PIXELS = 64  # of an image that stands in the table itself
HEAD_ROWS = 50

_FORMULA_GUARD = re.compile(r"^'(?=[=+@-])")


class NoLabelsError(CapsulateError):
    """A file that is no table of labelled images, and so may be passed over in a folder."""


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return _FORMULA_GUARD.sub("", self.cells[column]) if column < len(self.cells) else ""


class Grid(NamedTuple):
    """One way to cut a file into cells: under one separator, or one sheet of a workbook."""

    head: list[Row]
    """The first few rows that hold anything."""
    rows: Callable[[], Iterator[Row]]
    may_have_title: bool = True
    """Whether a header may lie below the first row. Where spaces separate, any sentence might pass for one."""


@dataclass(frozen=True)
class Sheet:
    headings: list[str]
    """Without a header, the numbers from 1."""
    head: list[Row]
    """The first few rows under the header."""
    rows: Callable[[], Iterator[Row]]


def sheet_under_header(grids: Sequence[Grid], is_header: Callable[[list[str]], bool]) -> Sheet | None:
    """Return the first grid in which a header appears. What lies above that is a title."""
    for grid in grids:
        for row in grid.head if grid.may_have_title else grid.head[:1]:
            if is_header(row.cells):
                return _sheet(grid, row, row.cells)
    return None


def sheet_of_images(grids: Sequence[Grid], image_column: Callable[[list[str]], int | None]) -> Sheet | None:
    """Return the first grid in which a row has an image. The row above it may be a header."""
    for grid in grids:
        for place, row in enumerate(grid.head):
            column = image_column(row.cells) if len(row.cells) > 1 else None
            if column is None:
                continue
            above = [other for other in grid.head[:place] if _could_be_header(other.cells, row.cells, column)]
            if above:
                return _sheet(grid, above[-1], above[-1].cells)
            width = max(len(other.cells) for other in grid.head[place:])
            first = next(other for other in grid.head if other is row or _is_like(other, row, column))
            return _sheet(grid, Row(first.line - 1, []), [str(number + 1) for number in range(width)])
    return None


def row_of(line: int, cells: list[str]) -> Row | None:
    """Return the row without spaces round its cells or empty cells at its end, or None if nothing is left."""
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return Row(line, cells) if cells else None


def cell_text(value: object) -> str:
    """Return a value of a workbook or a data frame as a CSV file would have it."""
    if isinstance(value, float) and value.is_integer():
        return f"{value:.0f}"
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return str(value)


def _sheet(grid: Grid, header: Row, headings: list[str]) -> Sheet:
    def is_data(row: Row) -> bool:
        return row.line > header.line and row.cells != header.cells

    return Sheet(headings, list(filter(is_data, grid.head)), lambda: filter(is_data, grid.rows()))


def _could_be_header(cells: list[str], below: list[str], column: int) -> bool:
    """Return False for a row whose file is missing. A header of pixels has numbers too."""
    return len(cells) >= len(below) and (len(below) >= LEAST_PIXELS or not _is_id(cells[column]))


def _is_like(row: Row, other: Row, column: int) -> bool:
    return len(row.cells) == len(other.cells) and _is_id(row.cells[column])


def _is_id(cell: str) -> bool:
    return any(map(str.isdigit, cell))

"""The rows of a text table, as spreadsheets save it and people type it."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from capsulate.data.paths import is_image_name
from capsulate.errors import CapsulateError

TABLE_SUFFIXES = ".csv", ".tsv", ".txt"
LEAST_PIXELS = 64  # of an image that stands in the table itself

_SEPARATORS = ",;\t| "
_HEAD_ROWS, _HEAD_CHARACTERS = 50, 2**23
_FORMULA_GUARD = re.compile(r"^'(?=[=+@-])")


class NoLabelsError(CapsulateError):
    """A file that is no table of labelled images, and so may be passed over in a folder."""


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return _FORMULA_GUARD.sub("", self.cells[column]) if column < len(self.cells) else ""


@dataclass(frozen=True)
class Sheet:
    file: Path
    headings: list[str]
    """Without a header, the numbers from 1."""
    head: list[Row]
    """The first few rows under the header."""
    rows: Callable[[], Iterator[Row]]


def open_sheet(
    file: Path, is_header: Callable[[list[str]], bool], image_column: Callable[[list[str]], int | None]
) -> Sheet:
    """The separator is the one under which a header appears, or else a row with an image. Above those is a title."""
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise CapsulateError(f"{file} is not UTF-8 text. Save it as CSV UTF-8.") from error

    def sheet(separator: str, header: Row, headings: list[str]) -> Sheet:
        def is_data(row: Row) -> bool:
            return row.line > header.line and row.cells != header.cells

        head = list(filter(is_data, heads[separator]))
        return Sheet(file, headings, head, lambda: filter(is_data, _rows(file, text, separator)))

    heads = {each: list(islice(_rows(file, text[:_HEAD_CHARACTERS], each, True), _HEAD_ROWS)) for each in _SEPARATORS}
    for separator, head in heads.items():
        for row in head[: 1 if separator == " " else None]:  # or any sentence might be a header
            if is_header(row.cells):
                return sheet(separator, row, row.cells)
    for separator, head in heads.items():
        for place, row in enumerate(head):
            if len(row.cells) > 1 and (column := image_column(row.cells)) is not None:
                above = [each for each in head[:place] if _could_be_header(each.cells, row.cells, column)]
                if above:
                    return sheet(separator, above[-1], above[-1].cells)
                width = max(len(each.cells) for each in head[place:])
                first = next(each for each in head if each is row or _is_like(each, row, column))
                return sheet(separator, Row(first.line - 1, []), [str(number + 1) for number in range(width)])
    raise NoLabelsError(f"{file} has no header with the columns path and label. Name two of its columns so.")


def _could_be_header(cells: list[str], below: list[str], column: int) -> bool:
    """Not a row whose file is missing. A header of pixels has numbers too."""
    return len(cells) >= len(below) and (len(below) >= LEAST_PIXELS or not _is_id(cells[column]))


def _is_like(row: Row, other: Row, column: int) -> bool:
    return len(row.cells) == len(other.cells) and _is_id(row.cells[column])


def _is_id(cell: str) -> bool:
    return any(map(str.isdigit, cell))


def _rows(file: Path, text: str, separator: str, forgiving: bool = False) -> Iterator[Row]:
    """The rows that hold anything. The head is read under wrong separators too, so it forgives faults."""
    if separator == " ":
        yield from _spaced_rows(text.split("\n", 20 * _HEAD_ROWS)[: 20 * _HEAD_ROWS] if forgiving else text.split("\n"))
        return
    # The added empty line comes out as the last record, unless an open quote swallows it.
    reader = csv.reader(io.StringIO(text + "\n\n"), delimiter=separator, skipinitialspace=True)
    line, waiting = 1, None
    try:
        for record in reader:
            if waiting:
                yield waiting
            cells = list(map(str.strip, record))
            while cells and not cells[-1]:
                cells.pop()
            waiting, line = Row(line, cells) if cells else None, reader.line_num + 1
        if waiting and not forgiving:
            raise CapsulateError(f"{file}, line {waiting.line} opens a quote that never closes. Close or remove it.")
    except csv.Error as error:
        if not forgiving:
            raise CapsulateError(f"{file}, line {line} is not CSV ({error}). Look for an unclosed quote.") from error


def _spaced_rows(lines: list[str]) -> Iterator[Row]:
    """A path keeps its spaces, since its extension shows where it ends. So does a label, where rows differ in words."""
    rows = [Row(number, _with_whole_path(line.strip())) for number, line in enumerate(lines, 1) if line.strip()]
    listed = [row for row in rows if is_image_name(row.cells[0])] or rows
    is_even = len({len(row.cells) for row in listed}) == 1
    for line, (first, *others) in rows:
        yield Row(line, [first, *(others if is_even or not others else [" ".join(others)])])


def _with_whole_path(line: str) -> list[str]:
    words = list(re.finditer(r"\S+", line))
    end = next((place for place, word in enumerate(words) if is_image_name(word[0].strip('"'))), 0)
    if end and end == len(words) - 1 and not line.startswith('"'):  # the label comes first
        return [words[0][0], line[words[1].start() :].strip('"')]
    return [line[: words[end].end()].strip('"'), *(word[0] for word in words[end + 1 :])]

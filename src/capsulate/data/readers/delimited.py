"""The rows of a text table, as spreadsheets save it and people type it."""

import csv
import io
import re
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from capsulate.data.paths import is_image_name
from capsulate.data.readers.sheet import HEAD_ROWS, Grid, Row, row_of
from capsulate.errors import CapsulateError

TEXT_SUFFIXES = ".csv", ".tsv", ".txt"

_SEPARATORS = ",;\t|"
_HEAD_CHARACTERS, _HEAD_LINES = 2**23, 1000


def text_grids(file: Path) -> list[Grid]:
    """Return the file's rows under each separator, the likeliest first."""
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise CapsulateError(f"{file} is not UTF-8 text. Save it as CSV UTF-8.") from error
    start = text[:_HEAD_CHARACTERS]
    grids = []
    for separator in _SEPARATORS:
        head = list(islice(_rows(file, start, separator, is_strict=False), HEAD_ROWS))
        grids.append(Grid(head, partial(_rows, file, text, separator, is_strict=True)))
    head = list(islice(_spaced_rows(start.split("\n", _HEAD_LINES)[:_HEAD_LINES]), HEAD_ROWS))
    return [*grids, Grid(head, lambda: _spaced_rows(text.split("\n")), may_have_title=False)]


def _rows(file: Path, text: str, separator: str, is_strict: bool) -> Iterator[Row]:
    """Yield the rows that hold anything. The head is read under wrong separators too, so its faults are no errors."""
    # The added empty line comes out as the last record, unless an open quote swallows it.
    reader = csv.reader(io.StringIO(text + "\n\n"), delimiter=separator, skipinitialspace=True)
    line, waiting = 1, None
    try:
        for record in reader:
            if waiting:
                yield waiting
            waiting = row_of(line, record)
            line = reader.line_num + 1
        if waiting and is_strict:
            raise CapsulateError(f"{file}, line {waiting.line} opens a quote that never closes. Close or remove it.")
    except csv.Error as error:
        if is_strict:
            raise CapsulateError(f"{file}, line {line} is not CSV ({error}). Look for an unclosed quote.") from error


def _spaced_rows(lines: list[str]) -> Iterator[Row]:
    """Yield rows of words. A path keeps its spaces up to its extension, and a label where rows differ in words."""
    rows = [Row(number, _with_whole_path(line.strip())) for number, line in enumerate(lines, 1) if line.strip()]
    listed = [row for row in rows if is_image_name(row.cells[0])] or rows
    is_even = len({len(row.cells) for row in listed}) == 1
    for line, (first, *others) in rows:
        yield Row(line, [first, *(others if is_even or not others else [" ".join(others)])])


def _with_whole_path(line: str) -> list[str]:
    words = list(re.finditer(r"\S+", line))
    end = next((place for place, word in enumerate(words) if is_image_name(word[0].strip('"'))), 0)
    if end and end == len(words) - 1 and not line.startswith('"'):  # The label comes first.
        return [words[0][0], line[words[1].start() :].strip('"')]
    return [line[: words[end].end()].strip('"'), *(word[0] for word in words[end + 1 :])]

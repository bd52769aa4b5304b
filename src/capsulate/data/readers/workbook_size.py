"""Refusing a workbook that would fill the memory, before its reader allocates anything.

A small file can be a huge table in three ways: by compression, by a stray cell far from the others, since the reader
fills the rectangle between them, and by one cell or text that stands for many.
"""

import re
import zipfile
from pathlib import Path

from capsulate.errors import CapsulateError

MOST_BYTES, MOST_CELLS = 100_000_000, 10_000_000

# Only cells with content count. Those that only have a style end in "/>".
_XLSX_CELL = re.compile(rb'<(?:\w+:)?c [^<>]*?\br="([A-Z]{1,4})(\d{1,9})"[^<>]*(?<!/)>')
_XLSX_SHARED = re.compile(rb't="s"[^<>]*>\s*<(?:\w+:)?v>(\d{1,9})<')
_XLSX_STRING = re.compile(rb"<(?:\w+:)?si\b")
_ODS_ROW, _ODS_CELL = re.compile(rb"<table:table-row\b"), re.compile(rb"<table:(?:covered-)?table-cell\b")
_ODS_REPEATS = re.compile(rb'[^>]*?-repeated="(\d{1,12})"')


def require_small(file: Path) -> None:
    _require(file, file.stat().st_size <= MOST_BYTES)
    if not zipfile.is_zipfile(file):  # An .xls file is not compressed, and its sheets are small.
        return
    members = _unpacked(file)
    if "content.xml" in members:
        cells, text = _size_of_ods(members["content.xml"])
    else:
        cells, text = _size_of_xlsx(members)
    _require(file, cells <= MOST_CELLS and text <= MOST_BYTES)


def _require(file: Path, is_small: bool) -> None:
    if not is_small:
        raise CapsulateError(
            f"{file} is over the limit for a workbook, of {MOST_BYTES // 10**6} MB unpacked and "
            f"{MOST_CELLS:,} cells. Delete any cells far from the table, or save it as CSV."
        )


def _unpacked(file: Path) -> dict[str, bytes]:
    """Return the members that are not pictures. Their sizes are measured, since a header can understate them."""
    members: dict[str, bytes] = {}
    left = MOST_BYTES
    with zipfile.ZipFile(file) as archive:
        parts = [info for info in archive.infolist() if not info.filename.startswith(("xl/media/", "Pictures/"))]
        _require(file, sum(info.file_size for info in parts) <= MOST_BYTES)
        for info in parts:
            info.file_size = 2 * MOST_BYTES
            with archive.open(info) as stream:
                members[info.filename] = stream.read(left + 1)
            left -= len(members[info.filename])
            _require(file, left >= 0)
    return members


def _size_of_xlsx(members: dict[str, bytes]) -> tuple[int, int]:
    """Return the cells that the sheets span, and the bytes of the shared texts once each cell has its own."""
    strings = b"".join(content for name, content in members.items() if name.lower().endswith("sharedstrings.xml"))
    lengths = dict(enumerate(map(len, _XLSX_STRING.split(strings)[1:])))
    cells = text = 0
    for content in members.values():
        places = _XLSX_CELL.findall(content)
        width = max(map(_column_number, {letters for letters, _ in places}), default=0)
        cells += width * max((int(row) for _, row in places), default=0)
        text += sum(lengths.get(int(number), 0) for number in _XLSX_SHARED.findall(content))
    return cells, text


def _column_number(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(letters)))


def _size_of_ods(content: bytes) -> tuple[int, int]:
    """Return the same for a format in which a row or a cell says how often it repeats."""
    cells = text = 0
    for sheet in content.split(b"</table:table>"):
        top = height = width = 0
        for row in _ODS_ROW.split(sheet)[1:]:
            rows, left = _repeats(row), 0
            top += rows
            for cell in _ODS_CELL.split(row)[1:]:
                columns = _repeats(cell)
                left += columns
                if b"office:value" in cell:
                    height, width = top, max(width, left)
                    text += rows * columns * len(cell)
        cells += height * width
    return cells, text


def _repeats(element: bytes) -> int:
    match = _ODS_REPEATS.match(element)
    return int(match[1]) if match else 1

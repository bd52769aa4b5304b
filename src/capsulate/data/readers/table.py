"""Reading a CSV file of paths and labels, as spreadsheets save it and people type it."""

import csv
import io
import os
import re
from pathlib import Path
from typing import NamedTuple

from capsulate.data.catalog import Catalog, Part, SplitName, class_name, split_named
from capsulate.data.dataset import Skipped
from capsulate.data.paths import is_image_name, list_folder, natural_key
from capsulate.errors import CapsulateError

# Where a table has several of these columns, the earliest name wins.
_PATH_NAMES = ("path", "filepath", "filepaths", "imagepath", "imgpath", "filename", "file", "imagename", "image", "img")
_LABEL_NAMES = ("label", "labels", "labelname", "classname", "class", "category", "target", "classid")
_SPLIT_NAMES = ("split", "subset", "set", "partition")
_SEPARATORS = ",;\t|"
_HEAD_ROWS = 50
_MISSING = re.compile(r"|(?i:#?n/a)|NaN|NULL|#[A-Z/0]+[!?]")
_COMPUTED_NUMBER = re.compile(r"-?[0-9]{1,15}(\.0+|(\.[0-9]+)?[eE]\+[0-9]{2})")
_FORMULA_GUARD = re.compile(r"^'(?=[=+@-])")


class _Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    def value(self, column: int) -> str:
        """A label or a group: empty where a program marked it as missing, and 5 where one wrote 5.0."""
        text = self.cell(column)
        if _COMPUTED_NUMBER.fullmatch(text) and float(text).is_integer():
            return f"{float(text):.0f}"
        return "" if _MISSING.fullmatch(text) else class_name(text)


class _Entry(NamedTuple):
    label: str
    split: SplitName
    group: str


def read_table(file: Path, group: str | None = None) -> Catalog:
    """`group` may name a column that tells which images belong together."""
    header, rows = _header_and_rows(file)

    def column(*names: str) -> int | None:
        name = next((name for name in names if name in header), None)
        if name and header.count(name) > 1:
            raise CapsulateError(f"{file} has two columns named {name}. Rename or remove one.")
        return header.index(name) if name else None

    path_column, label_column, split_column = column(*_PATH_NAMES), column(*_LABEL_NAMES), column(*_SPLIT_NAMES)
    group_column = column(_key(group)) if group and _key(group) else None
    assert path_column is not None and label_column is not None
    entries: dict[str, _Entry] = {}
    skipped = []
    for row in rows:
        where = f"{file}, line {row.line}"
        name, label = row.cell(path_column).replace("\\", "/").removeprefix("./"), row.value(label_column)
        if len(row.cells) > len(header):
            raise CapsulateError(f"{where} has more cells than the header. Put quotes around a cell with a separator.")
        if not name or not label:
            skipped.append(Skipped(name or where, f"line {row.line} gives no {'label' if name else 'path'}"))
            continue
        split = "train" if split_column is None else split_named(row.cell(split_column))
        if split is None:
            raise CapsulateError(f"{where} has the split {row.cell(split_column or 0)!r}. Write train, val or test.")
        entry = _Entry(label, split, "" if group_column is None else row.value(group_column).casefold())
        if group_column is not None and not entry.group:
            raise CapsulateError(f"{where} has nothing in the column {group}. Give every image its group.")
        if entries.setdefault(name, entry) != entry:
            raise CapsulateError(f"{where} lists {name} again, with another label, split or group. Keep one row.")
    if not entries:
        raise CapsulateError(f"{file} has no row with both a path and a label. Add a row for each image.")

    ordered = sorted(entries, key=natural_key)
    base = _base_folder(file, ordered[:: len(ordered) // _HEAD_ROWS + 1])
    parts: dict[SplitName, Part] = {}
    for split in sorted({entry.split for entry in entries.values()}):
        names = [name for name in ordered if entries[name].split == split]
        groups = None if group_column is None else [entries[name].group for name in names]
        parts[split] = Part([base / name for name in names], [entries[name].label for name in names], names, groups)
    classes = sorted({entry.label for entry in entries.values() if entry.split == "train"}, key=natural_key)
    return Catalog(parts, classes, skipped, grouped_by_column=group_column is not None)


def _key(heading: str) -> str:
    return re.sub(r"[\W_]+", "", heading.casefold())


def _header_and_rows(file: Path) -> tuple[list[str], list[_Row]]:
    """The separator is the one under which a header appears, and what stands above the header is a title."""
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise CapsulateError(f"{file} is not UTF-8 text. Save it as CSV UTF-8.") from error
    heads = {separator: _rows(file, text, separator, head=True) for separator in _SEPARATORS}
    for separator, head in heads.items():
        for line, cells in head:
            header = [_key(cell) for cell in cells]
            if set(header) & set(_PATH_NAMES) and set(header) & set(_LABEL_NAMES):
                return header, [row for row in _rows(file, text, separator) if row.line > line and row.cells != cells]
    # Two columns need no names, since the one with file names shows which is which.
    for separator, head in heads.items():
        line, cells = next((row for row in head if any(map(is_image_name, row.cells))), _Row(0, []))
        if len(cells) == 2 and is_image_name(cells[0]) != is_image_name(cells[1]):
            if any(_key(cell) in _SPLIT_NAMES for row in head if row.line < line for cell in row.cells):
                raise CapsulateError(f"{file} gives each image a split, but no label. Add a column named label.")
            header = ["path" if is_image_name(cell) else "label" for cell in cells]
            return header, [row for row in _rows(file, text, separator) if row.line >= line]
    raise CapsulateError(f"{file} has no header with the columns path and label. Name two of its columns so.")


def _rows(file: Path, text: str, separator: str, head: bool = False) -> list[_Row]:
    """The rows that hold anything. The head is read under wrong separators too, so it forgives faults."""
    # The added empty line comes out as the last record, unless an open quote swallows it.
    reader = csv.reader(io.StringIO(text + "\n\n"), delimiter=separator, skipinitialspace=True)
    rows: list[_Row] = []
    line = 1
    try:
        for record in reader:
            cells = [_FORMULA_GUARD.sub("", cell.strip()) for cell in record]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                rows.append(_Row(line, cells))
            if head and len(rows) == _HEAD_ROWS:
                break
            line = reader.line_num + 1
        if record and not head:
            raise CapsulateError(f"{file}, line {rows[-1].line} opens a quote that never closes. Close or remove it.")
    except csv.Error as error:
        if not head:
            raise CapsulateError(f"{file}, line {line} is not CSV ({error}). Look for an unclosed quote.") from error
    return rows


def _base_folder(file: Path, names: list[str]) -> Path:
    """Paths start at the table's folder or, if no image is there, at the one neighbour where they do."""

    def holds_images(folder: Path) -> bool:
        return any(os.path.isfile(folder / name) for name in names)  # noqa: PTH113 (Path.is_file can raise)

    for folder in (file.parent, file.with_suffix("")):
        if holds_images(folder):
            return folder
    found = [folder for folder in (*list_folder(file.parent)[0], file.parent.parent) if holds_images(folder)]
    if len(found) == 1:
        return found[0]
    cause = f"are in both {found[0]} and {found[1]}" if found else "do not exist"
    raise CapsulateError(
        f"The images that {file} lists, such as {names[0]}, {cause}. Give whole paths from {file.parent}."
    )

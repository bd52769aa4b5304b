"""Reading a table of images and labels. Every kind becomes the same thing: its images, and its other columns."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capsulate.data.manifest import Label, SplitName, classes_in, classes_of
from capsulate.data.notices import Skipped, note
from capsulate.data.paths import is_image_name, natural_key
from capsulate.data.readers import table_pixels
from capsulate.data.readers.catalog import Catalog, Part, class_name, split_named
from capsulate.data.readers.columns import LABEL_NAMES, PATH_NAMES, Cells, Columns, key_of
from capsulate.data.readers.delimited import NoLabelsError, Sheet, open_sheet
from capsulate.data.readers.lookup import Lookup
from capsulate.errors import CapsulateError
from capsulate.options.data import Reading

_MISSING = re.compile(r"|(?i:#?n/a)|NaN|NULL|#[A-Z/0]+[!?]")
_COMPUTED_NUMBER = re.compile(r"-?[0-9]{1,15}(\.0+|(\.[0-9]+)?[eE]\+[0-9]{2})")
_MARKS = {"0": False, "1": True, "": False, "-1": False, "false": False, "true": True, "no": False, "yes": True}


@dataclass(frozen=True)
class _Table:
    lines: list[int]
    names: list[str]
    cells: Cells
    pixels: NDArray[Any] | None = None  # [N, H, W, C], in place of files


def split_in_name(file: Path) -> SplitName | None:
    """As in train.csv, sign_mnist_test.csv or trainLabels.csv."""
    splits = set(map(split_named, re.split(r"[\W_\d]+|(?<=[a-z])(?=[A-Z])", file.stem))) - {None}
    return splits.pop() if len(splits) == 1 else None


def read_table(file: Path, reading: Reading, usual_split: SplitName = "train") -> Catalog:
    """Without a column of splits, all images are of `usual_split`."""
    lookup = Lookup(file)
    sheet = open_sheet(file, lambda cells: _is_header(cells, reading), lambda cells: _image_cell(cells, lookup))
    columns = Columns(file, sheet.headings, reading)
    table = _read(sheet, columns, lookup)
    split_column, group_column = columns.of_splits(table.cells), columns.named(key_of(reading.group or ""))
    spare = {column: cells for column, cells in table.cells.items() if column not in (split_column, group_column)}
    labels = _labels(table, columns, columns.of_labels(spare))
    groups = None if group_column is None else [_cell(table, group_column, i).casefold() for i in range(len(labels))]
    notices = [note(f"{file.name}: taking the {'; the '.join(columns.inferred)}.")] if columns.inferred else []

    chosen: dict[SplitName, dict[str, int]] = {}
    skipped = []
    for index, (line, name, label) in enumerate(zip(table.lines, table.names, labels, strict=True)):
        where = f"{file}, line {line}"
        if not name or not (label or reading.multi_label):
            skipped.append(Skipped(name or where, f"line {line} gives no {'label' if name else 'path'}"))
            continue
        split = usual_split if split_column is None else _split(table, columns, split_column, index)
        if groups and not groups[index]:
            raise CapsulateError(f"{where} has nothing in the column {reading.group}. Give every image its group.")
        first = chosen.setdefault(split, {}).setdefault(name, index)
        if reading.multi_label and isinstance(label, str) and first != index:  # a row for each label
            labels[first] = (*classes_in(labels[first]), label)
        elif labels[first] != label or (groups and groups[first] != groups[index]):
            raise _listed_again(where, name)
    if not chosen:
        raise NoLabelsError(f"{file} has no row with both a path and a label. Add a row for each image.")

    parts: dict[SplitName, Part] = {}
    seen: set[Path] = set()
    more = {sheet.headings[key]: cells for key, cells in table.cells.items() if sheet.headings[key]}
    whole = Part.of([], labels, table.names, groups=groups, columns=more)
    for split, by_name in sorted(chosen.items()):
        names = sorted(by_name, key=natural_key)
        rows = [by_name[name] for name in names]
        images: list[Path] | NDArray[Any]
        if table.pixels is None:
            hint = split if split_column is not None else split_in_name(file) or split
            images = lookup.files(names, hint, reading.as_is)
            if again := next((name for name, image in zip(names, images, strict=True) if image in seen), None):
                raise _listed_again(f"{file}, line {table.lines[by_name[again]]}", again)
            seen.update(images)
        else:
            images = table.pixels[rows]
        parts[split] = replace(whole.take(rows), images=images, rows=np.arange(len(rows)))
    if seen and not any(map(os.path.isfile, seen)):
        raise CapsulateError(
            f"The images that {file} lists, such as {names[0]}, do not exist. Give whole paths from {file.parent}."
        )
    classes = classes_of(parts["train"].labels if "train" in parts else ())
    return Catalog(
        parts, classes, skipped, notices, grouped_by=None if groups is None else reading.group, tables=[file]
    )


def _listed_again(where: str, name: str) -> CapsulateError:
    return CapsulateError(
        f"{where} lists {name} again, with another label, split or group. Keep one row or, where an image has "
        "several labels, give --multi-label."
    )


def _is_header(cells: list[str], reading: Reading) -> bool:
    keys = set(map(key_of, cells))
    paths, labels = (key_of(each or "") or None for each in (reading.path_column, reading.label_column))
    return not keys.isdisjoint([paths, *PATH_NAMES]) and not keys.isdisjoint([labels, *LABEL_NAMES])


def _image_cell(cells: list[str], lookup: Lookup) -> int | None:
    if (column := table_pixels.pixel_cell(cells)) is not None or table_pixels.pixel_columns(cells):
        return column
    tests = is_image_name, lambda cell: lookup.finds(_path(cell))
    return next((place for test in tests for place, cell in enumerate(cells) if cell and test(cell)), None)


def _read(sheet: Sheet, columns: Columns, lookup: Lookup) -> _Table:
    def mostly(test: Any, column: int) -> bool:
        cells = [cell for row in sheet.head if (cell := row.cell(column))]
        return 2 * sum(map(test, cells)) > len(cells)

    def names_files(column: int) -> bool:
        """Numbers that repeat are labels, even where files have such names. So is a column that only counts."""
        cells = [row.cell(column) for row in sheet.head]
        is_new = 2 * len(set(cells)) > len(cells) and bool(columns.keys[column])
        return is_new and (mostly(is_image_name, column) if has_names else any(map(lookup.finds, map(_path, cells))))

    width, asked = len(sheet.headings), columns.asked("path_column")
    has_names = any(mostly(is_image_name, column) for column in range(width))
    pictures = [column for column in asked or range(width) if mostly(table_pixels.is_picture, column)][:1]
    pictures = pictures or ([] if asked or has_names else table_pixels.pixel_columns(sheet.headings))
    [first, *_] = pictures or asked or [columns.of_files(names_files)]
    cells: Cells = {column: [] for column in sorted(set(range(width)) - {first, *pictures})}
    lines, images = [], list[Any]()
    for row in sheet.rows():
        if len(row.cells) > width:
            raise CapsulateError(
                f"{sheet.file}, line {row.line} has more cells than the header. "
                "Put quotes around a cell with a separator."
            )
        lines.append(row.line)
        images.append(table_pixels.read_pixels(sheet.file, row, pictures) if pictures else _path(row.cell(first)))
        for column, each in cells.items():
            each.append(_value(row.cell(column)))
    if not pictures or not lines:
        return _Table(lines, images, cells)
    if len(pictures) > 1 and table_pixels.has_spare_column(len(pictures)):
        end = _end_with_labels(images, columns, pictures)
        cells[pictures[end]] = [f"{each[end]:g}" for each in images]
        images = [np.delete(each, end) for each in images]
    pixels = table_pixels.as_images(sheet.file, images, lines, sheet.headings[pictures[-1]])
    columns.inferred.append(f"images, of {'×'.join(map(str, pixels.shape[1:]))}, from the table itself")
    return _Table(lines, [f"line {line}" for line in lines], cells, pixels)


def _end_with_labels(rows: list[NDArray[Any]], columns: Columns, pictures: list[int]) -> int:
    """0 or −1. A corner pixel never changes, or else has more values than there are classes."""
    if asked := columns.asked("label_column"):
        return -(asked[0] == pictures[-1])
    return min((0, -1), key=lambda end: count if (count := len({row[end] for row in rows})) > 1 else np.inf)


def _labels(table: _Table, columns: Columns, chosen: list[int]) -> list[Label]:
    if len(chosen) == 1:
        return [_cell(table, chosen[0], index) for index in range(len(table.lines))]
    names = [class_name(columns.headings[column]) for column in chosen]
    marks = [[_mark(table, columns, column, index) for column in chosen] for index in range(len(table.lines))]
    return [tuple(name for name, is_on in zip(names, row, strict=True) if is_on) for row in marks]


def _mark(table: _Table, columns: Columns, column: int, index: int) -> bool:
    if (mark := _MARKS.get(_cell(table, column, index).lower())) is None:
        raise CapsulateError(
            f"{columns.file}, line {table.lines[index]} has {_cell(table, column, index)!r} in the column "
            f"{columns.headings[column]}. Write 0 or 1."
        )
    return mark


def _split(table: _Table, columns: Columns, column: int, index: int) -> SplitName:
    """The column names splits or, like `is_valid`, marks one."""
    text, marked = _cell(table, column, index), split_named(re.sub("^is", "", columns.keys[column]))
    if marked and text.lower() in _MARKS:
        return marked if _MARKS[text.lower()] else "test" if marked == "train" else "train"
    if split := split_named(text):
        return split
    raise CapsulateError(f"{columns.file}, line {table.lines[index]} has the split {text!r}. Write train, val or test.")


def _cell(table: _Table, column: int, index: int) -> str:
    return table.cells.get(column, table.names)[index]


def _path(cell: str) -> str:
    return cell.replace("\\", "/").removeprefix("./")


def _value(text: str) -> str:
    """Empty where a program marked it as missing, and 5 where one wrote 5.0."""
    if _COMPUTED_NUMBER.fullmatch(text) and float(text).is_integer():
        return f"{float(text):.0f}"
    return "" if _MISSING.fullmatch(text) else class_name(text)

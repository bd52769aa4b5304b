"""Opening a text table or a workbook. Every kind becomes the same thing: its images, and its other columns."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capsulate.data.manifest import SplitName
from capsulate.data.paths import is_image_name
from capsulate.data.readers import table_pixels
from capsulate.data.readers.catalog import Catalog, joined, split_named
from capsulate.data.readers.columns import Cells, Columns, is_possible_header, is_usual_header, listed
from capsulate.data.readers.delimited import TEXT_SUFFIXES, text_grids
from capsulate.data.readers.lookup import Lookup
from capsulate.data.readers.sheet import Grid, NoLabelsError, Sheet, sheet_of_images, sheet_under_header
from capsulate.data.readers.table import Table, catalog_of
from capsulate.data.readers.workbook import WORKBOOK_SUFFIXES, workbook_grids
from capsulate.errors import CapsulateError
from capsulate.options.data import Reading


def table_suffixes(reading: Reading) -> tuple[str, ...]:
    return TEXT_SUFFIXES + WORKBOOK_SUFFIXES if reading.rules.understands_tables else TEXT_SUFFIXES


def split_in_name(stem: str) -> SplitName | None:
    """Return the split that a name such as train, sign_mnist_test or trainLabels mentions."""
    splits = set(map(split_named, re.split(r"[\W_\d]+|(?<=[a-z])(?=[A-Z])", stem))) - {None}
    return splits.pop() if len(splits) == 1 else None


def read_table(file: Path, reading: Reading, usual_split: SplitName = "train") -> Catalog:
    """Read the labelled images of a file. Where nothing names their split, it is `usual_split`."""
    catalogs, failures = {}, []
    for table in open_tables(file, reading):
        try:
            catalogs[table.columns.title] = catalog_of(table, table.split or usual_split)
        except NoLabelsError as error:  # Another sheet may have them.
            failures.append(error)
    if not catalogs:
        raise failures[0]
    return joined(catalogs)


def open_tables(file: Path, reading: Reading) -> list[Table]:
    """Return the table of a text file, or each sheet of a workbook that lists images."""
    lookup = Lookup(file, reading)
    if file.suffix.lower() in TEXT_SUFFIXES:
        grids = {"": text_grids(file)}
    else:
        grids = {name: [grid] for name, grid in workbook_grids(file).items()}
    # The surest way that finds any sheet decides, so that a sheet of notes is not taken for one more table.
    for find in _ways_to_find_a_sheet(reading, lookup):
        sheets = {name: sheet for name, own in grids.items() if (sheet := find(own)) is not None}
        if sheets:
            return [_read(file, name if len(sheets) > 1 else "", sheets[name], reading, lookup) for name in sheets]
    heads = (grid.head[:5] for own in grids.values() for grid in own if grid.may_have_title)
    widest = max((row.cells for head in heads for row in head), key=len, default=[])
    remedy = "Name two of its columns so."
    if len(widest) > 1:
        remedy = f"Its columns seem to be {listed(widest)}. Choose with --path-column and --label-column."
    raise NoLabelsError(
        f"{file} has no header with the columns path and label, and no row that names an image near it. {remedy}"
    )


def _ways_to_find_a_sheet(reading: Reading, lookup: Lookup) -> Iterator[Callable[[list[Grid]], Sheet | None]]:
    def under_possible_header(grids: list[Grid]) -> Sheet | None:
        separated = [grid for grid in grids if grid.may_have_title]
        return sheet_under_header(separated, partial(is_possible_header, reading=reading))

    def by_ending(grids: list[Grid]) -> Sheet | None:
        """A list of class numbers and their names may match some files too, but it repeats no value."""
        sheet = sheet_of_images(grids, partial(_image_cell, finds=lookup.finds_by_ending))
        if sheet is None:
            return None
        distinct = [{row.cell(column) for row in sheet.head} for column in range(len(sheet.headings))]
        return sheet if min(map(len, distinct)) < len(sheet.head) else None

    yield partial(sheet_under_header, is_header=partial(is_usual_header, reading=reading))
    yield partial(sheet_of_images, image_column=partial(_image_cell, finds=lookup.finds))
    if reading.rules.understands_tables:
        yield under_possible_header
        yield by_ending


def _image_cell(cells: list[str], finds: Callable[[str], bool]) -> int | None:
    column = table_pixels.pixel_cell(cells)
    if column is not None or table_pixels.pixel_columns(cells):
        return column
    for test in is_image_name, finds:
        for column, cell in enumerate(cells):
            if cell and test(_path(cell)):
                return column
    return None


def _read(file: Path, sheet_name: str, sheet: Sheet, reading: Reading, lookup: Lookup) -> Table:
    title = f"{file}, sheet {sheet_name}" if sheet_name else str(file)
    columns = Columns(title, sheet.headings, reading)
    width = len(sheet.headings)
    pictures = _picture_columns(sheet, columns)
    first = (pictures or columns.asked("path_column") or [_file_column(sheet, columns, lookup)])[0]
    cells: Cells = {column: [] for column in sorted(set(range(width)) - {first, *pictures})}
    places: list[str] = []
    names: list[str] = []
    values: list[NDArray[Any]] = []
    for row in sheet.rows():
        # In a workbook such a cell is a remark beside the table. In text it may be half of a label.
        if len(row.cells) > width and file.suffix.lower() in TEXT_SUFFIXES:
            raise CapsulateError(
                f"{title}, line {row.line} has more cells than the header. Put quotes around a cell with a separator."
            )
        places.append(f"line {row.line}")
        if pictures:
            values.append(table_pixels.read_pixels(title, row, pictures))
        else:
            names.append(_path(row.cell(first)))
        for column, own in cells.items():
            own.append(row.cell(column))
    split = split_in_name(sheet_name)
    if not values:
        return Table(
            columns, places, names, cells, lookup=lookup, split=split, hint=split_in_name(file.stem), file=file
        )
    if len(pictures) > 1 and table_pixels.has_spare_column(len(pictures)):
        end = _end_with_labels(values, columns, pictures)
        cells[pictures[end]] = [f"{row[end]:g}" for row in values]
        values = [np.delete(row, end) for row in values]
    pixels = table_pixels.as_images(title, values, places, sheet.headings[pictures[-1]])
    columns.inferred.append(f"images, of {'×'.join(map(str, pixels.shape[1:]))}, from the table itself")
    names = [f"{sheet_name}, {place}" for place in places] if sheet_name else places
    return Table(columns, places, names, cells, images=pixels, split=split, file=file)


def _mostly(test: Callable[[str], bool], sheet: Sheet, column: int) -> bool:
    cells = [row.cell(column) for row in sheet.head if row.cell(column)]
    return 2 * sum(map(test, cells)) > len(cells)


def _has_file_names(sheet: Sheet) -> bool:
    return any(_mostly(is_image_name, sheet, column) for column in range(len(sheet.headings)))


def _picture_columns(sheet: Sheet, columns: Columns) -> list[int]:
    """Return the one column whose cells are images, or the columns of their pixels, or none."""
    asked = columns.asked("path_column")
    for column in asked or range(len(sheet.headings)):
        if _mostly(table_pixels.is_picture, sheet, column):
            return [column]
    return [] if asked or _has_file_names(sheet) else table_pixels.pixel_columns(sheet.headings)


def _file_column(sheet: Sheet, columns: Columns, lookup: Lookup) -> int:
    has_names = _has_file_names(sheet)

    def names_files(column: int, finds: Callable[[str], bool]) -> bool:
        """Numbers that repeat are labels, even where files have such names. A column without a name only counts."""
        cells = [row.cell(column) for row in sheet.head]
        if 2 * len(set(cells)) <= len(cells) or not columns.keys[column]:
            return False
        return _mostly(is_image_name, sheet, column) if has_names else any(finds(_path(cell)) for cell in cells)

    tests = (partial(names_files, finds=finds) for finds in (lookup.finds, lookup.finds_by_ending))
    return columns.of_files(*tests)


def _end_with_labels(rows: list[NDArray[Any]], columns: Columns, pictures: list[int]) -> int:
    """Return 0 or −1. A corner pixel never changes, or else has more values than there are classes."""
    if asked := columns.asked("label_column"):
        return -1 if asked[0] == pictures[-1] else 0
    counts = {end: len({row[end] for row in rows}) for end in (0, -1)}
    return min(counts, key=lambda end: counts[end] if counts[end] > 1 else np.inf)


def _path(cell: str) -> str:
    return cell.replace("\\", "/").removeprefix("./")

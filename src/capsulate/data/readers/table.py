"""From the rows of a table, in a file or in memory, to labelled images in their splits and groups."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from capsulate.data.manifest import Label, SplitName, Store, classes_in, classes_of, picked
from capsulate.data.notices import Notice, Skipped, note
from capsulate.data.paths import natural_key
from capsulate.data.readers.catalog import Catalog, Part, at_most_a_few, class_name, split_named
from capsulate.data.readers.columns import Cells, Columns
from capsulate.data.readers.labels import choices_in
from capsulate.data.readers.lookup import Lookup
from capsulate.data.readers.marks import BLANK, UNCERTAIN, YES, Labels, cell_value, labels_of_marks, mark_of
from capsulate.data.readers.sheet import NoLabelsError
from capsulate.errors import CapsulateError

Rows = dict[SplitName, list[int]]


@dataclass(frozen=True)
class Table:
    """The lists have an entry for each row. A table has either its `images`, or a `lookup` for its `names`."""

    columns: Columns
    places: list[str]
    """What a message calls the row, such as "line 4"."""
    names: list[str]
    cells: Cells
    """The columns that hold no images."""
    images: Store | None = None
    lookup: Lookup | None = None
    typed_labels: Mapping[int, Callable[[], Labels]] = field(default_factory=dict)
    """For a column in memory that holds lists or numbered classes, what it gives as labels."""
    split: SplitName | None = None
    """The split that a sheet's name gives."""
    hint: SplitName | None = None
    """The split that the file's name mentions, in whose folder its images are likeliest."""
    file: Path | None = None

    def values(self, column: int) -> list[str]:
        cells = self.cells.get(column, self.names)
        meanings = {cell: cell_value(cell) for cell in set(cells)}
        return [meanings[cell] for cell in cells]

    def by_heading(self) -> dict[str, list[str]]:
        """Return every column that has a heading. A heading that comes again gets its column's number."""
        named: dict[str, list[str]] = {}
        for column in self.cells:
            if heading := self.columns.headings[column]:
                named[f"{heading} ({column + 1})" if heading in named else heading] = self.values(column)
        return named

    def where(self, row: int) -> str:
        return f"{self.columns.title}, {self.places[row]}"


def catalog_of(table: Table, usual_split: SplitName, reads_splits: bool = True) -> Catalog:
    """Read a table's rows. They are of `usual_split`, unless it has a column of splits and `reads_splits`."""
    columns, reading = table.columns, table.columns.reading
    split_column, group_column = columns.of_splits(table.cells), columns.of_groups()
    spare = [column for column in table.cells if column not in (split_column, group_column)]
    typed = [column for column in spare if column in table.typed_labels]
    label_columns = columns.of_labels({column: table.cells[column] for column in typed or spare})
    labels, uncertain = _labels(table, label_columns)
    groups = None if group_column is None else [cell.casefold() for cell in table.values(group_column)]
    whole = Part.of([], labels, list(table.names), groups=groups, columns=table.by_heading(), uncertain=uncertain)

    split_column = split_column if reads_splits else None
    labelled, unlabelled, skipped = _sort_rows(table, whole, split_column, usual_split)
    if not labelled and reads_splits:
        raise NoLabelsError(f"{columns.title} has no row with both a path and a label. Add a row for each image.")
    if not reading.rules.understands_tables:
        unlabelled = {}
    notices = []
    if columns.inferred:
        short_title = table.file.name if table.file else columns.title
        notices.append(note(f"{short_title}: taking the {'; the '.join(columns.inferred)}."))
    if table.images is None:
        files = _find_files(table, labelled, unlabelled, None if split_column is not None else table.hint)
        notices += _find_by_ending(table, whole.names, files, labelled)
        unlabelled = _with_own_files(unlabelled, labelled, files)
        images: Store = [files.get(row, Path()) for row in range(len(whole))]
    else:
        images = table.images
    _require_files(table, images, labelled)

    parts = {}
    for split in sorted(labelled.keys() | unlabelled.keys()):
        listed = labelled.get(split, []) + unlabelled.get(split, [])
        rows = np.array(sorted(listed, key=lambda row: natural_key(whole.names[row])), np.intp)
        own = images[rows] if isinstance(images, np.ndarray) else picked(images, rows)
        parts[split] = replace(whole.take(rows), images=own, rows=np.arange(len(rows)))
    return Catalog(
        parts,
        classes_of(parts["train"].labels if "train" in parts else ()),
        at_most_a_few(skipped),
        notices,
        grouped_by=None if groups is None else reading.group,
        tables=[table.file] if table.file else [],
        has_table=True,
        names_its_labels=columns.names_labels(label_columns[0]) if len(label_columns) == 1 else reading.multi_label,
        reported=True,
    )


def files_of_rows(table: Table) -> dict[int, Path]:
    """Return the file of each row that names one, whatever else the table holds."""
    rows: Rows = {"train": [row for row, name in enumerate(table.names) if name]}
    files = _find_files(table, rows, {}, table.hint)
    _find_by_ending(table, list(table.names), files, rows)
    return files


def _labels(table: Table, columns: list[int]) -> Labels:
    """Return the labels that one column or several give. With one label each, a blank row has None."""
    reading = table.columns.reading
    is_present_format = reading.rules.understands_tables
    if len(columns) == 1:
        if columns[0] in table.typed_labels:
            return table.typed_labels[columns[0]]()
        cells = table.values(columns[0])
        labels: list[Label] = list(map(choices_in, cells)) if is_present_format else list(cells)
        return Labels([label if label or reading.multi_label else None for label in labels])
    marks = np.array([_marks(table, column) for column in columns], np.int8).T
    if not is_present_format:  # Every mark but yes meant no.
        marks = (marks == YES).astype(np.int8)
    found = labels_of_marks(marks, [class_name(table.columns.headings[column]) for column in columns])
    if reading.multi_label:
        return found
    # A row of zeros is kept among rows of several labels, so that the message about those counts it.
    has_several = bool(((marks == YES).sum(1) > 1).any())
    is_blank = (marks == BLANK).all(1) if has_several else (marks != YES).all(1)
    return Labels([None if blank else label for label, blank in zip(found.labels, is_blank, strict=True)])


def _marks(table: Table, column: int) -> list[int | None]:
    cells = table.cells.get(column, table.names)
    marks = {cell: mark_of(cell) for cell in dict.fromkeys(cells)}
    for cell, mark in marks.items():
        if mark is None:
            raise CapsulateError(
                f"{table.where(cells.index(cell))} has {cell!r} in the column {table.columns.headings[column]}. "
                "Write 0 or 1, or -1 for uncertain; or choose the columns with --label-column."
            )
    return [marks[cell] for cell in cells]


def _sort_rows(
    table: Table, whole: Part, split_column: int | None, usual_split: SplitName
) -> tuple[Rows, Rows, list[Skipped]]:
    """Return the first row of each labelled and each unlabelled image, by split, and the rows that are not used.

    Where an image has a row for each of its labels, `whole.labels` gathers them in the first.
    """
    labels, groups, reading = whole.labels, whole.groups, table.columns.reading
    splits: list[SplitName | None] = (
        [usual_split] * len(whole) if split_column is None else _splits(table, split_column)
    )
    labelled: dict[SplitName, dict[str, int]] = defaultdict(dict)
    unlabelled: dict[SplitName, dict[str, int]] = defaultdict(dict)
    skipped = []
    for row, (name, label, split) in enumerate(zip(table.names, labels, splits, strict=True)):
        if not name or label is None:
            reason = f"{table.places[row]} gives no {'label' if name else 'path'}"
            skipped.append(Skipped(name or table.where(row), reason))
            if name:
                unlabelled[split or usual_split].setdefault(name, row)
            continue
        if split is None:
            assert split_column is not None
            cell = table.values(split_column)[row]
            raise CapsulateError(f"{table.where(row)} has the split {cell!r}. Write train, val or test.")
        if groups and not groups[row]:
            raise CapsulateError(
                f"{table.where(row)} has nothing in the column {reading.group}. Give every image its group."
            )
        first = labelled[split].setdefault(name, row)
        if reading.multi_label and isinstance(label, str) and first != row:
            labels[first] = (*classes_in(labels[first]), label)
        elif labels[first] != label or (groups and groups[first] != groups[row]):
            raise _listed_again(table, row)
    named = {name for rows in labelled.values() for name in rows}
    spare = {split: [row for name, row in rows.items() if name not in named] for split, rows in unlabelled.items()}
    return (
        {split: list(rows.values()) for split, rows in sorted(labelled.items())},
        {split: rows for split, rows in spare.items() if rows},
        skipped,
    )


def _splits(table: Table, column: int) -> list[SplitName | None]:
    """Return each row's split. The column names splits or, like `is_valid`, marks one."""
    marked = split_named(re.sub("^is", "", table.columns.keys[column]))

    def meaning(cell: str) -> SplitName | None:
        mark = mark_of(cell)
        if marked is None or mark in (None, UNCERTAIN):
            return split_named(cell)
        if mark == YES:
            return marked
        return "test" if marked == "train" else "train"

    cells = table.values(column)
    meanings = {cell: meaning(cell) for cell in set(cells)}
    return [meanings[cell] for cell in cells]


def _find_files(table: Table, labelled: Rows, unlabelled: Rows, hint: SplitName | None) -> dict[int, Path]:
    """Return each row's file. One that is found nowhere gets the path at which it should be."""
    lookup = table.lookup
    assert lookup is not None
    files: dict[int, Path] = {}

    def find(split: SplitName, rows: list[int]) -> None:
        rows = sorted(rows, key=lambda row: natural_key(table.names[row]))
        found = lookup.files([table.names[row] for row in rows], table.split or hint or split)
        files.update(zip(rows, found, strict=True))

    for split, rows in labelled.items():
        find(split, rows)
    for split, rows in unlabelled.items():
        with suppress(CapsulateError):  # A doubt about an image that is not used stops nothing.
            find(split, rows)
    return files


def _find_by_ending(table: Table, names: list[str], files: dict[int, Path], labelled: Rows) -> list[Notice]:
    """Look again for the files that are not where the table says, and change `files` and `names` for those found."""
    assert table.lookup is not None
    lost = {row: names[row] for row, file in files.items() if file in table.lookup.missing}
    if not lost:
        return []
    splits = {row: table.split or table.hint or split for split, rows in labelled.items() for row in rows}
    found = table.lookup.by_ending(lost, splits, taken=set(files.values()))
    if not found:
        return []
    for row, file in found.items():
        files[row] = file
        names[row] = Path(os.path.relpath(file, table.lookup.folder)).as_posix()
    row = min(found)
    return [note(f"Finding {len(found):,} of the files by the ends of their paths: {lost[row]} is {names[row]}.")]


def _with_own_files(unlabelled: Rows, labelled: Rows, files: dict[int, Path]) -> Rows:
    """Return the unlabelled rows whose file exists and is not that of a labelled row."""
    taken = {files[row] for rows in labelled.values() for row in rows} if unlabelled else set()
    kept = {
        split: [row for row in rows if row in files and files[row] not in taken and os.path.isfile(files[row])]  # noqa: PTH113
        for split, rows in unlabelled.items()
    }
    return {split: rows for split, rows in kept.items() if rows}


def _require_files(table: Table, images: Store, labelled: Rows) -> None:
    """Refuse a table that has one file in two splits, or none of whose files exists."""
    if isinstance(images, np.ndarray):
        return
    rows: dict[Path, tuple[SplitName, int]] = {}
    for split, own in labelled.items():
        for row in own:
            image = images[row]
            if isinstance(image, Path) and rows.setdefault(image, (split, row))[0] != split:
                raise _listed_again(table, row)
    if rows and not any(map(os.path.isfile, rows)):
        _, row = next(iter(rows.values()))
        folder = table.file.parent if table.file else Path.cwd()
        raise CapsulateError(
            f"The images that {table.columns.title} lists, such as {table.names[row]}, do not exist. "
            f"Give whole paths from {folder}."
        )


def _listed_again(table: Table, row: int) -> CapsulateError:
    return CapsulateError(
        f"{table.where(row)} lists {table.names[row]} again, with another label, split or group. Keep one row or, "
        "where an image has several labels, give --multi-label."
    )

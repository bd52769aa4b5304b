"""Tables that lie beside folders of images which could be classes.

The folders stay the classes, and a table adds its columns, such as each image's patient. But where the table plainly
holds labels that cut across the folders, those are sites or patients, and the labels are the table's.
"""

from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from capsulate.data.manifest import SPLITS, Label, SplitName, classes_of
from capsulate.data.notices import note
from capsulate.data.readers.catalog import Catalog, Part
from capsulate.data.readers.columns import Columns
from capsulate.data.readers.table import Table, catalog_of, files_of_rows
from capsulate.data.readers.table_file import open_tables
from capsulate.errors import CapsulateError
from capsulate.options.data import Reading

_LEAST_SHARE_LISTED = 0.5
_AGREEMENT = 0.9  # If so many images lie in the commonest folder of their label, the two say the same.


class _Entry(NamedTuple):
    label: Label | None
    uncertain: tuple[str, ...] = ()
    split: SplitName = "train"


def with_side_tables(catalog: Catalog, files: list[Path], reading: Reading) -> Catalog:
    """Add to a catalog of class folders what these tables say of its images. One that cannot be read says nothing."""
    tables = []
    for file in files:
        with suppress(CapsulateError):
            tables += [table for table in open_tables(file, reading) if table.images is None]
    if not tables:
        return catalog
    catalog = _with_columns(catalog, tables, reading)
    entries, labelling = _entries(tables)
    if not _cut_across_folders(catalog, entries):
        return catalog
    text = f"The labels are those of {labelling[0].name}, since they cut across the folders."
    parts = {split: _relabelled(part, entries) for split, part in catalog.parts.items()}
    if list(parts) == ["train"]:
        splits = np.array([entries.get(file, _Entry(None)).split for file in _files(parts["train"])])
        parts = {split: parts["train"].take(splits == split) for split in SPLITS if split in splits}
    classes = classes_of(parts["train"].labels if "train" in parts else ())
    return replace(catalog, parts=parts, classes=classes, tables=labelling, has_table=True).noting(note(text))


def _files(part: Part) -> list[Path]:
    files = part.files()
    return [files[row] for row in part.rows.tolist()]


def _with_columns(catalog: Catalog, tables: list[Table], reading: Reading) -> Catalog:
    cells: dict[str, dict[Path, str]] = defaultdict(dict)
    for table in tables:
        with suppress(CapsulateError):
            files = files_of_rows(table)
            for heading, values in table.by_heading().items():
                cells[heading].update((file, values[row]) for row, file in files.items())
    own = {split: _files(part) for split, part in catalog.parts.items()}
    every = {file for files in own.values() for file in files}
    cells = {heading: by_file for heading, by_file in cells.items() if not every.isdisjoint(by_file)}
    column = Columns("A table", list(cells), reading).of_groups()
    group = None if column is None else list(cells)[column]
    parts = {}
    for split, part in catalog.parts.items():
        columns = {heading: [by_file.get(file, "") for file in own[split]] for heading, by_file in cells.items()}
        parts[split] = replace(part, columns=columns)
        if group is not None:
            groups = [cell.casefold() or name for cell, name in zip(columns[group], part.names, strict=True)]
            parts[split] = replace(parts[split], groups=groups)
    return replace(catalog, parts=parts, grouped_by=None if group is None else reading.group)


def _entries(tables: list[Table]) -> tuple[dict[Path, _Entry], list[Path]]:
    """Return what the tables that plainly hold labels say of each file, and those tables."""
    entries, labelling = {}, []
    for table in tables:
        assert table.file is not None
        with suppress(CapsulateError):
            catalog = catalog_of(table, table.split or table.hint or "train")
            if catalog.names_its_labels or "label" in table.file.stem.lower():
                labelling.append(table.file)
                for split, part in catalog.parts.items():
                    rows = zip(_files(part), part.labels, part.uncertain or [()] * len(part), strict=True)
                    entries.update({file: _Entry(label, uncertain, split) for file, label, uncertain in rows})
    return entries, labelling


def _cut_across_folders(catalog: Catalog, entries: dict[Path, _Entry]) -> bool:
    train = catalog.parts.get("train") or next(iter(catalog.parts.values()))
    folders: dict[Label | None, Counter[Label | None]] = defaultdict(Counter)
    for file, folder in zip(_files(train), train.labels, strict=True):
        if file in entries:
            folders[entries[file].label][folder] += 1
    listed = sum(counts.total() for counts in folders.values())
    folders.pop(None, None)
    labelled = sum(counts.total() for counts in folders.values())
    agreeing = sum(max(counts.values()) for counts in folders.values())
    return len(folders) > 1 and listed > _LEAST_SHARE_LISTED * len(train) and agreeing < _AGREEMENT * labelled


def _relabelled(part: Part, entries: dict[Path, _Entry]) -> Part:
    own = [entries.get(file, _Entry(None)) for file in _files(part)]
    return replace(part, labels=[entry.label for entry in own], uncertain=[entry.uncertain for entry in own])

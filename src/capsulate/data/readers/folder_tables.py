"""The tables in a folder that label those of its images which lie in no class folders."""

import re
from dataclasses import replace
from pathlib import Path

from capsulate.data.manifest import SplitName
from capsulate.data.notices import warning
from capsulate.data.paths import files_in, images_under, list_folder
from capsulate.data.readers.catalog import Catalog, Part, joined, split_named
from capsulate.data.readers.masks import is_mask_name
from capsulate.data.readers.sheet import NoLabelsError
from capsulate.data.readers.table_file import read_table, split_in_name, table_suffixes
from capsulate.errors import CapsulateError
from capsulate.options.data import Reading

# The last is the file that Excel keeps beside an open workbook.
_NO_LABELS = re.compile(r"submission|readme|licen[cs]e|-duplicates\.csv|^~\$", re.IGNORECASE)
_CONTAINER = re.compile(
    r"(?:^|[-_ ])(?:jpeg)?(?:images?|imgs?|photos|pictures|data|files|part)(?:$|[-_ \d])", re.IGNORECASE
)


def tables_in(folder: Path, reading: Reading) -> list[Path]:
    """Return the files that may be tables of labels. A workbook yields to a CSV file that was saved from it."""
    files = [file for file in files_in(folder, table_suffixes(reading)) if not _NO_LABELS.search(file.name)]
    saved = {file.stem for file in files if file.suffix.lower() in (".csv", ".tsv")}
    return [file for file in files if file.suffix.lower() in (".csv", ".tsv", ".txt") or file.stem not in saved]


def names_classes(folder: Path) -> bool:
    """Return whether at least two of its folders have images, and a name that could be a class's."""
    named = (
        inner
        for inner in list_folder(folder)[0]
        if not (_CONTAINER.search(inner.name) or is_mask_name(inner.name) or split_named(inner.name))
    )
    with_images = (inner for inner in named if any(images_under(inner)))
    return next(with_images, None) is not None and next(with_images, None) is not None


def read_folder_tables(root: Path, top: Path, reading: Reading) -> Catalog:
    """Return the splits that tables give, if any. Class folders win over a table, unless an option names a column."""
    folders = {split: folder for folder in list_folder(top)[0] if (split := split_named(folder.name))}
    places: list[tuple[Path, SplitName]] = [
        (file, split) for split, folder in folders.items() for file in tables_in(folder, reading)
    ]
    sorted_splits = set()
    if not reading.named_columns:
        if not places and names_classes(top):
            return Catalog({}, [])
        sorted_splits = {split for split, folder in folders.items() if names_classes(folder)}
    places += [(file, split_in_name(file.stem) or "train") for file in tables_in(top, reading)]

    catalogs: dict[str, Catalog] = {}
    failures, notices = [], []
    for file, split in places:
        if split in sorted_splits:
            continue
        try:
            catalog = read_table(file, reading, split)
        except NoLabelsError:
            continue
        except CapsulateError as error:
            if split == "train":  # Another file may yet be the table.
                failures.append(error)
            else:
                notices.append(warning(f"{file} is not used. {error}"))
            continue
        parts = {own: _named_from(root, file, part) for own, part in catalog.parts.items() if own not in sorted_splits}
        if any(part.has_labels for part in parts.values()):
            catalogs[str(file)] = replace(catalog, parts=parts)
    found = joined(catalogs)
    if failures and "train" not in found.parts.keys() | sorted_splits:
        raise failures[0]
    return found.noting(*notices)


def _named_from(root: Path, table: Path, part: Part) -> Part:
    if files := part.files():
        names = [(file.relative_to(root) if file.is_relative_to(root) else file).as_posix() for file in files]
    else:
        names = [f"{table.relative_to(root).as_posix()}, {name}" for name in part.names]
    return replace(part, names=names)

"""The tables in a folder that label those of its images which lie in no class folders."""

import re
from dataclasses import replace
from pathlib import Path

from capsulate.data.manifest import SplitName
from capsulate.data.notices import warning
from capsulate.data.paths import files_in, images_under, list_folder
from capsulate.data.readers.catalog import Catalog, Part, split_named
from capsulate.data.readers.delimited import TABLE_SUFFIXES, NoLabelsError
from capsulate.data.readers.masks import is_mask_name
from capsulate.data.readers.table import read_table, split_in_name
from capsulate.errors import CapsulateError
from capsulate.options.data import Reading

_NO_LABELS = re.compile(r"submission|readme|licen[cs]e|-duplicates\.csv", re.IGNORECASE)
_CONTAINER = re.compile(
    r"(?:^|[-_ ])(?:jpeg)?(?:images?|imgs?|photos|pictures|data|files|part)(?:$|[-_ \d])", re.IGNORECASE
)


def tables_in(folder: Path) -> list[Path]:
    return [file for file in files_in(folder, TABLE_SUFFIXES) if not _NO_LABELS.search(file.name)]


def names_classes(folder: Path) -> bool:
    """Whether at least two of its folders have images, and a name that could be a class's."""
    named = (
        each
        for each in list_folder(folder)[0]
        if not (_CONTAINER.search(each.name) or is_mask_name(each.name) or split_named(each.name))
    )
    with_images = (each for each in named if any(images_under(each)))
    return next(with_images, None) is not None and next(with_images, None) is not None


def read_folder_tables(root: Path, top: Path, reading: Reading) -> Catalog:
    """Return the splits that tables give, if any. Class folders win over a table, unless an option names a column."""
    folders = {split: each for each in list_folder(top)[0] if (split := split_named(each.name))}
    sorted_splits = {split for split, folder in folders.items() if names_classes(folder)}
    if reading.named_columns:
        sorted_splits = set()
    elif names_classes(top) and not any(map(tables_in, folders.values())):
        return Catalog({}, [])
    places: list[tuple[Path, SplitName]] = [
        (file, split) for split, folder in folders.items() for file in tables_in(folder)
    ]
    places += [(file, split_in_name(file) or "train") for file in tables_in(top)]

    found: dict[SplitName, tuple[Path, Catalog]] = {}
    failure = None
    notices = []
    for file, split in places:
        if split in sorted_splits:
            continue
        try:
            catalog = read_table(file, reading, split)
        except NoLabelsError:
            continue
        except CapsulateError as error:
            if split == "train":  # another file may yet be the table
                failure = failure or error
            else:
                notices.append(warning(f"{file} is not used. {error}"))
            continue
        for each in catalog.parts.keys() - sorted_splits:
            if each in found:
                raise CapsulateError(f"Both {found[each][0]} and {file} label the {each} images. Give one of them.")
            found[each] = file, catalog
    if failure and "train" not in found.keys() | sorted_splits:
        raise failure
    if not found:
        return Catalog({}, [], notices=notices)
    catalogs = list(dict(found.values()).values())
    return Catalog(
        {split: _named_from(root, file, catalog.parts[split]) for split, (file, catalog) in found.items()},
        found["train"][1].classes if "train" in found else [],
        [each for catalog in catalogs for each in catalog.skipped],
        notices + [notice for catalog in catalogs for notice in catalog.notices],
        grouped_by=next((catalog.grouped_by for catalog in catalogs if catalog.grouped_by), None),
        tables=[file for catalog in catalogs for file in catalog.tables],
    )


def _named_from(root: Path, file: Path, part: Part) -> Part:
    if files := part.files():
        names = [(each.relative_to(root) if each.is_relative_to(root) else each).as_posix() for each in files]
    else:
        names = [f"{file.relative_to(root).as_posix()}, {name}" for name in part.names]
    return replace(part, names=names)

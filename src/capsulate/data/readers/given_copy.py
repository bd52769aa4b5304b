"""The copy that a run or a sweep keeps of data from memory.

For each split it has one .npy file, or for images of several sizes their bytes end to end. Paths stay paths. An index
in JSON has the labels. Runs of formats 1 and 2 kept a folder that the readers of arrays and of tables read.
"""

import json
import math
import os
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capsulate.data.manifest import SplitName, Store
from capsulate.data.readers.catalog import Catalog, Part
from capsulate.data.stored_lists import list_of, of_type, optional_label, optional_text, pack, text, texts, unpack
from capsulate.errors import CapsulateError
from capsulate.files import read_json
from capsulate.options.rules import PRESENT_FORMAT
from capsulate.validation import coerce, require

INDEX_FILE = "given.json"


def write_copy(catalog: Catalog, folder: Path) -> None:
    splits = {
        split: {
            "images": _write_images(part.images, folder / split),
            "names": part.names,
            "labels": pack(part.labels),
            "uncertain": part.uncertain and pack(part.uncertain),
            "groups": part.groups and pack(part.groups),
            "columns": {heading: pack(cells) for heading, cells in part.columns.items()},
        }
        for split, part in catalog.parts.items()
    }
    index = {"format": PRESENT_FORMAT, "classes": catalog.classes, "grouped_by": catalog.grouped_by, "splits": splits}
    (folder / INDEX_FILE).write_text(json.dumps(index, separators=(",", ":")), encoding="ascii")


def read_copy(folder: Path) -> Catalog:
    index = read_json(folder / INDEX_FILE, PRESENT_FORMAT)
    try:
        parts: dict[SplitName, Part] = {}
        for name, entry in of_type(dict, index["splits"]).items():
            split = coerce("split", name, SplitName)
            parts[split] = _read_part(entry, folder / split)
        require(parts, "it has no split")
        return Catalog(parts, list(texts(index["classes"])), grouped_by=optional_text(index["grouped_by"]))
    except (KeyError, TypeError, ValueError, EOFError) as error:
        raise CapsulateError(f"The data in {folder} is damaged ({error}). Pass the data again.") from error


def link_copy(origin: Path, folder: Path) -> None:
    """Give `folder` the files of the copy in `origin`, without taking more room if both are on one disk."""

    def link(file: str, target: str) -> None:
        try:
            os.link(file, target)
        except OSError:
            shutil.copyfile(file, target)

    shutil.copytree(origin, folder, copy_function=link, dirs_exist_ok=True)


def _write_images(images: Store, stem: Path) -> list[Any] | None:
    """Return for each image its path, or its type and shape. One array needs no such list."""
    if isinstance(images, np.ndarray):
        np.save(stem.with_suffix(".npy"), images)
        return None
    entries: list[Any] = []
    with stem.with_suffix(".bytes").open("wb") as file:
        for image in images:
            if isinstance(image, Path):
                entries.append(str(image))
            else:
                entries.append([image.dtype.str, image.shape])
                file.write(image.tobytes())
    return entries


def _read_part(entry: Any, stem: Path) -> Part:
    names = list_of(entry["names"], text)
    images = np.load(stem.with_suffix(".npy"), "r") if entry["images"] is None else _read_images(entry["images"], stem)
    count = len(images)
    require(len(names) == count, "its images and names differ in number")
    return Part.of(
        images,
        unpack(entry["labels"], count, optional_label),
        names,
        uncertain=entry["uncertain"] and unpack(entry["uncertain"], count, texts),
        groups=entry["groups"] and unpack(entry["groups"], count, text),
        columns={heading: unpack(cells, count, text) for heading, cells in of_type(dict, entry["columns"]).items()},
    )


def _read_images(entries: Any, stem: Path) -> list[Path | NDArray[Any]]:
    file = stem.with_suffix(".bytes")
    content = np.memmap(file, np.uint8, "r") if file.stat().st_size else np.empty(0, np.uint8)
    images: list[Path | NDArray[Any]] = []
    start = 0
    for entry in of_type(list, entries):
        if isinstance(entry, str):
            images.append(Path(entry))
            continue
        kind, shape = entry
        image = np.frombuffer(content, text(kind), math.prod(shape), start).reshape(shape)
        images.append(image)
        start += image.nbytes
    return images

"""Storing a manifest in a run or a sweep, and opening it again without guessing at the data a second time."""

import json
import os
import shutil
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from capsulate.data.classes import find_class
from capsulate.data.manifest import ALONE, LeftOut, Manifest, SplitName, classes_in, classes_of
from capsulate.data.notices import Skipped
from capsulate.data.preprocessing import Preprocessing
from capsulate.data.readers.named import NAMED
from capsulate.data.readers.sources import locate, require_in_place
from capsulate.data.scanning import Data, scan_images, table_digest
from capsulate.data.stored_lists import list_of, of_type, optional_label, optional_text, pack, text, texts, unpack
from capsulate.errors import CapsulateError
from capsulate.files import patiently, read_json, write_atomically
from capsulate.options.data import GIVEN, Reading
from capsulate.options.rules import PRESENT_FORMAT
from capsulate.validation import coerce, from_mapping, require

MANIFEST_FILE = "manifest.json"

_SAME_AS_NAME = ""  # the stored path of a file whose name is its path
_NO_UNITS = pack([ALONE])
_FLAGS = "is_multilabel", "is_named", "val_is_drawn"


def write_manifest(manifest: Manifest, folder: Path, shared: Path | None = None) -> None:
    """Write manifest.json into `folder`. Data from memory is copied into `shared` or `folder`, unless it is there."""
    if manifest.source == GIVEN:
        _keep_copy(manifest, shared or folder)
    content = {
        "format": PRESENT_FORMAT,
        "source": manifest.source,
        "name": manifest.name,
        "classes": manifest.classes,
        "grouped_by": manifest.grouped_by,
        **{flag: getattr(manifest, flag) for flag in _FLAGS},
        "usual": manifest.usual and manifest.usual.to_dict(),
        "preprocessing": manifest.preprocessing and manifest.preprocessing.to_dict(),
        "reading": asdict(manifest.reading),
        "tables": dict(manifest.tables),
        "skipped": manifest.skipped,
        "names": manifest.names,
        "files": pack(_stored_paths(manifest)),
        "places": manifest.places.tolist(),
        "labels": pack(manifest.labels),
        "uncertain": pack(manifest.uncertain),
        "splits": pack(manifest.splits),
        "left_out": pack(manifest.left_out),
        "groups": pack(manifest.groups),
        "duplicate_sets": pack(manifest.duplicate_sets.tolist()),
        "units": pack(manifest.units.tolist()),
        "columns": {heading: pack(cells) for heading, cells in manifest.columns.items()},
    }
    write_atomically(folder / MANIFEST_FILE, json.dumps(content, separators=(",", ":")) + "\n")


def read_manifest(folder: Path, data: Data | None = None) -> Manifest:
    """Open the manifest in `folder`, and find its images.

    Args:
        folder: A run or a sweep.
        data: The data's new place, or the same data in memory again. By default it is where it was.
    """
    manifest, paths = _parse(folder / MANIFEST_FILE)
    if data is None:
        data = _copy_near(folder) if manifest.source == GIVEN else manifest.source
        require_in_place(str(data))
    if not isinstance(data, str | os.PathLike) or None in paths:
        return _with_images_of(manifest, scan_images(data, manifest.reading))
    return _with_files(replace(manifest, source=locate(data)[0]), paths)


def changed_tables(manifest: Manifest) -> list[Path]:
    """Return the tables that gave the manifest its labels, and that have changed or gone since."""
    files = {Path(manifest.source, path): digest for path, digest in manifest.tables.items()}
    return [file for file, digest in files.items() if not file.is_file() or table_digest(file) != digest]


def _keep_copy(manifest: Manifest, folder: Path) -> None:
    if (folder / GIVEN).exists():
        return
    assert manifest.save_copy is not None
    partial = folder / f".{GIVEN}"
    try:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        manifest.save_copy(partial)
        patiently(lambda: partial.rename(folder / GIVEN))
    except OSError as error:
        raise CapsulateError(f"Cannot keep the data in {folder}. Make room, or choose another place.") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _copy_near(folder: Path) -> Path:
    """Return the folder's own copy of data from memory, or the one that the runs of a sweep share."""
    shared = folder.resolve().parent / GIVEN
    return shared if shared.is_dir() and not (folder / GIVEN).is_dir() else folder.resolve() / GIVEN


def _root(source: str) -> Path:
    """Return the folder from which the paths of a source's files start."""
    return Path(source) if Path(source).is_dir() else Path(source).parent


def _stored_paths(manifest: Manifest) -> list[str | None]:
    """Return each file's path from the source, and None for an image that is found by reading the source again."""
    if manifest.is_named or manifest.source == GIVEN:
        return [None] * len(manifest)
    root = _root(manifest.source)
    inside, beside = (f"{folder.as_posix().removesuffix('/')}/" for folder in (root, root.parent))
    paths: list[str | None] = []
    for index, name in enumerate(manifest.names):
        image = manifest.image(index)
        if not isinstance(image, Path):
            paths.append(None)
            continue
        path = image.as_posix()
        if path.startswith(inside):
            path = path.removeprefix(inside)
        elif path.startswith(beside):
            path = f"../{path.removeprefix(beside)}"
        paths.append(_SAME_AS_NAME if path == name else path)
    return paths


def _with_files(manifest: Manifest, paths: list[str | None]) -> Manifest:
    """Return the manifest with one store of its files, in the order that they had when it was scanned."""
    require(manifest.source not in NAMED, f"This run's images are files, and {manifest.source} is a named dataset.")
    root = _root(manifest.source)
    order = np.argsort(manifest.places, kind="stable")
    files = [_file(root, paths[index] or manifest.names[index]) for index in order.tolist()]
    return replace(manifest, stores=(files,), places=np.argsort(order))


def _file(root: Path, path: str) -> Path:
    return root.parent / path.removeprefix("../") if path.startswith("../") else root / path


def _with_images_of(manifest: Manifest, scanned: Manifest) -> Manifest:
    """Return the manifest with the pixels of a new scan. Images are matched by name, and those from memory by place."""
    if manifest.source == GIVEN:
        places = np.where(manifest.places < sum(map(len, scanned.stores)), manifest.places, -1)
    else:
        by_name = dict(zip(scanned.names, scanned.places.tolist(), strict=True))
        places = np.array([by_name.get(name, -1) for name in manifest.names], np.intp)
    lost = np.flatnonzero(places < 0)
    if len(lost):
        raise CapsulateError(
            f"{scanned.source} has lost {len(lost):,} of this run's images, such as {manifest.names[lost[0]]}. "
            "Put them back, or give the data's new place with --data."
        )
    if manifest.source != GIVEN and not manifest.is_multilabel:
        _require_same_labels(manifest, scanned)
    return replace(
        manifest,
        source=scanned.source,
        is_named=scanned.is_named,
        stores=scanned.stores,
        places=places,
        redraw=scanned.redraw,
        tables={} if scanned.source == GIVEN else manifest.tables,
        save_copy=scanned.save_copy,
    )


def _require_same_labels(manifest: Manifest, scanned: Manifest) -> None:
    """An array's images are known only by their places, so other labels there mean other images."""
    now = dict(zip(scanned.names, scanned.labels, strict=True))
    for before, after in {(label, now[name]) for name, label in zip(manifest.names, manifest.labels, strict=True)}:
        if before is not None and find_class(next(iter(classes_in(after)), ""), classes_in(before)) is None:
            raise CapsulateError(
                f"The images or labels of {scanned.source} have changed since this run began. Put them back."
            )


def _parse(file: Path) -> tuple[Manifest, list[str | None]]:
    """Return the manifest without its stores, and the stored path of each image."""
    content = read_json(file, PRESENT_FORMAT)
    try:
        manifest = _from_json(content)
        _check(manifest)
        return manifest, unpack(content["files"], len(manifest), optional_text)
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).removesuffix(".")
        raise CapsulateError(f"{file} is no manifest: {cause}. Restore it from a copy.") from error


def _from_json(content: dict[str, Any]) -> Manifest:
    def whole_number(value: Any) -> int:
        return of_type(int, value)

    def preprocessing(key: str) -> Preprocessing | None:
        return None if content[key] is None else Preprocessing.from_dict(content[key])

    count = len(of_type(list, content["names"]))
    flags: dict[str, Any] = {flag: of_type(bool, content[flag]) for flag in _FLAGS}
    return Manifest(
        source=text(content["source"]),
        name=text(content["name"]),
        classes=texts(content["classes"]),
        stores=(),
        names=list_of(content["names"], text),
        places=np.array(list_of(content["places"], whole_number), np.intp),
        labels=unpack(content["labels"], count, optional_label),
        uncertain=unpack(content["uncertain"], count, texts),
        splits=unpack(content["splits"], count, lambda value: coerce("split", value, SplitName)),
        left_out=unpack(content["left_out"], count, lambda value: None if value is None else LeftOut(value)),
        groups=unpack(content["groups"], count, optional_text),
        duplicate_sets=np.array(unpack(content["duplicate_sets"], count, whole_number), np.intp),
        units=np.array(unpack(content.get("units", _NO_UNITS), count, whole_number), np.intp),
        columns={
            heading: unpack(cells, count, optional_text) for heading, cells in of_type(dict, content["columns"]).items()
        },
        grouped_by=optional_text(content["grouped_by"]),
        usual=preprocessing("usual"),
        preprocessing=preprocessing("preprocessing"),
        reading=from_mapping(Reading, of_type(dict, content["reading"]), "option"),
        tables={path: text(digest) for path, digest in of_type(dict, content["tables"]).items()},
        skipped=tuple(list_of(content["skipped"], lambda pair: Skipped(*texts(pair)))),
        **flags,
    )


def _check(manifest: Manifest) -> None:
    """Raise if the lists of a manifest contradict each other."""
    require(len(manifest.places) == len(manifest), "its images and their places differ in number")
    require("train" in manifest.parts(), "it has no training image")
    labels = {manifest.labels[index] for index in manifest.indices().tolist()}
    kind = tuple if manifest.is_multilabel else str
    require(all(isinstance(label, kind) for label in labels), "a label is missing or of the wrong kind")
    is_known = not manifest.is_settled or set(classes_of(labels)) <= set(manifest.classes)
    require(is_known, "a label is none of its classes")

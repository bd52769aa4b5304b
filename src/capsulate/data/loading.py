"""From a source to tensors: choose the images, decode them once, and label them by the names of their classes."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from capsulate import console
from capsulate.data.catalog import Part, SplitName
from capsulate.data.dataset import Dataset, Skipped, Split
from capsulate.data.decoding import decode_images
from capsulate.data.options import DataOptions
from capsulate.data.preprocessing import Preprocessing
from capsulate.data.readers.sources import locate, read_catalog, short_name
from capsulate.data.sizing import choose_preprocessing
from capsulate.data.splitting import choose_parts
from capsulate.errors import CapsulateError
from capsulate.files import guarded
from capsulate.memory import require_memory
from capsulate.validation import conform


def load_dataset(
    source: str | Path,
    options: DataOptions,
    min_side: int = 1,
    admit: Callable[[Preprocessing, Part], None] = lambda preprocessing, train: None,
) -> Dataset:
    """Read a named dataset, a folder, a CSV file or an .npz file, and warn of everything that is left out.

    `admit` may refuse the data before any of it is decoded.
    """
    location = locate(source)
    catalog = read_catalog(location, options.group)
    if "train" not in catalog.parts:
        raise CapsulateError(f"{location} has no training images. Add a train split, or give one split's own folder.")
    preprocessing = choose_preprocessing(catalog, options, min_side)
    parts = choose_parts(catalog, options)
    count = sum(map(len, parts.values()))
    require_memory(
        count * math.prod(preprocessing.held_shape),
        f"{count:,} images of {'×'.join(map(str, preprocessing.held_shape))}",
        "Use a smaller --size, --color grey, or --limit.",
    )

    admit(preprocessing, parts["train"])
    skipped = list(catalog.skipped)
    _warn_of(skipped)
    images, labels, names = _decode(parts["train"], preprocessing, skipped)
    trained = Counter(labels)
    classes = tuple(name for name in catalog.classes if name in trained)
    _warn_of_classes(catalog.classes, trained, Counter(catalog.parts["train"].labels))
    if len(classes) < 2:
        raise CapsulateError(
            f"Training needs readable images of at least two classes, and {location} has {len(classes)}. "
            "Give the folder that holds a folder for each class, or a file with several labels."
        )
    splits = {"train": _labelled(images, labels, names, classes)}
    for split in ("val", "test"):
        if split in parts:
            known = _of_classes(parts[split], classes, "Training", split)
            if loaded := _labelled(*_decode(known, preprocessing, skipped), classes):
                splits[split] = loaded

    undecided = options.color == "auto" and not catalog.usual and preprocessing.channels == 3
    if undecided and all(_is_grey(split.images) for split in splits.values()):
        preprocessing = replace(preprocessing, channels=1)
        splits = {name: replace(split, images=split.images[:, :1].contiguous()) for name, split in splits.items()}
    train, val, test = splits["train"], splits.get("val"), splits.get("test")
    return Dataset(short_name(location), location, classes, preprocessing, train, val, test, tuple(skipped))


def load_split(
    source: str | Path, preprocessing: Preprocessing, classes: Sequence[str], split: SplitName | None = None
) -> Split:
    """One of the source's own splits, labelled by a model's `classes`. By default test, else val, else all images."""
    location = locate(source)
    catalog = read_catalog(location)
    if split is None:
        split = "test" if "test" in catalog.parts else "val" if "val" in catalog.parts else "train"
        if split == "train":
            console.notify(f"{location} has no test or validation split, so every image counts, also any trained on.")
    split = conform("split", split, SplitName)
    if split not in catalog.parts:
        raise CapsulateError(f"{location} has no {split} split of its own. Choose {' or '.join(catalog.parts)}.")
    _warn_of(catalog.skipped)
    known = _of_classes(catalog.parts[split], classes, "The model", split)
    if loaded := _labelled(*_decode(known, preprocessing, []), classes):
        return loaded
    some = ", ".join(classes[:10]) + (", ..." if len(classes) > 10 else "")
    raise CapsulateError(f"{location} has no readable image of the model's classes. Label the images as {some}.")


def load_listed(source: str, preprocessing: Preprocessing, classes: Sequence[str], rows: list[list[str]]) -> Split:
    """The files that these rows of a CSV file name, with their classes. Each must still be there."""
    wanted, found = {row[0]: row[1:] for row in rows if row}, Part([], [], [])
    for part in read_catalog(source).parts.values():
        if isinstance(part.images, np.ndarray):  # whose images are known only by their places
            raise CapsulateError(f"The arrays in {source} have changed since this run.")
        cells = (str(guarded(name)).encode(errors="backslashreplace").decode() for name in part.names)
        chosen = part.take([index for index, cell in enumerate(cells) if wanted.pop(cell, None) is not None])
        found = Part([*found.images, *chosen.images], found.labels + chosen.labels, found.names + chosen.names)
    split = _labelled(*_decode(_of_classes(found, classes, "The model", "validation"), preprocessing, []), classes)
    if wanted or not split:
        raise CapsulateError(
            f"{source} has lost validation images of this run, such as {next(iter(wanted), rows[0][0])}."
        )
    return split


def _decode(
    part: Part, preprocessing: Preprocessing, skipped: list[Skipped]
) -> tuple[torch.Tensor, list[str], list[str]]:
    """The images that can be read, with their labels and names. The others are added to `skipped`."""
    images, kept, failures = decode_images(part.images, preprocessing)
    if failures and isinstance(part.images, np.ndarray):
        lost = sorted(set(range(len(part))).difference(kept))
        failures = [Skipped(part.names[index], failure.reason) for index, failure in zip(lost, failures, strict=True)]
        if not kept:
            raise CapsulateError(f"No image in the array can be read. Of {failures[0].name}: {failures[0].reason}.")
    _warn_of(failures)
    skipped += failures
    return images, [part.labels[index] for index in kept], [part.names[index] for index in kept]


def _labelled(images: torch.Tensor, labels: list[str], names: list[str], classes: Sequence[str]) -> Split:
    numbers = {name: number for number, name in enumerate(classes)}
    return Split(images, torch.from_numpy(np.array([numbers[label] for label in labels], np.int64)), tuple(names))


def _of_classes(part: Part, classes: Sequence[str], owner: str, split: str) -> Part:
    """The images of `classes`, under that spelling where only the letter case differs."""
    spelling = {}
    for label, count in Counter(part.labels).items():
        matches = [label] if label in classes else [name for name in classes if name.casefold() == label.casefold()]
        if len(matches) == 1:
            spelling[label] = matches[0]
        else:
            console.warn(f"{owner} lacks the class {label!r}; left out of the {split} split: {count} of its images.")
    known = part.take([index for index, label in enumerate(part.labels) if label in spelling])
    return replace(known, labels=[spelling[label] for label in known.labels])


def _is_grey(images: torch.Tensor) -> bool:
    return torch.equal(images[:, 0], images[:, 1]) and torch.equal(images[:, 0], images[:, 2])


def _warn_of(skipped: Iterable[Skipped]) -> None:
    for name, reason in skipped:
        console.warn(f"Skipped {console.printable(name)}: {reason}.")


def _warn_of_classes(classes: Sequence[str], trained: Counter[str], listed: Counter[str]) -> None:
    spellings: dict[str, str] = {}
    for name in classes:
        if not trained[name]:
            console.warn(f"The class {name!r} has no readable training image, and is left out.")
        elif listed[name] == 1:
            console.warn(f"The class {name!r} has only one image to learn from.")
        if (other := spellings.setdefault(name.casefold(), name)) != name:
            console.warn(f"{other!r} and {name!r} count as two classes. If they are one, spell them alike.")

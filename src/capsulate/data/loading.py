"""From a source to splits: choose the images, decode them once, and label them by the names of their classes."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from capsulate import console
from capsulate.data.catalog import Catalog, Label, Part, SplitName, classes_in
from capsulate.data.dataset import Dataset, Skipped, Split
from capsulate.data.decoded import hold
from capsulate.data.decoding import decode_images
from capsulate.data.duplicates import DROPPED, Copy, Duplicates
from capsulate.data.near_duplicates import find_copies
from capsulate.data.preprocessing import Preprocessing
from capsulate.data.readers.sources import locate, read_catalog, short_name
from capsulate.data.sizing import choose_preprocessing
from capsulate.data.splitting import Parts, choose_parts, grouped, keep_copies_together, one_fold
from capsulate.errors import CapsulateError
from capsulate.files import guarded
from capsulate.options.data import DataOptions, Reading, UnfitOptionError
from capsulate.validation import coerce, require

_ORDER: tuple[SplitName, ...] = "train", "val", "test"


def training_catalog(location: str, options: DataOptions) -> Catalog:
    """It has training images, and no validation split in which there is nothing to score."""
    catalog = read_catalog(location, options, to_train=True)
    if "train" not in catalog.parts:
        raise CapsulateError(f"{location} has no training images. Add a train split, or give one split's own folder.")
    if not options.as_is and (val := catalog.parts.get("val")):
        with console.silenced():
            usable = _of_classes(val, list(catalog.parts["train"].class_counts()), "", "")
            images, tiny = usable.images, Preprocessing(1, 1, 1)
            readable = any(isinstance(images, np.ndarray) or decode_images([images[i]], tiny).kept for i in usable.rows)
        if not readable:
            console.warn("The validation split has no readable image of a training class, so it counts as absent.")
            return replace(catalog, parts={split: part for split, part in catalog.parts.items() if split != "val"})
    return catalog


def load_dataset(
    source: str | Path,
    options: DataOptions,
    min_side: int = 1,
    admit: Callable[[Preprocessing, Part], None] = lambda preprocessing, train: None,
) -> Dataset:
    """Read a named dataset, a folder, a CSV file or an .npz file, and warn of everything that is left out.

    `admit` may refuse the data before any of it is decoded.
    """
    require(
        options.fold or not options.folds,
        f"Cross-validation trains several models. Run `capsulate sweep DATA --folds {options.folds} --out DIR`.",
    )
    location = locate(source)
    catalog = training_catalog(location, options)
    preprocessing = choose_preprocessing(catalog, options, min_side)
    parts = choose_parts(catalog, options)
    admit(preprocessing, parts["train"])
    _warn_of(catalog.skipped)
    undecided = options.color == "auto" and not catalog.usual and preprocessing.channels == 3
    parts, unreadable = hold(location, {key: parts[key] for key in _ORDER if key in parts}, preprocessing, undecided)
    _warn_of(unreadable)

    trained = (parts["train"] + parts["val"] if options.folds and "val" in parts else parts["train"]).class_counts()
    classes = tuple(name for name in catalog.classes if name in trained)
    _warn_of_classes(catalog.classes, trained, catalog.parts["train"].class_counts())
    if len(classes) < 2:
        raise CapsulateError(
            f"Training needs readable images of at least two classes, and {location} has {len(classes)}. "
            "Give the folder that holds a folder for each class, or a file with several labels."
        )
    parts = {split: _of_classes(part, classes, "Training", split) for split, part in parts.items()}
    held = np.asanyarray(parts["train"].images)
    sets = find_copies(held, np.concatenate([part.rows for part in parts.values()]))
    if options.folds:
        parts = one_fold(parts, sets, options)
    elif parts.get("val") and "val" not in catalog.parts and not options.as_is:
        parts = keep_copies_together(parts, sets, options)
    parts, copies = _sort_out_copies(parts, sets, options.drop_duplicates)

    train, val, test = (_split(parts[split], classes) if parts.get(split) else None for split in _ORDER)
    assert train is not None
    preprocessing, skipped = replace(preprocessing, channels=held.shape[1]), (*catalog.skipped, *unreadable)
    redraw = (
        catalog.redraw
        if preprocessing == catalog.usual and not (options.limit or options.per_class or options.folds)
        else None
    )
    if catalog.redraw and not redraw:
        console.warn(f"With these options the training images of {location} are fixed, and not drawn afresh.")
    return Dataset(short_name(location), location, classes, preprocessing, train, val, test, skipped, copies, redraw)


def load_split(
    source: str | Path,
    preprocessing: Preprocessing,
    classes: Sequence[str],
    split: SplitName | None = None,
    reading: Mapping[str, Any] = {},
    remembered: Mapping[str, Any] = {},
) -> Split:
    """One of the source's own splits, labelled by a model's `classes`. By default test, else val, else all images.

    Args:
        reading: Options of `Reading`.
        remembered: More of them, of which those that do not fit this source are passed over.
    """
    location = locate(source)
    catalog = _catalog_as_remembered(location, reading, remembered)
    if split is None:
        split = "test" if "test" in catalog.parts else "val" if "val" in catalog.parts else "train"
        if split == "train":
            console.notify(f"{location} has no test or validation split, so every image counts, also any trained on.")
    split = coerce("split", split, SplitName)
    if split not in catalog.parts:
        raise CapsulateError(f"{location} has no {split} split of its own. Choose {' or '.join(catalog.parts)}.")
    _warn_of(catalog.skipped)
    parts, unreadable = hold(
        f"{location}, to score", {split: _of_classes(catalog.parts[split], classes, "The model", split)}, preprocessing
    )
    _warn_of(unreadable)
    if parts[split]:
        return _split(parts[split], classes)
    some = ", ".join(classes[:10]) + (", ..." if len(classes) > 10 else "")
    raise CapsulateError(f"{location} has no readable image of the model's classes. Label the images as {some}.")


def _catalog_as_remembered(location: str, reading: Mapping[str, Any], remembered: Mapping[str, Any]) -> Catalog:
    options = Reading(**{**remembered, **reading})
    try:
        catalog = read_catalog(location, options)
        require(options.multi_label or not catalog.is_multilabel, f"{location} has several labels, and this model one.")
        return replace(catalog, parts=grouped(catalog, options.group))
    except UnfitOptionError as error:
        if error.option in reading or error.option not in remembered:
            raise
        return _catalog_as_remembered(location, reading, {k: v for k, v in remembered.items() if k != error.option})


def load_listed(options: DataOptions, preprocessing: Preprocessing, classes: Sequence[str], names: list[str]) -> Split:
    """The files that these cells of a CSV file name, with their classes. Each must still be there."""
    wanted, source, found = dict.fromkeys(names, True), locate(options.data), {}
    for split, part in read_catalog(source, options).parts.items():
        if isinstance(part.images, np.ndarray):  # whose images are known only by their places
            raise CapsulateError(f"The arrays in {source} have changed since this run.")
        cells = (str(guarded(name)).encode(errors="backslashreplace").decode() for name in part.names)
        listed = part.take([index for index, cell in enumerate(cells) if wanted.pop(cell, False)])
        found[split] = _of_classes(listed, classes, "The model", "validation")
    first, *others = hold(f"{source}, to report", found, preprocessing)[0].values()
    if wanted or not (whole := sum(others, first)):
        raise CapsulateError(
            f"{source} has lost validation images of this run, such as {next(iter(wanted), names[0])}."
        )
    return _split(whole, classes)


def _sort_out_copies(parts: Parts, sets: NDArray[np.intp], drop: bool) -> tuple[Parts, Duplicates]:
    """With `drop`, training keeps one image of a set that lies all within it and one class, and none of any other."""
    members, sizes = defaultdict(list), np.bincount(sets)
    for split, part in ((split, parts[split]) for split in _ORDER if split in parts):
        for index in np.flatnonzero(sizes[sets[part.rows]] > 1):
            row, label = int(part.rows[index]), "|".join(classes_in(part.labels[index]))
            members[sets[row]].append(Copy(split, part.names[index], label, row))
    found = [each for each in members.values() if len(each) > 1]
    if drop:
        for each in found:
            kept = len({(copy.split, copy.label) for copy in each}) == 1
            each[kept:] = [copy._replace(split=DROPPED) if copy.split == "train" else copy for copy in each[kept:]]
        train = parts["train"]
        train = train.take(~np.isin(train.rows, [copy.row for each in found for copy in each if copy.split == DROPPED]))
        if lost := sorted(parts["train"].class_counts().keys() - train.class_counts().keys()):
            raise CapsulateError(f"Every training image of {lost[0]!r} is a duplicate. Leave out --drop-duplicates.")
        parts = parts | {"train": train}
    return parts, Duplicates(tuple(map(tuple, found)))


def _split(part: Part, classes: Sequence[str]) -> Split:
    numbers = {name: number for number, name in enumerate(classes)}
    rows = {
        label: numbers[label] if isinstance(label, str) else [name in label for name in classes]
        for label in set(part.labels)
    }
    labels = torch.from_numpy(np.array([rows[label] for label in part.labels], np.int64))
    groups = None if part.groups is None else np.array(part.groups, object)
    columns = {key: np.array(cells, object) for key, cells in part.columns.items()}
    return Split(np.asanyarray(part.images), part.rows, labels, tuple(part.names), groups, columns)


def _of_classes(part: Part, classes: Sequence[str], owner: str, split: str) -> Part:
    """The images of `classes`, under that spelling where only the letter case or leading zeros differ."""

    def plain(name: str) -> str:
        return name.lstrip("0") if name.isdecimal() else name.casefold()

    spelling, known = {}, set(classes)
    if known.issuperset(counts := part.class_counts()):
        return part
    for name, count in counts.items():
        matches = [name] if name in known else [each for each in classes if plain(each) == plain(name)]
        if len(matches) == 1:
            spelling[name] = matches[0]
        else:
            what = "of its images" if isinstance(part.labels[0], str) else "of its labels"
            console.warn(f"{owner} lacks the class {name!r}; left out of the {split} split: {count} {what}.")

    def spelt(label: Label) -> Label:
        return spelling[label] if isinstance(label, str) else tuple(spelling[n] for n in label if n in spelling)

    part = part.take(
        [index for index, label in enumerate(part.labels) if isinstance(label, tuple) or label in spelling]
    )
    return replace(part, labels=list(map(spelt, part.labels)))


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

"""Data that a program passes in memory. It is read once, and stays in memory."""

import bisect
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np
import torch
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from capsulate import console
from capsulate.data.manifest import Label, SplitName, Store, classes_of, picked
from capsulate.data.paths import natural_key
from capsulate.data.pixels import as_array, channels_last
from capsulate.data.readers.catalog import Catalog, Part, class_name, joined, refuse_named_columns, split_named
from capsulate.data.readers.frames import feature_classes, is_frame, read_frame
from capsulate.data.readers.marks import Labels
from capsulate.data.readers.memory_values import is_instance, labels_of_values, stacked, take_images
from capsulate.errors import CapsulateError
from capsulate.options.data import Reading
from capsulate.validation import require


class Indexed(Protocol):
    """A pair of images and labels, a dataset of such pairs, or a table."""

    def __getitem__(self, index: Any, /) -> Any: ...


InMemory: TypeAlias = Indexed | Mapping[str, Indexed | None]
Names: TypeAlias = tuple[str, ...]  # of the classes that a dataset numbers

_KINDS = (
    "Give (images, labels), a map-style torch Dataset of such pairs, a pandas frame, a Hugging Face dataset, "
    "or a mapping from train, val and test to any of those."
)
_IMAGE_KEYS, _LABEL_KEYS = ("image", "img", "pixel_values"), ("label", "labels", "target")


def read_in_memory(data: InMemory, reading: Reading) -> Catalog:
    splits = _splits(data)
    if not all(map(is_frame, splits.values())):
        refuse_named_columns("this data", reading)
    # A split whose numbers have no names takes those of training, or else of any split.
    named = (_class_names(splits[split], 0) for split in sorted(splits, key=lambda split: split != "train"))
    usual_names = next(filter(None, named), ())
    if not reading.rules.understands_tables:
        usual_names = next(filter(None, map(_own_names, splits.values())), ())
    catalogs = {}
    for split, own in splits.items():
        if is_frame(own):
            catalogs[split] = read_frame(own, split if isinstance(data, Mapping) else None, reading)
        else:
            catalogs[split] = _read_pairs(own, split, usual_names, reading)
    catalog = joined({str(split): catalog for split, catalog in catalogs.items()})
    require(catalog.parts, f"No row of the table has an image. {_KINDS}")
    return replace(catalog, parts={split: _named(split, part) for split, part in catalog.parts.items()})


def _splits(data: InMemory) -> dict[SplitName, Any]:
    splits: dict[SplitName, Any] = {}
    by_key: Mapping[str, Any] = data if isinstance(data, Mapping) else {"train": data}
    for key, own in by_key.items():
        split = split_named(str(key))
        if split is None or split in splits:
            raise CapsulateError(f"{key!r} is no split, or names one again. {_KINDS}")
        if is_instance(own, "pandas", "Series"):  # Its index must hold the paths.
            own = own.rename("label").to_frame()
        if own is not None:
            splits[split] = own
    require(splits, f"There is no data. {_KINDS}")
    return splits


def _named(split: SplitName, part: Part) -> Part:
    """Return the part with its images in one array, if they make one, and with a name for each that is no file."""
    images = stacked(part.images)
    if isinstance(images, np.ndarray):
        return replace(part, images=images, names=[f"{split}/{row}" for row in range(len(part))])
    names = [image.as_posix() if isinstance(image, Path) else f"{split}/{row}" for row, image in enumerate(images)]
    # Files are put in the order of their paths, as those of a table are.
    order = np.array(sorted(range(len(names)), key=lambda row: natural_key(names[row])))
    ordered = replace(part, names=names).take(order)
    return replace(ordered, images=picked(images, order), rows=np.arange(len(order)))


def _own_names(dataset: Any) -> Names:
    names = getattr(dataset, "classes", None)
    is_list = isinstance(names, Sequence | np.ndarray) and not isinstance(names, str)
    return tuple(class_name(str(name)) for name in names) if names is not None and is_list else ()


def _class_names(dataset: Any, index: int) -> Names:
    """Return the names of the classes that number an item's label, also through a `Subset` or a `ConcatDataset`."""
    if is_instance(dataset, "datasets", "Dataset"):
        return next(
            (tuple(feature_classes(dataset.features[key])) for key in _LABEL_KEYS if key in dataset.features), ()
        )
    if names := _own_names(dataset):
        return names
    if isinstance(dataset, Subset) and len(dataset):
        return _class_names(dataset.dataset, int(dataset.indices[index]))
    if isinstance(dataset, ConcatDataset) and len(dataset):
        position = bisect.bisect_right(dataset.cumulative_sizes, index)
        start = dataset.cumulative_sizes[position - 1] if position else 0
        return _class_names(dataset.datasets[position], index - start)
    return ()


def _read_pairs(pairs: Any, split: SplitName, usual_names: Names, reading: Reading) -> Catalog:
    is_indexed = isinstance(pairs, Sized) and hasattr(pairs, "__getitem__") and not hasattr(pairs, "shape")
    require(is_indexed and not isinstance(pairs, IterableDataset | str), f"{type(pairs).__name__} is no data. {_KINDS}")
    if isinstance(pairs, tuple | list) and len(pairs) == 2:
        images, values, names = _halves(*pairs)
        rows_by_names = {names or usual_names: list(range(len(values)))}
    else:
        require(len(pairs), "A split has no images. Leave it out.")
        values = []
        images = take_images(_items(pairs, values), len(pairs))
        rows_by_names = _rows_by_names(pairs, usual_names)
    if not reading.rules.understands_tables:  # One list of names stood for every split.
        rows_by_names = {usual_names: list(range(len(values)))}

    labels: list[Label | None] = [None] * len(values)
    uncertain: list[tuple[str, ...]] = [()] * len(values)
    for names, rows in rows_by_names.items():
        found: Labels = labels_of_values([values[row] for row in rows], names, f"The {split} labels", reading)
        for place, row in enumerate(rows):
            labels[row] = found.labels[place]
            uncertain[row] = found.uncertain[place] if found.uncertain else ()
    classes = [name for names in rows_by_names for name in names] + classes_of(labels)
    if len(rows_by_names) > 1:
        classes.sort(key=natural_key)
    part = Part.from_array(split, images, labels, uncertain=uncertain)
    return Catalog({split: part}, list(dict.fromkeys(classes)))


def _rows_by_names(dataset: Any, usual_names: Names) -> dict[Names, list[int]]:
    """Return the items that each list of names numbers. The parts of a `ConcatDataset` may each have their own."""
    inner = dataset
    while isinstance(inner, Subset):
        inner = inner.dataset
    if not isinstance(inner, ConcatDataset):
        return {_class_names(dataset, 0) or usual_names: list(range(len(dataset)))}
    rows = defaultdict(list)
    for index in range(len(dataset)):
        rows[_class_names(dataset, index) or usual_names].append(index)
    return rows


def _halves(images: Any, labels: Any) -> tuple[Store, list[Any], Names]:
    """Return the images of a pair, its labels, and the headings of a frame that has a column for each class."""
    are_sized = all(isinstance(half, Sized) and not isinstance(half, str | os.PathLike) for half in (images, labels))
    require(are_sized, f"That pair has no images and labels. {_KINDS}")
    require(len(images) == len(labels), f"There are {len(images)} images but {len(labels)} labels. Give each one.")
    require(len(images), "A split has no images. Leave it out.")
    names: Names = ()
    if is_instance(labels, "pandas", "DataFrame"):
        if labels.shape[1] == 1:
            labels = labels.iloc[:, 0]
        else:
            names = tuple(class_name(str(heading)) for heading in labels.columns)
            labels = labels.fillna(0).to_numpy().tolist()  # An empty cell says no, as in a file.
    if is_instance(images, "pandas", "DataFrame"):
        images = images.iloc[:, 0] if images.shape[1] == 1 else images.to_numpy()
    values = labels.tolist() if hasattr(labels, "tolist") else list(labels)
    if isinstance(images, np.ndarray | torch.Tensor) and images.ndim > 1:
        return channels_last(as_array(images), isinstance(images, torch.Tensor)), values, names
    return take_images(images, len(images)), values, names


def _items(dataset: Any, labels: list[Any]) -> Iterator[Any]:
    """Yield the image of each item, and add its label to `labels`, so that no item is made twice."""
    with console.progress("Taking the images", len(dataset)) as advance:
        for index in range(len(dataset)):
            item = dataset[index]
            if isinstance(item, Mapping):
                keys = (next((key for key in keys if key in item), None) for keys in (_IMAGE_KEYS, _LABEL_KEYS))
                item = [item[key] for key in keys if key]
            is_pair = isinstance(item, Sequence) and not isinstance(item, str) and len(item) > 1
            require(is_pair, f"Item {index} is no (image, label). {_KINDS}")
            labels.append(item[1])
            yield item[0]
            advance(1)

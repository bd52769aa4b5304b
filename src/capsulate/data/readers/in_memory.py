"""Data that a program passes in memory. It is read once, and stays in memory."""

import os
from collections.abc import Mapping, Sequence, Sized
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from capsulate import console
from capsulate.data.bands import shown_values
from capsulate.data.manifest import Label, SplitName, Store, classes_of, picked
from capsulate.data.paths import natural_key
from capsulate.data.pixels import as_array, channels_last, read_picture
from capsulate.data.readers.arrays import labels_of_array
from capsulate.data.readers.catalog import Catalog, Part, class_name, split_named
from capsulate.errors import CapsulateError
from capsulate.options.data import Reading
from capsulate.validation import require

Pairs: TypeAlias = Sequence[Any] | torch.utils.data.Dataset[Any]
InMemory: TypeAlias = Pairs | Mapping[str, Pairs]

_KINDS = (
    "Give (images, labels), a map-style torch Dataset of such pairs, or a mapping from train, val and test to either."
)
_LARGEST_SHORT_SIDE = 1024


def read_in_memory(data: InMemory, reading: Reading) -> Catalog:
    splits: dict[SplitName, Any] = {}
    for key, pairs in data.items() if isinstance(data, Mapping) else [("train", data)]:
        split = split_named(str(key))
        if split is None or split in splits:
            raise CapsulateError(f"{key!r} is no split, or names one again. {_KINDS}")
        if pairs is not None:
            splits[split] = pairs
    require(splits, f"There is no data. {_KINDS}")
    named = (getattr(pairs, "classes", None) for pairs in splits.values())
    classes = [class_name(str(name)) for name in next((names for names in named if isinstance(names, Sequence)), ())]
    parts = {}
    for split, pairs in splits.items():
        images, labels = _images_and_labels(pairs)
        parts[split] = _part(split, images, _labels(labels, classes, split, reading))
    found = classes_of(parts["train"].labels if "train" in parts else ())
    return Catalog(parts, list(dict.fromkeys(classes + found)))


def _images_and_labels(pairs: Any) -> tuple[Store, list[Any]]:
    is_indexed = isinstance(pairs, Sized) and hasattr(pairs, "__getitem__") and not hasattr(pairs, "shape")
    require(
        is_indexed and not isinstance(pairs, torch.utils.data.IterableDataset),
        f"{type(pairs).__name__} is no data. {_KINDS}",
    )
    if isinstance(pairs, tuple | list) and len(pairs) == 2:
        require(all(isinstance(half, Sized) for half in pairs), f"That pair has no images and labels. {_KINDS}")
        images, labels = (half.to_numpy() if hasattr(half, "to_numpy") else half for half in pairs)
        require(len(images) == len(labels), f"There are {len(images)} images but {len(labels)} labels. Give each one.")
        require(len(images), "A split has no images. Leave it out.")
        if isinstance(images, np.ndarray | torch.Tensor) and images.ndim > 1:
            return channels_last(as_array(images), isinstance(images, torch.Tensor)), list(map(_plain, labels))
        return _store([_image(image) for image in images]), list(map(_plain, labels))
    require(len(pairs), "A split has no images. Leave it out.")
    images, labels = [], []
    with console.progress("Taking the images", len(pairs)) as advance:
        for index in range(len(pairs)):
            item = pairs[index]
            if isinstance(item, Mapping):  # as from the datasets library
                item = [item[key] for key in ("image", "img", "label", "labels") if key in item]
            require(isinstance(item, Sequence) and len(item) > 1, f"Item {index} is no (image, label). {_KINDS}")
            images.append(_image(item[0]))
            labels.append(_plain(item[1]))
            advance(1)
    return _store(images), labels


def _plain(label: Any) -> Any:
    return label.tolist() if hasattr(label, "tolist") else label


def _image(image: Any) -> Path | NDArray[Any]:
    """Return a path, or a copy of the pixels as [H, W, C]."""
    if isinstance(image, str | os.PathLike):
        return Path(image).absolute()
    if isinstance(image, Image.Image):
        with read_picture(image, "auto", 3) as picture:
            return shown_values(picture, 3)
    return np.array(channels_last(as_array(image)[None], isinstance(image, torch.Tensor))[0])


def _store(images: list[Path | NDArray[Any]]) -> Store:
    """Return one array, if the images are arrays of one shape and type."""
    arrays = [image for image in images if isinstance(image, np.ndarray)]
    if len(arrays) == len(images) and len({(array.shape, array.dtype) for array in arrays}) == 1:
        return np.stack(arrays)
    return [image if isinstance(image, Path) else _reduced(image) for image in images]


def _reduced(image: NDArray[Any]) -> NDArray[Any]:
    """Shrink a very large picture, which no network reads at its own size."""
    factor = min(image.shape[:2]) // _LARGEST_SHORT_SIDE
    if factor < 2 or image.dtype != np.uint8 or image.shape[2] not in (1, 3):
        return image
    picture = Image.fromarray(image[..., 0] if image.shape[2] == 1 else image)
    return np.atleast_3d(np.asarray(picture.reduce(factor)))


def _part(split: SplitName, images: Store, labels: Sequence[Label]) -> Part:
    """Name the images. Files are put in the order of their paths, as those of a table are."""
    if isinstance(images, np.ndarray):
        return Part.from_array(split, images, labels)
    names = [image.as_posix() if isinstance(image, Path) else f"{split}/{row}" for row, image in enumerate(images)]
    order = np.array(sorted(range(len(names)), key=lambda row: natural_key(names[row])))
    return Part.of(picked(images, order), picked(labels, order), picked(names, order))


def _labels(labels: list[Any], classes: list[str], split: SplitName, reading: Reading) -> Sequence[Label]:
    if _are_lists_of_names(labels):
        return [tuple(class_name(str(name)) for name in label) for label in labels]
    array = np.array(labels)
    require(array.dtype != object, f"A {split} label is missing, or is no number or name.")
    return labels_of_array(array, classes, f"The {split} labels", reading)


def _are_lists_of_names(labels: list[Any]) -> bool:
    """Return whether several labels are given as lists or sets, and not as rows of 0 and 1 or a column of numbers."""
    if not all(isinstance(label, list | tuple | set) for label in labels):
        return False
    is_even = len(set(map(len, labels))) == 1 and not isinstance(labels[0], set)
    if not is_even or any(isinstance(value, str) for label in labels for value in label):
        return True
    return len(labels[0]) > 1 and not all(value in (0, 1) for label in labels for value in label)

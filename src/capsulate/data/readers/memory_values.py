"""The images and the labels that a program holds, whatever their types, as those of a manifest."""

import math
import numbers
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from capsulate.data.bands import as_image, shown_values
from capsulate.data.formats.base import UnreadableImageError
from capsulate.data.manifest import Label, Store
from capsulate.data.pixels import as_array, channels_last, read_picture
from capsulate.data.readers.arrays import labels_of_array
from capsulate.data.readers.catalog import class_name
from capsulate.data.readers.marks import Labels
from capsulate.errors import CapsulateError
from capsulate.memory import machine_memory, require_memory
from capsulate.options.data import Reading

Item = Path | NDArray[Any]

_LARGEST_SHORT_SIDE = 1024


def is_instance(value: object, module: str, name: str) -> bool:
    """Return whether a value is of a library's class, without importing a library that the program does not use."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_missing(value: object) -> bool:
    if isinstance(value, float | np.floating):
        return math.isnan(value)
    pandas = sys.modules.get("pandas")
    return value is None or (pandas is not None and (value is pandas.NA or value is pandas.NaT))


def plain(value: Any) -> Any:
    """Return a tensor, an array or one of their numbers as Python's own list or number."""
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def take_images(images: Iterable[Any], count: int) -> list[Item]:
    """Return for each of `count` images a path or a copy of its pixels [H, W, C]. Too many are refused early."""
    items: list[Item] = []
    size, available = 0, machine_memory()
    for image in images:
        try:
            items.append(_item(image))
        except UnreadableImageError as error:
            raise UnreadableImageError(error.reason, f"image {len(items)} of the data") from error
        size += getattr(items[-1], "nbytes", 0)
        if len(items) % 32 == 0:  # Stacking them takes as much again.
            remedy = "Pass the paths of their files instead, or smaller images."
            require_memory(2 * size * count / len(items), f"{count:,} such images", remedy, available)
    return items


def stacked(images: Store) -> Store:
    """Return one array, if the images are arrays of one shape and type."""
    if isinstance(images, np.ndarray):
        return images
    arrays = [image for image in images if isinstance(image, np.ndarray)]
    if len(arrays) == len(images) and len({(array.shape, array.dtype) for array in arrays}) == 1:
        return np.stack(arrays)
    return images


def _item(image: Any) -> Item:
    if isinstance(image, str | os.PathLike):
        return Path(image).absolute()
    if isinstance(image, Image.Image | bytes):
        with read_picture(image, "auto", 3) as picture:
            return _reduced(shown_values(picture, 3))
    return np.array(channels_last(as_array(image)[None], isinstance(image, torch.Tensor))[0])


def _reduced(picture: NDArray[Any]) -> NDArray[Any]:
    """Shrink a very large photograph, which no network reads at its own size."""
    factor = min(picture.shape[:2]) // _LARGEST_SHORT_SIDE
    if factor < 2 or picture.dtype != np.uint8 or picture.shape[2] not in (1, 3):
        return picture
    return np.atleast_3d(np.asarray(as_image(picture).reduce(factor)))


def labels_of_values(values: Sequence[Any], classes: Sequence[str], where: str, reading: Reading) -> Labels:
    """Return the labels that names, numbers, rows of 0 and 1, or lists of names give. Any of them may be missing.

    Args:
        values: One for each image.
        classes: The names that numbers stand for, if they are known.
        where: What a message calls the values.
        reading: Whether an image may have several labels.
    """
    values = [value if is_missing(value) else plain(value) for value in values]
    rows = [row for row, value in enumerate(values) if not is_missing(value)]
    present = [values[row] for row in rows]
    if _are_rows(present) or all(isinstance(value, numbers.Real) for value in present):
        found = labels_of_array(np.array(present), list(classes), where, reading)
    else:
        found = Labels([_label(value, classes, where) for value in present])
    # pandas has NaN for an empty cell, which with several labels is an image that has none of them.
    labels: list[Label | None] = [None if value is None else "" for value in values]
    uncertain: list[tuple[str, ...]] = [()] * len(values)
    for place, row in enumerate(rows):
        labels[row] = found.labels[place]
        uncertain[row] = found.uncertain[place] if found.uncertain else ()
    return Labels(labels, uncertain if found.uncertain else None)


def _are_rows(values: list[Any]) -> bool:
    """Return whether the values are a column of numbers, or rows that say yes or no for each class."""
    if not values or not all(isinstance(value, list) and len(value) == len(values[0]) > 0 for value in values):
        return False
    cells = [cell for value in values for cell in value]
    if not all(isinstance(cell, numbers.Real) for cell in cells):
        return False
    return len(values[0]) == 1 or all(cell in (0, 1, -1) or cell % 1 != 0 for cell in cells)


def _label(value: Any, classes: Sequence[str], where: str) -> Label:
    if isinstance(value, list | tuple | set | frozenset):
        return tuple(_name(item, classes, where) for item in value)
    return _name(value, classes, where)


def _name(value: Any, classes: Sequence[str], where: str) -> str:
    if isinstance(value, bytes | str):
        return class_name(value.decode(errors="backslashreplace") if isinstance(value, bytes) else value)
    if not isinstance(value, numbers.Real) or value % 1 != 0:
        raise CapsulateError(f"{where} must be whole numbers, names or lists of them, and one is {value!r:.60}.")
    number = int(float(value))
    if classes and not 0 <= number < len(classes):
        raise CapsulateError(f"{where} must count from 0 to {len(classes) - 1}, since that many classes are named.")
    return classes[number] if classes else str(number)

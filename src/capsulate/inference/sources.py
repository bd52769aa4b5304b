"""The images that `predict`, `embed` and `explain` take: files, folders, PIL images and arrays."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from capsulate import console
from capsulate.data import Preprocessing, Skipped, decode_images, find_images
from capsulate.errors import CapsulateError
from capsulate.validation import require

OnUnreadable = Callable[[Skipped], None]

_CHANNEL_COUNTS = range(1, 5)


def single_images(images: Any, preprocessing: Preprocessing) -> Iterator[Any]:
    """Yield the images one by one. A folder stands for the files under it, and a stack for its images."""
    if isinstance(images, str | os.PathLike):
        found = find_images([os.fspath(images)])
        require(found, f"There is no image in {images}. Give image files, or a folder that holds some.")
        yield from found
    elif isinstance(images, np.ndarray | Tensor):
        yield from images if _is_stack(tuple(images.shape), preprocessing) else [images]
    elif isinstance(images, Image.Image):
        yield images
    elif isinstance(images, Iterable) and not isinstance(images, bytes):
        for item in images:
            if isinstance(item, np.ndarray | Tensor) and item.ndim < 4:
                yield item
            else:
                yield from single_images(item, preprocessing)
    else:
        raise CapsulateError(f"An image is a path, a PIL image or an array, not {type(images).__name__}.")


def decode_sources(
    sources: list[Any],
    preprocessings: Sequence[Preprocessing],
    on_unreadable: OnUnreadable | None = None,
    first_number: int = 0,
) -> tuple[dict[Preprocessing, Tensor], list[int]]:
    """Return the images that can be read, decoded in each of these ways, and their places among the sources.

    Without `on_unreadable`, one that cannot be read is an error. Messages count from `first_number`.
    """
    with console.silenced():
        decoded = {preprocessing: decode_images(sources, preprocessing) for preprocessing in preprocessings}
    _, kept, skipped = decoded[preprocessings[0]]
    lost = sorted(set(range(len(sources))) - set(kept))
    for index, (_, reason) in zip(lost, skipped, strict=True):
        name = path_of(sources[index]) or f"image {first_number + index}"
        if on_unreadable is None:
            raise CapsulateError(f"Cannot read {name}: {reason}.")
        on_unreadable(Skipped(name, reason))
    return {preprocessing: result.images for preprocessing, result in decoded.items()}, kept


def path_of(source: object) -> str | None:
    return str(source) if isinstance(source, Path) else None


def _is_stack(shape: tuple[int, ...], preprocessing: Preprocessing) -> bool:
    if len(shape) != 3 or shape[2] in _CHANNEL_COUNTS or preprocessing.color == "auto":
        return len(shape) > 3
    require(
        shape[0] not in (3, 4) or preprocessing.channels == 3,
        f"An array of shape {list(shape)} may be one colour image or {shape[0]} grey ones. "
        "Pass [array] for one, or list(array) for several.",
    )
    return shape[0] not in (3, 4)

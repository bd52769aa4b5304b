"""The images that `predict`, `embed` and `explain` take: files and their contents, folders, PIL images and arrays."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from capsulate import console
from capsulate.data import Preprocessing, Skipped, decode_images, find_images
from capsulate.data.pixels import with_content_read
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
    elif is_one_image(images):
        yield with_content_read(images)  # once, though each member of an ensemble decodes it
    elif isinstance(images, Iterable):
        for item in images:
            if isinstance(item, np.ndarray | Tensor) and item.ndim < 4:
                yield item
            else:
                yield from single_images(item, preprocessing)
    else:
        raise CapsulateError(
            f"An image is a path, bytes, a binary file, a PIL image or an array, not {type(images).__name__}."
        )


def is_one_image(images: object) -> bool:
    """Return whether this is a PIL image or a file's content, which must not be taken for several images."""
    return isinstance(images, Image.Image | bytes | bytearray | memoryview) or hasattr(images, "read")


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
    reasons: dict[int, str] = {}
    for result in decoded.values():
        lost = sorted(set(range(len(sources))) - set(result.kept))
        reasons |= {index: skipped.reason for index, skipped in zip(lost, result.skipped, strict=True)}
    for index in sorted(reasons):
        name = path_of(sources[index]) or f"image {first_number + index}"
        if on_unreadable is None:
            raise CapsulateError(f"Cannot read {name}: {reasons[index]}.")
        on_unreadable(Skipped(name, reasons[index]))
    kept = [index for index in range(len(sources)) if index not in reasons]
    images = {}
    for preprocessing, result in decoded.items():
        # One member of an ensemble may read what another cannot.
        is_kept = [index not in reasons for index in result.kept]
        images[preprocessing] = result.images if all(is_kept) else result.images[is_kept]
    return images, kept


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

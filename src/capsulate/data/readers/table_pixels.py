"""Images that stand in a table itself: all in one cell, or a pixel in each."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capsulate.data.readers.sheet import LEAST_PIXELS, Row
from capsulate.errors import CapsulateError

_NUMBER = re.compile(r"-?\d+(\.\d*)?([eE][-+]?\d+)?")
_BETWEEN = str.maketrans("[](),;", "      ")
_COMPARED_IMAGES = 100


def pixel_cell(cells: list[str]) -> int | None:
    """Return the first cell of a row of data that holds pixels."""
    numbers = [place for place, cell in enumerate(cells) if _NUMBER.fullmatch(cell)]
    steps = np.diff([float(cells[place]) for place in numbers])
    if len(numbers) >= LEAST_PIXELS and not (steps == 1).all():  # which would be a header
        return numbers[0]
    return next((place for place, cell in enumerate(cells) if is_picture(cell)), None)


def is_picture(cell: str) -> bool:
    words = cell.translate(_BETWEEN).split()
    return len(words) >= LEAST_PIXELS and all(map(_NUMBER.fullmatch, words))


def pixel_columns(headings: list[str]) -> list[int]:
    """Return the columns that are numbered alike, as pixel1, 3x7 or just 12, if they are enough for an image."""
    kinds = [re.sub(r"\d+", "0", heading.casefold()) for heading in headings]
    counts = Counter(kinds)
    return [place for place, kind in enumerate(kinds) if "0" in kind and counts[kind] >= LEAST_PIXELS]


def has_spare_column(count: int) -> bool:
    """Return whether so many columns are an image's and one more, as in a table without names."""
    return _square(count) is None and _square(count - 1) is not None


def read_pixels(title: str, row: Row, columns: Sequence[int]) -> NDArray[Any]:
    """Return the pixels of one row, as one flat array."""
    try:
        cells = [row.cells[column] for column in columns]
        values = np.array(cells[0].translate(_BETWEEN).split() if len(cells) == 1 else cells, np.float32)
    except (IndexError, ValueError) as error:
        raise CapsulateError(f"{title}, line {row.line} has a pixel that is missing or no number. Mend it.") from error
    return as_bytes(values)


def as_bytes(values: NDArray[Any]) -> NDArray[Any]:
    """Return the values as bytes, if they are such."""
    levels = values.clip(0, 255).round()
    return levels.astype(np.uint8) if (levels == values).all() else values


def as_images(title: str, rows: Sequence[NDArray[Any]], places: list[str], last_heading: str) -> NDArray[Any]:
    """Return [N, H, W, C]. Colour may be stored by pixel or by plane, and only the right order gives smooth images."""
    count = len(rows[0])
    for values, place in zip(rows, places, strict=True):
        if len(values) != count:
            raise CapsulateError(f"{title}, {place} has {len(values)} pixels, and {places[0]} has {count}.")
    images = np.stack(rows)
    if images.dtype == np.uint8 and images.max() == 1:
        images *= 255
    corner = [int(number) for number in re.findall(r"\d{1,5}", last_heading)]
    if len(corner) == 2:  # A heading such as 28x28 gives the shape, counted from 1 or from 0.
        for size in corner, [number + 1 for number in corner]:
            if math.prod(size) == count and min(size) > 1:
                return images.reshape(-1, *size, 1)
    shape = _square(count)
    if shape is None:
        raise CapsulateError(f"An image in {title} has {count} values, which make no square. Save them as .npz.")
    side, channels = shape
    by_pixel = images.reshape(-1, side, side, channels)
    by_plane = images.reshape(-1, channels, side, side).transpose(0, 2, 3, 1)
    return min(by_pixel, by_plane, key=_roughness)


def _roughness(images: NDArray[Any]) -> float:
    return float(np.abs(np.diff(images[:_COMPARED_IMAGES].astype(np.float32), axis=1)).mean())


def _square(count: int) -> tuple[int, int] | None:
    """Return the side and the channels of a square image with so many values, if there is one."""
    for channels in 1, 3:
        side = math.isqrt(count // channels)
        if channels * side**2 == count:
            return side, channels
    return None

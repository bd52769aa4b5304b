"""Images that stand in a table itself: all in one cell, or a pixel in each."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capsulate.data.readers.delimited import LEAST_PIXELS, Row
from capsulate.errors import CapsulateError

_NUMBER = re.compile(r"-?\d+(\.\d*)?([eE][-+]?\d+)?")
_BETWEEN = str.maketrans("[](),;", "      ")
_COMPARED_IMAGES = 100


def pixel_cell(cells: list[str]) -> int | None:
    """The first cell of a row of data that holds pixels."""
    numbers = [place for place, cell in enumerate(cells) if _NUMBER.fullmatch(cell)]
    steps = np.diff([float(cells[place]) for place in numbers])
    if len(numbers) >= LEAST_PIXELS and not (steps == 1).all():  # which would be a header
        return numbers[0]
    return next((place for place, cell in enumerate(cells) if is_picture(cell)), None)


def is_picture(cell: str) -> bool:
    words = cell.translate(_BETWEEN).split()
    return len(words) >= LEAST_PIXELS and all(map(_NUMBER.fullmatch, words))


def pixel_columns(headings: list[str]) -> list[int]:
    """Those that are numbered alike, as pixel1, 3x7 or just 12, if they are enough for an image."""
    kinds = [re.sub(r"\d+", "0", each.casefold()) for each in headings]
    counts = Counter(kinds)
    return [place for place, kind in enumerate(kinds) if "0" in kind and counts[kind] >= LEAST_PIXELS]


def has_spare_column(count: int) -> bool:
    """Whether so many are an image's and one more, as in a table without names."""
    return _square(count) is None and _square(count - 1) is not None


def read_pixels(file: Path, row: Row, columns: Sequence[int]) -> NDArray[Any]:
    """[values], as bytes if they are such."""
    try:
        cells = [row.cells[column] for column in columns]
        values = np.array(cells[0].translate(_BETWEEN).split() if len(cells) == 1 else cells, np.float32)
    except (IndexError, ValueError) as error:
        raise CapsulateError(f"{file}, line {row.line} has a pixel that is missing or no number. Mend it.") from error
    levels = values.clip(0, 255).round()
    return levels.astype(np.uint8) if (levels == values).all() else values


def as_images(file: Path, rows: Sequence[NDArray[Any]], lines: list[int], last_heading: str) -> NDArray[Any]:
    """[N, H, W, C]. Colour may be stored by pixel or by plane, and only the right order gives smooth images."""
    count = len(rows[0])
    for values, line in zip(rows, lines, strict=True):
        if len(values) != count:
            raise CapsulateError(f"{file}, line {line} has {len(values)} pixels, and line {lines[0]} has {count}.")
    images = np.stack(rows)
    if images.dtype == np.uint8 and images.max() == 1:
        images *= 255
    if len(corner := list(map(int, re.findall(r"\d{1,5}", last_heading)))) == 2:
        for first in 1, 0:
            if math.prod(size := [each + 1 - first for each in corner]) == count and min(size) > 1:
                return images.reshape(-1, *size, 1)
    if not (shape := _square(count)):
        raise CapsulateError(f"An image in {file} has {count} values, which make no square. Save them as .npz.")
    side, channels = shape
    orders = images.reshape(-1, side, side, channels), images.reshape(-1, channels, side, side).transpose(0, 2, 3, 1)
    return min(orders, key=lambda each: np.abs(np.diff(each[:_COMPARED_IMAGES].astype(np.float32), axis=1)).mean())


def _square(count: int) -> tuple[int, int] | None:
    """The side and the channels."""
    return next(((side, each) for each in (1, 3) if each * (side := math.isqrt(count // each)) ** 2 == count), None)

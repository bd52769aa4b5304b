"""Choosing the preprocessing that suits the data, where the user has not."""

import math
import statistics
from contextlib import suppress

import numpy as np

from capsulate import console
from capsulate.data.catalog import Catalog, Part
from capsulate.data.decoding import quiet_pillow
from capsulate.data.pixels import UnreadableImageError, upright_size
from capsulate.data.preprocessing import Preprocessing
from capsulate.options.data import DataOptions

_PROBED_FILES = 200
_LARGEST_NATIVE_SIDE = 64
USUAL_SIDE = 44
_NEARLY_SQUARE = 1.2
_LONGEST_ASPECT = 4


def choose_preprocessing(
    catalog: Catalog, options: DataOptions, min_side: int, side: int = USUAL_SIDE
) -> Preprocessing:
    """Files of unknown colour get 3 channels here, since only decoding them all shows whether they are grey."""
    usual, train = catalog.usual, catalog.parts["train"]
    if options.size:
        height, width = options.size
    else:
        size = (usual.height, usual.width) if usual else _suitable_size(_sizes(train), side)
        least = max(min(size), min_side)
        height, width = (each * least // min(size) for each in size)
        if least > min(size):
            console.notify(
                f"The network cannot read {size[0]}×{size[1]}, so the images are enlarged to {height}×{width}."
            )
    if options.color != "auto":
        channels = 1 if options.color == "grey" else 3
    elif usual:
        channels = usual.channels
    else:
        channels = train.images.shape[3] if isinstance(train.images, np.ndarray) else 3
    return Preprocessing(height, width, channels, options.fit or (usual.fit if usual else "stretch"), options.margin)


def typical_side(part: Part) -> float:
    """Of a square with the median image's area."""
    return math.sqrt(statistics.median([height * width for height, width in _sizes(part)] or [0]))


def _sizes(part: Part) -> list[tuple[int, int]]:
    if isinstance(part.images, np.ndarray):
        return [(part.images.shape[1], part.images.shape[2])]
    sizes = []
    with quiet_pillow():
        for row in part.rows[:: len(part) // _PROBED_FILES + 1]:
            with suppress(UnreadableImageError):  # Decoding will name it.
                sizes.append(upright_size(part.images[row]))
    return sizes


def _suitable_size(sizes: list[tuple[int, int]], side: int) -> tuple[int, int]:
    if not sizes:
        return side, side
    commonest = statistics.mode(sizes)
    if max(commonest) <= _LARGEST_NATIVE_SIDE and sizes.count(commonest) >= 0.9 * len(sizes):
        return commonest
    # With quartiles, a mix of portraits and landscapes comes out square.
    low, middle, high = np.quantile([width / height for height, width in sizes], (0.25, 0.5, 0.75))
    aspect = middle if low > _NEARLY_SQUARE or high < 1 / _NEARLY_SQUARE else 1
    stretch = math.sqrt(min(max(aspect, 1 / _LONGEST_ASPECT), _LONGEST_ASPECT))
    return 4 * round(side / stretch / 4), 4 * round(side * stretch / 4)

"""Small versions of images, and their eight orientations, for comparing images with each other."""

from functools import cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Levels: TypeAlias = NDArray[np.float32]  # grey levels from 0 to 255
Rows: TypeAlias = NDArray[np.intp]

ORIENTATIONS = 8  # four right angles, each also mirrored. Orientation 0 leaves an image as it is.
TRANSPOSED = 4  # the bit of an orientation that swaps height and width
VALUES_AT_ONCE = 2**19

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def thumbnails(pixels: NDArray[np.uint8], rows: Rows, side: int) -> Levels:
    """Return these rows of [M, channels, H, W] as [N, channels, side, side], a few at a time to spare memory."""
    result = np.empty((len(rows), pixels.shape[1], side, side), np.float32)
    step = VALUES_AT_ONCE // pixels[0].size + 1
    for start in range(0, len(rows), step):
        result[start : start + step] = shrink(pixels[rows[start : start + step]], side)
    return result


def shrink(images: NDArray[Any], side: int) -> Levels:
    """Average [..., H, W] over a square grid of cells, which gives [..., side, side]."""
    *leading, height, width = images.shape
    levels = images.astype(np.float32)
    if height == width == side:
        return levels
    narrow = levels.reshape(-1, width) @ _cell_weights(width, side).T
    return _cell_weights(height, side) @ narrow.reshape(*leading, height, side)


def grey(images: NDArray[Any]) -> Levels:
    """Return the brightness of [..., channels, H, W] as [..., H, W]. Channels that are no colours count alike."""
    channels = images.shape[-3]
    weights = _LUMA if channels == 3 else np.full(channels, 1 / channels, np.float32)
    brightness: Levels = np.einsum("...chw,c->...hw", images, weights)
    return brightness


def orient(images: NDArray[Any], orientation: int) -> NDArray[Any]:
    """Return a view of [..., H, W] in one of the eight orientations."""
    if orientation & 1:
        images = images[..., ::-1]
    if orientation & 2:
        images = images[..., ::-1, :]
    if orientation & TRANSPOSED:
        images = images.swapaxes(-1, -2)
    return images


def root_mean_square(values: Levels) -> Levels:
    """Reduce [N, ...] to [N]."""
    result: Levels = np.sqrt(np.square(values).mean(tuple(range(1, values.ndim))))
    return result


@cache
def _cell_weights(length: int, cells: int) -> Levels:
    """Return [cells, length]: the share of each cell that each pixel covers."""
    edges = np.linspace(0, length, cells + 1)[:, None]
    pixels = np.arange(length)
    overlaps = np.minimum(edges[1:], pixels + 1) - np.maximum(edges[:-1], pixels)
    weights: Levels = (overlaps.clip(0) * cells / length).astype(np.float32)
    return weights

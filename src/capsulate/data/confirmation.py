"""Telling a copy from a lookalike, at the images' own size.

Two parts under one fixed camera look alike in any thumbnail. At full size one has a mark that the other lacks, or each
has a grain of its own, from its surface or from the sensor. Resizing and recompression do neither: they blur and ring
where there is detail already, and they keep or flatten the grain.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from capsulate.data.thumbnails import Levels, grey, orient

# Limits are in grey levels of 255. The error is the root mean square of the blurred difference.
_LARGEST_ERROR_OF_RECOMPRESSION = 3.6
_LEAST_MARK = 2.5
_MARK_OVER_ERROR = 3.75
# The share of the contrast round a pixel by which two copies may differ there.
_RINGING_OF_RECOMPRESSION = 0.18
_RINGING_OF_RESAMPLING = 0.25

_OUTLYING_SHARE = 0.001
_FLAT_SHARE = 0.4  # grain is measured in this share of the image, where it is flattest
_SHARED_GRAIN_CREDIT = 2  # JPEG keeps only a part of the grain, so what two images share counts double
_GRAIN_OVER_ERROR = 0.37  # the noise of two exposures gives about 0.65, and the blocks of a JPEG file up to 0.3
_LEAST_GRAIN = 0.2
_MOST_GRAIN = 0.6


def show_one_picture(first: NDArray[Any], second: NDArray[Any], orientation: int) -> bool:
    """Return whether two lookalikes [channels, H, W] of any sizes are copies, with the second in this orientation."""
    is_resampled = first.shape != second.shape or orientation != 0
    images = _at_one_size(grey(first), orient(grey(second), orientation))
    if first.dtype != np.uint8:
        images = _as_grey_levels(images)
    smooth = _blurred(images, 3)
    difference = np.abs(smooth[0] - smooth[1])
    error = math.sqrt(np.square(difference).mean())
    if not is_resampled and error > _LARGEST_ERROR_OF_RECOMPRESSION:
        return False

    ringing = _contrast(images, 5).min(0) * (_RINGING_OF_RESAMPLING if is_resampled else _RINGING_OF_RECOMPRESSION)
    has_mark = (difference > _LEAST_MARK + _MARK_OVER_ERROR * error + ringing).any()
    return not has_mark and _own_grain(smooth) <= min(max(_GRAIN_OVER_ERROR * error, _LEAST_GRAIN), _MOST_GRAIN)


def _own_grain(smooth: Levels) -> float:
    """Return how much of the weaker grain in two images [2, H, W] the other's grain does not explain."""
    structure = _contrast(_blurred(smooth.mean(0), 3), 9)
    is_flat = structure <= np.quantile(structure, _FLAT_SHARE)
    first, second = (grain[is_flat] for grain in smooth - _blurred(smooth, 9))
    weaker = min(np.square(first).mean(), np.square(second).mean())
    return math.sqrt(max(weaker - _SHARED_GRAIN_CREDIT * (first * second).mean(), 0))


def _at_one_size(first: Levels, second: Levels) -> Levels:
    """Return both as [2, H, W], with the lesser height and the lesser width."""
    size = min(first.shape[1], second.shape[1]), min(first.shape[0], second.shape[0])
    pictures = (Image.fromarray(np.ascontiguousarray(image)) for image in (first, second))
    return np.stack([np.asarray(picture.resize(size, Image.Resampling.BICUBIC)) for picture in pictures])


def _as_grey_levels(images: Levels) -> Levels:
    """Bring the values of deep images, which may be in any unit, to a span of 255. Hot pixels have no say in it."""
    low, high = np.quantile(images, [_OUTLYING_SHARE, 1 - _OUTLYING_SHARE]).tolist()
    levels: Levels = (images - low) * np.float32(255 / (high - low or 1))
    return levels


def _blurred(images: Levels, side: int) -> Levels:
    """Return the mean of the square round each pixel of [..., H, W]."""
    return _over_squares(np.add, images, side) / np.float32(side**2)


def _contrast(images: Levels, side: int) -> Levels:
    """Return the range of the square round each pixel of [..., H, W]."""
    return _over_squares(np.maximum, images, side) - _over_squares(np.minimum, images, side)


def _over_squares(combine: np.ufunc, images: Levels, side: int) -> Levels:
    """Combine shifted views, which for such small squares is several times as fast as SciPy's filters."""
    *leading, height, width = images.shape
    padded = np.pad(images, [(0, 0)] * len(leading) + [(side // 2, side // 2)] * 2, "edge")
    columns = padded[..., :height, :].copy()
    for shift in range(1, side):
        combine(columns, padded[..., shift : shift + height, :], out=columns)
    squares = columns[..., :width].copy()
    for shift in range(1, side):
        combine(squares, columns[..., shift : shift + width], out=squares)
    return squares

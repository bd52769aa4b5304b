"""Which values of a deep image are black and white, found so that hot pixels do not decide it.

A deep image has anything but unsigned bytes: more bits, signed values or floats.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from capsulate.data.formats.base import UnreadableImageError

Range: TypeAlias = tuple[float, float]

OUTLYING_PART = 50  # One pixel in so many may be an outlier, at either end.
HEADROOM = 0.25  # Where outliers are cut off, this share of the range is left for them, so that they still stand out.

_REACH = 2  # Values within so many times the range of the rest are no outliers.
_ODD_IMAGES = 0.1  # of a class
_VALUES_FOR_QUANTILES = 2**18
_LARGEST_VALUE = 1e30  # Beyond it, floats are marks for missing values.
FULL_SCALES = 255, 1023, 4095, 16383, 65535
_OVERSHOOT = 1.05  # Resampling leaves values a little above white.
# The usual whites of floats and of 16 bits, with the least share of each that data must span to be scaled by it.
_USUAL_WHITES = {1: 1 / 8, 255: 1 / 8, 65535: 1 / 4}


class Extent(NamedTuple):
    """The values of one image."""

    least: float
    low: float
    """The least, without outliers."""
    high: float
    """The most, without outliers."""
    most: float


def extent_of(values: NDArray[Any]) -> Extent:
    """Measure [H, W, C]. An outlier is among the extreme pixels, and in no patch of 3×3 that is as extreme."""
    sample = values.ravel()[:: (values.size // _VALUES_FOR_QUANTILES) | 1]
    outliers = min(max(1, sample.size // OUTLYING_PART), (sample.size - 1) // 2)
    ordered = np.partition(sample, [outliers, -1 - outliers])
    low, high = float(ordered[outliers]), float(ordered[-1 - outliers])
    if min(values.shape[:2]) >= 3:
        low = min(low, float(_over_patches(values, np.maximum).min()))
        high = max(high, float(_over_patches(values, np.minimum).max()))
    return Extent(float(values.min()), low, high, float(values.max()))


def shared_range(classes: Iterable[Sequence[Extent]]) -> Range:
    """Return one range for the images of some classes. A few odd images do not widen it, but a rare class does."""
    tables = [np.array(extents, np.float64) for extents in classes if extents]
    low = min(np.quantile(table[:, 1], _ODD_IMAGES, method="higher") for table in tables)
    high = max(np.quantile(table[:, 2], 1 - _ODD_IMAGES, method="lower") for table in tables)
    values = np.concatenate(tables).ravel()
    if high <= low:
        low, high = values.min(), values.max()
    width = high - low
    near = values[(values >= low - _REACH * width) & (values <= high + _REACH * width)]
    black = min(near.min(), low - HEADROOM * width) if values.min() < near.min() else near.min()
    white = max(near.max(), high + HEADROOM * width) if values.max() > near.max() else near.max()
    if values.min() >= 0:
        black = max(black, 0)
    # The shortest decimals that give the same float32 are easy to read, and survive a recipe file.
    black, white = (float(str(np.float32(value))) for value in (black, white))
    return (black, white) if white > black else (min(black, 0), max(black, 0) or 1)


def usual_range(measured: Range) -> Range:
    """Return 0 to 1, 255 or 65,535 for data that fills a good part of that, and else the measured range."""
    low, high = measured
    for white, least_share in _USUAL_WHITES.items():
        if low >= 0 and high <= white * _OVERSHOOT and high - low >= white * least_share:
            return 0.0, float(white)
    return measured


def full_scale(high: float, may_be_fractions: bool) -> float | None:
    """Return the white of the least depth that holds this value: 1 for fractions, 255, 1,023 and so on to 65,535."""
    scales = (1, *FULL_SCALES) if may_be_fractions else FULL_SCALES
    return next((float(white) for white in scales if high <= white * _OVERSHOOT), None)


def without_gaps(values: NDArray[Any], no_data: float | None) -> NDArray[Any]:
    """Return [H, W, C] with the median of its channel for each value that is missing: NaN, infinite or `no_data`."""
    if values.dtype.kind != "f" and (no_data is None or values.dtype == np.uint8):
        return values
    is_known = np.abs(values) < np.float32(_LARGEST_VALUE) if values.dtype.kind == "f" else np.ones(values.shape, bool)
    if no_data is not None:
        is_known &= values != no_data
    if is_known.all():
        return values
    if not is_known.any():
        raise UnreadableImageError("all its values are NaN, infinite or marked as missing")
    filled = values.copy()
    for channel in range(values.shape[2]):
        plane, known = filled[..., channel], is_known[..., channel]
        plane[~known] = np.median(plane[known] if known.any() else values[is_known])
    return filled


def to_bytes(values: NDArray[Any], byte_range: Range | None) -> NDArray[np.uint8]:
    """Return [H, W, C] for a model of 8-bit images, whose `byte_range` is that of the deep images it has seen."""
    if values.dtype == np.uint8:
        return values
    low, high = float(values.min()), float(values.max())
    is_float = values.dtype.kind in "bf"
    is_16_bit = not is_float and values.itemsize == 2
    if is_float and low >= 0 and high < 2:  # Resampling can leave values a little above 1.
        black, white = 0.0, 1.0
    elif low >= 0 and high <= 255 and not (byte_range and is_16_bit):
        black, white = 0.0, 255.0
    elif byte_range:
        black, white = byte_range
    elif is_float and low < 0:
        raise UnreadableImageError(
            f"its values run from {low:.3g} to {high:.3g}, and the model was trained on 8-bit images; "
            "pass pixels from 0 to 1 or 0 to 255, not standardised ones"
        )
    else:
        black, white = (0.0, 65535.0) if low == high else usual_range(shared_range([[extent_of(values)]]))
    scaled = (values.astype(np.float32) - black) * (255 / (white - black))
    return scaled.round(out=scaled).clip(0, 255, out=scaled).astype(np.uint8)


def to_values(values: NDArray[Any], byte_range: Range | None, is_array: bool) -> NDArray[Any]:
    """Return float32 [H, W, C] for a deep model, in whose units `byte_range` is the black and white of 8 bits."""
    floats = values.astype(np.float32, copy=False)
    if values.dtype == np.uint8:
        if byte_range is None:
            raise UnreadableImageError(
                "it has 8 bits, and no common scale with the deeper training images; "
                "give its raw values, or train with --range image"
            )
        black, white = byte_range
        return floats if byte_range == (0, 255) else floats / 255 * (white - black) + black
    # Arrays of pictures come from 0 to 1 or from 0 to 255, and a model that was trained on one kind takes both.
    if is_array and byte_range == (0, 255) and values.dtype.kind in "bf" and 0 <= floats.min() <= floats.max() <= 1:
        return floats * 255
    if is_array and byte_range == (0, 1) and 2 <= floats.max() <= 255 and extent_of(floats).high >= 2:
        return floats / 255
    return floats


def own_ranges(images: Tensor) -> tuple[Tensor, Tensor]:
    """Return the black and the white of each of float [N, C, H, W], as two of [N, 1, 1, 1].

    The exports do this too, so `lowered/c/own_range.c` has to stay in step with it.
    """
    values = images.flatten(1)
    outliers = math.prod(images.shape[1:]) // OUTLYING_PART
    darkest = values.topk(outliers + 1, largest=False).values
    brightest = values.topk(outliers + 1).values
    low, high = darkest[:, -1], brightest[:, -1]
    if min(images.shape[2:]) >= 3:
        low = torch.minimum(low, functional.max_pool2d(images, 3, 1).flatten(1).amin(1))
        high = torch.maximum(high, -functional.max_pool2d(-images, 3, 1).flatten(1).amin(1))
    headroom = HEADROOM * (high - low)
    black = torch.where(high > low, torch.maximum(darkest[:, 0], low - headroom), darkest[:, 0])
    white = torch.where(high > low, torch.minimum(brightest[:, 0], high + headroom), brightest[:, 0])
    return black.view(-1, 1, 1, 1), white.view(-1, 1, 1, 1)


def _over_patches(values: NDArray[Any], combine: np.ufunc) -> NDArray[Any]:
    """Combine every patch of 3×3 in [H, W, C], which gives [H − 2, W − 2, C]."""
    rows = combine(combine(values[:-2], values[1:-1]), values[2:])
    return combine(combine(rows[:, :-2], rows[:, 1:-1]), rows[:, 2:])  # type: ignore[no-any-return]

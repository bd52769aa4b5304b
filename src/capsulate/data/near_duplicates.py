"""Finding the images that are copies of each other, also after resizing, recompression, mirroring or a quarter turn.

Each step passes fewer pairs to a dearer one:

1. Thumbnails of 8×8 pixels, described in a way that no orientation changes, propose pairs.
2. Thumbnails of 32×32 pixels say which of those look alike. Resampling leaves an error that is small, small beside the
   image's own detail, and spread over it. Another view, another light or another hand breaks one of the three.
3. The two images are read again at their own size, where `confirmation.py` looks for what tells them apart.
"""

import math
from collections import Counter
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from capsulate.data.confirmation import show_one_picture
from capsulate.data.neighbours import close_pairs
from capsulate.data.thumbnails import (
    ORIENTATIONS,
    TRANSPOSED,
    VALUES_AT_ONCE,
    Levels,
    Rows,
    grey,
    orient,
    root_mean_square,
    shrink,
    thumbnails,
)

# From an image's index and a longest side, to [channels, H, W] at its own size or within that side.
ReadOriginal: TypeAlias = Callable[[int, int], NDArray[Any] | None]

_COARSE_SIDE = 8
_FINE_SIDE = 32

# Errors are in grey levels of 255, as root mean squares unless the name says otherwise.
_COARSE_ERROR = 2.5
_COLOUR_ERROR = 5.0
_FINE_ERROR = 5.0
_PEAK_ERROR = 32.0
_ERROR_OVER_DETAIL = 0.25
_PEAK_OVER_ERROR = 14.0
_LEAST_DETAIL = 0.5  # below it only equal pixels make a copy
_TURNED_OVER_UPRIGHT = 0.7  # a symmetric image counts as turned only where that fits clearly better

_PIXELS_TO_CONFIRM = 2**27  # shared among all pairs, within the two sides below
_LEAST_CONFIRMING_SIDE = 256
_MOST_CONFIRMING_SIDE = 1024
_MOST_REFUSALS = 3  # an image that has differed from so many of its closest lookalikes is compared no further
_ORIGINALS_KEPT = 16


class Matches(NamedTuple):
    """Each field is [N], and gives an image a number that it shares only with those it matches."""

    copies: Rows
    lookalikes: Rows
    """These are its copies, and the images that differ from it only in fine detail."""


class _Pairs(NamedTuple):
    first: Rows
    second: Rows
    orientations: Rows
    """Each turns the second image so that it matches the first."""
    errors: Levels

    def take(self, chosen: NDArray[np.bool_]) -> "_Pairs":
        return _Pairs(self.first[chosen], self.second[chosen], self.orientations[chosen], self.errors[chosen])


def find_matches(
    pixels: NDArray[np.uint8], rows: Rows, labels: NDArray[np.intp], read_original: ReadOriginal
) -> Matches:
    """Find the copies and the lookalikes among some images.

    A mirrored or turned image matches only under the same label, since a left arrow is no copy of a right one.

    Args:
        pixels: Decoded images, [M, channels, H, W].
        rows: Those to compare, [N].
        labels: A number for the label of each, [N].
        read_original: Reads one of the N again. It is called only for images that have a lookalike.
    """
    distinct, representatives = _distinct(pixels, rows)
    coarse = _grey_thumbnails(pixels, rows[distinct])
    batches = np.array_split(coarse, 4 * coarse.size // VALUES_AT_ONCE + 1)  # which stay in the processor's cache
    points = np.concatenate([_without_orientation(batch) for batch in batches])
    proposed = close_pairs(points, _COARSE_ERROR * _COARSE_SIDE)
    first, second = distinct[proposed.first], distinct[proposed.second]

    turns = _best_turns(coarse, proposed.first, proposed.second)
    errors = _fine_errors(pixels, rows[first], rows[second], np.zeros_like(turns))
    may_turn = (turns > 0) & (labels[first] == labels[second]) & (proposed.stands_out | np.isinf(errors))
    turned_errors = np.full_like(errors, np.inf)
    turned_errors[may_turn] = _fine_errors(pixels, rows[first[may_turn]], rows[second[may_turn]], turns[may_turn])
    is_turned = turned_errors < _TURNED_OVER_UPRIGHT * errors
    pairs = _Pairs(first, second, np.where(is_turned, turns, 0), np.where(is_turned, turned_errors, errors))

    is_alike = np.isfinite(pairs.errors)
    is_candidate = is_alike & proposed.stands_out
    is_copy = np.zeros_like(is_alike)
    if is_candidate.any():
        is_copy[is_candidate] = _confirm(pairs.take(is_candidate), read_original)
    copies = components(len(rows), first[is_copy], second[is_copy])
    lookalikes = components(len(rows), first[is_alike], second[is_alike])
    return Matches(copies[representatives], lookalikes[representatives])


def components(count: int, first: Rows, second: Rows) -> Rows:
    """Return a number for each of `count` things, which it shares with all that these pairs join it to.

    The numbers are those of SciPy's `connected_components`, whose import would add a sixth to loading Fashion-MNIST.
    """
    roots = np.arange(count)
    while (roots[first] != roots[second]).any():
        np.minimum.at(roots, np.maximum(roots[first], roots[second]), np.minimum(roots[first], roots[second]))
        while (roots != roots[roots]).any():
            roots = roots[roots]
    return np.unique(roots, return_inverse=True)[1]


def _distinct(pixels: NDArray[np.uint8], rows: Rows) -> tuple[Rows, Rows]:
    """Return the indices of the images that equal no earlier one, and for each image the first that it equals."""
    first_with_hash: dict[int, int] = {}  # At 64 bits, a clash among a million images has odds of 1 in 30 million.
    representatives = [
        first_with_hash.setdefault(hash(pixels[row].tobytes()), index) for index, row in enumerate(rows.tolist())
    ]
    return np.array(list(first_with_hash.values()), np.intp), np.array(representatives, np.intp)


def _grey_thumbnails(pixels: NDArray[np.uint8], rows: Rows) -> Levels:
    step = VALUES_AT_ONCE // (pixels.shape[1] * _COARSE_SIDE**2) + 1
    batches = (rows[start : start + step] for start in range(0, len(rows), step))
    return np.concatenate([grey(thumbnails(pixels, batch, _COARSE_SIDE)) for batch in batches])


def _without_orientation(coarse: Levels) -> Levels:
    """Describe [N, side, side] by points [N, side²], which lie no further apart than the images in any orientation.

    Mirroring changes the sign of the cosine transform's odd frequencies, and transposing swaps its two triangles.
    """
    frequencies = np.arange(_COARSE_SIDE)
    cosines = np.cos(np.outer(frequencies, frequencies + 0.5) * np.pi / _COARSE_SIDE)
    cosines /= np.linalg.norm(cosines, axis=1, keepdims=True)
    spectra = coarse.reshape(len(coarse), -1) @ np.kron(cosines, cosines).astype(np.float32).T

    rows, columns = np.divmod(np.arange(_COARSE_SIDE**2), _COARSE_SIDE)
    mirrored = spectra * np.where((rows % 2 == 1) | (columns % 2 == 1), -1, 1).astype(np.float32)
    unsigned = np.maximum(spectra, mirrored)
    transposed = unsigned.take(columns * _COARSE_SIDE + rows, axis=1)
    greater = np.maximum(unsigned, transposed).compress(rows >= columns, axis=1)
    lesser = np.minimum(unsigned, transposed).compress(rows < columns, axis=1)
    return np.concatenate([greater, lesser], axis=1)


def _best_turns(coarse: Levels, first: Rows, second: Rows) -> Rows:
    """Return for each pair the orientation in which the second image is nearest to the first."""
    turns = np.empty(len(first), np.intp)
    step = VALUES_AT_ONCE // _COARSE_SIDE**2
    for start in range(0, len(first), step):
        batch = slice(start, start + step)
        upright, other = coarse[first[batch]], coarse[second[batch]]
        errors = [root_mean_square(upright - orient(other, orientation)) for orientation in range(ORIENTATIONS)]
        turns[batch] = np.argmin(errors, axis=0)
    return turns


def _fine_errors(pixels: NDArray[np.uint8], first: Rows, second: Rows, orientations: Rows) -> Levels:
    """Return the error between each pair of rows, which is infinite where they do not look alike."""
    _, channels, height, width = pixels.shape
    step = VALUES_AT_ONCE // (channels * _FINE_SIDE**2) + 1
    errors = np.empty(len(first), np.float32)
    for orientation in range(ORIENTATIONS):
        side = min(_FINE_SIDE, height, width)
        if orientation & TRANSPOSED and height != width:  # which blurred the two images along different axes
            side = min(_FINE_SIDE, (min(height, width) + 1) // 2)
        chosen = np.flatnonzero(orientations == orientation)
        for start in range(0, len(chosen), step):
            batch = chosen[start : start + step]
            turned = orient(thumbnails(pixels, second[batch], side), orientation)
            errors[batch] = _errors_of_lookalikes(thumbnails(pixels, first[batch], side), turned)
    return errors


def _errors_of_lookalikes(first: Levels, second: Levels) -> Levels:
    differences = first - second
    grey_differences = grey(differences)
    error = root_mean_square(grey_differences)
    peak = np.abs(grey_differences).max((1, 2))

    mean = grey(first + second) / 2
    downwards = np.diff(mean, axis=1, prepend=mean[:, :1])
    sideways = np.diff(mean, axis=2, prepend=mean[:, :, :1])
    detail = root_mean_square(np.stack([downwards, sideways], 1))
    is_alike = (
        (detail >= _LEAST_DETAIL)
        & (error <= np.minimum(_ERROR_OVER_DETAIL * detail, _FINE_ERROR))
        & (peak <= np.minimum(_PEAK_OVER_ERROR * error + 2, _PEAK_ERROR))
        & (root_mean_square(shrink(differences, _COARSE_SIDE)) <= _COLOUR_ERROR)
    )
    return np.where(is_alike, error, np.inf)


def _confirm(pairs: _Pairs, read_original: ReadOriginal) -> NDArray[np.bool_]:
    """Return which pairs are copies at their own size. A pair that others have joined already is not read again."""
    side = math.isqrt(_PIXELS_TO_CONFIRM // len(pairs.first))
    side = min(max(side, _LEAST_CONFIRMING_SIDE), _MOST_CONFIRMING_SIDE)
    read = lru_cache(_ORIGINALS_KEPT)(read_original)
    images = np.union1d(pairs.first, pairs.second)
    copies_of = {image: {image} for image in images.tolist()}
    refusals: Counter[int] = Counter()
    is_copy = np.zeros(len(pairs.first), bool)

    # One set of lookalikes is finished before the next, so that its images are still at hand.
    sets = components(images.max() + 1, pairs.first, pairs.second)[pairs.first]
    for index in np.lexsort(np.stack([pairs.errors, sets])):
        first, second = int(pairs.first[index]), int(pairs.second[index])
        if second in copies_of[first] or max(refusals[first], refusals[second]) >= _MOST_REFUSALS:
            continue
        upright, other = read(first, side), read(second, side)
        if upright is not None and other is not None:
            is_copy[index] = show_one_picture(upright, other, int(pairs.orientations[index]))
        if is_copy[index]:
            smaller, larger = sorted([copies_of[first], copies_of[second]], key=len)
            larger |= smaller
            copies_of |= dict.fromkeys(smaller, larger)
        else:
            refusals.update([first, second])
    return is_copy

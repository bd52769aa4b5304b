"""The duplicates that formats 1 and 2 found. Their stopped runs are split by them again, so nothing here may change.

A tree over 4×4 thumbnails proposes a few neighbours for each image, and 32×32 thumbnails decide.
"""

import hashlib
import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from capsulate.data.near_duplicates import components

# In grey levels of 255, as root mean squares unless the name says otherwise.
_COARSE_ERROR, _COLOUR_ERROR, _FINE_ERROR, _PEAK_ERROR = 2.0, 5.0, 5.0, 32.0
_ERROR_OVER_DETAIL, _PEAK_OVER_ERROR = 0.25, 14.0
_LEAST_DETAIL = 0.5  # below it only equal pixels make a copy
_COARSE_SIDE, _COLOUR_SIDE, _FINE_SIDE, _SAMPLED_SIDE = 4, 8, 32, 48
_NEIGHBOURS = 8
_VALUES_AT_ONCE = 2**21
_LUMA = 0.299, 0.587, 0.114

Rows = NDArray[np.intp]


def find_copies(pixels: NDArray[np.uint8], rows: Rows) -> Rows:
    """Return for each of uint8 [M, channels, H, W] a number that it shares only with its copies among `rows`."""
    from scipy.spatial import KDTree

    step, stride = _VALUES_AT_ONCE // pixels[0].size + 1, max(1, min(pixels.shape[2:]) // _SAMPLED_SIDE)
    digests, coarse = np.empty(len(rows), "V16"), np.empty((len(rows), _COARSE_SIDE**2))
    for start in range(0, len(rows), step):
        images = np.ascontiguousarray(pixels[rows[start : start + step]])
        digests[start : start + step] = [hashlib.sha256(image.data).digest()[:16] for image in images]
        sampled = torch.from_numpy(images)[..., ::stride, ::stride]
        coarse[start : start + step] = _grey(_shrunk(sampled, _COARSE_SIDE, _COARSE_SIDE)).flatten(1)
    _, firsts, equal = np.unique(digests, return_index=True, return_inverse=True)
    pairs = [np.stack([rows, rows[firsts[equal]]])]

    # Along its principal axes, the tree's cuts separate far more.
    points = coarse[firsts] - coarse.mean(0)
    points = points @ np.linalg.eigh(points.T @ points)[1]
    tree = KDTree(points, leafsize=32)
    order: Rows = tree.indices  # neighbours in turn, which keeps the tree in the processor's cache
    distances, nearest = tree.query(points[order], _NEIGHBOURS + 1, distance_upper_bound=_COARSE_ERROR * _COARSE_SIDE)
    is_near = np.isfinite(distances)
    near = np.unique(np.sort([order.repeat(is_near.sum(1)), nearest[is_near]], 0).T @ [len(points), 1])
    proposed = np.stack([rows[firsts[side]] for side in (near // len(points), near % len(points))])
    proposed = proposed.compress(np.not_equal(*proposed), 1)
    for start in range(0, proposed.shape[1], step):
        some = proposed[:, start : start + step]
        pairs.append(some[:, _are_copies(*(torch.from_numpy(pixels[side]) for side in some)).numpy()])
    return components(len(pixels), *np.concatenate(pairs, 1))


def _are_copies(first: Tensor, second: Tensor) -> Tensor:
    size = [min(side, _FINE_SIDE) for side in first.shape[2:]]
    first, second = _shrunk(first, *size), _shrunk(second, *size)
    grey, errors = _grey(first + second) / 2, _grey(first - second)
    steps = torch.cat([grey.diff(dim=1).flatten(1), grey.diff(dim=2).flatten(1)], 1)
    error, peak, detail = _size(errors), errors.abs().amax((1, 2)), _size(steps)
    return (
        (detail >= _LEAST_DETAIL)
        & (error <= (_ERROR_OVER_DETAIL * detail).clamp_max(_FINE_ERROR))
        & (peak <= (_PEAK_OVER_ERROR * error + 2).clamp_max(_PEAK_ERROR))
        & (_size(_shrunk(first - second, _COLOUR_SIDE, _COLOUR_SIDE)) <= _COLOUR_ERROR)
    )


def _shrunk(images: Tensor, height: int, width: int) -> Tensor:
    def means(side: int, wanted: int) -> Tensor:
        return F.adaptive_avg_pool1d(torch.eye(side), wanted)  # as a matrix it takes a fifth of the time

    return means(images.shape[2], height).T @ (images.float() @ means(images.shape[3], width))


def _grey(images: Tensor) -> Tensor:
    return images.movedim(1, -1) @ torch.tensor(_LUMA) if images.shape[1] == 3 else images.mean(1)


def _size(values: Tensor) -> Tensor:
    return values.flatten(1).square().sum(1).div(math.prod(values.shape[1:])).sqrt()

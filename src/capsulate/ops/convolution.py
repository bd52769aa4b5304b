"""A wide convolution in fewer products: Toom-Cook along the height, and an ordinary convolution along the width.

With stride s, a window of k rows is s interleaved filters of r = ⌈k / s⌉ taps. A filter gives m outputs from
m + r − 1 products instead of m r, once the taps and the rows are evaluated as polynomials at that many points.
Doing the same along the width would square the rounding error.
"""

import math
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from capsulate.ops.backend import backend_for

_MOST_POINTS = 10  # the rounding error is then 1e-5, and grows threefold with each point
_LEAST_TAPS = 4  # fewer save less than the transforms cost
_LEAST_OUTPUTS = 1024  # positions in a batch, to repay the transform of the weight


def convolve(features: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
    """Return `conv2d` of features [N, C, H, W] with weight [maps, C, k, k], without padding."""
    if _is_for_the_cpu_backend(features) and features.ndim == 4:
        window = weight.shape[-1]
        rows, columns = ((side - window) // stride + 1 for side in features.shape[2:])
        if len(features) * rows * columns < _LEAST_OUTPUTS:
            features = features.contiguous()  # channels-last would reorder the weight, which is the larger
        elif rows >= 4 and _LEAST_TAPS <= -(-window // stride) <= _MOST_POINTS - 3:
            return toom_cook(features, weight, bias, stride)
    return F.conv2d(features, weight, bias, stride)


def _is_for_the_cpu_backend(features: Tensor) -> bool:
    if torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu") or features.dtype != torch.float32:
        return False
    return features.is_cpu and backend_for(features.device) == "cpu"


def toom_cook(features: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
    """Return the convolution [N, maps, Y, X], laid out channels-last."""
    (images, channels, height, width), (maps, _, window, _) = features.shape, weight.shape
    for_rows, for_taps, for_products = map(features.new_tensor, _transforms(height, window, stride))
    points = len(for_taps)
    rows = for_rows.flatten(0, 1).expand(images, -1, -1) @ features.permute(0, 2, 3, 1).flatten(2)
    taps = for_taps.flatten(0, 1).expand(maps, -1, -1) @ weight.permute(0, 2, 3, 1).flatten(2)
    products = [
        F.conv2d(row.permute(0, 3, 1, 2), tap.permute(0, 3, 1, 2), None, stride).permute(0, 2, 3, 1)
        for row, tap in zip(
            rows.view(images, points, -1, width, channels).unbind(1),
            taps.view(maps, points, stride, window, channels).unbind(1),
            strict=True,
        )
    ]
    outputs = for_products.expand(images, -1, -1) @ torch.cat(products, 1).flatten(2)
    outputs = outputs.view(images, outputs.shape[1], -1, maps)
    return (outputs if bias is None else outputs + bias).permute(0, 3, 1, 2)


@lru_cache(maxsize=64)
def _transforms(height: int, window: int, stride: int) -> tuple[NDArray[np.float64], ...]:
    """Return three linear maps.

    They are for the rows [points, tiles * stride, H], the taps [points, stride, k] and the products
    [Y, points * tiles].
    """
    taps, outputs = -(-window // stride), (height - window) // stride + 1
    tiles = -(-outputs // (_MOST_POINTS - taps + 1))
    per_tile = -(-outputs // tiles)
    points = per_tile + taps - 1
    # Points x / y spread evenly round the projective line keep the interpolation well conditioned.
    angles = np.arange(points)[:, None] * math.pi / points

    def evaluate(terms: int) -> NDArray[np.float64]:
        powers = np.arange(terms)
        return np.asarray(np.sin(angles) ** powers * np.cos(angles) ** powers[::-1])

    for_rows = np.zeros((points, tiles, stride, (tiles * per_tile + taps) * stride))
    for_taps = np.zeros((points, stride, taps * stride))
    for_products = np.zeros((tiles, per_tile, points, tiles))
    for tile in range(tiles):
        for_products[tile, :, :, tile] = evaluate(per_tile).T
        for phase in range(stride):
            first = tile * per_tile * stride + phase
            for_rows[:, tile, phase, first : first + points * stride : stride] = np.linalg.inv(evaluate(points)).T
            for_taps[:, phase, phase::stride] = evaluate(taps)
    return (
        for_rows[..., :height].reshape(points, -1, height),
        for_taps[..., :window],
        for_products.reshape(-1, points * tiles)[:outputs],
    )

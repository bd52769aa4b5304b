"""A wide convolution in fewer products, by Toom-Cook along the height and the width.

With stride s, a window of k rows is s interleaved filters of r = ⌈k / s⌉ taps. A filter gives m outputs from
m + r − 1 products instead of m r, once the taps and the rows are evaluated as polynomials at that many points.
Each pair of points, one of the height and one of the width, then takes a single matrix product over the channels.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from capsulate.ops.backend import can_use_cpu_kernels
from capsulate.ops.internals import has_matrix_instructions, matrix_products

_MOST_POINTS = 10  # on each side; the rounding error is then 2e-5, and grows quickly with more
_LEAST_TAPS = 3  # fewer save less than the transforms cost
_LEAST_OUTPUTS = 768  # positions in a batch, to repay the transform of the weight


def convolve(features: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
    """Return `conv2d` of features [N, C, H, W] with weight [maps, C, k, k], without padding."""
    if not _suits_toom_cook(features, weight, stride):
        return F.conv2d(features, weight, bias, stride)
    with torch.autocast("cpu", enabled=False):
        return toom_cook(features.float(), weight, bias, stride)


def _suits_toom_cook(features: Tensor, weight: Tensor, stride: int) -> bool:
    """Return whether Toom-Cook can take this convolution, and should be quicker than `conv2d`.

    Toom-Cook computes in float32 even under autocast. With AMX, `conv2d` in bfloat16 is presumed to be quicker.
    """
    if not can_use_cpu_kernels(features) or features.ndim != 4 or weight.dtype != torch.float32:
        return False
    if torch.is_autocast_enabled("cpu") and has_matrix_instructions():
        return False
    window = weight.shape[-1]
    rows, columns = ((side - window) // stride + 1 for side in features.shape[2:])
    is_worth_it = len(features) * rows * columns >= _LEAST_OUTPUTS and rows >= 4
    return is_worth_it and _LEAST_TAPS <= -(-window // stride) <= _MOST_POINTS - 3


def toom_cook(features: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
    """Return the convolution [N, maps, Y, X], laid out channels-last."""
    images, _, height, width = features.shape
    maps, _, window, _ = weight.shape
    taps = math.ceil(window / stride)
    rows, columns = (height - window) // stride + 1, (width - window) // stride + 1
    down = _transforms(rows, taps)
    across = down if columns == rows else _transforms(columns, taps)

    cells = _in_cells(features, rows + taps - 1, columns + taps - 1, stride)
    filters = _in_cells(weight, taps, taps, stride)
    channels = cells.shape[3]
    cells_by_point = _along_the_height(down.for_cells, cells).chunk(down.points, 1)
    filters_by_point = _along_the_height(down.for_taps, filters).chunk(down.points, 1)

    # One point of the height at a time keeps the tensors small enough for the allocator to reuse.
    products_by_point = []
    for own_cells, own_filters in zip(cells_by_point, filters_by_point, strict=True):
        cells_at_points = (across.for_cells @ own_cells.flatten(1)).view(across.points, -1, channels)
        filters_at_points = (across.for_taps @ own_filters.flatten(1)).view(across.points, maps, channels)
        products = _ProductAtEachPoint.apply(cells_at_points, filters_at_points)  # type: ignore[no-untyped-call]
        by_column = across.for_products @ products.view(across.for_products.shape[1], -1)
        products_by_point.append(by_column.view(columns, -1, images, maps))

    outputs = _along_the_height(down.for_products, torch.cat(products_by_point, 1))
    outputs = outputs.view(columns, rows, images, maps).permute(2, 1, 0, 3).contiguous()
    if bias is not None:
        outputs = outputs + bias
    return outputs.permute(0, 3, 1, 2)


def _in_cells(tensor: Tensor, rows: int, columns: int, stride: int) -> Tensor:
    """Return [N, C, H, W] as [columns, rows, N, stride² * C], cut or filled up with zeros below and to the right.

    A cell is `stride` × `stride` pixels, whose channels are joined, so that the window moves by one cell.
    """
    missing_rows, missing_columns = stride * rows - tensor.shape[2], stride * columns - tensor.shape[3]
    pixels = tensor.permute(0, 2, 3, 1)
    if missing_rows or missing_columns:
        pixels = F.pad(pixels, (0, 0, 0, missing_columns, 0, missing_rows))
    cells = pixels.reshape(len(pixels), rows, stride, columns, stride, -1)
    return cells.permute(3, 1, 0, 2, 4, 5).flatten(3)


def _along_the_height(transform: Tensor, cells: Tensor) -> Tensor:
    """Apply a linear map [new rows, rows] to each column of [columns, rows, ...]. Return [columns, new rows, -1]."""
    return transform.expand(len(cells), -1, -1) @ cells.flatten(2)


class _ProductAtEachPoint(torch.autograd.Function):
    """Multiplies cells [points, M, channels] by filters [points, maps, channels], which gives [points, M, maps].

    This is `bmm`, but by the library that is faster on this processor.
    """

    @staticmethod
    def forward(ctx: Any, cells: Tensor, filters: Tensor) -> Tensor:
        ctx.save_for_backward(cells, filters)
        return matrix_products(cells, filters.mT)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_products: Tensor) -> tuple[Tensor, Tensor]:
        cells, filters = ctx.saved_tensors
        return matrix_products(d_products, filters), matrix_products(d_products.mT, cells)


class _Transforms(NamedTuple):
    """The linear maps along one side of the image, whose outputs are split into tiles."""

    points: int  # of each tile
    for_cells: Tensor  # [points * tiles, cells]
    for_taps: Tensor  # [points, taps]
    for_products: Tensor  # [outputs, points * tiles]


def _transforms(outputs: int, taps: int) -> _Transforms:
    """Return the maps that give so many outputs of a filter, in as few tiles as the rounding error allows."""
    tiles = -(-outputs // (_MOST_POINTS - taps + 1))
    per_tile = -(-outputs // tiles)
    points = per_tile + taps - 1
    # Points x / y spread evenly round the projective line keep the interpolation well conditioned.
    angles = np.arange(points)[:, None] * math.pi / points

    def evaluate(terms: int) -> NDArray[np.float64]:
        powers = np.arange(terms)
        return np.asarray(np.sin(angles) ** powers * np.cos(angles) ** powers[::-1])

    for_cells = np.zeros((points, tiles, tiles * per_tile + taps - 1))
    for_products = np.zeros((tiles, per_tile, points, tiles))
    for tile in range(tiles):
        for_cells[:, tile, tile * per_tile : tile * per_tile + points] = np.linalg.inv(evaluate(points)).T
        for_products[tile, :, :, tile] = evaluate(per_tile).T
    matrices = (
        for_cells.reshape(points * tiles, -1)[:, : outputs + taps - 1],
        evaluate(taps),
        for_products.reshape(-1, points * tiles)[:outputs],
    )
    return _Transforms(points, *(torch.tensor(matrix, dtype=torch.float32, device="cpu") for matrix in matrices))

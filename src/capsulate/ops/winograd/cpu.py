"""Launches the CPU kernels of the Winograd convolution. Threads split the tiles."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from capsulate.ops.simd import LANES
from capsulate.ops.threads import flat, launch
from capsulate.ops.winograd import cpu_kernels

_OF_THREE_TAPS = torch.tensor(
    [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]], dtype=torch.float32, device="cpu"
)
_OF_TAPS = _OF_THREE_TAPS.kron(_OF_THREE_TAPS) / 24**2  # [36 points, 9 taps]


def forward(weight: Tensor, scale: Tensor, shift: Tensor, *pieces: Tensor) -> Tensor:
    _, taps, affine = _spread_out(weight, scale, shift, pieces)
    padded, outputs = list(map(_padded, pieces)), weight.new_empty(*pieces[0].shape[:3], taps.shape[2])
    _launch(cpu_kernels.forward, pieces, padded, padded, taps, flat(affine, _product(_OF_TAPS, taps), outputs))
    return outputs[..., : len(weight)].contiguous()


def backward(d_outputs: Tensor, weight: Tensor, scale: Tensor, shift: Tensor, *pieces: Tensor) -> list[Tensor]:
    """Return the gradients of the weight, the scale, the shift and each piece."""
    places, taps, affine = _spread_out(weight, scale, shift, pieces)
    padded, shares = list(map(_padded, pieces)), _share_count(d_outputs)
    d_padded = [torch.empty_like(piece) for piece in padded]
    d_points, d_affine = taps.new_zeros(shares, len(_OF_TAPS), *taps.shape[1:]), taps.new_zeros(shares, *affine.shape)
    mirrored = _product(_OF_TAPS, taps.flip(0).mT)
    _launch(
        cpu_kernels.backward,
        pieces,
        padded,
        d_padded,
        taps,
        flat(affine, mirrored, _padded(d_outputs), d_points, d_affine),
    )

    d_taps = _product(_OF_TAPS.T, d_points.sum(0)).view_as(taps)[:, places, : len(weight)]
    d_weight = d_taps.permute(2, 1, 0).contiguous().view_as(weight)
    d_scale, d_shift = (gradient[places] for gradient in d_affine.sum(0))
    d_pieces = [gradient[..., : piece.shape[3]].contiguous() for gradient, piece in zip(d_padded, pieces, strict=True)]
    return [d_weight, d_scale, d_shift, *d_pieces]


def warm_up(also_backward: bool) -> None:
    inputs = [torch.ones(shape, dtype=torch.float32) for shape in ((1, 1, 3, 3), (1,), (1,), (1, 1, 1, 1))]
    outputs = forward(*inputs)
    if also_backward:
        backward(outputs, *inputs)


def _spread_out(
    weight: Tensor, scale: Tensor, shift: Tensor, pieces: Sequence[Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    """Lay the weight, the scale and the shift out for the padded pieces.

    Returns:
        Each channel's place among the padded ones, the taps [9, inputs, outputs], and the scale and shift [2, inputs].
    """
    inputs, places = 0, []
    for piece in pieces:
        places.append(np.arange(inputs, inputs + piece.shape[3]))
        inputs += _padded_length(piece.shape[3])
    indices = torch.from_numpy(np.concatenate(places))
    taps, affine = weight.new_zeros(9, inputs, _padded_length(len(weight))), weight.new_zeros(2, inputs)
    taps[:, indices, : len(weight)] = weight.flatten(2).permute(2, 1, 0)
    affine[:, indices] = torch.stack([scale, shift])
    return indices, taps, affine


def _padded_length(channels: int) -> int:
    return channels + -channels % (cpu_kernels.COLUMNS * LANES)


def _padded(tensor: Tensor) -> Tensor:
    """Return it with zeros after the channels of its last axis, up to a whole number of the kernels' blocks."""
    missing = _padded_length(tensor.shape[-1]) - tensor.shape[-1]
    return F.pad(tensor, (0, missing)).contiguous() if missing else tensor


def _product(transform: Tensor, matrices: Tensor) -> Tensor:
    """Return [len(transform), rows * columns], which mixes matrices [., rows, columns] along their first axis."""
    with torch.autocast("cpu", enabled=False):
        return transform @ matrices.flatten(1)


def _tile_count(features: Tensor) -> int:
    images, height, width, _ = features.shape
    return images * math.ceil(height / 4) * math.ceil(width / 4)


def _share_count(features: Tensor) -> int:
    return max(1, min(torch.get_num_threads(), _tile_count(features)))


def _launch(
    kernel: Callable[..., bool],
    pieces: Sequence[Tensor],
    padded: Sequence[Tensor],
    d_padded: Sequence[Tensor],
    taps: Tensor,
    arrays: Sequence[object],
) -> None:
    rows, offset = [], 0
    for piece, features, gradient in zip(pieces, padded, d_padded, strict=True):
        length = features.shape[3] // LANES
        rows.append((features.data_ptr(), gradient.data_ptr(), piece.shape[3], length, offset))
        offset += length
    first = pieces[0]
    sizes = *first.shape[1:3], taps.shape[1] // LANES, taps.shape[2] // LANES
    launch(kernel, _share_count(first), _tile_count(first), sizes, np.array(rows, np.int64), *arrays)

"""Launches the CPU kernels of the Winograd convolution, once for each piece of the input. Threads split the tiles."""

import math
from collections.abc import Callable, Iterator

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


@torch.autocast("cpu", enabled=False)
def forward(weight: Tensor, scale: Tensor, shift: Tensor, *pieces: Tensor) -> Tensor:
    outputs = weight.new_empty(*pieces[0].shape[:3], _padded_length(len(weight)))
    for number, (features, taps, *affine) in enumerate(_padded_pieces(weight, scale, shift, pieces)):
        arrays = flat(features, *affine, _at_points(taps), outputs)
        _launch(cpu_kernels.forward, features, outputs, number > 0, *arrays)
    return outputs[..., : len(weight)].contiguous()


@torch.autocast("cpu", enabled=False)
def backward(d_outputs: Tensor, weight: Tensor, scale: Tensor, shift: Tensor, *pieces: Tensor) -> list[Tensor]:
    """Return the gradients of the weight, the scale, the shift and each piece."""
    d_outputs, shares = _padded(d_outputs), _share_count(d_outputs)
    d_taps, d_affine, d_pieces = [], [], []
    for piece, (features, taps, *affine) in zip(pieces, _padded_pieces(weight, scale, shift, pieces), strict=True):
        d_features = torch.empty_like(features)
        d_points = taps.new_zeros(shares, len(_OF_TAPS), *taps.shape[1:])
        sums = taps.new_zeros(shares, 2, taps.shape[1])
        mirrored = _at_points(taps.flip(0).mT)  # with which the gradient is itself a convolution
        arrays = flat(features, *affine, mirrored, d_outputs, d_features, d_points, sums)
        _launch(cpu_kernels.backward, features, d_outputs, *arrays)
        channels = piece.shape[-1]
        d_taps.append((_OF_TAPS.T @ d_points.sum(0).flatten(1)).view_as(taps)[:, :channels, : len(weight)])
        d_affine.append(sums.sum(0)[:, :channels])
        d_pieces.append(d_features[..., :channels].contiguous())
    d_weight = torch.cat(d_taps, 1).permute(2, 1, 0).contiguous().view_as(weight)
    d_scale, d_shift = torch.cat(d_affine, 1)
    return [d_weight, d_scale.clone(), d_shift.clone(), *d_pieces]


def warm_up(also_backward: bool) -> None:
    inputs = [torch.ones(shape, dtype=torch.float32) for shape in ((1, 1, 3, 3), (1,), (1,), (1, 1, 1, 1))]
    outputs = forward(*inputs)
    if also_backward:
        backward(outputs, *inputs)


def _padded_pieces(
    weight: Tensor, scale: Tensor, shift: Tensor, pieces: tuple[Tensor, ...]
) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
    """Yield each piece with its taps [9, channels, outputs], its scale and its shift, padded as the kernels need."""
    channels = [piece.shape[-1] for piece in pieces]
    taps = _padded(weight.flatten(2).permute(2, 1, 0))
    parts = zip(pieces, taps.split(channels, 1), scale.split(channels), shift.split(channels), strict=True)
    for piece, own_taps, own_scale, own_shift in parts:
        yield _padded(piece), _padded(own_taps.mT).mT, _padded(own_scale), _padded(own_shift)


def _padded_length(channels: int) -> int:
    return channels + -channels % (cpu_kernels.COLUMNS * LANES)


def _padded(tensor: Tensor) -> Tensor:
    """Return it with zeros after the channels of its last axis, up to a whole number of the kernels' blocks."""
    missing = _padded_length(tensor.shape[-1]) - tensor.shape[-1]
    return F.pad(tensor, (0, missing)).contiguous() if missing else tensor


def _at_points(taps: Tensor) -> Tensor:
    """Return [36, inputs * outputs] for taps [9, inputs, outputs]."""
    return _OF_TAPS @ taps.flatten(1)


def _tile_count(features: Tensor) -> int:
    images, height, width, _ = features.shape
    return images * math.ceil(height / 4) * math.ceil(width / 4)


def _share_count(features: Tensor) -> int:
    return max(1, min(torch.get_num_threads(), _tile_count(features)))


def _launch(kernel: Callable[..., bool], features: Tensor, outputs: Tensor, *arguments: object) -> None:
    _, height, width, channels = features.shape
    sizes = height, width, channels // LANES, outputs.shape[-1] // LANES
    launch(kernel, _share_count(features), _tile_count(features), sizes, *arguments)

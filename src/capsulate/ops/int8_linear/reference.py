"""The steps round the product of bytes, in plain PyTorch."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

MIXED = 64  # channels that one Hadamard matrix mixes
LARGEST_CODE = 127
LEAST_MAGNITUDE = 1e-20  # so that a row of zeros has a scale


class Quantized(NamedTuple):
    codes: Tensor  # int8 [N, width]
    scales: Tensor  # [N]: the value of a code of 1


class Sums(NamedTuple):
    """The outputs of a layer, which are `sums` × `row_scales` × `column_scales` + `bias`."""

    sums: Tensor  # int32 [N, outputs]
    row_scales: Tensor
    column_scales: Tensor
    bias: Tensor


def quantize(rows: Tensor, gains: Tensor, epsilon: float | None) -> Quantized:
    """Normalise rows [N, width] if there is an `epsilon`, multiply them by `gains` [width], mix them and round them."""
    if epsilon is not None:
        rows = F.layer_norm(rows, rows.shape[1:], eps=epsilon)
    mixed = ((rows * gains).unflatten(1, (-1, MIXED)) @ _hadamard()).flatten(1)
    scales = mixed.abs().amax(1).clamp_min(LEAST_MAGNITUDE) / LARGEST_CODE
    return Quantized((mixed / scales[:, None]).round().to(torch.int8), scales)


def quantize_after_gelu(sums: Sums, gains: Tensor) -> Quantized:
    return quantize(F.gelu(values(sums), approximate="tanh"), gains, None)


def values(sums: Sums) -> Tensor:
    return sums.sums * sums.row_scales[:, None] * sums.column_scales + sums.bias


def add_to(total: Tensor, sums: Sums) -> None:
    total += values(sums)


def _hadamard() -> Tensor:
    """Return the orthogonal matrix [64, 64]."""
    pair = torch.tensor([[1.0, 1.0], [1.0, -1.0]])
    eight = pair.kron(pair).kron(pair)
    return eight.kron(eight) / 8

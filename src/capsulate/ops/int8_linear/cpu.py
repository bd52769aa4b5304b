"""Launches the CPU kernels round the product of bytes. Threads split the rows."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from capsulate.ops.int8_linear import cpu_kernels
from capsulate.ops.int8_linear.reference import MIXED, Quantized, Sums
from capsulate.ops.threads import flat, launch


def quantize(rows: Tensor, gains: Tensor, epsilon: float | None) -> Quantized:
    result = _empty(rows)
    _launch(cpu_kernels.quantize, rows, epsilon is not None, float(epsilon or 0), *flat(rows, gains, *result))
    return result


def quantize_after_gelu(sums: Sums, gains: Tensor) -> Quantized:
    result = _empty(sums.sums)
    _launch(cpu_kernels.quantize_after_gelu, sums.sums, *_arrays(sums), *flat(gains, *result))
    return result


def values(sums: Sums) -> Tensor:
    in_place = sums.sums.view(torch.float32)
    _launch(cpu_kernels.dequantize, in_place, False, *_arrays(sums), *flat(in_place))
    return in_place


def add_to(total: Tensor, sums: Sums) -> None:
    _launch(cpu_kernels.dequantize, total, True, *_arrays(sums), *flat(total))


def warm_up(also_backward: bool) -> None:
    ones = torch.ones(MIXED, dtype=torch.float32)
    sums = Sums(torch.ones(1, MIXED, dtype=torch.int32), ones, ones, ones)
    quantize_after_gelu(sums, ones)
    quantize(values(sums), ones, None)


def _empty(like: Tensor) -> Quantized:
    return Quantized(like.new_empty(like.shape, dtype=torch.int8), like.new_empty(len(like), dtype=torch.float32))


def _arrays(sums: Sums) -> tuple[NDArray[Any], ...]:
    """The kernels load the whole numbers as they load floats, and then convert them."""
    return flat(sums.sums.view(torch.float32), *sums[1:])


def _launch(kernel: Any, rows: Tensor, *arguments: object) -> None:
    count, width = rows.shape
    launch(kernel, min(count, torch.get_num_threads()), count, width // MIXED, *arguments)

"""A linear layer on bytes, for a frozen transformer. It has no gradient.

Each row of the input gets a scale of its own, so an image's answer does not depend on the others in its batch. A few
channels of a transformer are far larger than the rest, and would leave those only a few levels. So every 64 channels
are first mixed by a Hadamard matrix, which the weight undoes (Ashkboos et al. 2024).
"""

from types import ModuleType
from typing import NamedTuple, Self

from torch import Tensor

from capsulate.ops.int8_linear import reference
from capsulate.ops.int8_linear.reference import MIXED, Quantized, Sums
from capsulate.ops.internals import has_int8_instructions, int8_product
from capsulate.ops.trials import failure_in_trial, kernels


def can_use_int8(*widths: int) -> bool:
    """Return whether layers of these widths can run on bytes, and faster than in float32 on this processor."""
    return has_int8_instructions() and all(width % MIXED == 0 for width in widths)


class Int8Linear(NamedTuple):
    weight: Quantized  # [outputs, inputs]
    bias: Tensor
    gains: Tensor  # [inputs]: by which the input is multiplied, and the weight was divided

    @classmethod
    def of(cls, weight: Tensor, bias: Tensor) -> Self:
        """Return the layer for a weight [outputs, inputs] and a bias [outputs].

        Where a column of the weight is large, half of its size moves to the input (Xiao et al. 2023).
        """
        gains = weight.square().mean(0).pow(0.25).clamp_min(1e-3)
        return cls(_steps().quantize(weight.contiguous(), 1 / gains, None), bias.contiguous(), gains)

    def __call__(self, inputs: Tensor | Sums, epsilon: float | None = None) -> Sums:
        """Return the layer's outputs, for which `values` or `add_to` gives floats.

        Args:
            inputs: Floats [N, inputs], or another layer's outputs, which then pass through GELU.
            epsilon: If it is given, each row of floats first gets a mean of 0 and a variance of 1, as in layer norm.
        """
        steps = _steps()
        if isinstance(inputs, Sums):
            rows = steps.quantize_after_gelu(inputs, self.gains)
        else:
            rows = steps.quantize(inputs.contiguous(), self.gains, epsilon)
        return Sums(int8_product(rows.codes, self.weight.codes.T), rows.scales, self.weight.scales, self.bias)


def values(sums: Sums) -> Tensor:
    """Return a layer's outputs as floats [N, outputs]. They may take the memory of `sums`, which is then spent."""
    result: Tensor = _steps().values(sums)
    return result


def add_to(total: Tensor, sums: Sums) -> None:
    """Add a layer's outputs to contiguous floats [N, outputs]."""
    _steps().add_to(total, sums)


def _steps() -> ModuleType:
    """Return the kernels, under any backend for routing: the reference rounds a little differently."""
    return reference if failure_in_trial("int8_linear", "cpu", False) else kernels("int8_linear", "cpu")

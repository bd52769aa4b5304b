"""Two weighted sums of votes, for rules that the EM step cannot express. Their reference is in `Votes`.

A row is one parent position of one image. All tensors are float32 on the CPU, and the caller has checked their shapes.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from capsulate.ops.backend import backend_for, cpu_kernels_compile, is_plain, kernels, once_differentiated


def has_kernel(tensors: Sequence[Tensor]) -> bool:
    first = tensors[0]
    fits = all(each.dtype == torch.float32 and each.is_cpu and each.numel() for each in tensors) and is_plain(tensors)
    return fits and backend_for(first.device) == "cpu" and cpu_kernels_compile("vote_sums")


def weighted(poses: Tensor, weight: Tensor, shares: Tensor) -> Tensor:
    """Σ_i shares_ij u_i W_ij [rows, J, 16], of poses [rows, I, 16], weight [I, J, 16, 16] and shares [rows, I, J]."""
    return _Sum.apply("weighted", poses, weight, shares)  # type: ignore[no-untyped-call, no-any-return]


def attended(poses: Tensor, weight: Tensor, activations: Tensor, queries: Tensor, offsets: Tensor) -> Tensor:
    """Σ_i a_i softmax_j(V_ij · q_j) V_ij [rows, J, 16], where V_ij = P_i W_ij, plus offsets in its first two entries.

    Of poses [rows, I, 16], weight [I, J, 4, 4], activations [rows, I], queries [rows, J, 16] and offsets [I, 2].
    """
    return _Sum.apply("attended", poses, weight, activations, queries, offsets)  # type: ignore[no-untyped-call, no-any-return]


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, *inputs: Tensor) -> Tensor:
        ctx.name, inputs = name, tuple(each.contiguous() for each in inputs)
        ctx.save_for_backward(*inputs)
        total: Tensor = getattr(kernels("vote_sums", "cpu"), name)(*inputs)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        backward = getattr(kernels("vote_sums", "cpu"), f"{ctx.name}_backward")
        return None, *once_differentiated(backward, *ctx.saved_tensors, gradient)

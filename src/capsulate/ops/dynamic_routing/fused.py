"""Dynamic routing as PyTorch operators, in front of the kernels in `cpu` and `gpu`.

A logit is the sum of a vote's agreements with all earlier outputs, which is its agreement with their sum.
So a step needs no stored logits, only that sum, `agreed` [N, parents, D]:

    total_j = Σ_i softmax_j(V_ij · agreed_j) V_ij

Both modules have the same two functions, which take checked, contiguous float32 tensors:

    forward(poses, weight, agreed) -> total
    backward(poses, weight, agreed, gradient) -> gradients of poses, weight and, unless it is None, agreed

`agreed` is None in the first iteration, where every assignment is 1 / parents.
"""

from typing import Any

import torch
from torch import Tensor

from capsulate.errors import CapsulateError
from capsulate.ops.backend import CHILD_SIZE, kernels
from capsulate.ops.checks import kernel_input, require_shape
from capsulate.ops.vectors import squash


def route(poses: Tensor, weight: Tensor, iterations: int, backend: str) -> Tensor:
    poses = poses.contiguous()
    agreed = parents = squash(_step([poses, weight], backend))
    for _ in range(iterations - 1):
        parents = squash(_step([poses, weight, agreed], backend))
        agreed = agreed + parents
    return parents


def parent_shape(poses: Tensor, weight: Tensor) -> tuple[int, int, int]:
    """(N, parents, D), or an error if these inputs do not fit together."""
    if poses.ndim != 3 or weight.ndim != 4 or 0 in weight.shape:
        raise CapsulateError(
            "Dynamic routing takes poses [N, children, K] and a weight [children, parents, D, K], "
            f"not {list(poses.shape)} and {list(weight.shape)}."
        )
    require_shape("poses", poses, (poses.shape[0], weight.shape[0], weight.shape[3]))
    return poses.shape[0], weight.shape[1], weight.shape[2]


def _checked(inputs: list[Tensor]) -> tuple[Tensor, Tensor, Tensor | None]:
    poses, weight, *agreed = inputs
    shape, device = parent_shape(poses, weight), poses.device
    return (
        kernel_input("poses", poses, (*poses.shape[:2], CHILD_SIZE), device),
        kernel_input("weight", weight, weight.shape, device),
        kernel_input("agreed", agreed[0], shape, device) if agreed else None,
    )


@torch.library.custom_op("capsulate::dynamic_step", mutates_args=())
def _step(inputs: list[Tensor], backend: str) -> Tensor:
    total: Tensor = kernels("dynamic_routing", backend).forward(*_checked(inputs))
    return total


@torch.library.custom_op("capsulate::dynamic_step_backward", mutates_args=())
def _step_backward(inputs: list[Tensor], gradient: Tensor, backend: str) -> list[Tensor]:
    gradient = kernel_input("gradient", gradient, parent_shape(inputs[0], inputs[1]), inputs[0].device)
    return list(kernels("dynamic_routing", backend).backward(*_checked(inputs), gradient))


@_step.register_fake
def _(inputs: list[Tensor], backend: str) -> Tensor:
    return inputs[0].new_empty(parent_shape(inputs[0], inputs[1]))


@_step_backward.register_fake
def _(inputs: list[Tensor], *_: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in inputs]


def _save(ctx: Any, inputs: tuple[list[Tensor], str], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[0])
    ctx.backend = inputs[1]


def _differentiate(ctx: Any, gradient: Tensor) -> tuple[list[Tensor], None]:
    return _step_backward(list(ctx.saved_tensors), gradient, ctx.backend), None


_step.register_autograd(_differentiate, setup_context=_save)

"""Dynamic routing as a PyTorch operator, in front of the kernels in `cpu` and `gpu`.

A logit is the sum of a vote's agreements with all earlier outputs, which is its agreement with their sum.
So a step needs no stored logits, only that sum, `agreed` [N, parents, D]:

    total_j = Σ_i softmax_j(V_ij · agreed_j) V_ij

Both modules have the same two functions, which take checked, contiguous float32 tensors:

    forward(poses, weight, agreed) -> total
    backward(poses, weight, agreed, gradient) -> gradients of poses, weight and, unless it is None, agreed

`agreed` is None in the first iteration, where every assignment is 1 / parents.
"""

from torch import Tensor

from capsulate.errors import CapsulateError
from capsulate.ops.checks import kernel_input, require_shape
from capsulate.ops.kernel import Kernel, Shape
from capsulate.ops.trials import kernels
from capsulate.ops.vectors import squash

CHILD_SIZE = 8


def fused_routing(poses: Tensor, weight: Tensor, iterations: int, backend: str) -> Tensor:
    poses = poses.contiguous()
    [total] = _STEP([poses, weight], backend)
    agreed = parents = squash(total)
    for _ in range(iterations - 1):
        [total] = _STEP([poses, weight, agreed], backend)
        parents = squash(total)
        agreed = agreed + parents
    return parents


def parent_shape(poses: Tensor, weight: Tensor) -> tuple[int, int, int]:
    """Return (N, parents, D), or raise an error if these inputs do not fit together."""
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


def _output_shapes(inputs: list[Tensor]) -> list[Shape]:
    return [parent_shape(inputs[0], inputs[1])]


def _forward(inputs: list[Tensor], backend: str) -> list[Tensor]:
    return [kernels("dynamic_routing", backend).forward(*_checked(inputs))]


def _backward(inputs: list[Tensor], saved: list[Tensor], d_results: list[Tensor], backend: str) -> list[Tensor]:
    [shape] = _output_shapes(inputs)
    d_total = kernel_input("gradient", d_results[0], shape, inputs[0].device)
    return list(kernels("dynamic_routing", backend).backward(*_checked(inputs), d_total))


_STEP = Kernel("dynamic_step", _forward, _backward, _output_shapes)

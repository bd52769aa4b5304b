"""The EM step as a PyTorch operator, in front of the kernels in `cpu` and `gpu`.

Both modules have the same two functions, which take checked, contiguous float32 tensors:

    forward(poses, activations, weight, window, parents, across_positions) -> Moments
    backward(poses, activations, weight, window, parents, across_positions, moments, gradients) -> list of tensors

`backward` returns the gradients of poses, activations and weight, then those of `parents` if there are any.
Without `parents` every assignment is 1 / parent types, and `across_positions` is False, as it is in a class layer.
"""

from torch import Tensor

from capsulate.ops.checks import kernel_input, kernel_inputs
from capsulate.ops.em_routing.step import Gaussians, Moments
from capsulate.ops.kernel import Kernel, Shape
from capsulate.ops.trials import kernels
from capsulate.ops.vote_grid import VoteGrid
from capsulate.ops.windows import Window, parent_shape


def fused_step(grid: VoteGrid, parents: Gaussians | None, across_positions: bool, backend: str) -> Moments:
    """Run the step without storing the votes. The kernel works them out again, a few at a time."""
    activations = grid.activations
    across_positions = across_positions and grid.window.overlaps
    if across_positions and parents is None:
        activations, across_positions = activations / _windows_per_child(grid), False
    inputs = [grid.poses, activations, grid.weight, *(parents or ())]
    return Moments(*_STEP(inputs, backend, grid.window.size, grid.window.stride, across_positions))


def _windows_per_child(grid: VoteGrid) -> Tensor:
    """Return how many windows see each position, [H, W, 1]. A position that none sees gets 1."""
    _, height, width, _ = grid.activations.shape
    seen = grid.window.positions(height, width, grid.poses.device).flatten()
    counts = grid.poses.new_zeros(height * width).index_add(0, seen, grid.poses.new_ones(len(seen)))
    return counts.clamp_min(1).view(height, width, 1)


def checked_children(poses: Tensor, activations: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the three as an EM kernel takes them. `parent_shape` must have found that they fit together."""
    return (
        kernel_input("poses", poses, (*poses.shape[:4], 16), poses.device),
        kernel_input("activations", activations, poses.shape[:4], poses.device),
        kernel_input("weight", weight, (*weight.shape[:2], 4, 4), poses.device),
    )


def _checked(inputs: list[Tensor], window: Window) -> tuple[Tensor, Tensor, Tensor, Window, Gaussians | None]:
    poses, activations, weight, *parents = inputs
    shape = parent_shape(poses, activations, weight, window)
    children = checked_children(poses, activations, weight)
    if not parents:
        return *children, window, None
    shapes = (*shape, 16), (*shape, 16), shape
    return *children, window, Gaussians(*kernel_inputs(Gaussians._fields, parents, shapes, poses.device))


def _output_shapes(inputs: list[Tensor], size: int, stride: int, across_positions: bool) -> list[Shape]:
    shape = parent_shape(inputs[0], inputs[1], inputs[2], Window(size, stride))
    return [shape, (*shape, 16), (*shape, 16)]


def _forward(inputs: list[Tensor], backend: str, size: int, stride: int, across_positions: bool) -> list[Tensor]:
    return list(kernels("em_routing", backend).forward(*_checked(inputs, Window(size, stride)), across_positions))


def _backward(
    inputs: list[Tensor],
    saved: list[Tensor],
    d_results: list[Tensor],
    backend: str,
    size: int,
    stride: int,
    across_positions: bool,
) -> list[Tensor]:
    shapes, device = _output_shapes(inputs, size, stride, across_positions), inputs[0].device
    moments = Moments(*kernel_inputs(Moments._fields, saved, shapes, device))
    d_moments = Moments(*kernel_inputs(Moments._fields, d_results, shapes, device))
    checked = _checked(inputs, Window(size, stride))
    return list(kernels("em_routing", backend).backward(*checked, across_positions, moments, d_moments))


_STEP = Kernel("em_step", _forward, _backward, _output_shapes, results=3, saved=(0, 1, 2))

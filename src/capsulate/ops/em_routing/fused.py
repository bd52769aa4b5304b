"""The EM step as PyTorch operators, in front of the kernels in `cpu` and `gpu`.

Both modules have the same two functions, which take checked, contiguous float32 tensors:

    forward(poses, activations, weight, window, parents, across_positions) -> Moments
    backward(poses, activations, weight, window, parents, across_positions, moments, gradients) -> list of tensors

`backward` returns the gradients of poses, activations and weight, then those of `parents` if there are any.
Without `parents` every assignment is 1 / parent types, and `across_positions` is False, as it is in a class layer.
"""

from typing import Any

import torch
from torch import Tensor

from capsulate.ops.backend import cpu_kernels_compile, is_plain, is_transformed, kernels
from capsulate.ops.checks import kernel_input
from capsulate.ops.em_routing.reference import StoredVotes
from capsulate.ops.em_routing.step import Gaussians, Moments, Window, parent_shape
from capsulate.ops.em_routing.votes import Votes


class FusedVotes(Votes):
    """Votes that are never stored: each step works them out again, a few at a time."""

    def __init__(self, poses: Tensor, activations: Tensor, weight: Tensor, window: Window, backend: str) -> None:
        super().__init__(poses.contiguous(), activations.contiguous(), weight, window)
        self.backend = backend

    def step(self, parents: Gaussians | None = None, *, across_positions: bool = False) -> Moments:
        if is_transformed() or (self.backend == "cpu" and not cpu_kernels_compile("em_routing")):
            stored = StoredVotes(self.poses, self.activations, self.weight, self.window)
            return stored.step(parents, across_positions=across_positions)
        activations = self.activations
        across_positions = across_positions and self.window.overlaps
        if across_positions and parents is None:
            activations, across_positions = activations / self._windows_per_child(), False
        inputs = [self.poses, activations, self.weight, *(parents or ())]
        # The dispatcher would add a tenth to one image's prediction.
        step = _run_step if not torch.is_grad_enabled() and is_plain(inputs) else _step
        return Moments(*step(inputs, self.window.size, self.window.stride, across_positions, self.backend))

    def _windows_per_child(self) -> Tensor:
        """[H, W, 1], and 1 for a child that no window sees."""
        _, height, width, _ = self.activations.shape
        seen = self.window.positions(height, width, self.poses.device).flatten()
        counts = self.poses.new_zeros(height * width).index_add(0, seen, self.poses.new_ones(len(seen)))
        return counts.clamp_min(1).view(height, width, 1)


def _checked(inputs: list[Tensor], window: Window) -> tuple[Tensor, Tensor, Tensor, Window, Gaussians | None]:
    poses, activations, weight, *parents = inputs
    shape, device = parent_shape(poses, activations, weight, window), poses.device
    poses = kernel_input("poses", poses, (*poses.shape[:4], 16), device)
    activations = kernel_input("activations", activations, poses.shape[:4], device)
    weight = kernel_input("weight", weight, (*weight.shape[:2], 4, 4), device)
    if not parents:
        return poses, activations, weight, window, None
    fields = zip(Gaussians._fields, parents, ((*shape, 16), (*shape, 16), shape), strict=True)
    return poses, activations, weight, window, Gaussians(*(kernel_input(*field, device) for field in fields))


def _checked_moments(tensors: list[Tensor], inputs: list[Tensor], window: Window) -> Moments:
    shape = parent_shape(inputs[0], inputs[1], inputs[2], window)
    fields = zip(Moments._fields, tensors, (shape, (*shape, 16), (*shape, 16)), strict=True)
    return Moments(*(kernel_input(*field, inputs[0].device) for field in fields))


def _run_step(inputs: list[Tensor], size: int, stride: int, across_positions: bool, backend: str) -> list[Tensor]:
    return list(kernels("em_routing", backend).forward(*_checked(inputs, Window(size, stride)), across_positions))


_step = torch.library.custom_op("capsulate::em_step", _run_step, mutates_args=())


@torch.library.custom_op("capsulate::em_step_backward", mutates_args=())
def _step_backward(
    inputs: list[Tensor],
    moments: list[Tensor],
    gradients: list[Tensor],
    size: int,
    stride: int,
    across_positions: bool,
    backend: str,
) -> list[Tensor]:
    window = Window(size, stride)
    outputs = (_checked_moments(tensors, inputs, window) for tensors in (moments, gradients))
    return list(kernels("em_routing", backend).backward(*_checked(inputs, window), across_positions, *outputs))


@_step.register_fake
def _(inputs: list[Tensor], size: int, stride: int, across_positions: bool, backend: str) -> list[Tensor]:
    shape = parent_shape(inputs[0], inputs[1], inputs[2], Window(size, stride))
    return [inputs[0].new_empty(each) for each in (shape, (*shape, 16), (*shape, 16))]


@_step_backward.register_fake
def _(inputs: list[Tensor], *_: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in inputs]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.save_for_backward(*inputs[0], *output)
    ctx.options = inputs[1:]


def _differentiate(ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
    saved = list(ctx.saved_tensors)
    return _step_backward(saved[:-3], saved[-3:], gradients, *ctx.options), None, None, None, None


_step.register_autograd(_differentiate, setup_context=_save)

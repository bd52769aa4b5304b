"""Launches the CPU kernels of the EM step."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from capsulate.ops.em_routing import cpu_kernels
from capsulate.ops.em_routing.step import Gaussians, Moments
from capsulate.ops.threads import flat, launch, share_count
from capsulate.ops.windows import Window, children_per_parent

_UNUSED = flat(*torch.empty(3, 0, dtype=torch.float32, device="cpu"))


@lru_cache(maxsize=64)
def _geometry(window: Window, height: int, width: int, types: int) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """Return the children under each window [windows, children], and in a class layer each child's coordinates."""
    positions = window.positions(height, width, torch.device("cpu")).flatten(0, 1).numpy()
    table = (positions[..., None] * types + np.arange(types)).reshape(len(positions), -1)
    if window.size:
        return table, _UNUSED[0]
    row, column = np.divmod(table[0] // types, width)
    return table, np.stack([row / height, column / width], -1).astype(np.float32).ravel()


def children_of(poses: Tensor, activations: Tensor, weight: Tensor, window: Window) -> tuple[Any, ...]:
    """Return a kernel's first arguments: (parent types, children in an image), the windows' table and the inputs."""
    _, height, width, types, _ = poses.shape
    table, coordinates = _geometry(window, height, width, types)
    return (weight.shape[1], height * width * types), table, (*flat(poses, activations, weight), coordinates)


def _arguments(
    poses: Tensor, activations: Tensor, weight: Tensor, window: Window, parents: Gaussians | None, across: bool
) -> tuple[object, ...]:
    sizes, *children = children_of(poses, activations, weight, window)
    routed = parents is not None
    gaussians = _UNUSED if parents is None else flat(parents.bias, parents.mean, parents.precision)
    return (*sizes, routed, across and routed), *children, gaussians


def _shares(items: int, poses: Tensor, weight: Tensor, window: Window, moments: Moments) -> int:
    return share_count(items, children_per_parent(poses, weight, window) * moments.mass.numel())


def forward(
    poses: Tensor, activations: Tensor, weight: Tensor, window: Window, parents: Gaussians | None, across: bool
) -> Moments:
    rows, columns = window.parent_grid(poses.shape[1], poses.shape[2])
    shape = len(poses), rows, columns, weight.shape[1]
    moments = Moments(poses.new_empty(shape), poses.new_empty(*shape, 16), poses.new_empty(*shape, 16))
    arguments = *_arguments(poses, activations, weight, window, parents, across), flat(*moments)
    items = len(poses) * (1 if across else rows * columns)
    launch(cpu_kernels.forward, _shares(items, poses, weight, window, moments), items, *arguments)
    return moments


def backward(
    poses: Tensor,
    activations: Tensor,
    weight: Tensor,
    window: Window,
    parents: Gaussians | None,
    across: bool,
    moments: Moments,
    gradients: Moments,
) -> list[Tensor]:
    d_children = torch.empty_like(poses), torch.empty_like(activations)
    d_weight = weight.new_empty(_shares(len(poses), poses, weight, window, moments), *weight.shape)
    d_parents = [torch.empty_like(tensor) for tensor in parents or ()]
    arguments = *_arguments(poses, activations, weight, window, parents, across), flat(*moments), flat(*gradients)
    gaussians = flat(d_parents[2], *d_parents[:2]) if parents else _UNUSED
    launch(cpu_kernels.backward, len(d_weight), len(poses), *arguments, flat(*d_children, d_weight), gaussians)
    return [*d_children, d_weight.sum(0), *d_parents]


def warm_up(also_backward: bool) -> None:
    poses, activations, weight = (
        torch.ones(1, 1, *shape, dtype=torch.float32) for shape in ((1, 1, 16), (1, 1), (4, 4))
    )
    moments = forward(poses, activations, weight, Window(), None, False)
    if also_backward:
        backward(poses, activations, weight, Window(), None, False, moments, moments)

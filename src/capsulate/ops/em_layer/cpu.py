"""Launches the CPU kernels of a whole EM layer, on checked, contiguous float32 tensors.

`inputs` are the poses, activations, weight, β_a and β_u.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from capsulate.ops.em_layer import cpu_kernels
from capsulate.ops.em_layer.constants import EM, RECORD
from capsulate.ops.em_routing.cpu import children_of
from capsulate.ops.simd import LANES
from capsulate.ops.threads import flat, launch, share_count
from capsulate.ops.windows import Window, children_per_parent


def _arguments(inputs: Sequence[Tensor], window: Window, em: EM) -> tuple[object, ...]:
    poses, activations, weight, *biases = inputs
    *constants, temperatures = em
    children = children_of(poses, activations, weight, window)
    return *children, tuple(map(float, constants)), np.array(temperatures, np.float32), flat(*biases)


def _shares(items: int, inputs: Sequence[Tensor], window: Window, em: EM, logits: Tensor) -> int:
    poses, _, weight, *_ = inputs
    votes = children_per_parent(poses, weight, window) * logits.numel() * len(em.temperatures)
    return share_count(items, votes, weight.shape[:2].numel())


def forward(inputs: Sequence[Tensor], window: Window, em: EM, keep_record: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Return the parents' poses and logits, and the record for `backward`, which is empty unless it is kept."""
    images, height, width, _, _ = inputs[0].shape
    rows, columns = window.parent_grid(height, width)
    windows, types = images * rows * columns, inputs[2].shape[1]
    poses = inputs[0].new_empty(images, rows, columns, types, 16)
    logits = poses.new_empty(images, rows, columns, types)
    record = poses.new_empty(windows if keep_record else 0, len(em.temperatures), RECORD, types + -types % LANES)
    arguments = *_arguments(inputs, window, em), *flat(record), flat(poses, logits)
    launch(cpu_kernels.forward, _shares(windows, inputs, window, em, logits), windows, *arguments)
    return poses, logits, record


def backward(
    inputs: Sequence[Tensor], window: Window, em: EM, record: Tensor, d_poses: Tensor, d_logits: Tensor
) -> list[Tensor]:
    """Return the gradient of each input, given those of the parents' poses and logits."""
    images = len(d_poses)
    shares = _shares(images, inputs, window, em, d_logits)
    d_children = [torch.empty_like(tensor) for tensor in inputs[:2]]
    parts = [parameter.new_empty(shares, *parameter.shape) for parameter in inputs[2:]]
    arguments = *_arguments(inputs, window, em), *flat(record), flat(d_poses, d_logits), flat(*d_children, *parts)
    launch(cpu_kernels.backward, shares, images, *arguments)
    return [*d_children, *(part.sum(0) for part in parts)]


def warm_up(also_backward: bool) -> None:
    shapes = (1, 1, 1, 1, 16), (1, 1, 1, 1), (1, 1, 4, 4), (1,), (1,)
    inputs, em = [torch.ones(shape, dtype=torch.float32) for shape in shapes], EM(1, 1, 1, 1, [1])
    poses, logits, record = forward(inputs, Window(), em, keep_record=True)
    if also_backward:
        backward(inputs, Window(), em, record, poses, logits)

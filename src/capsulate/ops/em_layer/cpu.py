"""Launches the CPU kernels of a whole EM layer, on checked, contiguous float32 tensors.

`inputs` are the poses, activations, weight, β_a and β_u.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from capsulate.ops.em_layer import EM, cpu_kernels
from capsulate.ops.em_routing.cpu import children_of
from capsulate.ops.em_routing.step import Window, children_per_parent
from capsulate.ops.simd.packs import LANES
from capsulate.ops.threads import flat, launch, share_count


def _arguments(inputs: Sequence[Tensor], window: Window, em: EM) -> tuple[object, ...]:
    poses, activations, weight, *biases = inputs
    *constants, temperatures = em
    children = children_of(poses, activations, weight, window)
    return *children, tuple(map(float, constants)), np.array(temperatures, np.float32), flat(*biases)


def _shares(items: int, inputs: Sequence[Tensor], window: Window, em: EM, logits: Tensor) -> int:
    return share_count(items, children_per_parent(inputs[0], inputs[2], window) * logits.numel() * len(em.temperatures))


def forward(inputs: Sequence[Tensor], window: Window, em: EM, records: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The parents' poses and logits and, if it `records`, what `backward` needs."""
    (images, height, width, _, _), types = inputs[0].shape, inputs[2].shape[1]
    rows, columns = window.parent_grid(height, width)
    windows, lanes = images * rows * columns, types + -types % LANES
    poses, logits = (inputs[0].new_empty(images, rows, columns, types, *entries) for entries in ([16], []))
    record = poses.new_empty(windows * records, len(em.temperatures), cpu_kernels.RECORD, lanes)
    arguments = *_arguments(inputs, window, em), *flat(record), flat(poses, logits)
    launch(cpu_kernels.forward, _shares(windows, inputs, window, em, logits), windows, *arguments)
    return poses, logits, record


def backward(
    inputs: Sequence[Tensor], window: Window, em: EM, record: Tensor, of_poses: Tensor, of_logits: Tensor
) -> list[Tensor]:
    shares = _shares(len(of_poses), inputs, window, em, of_logits)
    of_children = [torch.empty_like(each) for each in inputs[:2]]
    parts = [each.new_empty(shares, *each.shape) for each in inputs[2:]]
    arguments = *_arguments(inputs, window, em), *flat(record), flat(of_poses, of_logits), flat(*of_children, *parts)
    launch(cpu_kernels.backward, shares, len(of_poses), *arguments)
    return [*of_children, *(each.sum(0) for each in parts)]


def warm_up(also_backward: bool) -> None:
    shapes = (1, 1, 1, 1, 16), (1, 1, 1, 1), (1, 1, 4, 4), (1,), (1,)
    inputs, em = [torch.ones(shape, dtype=torch.float32) for shape in shapes], EM(1, 1, 1, 1, [1])
    poses, logits, record = forward(inputs, Window(), em, True)
    if also_backward:
        backward(inputs, Window(), em, record, poses, logits)

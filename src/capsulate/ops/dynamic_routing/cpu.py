"""Launches the CPU kernels of dynamic routing. Threads split the children."""

import torch
from torch import Tensor
from torch.nn import functional as F

from capsulate.ops.dynamic_routing import cpu_kernels
from capsulate.ops.dynamic_routing.cpu_kernels import GROUP
from capsulate.ops.dynamic_routing.fused import CHILD_SIZE
from capsulate.ops.threads import flat, launch, share_count


def to_lanes(tensor: Tensor, lanes: int = GROUP) -> Tensor:
    """Turn [N, parents, D] into [groups, parents, D, lanes], with an image in each lane."""
    padded = F.pad(tensor, (0, 0, 0, 0, 0, -len(tensor) % lanes))
    return padded.view(len(padded) // lanes, lanes, *tensor.shape[1:]).permute(0, 2, 3, 1).contiguous()


def _parts(poses: Tensor, weight: Tensor) -> Tensor:
    shares = share_count(len(weight), len(poses) * len(weight) * weight.shape[1])
    return poses.new_zeros(shares, -(-len(poses) // GROUP), *weight.shape[1:3], GROUP)


def sum_from_lanes(parts: Tensor, images: int) -> Tensor:
    """Sum the threads' parts [shares, groups, parents, D, lanes] to [N, parents, D]."""
    return parts.sum(0).permute(0, 3, 1, 2).flatten(0, 1)[:images].clone(memory_format=torch.contiguous_format)


def _arguments(poses: Tensor, weight: Tensor, agreed: Tensor | None) -> tuple[object, ...]:
    lanes = poses.new_empty(0) if agreed is None else to_lanes(agreed)
    return (len(poses), *weight.shape[:3]), agreed is not None, *flat(poses, weight, lanes)


def forward(poses: Tensor, weight: Tensor, agreed: Tensor | None) -> Tensor:
    totals = _parts(poses, weight)
    launch(cpu_kernels.forward, len(totals), len(weight), *_arguments(poses, weight, agreed), *flat(totals))
    return sum_from_lanes(totals, len(poses))


def backward(poses: Tensor, weight: Tensor, agreed: Tensor | None, gradient: Tensor) -> list[Tensor]:
    if agreed is None:
        gradient = gradient / weight.shape[1]
    gradients, d_agreed = [torch.empty_like(poses), torch.empty_like(weight)], _parts(poses, weight)
    arguments = *_arguments(poses, weight, agreed), *flat(to_lanes(gradient)), flat(*gradients, d_agreed)
    launch(cpu_kernels.backward, len(d_agreed), len(weight), *arguments)
    return gradients if agreed is None else [*gradients, sum_from_lanes(d_agreed, len(poses))]


def warm_up(also_backward: bool) -> None:
    weight = torch.ones(1, 1, 1, CHILD_SIZE, dtype=torch.float32)
    total = forward(weight[0], weight, None)
    if also_backward:
        backward(weight[0], weight, None, total)

"""Launches the CPU kernels of the two sums. Threads split the children, and each keeps a total of its own."""

from functools import partial

import torch
from torch import Tensor

from capsulate.ops.dynamic_routing.cpu import sum_from_lanes, to_lanes
from capsulate.ops.simd import LANES
from capsulate.ops.threads import flat, launch
from capsulate.ops.vote_sums import cpu_kernels

_to_lanes = partial(to_lanes, lanes=LANES)


def _job(poses: Tensor, weight: Tensor) -> tuple[int, int, tuple[int, int, int]]:
    """Return the shares, the items, and the sizes that every kernel takes."""
    return min(torch.get_num_threads(), len(weight)), len(weight), (len(poses), len(weight), weight.shape[1])


def weighted(poses: Tensor, weight: Tensor, shares: Tensor) -> Tensor:
    job = _job(poses, weight)
    totals = poses.new_empty(job[0], len(poses), weight.shape[1], 16)
    launch(cpu_kernels.weighted, *job, *flat(poses, weight, shares, totals))
    return totals.sum(0)


def weighted_backward(poses: Tensor, weight: Tensor, shares: Tensor, gradient: Tensor) -> list[Tensor]:
    gradients = [torch.empty_like(poses), torch.zeros_like(weight), torch.empty_like(shares)]
    launch(
        cpu_kernels.weighted_backward, *_job(poses, weight), *flat(poses, weight, shares, gradient), flat(*gradients)
    )
    return gradients


def attended(poses: Tensor, weight: Tensor, activations: Tensor, queries: Tensor, offsets: Tensor) -> Tensor:
    job, lanes = _job(poses, weight), _to_lanes(queries)
    totals = lanes.new_zeros(job[0], *lanes.shape)
    launch(cpu_kernels.attended, *job, *flat(poses, weight, _to_lanes(activations[..., None]), lanes, offsets, totals))
    return sum_from_lanes(totals, len(poses))


def attended_backward(
    poses: Tensor, weight: Tensor, activations: Tensor, queries: Tensor, offsets: Tensor, gradient: Tensor
) -> list[Tensor]:
    job, active, lanes = _job(poses, weight), _to_lanes(activations[..., None]), _to_lanes(queries)
    d_poses, d_weight = torch.empty_like(poses), torch.zeros_like(weight)
    d_active, d_queries = torch.empty_like(active), lanes.new_zeros(job[0], *lanes.shape)
    inputs = flat(poses, weight, active, lanes, offsets, _to_lanes(gradient))
    launch(cpu_kernels.attended_backward, *job, *inputs, flat(d_poses, d_weight, d_active, d_queries))
    d_activations = sum_from_lanes(d_active[None], len(poses))[..., 0]
    d_offsets = torch.zeros_like(offsets)  # they are constants, so nothing reads this
    return [d_poses, d_weight, d_activations, sum_from_lanes(d_queries, len(poses)), d_offsets]


def warm_up(also_backward: bool) -> None:
    """Compile one kernel. The others compile when they are first needed, since a rule uses only one of the sums."""
    ones = torch.ones(1, 1, 16, 16, dtype=torch.float32)
    weighted(ones[0, :, :1], ones, ones[0, :, :1, :1].contiguous())

"""Launches the Triton kernels of the EM step, as `fused` describes.

Launches depend on shapes alone and never wait for the device, so a CUDA graph can capture them.
"""

import math

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from capsulate.ops.em_routing import gpu_kernels as kernels
from capsulate.ops.em_routing.step import Gaussians, Moments
from capsulate.ops.windows import Window, children_per_parent, parent_shape

WARP = 32
# More warps would leave each thread too few registers.
MAX_WARPS = 8
# About four for each multiprocessor of an A100 or H100.
ENOUGH_PROGRAMS = 512
# Fewer visits would not pay for writing one more copy of the weight's gradient.
MIN_CHUNK = 8
FOLD_BLOCK = 512


def forward(
    poses: Tensor,
    activations: Tensor,
    weight: Tensor,
    window: Window,
    parents: Gaussians | None,
    across_positions: bool,
) -> Moments:
    with torch.cuda.device_of(poses):
        layer = _Layer(poses, activations, weight, window)
        normalisers = layer.normalisers(parents) if parents and across_positions else None
        moments = Moments(layer.per_parent(), layer.per_parent(16), layer.per_parent(16))
        kernels.sum_moments[(layer.sites,)](
            *layer.inputs, *(parents or [None] * 3), normalisers, *moments, *layer.sizes, **layer.site_tile
        )
    return moments


def backward(
    poses: Tensor,
    activations: Tensor,
    weight: Tensor,
    window: Window,
    parents: Gaussians | None,
    across_positions: bool,
    moments: Moments,
    gradients: Moments,
) -> list[Tensor]:
    with torch.cuda.device_of(poses):
        layer = _Layer(poses, activations, weight, window)
        records = layer.records(moments, gradients, parents)
        visits = layer.sites * layer.children // len(weight)
        tile = layer.tile(warps=4)
        blocks = cdiv(len(weight), tile["CHILDREN"])
        chunk = max(MIN_CHUNK, cdiv(visits * blocks, ENOUGH_PROGRAMS))
        chunks = cdiv(visits, chunk)

        def child_gradients(*tensors: Tensor | None) -> None:
            kernels.child_gradients[blocks, chunks](
                *layer.inputs, records, *tensors, *layer.sizes, visits, chunk, ROUTED=parents is not None, **tile
            )

        d_poses, d_activations = layer.per_window(poses), layer.per_window(activations)
        d_weight = poses.new_empty(chunks, *weight.shape)
        if parents and across_positions:
            # A softmax over several sites needs each child's whole activation gradient before all else.
            normalisers = layer.normalisers(parents)
            child_gradients(normalisers, None, None, d_activations, None)
            d_activations = layer.fold(d_activations, activations)
            rivals: tuple[Tensor | None, ...] = normalisers, d_activations
            child_gradients(*rivals, d_poses, None, d_weight)
        else:
            rivals = None, None
            child_gradients(*rivals, d_poses, d_activations, d_weight)
            d_activations = layer.fold(d_activations, activations)

        d_parents = [torch.empty_like(tensor) for tensor in parents or ()]
        if parents:
            kernels.parent_gradients[(layer.sites,)](
                *layer.inputs, records, *rivals, *d_parents, *layer.sizes, **layer.site_tile
            )
        return [layer.fold(d_poses, poses), d_activations, d_weight.sum(0), *d_parents]


class _Layer:
    """A step's inputs and sizes as the kernels take them, and the small passes around the main ones."""

    def __init__(self, poses: Tensor, activations: Tensor, weight: Tensor, window: Window) -> None:
        self.poses, self.activations, self.weight, self.window = poses, activations, weight, window
        *self.grid, self.parent_types = parent_shape(poses, activations, weight, window)
        self.sites = math.prod(self.grid)
        self.children = children_per_parent(poses, weight, window)
        self.padded_parents = next_power_of_2(self.parent_types)
        parents_last = torch.nn.functional.pad(weight.flatten(2).mT, (0, self.padded_parents - self.parent_types))
        self.inputs = poses, activations, parents_last.contiguous()
        self.sizes = *poses.shape[1:4], *window, self.parent_types
        # One warp sums a site without shared memory. Where sites are few, as in a class layer, more must share one.
        self.site_tile = self.tile(warps=1 if self.sites >= ENOUGH_PROGRAMS else MAX_WARPS)

    def tile(self, warps: int) -> dict[str, int]:
        """Return launch options that give each thread one child and parent, in more warps if the parents need them."""
        threads = max(warps * WARP, self.padded_parents)
        return {
            "CHILDREN": threads // self.padded_parents,
            "PARENTS": self.padded_parents,
            "num_warps": min(threads // WARP, MAX_WARPS),
            "enable_fp_fusion": True,  # no longer the default from Triton 3.10
        }

    def per_parent(self, *entries: int) -> Tensor:
        return self.poses.new_empty(*self.grid, self.parent_types, *entries)

    def per_window(self, like: Tensor) -> Tensor:
        """Return room for a value of `like` [N, H, W, child types, ...] in every window that sees it."""
        return like.new_empty((self.sites, self.children, *like.shape[4:]) if self.window.size else like.shape)

    def fold(self, windows: Tensor, like: Tensor, *, logsumexp: bool = False) -> Tensor:
        """Sum `per_window(like)` over the windows. Unlike atomic additions, this always rounds the same way."""
        if not self.window.size:
            return windows
        images, height, width = like.shape[:3]
        values, children = math.prod(like.shape[3:]), like.new_empty(like.shape)
        kernels.fold_windows[images * height, cdiv(width * values, FOLD_BLOCK)](
            windows, children, height, width, values, *self.window, LOGSUMEXP=logsumexp, BLOCK=FOLD_BLOCK
        )
        return children

    def normalisers(self, parents: Gaussians) -> Tensor:
        """Return the logsumexp of each child's scores at all the sites that see it, [N, H, W, child types]."""
        poses, activations, weight = self.inputs
        windows = self.per_window(activations)
        kernels.window_normalisers[(self.sites,)](poses, weight, *parents, windows, *self.sizes, **self.site_tile)
        return self.fold(windows, activations, logsumexp=True)

    def records(self, moments: Moments, gradients: Moments, parents: Gaussians | None) -> Tensor:
        records = self.poses.new_empty(self.sites, kernels.RECORD_ROWS.value, self.padded_parents)
        tensors = *moments, *gradients, *(parents or [None] * 3), records
        kernels.pack_records[(self.sites,)](
            *tensors, self.parent_types, PARENTS=self.padded_parents, enable_fp_fusion=True
        )
        return records

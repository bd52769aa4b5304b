"""Launches the Triton kernels of the dynamic routing step, as `fused` describes.

Launches depend on shapes alone and never wait for the device, so a CUDA graph can capture them.
"""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from capsulate.ops.dynamic_routing import gpu_kernels as kernels

IMAGES, CHILDREN = 32, 4
# The shortest side that `tl.dot` accepts.
MIN_SIZE = 16
# About eight for each multiprocessor of an A100 or H100.
ENOUGH_PROGRAMS = 1024


def forward(poses: Tensor, weight: Tensor, agreed: Tensor | None) -> Tensor:
    with torch.cuda.device_of(poses):
        step = _Step(poses, weight, agreed, None)
        if agreed is not None:
            step.sum_over_parents(None)
        return step.sum_over_children()


def backward(poses: Tensor, weight: Tensor, agreed: Tensor | None, gradient: Tensor) -> list[Tensor]:
    with torch.cuda.device_of(poses):
        step = _Step(poses, weight, agreed, gradient)
        d_poses, d_weight = poses.new_empty(poses.shape), weight.new_empty(weight.shape)
        step.sum_over_parents(d_poses)
        step.sum_over_images(d_weight)
        return [d_poses, d_weight] if agreed is None else [d_poses, d_weight, step.sum_over_children()]


class _Step:
    """What the three kernels share. `sum_over_parents` fills the normalisers and baselines that the others read."""

    def __init__(self, poses: Tensor, weight: Tensor, agreed: Tensor | None, gradient: Tensor | None) -> None:
        self.poses = poses
        self.sizes = self.images, self.children, self.parents, self.size = len(poses), *weight.shape[:3]
        normalisers = None if agreed is None else poses.new_empty(poses.shape[:2])
        baselines = None if agreed is None or gradient is None else poses.new_empty(poses.shape[:2])
        self.tensors = poses, weight, agreed, gradient, normalisers, baselines
        self.image_blocks, self.child_blocks = cdiv(self.images, IMAGES), cdiv(self.children, CHILDREN)
        self.tile = {
            "IMAGES": IMAGES,
            "CHILDREN": CHILDREN,
            "SIZE": max(MIN_SIZE, next_power_of_2(self.size)),
            "num_warps": 4,
            "num_stages": 2,
            "enable_fp_fusion": True,  # no longer the default from Triton 3.10
        }

    def sum_over_parents(self, d_poses: Tensor | None) -> None:
        grid = (self.image_blocks * self.child_blocks,)
        kernels.sum_over_parents[grid](*self.tensors, d_poses, *self.sizes, **self.tile)

    def sum_over_images(self, d_weight: Tensor) -> None:
        kernels.sum_over_images[(self.child_blocks * self.parents,)](*self.tensors, d_weight, *self.sizes, **self.tile)

    def sum_over_children(self) -> Tensor:
        """Return [N, parents, D]. Adding the chunks afterwards, unlike atomic additions, always rounds alike."""
        programs = self.image_blocks * self.parents
        chunk = CHILDREN * max(2, cdiv(self.child_blocks * programs, ENOUGH_PROGRAMS))
        sums = self.poses.new_empty(cdiv(self.children, chunk), self.images, self.parents, self.size)
        kernels.sum_over_children[programs, len(sums)](*self.tensors, sums, *self.sizes, chunk, **self.tile)
        return sums.sum(0)

"""The geometry of a layer of matrix capsules: which children a parent sees, and the shapes that follow."""

from typing import NamedTuple

import torch
from torch import Tensor

from capsulate.errors import CapsulateError
from capsulate.ops.checks import require_shape


class Window(NamedTuple):
    """The children under one parent position: a square of `size`.

    Size 0 is the class layer. It sees the whole grid, shares its weights over positions, and adds
    row / height to vote entry 0 and column / width to entry 1.
    """

    size: int = 0
    stride: int = 1

    @property
    def taps(self) -> int:
        """The number of positions that have weights of their own."""
        return max(self.size, 1) ** 2

    @property
    def overlaps(self) -> bool:
        return self.size > self.stride

    def parent_grid(self, height: int, width: int) -> tuple[int, int]:
        if not self.size:
            return 1, 1
        return (height - self.size) // self.stride + 1, (width - self.size) // self.stride + 1

    def positions(self, height: int, width: int, device: torch.device | None = None) -> Tensor:
        """Return where in the flattened child grid each window looks, [Y, X, positions in a window]."""
        grid = torch.arange(height * width, device=device).view(height, width)
        if not self.size:
            return grid.view(1, 1, -1)
        rows, columns = self.parent_grid(height, width)
        corners = grid[: rows * self.stride : self.stride, : columns * self.stride : self.stride]
        return corners[..., None] + grid[: self.size, : self.size].flatten()


def is_linear(poses: Tensor, weight: Tensor) -> bool:
    """Return whether a weight [..., entries, size] maps whole poses, and does not multiply them as matrices."""
    return weight.shape[2] == poses.shape[-1]


def parent_shape(poses: Tensor, activations: Tensor, weight: Tensor, window: Window) -> tuple[int, int, int, int]:
    """Return (N, Y, X, parent types), or raise an error if these inputs do not fit together."""
    if poses.ndim != 5 or weight.ndim != 4 or 0 in (*poses.shape[1:], *weight.shape[:3]):
        raise CapsulateError(
            "EM routing takes poses [N, H, W, child types, P * P] and a weight [children, parent types, P, P], "
            f"not {list(poses.shape)} and {list(weight.shape)}."
        )
    images, height, width, types, _ = poses.shape
    parents, side = weight.shape[1], weight.shape[-1]
    if is_linear(poses, weight):
        entries = inner = poses.shape[-1]
    else:
        entries, inner = side * side, side
    if not 0 <= window.size <= min(height, width) or window.stride < 1:
        raise CapsulateError(
            f"A window of {window.size}, stride {window.stride}, does not fit {height}×{width} capsules."
        )
    require_shape("poses", poses, (images, height, width, types, entries))
    require_shape("activations", activations, (images, height, width, types))
    require_shape("weight", weight, (window.taps * types, parents, inner, side))
    return images, *window.parent_grid(height, width), parents


def children_per_parent(poses: Tensor, weight: Tensor, window: Window) -> int:
    return weight.shape[0] * (1 if window.size else poses.shape[1] * poses.shape[2])

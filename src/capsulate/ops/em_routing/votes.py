"""What a routing rule is handed: a layer's votes, and the ways of summing them."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.nn import functional as F

from capsulate.ops import vote_sums
from capsulate.ops.backend import backend_for, report_assignments
from capsulate.ops.checks import require_shape
from capsulate.ops.em_routing.step import Gaussians, Moments, Window, children_per_parent, is_linear, parent_shape


class Votes(ABC):
    """Every child's vote for every parent that sees it. Only `dense` has to store them.

    Parents lie on a grid [Y, X], which is [1, 1] for classes. Each position has I children and J parents.
    """

    earlier: Tensor | None = None
    """The parents' poses [N, Y, X, J, size], where the layer was asked to go on from some."""

    def __init__(self, poses: Tensor, activations: Tensor, weight: Tensor, window: Window) -> None:
        self._shape = parent_shape(poses, activations, weight, window)
        self.parent_types = self._shape[-1]
        self.poses, self.activations, self.weight, self.window = poses, activations, weight, window
        self.children_per_parent = children_per_parent(poses, weight, window)
        self._is_linear = is_linear(poses, weight)
        self._children: tuple[Tensor, Tensor] | None = None
        self._dense: Tensor | None = None

    @abstractmethod
    def step(self, parents: Gaussians | None = None, *, across_positions: bool = False) -> Moments:
        """Assign each child by a softmax of its votes' scores under `parents`, or evenly if None, and sum.

        The softmax runs over the parent types at one position or, with `across_positions`, over every type
        at every position that sees the child.
        """

    def children(self) -> tuple[Tensor, Tensor]:
        """Their poses [N, Y, X, I, entries] and activations [N, Y, X, I], by row, column and type in the window."""
        if self._children is None:
            poses, activations = self.poses, self.activations
            if self.window != (1, 1):
                seen = self.window.positions(poses.shape[1], poses.shape[2], poses.device)
                poses, activations = (
                    each.flatten(1, 2).index_select(1, seen.flatten()).unflatten(1, seen.shape).flatten(3, 4)
                    for each in (poses, activations)
                )
            self._children = poses, activations
        return self._children

    def dense(self) -> Tensor:
        """[N, Y, X, I, J, size]. Any rule can be written on these, at their cost in memory and time."""
        if self._dense is None:
            poses, weight = self.children()[0].unflatten(3, (-1, len(self.weight))), self.weight
            with torch.autocast(poses.device.type, enabled=False):
                if self._is_linear:
                    votes = torch.einsum("nyxtbk,bckd->nyxtbcd", poses, weight)
                else:
                    squares = poses.unflatten(-1, weight.shape[-2:])
                    votes = torch.einsum("nyxtbim,bcmj->nyxtbcij", squares, weight).flatten(-2)
            votes = votes.flatten(3, 4)
            if not self.window.size:
                votes = votes + F.pad(self._coordinates(), (0, votes.shape[-1] - 2))[:, None]
            self._dense = votes
        return self._dense

    def combine(self, assignments: Tensor | None = None) -> Tensor:
        """Σ_i assignment × activation × vote, [N, Y, X, J, size]. Assignments are [N, Y, X, I, J], or even if None."""
        *grid, parents = self._shape
        shape = *grid, self.children_per_parent, parents
        if assignments is None:
            if (
                self.window.size
                and not self._is_linear
                and backend_for(self.poses.device, self.poses.dtype) != "reference"
            ):
                return self._convolved() / parents
            assignments = self.poses.new_full((), 1 / parents).expand(shape)
        require_shape("assignments", assignments, shape)
        report_assignments(assignments)
        poses, activations = self.children()
        shares = assignments * activations[..., None]
        covered = poses.shape[-1] == 16 and self.weight.shape[-1] == (16 if self._is_linear else 4)
        if not (covered and vote_sums.has_kernel([poses, self.weight, shares])):
            return (shares[..., None] * self.dense()).sum(3)
        weight = self._weight_of_each_child()
        if not self._is_linear:
            weight = torch.einsum("ab,ijmk->ijambk", torch.eye(4), weight).flatten(4).flatten(2, 3).float()
        total = vote_sums.weighted(poses.flatten(0, 2), weight, shares.flatten(0, 2)).unflatten(0, grid)
        return total if self.window.size else total + F.pad(shares.mT @ self._coordinates(), (0, 14))  # type: ignore[no-any-return]

    def attend(self, queries: Tensor) -> Tensor:
        """`combine`, with assignments that are the softmax over parents of vote · query, for [N, Y, X, J, size]."""
        poses, activations = self.children()
        require_shape("queries", queries, (*self._shape, self.weight.shape[-1] if self._is_linear else poses.shape[-1]))
        if (
            self.weight.shape[2:] != (4, 4)
            or self._is_linear
            or not vote_sums.has_kernel([poses, activations, queries])
        ):
            return self.combine((self.dense() * queries.unsqueeze(3)).sum(-1).softmax(-1))
        offsets = poses.new_zeros(len(self.weight), 2) if self.window.size else self._coordinates()
        inputs = poses.flatten(0, 2), self._weight_of_each_child(), activations.flatten(0, 2), queries.flatten(0, 2)
        return vote_sums.attended(*inputs, offsets).view_as(queries)

    def _weight_of_each_child(self) -> Tensor:
        return self.weight if self.window.size else self.weight.repeat(self.poses.shape[1:3].numel(), 1, 1, 1)

    def _coordinates(self) -> Tensor:
        """[I, 2], for the class layer."""
        _, height, width, types, _ = self.poses.shape
        places = torch.arange(height * width * types, device=self.poses.device) // types
        rows, columns = (places // width).to(self.poses.dtype), (places % width).to(self.poses.dtype)
        return torch.stack([rows / height, columns / width], -1)

    def _convolved(self) -> Tensor:
        """The plain sum of matrix votes is one convolution, which treats each row of the poses as an image."""
        (size, stride), side = self.window, self.weight.shape[-1]
        rows = (self.poses * self.activations[..., None]).unflatten(-1, (side, side)).movedim(4, 1)
        filters = self.weight.unflatten(0, (size, size, -1)).permute(3, 5, 0, 1, 2, 4).flatten(4).flatten(0, 1)
        with torch.autocast(rows.device.type, enabled=False):
            total = F.conv2d(rows.flatten(4).flatten(0, 1).movedim(3, 1), filters.movedim(3, 1), stride=stride)
        total = total.movedim(1, 3).unflatten(3, (-1, side)).unflatten(0, (-1, side))
        return total.movedim(1, 4).flatten(4)  # type: ignore[no-any-return]

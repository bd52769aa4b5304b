"""What a routing rule is handed: a layer's votes, and the ways of summing them."""

from torch import Tensor

from capsulate.ops.backend import Operator
from capsulate.ops.em_routing import em_step
from capsulate.ops.em_routing.step import Gaussians, Moments
from capsulate.ops.precision import at_least_float32
from capsulate.ops.vote_grid import VoteGrid
from capsulate.ops.vote_sums import attended_sum, even_sum, weighted_sum
from capsulate.ops.windows import Window

_DENSE_VOTES = Operator("dense_votes", backends=())


class Votes(VoteGrid):
    """Every child's vote for every parent that sees it. Only `dense` has to store them.

    Parents lie on a grid [Y, X], which is [1, 1] for classes. Each position has I children and J parents.
    """

    earlier: Tensor | None = None
    """The parents' poses [N, Y, X, J, size], where the layer was asked to go on from some."""

    def step(self, parents: Gaussians | None = None, *, across_positions: bool = False) -> Moments:
        """Assign each child by a softmax of its votes' scores under `parents`, or evenly if None, and sum.

        The softmax runs over the parent types at one position or, with `across_positions`, over every type
        at every position that sees the child.
        """
        return em_step(self, parents, across_positions)

    def combine(self, assignments: Tensor | None = None) -> Tensor:
        """Return Σ_i assignment × activation × vote, [N, Y, X, J, size].

        The assignments are [N, Y, X, I, J]. Without them, each child is assigned evenly.
        """
        return even_sum(self) if assignments is None else weighted_sum(self, assignments)

    def attend(self, queries: Tensor) -> Tensor:
        """Return `combine` of the softmax over parents of vote · query, for queries [N, Y, X, J, size]."""
        return attended_sum(self, queries)

    def dense(self) -> Tensor:
        """Return every vote, [N, Y, X, I, J, size]. Any rule can be written on these, at a cost in memory and time."""
        _DENSE_VOTES.choose(self.poses, "the routing rule asks for every vote")
        return self.stored()


def cast_votes(poses: Tensor, activations: Tensor, weight: Tensor, window: Window) -> Votes:
    """Return the votes of a grid of children. None is computed until a rule sums them.

    Args:
        poses: [N, H, W, child types, P * P], each a P×P matrix in row order.
        activations: [N, H, W, child types].
        weight: [window.taps * child types, parent types, P, P], ordered by row, column and type of the child. Or
            [..., entries, size], a linear map from poses of any length.
    """
    return Votes(at_least_float32(poses), at_least_float32(activations), at_least_float32(weight), window)

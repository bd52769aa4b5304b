"""The work per vote, on a tile of children whose votes fit in the first-level cache.

Lanes are parent types, in `blocks` of eight. Unused lanes have zero weights and the lowest bias.
"""

from collections import namedtuple

from capsulate.ops.simd.compiler import inline
from capsulate.ops.simd.grids import numbers, scratch, span, vectors
from capsulate.ops.simd.packs import exp, fold, lane_max, lane_sum, maximum, outer, sum_each, zeros

TILE = 8
LOWEST = -3e38
TINY = 1e-30

Tile = namedtuple(
    "Tile",
    [
        "blocks",
        "poses",  # [TILE, 2]: 16 numbers each
        "activations",  # [TILE], like `top`, `total` and `expected` the same in all lanes
        "top",  # the largest logit
        "total",  # Σ exp(logit − top)
        "expected",  # Σ assignment × gradient of its weight
        "votes",  # [blocks, TILE, 16]; later their gradients
        "assignments",  # [blocks, TILE]; earlier their logits
        "pulls",  # [blocks, TILE]: gradients of the weights, then of the logits
    ],
)
# Each of these has [blocks] and twice [blocks, 16].
Parents = namedtuple("Parents", ["bias", "mean", "precision"])
Sums = namedtuple("Sums", ["mass", "mean", "scatter"])
Slopes = namedtuple("Slopes", ["constant", "linear", "curvature"])  # of the loss per unit of weight, in vote − mean


@inline
def new_tile(owner, blocks):
    return Tile(
        blocks,
        scratch(owner, TILE, (2,)),
        scratch(owner, TILE),
        scratch(owner, TILE),
        scratch(owner, TILE),
        scratch(owner, TILE),
        scratch(owner, blocks, (TILE, 16)),
        scratch(owner, blocks, (TILE,)),
        scratch(owner, blocks, (TILE,)),
    )


@inline
def per_parent(owner, blocks):
    return scratch(owner, blocks), scratch(owner, blocks, (16,)), scratch(owner, blocks, (16,))


@inline
def vote(tile, weight, block):
    """V = pose @ weight, for weight [TILE, 16]."""
    poses = numbers(tile.poses, (4, 4))
    for child in range(TILE):
        for half in range(2):
            rows = span(2 * half, 2)
            votes = outer(poses[child, rows, 0], weight[child, span(0, 4)])
            for inner in range(1, 4):
                votes += outer(poses[child, rows, inner], weight[child, span(4 * inner, 4)])
            tile.votes[block, child, span(8 * half, 8)] = votes


@inline
def score(tile, parents, block):
    for first in range(0, TILE, 8):
        children, distance = span(first, 8), zeros(8)
        for entry in range(16):
            offset = tile.votes[block, children, entry] - parents.mean[block, entry]
            distance += parents.precision[block, entry] * offset * offset
        tile.assignments[block, children] = parents.bias[block] - 0.5 * distance


@inline
def exponentiate(tile):
    """The softmax over parent types, but for its division by `total`."""
    for first in range(0, TILE, 4):
        children = span(first, 4)
        top, total = tile.assignments[0, children], zeros(4)
        for block in range(1, tile.blocks):
            top = maximum(top, tile.assignments[block, children])
        top = lane_max(top)
        for block in range(tile.blocks):
            odds = exp(tile.assignments[block, children] - top)
            tile.assignments[block, children] = odds
            total += odds
        tile.top[children], tile.total[children] = top, lane_sum(total)


@inline
def normalize(tile):
    for first in range(0, TILE, 8):
        children = span(first, 8)
        scale = 1.0 / tile.total[children]
        for block in range(tile.blocks):
            tile.assignments[block, children] *= scale


@inline
def accumulate(tile, sums, block):
    """Move the running mean, then take the scatter about it. Unlike E[V²] − E[V]², this survives votes that agree."""
    votes, weights = tile.votes[block], tile.assignments[block]
    before = mass = sums.mass[block]
    for first in range(0, TILE, 8):
        children = span(first, 8)
        tile.pulls[0, children] = weights[children] * tile.activations[children]
        mass += fold(tile.pulls[0, children])
    weights = tile.pulls[0]
    sums.mass[block], share = mass, 1.0 / maximum(mass, TINY)
    for half in range(2):
        entries = span(8 * half, 8)
        mean = before * sums.mean[block, entries]
        for child in range(TILE):
            mean += weights[child] * votes[child, entries]
        mean *= share
        moved = mean - sums.mean[block, entries]
        sums.mean[block, entries] = mean
        sums.scatter[block, entries] += before * moved * moved
    for row in range(4):
        entries = span(4 * row, 4)
        centre, scatter = sums.mean[block, entries], sums.scatter[block, entries]
        for child in range(TILE):
            offset = votes[child, entries] - centre
            scatter += weights[child] * offset * offset
        sums.scatter[block, entries] = scatter


@inline
def pull(tile, mean, slopes, block, replace_votes):
    """The gradient of each weight, assignment × activation. Each vote may become its gradient per unit of weight."""
    for first in range(0, TILE, 4):
        children, rise = span(first, 4), zeros(4)
        for entry in range(16):
            offset, linear = tile.votes[block, children, entry] - mean[block, entry], slopes.linear[block, entry]
            slope = linear + slopes.curvature[block, entry] * offset
            rise += offset * (linear + slope)  # the trapezoid rule, which is exact on a parabola
            if replace_votes:
                tile.votes[block, children, entry] = slope
        tile.pulls[block, children] = slopes.constant[block] + 0.5 * rise


@inline
def expect(tile):
    for first in range(0, TILE, 8):
        children, expected = span(first, 8), zeros(8)
        for block in range(tile.blocks):
            expected += tile.assignments[block, children] * tile.pulls[block, children]
        tile.expected[children] = lane_sum(expected)


@inline
def weigh_poses(tile, assignment):
    """Where all of a child's votes have one weight, its pose can carry that into `differentiate_weight`."""
    for child in range(TILE):
        tile.poses[child, span(0, 2)] *= assignment * tile.activations[child]


@inline
def differentiate_routed_votes(tile, mean, slopes, block, parents, sums):
    """Replace the votes by their gradients. `sums` gains Σ g, Σ g d and Σ g d² for logit gradients g and offsets d."""
    votes, weights, logit_gradients = tile.votes[block], tile.assignments[block], tile.pulls[block]
    for first in range(0, TILE, 8):
        children = span(first, 8)
        weights[children] *= tile.activations[children]
        logit_gradients[children] = weights[children] * (logit_gradients[children] - tile.expected[children])
        sums.mass[block] += fold(logit_gradients[children])
    for entry in range(16):
        centre, prior, precision = mean[block, entry], parents.mean[block, entry], parents.precision[block, entry]
        linear, curvature = slopes.linear[block, entry], slopes.curvature[block, entry]
        first_moment, second_moment = sums.mean[block, entry], sums.scatter[block, entry]
        for child in range(TILE):
            value = votes[child, entry]
            offset = value - prior
            pushed = logit_gradients[child] * offset
            first_moment += pushed
            second_moment += pushed * offset
            votes[child, entry] = weights[child] * (linear + curvature * (value - centre)) - precision * pushed
        sums.mean[block, entry], sums.scatter[block, entry] = first_moment, second_moment


@inline
def differentiate_weight(tile, block, gradient):
    """gradient [TILE, 16] += poseᵀ @ vote gradient."""
    poses = numbers(tile.poses, (4, 4))
    for child in range(TILE):
        for half in range(2):
            total = gradient[child, span(8 * half, 8)]
            for row in range(4):
                total += outer(poses[child, row, span(2 * half, 2)], tile.votes[block, child, span(4 * row, 4)])
            gradient[child, span(8 * half, 8)] = total


@inline
def differentiate_pose(tile, weight, child, scale, gradient):
    """gradient [2] += scale × vote gradient @ weightᵀ, over all parents, for weight [blocks, 4, 4]."""
    for half in range(2):
        total = zeros(8)
        for block in range(tile.blocks):
            votes, matrix = vectors(tile.votes[block, child], (4,)), vectors(weight[block], (4,))
            for column in range(4):
                total += outer(votes[span(2 * half, 2), column], matrix[span(0, 4), column])
        gradient[half] += scale * sum_each(total)

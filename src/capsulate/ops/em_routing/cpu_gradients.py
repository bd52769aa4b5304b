"""The gradient of the work per vote, on one tile.

A vote V has the weight w = r a, an assignment times an activation. With d = V − mean, the loss L changes by
    ∂L/∂w = constant + Σ_h (linear_h d_h + curvature_h d_h² / 2)    the pull; see `find_slopes`
    ∂L/∂a = Σ_j r_j pull_j                                          the expected pull, over the child's parents
    g = ∂L/∂score = w (pull − expected pull)                        through the softmax
    ∂L/∂V = w (linear + curvature d) − g precision e                with e = V − the Gaussian's mean
The Gaussian's bias, mean and precision get Σ g, precision Σ g e and −Σ g e² / 2. V = pose @ weight gives the rest.
"""

from collections import namedtuple

from capsulate.ops.em_routing.cpu_tile import ENTRIES, HALF, PARTS, ROWS, TILE, offset_of
from capsulate.ops.em_routing.step import MASS_EPSILON
from capsulate.ops.simd.compiler import inline
from capsulate.ops.simd.grids import numbers, span, vectors
from capsulate.ops.simd.packs import (
    IN_A_REGISTER,
    fold,
    fold_each,
    lane_sum,
    outer,
    sum_each,
    times_each,
    zeros,
)

_SUMS_OF_POSES = ENTRIES * IN_A_REGISTER

Slopes = namedtuple("Slopes", ["constant", "linear", "curvature"])  # [blocks] and twice [blocks, 16]


@inline
def find_slopes(slopes, moments, blocks, scale):
    """Turn the gradients of mass, mean and variance into `scale` times the loss per unit of weight."""
    for block in range(blocks):
        share = scale / (moments.mass[block] + MASS_EPSILON)
        lost = MASS_EPSILON / (moments.mass[block] + MASS_EPSILON)
        slopes.constant[block] *= scale
        for row in range(4):
            entries = span(4 * row, 4)
            by_variance, by_mean = slopes.curvature[block, entries], slopes.linear[block, entries]
            shrinkage = moments.mean[block, entries] * lost
            slopes.curvature[block, entries] = 2.0 * share * by_variance
            slopes.linear[block, entries] = (by_mean - 2.0 * by_variance * shrinkage) * share
            slopes.constant[block] -= share * fold(by_variance * moments.scatter[block, entries])


@inline
def pull(tile, mean, slopes):
    for block in range(tile.blocks):
        rise = zeros(ENTRIES)
        for entry in range(0, 16, IN_A_REGISTER):
            entries = span(entry, IN_A_REGISTER)
            offsets = offset_of(tile.votes[block, span(0, TILE), entries], mean, block, entries)
            rise += offsets * (slopes.linear[block, entries] + 0.5 * slopes.curvature[block, entries] * offsets)
        tile.pulls[block, span(0, TILE)] = slopes.constant[block] + fold_each(rise)


@inline
def expect(tile):
    children, expected = span(0, TILE), zeros(TILE)
    for block in range(tile.blocks):
        expected += tile.assignments[block, children] * tile.pulls[block, children]
    tile.expected[children] = lane_sum(expected)


@inline
def differentiate_scores(tile, parents, sums):
    """Turn the pulls into g / a, and add Σ g, Σ g e and Σ g e² to `sums`."""
    children = span(0, TILE)
    for block in range(tile.blocks):
        surplus = tile.pulls[block, children] - tile.expected[children]
        tile.pulls[block, children] = tile.assignments[block, children] * surplus
        tile.total[children] = tile.pulls[block, children] * tile.activations[children]
        sums.mass[block] += fold(tile.total[children])
        for part in range(2 * PARTS):
            entries = span(HALF * part, HALF)
            first, second = sums.mean[block, entries], sums.scatter[block, entries]
            for child in range(TILE):
                offset = offset_of(tile.votes[block, child, entries], parents.mean, block, entries)
                pushed = tile.total[child] * offset
                first += pushed
                second += pushed * offset
            sums.mean[block, entries], sums.scatter[block, entries] = first, second


@inline
def differentiate_parents(sums, parents, blocks):
    """Turn Σ g e and Σ g e² into the gradients of mean and precision."""
    for block in range(blocks):
        for entry in range(16):
            sums.mean[block, entry] *= parents.precision[block, entry]
            sums.scatter[block, entry] *= -0.5


@inline
def differentiate_even_votes(tile, even):
    """Set `gradients` and `pulls` for offsets under even assignments, whose size is part of the slopes `even`."""
    for part in range(tile.blocks * 2):
        block, children, rise = part // 2, span(part % 2 * 4, 4), zeros(HALF)
        for entry in range(0, 16, IN_A_REGISTER):
            entries = span(entry, IN_A_REGISTER)
            offsets = tile.votes[block, children, entries]
            linear = even.linear[block, entries]
            slope = linear + even.curvature[block, entries] * offsets
            rise += offsets * (linear + slope)  # the trapezoid rule, which is exact on a parabola
            tile.gradients[block, children, entries] = slope
        tile.pulls[block, children] = even.constant[block] + 0.5 * fold_each(rise)


@inline
def differentiate_routed_votes(tile, mean, slopes, parents):
    """Add an iteration's part to `gradients`, after `differentiate_scores`."""
    for block in range(tile.blocks):
        for part in range(4 * PARTS):
            entries = span(ROWS * part, ROWS)
            linear, curvature, centre = (
                slopes.linear[block, entries],
                slopes.curvature[block, entries],
                mean[block, entries],
            )
            prior, precision = parents.mean[block, entries], parents.precision[block, entries]
            for child in range(TILE):
                votes = tile.votes[block, child, entries]
                total = tile.gradients[block, child, entries] - tile.pulls[block, child] * precision * (votes - prior)
                slope = linear + curvature * (votes - centre)
                tile.gradients[block, child, entries] = total + tile.assignments[block, child] * slope


@inline
def differentiate_even_and_routed_votes(tile, even, mean, slopes, precisions):
    """Do the two above at once, for offsets from the mean of the even iteration, which is the parents' too."""
    for block in range(tile.blocks):
        for part in range(4 * PARTS):
            entries = span(ROWS * part, ROWS)
            linear, curvature, centre = (
                slopes.linear[block, entries],
                slopes.curvature[block, entries],
                mean[block, entries],
            )
            base, bend, precision = (
                even.linear[block, entries],
                even.curvature[block, entries],
                precisions[block, entries],
            )
            for child in range(TILE):
                offsets = tile.votes[block, child, entries]
                total = base + (bend - tile.pulls[block, child] * precision) * offsets
                slope = linear + curvature * (offsets - centre)
                tile.gradients[block, child, entries] = total + tile.assignments[block, child] * slope


@inline
def differentiate_weight(tile, gradient, first):
    """Add activation × poseᵀ @ vote gradient to gradient [blocks, first + child, 16]. It spoils the tile's poses."""
    for child in range(TILE):
        tile.poses[child, span(0, 2)] *= tile.activations[child]
    poses = numbers(tile.poses, (4, 4))
    for block in range(tile.blocks):
        for child in range(TILE):
            for part in range(PARTS):
                entries = span(ENTRIES * part, ENTRIES)
                total = gradient[block, first + child, entries]
                for row in range(4):
                    factors = poses[child, row, span(ROWS * part, ROWS)]
                    total += outer(factors, tile.gradients[block, child, span(4 * row, 4)])
                gradient[block, first + child, entries] = total


@inline
def differentiate_poses(tile, weight, first):
    """Replace the first block's gradients by Σ vote gradient @ weightᵀ. To sum the lanes here too would stall."""
    for child in range(TILE):
        for part in range(PARTS):
            total = zeros(_SUMS_OF_POSES)
            for block in range(tile.blocks):
                votes, matrix = vectors(tile.gradients[block, child], (4,)), vectors(weight[block, first + child], (4,))
                for column in range(0, 4, IN_A_REGISTER):
                    columns = span(column, IN_A_REGISTER)
                    total += times_each(votes[span(ROWS * part, ROWS), columns], matrix[span(0, 4), columns])
            tile.gradients[0, child, span(ENTRIES * part, ENTRIES)] = fold_each(total)


@inline
def add_pose_gradient(tile, child, gradient):
    for half in range(2):
        gradient[half] += tile.activations[child] * sum_each(tile.gradients[0, child, span(8 * half, 8)])

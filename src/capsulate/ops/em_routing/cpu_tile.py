"""The work per vote, on a tile of children whose votes fit in the first-level cache.

Lanes are parent types, in `blocks` of eight. Unused lanes have zero weights and the lowest bias.
A mean of None says that the votes were cast as offsets from it, which spares every later subtraction.
"""

from collections import namedtuple

from capsulate.ops.em_routing.step import MASS_EPSILON
from capsulate.ops.simd.compiler import inline
from capsulate.ops.simd.grids import numbers, scratch, span, vectors
from capsulate.ops.simd.packs import (
    IN_A_REGISTER,
    exp,
    fold,
    fold_each,
    lane_max,
    lane_sum,
    maximum,
    outer,
    zeros,
)

TILE = 8
# A loop takes as much of a vote at once as leaves it eight registers of running sums.
ENTRIES = 8 * IN_A_REGISTER
HALF, ROWS, PARTS = ENTRIES // 2, ENTRIES // 4, 16 // ENTRIES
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
        "votes",  # [blocks, TILE, 16]
        "gradients",  # [blocks, TILE, 16]: of the votes, per unit of their child's activation
        "assignments",  # [blocks, TILE]; earlier their logits
        "pulls",  # [blocks, TILE]: gradients of the weights, then of the logits per unit of activation
    ],
)
# Each of these has [blocks] and twice [blocks, 16].
Parents = namedtuple("Parents", ["bias", "mean", "precision"])
Sums = namedtuple("Sums", ["mass", "mean", "scatter"])


@inline
def new_tiles(owner, blocks, slots, iterations, even, in_place=True):
    """Return room for the votes of several tiles, and their assignments in each iteration, which start as `even`.

    Gradients `in_place` overwrite their votes, which keeps a tile's work within the first-level cache.
    """
    votes = scratch(owner, slots, (blocks, TILE, 16))
    assignments = scratch(owner, iterations, (slots, blocks, TILE))
    for row in range(slots * blocks):
        vectors(assignments, (TILE,))[row, span(0, TILE)] = even
    return Tile(
        blocks,
        scratch(owner, slots, (TILE, 2)),
        scratch(owner, slots, (TILE,)),
        scratch(owner, TILE),
        scratch(owner, TILE),
        scratch(owner, TILE),
        votes,
        votes if in_place else scratch(owner, slots, (blocks, TILE, 16)),
        assignments,
        scratch(owner, iterations, (slots, blocks, TILE)),
    )


@inline
def tile_at(tiles, slot, iteration):
    return Tile(
        tiles.blocks,
        tiles.poses[slot],
        tiles.activations[slot],
        tiles.top,
        tiles.total,
        tiles.expected,
        tiles.votes[slot],
        tiles.gradients[slot],
        tiles.assignments[iteration, slot],
        tiles.pulls[iteration, slot],
    )


@inline
def per_parent(owner, blocks):
    return scratch(owner, blocks), scratch(owner, blocks, (16,)), scratch(owner, blocks, (16,))


@inline
def clear(sums, blocks):
    for block in range(blocks):
        sums.mass[block] = sums.mean[block, span(0, 16)] = sums.scatter[block, span(0, 16)] = 0.0


@inline
def offset_of(votes, mean, block, entries):
    return votes if mean is None else votes - mean[block, entries]


@inline
def vote(tile, weight, block, origin):
    """Cast the votes V = pose @ weight − origin, for weight [TILE, 16]."""
    poses = numbers(tile.poses, (4, 4))
    for child in range(TILE):
        for part in range(PARTS):
            rows, entries = span(ROWS * part, ROWS), span(ENTRIES * part, ENTRIES)
            votes = outer(poses[child, rows, 0], weight[child, span(0, 4)])
            for inner in range(1, 4):
                votes += outer(poses[child, rows, inner], weight[child, span(4 * inner, 4)])
            # Last, so that both passes round a vote alike: a collapsed parent magnifies any difference.
            tile.votes[block, child, entries] = offset_of(votes, origin, block, entries)


@inline
def score(tile, parents):
    """Take the softmax over parent types, but for its division by `total`."""
    top, total = zeros(TILE) + LOWEST, zeros(TILE)
    children = span(0, TILE)
    for block in range(tile.blocks):
        distance = zeros(ENTRIES)
        for entry in range(0, 16, IN_A_REGISTER):
            entries = span(entry, IN_A_REGISTER)
            offsets = offset_of(tile.votes[block, children, entries], parents.mean, block, entries)
            distance += parents.precision[block, entries] * offsets * offsets
        tile.assignments[block, children] = parents.bias[block] - 0.5 * fold_each(distance)
    for block in range(tile.blocks):
        top = maximum(top, tile.assignments[block, children])
    tile.top[children] = lane_max(top)
    for block in range(tile.blocks):
        tile.assignments[block, children] = exp(tile.assignments[block, children] - tile.top[children])
    for block in range(tile.blocks):
        total += tile.assignments[block, children]
    tile.total[children] = lane_sum(total)


@inline
def normalize(tile):
    scale = 1.0 / tile.total[span(0, TILE)]
    for block in range(tile.blocks):
        tile.assignments[block, span(0, TILE)] *= scale


@inline
def accumulate(tile, sums, block):
    """Move the running mean, then take the scatter about it. Unlike E[V²] − E[V]², this survives votes that agree."""
    votes, weights, before = tile.votes[block], tile.pulls[0], sums.mass[block]
    weights[span(0, TILE)] = tile.assignments[block, span(0, TILE)] * tile.activations[span(0, TILE)]
    mass = before + fold(weights[span(0, TILE)])
    sums.mass[block], share = mass, 1.0 / maximum(mass, TINY)
    for part in range(PARTS):
        entries = span(ENTRIES * part, ENTRIES)
        mean = before * sums.mean[block, entries]
        for child in range(TILE):
            mean += weights[child] * votes[child, entries]
        mean *= share
        moved = mean - sums.mean[block, entries]
        sums.mean[block, entries] = mean
        sums.scatter[block, entries] += before * moved * moved
    for part in range(2 * PARTS):
        entries = span(HALF * part, HALF)
        centre, scatter = sums.mean[block, entries], sums.scatter[block, entries]
        for child in range(TILE):
            offset = centre - votes[child, entries]
            scatter += weights[child] * offset * offset
        sums.scatter[block, entries] = scatter


@inline
def divide_by_mass(sums, blocks):
    """Turn the exact mean and scatter into the mean and variance that divide by mass + MASS_EPSILON."""
    for block in range(blocks):
        mass = sums.mass[block]
        share = 1.0 / (mass + MASS_EPSILON)
        for entry in range(16):
            shrinkage = sums.mean[block, entry] * (MASS_EPSILON * share)
            sums.mean[block, entry] *= mass * share
            sums.scatter[block, entry] = (sums.scatter[block, entry] + mass * shrinkage * shrinkage) * share

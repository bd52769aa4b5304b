"""The two sums on a CPU. Only one child's votes exist at any time. A thread takes children start to stop.

In `weighted`, lanes are a vote's entries, and four rows share each load of the weights. In `attended`, lanes are rows,
so that the softmax never crosses them; it is a step of dynamic routing, on the votes of matrices.
"""

import numpy as np

from capsulate.ops.dynamic_routing.cpu_kernels import (
    add_scaled,
    differentiate_softmax,
    differentiate_votes,
    dot,
    softmax,
)
from capsulate.ops.simd.compiler import inline, kernel
from capsulate.ops.simd.grids import lanes_below, numbers, release, scratch, span, vectors
from capsulate.ops.simd.packs import LANES, outer, sum_each, transpose, zeros

ROWS = 96  # in a tile of `weighted`
GROUPS = 4  # of eight rows, in a tile of `attended`


@inline
def product(rows, first, matrix):
    """Return four of rows [., 16] times matrix [16, 2 vectors], as a pack of eight."""
    total = zeros(8)
    for inner in range(16):
        total += outer(rows[span(first, 4), inner], matrix[inner, span(0, 2)])
    return total


@inline
def gather(poses, shares, sizes, tile, count, child, pose, share):
    """Copy one child's part of a tile side by side, with shares of zero up to a multiple of four rows."""
    _, children, parents = sizes
    for row in range(count):
        pose[row, span(0, 2)] = vectors(poses, (children, 2))[tile + row, child, span(0, 2)]
        for parent in range(parents):
            share[parent, row] = numbers(shares, (children, parents))[tile + row, child, parent]
    for row in range(count, count + -count % 4):
        for parent in range(parents):
            share[parent, row] = 0.0


@kernel("a weighted sum of votes")
def weighted(part, start, stop, sizes, poses, weight, shares, totals):
    rows, _, parents = sizes
    owner = [np.empty(0, np.float32)]
    pose, total = scratch(owner, ROWS, (2,)), scratch(owner, parents, (2 * ROWS,))
    share, twice = numbers(scratch(owner, parents * ROWS // LANES), (ROWS,)), zeros(2) + 1.0
    for tile in range(0, rows, ROWS):
        count = min(ROWS, rows - tile)
        for child in range(start, stop):
            gather(poses, shares, sizes, tile, count, child, pose, share)
            for parent in range(parents):
                matrix = vectors(weight, (parents, 16, 2))[child, parent]
                for row in range(0, count, 4):
                    votes = product(numbers(pose, (16,)), row, matrix)
                    total[parent, span(2 * row, 8)] += votes * outer(share[parent, span(row, 4)], twice)
        for row in range(count):
            for parent in range(parents):
                finished = total[parent, span(2 * row, 2)]
                vectors(totals, (rows, parents, 2))[part, tile + row, parent, span(0, 2)] = finished
                total[parent, span(2 * row, 2)] = zeros(2)
    release(owner)


@kernel("the gradient of a weighted sum of votes")
def weighted_backward(part, start, stop, sizes, poses, weight, shares, total_gradient, gradients):
    """With G = W g, the total's gradient carried back: a share gets G · u, a pose Σ share G, and W gets share u gᵀ."""
    rows, children, parents = sizes
    owner = [np.empty(0, np.float32)]
    pose, scaled, d_pose = scratch(owner, ROWS, (2,)), scratch(owner, 2 * ROWS), scratch(owner, 2 * ROWS)
    d_total, turned = scratch(owner, parents, (ROWS, 2)), scratch(owner, 16, (2,))
    share, twice = numbers(scratch(owner, parents * ROWS // LANES), (ROWS,)), zeros(2) + 1.0
    d_share = scratch(owner, parents, (ROWS // 4,))  # in two halves for each row
    for tile in range(0, rows, ROWS):
        count = min(ROWS, rows - tile)
        for row in range(count):
            for parent in range(parents):
                d_total[parent, row, span(0, 2)] = vectors(total_gradient, (parents, 2))[tile + row, parent, span(0, 2)]
        for child in range(start, stop):
            gather(poses, shares, sizes, tile, count, child, pose, share)
            for parent in range(parents):
                matrix = vectors(weight, (parents, 16, 2))[child, parent]
                for block in range(4):
                    turned[span(8 * (block % 2), 8), block // 2] = transpose(
                        matrix[span(8 * (block // 2), 8), block % 2]
                    )
                for row in range(0, count, 4):
                    back = product(numbers(d_total[parent], (16,)), row, turned)
                    own, factors = vectors(pose, ())[span(2 * row, 8)], outer(share[parent, span(row, 4)], twice)
                    d_share[parent, row // 4] = sum_each(back * own)
                    d_pose[span(2 * row, 8)] += back * factors
                    scaled[span(2 * row, 8)] = own * factors
                d_matrix = vectors(gradients[1], (parents, 32))[child, parent]
                for first in range(0, 16, 4):
                    total = d_matrix[span(2 * first, 8)]
                    for row in range(count):
                        total += outer(numbers(scaled, (16,))[row, span(first, 4)], d_total[parent, row, span(0, 2)])
                    d_matrix[span(2 * first, 8)] = total
            halves = numbers(d_share, (ROWS, 2))
            for row in range(count):
                vectors(gradients[0], (children, 2))[tile + row, child, span(0, 2)] = d_pose[span(2 * row, 2)]
                d_pose[span(2 * row, 2)] = zeros(2)
                target = numbers(gradients[2], (children, parents))[tile + row, child]
                for parent in range(parents):
                    target[parent] = halves[parent, row, 0] + halves[parent, row, 1]
    release(owner)


@inline
def vote(poses, weight, offsets, sizes, group, child, pose, votes):
    """Set pose [16] and votes [parents * 16], for one child in eight rows."""
    rows, children, parents = sizes
    for half in range(2):
        lanes = lanes_below(LANES * group, rows)
        pose[span(8 * half, 8)] = transpose(vectors(poses, (children, 2))[lanes, child, half])
    square = vectors(pose, (4,))
    for parent in range(parents):
        matrix = numbers(weight, (parents, 4, 4))[child, parent]
        for half in range(2):
            total = zeros(8)
            for inner in range(4):
                total += outer(square[span(2 * half, 2), inner], matrix[inner, span(0, 4)])
            votes[span(16 * parent + 8 * half, 8)] = total
        votes[span(16 * parent, 2)] += numbers(offsets, (2,))[child, span(0, 2)]


@kernel("attention over votes")
def attended(part, start, stop, sizes, poses, weight, activations, queries, offsets, totals):
    rows, children, parents = sizes
    entries, groups = parents * 16, -(-rows // LANES)
    owner = [np.empty(0, np.float32)]
    pose, votes, shares = scratch(owner, 16), scratch(owner, entries), scratch(owner, parents)
    for group in range(groups):
        for child in range(start, stop):
            vote(poses, weight, offsets, sizes, group, child, pose, votes)
            dot(votes, vectors(queries, (entries,))[group], parents, 16, shares)
            softmax(shares, parents)
            for parent in range(parents):
                shares[parent] *= vectors(activations, (children,))[group, child]
            add_scaled(vectors(totals, (groups, entries))[part, group], shares, votes, parents, 16)
    release(owner)


@kernel("the gradient of attention over votes")
def attended_backward(
    part, start, stop, sizes, poses, weight, activations, queries, offsets, total_gradient, gradients
):
    rows, children, parents = sizes
    entries, groups = parents * 16, -(-rows // LANES)
    owner = [np.empty(0, np.float32)]
    pose, votes = scratch(owner, GROUPS, (16,)), scratch(owner, entries)
    shares, pulls, d_votes = scratch(owner, parents), scratch(owner, parents), scratch(owner, GROUPS, (entries,))
    for tile in range(0, groups, GROUPS):
        count = min(GROUPS, groups - tile)
        for child in range(start, stop):
            matrices = numbers(weight, (parents, 4, 4))[child]
            for slot in range(count):
                group = tile + slot
                query, d_total = vectors(queries, (entries,))[group], vectors(total_gradient, (entries,))[group]
                vote(poses, weight, offsets, sizes, group, child, pose[slot], votes)
                dot(votes, query, parents, 16, shares)
                dot(votes, d_total, parents, 16, pulls)
                softmax(shares, parents)
                active, d_active = vectors(activations, (children,))[group, child], zeros(1)
                for parent in range(parents):
                    d_active += shares[parent] * pulls[parent]
                    pulls[parent] *= active
                vectors(gradients[2], (children,))[group, child] = d_active
                differentiate_softmax(pulls, shares, parents)
                for parent in range(parents):
                    shares[parent] *= active
                add_scaled(vectors(gradients[3], (groups, entries))[part, group], pulls, votes, parents, 16)
                differentiate_votes(d_votes[slot], shares, d_total, pulls, query, parents, 16)
                d_squares = vectors(d_votes[slot], (4, 4))
                for half in range(2):
                    total = zeros(8)
                    for parent in range(parents):
                        for column in range(4):
                            d_rows = d_squares[parent, span(2 * half, 2), column]
                            total += outer(d_rows, matrices[parent, span(0, 4), column])
                    vectors(gradients[0], (children, 2))[lanes_below(LANES * group, rows), child, half] = transpose(
                        total
                    )
            squares, d_tile = vectors(pose, (4, 4)), vectors(d_votes, (parents, 4, 4))
            for parent in range(parents):
                for half in range(2):
                    total = zeros(8)
                    for slot in range(count):
                        for row in range(4):
                            total += outer(squares[slot, row, span(2 * half, 2)], d_tile[slot, parent, row, span(0, 4)])
                    vectors(gradients[1], (parents, 2))[child, parent, half] += sum_each(total)
    release(owner)

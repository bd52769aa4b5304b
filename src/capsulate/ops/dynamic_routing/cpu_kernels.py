"""A step of dynamic routing on a CPU. Lanes are images, so the softmax never crosses them.

Each child has its own weights. They stay in the first-level cache while a tile of images goes by, and only
that child's votes exist at any time. Arrays arrive flat; `agreed`, totals and their gradients are already in
lanes, [groups of eight images, parents * D]. A thread takes children start to stop.
"""

import numpy as np

from capsulate.ops.simd.compiler import inline, kernel
from capsulate.ops.simd.grids import lanes_below, numbers, release, scratch, span, vectors
from capsulate.ops.simd.packs import LANES, exp, fold, maximum, sum_each, transpose, zeros

GROUPS = 16  # in a tile


@inline
def vote(pose, weight, entries, votes):
    """Set votes [entries] = weight [entries, 8] @ pose [8]."""
    for first in range(0, entries - 7, 8):
        total = pose[0] * weight[span(first, 8), 0]
        for inner in range(1, 8):
            total += pose[inner] * weight[span(first, 8), inner]
        votes[span(first, 8)] = total
    for entry in range(entries - entries % 8, entries):
        votes[entry] = fold(pose[span(0, 8)] * weight[entry, span(0, 8)])


@inline
def dot(votes, others, parents, size, products):
    """Set products [parents] = Σ_d votes × others, which are both [parents * size]."""
    for parent in range(parents):
        first, stop = parent * size, (parent + 1) * size
        four = zeros(4)
        for entry in range(first, stop - 3, 4):
            four += votes[span(entry, 4)] * others[span(entry, 4)]
        total = fold(four)
        for entry in range(stop - size % 4, stop):
            total += votes[entry] * others[entry]
        products[parent] = total


@inline
def softmax(logits, parents):
    top, total = logits[0], zeros(1)
    for parent in range(1, parents):
        top = maximum(top, logits[parent])
    for parent in range(parents):
        logits[parent] = exp(logits[parent] - top)
        total += logits[parent]
    scale = 1.0 / total
    for parent in range(parents):
        logits[parent] *= scale


@inline
def add_scaled(target, scales, values, parents, size):
    """Add scales [parents] × values [parents * size] to target [parents * size]."""
    for parent in range(parents):
        first, stop, scale = parent * size, (parent + 1) * size, scales[parent]
        for entry in range(first, stop - 3, 4):
            target[span(entry, 4)] += scale * values[span(entry, 4)]
        for entry in range(stop - size % 4, stop):
            target[entry] += scale * values[entry]


@kernel("dynamic routing")
def forward(share, start, stop, sizes, routed, poses, weight, agreed, totals):
    """Add these children's part to row `share` of `totals`."""
    images, children, parents, size = sizes
    entries, groups = parents * size, -(-images // LANES)
    owner = [np.empty(0, np.float32)]
    pose, votes, assignments = scratch(owner, 8), scratch(owner, entries), scratch(owner, parents)
    for parent in range(parents):
        assignments[parent] = 1 / parents
    for tile in range(0, groups, GROUPS):
        for child in range(start, stop):
            for group in range(tile, min(tile + GROUPS, groups)):
                pose[span(0, 8)] = transpose(vectors(poses, (children,))[lanes_below(LANES * group, images), child])
                vote(pose, numbers(weight, (entries, 8))[child], entries, votes)
                if routed:
                    dot(votes, vectors(agreed, (entries,))[group], parents, size, assignments)
                    softmax(assignments, parents)
                add_scaled(vectors(totals, (groups, entries))[share, group], assignments, votes, parents, size)
    release(owner)


@inline
def differentiate_softmax(pulls, assignments, parents):
    """Turn the gradients of the assignments into those of their logits."""
    expected = zeros(1)
    for parent in range(parents):
        expected += assignments[parent] * pulls[parent]
    for parent in range(parents):
        pulls[parent] = assignments[parent] * (pulls[parent] - expected)


@inline
def differentiate_votes(target, assignments, gradient, pulls, agreed, parents, size):
    """Set target = assignment × gradient of the total + gradient of the logit × agreed."""
    for parent in range(parents):
        first, stop, assignment, pull = parent * size, (parent + 1) * size, assignments[parent], pulls[parent]
        for entry in range(first, stop - 3, 4):
            target[span(entry, 4)] = assignment * gradient[span(entry, 4)] + pull * agreed[span(entry, 4)]
        for entry in range(stop - size % 4, stop):
            target[entry] = assignment * gradient[entry] + pull * agreed[entry]


@kernel("the gradient of dynamic routing")
def backward(share, start, stop, sizes, routed, poses, weight, agreed, total_gradient, gradients):
    """Write the gradients of these children's poses and weights, and add their part to that of `agreed`.

    In the first iteration `total_gradient` comes divided by the parents, and so is the gradient of every vote.
    """
    images, children, parents, size = sizes
    entries, groups = parents * size, -(-images // LANES)
    owner = [np.empty(0, np.float32)]
    pose, votes = scratch(owner, GROUPS, (8,)), scratch(owner, entries)
    assignments, pulls = scratch(owner, parents), scratch(owner, parents)
    routed_gradients = scratch(owner, GROUPS, (entries,))
    for tile in range(0, max(groups, 1), GROUPS):
        count = min(GROUPS, groups - tile)
        d_totals = vectors(vectors(total_gradient, (entries,))[tile], (entries,))
        d_votes = routed_gradients if routed else d_totals
        for child in range(start, stop):
            matrix = numbers(weight, (entries, 8))[child]
            for slot in range(count):
                lanes = lanes_below(LANES * (tile + slot), images)
                pose[slot, span(0, 8)] = transpose(vectors(poses, (children,))[lanes, child])
                if routed:
                    earlier = vectors(agreed, (entries,))[tile + slot]
                    vote(pose[slot], matrix, entries, votes)
                    dot(votes, earlier, parents, size, assignments)
                    dot(votes, d_totals[slot], parents, size, pulls)
                    softmax(assignments, parents)
                    differentiate_softmax(pulls, assignments, parents)
                    add_scaled(
                        vectors(gradients[2], (groups, entries))[share, tile + slot], pulls, votes, parents, size
                    )
                    differentiate_votes(d_votes[slot], assignments, d_totals[slot], pulls, earlier, parents, size)
                d_pose = zeros(8)
                for entry in range(entries):
                    d_pose += d_votes[slot, entry] * matrix[entry, span(0, 8)]
                vectors(gradients[0], (children,))[lanes, child] = transpose(d_pose)
            d_weight = vectors(gradients[1], (entries,))[child]
            for entry in range(entries):
                by_lane = zeros(8)
                for slot in range(count):
                    by_lane += d_votes[slot, entry] * pose[slot, span(0, 8)]
                d_weight[entry] = sum_each(by_lane) + (d_weight[entry] if tile else zeros(1))
    release(owner)

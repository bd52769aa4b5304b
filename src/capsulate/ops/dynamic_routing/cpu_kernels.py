"""A step of dynamic routing on a CPU. Lanes are images, so the softmax never crosses them.

Each child has its own weights. They stay in the first-level cache while a tile of images goes by, and only
that child's votes exist at any time. Arrays arrive flat; `agreed`, totals and their gradients are already in
lanes, [groups, parents * D], where a group is the images in one register. A thread takes children start to stop.
"""

import numpy as np

from capsulate.ops.simd.compiler import inline, kernel
from capsulate.ops.simd.grids import lanes_below, numbers, registers, release, scratch, span, vectors
from capsulate.ops.simd.packs import (
    IN_A_REGISTER,
    LANES,
    exp,
    fold_each,
    fold_like,
    maximum,
    outer,
    sum_each,
    transpose,
    zeros,
    zeros_like,
)

GROUP = IN_A_REGISTER * LANES  # images
GROUPS = 128 // GROUP  # in a tile
_EIGHT = 8 * IN_A_REGISTER  # registers, as vectors


@inline
def new_registers(owner, length):
    return registers(scratch(owner, length * IN_A_REGISTER), ())


@inline
def read_poses(poses, images, group, child, pose):
    """Copy a child's poses in one group, from [images, children] to [8] with an image in each lane."""
    for part in range(IN_A_REGISTER):
        lanes = lanes_below(GROUP * group + LANES * part, images)
        vectors(pose, (IN_A_REGISTER,))[span(0, 8), part] = transpose(poses[lanes, child])


@inline
def write_poses(pose, images, group, child, poses):
    for part in range(IN_A_REGISTER):
        lanes = lanes_below(GROUP * group + LANES * part, images)
        poses[lanes, child] = transpose(vectors(pose, (IN_A_REGISTER,))[span(0, 8), part])


@inline
def vote(pose, weight, entries, votes):
    """Set votes [entries] = weight [entries, 8] @ pose [8]."""
    for first in range(0, entries - 7, 8):
        total = outer(weight[span(first, 8), 0], pose[0])
        for inner in range(1, 8):
            total += outer(weight[span(first, 8), inner], pose[inner])
        votes[span(first, 8)] = total
    for entry in range(entries - entries % 8, entries):
        single = pose[0] * weight[entry, 0]
        for inner in range(1, 8):
            single += pose[inner] * weight[entry, inner]
        votes[entry] = single


@inline
def dot(votes, others, parents, size, products):
    """Set products [parents] = Σ_d votes × others, which are both [parents * size]."""
    for parent in range(parents):
        first, stop = parent * size, (parent + 1) * size
        four = zeros_like(votes[span(first, 4)])  # which reads nothing
        for entry in range(first, stop - 3, 4):
            four += votes[span(entry, 4)] * others[span(entry, 4)]
        total = fold_like(four, products[parent])
        for entry in range(stop - size % 4, stop):
            total += votes[entry] * others[entry]
        products[parent] = total


@inline
def softmax(logits, parents):
    top, total = logits[0], zeros_like(logits[0])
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
    entries, groups = parents * size, -(-images // GROUP)
    owner = [np.empty(0, np.float32)]
    pose, votes, assignments = new_registers(owner, 8), new_registers(owner, entries), new_registers(owner, parents)
    for parent in range(parents):
        assignments[parent] = 1 / parents
    for tile in range(0, groups, GROUPS):
        for child in range(start, stop):
            for group in range(tile, min(tile + GROUPS, groups)):
                read_poses(vectors(poses, (children,)), images, group, child, pose)
                vote(pose, numbers(weight, (entries, 8))[child], entries, votes)
                if routed:
                    dot(votes, registers(agreed, (entries,))[group], parents, size, assignments)
                    softmax(assignments, parents)
                add_scaled(registers(totals, (groups, entries))[share, group], assignments, votes, parents, size)
    release(owner)


@inline
def differentiate_softmax(pulls, assignments, parents):
    """Turn the gradients of the assignments into those of their logits."""
    expected = zeros_like(pulls[0])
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
    entries, groups = parents * size, -(-images // GROUP)
    owner = [np.empty(0, np.float32)]
    pose, votes = registers(new_registers(owner, GROUPS * 8), (8,)), new_registers(owner, entries)
    assignments, pulls = new_registers(owner, parents), new_registers(owner, parents)
    routed_gradients = registers(new_registers(owner, GROUPS * entries), (entries,))
    d_pose = new_registers(owner, 8)
    for tile in range(0, max(groups, 1), GROUPS):
        count = min(GROUPS, groups - tile)
        d_totals = registers(registers(total_gradient, (entries,))[tile], (entries,))
        d_votes = routed_gradients if routed else d_totals
        for child in range(start, stop):
            matrix = numbers(weight, (entries, 8))[child]
            for slot in range(count):
                read_poses(vectors(poses, (children,)), images, tile + slot, child, pose[slot])
                if routed:
                    earlier = registers(agreed, (entries,))[tile + slot]
                    vote(pose[slot], matrix, entries, votes)
                    dot(votes, earlier, parents, size, assignments)
                    dot(votes, d_totals[slot], parents, size, pulls)
                    softmax(assignments, parents)
                    differentiate_softmax(pulls, assignments, parents)
                    add_scaled(
                        registers(gradients[2], (groups, entries))[share, tile + slot], pulls, votes, parents, size
                    )
                    differentiate_votes(d_votes[slot], assignments, d_totals[slot], pulls, earlier, parents, size)
                total = zeros(_EIGHT)
                for entry in range(entries):
                    total += outer(matrix[entry, span(0, 8)], d_votes[slot, entry])
                d_pose[span(0, 8)] = total
                write_poses(d_pose, images, tile + slot, child, vectors(gradients[0], (children,)))
            d_weight = vectors(gradients[1], (entries,))[child]
            for entry in range(entries):
                by_lane = zeros(_EIGHT)
                for slot in range(count):
                    by_lane += d_votes[slot, entry] * pose[slot, span(0, 8)]
                d_weight[entry] = sum_each(fold_each(by_lane)) + (d_weight[entry] if tile else zeros(1))
    release(owner)

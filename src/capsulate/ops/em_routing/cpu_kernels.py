"""The EM step on a CPU: walk each window's children a tile at a time, and move tensors in and out of lanes.

Arrays arrive flat. `table` [windows, children] lists the children under each window, by their index in an image.
"""

from collections import namedtuple

import numpy as np

from capsulate.ops.em_routing import cpu_tile as work
from capsulate.ops.em_routing.cpu_tile import LOWEST, TILE, Parents, Slopes, Sums, new_tile, per_parent
from capsulate.ops.em_routing.step import MASS_EPSILON
from capsulate.ops.simd.compiler import inline, kernel
from capsulate.ops.simd.grids import lanes_below, numbers, release, scratch, span, vectors
from capsulate.ops.simd.packs import LANES, exp, fold, maximum, transpose

Layer = namedtuple(
    "Layer",
    [
        "parent_types",
        "children",  # in one image
        "matrices",  # rows of the weight, which repeat along a window
        "routed",
        "across_positions",
        "poses",  # [N, children, 2]
        "activations",  # [N, children]
        "coordinates",  # [children, 2]
        "has_coordinates",
        "weight",  # [blocks, matrices + TILE, 16], wrapping round so that a tile never has to
        "rivals",  # [children, 3]: `top`, `total` and `expected` of each child over all of its windows
    ],
)


@inline
def to_lanes(source, index, types, target):
    """From the flat array [..., types, 16] at `index` to [blocks, 16]."""
    rows = vectors(source, (types, 2))[index]
    for block in range(-(-types // LANES)):
        for half in range(2):
            first = LANES * block
            natural = rows[span(first, 8), half] if first + LANES <= types else rows[lanes_below(first, types), half]
            target[block, span(8 * half, 8)] = transpose(natural)


@inline
def from_lanes(source, target, index, types):
    rows = vectors(target, (types, 2))[index]
    for block in range(-(-types // LANES)):
        for half in range(2):
            rows[lanes_below(LANES * block, types), half] = transpose(source[block, span(8 * half, 8)])


@inline
def read_parents(arrays, index, types, target, unused=0.0):
    """One position of arrays [..., types] and twice [..., types, 16], into lanes."""
    single, lanes = numbers(arrays[0], (types,))[index], numbers(target[0], ())
    target[0][(types - 1) // LANES] = unused
    for parent in range(types):
        lanes[parent] = single[parent]
    to_lanes(arrays[1], index, types, target[1])
    to_lanes(arrays[2], index, types, target[2])


@inline
def write_and_clear(sums, arrays, index, types):
    single, lanes = numbers(arrays[0], (types,))[index], numbers(sums.mass, ())
    for parent in range(types):
        single[parent] = lanes[parent]
    from_lanes(sums.mean, arrays[1], index, types)
    from_lanes(sums.scatter, arrays[2], index, types)
    for block in range(-(-types // LANES)):
        sums.mass[block] = sums.mean[block, span(0, 16)] = sums.scatter[block, span(0, 16)] = 0.0


@inline
def prepare(owner, sizes, inputs):
    types, children, routed, across_positions = sizes
    poses, activations, weight, coordinates = inputs
    blocks, matrices = -(-types // LANES), len(weight) // (types * 16)
    lanes = scratch(owner, blocks, (matrices + TILE, 16))
    for matrix in range(matrices + TILE):
        to_lanes(weight, matrix % matrices, types, lanes[:, matrix])
    tile = new_tile(owner, blocks)
    for block in range(blocks):
        tile.assignments[block, span(0, TILE)] = 1 / types
    return tile, Layer(
        types,
        children,
        matrices,
        routed,
        across_positions,
        vectors(poses, (children, 2)),
        numbers(activations, (children,)),
        numbers(coordinates, (2,)),
        len(coordinates) > 0,
        lanes,
        scratch(owner, children if across_positions else 0, (3,)),
    )


@inline
def cast_tile(layer, tile, parents, image, table, window, first):
    """Votes and unnormalised assignments of the children from `first` on. Returns how many there are."""
    count = min(TILE, table.shape[1] - first)
    for slot in range(TILE):
        child = table[window, first + min(slot, count - 1)]
        tile.poses[slot, span(0, 2)] = layer.poses[image, child, span(0, 2)]
        tile.activations[slot] = layer.activations[image, child] if slot < count else np.float32(0)
    matrix = first % layer.matrices
    for block in range(tile.blocks):
        work.vote(tile, vectors(layer.weight[block, matrix], (16,)), block)
        if layer.has_coordinates:
            for slot in range(count):
                tile.votes[block, slot, span(0, 2)] += layer.coordinates[table[window, first + slot], span(0, 2)]
        if layer.routed:
            work.score(tile, parents, block)
    if layer.routed:
        work.exponentiate(tile)
    return count


@inline
def forget_rivals(layer):
    for child in range(layer.children):
        layer.rivals[child, 0] = LOWEST
        layer.rivals[child, span(1, 2)] = 0.0


@inline
def meet_rivals(layer, tile, table, window, first, count):
    """Merge a tile into each child's running softmax over all the windows that see it."""
    for slot in range(count):
        rivals = layer.rivals[table[window, first + slot]]
        top = maximum(rivals[0], tile.top[slot])
        old, new = exp(rivals[0] - top), exp(tile.top[slot] - top)
        rivals[0] = top
        rivals[1] = old * rivals[1] + new * tile.total[slot]
        rivals[2] = old * rivals[2] + new * tile.expected[slot]


@inline
def assign(layer, tile, table, window, first, count):
    if layer.across_positions:
        for slot in range(count):
            rivals = layer.rivals[table[window, first + slot]]
            tile.total[slot] = rivals[1] / exp(tile.top[slot] - rivals[0])
    if layer.routed:
        work.normalize(tile)


@kernel("EM routing")
def forward(share, start, stop, sizes, table, inputs, gaussians, moments):
    """Write `moments` for windows start to stop, counted through the batch; for those images if across positions."""
    owner = [np.empty(0, np.float32)]
    tile, layer = prepare(owner, sizes, inputs)
    parents, sums = Parents(*per_parent(owner, tile.blocks)), Sums(*per_parent(owner, tile.blocks))
    windows, types = len(table), layer.parent_types
    together = windows if layer.across_positions else 1
    for group in range(start * together, stop * together, together):
        if layer.across_positions:
            forget_rivals(layer)
        for final in range(0 if layer.across_positions else 1, 2):
            for index in range(group, group + together):
                image, window = divmod(index, windows)
                if layer.routed:
                    read_parents(gaussians, index, types, parents, LOWEST)
                for first in range(0, table.shape[1], TILE):
                    count = cast_tile(layer, tile, parents, image, table, window, first)
                    if not final:
                        meet_rivals(layer, tile, table, window, first, count)
                        continue
                    assign(layer, tile, table, window, first, count)
                    for block in range(tile.blocks):
                        work.accumulate(tile, sums, block)
                if final:
                    divide_by_mass(sums, tile.blocks)
                    write_and_clear(sums, moments, index, types)
    release(owner)


@inline
def divide_by_mass(sums, blocks):
    """From the exact mean and scatter to the mean and variance that divide by mass + MASS_EPSILON."""
    for block in range(blocks):
        mass = sums.mass[block]
        share = 1.0 / (mass + MASS_EPSILON)
        for entry in range(16):
            shrinkage = sums.mean[block, entry] * (MASS_EPSILON * share)
            sums.mean[block, entry] *= mass * share
            sums.scatter[block, entry] = (sums.scatter[block, entry] + mass * shrinkage * shrinkage) * share


@inline
def find_slopes(slopes, moments, blocks):
    """Turn the gradients of mass, mean and variance into the loss per unit of weight."""
    for block in range(blocks):
        share = 1.0 / (moments.mass[block] + MASS_EPSILON)
        for row in range(4):
            entries = span(4 * row, 4)
            quadratic = slopes.curvature[block, entries] * share
            through_variance = quadratic * moments.mean[block, entries] * (2 * MASS_EPSILON)
            slopes.curvature[block, entries] = 2.0 * quadratic
            slopes.linear[block, entries] = (slopes.linear[block, entries] - through_variance) * share
            slopes.constant[block] -= fold(quadratic * moments.scatter[block, entries])


@inline
def differentiate_parents(sums, parents, blocks):
    """From Σ g d and Σ g d² to the gradients of mean and precision."""
    for block in range(blocks):
        for entry in range(16):
            sums.mean[block, entry] *= parents.precision[block, entry]
            sums.scatter[block, entry] *= -0.5


@inline
def differentiate_activations(layer, tile, table, window, first, count, gradient):
    """A child's gradient is its expected pull. Across positions, the softmax then needs that over all its windows."""
    for slot in range(count):
        child = table[window, first + slot]
        gradient[child] += numbers(tile.expected, (LANES,))[slot, 0]
        if layer.across_positions:
            tile.expected[slot] = layer.rivals[child, 2] / layer.rivals[child, 1]


@inline
def differentiate_votes(layer, tile, first, moments, slopes, parents, sums, weight_gradient):
    """Leave the votes' gradients in the tile, and add their part to that of the weight and to the parents' `sums`."""
    if not layer.routed:
        work.weigh_poses(tile, np.float32(1 / layer.parent_types))
    for block in range(tile.blocks):
        if layer.routed:
            work.differentiate_routed_votes(tile, moments.mean, slopes, block, parents, sums)
        work.differentiate_weight(tile, block, vectors(weight_gradient[block, first % layer.matrices], (16,)))


@inline
def differentiate_poses(layer, tile, image, table, window, first, count, gradient):
    matrix, even = first % layer.matrices, np.float32(1 / layer.parent_types)
    for slot in range(count):
        child = table[window, first + slot]
        scale = np.float32(1 if layer.routed else layer.activations[image, child] * even)
        work.differentiate_pose(tile, layer.weight[:, matrix + slot], slot, scale, gradient[child])


@inline
def write_weight_gradient(layer, blocks, lanes, target, share):
    """The rows that wrapped round are added to their own first."""
    for matrix in range(layer.matrices + TILE - 1, layer.matrices - 1, -1):
        for block in range(blocks):
            lanes[block, matrix % layer.matrices, span(0, 16)] += lanes[block, matrix, span(0, 16)]
    for matrix in range(layer.matrices):
        from_lanes(lanes[:, matrix], target, share * layer.matrices + matrix, layer.parent_types)


@kernel("the gradient of EM routing")
def backward(
    share, start, stop, sizes, table, inputs, gaussians, outputs, output_gradients, gradients, gaussian_gradients
):
    """Write the gradients for images start to stop. That of the weight is their part of the sum, in row `share`.

    A vote V has the weight w = r a, an assignment times an activation. With d = V − mean, the loss L changes by
        ∂L/∂w = constant + Σ_h (linear_h d_h + curvature_h d_h² / 2)    the pull; see `find_slopes`
        ∂L/∂a = Σ_j r_j pull_j                                          the expected pull, over the child's parents
        g = ∂L/∂score = w (pull − expected pull)                        through the softmax
        ∂L/∂V = w (linear + curvature d) − g precision e                with e = V − the Gaussian's mean
    The Gaussian's bias, mean and precision get Σ g, precision Σ g e and −Σ g e² / 2. V = pose @ weight gives the rest.
    """
    owner = [np.empty(0, np.float32)]
    tile, layer = prepare(owner, sizes, inputs)
    windows, types, blocks = len(table), layer.parent_types, tile.blocks
    parents, sums = Parents(*per_parent(owner, blocks)), Sums(*per_parent(owner, blocks))
    moments, slopes = Sums(*per_parent(owner, blocks)), Slopes(*per_parent(owner, blocks))
    weight_gradient = scratch(owner, blocks, (layer.matrices + TILE, 16))
    for image in range(start, stop):
        pose_gradient = vectors(gradients[0], (layer.children, 2))[image]
        activation_gradient = numbers(gradients[1], (layer.children,))[image]
        for child in range(layer.children):
            pose_gradient[child, span(0, 2)] = activation_gradient[child] = 0.0
        if layer.across_positions:
            forget_rivals(layer)
        for final in range(0 if layer.across_positions else 1, 2):
            for window in range(windows):
                index = image * windows + window
                read_parents(outputs, index, types, moments)
                read_parents(output_gradients, index, types, slopes)
                find_slopes(slopes, moments, blocks)
                if layer.routed:
                    read_parents(gaussians, index, types, parents, LOWEST)
                for first in range(0, table.shape[1], TILE):
                    count = cast_tile(layer, tile, parents, image, table, window, first)
                    for block in range(blocks):
                        work.pull(tile, moments.mean, slopes, block, not layer.routed)
                    if final:
                        assign(layer, tile, table, window, first, count)
                    work.expect(tile)
                    if not final:
                        meet_rivals(layer, tile, table, window, first, count)
                        continue
                    differentiate_activations(layer, tile, table, window, first, count, activation_gradient)
                    differentiate_votes(layer, tile, first, moments, slopes, parents, sums, weight_gradient)
                    differentiate_poses(layer, tile, image, table, window, first, count, pose_gradient)
                if final and layer.routed:
                    differentiate_parents(sums, parents, blocks)
                    write_and_clear(sums, gaussian_gradients, index, types)
    write_weight_gradient(layer, blocks, weight_gradient, gradients[2], share)
    release(owner)

"""One EM step on a CPU, for any rule. Only one tile's votes exist at a time."""

import numpy as np

from capsulate.ops.em_routing import cpu_gradients as back, cpu_tile as work, cpu_windows as walk
from capsulate.ops.em_routing.cpu_tile import LOWEST, TILE, Parents, Sums, per_parent
from capsulate.ops.simd.compiler import inline, kernel
from capsulate.ops.simd.grids import release, scratch, span
from capsulate.ops.simd.packs import exp, maximum


@inline
def read_parents(arrays, index, types, target, unused=0.0):
    """Read one position of arrays [..., types] and twice [..., types, 16] into lanes."""
    walk.read_singles(arrays[0], index, types, target[0], unused)
    walk.to_lanes(arrays[1], index, types, target[1])
    walk.to_lanes(arrays[2], index, types, target[2])


@inline
def write_and_clear(sums, arrays, index, layer):
    walk.write_singles(sums.mass, arrays[0], index, layer.parent_types)
    walk.from_lanes(sums.mean, arrays[1], index, layer.parent_types)
    walk.from_lanes(sums.scatter, arrays[2], index, layer.parent_types)
    work.clear(sums, layer.blocks)


@inline
def forget_rivals(rivals, children):
    """Reset rivals [children, 3], which hold `top`, `total` and `expected` of each child over all of its windows."""
    for child in range(children):
        rivals[child, 0] = LOWEST
        rivals[child, span(1, 2)] = 0.0


@inline
def meet_rivals(rivals, tile, table, window, first):
    """Merge a tile into each child's running softmax over all the windows that see it."""
    for slot in range(min(TILE, table.shape[1] - first)):
        met = rivals[table[window, first + slot]]
        top = maximum(met[0], tile.top[slot])
        old, new = exp(met[0] - top), exp(tile.top[slot] - top)
        met[0] = top
        met[1] = old * met[1] + new * tile.total[slot]
        met[2] = old * met[2] + new * tile.expected[slot]


@inline
def assign(rivals, across, tile, table, window, first):
    if across:
        for slot in range(min(TILE, table.shape[1] - first)):
            met = rivals[table[window, first + slot]]
            tile.total[slot] = met[1] / exp(tile.top[slot] - met[0])
    work.normalize(tile)


@kernel("a step of EM routing")
def forward(share, start, stop, sizes, table, inputs, gaussians, moments):
    """Write `moments` for windows start to stop, counted through the batch; for those images if `across` positions."""
    types, children, routed, across = sizes
    owner = [np.empty(0, np.float32)]
    layer, rivals = walk.prepare(owner, types, children, inputs), scratch(owner, children * across, (3,))
    tile = work.tile_at(work.new_tiles(owner, layer.blocks, 1, 1, 1 / types), 0, 0)
    parents, sums = Parents(*per_parent(owner, tile.blocks)), Sums(*per_parent(owner, tile.blocks))
    together = len(table) if across else 1
    for group in range(start * together, stop * together, together):
        forget_rivals(rivals, children * across)
        for final in range(0 if across else 1, 2):
            for index in range(group, group + together):
                image, window = divmod(index, len(table))
                if routed:
                    read_parents(gaussians, index, types, parents, LOWEST)
                for first in range(0, table.shape[1], TILE):
                    walk.cast_tile(layer, tile, None, image, table, window, first)
                    if routed:
                        work.score(tile, parents)
                        if not final:
                            meet_rivals(rivals, tile, table, window, first)
                            continue
                        assign(rivals, across, tile, table, window, first)
                    for block in range(tile.blocks):
                        work.accumulate(tile, sums, block)
                if final:
                    work.divide_by_mass(sums, tile.blocks)
                    write_and_clear(sums, moments, index, layer)
    release(owner)


@inline
def differentiate_softmax(rivals, across, tile, table, window, first, mean, slopes, parents, sums):
    """Set the votes' gradients. Across positions, that needs each child's expected pull over all its windows."""
    if across:
        for slot in range(min(TILE, table.shape[1] - first)):
            met = rivals[table[window, first + slot]]
            tile.expected[slot] = met[2] / met[1]
    back.differentiate_scores(tile, parents, sums)
    for block in range(tile.blocks):
        for slot in range(TILE):
            tile.gradients[block, slot, span(0, 16)] = 0.0
    back.differentiate_routed_votes(tile, mean, slopes, parents)


@kernel("the gradient of a step of EM routing")
def backward(share, start, stop, sizes, table, inputs, gaussians, outputs, d_outputs, d_inputs, d_gaussians):
    """Write the gradients for images start to stop. That of the weight is their part of the sum, in row `share`."""
    types, children, routed, across = sizes
    owner = [np.empty(0, np.float32)]
    layer, rivals = walk.prepare(owner, types, children, inputs), scratch(owner, children * across, (3,))
    gradients, blocks = walk.prepare_gradients(owner, layer, d_inputs), layer.blocks
    tile = work.tile_at(work.new_tiles(owner, blocks, 1, 1, 1.0, not routed), 0, 0)
    parents, sums = Parents(*per_parent(owner, blocks)), Sums(*per_parent(owner, blocks))
    moments, slopes = Sums(*per_parent(owner, blocks)), back.Slopes(*per_parent(owner, blocks))
    for image in range(start, stop):
        walk.clear_children(layer, gradients, image)
        forget_rivals(rivals, children * across)
        for final in range(0 if across else 1, 2):
            for window in range(len(table)):
                index = image * len(table) + window
                read_parents(outputs, index, types, moments)
                read_parents(d_outputs, index, types, slopes)
                back.find_slopes(slopes, moments, blocks, 1.0 if routed else 1 / types)
                if routed:
                    read_parents(gaussians, index, types, parents, LOWEST)
                for first in range(0, table.shape[1], TILE):
                    if routed:
                        walk.cast_tile(layer, tile, None, image, table, window, first)
                        work.score(tile, parents)
                        back.pull(tile, moments.mean, slopes)
                        if final:
                            assign(rivals, across, tile, table, window, first)
                    else:
                        walk.cast_tile(layer, tile, moments.mean, image, table, window, first)
                        back.differentiate_even_votes(tile, slopes)
                    back.expect(tile)
                    if not final:
                        meet_rivals(rivals, tile, table, window, first)
                        continue
                    walk.differentiate_activations(tile, gradients, image, table, window, first)
                    if routed:
                        differentiate_softmax(
                            rivals, across, tile, table, window, first, moments.mean, slopes, parents, sums
                        )
                    walk.differentiate_casting(layer, tile, gradients, image, table, window, first)
                if final and routed:
                    back.differentiate_parents(sums, parents, blocks)
                    write_and_clear(sums, d_gaussians, index, layer)
    walk.write_weight_gradient(layer, gradients.weight, d_inputs[2], share)
    release(owner)

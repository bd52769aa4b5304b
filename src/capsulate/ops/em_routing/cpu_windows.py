"""Walking a window's children a tile at a time, and moving tensors in and out of lanes. Arrays arrive flat."""

from collections import namedtuple

import numpy as np

from capsulate.ops.em_routing import cpu_gradients as back
from capsulate.ops.em_routing.cpu_tile import TILE, vote
from capsulate.ops.simd.compiler import inline
from capsulate.ops.simd.grids import lanes_below, numbers, scratch, span, vectors
from capsulate.ops.simd.packs import LANES, transpose

Layer = namedtuple(
    "Layer",
    [
        "parent_types",
        "blocks",
        "children",  # in one image
        "matrices",  # rows of the weight, which repeat along a window
        "poses",  # [N, children, 2]
        "activations",  # [N, children]
        "coordinates",  # [children, 2]
        "has_coordinates",
        "weight",  # [blocks, matrices + TILE, 16], wrapping round so that a tile never has to
    ],
)
Gradients = namedtuple("Gradients", ["poses", "activations", "weight"])  # shaped like those of a `Layer`


@inline
def to_lanes(source, index, types, target):
    """Copy the flat array [..., types, 16] at `index` to [blocks, 16]."""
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
def read_singles(source, index, types, target, unused=0.0):
    """Copy the flat array [..., types] at `index` to [blocks]."""
    target[(types - 1) // LANES] = unused
    for parent in range(types):
        numbers(target, ())[parent] = numbers(source, (types,))[index, parent]


@inline
def write_singles(source, target, index, types):
    for parent in range(types):
        numbers(target, (types,))[index, parent] = numbers(source, ())[parent]


@inline
def prepare(owner, types, children, inputs):
    poses, activations, weight, coordinates = inputs
    blocks, matrices = -(-types // LANES), len(weight) // (types * 16)
    lanes = scratch(owner, blocks, (matrices + TILE, 16))
    for matrix in range(matrices + TILE):
        to_lanes(weight, matrix % matrices, types, lanes[:, matrix])
    return Layer(
        types,
        blocks,
        children,
        matrices,
        vectors(poses, (children, 2)),
        numbers(activations, (children,)),
        numbers(coordinates, (2,)),
        len(coordinates) > 0,
        lanes,
    )


@inline
def prepare_gradients(owner, layer, arrays):
    weight = scratch(owner, layer.blocks, (layer.matrices + TILE, 16))
    return Gradients(vectors(arrays[0], (layer.children, 2)), numbers(arrays[1], (layer.children,)), weight)


@inline
def cast_tile(layer, tile, origin, image, table, window, first):
    """Cast the votes of the children from `first` on. `table` [windows, children] has their indices in an image."""
    count = min(TILE, table.shape[1] - first)
    for slot in range(TILE):
        child = table[window, first + min(slot, count - 1)]
        tile.poses[slot, span(0, 2)] = layer.poses[image, child, span(0, 2)]
        tile.activations[slot] = layer.activations[image, child] if slot < count else np.float32(0)
    matrix = first % layer.matrices
    for block in range(tile.blocks):
        vote(tile, vectors(layer.weight[block, matrix], (16,)), block, origin)
        if layer.has_coordinates:
            for slot in range(count):
                tile.votes[block, slot, span(0, 2)] += layer.coordinates[table[window, first + slot], span(0, 2)]


@inline
def clear_children(layer, gradients, image):
    for child in range(layer.children):
        gradients.poses[image, child, span(0, 2)] = gradients.activations[image, child] = 0.0


@inline
def differentiate_activations(tile, gradients, image, table, window, first):
    for slot in range(min(TILE, table.shape[1] - first)):
        gradients.activations[image, table[window, first + slot]] += numbers(tile.expected, (LANES,))[slot, 0]


@inline
def differentiate_casting(layer, tile, gradients, image, table, window, first):
    """Pass the tile's vote gradients on to those of the weight and the poses."""
    matrix = first % layer.matrices
    back.differentiate_weight(tile, gradients.weight, matrix)
    back.differentiate_poses(tile, layer.weight, matrix)
    for slot in range(min(TILE, table.shape[1] - first)):
        back.add_pose_gradient(tile, slot, gradients.poses[image, table[window, first + slot]])


@inline
def write_weight_gradient(layer, lanes, target, share):
    """Write row `share` of the target, after adding the rows that wrapped round to their own."""
    for matrix in range(layer.matrices + TILE - 1, layer.matrices - 1, -1):
        for block in range(layer.blocks):
            lanes[block, matrix % layer.matrices, span(0, 16)] += lanes[block, matrix, span(0, 16)]
    for matrix in range(layer.matrices):
        from_lanes(lanes[:, matrix], target, share * layer.matrices + matrix, layer.parent_types)

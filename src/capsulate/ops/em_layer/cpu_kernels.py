"""Every iteration of EM routing in one pass on a CPU. A window's votes are cast once, and stay in the cache.

`record` keeps for the backward pass, in lanes, each window's mass, mean, variance and Σ log σ in each iteration.
"""

from collections import namedtuple

import numpy as np

from capsulate.ops.em_layer.constants import RECORD
from capsulate.ops.em_routing import cpu_gradients as back, cpu_tile as work, cpu_windows as walk
from capsulate.ops.em_routing.cpu_tile import LOWEST, TILE, Parents, Sums, per_parent, tile_at
from capsulate.ops.simd.compiler import inline, kernel
from capsulate.ops.simd.grids import release, scratch, span, vectors
from capsulate.ops.simd.packs import exp, fold, log, maximum, zeros

# `beta_a`, `beta_u` and `absent`, which is LOWEST in the unused lanes, are [blocks].
Rule = namedtuple("Rule", ["floor", "tau", "fixed_cost", "cost_of_mass", "beta_a", "beta_u", "absent"])


@inline
def prepare_rule(owner, layer, constants, biases):
    lanes, types = scratch(owner, 3, (layer.blocks,)), layer.parent_types
    walk.read_singles(biases[0], 0, types, lanes[0])
    walk.read_singles(biases[1], 0, types, lanes[1])
    walk.read_singles(np.zeros(types, np.float32), 0, types, lanes[2], LOWEST)
    return Rule(*constants, lanes[0], lanes[1], lanes[2])


@inline
def recorded(rows):
    """Return the moments and Σ log σ, as views of [RECORD, blocks]."""
    return Sums(rows[0], vectors(rows[1], (16,)), vectors(rows[17], (16,))), rows[33]


@inline
def log_sigmoid(x):
    return 0.0 - maximum(0.0 - x, 0.0) - log(1.0 + exp(0.0 - maximum(x, 0.0 - x)))


@inline
def activation_logit(rule, temperature, mass, log_sigma, block):
    cost = rule.fixed_cost * log_sigma + rule.cost_of_mass * mass * (16.0 * rule.beta_u[block] + log_sigma)
    return temperature * (rule.beta_a[block] - cost)


@inline
def fit_gaussians(rule, temperature, rows, parents, blocks):
    """Set the parents' bias and precision."""
    moments, log_sigma = recorded(rows)
    for block in range(blocks):
        logit = activation_logit(rule, temperature, moments.mass[block], log_sigma[block], block)
        parents.bias[block] = log_sigmoid(logit) - rule.tau * log_sigma[block] + rule.absent[block]
        parents.precision[block, span(0, 16)] = rule.tau / (moments.scatter[block, span(0, 16)] + rule.floor)


@inline
def sum_log_sigma(rule, variance, block):
    total = zeros(4)
    for row in range(4):
        total += log(variance[block, span(4 * row, 4)] + rule.floor)
    return 0.5 * fold(total)


@kernel("EM routing")
def forward(share, start, stop, sizes, table, inputs, constants, temperatures, biases, record, outputs):
    """Write poses and logits for windows start to stop, counted through the batch. `record` may be empty."""
    owner = [np.empty(0, np.float32)]
    layer = walk.prepare(owner, *sizes, inputs)
    types, blocks, iterations = layer.parent_types, layer.blocks, len(temperatures)
    rule, keeps = prepare_rule(owner, layer, constants, biases), iterations > 1
    tiles = work.new_tiles(owner, blocks, -(-table.shape[1] // TILE) if keeps else 1, 2, 1 / types)
    unrecorded, (bias, _, precision) = scratch(owner, iterations, (RECORD, blocks)), per_parent(owner, blocks)
    for index in range(start, stop):
        image, window = divmod(index, len(table))
        rows = vectors(record, (iterations, RECORD, blocks))[index] if len(record) else unrecorded
        for t in range(iterations):
            sums, log_sigma = recorded(rows[t])
            work.clear(sums, blocks)
            parents = Parents(bias, recorded(rows[max(t - 1, 0)])[0].mean, precision)
            if t:
                fit_gaussians(rule, temperatures[t - 1], rows[t - 1], parents, blocks)
            for first in range(0, table.shape[1], TILE):
                tile = tile_at(tiles, first // TILE * keeps, min(t, 1))
                if t:
                    work.score(tile, parents)
                    work.normalize(tile)
                else:
                    walk.cast_tile(layer, tile, None, image, table, window, first)
                for block in range(blocks):
                    work.accumulate(tile, sums, block)
            work.divide_by_mass(sums, blocks)
            for block in range(blocks):
                log_sigma[block] = sum_log_sigma(rule, sums.scatter, block)
        sums, log_sigma = recorded(rows[iterations - 1])
        for block in range(blocks):
            bias[block] = activation_logit(rule, temperatures[-1], sums.mass[block], log_sigma[block], block)
        walk.from_lanes(sums.mean, outputs[0], index, types)
        walk.write_singles(bias, outputs[1], index, types)
    release(owner)


@inline
def slopes_at(rows):
    return back.Slopes(*recorded(rows)[0])


@inline
def differentiate_gaussians(rule, temperature, rows, parents, d_rows, blocks):
    """Turn the sums of `differentiate_scores` into the gradients of logit, mean, variance and Σ log σ in `d_rows`."""
    (moments, log_sigma), (sums, d_log_sigma) = recorded(rows), recorded(d_rows)
    back.differentiate_parents(sums, parents, blocks)
    for block in range(blocks):
        logit = activation_logit(rule, temperature, moments.mass[block], log_sigma[block], block)
        d_log_sigma[block] = -rule.tau * sums.mass[block]
        sums.mass[block] *= exp(log_sigmoid(0.0 - logit))
        for entry in range(16):
            precision = parents.precision[block, entry]
            sums.scatter[block, entry] *= precision * (precision * (-1 / rule.tau))


@inline
def differentiate_logit(rule, temperature, rows, d_rows, d_biases, blocks):
    """Pass the gradients of logit and Σ log σ on to the biases [2, blocks], mass and variance."""
    (moments, log_sigma), (gradients, d_log_sigma) = recorded(rows), recorded(d_rows)
    for block in range(blocks):
        d_cost, weight = -temperature * gradients.mass[block], rule.cost_of_mass * moments.mass[block]
        d_biases[0, block] -= d_cost
        d_biases[1, block] += 16.0 * weight * d_cost
        gradients.mass[block] = d_cost * rule.cost_of_mass * (16.0 * rule.beta_u[block] + log_sigma[block])
        d_logs = 0.5 * (d_log_sigma[block] + d_cost * (rule.fixed_cost + weight))
        gradients.scatter[block, span(0, 16)] += d_logs / (moments.scatter[block, span(0, 16)] + rule.floor)


@inline
def differentiate_assignments(tile, mean, slopes, parents, sums):
    work.score(tile, parents)
    work.normalize(tile)
    back.pull(tile, mean, slopes)
    back.expect(tile)
    back.differentiate_scores(tile, parents, sums)


@inline
def differentiate_votes(tiles, slot, last, means, precisions, d_rows):
    """Find each vote's gradient through all the iterations, and the expected pulls of the first."""
    tile, even = tile_at(tiles, slot, 0), slopes_at(d_rows[0])
    if last:
        back.pull(tile, None, even)
        second = tile_at(tiles, slot, 1)
        back.differentiate_even_and_routed_votes(second, even, means[1], slopes_at(d_rows[1]), precisions[0])
    else:
        back.differentiate_even_votes(tile, even)
    back.expect(tile)
    for t in range(2, last + 1):
        earlier = Parents(None, means[t - 1], precisions[t - 1])
        back.differentiate_routed_votes(tile_at(tiles, slot, t), means[t], slopes_at(d_rows[t]), earlier)


@kernel("the gradient of EM routing")
def backward(share, start, stop, sizes, table, inputs, constants, temperatures, biases, record, d_outputs, d_inputs):
    """Write the gradients for images start to stop. Those of weight and biases are their part, in row `share`.

    The iterations are undone from the last, each as far as its slopes. The first is then left with every vote's whole
    gradient, so that it passes to the poses and the weight once.
    """
    owner = [np.empty(0, np.float32)]
    layer = walk.prepare(owner, *sizes, inputs)
    types, blocks, last = layer.parent_types, layer.blocks, len(temperatures) - 1
    rule, gradients = prepare_rule(owner, layer, constants, biases), walk.prepare_gradients(owner, layer, d_inputs)
    tiles = work.new_tiles(owner, blocks, -(-table.shape[1] // TILE) if last else 1, last + 1, 1.0, last < 2)
    d_rows, d_biases = scratch(owner, last + 1, (RECORD, blocks)), scratch(owner, 2, (blocks,))
    bias, precisions = scratch(owner, blocks), scratch(owner, last + 1, (blocks, 16))
    means = scratch(owner, last + 1, (blocks, 16))  # like the votes, as offsets from the first
    for index in range(start * len(table), stop * len(table)):
        image, window = divmod(index, len(table))
        if not window:
            walk.clear_children(layer, gradients, image)
        rows = vectors(record, (last + 1, RECORD, blocks))[index]
        for row in range(0, (last + 1) * RECORD * blocks, 2):
            vectors(d_rows, ())[span(row, 2)] = 0.0
        walk.to_lanes(d_outputs[0], index, types, slopes_at(d_rows[last]).linear)
        walk.read_singles(d_outputs[1], index, types, slopes_at(d_rows[last]).constant)
        origin = recorded(rows[0])[0].mean
        for t in range(1, last + 1):
            for block in range(blocks):
                means[t, block, span(0, 16)] = (
                    recorded(rows[t])[0].mean[block, span(0, 16)] - origin[block, span(0, 16)]
                )
        for t in range(last, -1, -1):
            slopes, earlier = slopes_at(d_rows[t]), max(t - 1, 0)
            differentiate_logit(rule, temperatures[t], rows[t], d_rows[t], d_biases, blocks)
            back.find_slopes(slopes, recorded(rows[t])[0], blocks, 1.0 if t else 1 / types)
            parents, sums = Parents(bias, means[earlier], precisions[earlier]), recorded(d_rows[earlier])[0]
            if t:
                fit_gaussians(rule, temperatures[earlier], rows[earlier], parents, blocks)
            for first in range(0, table.shape[1], TILE):
                slot = first // TILE if last else 0
                tile = tile_at(tiles, slot, t)
                if t == last:
                    walk.cast_tile(layer, tile, origin, image, table, window, first)
                if t > 1:
                    differentiate_assignments(tile, means[t], slopes, parents, sums)
                elif t:
                    differentiate_assignments(tile, means[t], slopes, Parents(bias, None, parents.precision), sums)
                else:
                    differentiate_votes(tiles, slot, last, means, precisions, d_rows)
                    walk.differentiate_casting(layer, tile, gradients, image, table, window, first)
                walk.differentiate_activations(tile, gradients, image, table, window, first)
            if t:
                differentiate_gaussians(rule, temperatures[earlier], rows[earlier], parents, d_rows[earlier], blocks)
    walk.write_weight_gradient(layer, gradients.weight, d_inputs[2], share)
    walk.write_singles(d_biases[0], d_inputs[3], share, types)
    walk.write_singles(d_biases[1], d_inputs[4], share, types)
    release(owner)

"""Winograd's F(4×4, 3×3) on a CPU, with channels in the lanes.

A tile is 4×4 outputs. The 6×6 inputs under it are evaluated at 36 points, where the convolution is a matrix product
for each point, and the products are interpolated back. A chunk of tiles takes these steps together, in the cache.
Images are [N, H, W, vectors] and points [36, tiles, vectors]. Loops take `COLUMNS` vectors of channels at once.
"""

import numpy as np

from capsulate.ops.simd.compiler import inline, kernel
from capsulate.ops.simd.grids import numbers, release, scratch, span, vectors
from capsulate.ops.simd.packs import IN_A_REGISTER, LANES, maximum, outer, where_positive, zeros

COLUMNS = 2 * IN_A_REGISTER
_ROWS = 4 * IN_A_REGISTER  # of a matrix product at once
_CHUNK = 32
_HELD = _CHUNK + 1  # With one spare, the 36 points of a tile do not all fall into one set of the cache.


@inline
def evaluate_inputs(x0, x1, x2, x3, x4, x5):
    even, odd = x4 - 4.0 * x2, x3 - 4.0 * x1
    far_even, far_odd = x4 - x2, x3 - x1
    first, last = 4.0 * x0 + (x4 - 5.0 * x2), 4.0 * x1 + (x5 - 5.0 * x3)
    return first, even + odd, even - odd, far_even + 2.0 * far_odd, far_even - 2.0 * far_odd, last


@inline
def interpolate(m0, m1, m2, m3, m4, m5):
    even, odd, far_even, far_odd = m1 + m2, m1 - m2, m3 + m4, m3 - m4
    return m0 + even + far_even, odd + 2.0 * far_odd, even + 4.0 * far_even, odd + 8.0 * far_odd + m5


@inline
def evaluate_gradients(y0, y1, y2, y3):
    """This is the transpose of `interpolate`."""
    even, odd, far_even, far_odd = y0 + y2, y1 + y3, y0 + 4.0 * y2, y1 + 4.0 * y3
    return y0, even + odd, even - odd, far_even + 2.0 * far_odd, far_even - 2.0 * far_odd, y3


@inline
def locate(tile, height, width):
    """Return a tile's image, and the row and the column of its first output."""
    rest, column = divmod(tile, (width + 3) // 4)
    image, row = divmod(rest, (height + 3) // 4)
    return image, 4 * row, 4 * column


@inline
def activated(values, affine, channels):
    return values if affine is None else maximum(0.0, values * affine[0][channels] + affine[1][channels])


@inline
def pixel(image, height, width, row, column, channels, affine):
    """Return a pixel after the scale and shift `affine` and ReLU, if there are those. Outside the image it is 0."""
    if 0 <= row < height and 0 <= column < width:
        return activated(image[row, column, channels], affine, channels)
    return zeros(COLUMNS)


@inline
def store_six(target, channels, values):
    target[0, channels], target[1, channels], target[2, channels] = values[:3]
    target[3, channels], target[4, channels], target[5, channels] = values[3:]


@inline
def load_six(source, channels):
    first = source[0, channels], source[1, channels], source[2, channels]
    return (*first, source[3, channels], source[4, channels], source[5, channels])


@inline
def transform_inputs(images, sizes, affine, first, count, between, points):
    """Write the points [6, 6, tiles, vectors] of the inputs under `count` tiles. `between` is [6, 6, COLUMNS]."""
    height, width, length = sizes
    own = span(0, COLUMNS)
    for tile in range(count):
        number, top, left = locate(first + tile, height, width)
        image = images[number]
        for vector in range(0, length, COLUMNS):
            channels = span(vector, COLUMNS)
            for step in range(6):
                column = left + step - 1
                evaluated = evaluate_inputs(
                    pixel(image, height, width, top - 1, column, channels, affine),
                    pixel(image, height, width, top, column, channels, affine),
                    pixel(image, height, width, top + 1, column, channels, affine),
                    pixel(image, height, width, top + 2, column, channels, affine),
                    pixel(image, height, width, top + 3, column, channels, affine),
                    pixel(image, height, width, top + 4, column, channels, affine),
                )
                store_six(between[:, step], own, evaluated)
            for row in range(6):
                x0, x1, x2, x3, x4, x5 = load_six(between[row], own)
                store_six(points[row, :, tile], channels, evaluate_inputs(x0, x1, x2, x3, x4, x5))


@inline
def transform_gradients(images, sizes, first, count, between, points):
    """Write the points [6, 6, tiles, vectors] of the gradients of the outputs of `count` tiles."""
    height, width, length = sizes
    own = span(0, COLUMNS)
    for tile in range(count):
        number, top, left = locate(first + tile, height, width)
        image = images[number]
        for vector in range(0, length, COLUMNS):
            channels = span(vector, COLUMNS)
            for step in range(4):
                evaluated = evaluate_gradients(
                    pixel(image, height, width, top, left + step, channels, None),
                    pixel(image, height, width, top + 1, left + step, channels, None),
                    pixel(image, height, width, top + 2, left + step, channels, None),
                    pixel(image, height, width, top + 3, left + step, channels, None),
                )
                store_six(between[:, step], own, evaluated)
            for row in range(6):
                y0, y1, y2, y3, _, _ = load_six(between[row], own)
                store_six(points[row, :, tile], channels, evaluate_gradients(y0, y1, y2, y3))


@inline
def interpolate_tile(points, tile, channels, between):
    """Leave a tile's outputs in the first 4×4 of `between`."""
    own = span(0, COLUMNS)
    for row in range(6):
        m0, m1, m2, m3, m4, m5 = load_six(points[row, :, tile], channels)
        line = between[row]
        line[0, own], line[1, own], line[2, own], line[3, own] = interpolate(m0, m1, m2, m3, m4, m5)
    for column in range(4):
        line = between[:, column]
        m0, m1, m2, m3, m4, m5 = load_six(line, own)
        line[0, own], line[1, own], line[2, own], line[3, own] = interpolate(m0, m1, m2, m3, m4, m5)


@inline
def multiply(points, weights, products, count, inputs, outputs):
    """For each point, write points [count, inputs] @ weights [inputs, outputs]. The lengths are in vectors."""
    left = numbers(points, (_HELD, inputs * LANES))
    right, result = vectors(weights, (inputs * LANES, outputs)), vectors(products, (_HELD, outputs))
    for point in range(36):
        for vector in range(0, outputs, COLUMNS):
            columns = span(vector, COLUMNS)
            for row in range(0, count, _ROWS):
                rows = span(row, _ROWS)
                total = outer(left[point, rows, 0], right[point, 0, columns])
                for inner in range(1, inputs * LANES):
                    total += outer(left[point, rows, inner], right[point, inner, columns])
                result[point, rows, columns] = total


@inline
def add_weight_gradient(points, d_products, d_weights, count, inputs, outputs):
    """For each point, add pointsᵀ [inputs, count] @ d_products [count, outputs] to d_weights [inputs, outputs]."""
    left, right = numbers(points, (_HELD, inputs * LANES)), vectors(d_products, (_HELD, outputs))
    for point in range(36):
        for vector in range(0, outputs, COLUMNS):
            columns = span(vector, COLUMNS)
            for row in range(0, inputs * LANES, _ROWS):
                rows = span(row, _ROWS)
                total = d_weights[point, rows, columns]
                for tile in range(count):
                    total += outer(left[point, tile, rows], right[point, tile, columns])
                d_weights[point, rows, columns] = total


@inline
def new_scratch(owner, inputs, outputs):
    """Return room for the points of the inputs and of the outputs, and for one tile between its two passes."""
    of_inputs, of_outputs = scratch(owner, 6, (6, _HELD, inputs)), scratch(owner, 6, (6, _HELD, outputs))
    return of_inputs, of_outputs, scratch(owner, 6, (6, COLUMNS))


@kernel("3×3 convolutions")
def forward(share, start, stop, sizes, adds, features, scale, shift, weights, results):
    """Write the outputs of tiles start to stop or, if it `adds`, add them to what is there."""
    height, width, inputs, outputs = sizes
    owner = [np.empty(0, np.float32)]
    points, products, between = new_scratch(owner, inputs, outputs)
    images, targets = vectors(features, (height, width, inputs)), vectors(results, (height, width, outputs))
    affine = vectors(scale, ()), vectors(shift, ())
    for first in range(start, stop, _CHUNK):
        count = min(_CHUNK, stop - first)
        transform_inputs(images, (height, width, inputs), affine, first, count, between, points)
        multiply(points, weights, products, count, inputs, outputs)
        for tile in range(count):
            image, top, left = locate(first + tile, height, width)
            for vector in range(0, outputs, COLUMNS):
                channels = span(vector, COLUMNS)
                interpolate_tile(products, tile, channels, between)
                for row in range(min(4, height - top)):
                    for column in range(min(4, width - left)):
                        result = between[row, column, span(0, COLUMNS)]
                        if adds:
                            result += targets[image, top + row, left + column, channels]
                        targets[image, top + row, left + column, channels] = result
    release(owner)


@kernel("the gradient of 3×3 convolutions")
def backward(share, start, stop, sizes, features, scale, shift, mirrored, d_results, d_features, d_weights, d_affine):
    """Write the features' gradient under tiles start to stop. Add those of weights, scale and shift to row `share`."""
    height, width, inputs, outputs = sizes
    owner = [np.empty(0, np.float32)]
    points, of_outputs, between = new_scratch(owner, inputs, outputs)
    images, d_images = vectors(features, (height, width, inputs)), vectors(d_features, (height, width, inputs))
    d_outputs, affine = vectors(d_results, (height, width, outputs)), (vectors(scale, ()), vectors(shift, ()))
    own_d_weights = vectors(d_weights, (36, inputs * LANES, outputs))[share]
    sums = vectors(d_affine, (2, inputs))[share]
    for first in range(start, stop, _CHUNK):
        count = min(_CHUNK, stop - first)
        transform_inputs(images, (height, width, inputs), affine, first, count, between, points)
        transform_gradients(d_outputs, (height, width, outputs), first, count, between, of_outputs)
        add_weight_gradient(points, of_outputs, own_d_weights, count, inputs, outputs)

        transform_inputs(d_outputs, (height, width, outputs), None, first, count, between, of_outputs)
        multiply(of_outputs, mirrored, points, count, outputs, inputs)
        for tile in range(count):
            image, top, left = locate(first + tile, height, width)
            for vector in range(0, inputs, COLUMNS):
                channels = span(vector, COLUMNS)
                interpolate_tile(points, tile, channels, between)
                d_scale, d_shift = zeros(COLUMNS), zeros(COLUMNS)
                for row in range(min(4, height - top)):
                    for column in range(min(4, width - left)):
                        values = images[image, top + row, left + column, channels]
                        shifted = values * affine[0][channels] + affine[1][channels]
                        gradient = where_positive(shifted, between[row, column, span(0, COLUMNS)])
                        d_images[image, top + row, left + column, channels] = gradient * affine[0][channels]
                        d_scale += gradient * values
                        d_shift += gradient
                sums[0, channels] += d_scale
                sums[1, channels] += d_shift
    release(owner)

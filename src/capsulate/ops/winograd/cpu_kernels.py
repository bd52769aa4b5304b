"""Winograd's F(4×4, 3×3) on a CPU, with channels in the lanes.

A tile is 4×4 outputs. The 6×6 inputs under it are evaluated at 36 points, where the convolution is a matrix product
for each point, and the products are interpolated back. A chunk of tiles takes these steps together, in the cache.
Images are [N, H, W, vectors] and points [36, tiles, vectors]. Loops take `COLUMNS` vectors of channels at once.

The input comes in pieces. `pieces` has a row for each: its address, that of its gradient, its channels, its length in
vectors with the padding, and its first vector among those of all pieces.
"""

import numpy as np

from capsulate.ops.simd.compiler import inline, kernel
from capsulate.ops.simd.grids import at_address, numbers, release, scratch, span, vectors
from capsulate.ops.simd.packs import IN_A_REGISTER, LANES, maximum, outer, where_positive, zeros

COLUMNS = 2 * IN_A_REGISTER
_ROWS = 4 * IN_A_REGISTER  # of a matrix product at once
_SUMS = _ROWS * COLUMNS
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
def multiply(left, right, result, count, inner_length, length, adds):
    """For each point, write or add left [count, inner_length] @ right [inner_length, `length` vectors]."""
    for point in range(36):
        for vector in range(0, length, COLUMNS):
            columns = span(vector, COLUMNS)
            for row in range(0, count, _ROWS):
                rows = span(row, _ROWS)
                total = result[point, rows, columns] if adds else zeros(_SUMS)
                for inner in range(inner_length):
                    total += outer(left[point, rows, inner], right[point, inner, columns])
                result[point, rows, columns] = total


@inline
def add_weight_gradient(points, d_products, d_weights, count, channels, length):
    """For each point, add pointsᵀ [channels, count] @ d_products [count, `length` vectors] to d_weights."""
    for point in range(36):
        for vector in range(0, length, COLUMNS):
            columns = span(vector, COLUMNS)
            for row in range(0, channels, _ROWS):
                rows = span(row, _ROWS)
                total = d_weights[point, rows, columns]
                for tile in range(count):
                    total += outer(points[point, tile, rows], d_products[point, tile, columns])
                d_weights[point, rows, columns] = total


@inline
def by_tile(points, length):
    """Return views of the same points: as [6, 6, tiles, vectors], and as [36, tiles] of vectors and of numbers."""
    return (
        vectors(points, (6, _HELD, length)),
        vectors(points, (_HELD, length)),
        numbers(points, (_HELD, length * LANES)),
    )


@inline
def write_outputs(products, targets, sizes, first, count, between):
    height, width, length = sizes
    for tile in range(count):
        image, top, left = locate(first + tile, height, width)
        for vector in range(0, length, COLUMNS):
            channels = span(vector, COLUMNS)
            interpolate_tile(products, tile, channels, between)
            for row in range(min(4, height - top)):
                for column in range(min(4, width - left)):
                    targets[image, top + row, left + column, channels] = between[row, column, span(0, COLUMNS)]


@inline
def write_gradients(products, images, d_images, sizes, affine, d_affine, first, count, between):
    """Interpolate the gradient of the activated features, and pass it through ReLU, the shift and the scale."""
    height, width, length = sizes
    for tile in range(count):
        image, top, left = locate(first + tile, height, width)
        for vector in range(0, length, COLUMNS):
            channels = span(vector, COLUMNS)
            interpolate_tile(products, tile, channels, between)
            scale, shift = affine[0][channels], affine[1][channels]
            d_scale, d_shift = zeros(COLUMNS), zeros(COLUMNS)
            for row in range(min(4, height - top)):
                for column in range(min(4, width - left)):
                    values = images[image, top + row, left + column, channels]
                    gradient = where_positive(values * scale + shift, between[row, column, span(0, COLUMNS)])
                    d_images[image, top + row, left + column, channels] = gradient * scale
                    d_scale += gradient * values
                    d_shift += gradient
            d_affine[0][channels] += d_scale
            d_affine[1][channels] += d_shift


@inline
def from_vector(pair, inputs, offset):
    """Return the two rows of [2, `inputs` vectors], each from the vector `offset` on."""
    rows = vectors(pair, (inputs, 1))
    return vectors(rows[0, offset], ()), vectors(rows[1, offset], ())


@kernel("3×3 convolutions")
def forward(share, start, stop, sizes, pieces, scale_and_shift, weights, results):
    """Write the outputs of tiles start to stop. `weights` is [36, all inputs, outputs]."""
    height, width, inputs, outputs = sizes
    owner = [np.empty(0, np.float32)]
    of_inputs, between = scratch(owner, 36 * _HELD * pieces[:, 3].max()), scratch(owner, 6, (6, COLUMNS))
    products, products_by_point, _ = by_tile(scratch(owner, 36 * _HELD * outputs), outputs)
    for first in range(start, stop, _CHUNK):
        count = min(_CHUNK, stop - first)
        for piece in range(len(pieces)):
            address, channels, length, offset = pieces[piece, 0], pieces[piece, 2], pieces[piece, 3], pieces[piece, 4]
            images = vectors(at_address(address), (height, width, length))
            points, _, points_as_numbers = by_tile(of_inputs, length)
            affine = from_vector(scale_and_shift, inputs, offset)
            transform_inputs(images, (height, width, length), affine, first, count, between, points)
            own_weights = vectors(vectors(weights, (outputs,))[offset * LANES], (inputs * LANES, outputs))
            multiply(points_as_numbers, own_weights, products_by_point, count, channels, outputs, offset > 0)
        targets = vectors(results, (height, width, outputs))
        write_outputs(products, targets, (height, width, outputs), first, count, between)
    release(owner)


@kernel("the gradient of 3×3 convolutions")
def backward(share, start, stop, sizes, pieces, scale_and_shift, mirrored, d_results, d_weights, d_scale_and_shift):
    """Write the pieces' gradients under tiles start to stop. Add those of weights, scale and shift to row `share`.

    `mirrored` [36, outputs, all inputs] are the weights with which the features' gradient is itself a convolution.
    """
    height, width, inputs, outputs = sizes
    owner = [np.empty(0, np.float32)]
    of_inputs, between = scratch(owner, 36 * _HELD * pieces[:, 3].max()), scratch(owner, 6, (6, COLUMNS))
    d_products, d_products_by_point, _ = by_tile(scratch(owner, 36 * _HELD * outputs), outputs)
    d_points, _, d_points_as_numbers = by_tile(scratch(owner, 36 * _HELD * outputs), outputs)
    d_outputs = vectors(d_results, (height, width, outputs))
    own_d_weights = vectors(d_weights, (36 * inputs * LANES, outputs))[share]
    own_d_affine = vectors(d_scale_and_shift, (2 * inputs,))[share]
    for first in range(start, stop, _CHUNK):
        count = min(_CHUNK, stop - first)
        transform_gradients(d_outputs, (height, width, outputs), first, count, between, d_products)
        transform_inputs(d_outputs, (height, width, outputs), None, first, count, between, d_points)
        for piece in range(len(pieces)):
            address, channels, length, offset = pieces[piece, 0], pieces[piece, 2], pieces[piece, 3], pieces[piece, 4]
            shape = height, width, length
            images, d_images = vectors(at_address(address), shape), vectors(at_address(pieces[piece, 1]), shape)
            points, points_by_point, points_as_numbers = by_tile(of_inputs, length)
            affine, d_affine = from_vector(scale_and_shift, inputs, offset), from_vector(own_d_affine, inputs, offset)
            transform_inputs(images, shape, affine, first, count, between, points)
            d_piece_weights = vectors(own_d_weights[offset * LANES], (inputs * LANES, outputs))
            add_weight_gradient(points_as_numbers, d_products_by_point, d_piece_weights, count, channels, outputs)

            own_mirrored = vectors(vectors(mirrored, (1,))[offset], (outputs * LANES, inputs))
            multiply(d_points_as_numbers, own_mirrored, points_by_point, count, outputs * LANES, length, False)
            write_gradients(points, images, d_images, shape, affine, d_affine, first, count, between)
    release(owner)

"""The steps round the product of bytes, each in one pass over a row. A block is 64 channels, in eight vectors."""

from capsulate.ops.simd.compiler import inline, kernel
from capsulate.ops.simd.grids import numbers, release, scratch, span, store_bytes, vectors
from capsulate.ops.simd.packs import (
    exp,
    fold,
    fold_maximum,
    from_integers,
    hadamard,
    lane_max,
    lane_sum,
    maximum,
    zeros,
)

_BLOCK = 64
_LARGEST_CODE = 127
_LEAST_MAGNITUDE = 1e-20
_GELU_LINEAR, _GELU_CUBIC = 1.5957691, 0.0713548  # GELU(x) is about x sigmoid(a x + b x³)


@inline
def round_row(row, blocks, codes, scales, index):
    """Write the codes and the scale of a mixed row, which is 8 times too large. A spare vector follows its blocks."""
    largest = zeros(8)
    for block in range(blocks):
        mixed = row[span(8 * block, 8)]
        largest = maximum(largest, maximum(mixed, 0 - mixed))
    row[8 * blocks] = maximum(lane_max(fold_maximum(largest)), _LEAST_MAGNITUDE)
    scales[index] = numbers(row, ())[_BLOCK * blocks] / (8 * _LARGEST_CODE)
    factor = _LARGEST_CODE / row[8 * blocks]
    for block in range(blocks):
        store_bytes(codes, (index * blocks + block) * _BLOCK, row[span(8 * block, 8)] * factor)


@inline
def output(sums, row_scales, column_scales, bias, blocks, index, block):
    """Return one block of a layer's outputs."""
    columns = span(8 * block, 8)
    products = from_integers(vectors(sums, (8 * blocks,))[index, columns])
    return products * row_scales[index] * vectors(column_scales, ())[columns] + vectors(bias, ())[columns]


@inline
def gelu(x):
    magnitude = maximum(x, 0 - x)
    tail = exp(magnitude * (magnitude * magnitude * -_GELU_CUBIC - _GELU_LINEAR))
    return maximum(x, 0) - magnitude * tail / (tail + 1)


@kernel("rounding a backbone's tokens")
def quantize(share, start, stop, blocks, normalizes, epsilon, floats, gains, codes, scales):
    owner = [gains[:0]]
    row, inputs = scratch(owner, 8 * blocks + 1), vectors(floats, (8 * blocks,))
    for index in range(start, stop):
        mean, variance = zeros(1), zeros(1)
        if normalizes:
            for block in range(blocks):
                mean += fold(inputs[index, span(8 * block, 8)])
            mean = lane_sum(mean) / (_BLOCK * blocks)
        for block in range(blocks):
            columns = span(8 * block, 8)
            centred = inputs[index, columns] - mean
            variance += fold(centred * centred)
            row[columns] = hadamard(centred * vectors(gains, ())[columns])
        round_row(row, blocks, codes, scales, index)
        if normalizes:  # which changes only the scale
            row[0] = lane_sum(variance) / (_BLOCK * blocks)
            scales[index] /= (numbers(row, ())[0] + epsilon) ** 0.5
    release(owner)


@kernel("a backbone's activation")
def quantize_after_gelu(share, start, stop, blocks, sums, row_scales, column_scales, bias, gains, codes, scales):
    owner = [gains[:0]]
    row = scratch(owner, 8 * blocks + 1)
    for index in range(start, stop):
        for block in range(blocks):
            columns = span(8 * block, 8)
            activated = gelu(output(sums, row_scales, column_scales, bias, blocks, index, block))
            row[columns] = hadamard(activated * vectors(gains, ())[columns])
        round_row(row, blocks, codes, scales, index)
    release(owner)


@kernel("a backbone's outputs")
def dequantize(share, start, stop, blocks, adds, sums, row_scales, column_scales, bias, floats):
    results = vectors(floats, (8 * blocks,))
    for index in range(start, stop):
        for block in range(blocks):
            result = output(sums, row_scales, column_scales, bias, blocks, index, block)
            if adds:
                result += results[index, span(8 * block, 8)]
            results[index, span(8 * block, 8)] = result

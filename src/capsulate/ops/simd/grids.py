"""A grid is an unchecked view of float32 memory, whose elements are numbers, vectors or whole registers.

It indexes like an array. An axis indexed by `span(start, n)` loads or stores a pack of n vectors, and
of two spans the second runs fastest. In a grid of numbers it loads each number into all lanes. Unlike an array, a grid
has no reference count, and the constant parts of its shape fold into the addresses.
"""

import math
import operator
from contextlib import nullcontext

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from capsulate.ops.simd.compiler import inline
from capsulate.ops.simd.packs import (
    IN_A_REGISTER,
    LANES,
    VECTOR,
    Pack,
    constant,
    integers_like,
    joined,
    registers_of,
    separated,
    splat,
)

_FLOATS_IN_A_LINE = 16  # of the cache, which a pair of vectors should not straddle


class Grid(types.Type):
    def __init__(self, ndim, vectors):
        self.ndim, self.vectors = ndim, vectors  # of an element, which is a number if they are 0
        super().__init__(name=f"Grid({ndim}, {vectors})")


class Span(types.Type):
    def __init__(self, count, bounded):
        self.count, self.bounded = count, bounded
        super().__init__(name=f"Span({count}, {bounded})")


@register_model(Grid)
class _GridModel(models.StructModel):
    def __init__(self, manager, grid):
        members = [("data", types.CPointer(types.float32)), ("strides", types.UniTuple(types.intp, grid.ndim))]
        super().__init__(manager, grid, members)


@register_model(Span)
class _SpanModel(models.StructModel):
    def __init__(self, manager, span):
        super().__init__(manager, span, [("start", types.intp), ("stop", types.intp)])


def _struct(context, builder, kind, *members):
    """Return a grid or a span, from all of its members in the order of its model."""
    return cgutils.make_anonymous_struct(builder, members, context.get_value_type(kind))


@intrinsic(prefer_literal=True)
def span(_, start, count):
    """Return `count` consecutive indices. The count is a constant."""
    kind = Span(count.literal_value, bounded=False)

    def emit(context, builder, _, values):
        unused_stop = context.get_constant(types.intp, 0)
        return _struct(context, builder, kind, values[0], unused_stop)

    return kind(types.intp, count), emit


@intrinsic
def lanes_below(_, start, stop):
    """Return a span of eight. Indices from `stop` on load as zero and are not stored."""
    kind = Span(LANES, bounded=True)
    return kind(types.intp, types.intp), lambda context, builder, _, values: _struct(context, builder, kind, *values)


def _viewer(vectors):
    @intrinsic
    def view(_, memory, inner_shape):
        kind = Grid(len(inner_shape) + 1, vectors)

        def emit(context, builder, _, values):
            strides = [context.get_constant(types.intp, LANES * vectors or 1)]
            for size in reversed(cgutils.unpack_tuple(builder, values[1], len(inner_shape))):
                strides.insert(0, builder.mul(size, strides[0]))
            data = context.make_helper(builder, memory, values[0]).data
            return _struct(context, builder, kind, data, cgutils.pack_array(builder, strides))

        return kind(memory, inner_shape), emit

    return view


# A contiguous array or grid, seen with any length along the first axis and `inner_shape` after it.
numbers, vectors, registers = _viewer(0), _viewer(1), _viewer(IN_A_REGISTER)


@intrinsic
def at_address(_, address):
    """Return the memory at an address as a grid of numbers. Its owner has to outlive the grid."""
    kind = Grid(1, 0)

    def emit(context, builder, _, values):
        data = builder.inttoptr(values[0], ir.PointerType(ir.FloatType()))
        return _struct(context, builder, kind, data, cgutils.pack_array(builder, [context.get_constant(types.intp, 1)]))

    return kind(types.intp), emit


@intrinsic
def store_bytes(_, array, start, pack):
    """Round a pack of values from -127 to 127, and store it in a contiguous array of int8 from the index `start` on."""

    def emit(context, builder, _, values):
        data = context.make_helper(builder, array, values[0]).data
        for index, register in enumerate(registers_of(context, builder, pack, values[2])):
            as_bytes = integers_like(register, 8)
            # Adding 1.5 × 2²³ rounds to a whole number, and leaves that number in the low bits.
            rounded = builder.bitcast(
                builder.fadd(register, constant(1.5 * 2**23, register.type)), integers_like(register)
            )
            place = builder.gep(data, [builder.add(values[1], values[1].type(index * as_bytes.count))])
            builder.store(builder.trunc(rounded, as_bytes), builder.bitcast(place, ir.PointerType(as_bytes)), align=1)

    return types.none(array, types.intp, pack), emit


@inline
def scratch(owner, length, inner_shape=()):
    """Return a grid of zero vectors, which lasts until the list `owner` is released."""
    size = length * LANES
    for axis in (1, *inner_shape):
        size *= axis
    owner.append(np.zeros(size + _FLOATS_IN_A_LINE, np.float32))
    start = -(np.int64(owner[-1].ctypes.data) // 4) % _FLOATS_IN_A_LINE
    return vectors(owner[-1][start:], inner_shape)


@inline
def release(owner):
    while len(owner):
        owner.pop()  # Numba's `clear` would leak the arrays


def _indices(index):
    return tuple(index) if isinstance(index, types.BaseTuple) else (index,)


def _element(grid, index):
    """Return the type of grid[index]. A view always keeps the last axis, whose elements are adjacent."""
    if not isinstance(grid, Grid):
        return None
    indices = _indices(index)
    kept = grid.ndim - sum(not isinstance(axis, types.SliceType) for axis in indices)
    spans = [axis for axis in indices if isinstance(axis, Span)]
    if kept:
        return None if spans or kept < 0 or len(indices) == grid.ndim else Grid(kept, grid.vectors)
    if not spans and not grid.vectors:
        return types.float32
    return Pack(math.prod(span.count for span in spans) * max(1, grid.vectors))


def _locate(context, builder, signature, values):
    """Return the elements as (pointer, whether it is in bounds or None if unchecked), and the strides of kept axes."""
    grid_type, index_type = signature.args[:2]
    grid = context.make_helper(builder, grid_type, values[0])
    strides = cgutils.unpack_tuple(builder, grid.strides, grid_type.ndim)
    kinds = _indices(index_type)
    indices = cgutils.unpack_tuple(builder, values[1]) if isinstance(index_type, types.BaseTuple) else [values[1]]
    pointer, kept, steps = grid.data, [], [(context.get_constant(types.intp, 0), None)]
    for kind, index, stride in zip(kinds, indices, strides, strict=False):
        if isinstance(kind, types.SliceType):
            kept.append(stride)
            continue
        if isinstance(kind, Span):
            extent = context.make_helper(builder, kind, index)
            index, room = extent.start, builder.sub(extent.stop, extent.start)
            steps = [
                (
                    builder.add(offset, builder.mul(step, stride)),
                    builder.icmp_signed("<", step, room) if kind.bounded else inside,
                )
                for offset, inside in steps
                for step in map(stride.type, range(kind.count))
            ]
        else:
            index = context.cast(builder, index, kind, types.intp)
        pointer = builder.gep(pointer, [builder.mul(index, stride)])
    within_element = [context.get_constant(types.intp, LANES * vector) for vector in range(max(1, grid_type.vectors))]
    places = [
        (builder.gep(pointer, [builder.add(offset, extra)]), inside)
        for offset, inside in steps
        for extra in within_element
    ]
    return places, kept + strides[len(kinds) :]


def _is_adjacent(grid, index):
    """Return whether the two vectors of each register follow each other in memory."""
    spans, last = [axis for axis in _indices(index) if isinstance(axis, Span)], _indices(index)[-1]
    is_checked = any(span.bounded for span in spans)
    spans_pairs = grid.vectors == 1 and isinstance(last, Span) and last.count % 2 == 0
    return (grid.vectors == 2 or spans_pairs) and not is_checked


def _register_pointers(builder, places, pack):
    return [builder.bitcast(pointer, ir.PointerType(pack.register)) for pointer, _ in places[:: pack.in_a_register]]


type_callable(operator.getitem)(lambda _: _element)
type_callable(operator.setitem)(lambda _: lambda grid, index, value: types.none if _element(grid, index) else None)


@lower_builtin(operator.getitem, Grid, types.Any)
def _load(context, builder, signature, values):
    places, kept = _locate(context, builder, signature, values)
    kind, first = signature.return_type, places[0][0]
    if isinstance(kind, Grid):
        return _struct(context, builder, kind, first, cgutils.pack_array(builder, kept))
    if not isinstance(kind, Pack):
        return builder.load(first)
    if _is_adjacent(*signature.args):
        pointers = _register_pointers(builder, places, kind)
        return cgutils.pack_array(builder, [builder.load(pointer, align=4) for pointer in pointers])

    start = context.make_helper(builder, signature.args[0], values[0]).data  # which is safe to read instead

    def vector(pointer, inside):
        if inside is not None:
            return builder.select(inside, vector(builder.select(inside, pointer, start), None), constant(0.0))
        if signature.args[0].vectors:
            return builder.load(builder.bitcast(pointer, ir.PointerType(VECTOR)), align=4)
        return splat(builder, builder.load(pointer))

    return cgutils.pack_array(builder, joined(builder, [vector(*place) for place in places]))


@lower_builtin(operator.setitem, Grid, types.Any, types.Any)
def _store(context, builder, signature, values):
    places, _ = _locate(context, builder, signature, values)
    if not signature.args[0].vectors:
        [(pointer, _)] = places
        builder.store(context.cast(builder, values[2], signature.args[2], types.float32), pointer)
        return
    pack = Pack(len(places))
    stored = registers_of(context, builder, signature.args[2], values[2], pack)
    if _is_adjacent(*signature.args[:2]):
        for pointer, register in zip(_register_pointers(builder, places, pack), stored, strict=True):
            builder.store(register, pointer, align=4)
        return
    for (pointer, inside), vector in zip(places, separated(builder, stored), strict=True):
        with nullcontext() if inside is None else builder.if_then(inside):
            builder.store(vector, builder.bitcast(pointer, ir.PointerType(VECTOR)), align=4)

"""A pack is a few vectors held in registers. Numbers and packs of one broadcast against longer packs."""

import math
import operator
from functools import reduce

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from capsulate.ops.simd import LANES

VECTOR = ir.VectorType(ir.FloatType(), LANES)
_INTEGERS = ir.VectorType(ir.IntType(32), LANES)
_FUSABLE = ("contract",)
_ROOT_OF_A_HALF = 0x3F3504F3  # its bits


class Pack(types.Type):
    def __init__(self, count):
        self.count = count
        super().__init__(name=f"Pack({count})")


@register_model(Pack)
class _PackModel(models.PrimitiveModel):
    def __init__(self, manager, pack):
        super().__init__(manager, pack, ir.ArrayType(VECTOR, pack.count))


def constant(value):
    return ir.Constant(VECTOR, [float(value)] * LANES)


def _shuffle(builder, x, y, order):
    return builder.shuffle_vector(x, y, ir.Constant(_INTEGERS, list(order)))


def splat(builder, number):
    first = builder.insert_element(ir.Constant(VECTOR, ir.Undefined), number, ir.IntType(32)(0))
    return _shuffle(builder, first, first, [0] * LANES)


def unpack(context, builder, kind, value, count=1):
    """Return a pack or a number as a list of at least `count` vectors."""
    if isinstance(kind, Pack):
        vectors = cgutils.unpack_tuple(builder, value, kind.count)
    else:
        vectors = [splat(builder, context.cast(builder, value, kind, types.float32))]
    return vectors * count if len(vectors) == 1 else vectors


def _emitter(function, count=1):
    """Lift `function(builder, *lists of vectors) -> list of vectors` to a Numba code generator."""

    def emit(context, builder, signature, values):
        lists = [unpack(context, builder, *pair, count) for pair in zip(signature.args, values, strict=True)]
        return cgutils.pack_array(builder, function(builder, *lists))

    return emit


def _elementwise(function, *names):
    """Define the binary functions `names` on packs."""

    def result(x, y):
        counts = {kind.count for kind in (x, y) if isinstance(kind, Pack)}
        if counts and len(counts - {1}) <= 1 and all(isinstance(kind, (Pack, types.Number)) for kind in (x, y)):
            return Pack(max(counts))

    def pairwise(builder, xs, ys):
        return [function(builder, x, y) for x, y in zip(xs, ys, strict=True)]

    def emit(context, builder, signature, values):
        return _emitter(pairwise, signature.return_type.count)(context, builder, signature, values)

    for name in names:
        type_callable(name)(lambda _: result)
        for kinds in (Pack, Pack), (Pack, types.Number), (types.Number, Pack):
            lower_builtin(name, *kinds)(emit)


def _add(builder, x, y):
    return builder.fadd(x, y, flags=_FUSABLE)


def _multiply(builder, x, y):
    return builder.fmul(x, y, flags=_FUSABLE)


def _larger(builder, x, y):
    return builder.select(builder.fcmp_ordered(">", x, y), x, y)


def maximum(x, y):
    """Return the larger in each lane. Only compiled code can call it."""
    raise NotImplementedError


_elementwise(_add, operator.add, operator.iadd)
_elementwise(_multiply, operator.mul, operator.imul)
_elementwise(lambda builder, x, y: builder.fsub(x, y, flags=_FUSABLE), operator.sub, operator.isub)
_elementwise(lambda builder, x, y: builder.fdiv(x, y), operator.truediv)
_elementwise(_larger, maximum)


@intrinsic(prefer_literal=True)
def zeros(_, count):
    return Pack(count.literal_value)(count), lambda context, builder, signature, _: cgutils.pack_array(
        builder, [constant(0)] * count.literal_value
    )


@intrinsic
def outer(_, x, y):
    """Return every vector of x times every vector of y, with y running fastest."""
    products = _emitter(lambda builder, xs, ys: [_multiply(builder, x, y) for x in xs for y in ys])
    return Pack(x.count * y.count)(x, y), products


@intrinsic
def fold(_, x):
    """Return the sum of a pack's vectors."""
    return Pack(1)(x), _emitter(lambda builder, xs: [reduce(lambda x, y: _add(builder, x, y), xs)])


@intrinsic
def fold_maximum(_, x):
    """Return the largest of a pack's vectors in each lane."""
    return Pack(1)(x), _emitter(lambda builder, xs: [reduce(lambda x, y: _larger(builder, x, y), xs)])


@intrinsic
def from_integers(_, x):
    """Return the values of a pack that was loaded from 32-bit integers."""
    return x(x), _emitter(lambda builder, xs: [builder.sitofp(builder.bitcast(x, _INTEGERS), VECTOR) for x in xs])


@intrinsic
def hadamard(_, x):
    """Return the product of the 8×8 Hadamard matrix, of ones and minus ones, with a pack of eight."""

    def butterflies(builder, vectors):
        for step in 1, 2, 4:
            vectors = [
                builder.fsub(vectors[index - step], x) if index & step else builder.fadd(x, vectors[index + step])
                for index, x in enumerate(vectors)
            ]
        return vectors

    return Pack(LANES)(Pack(LANES)), _emitter(butterflies)


def _across_lanes(combine):
    def butterfly(builder, x):
        for step in 4, 2, 1:
            x = combine(builder, x, _shuffle(builder, x, x, (lane ^ step for lane in range(LANES))))
        return x

    return intrinsic(lambda _, x: (x(x), _emitter(lambda builder, xs: [butterfly(builder, x) for x in xs])))


lane_sum = _across_lanes(_add)  # each vector's sum, in all of its lanes
lane_max = _across_lanes(_larger)

_PAIRS = (0, 2, 8, 10, 4, 6, 12, 14), (1, 3, 9, 11, 5, 7, 13, 15)
_WOVEN = (0, 8, 1, 9, 4, 12, 5, 13), (2, 10, 3, 11, 6, 14, 7, 15)
_COUPLES = (0, 1, 8, 9, 4, 5, 12, 13), (2, 3, 10, 11, 6, 7, 14, 15)
_HALVES = (0, 1, 2, 3, 8, 9, 10, 11), (4, 5, 6, 7, 12, 13, 14, 15)


def _deal(builder, vectors, orders):
    """Shuffle neighbouring vectors together in both `orders`, which is one round of an 8×8 transposition."""
    neighbours = list(zip(vectors[::2], vectors[1::2], strict=True))
    return ([_shuffle(builder, x, y, order) for x, y in neighbours] for order in orders)


@intrinsic
def transpose(_, x):
    """Lane i of vector j becomes lane j of vector i, in a pack of eight."""

    def rounds(builder, vectors):
        for orders in _PAIRS, _PAIRS, _HALVES:
            vectors = operator.add(*_deal(builder, vectors, orders))
        return vectors

    return Pack(LANES)(Pack(LANES)), _emitter(rounds)


@intrinsic
def sum_each(_, x):
    """Return one vector whose lane i is the sum of vector i of a pack of eight."""

    def rounds(builder, vectors):
        # Never neighbouring lanes: LLVM would emit horizontal adds, which are far slower.
        for orders in _WOVEN, _COUPLES, _HALVES:
            vectors = [_add(builder, x, y) for x, y in zip(*_deal(builder, vectors, orders), strict=True)]
        return vectors

    return Pack(1)(Pack(LANES)), _emitter(rounds)


def _exp(builder, x):
    power = builder.fmul(x, constant(1 / math.log(2)))
    # Adding 1.5 × 2²³ rounds to a whole number, and leaves that number in the low bits.
    magic = constant(1.5 * 2**23 + 127)
    rounded = builder.fadd(power, magic)
    rest = builder.fsub(power, builder.fsub(rounded, magic))
    series = constant(math.log(2) ** 6 / math.factorial(6))
    for order in reversed(range(6)):
        series = _add(builder, _multiply(builder, series, rest), constant(math.log(2) ** order / math.factorial(order)))
    scale = builder.shl(builder.bitcast(rounded, _INTEGERS), ir.Constant(_INTEGERS, [23] * LANES))
    value = builder.fmul(series, builder.bitcast(scale, VECTOR))
    return builder.select(builder.fcmp_ordered("<", x, constant(-50)), constant(0), value)


@intrinsic
def exp(_, x):
    """Return e**x for x <= 0. Below −50 it is 0, so that products stay clear of slow denormals."""
    return x(x), _emitter(lambda builder, xs: [_exp(builder, x) for x in xs])


def _log(builder, x):
    def integers(value):
        return ir.Constant(_INTEGERS, [value] * LANES)

    # x = 2**power × rest, with the rest between √½ and √2. Its logarithm is 2 artanh of `ratio`.
    bits = builder.bitcast(x, _INTEGERS)
    power = builder.ashr(builder.sub(bits, integers(_ROOT_OF_A_HALF)), integers(23))
    rest = builder.bitcast(builder.sub(bits, builder.shl(power, integers(23))), VECTOR)
    ratio = builder.fdiv(builder.fsub(rest, constant(1)), builder.fadd(rest, constant(1)))
    square, series = builder.fmul(ratio, ratio), constant(2 / 9)
    for order in 7, 5, 3, 1:
        series = _add(builder, _multiply(builder, series, square), constant(2 / order))
    whole = _add(builder, _multiply(builder, builder.sitofp(power, VECTOR), constant(math.log(2))), builder.fsub(x, x))
    return _add(builder, _multiply(builder, series, ratio), whole)


@intrinsic
def log(_, x):
    """Return log x for x above 1e-38. Infinity and NaN give NaN, so that a run which diverges is seen to."""
    return x(x), _emitter(lambda builder, xs: [_log(builder, x) for x in xs])

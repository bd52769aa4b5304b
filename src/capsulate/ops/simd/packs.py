"""A pack is a few vectors held in registers. Numbers and packs of one register broadcast against longer packs.

With AVX-512 a register holds two vectors, unless the pack has an odd count.
"""

import math
import operator
from functools import partial, reduce

from llvmlite import ir
from numba import types
from numba.core import cgutils, config
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from capsulate.ops.simd import LANES

VECTOR = ir.VectorType(ir.FloatType(), LANES)
_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
IN_A_REGISTER = 2 if "+avx512f" in _FEATURES else 1  # vectors
_FUSABLE = ("contract",)
_ROOT_OF_A_HALF = 0x3F3504F3  # its bits


class Pack(types.Type):
    def __init__(self, count):
        self.count = count
        self.in_a_register = 1 if count % 2 else IN_A_REGISTER
        self.register = ir.VectorType(ir.FloatType(), self.in_a_register * LANES)
        self.register_count = count // self.in_a_register
        super().__init__(name=f"Pack({count})")


@register_model(Pack)
class _PackModel(models.PrimitiveModel):
    def __init__(self, manager, pack):
        super().__init__(manager, pack, ir.ArrayType(pack.register, pack.register_count))


def constant(value, kind=VECTOR):
    return ir.Constant(kind, [value] * kind.count)


def integers_like(x, bits=32):
    """Return the type of as many integers as the register `x` has lanes."""
    return ir.VectorType(ir.IntType(bits), x.type.count)


def _shuffle(builder, x, y, order):
    order = list(order)
    return builder.shuffle_vector(x, y, ir.Constant(ir.VectorType(ir.IntType(32), len(order)), order))


def splat(builder, number):
    first = builder.insert_element(ir.Constant(VECTOR, ir.Undefined), number, ir.IntType(32)(0))
    return _shuffle(builder, first, first, [0] * LANES)


def _paired(builder, vectors):
    return [_shuffle(builder, x, y, range(2 * LANES)) for x, y in zip(vectors[::2], vectors[1::2], strict=True)]


def joined(builder, vectors):
    """Return the registers of a pack of these vectors."""
    return _paired(builder, vectors) if Pack(len(vectors)).in_a_register == 2 else vectors


def separated(builder, registers):
    """Return the vectors that these registers hold."""
    if registers[0].type == VECTOR:
        return registers
    return [_shuffle(builder, x, x, range(first, first + LANES)) for x in registers for first in (0, LANES)]


def _repeated(builder, vector, pack):
    """Return the registers of a pack whose vectors are all this one."""
    register = _shuffle(builder, vector, vector, [*range(LANES)] * pack.in_a_register)
    return [register] * pack.register_count


def registers_of(context, builder, kind, value, pack=None):
    """Return a pack or a number as a list of registers. A number or a single register is repeated to fill `pack`."""
    if isinstance(kind, Pack):
        registers = cgutils.unpack_tuple(builder, value, kind.register_count)
    else:
        registers = [splat(builder, context.cast(builder, value, kind, types.float32))]
    if pack is None or len(registers) > 1:
        return registers
    return _repeated(builder, registers[0], pack) if registers[0].type == VECTOR else registers * pack.register_count


def _on_registers(function):
    """Lift `function(builder, *lists of registers) -> list of registers` to a Numba code generator."""

    def emit(context, builder, signature, values):
        lists = [registers_of(context, builder, *pair) for pair in zip(signature.args, values, strict=True)]
        return cgutils.pack_array(builder, function(builder, *lists))

    return emit


def _on_each_register(function):
    return _on_registers(lambda builder, xs: [function(builder, x) for x in xs])


def _on_vectors(function):
    """Lift `function(builder, list of vectors) -> list of vectors` in the same way."""
    return _on_registers(lambda builder, xs: joined(builder, function(builder, separated(builder, xs))))


def _elementwise(function, *names):
    """Define the binary functions `names` on packs."""

    def result(x, y):
        counts = {kind.count for kind in (x, y) if isinstance(kind, Pack)}
        if (
            counts
            and len(counts - {1, IN_A_REGISTER}) <= 1
            and all(isinstance(kind, (Pack, types.Number)) for kind in (x, y))
        ):
            return Pack(max(counts))

    def emit(context, builder, signature, values):
        operands = zip(signature.args, values, strict=True)
        xs, ys = (registers_of(context, builder, kind, value, signature.return_type) for kind, value in operands)
        return cgutils.pack_array(builder, [function(builder, x, y) for x, y in zip(xs, ys, strict=True)])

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


def where_positive(x, y):
    """Return y in the lanes where x is above 0, and 0 in the others. Only compiled code can call it."""
    raise NotImplementedError


def _where_positive(builder, x, y):
    zero = constant(0.0, x.type)
    return builder.select(builder.fcmp_ordered(">", x, zero), y, zero)


_elementwise(_where_positive, where_positive)
_elementwise(_add, operator.add, operator.iadd)
_elementwise(_multiply, operator.mul, operator.imul)
_elementwise(lambda builder, x, y: builder.fsub(x, y, flags=_FUSABLE), operator.sub, operator.isub)
_elementwise(lambda builder, x, y: builder.fdiv(x, y), operator.truediv)
_elementwise(_larger, maximum)


@intrinsic(prefer_literal=True)
def zeros(_, count):
    pack = Pack(count.literal_value)

    def emit(context, builder, signature, values):
        return cgutils.pack_array(builder, [constant(0.0, pack.register)] * pack.register_count)

    return pack(count), emit


@intrinsic
def outer(_, x, y):
    """Return every vector of x times every vector of y, with y running fastest. y fills whole registers."""

    def products(builder, xs, ys):
        rows = [zip(_repeated(builder, vector, y), ys, strict=True) for vector in separated(builder, xs)]
        return [_multiply(builder, *factors) for row in rows for factors in row]

    return (Pack(x.count * y.count)(x, y), _on_registers(products)) if y.count % IN_A_REGISTER == 0 else None


@intrinsic
def times_each(_, x, y):
    """Return every register of x times every register of y, with y running fastest."""
    products = _on_registers(lambda builder, xs, ys: [_multiply(builder, x, y) for x in xs for y in ys])
    return Pack(x.count * y.register_count)(x, y), products


@intrinsic
def fold_each(_, x):
    """Return, for each register, the sum of its vectors."""

    def sums(builder, registers):
        if x.in_a_register == 1:
            return registers
        first_vectors = [*range(LANES), *range(2 * LANES, 3 * LANES)]
        orders = first_vectors, [lane + LANES for lane in first_vectors]
        return [_add(builder, *pair) for pair in zip(*_deal(builder, registers, orders), strict=True)]

    return Pack(x.register_count)(x), _on_registers(sums)


def _across_vectors(combine):
    def combined(builder, registers):
        register = reduce(partial(combine, builder), registers)
        return [reduce(partial(combine, builder), separated(builder, [register]))]

    return intrinsic(lambda _, x: (Pack(1)(x), _on_registers(combined)))


fold = _across_vectors(_add)  # the sum of a pack's vectors
fold_maximum = _across_vectors(_larger)


@intrinsic
def fold_like(_, x, like):
    """Return the sum of a pack's elements, each of which is as long as `like`: a vector, or a register."""

    def total(builder, registers, _):
        register = reduce(partial(_add, builder), registers)
        return [register if like.count > 1 else reduce(partial(_add, builder), separated(builder, [register]))]

    return like(x, like), _on_registers(total)


@intrinsic
def zeros_like(_, x):
    return x(x), _on_each_register(lambda builder, x: constant(0.0, x.type))


def _across_lanes(combine):
    def butterfly(builder, x):
        for step in 4, 2, 1:
            x = combine(builder, x, _shuffle(builder, x, x, (lane ^ step for lane in range(x.type.count))))
        return x

    return intrinsic(lambda _, x: (x(x), _on_each_register(butterfly)))


lane_sum = _across_lanes(_add)  # each vector's sum, in all of its lanes
lane_max = _across_lanes(_larger)


@intrinsic
def from_integers(_, x):
    """Return the values of a pack that was loaded from 32-bit integers."""
    return x(x), _on_each_register(lambda builder, x: builder.sitofp(builder.bitcast(x, integers_like(x)), x.type))


def _powers_of_two(below):
    return [2**power for power in range(below.bit_length() - 1)]


@intrinsic
def hadamard(_, x):
    """Multiply a pack of eight, as a row of 64 numbers, by the Hadamard matrix of ones and minus ones."""

    def butterflies(builder, registers):
        lanes = range(registers[0].type.count)
        for step in _powers_of_two(len(lanes)):
            signs = ir.Constant(registers[0].type, [-1.0 if lane & step else 1.0 for lane in lanes])
            partners = [_shuffle(builder, x, x, (lane ^ step for lane in lanes)) for x in registers]
            pairs = zip(registers, partners, strict=True)
            registers = [_add(builder, _multiply(builder, x, signs), partner) for x, partner in pairs]
        for step in _powers_of_two(len(registers)):
            registers = [
                builder.fsub(registers[index - step], x) if index & step else builder.fadd(x, registers[index + step])
                for index, x in enumerate(registers)
            ]
        return registers

    return Pack(LANES)(Pack(LANES)), _on_registers(butterflies)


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

    return Pack(LANES)(Pack(LANES)), _on_vectors(rounds)


def _on_pairs(orders):
    """Return the orders that shuffle two pairs of vectors as `orders` shuffle two vectors."""
    return [[lane + lane // LANES * LANES + half for half in (0, LANES) for lane in order] for order in orders]


@intrinsic
def sum_each(_, x):
    """Return one vector whose lane i is the sum of vector i of a pack of eight."""

    def halved(builder, registers, *rounds):
        # Never neighbouring lanes: LLVM would emit horizontal adds, which are far slower.
        for orders in rounds:
            registers = [_add(builder, x, y) for x, y in zip(*_deal(builder, registers, orders), strict=True)]
        return registers

    def rounds(builder, registers):
        if IN_A_REGISTER == 1:
            return halved(builder, registers, _WOVEN, _COUPLES, _HALVES)
        [quarters] = halved(builder, registers, _on_pairs(_WOVEN), _on_pairs(_COUPLES))
        # Two of its quarters hold the halves of the even vectors' sums, and two those of the odd ones.
        first_halves = [lane // 2 + lane % 2 * LANES for lane in range(LANES)]
        halves = (_shuffle(builder, quarters, quarters, (lane + half for lane in first_halves)) for half in (0, 4))
        return [_add(builder, *halves)]

    return Pack(1)(Pack(LANES)), _on_registers(rounds)


def _exp(builder, x):
    floats, integers = partial(constant, kind=x.type), partial(constant, kind=integers_like(x))
    power = builder.fmul(x, floats(1 / math.log(2)))
    # Adding 1.5 × 2²³ rounds to a whole number, and leaves that number in the low bits.
    magic = floats(1.5 * 2**23 + 127)
    rounded = builder.fadd(power, magic)
    rest = builder.fsub(power, builder.fsub(rounded, magic))
    series = floats(math.log(2) ** 6 / math.factorial(6))
    for order in reversed(range(6)):
        series = _add(builder, _multiply(builder, series, rest), floats(math.log(2) ** order / math.factorial(order)))
    scale = builder.shl(builder.bitcast(rounded, integers_like(x)), integers(23))
    value = builder.fmul(series, builder.bitcast(scale, x.type))
    return builder.select(builder.fcmp_ordered("<", x, floats(-50.0)), floats(0.0), value)


@intrinsic
def exp(_, x):
    """Return e**x for x <= 0. Below −50 it is 0, so that products stay clear of slow denormals."""
    return x(x), _on_each_register(_exp)


def _log(builder, x):
    floats, integers = partial(constant, kind=x.type), partial(constant, kind=integers_like(x))
    # x = 2**power × rest, with the rest between √½ and √2. Its logarithm is 2 artanh of `ratio`.
    bits = builder.bitcast(x, integers_like(x))
    power = builder.ashr(builder.sub(bits, integers(_ROOT_OF_A_HALF)), integers(23))
    rest = builder.bitcast(builder.sub(bits, builder.shl(power, integers(23))), x.type)
    ratio = builder.fdiv(builder.fsub(rest, floats(1.0)), builder.fadd(rest, floats(1.0)))
    square, series = builder.fmul(ratio, ratio), floats(2 / 9)
    for order in 7, 5, 3, 1:
        series = _add(builder, _multiply(builder, series, square), floats(2 / order))
    whole = _add(builder, _multiply(builder, builder.sitofp(power, x.type), floats(math.log(2))), builder.fsub(x, x))
    return _add(builder, _multiply(builder, series, ratio), whole)


@intrinsic
def log(_, x):
    """Return log x for x above 1e-38. Infinity and NaN give NaN, so that a run which diverges is seen to."""
    return x(x), _on_each_register(_log)

"""Vectors of fp32 and raw pointers for numba, as LLVM IR that compiles to whatever the processor has.

A pointer's element type says how it is stored: `uint16` holds bfloat16 and `int16` holds float16, since numba has
neither. Loads widen to fp32 and stores round from it, so one kernel source serves all three formats. The
codes of quantised weights can only be loaded: `boolean` holds float8, and `int8` and `uint8` are themselves.
Vectors take `+ - * /` with each other and with scalars, and `a * b + c` becomes one fused instruction.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from zoo.kernels.cpu.compiler import inline
from zoo.kernels.cpu.frontend import define, intrinsic
from zoo.kernels.cpu.processor import has

type_of_bfloat16, type_of_float16 = types.uint16, types.int16
type_of_float8 = types.boolean

# Numba values have no Python classes. These names are for the reader.
Pointer = Any
Floats = Any

_F32, _I16, _I32, _I64 = ir.FloatType(), ir.IntType(16), ir.IntType(32), ir.IntType(64)

FUSED = ("contract",)  # The flag that lets a product and a sum become one instruction.

# Without these instructions LLVM would call library functions that numba does not link.
_CONVERTS_HALVES = has("f16c") or not has("sse2")

LANES = 16 if has("avx512f") else 8 if has("avx") else 4  # floats in a register
REGISTERS = 16 if has("sse2") and not has("avx512f") else 32
WIDE = LANES * REGISTERS // 8  # as wide as a tile of six rows can be without spilling


class Vector(types.Type):
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"Vector{lanes}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(_F32, vector.lanes))


def _all(element: ir.Type, lanes: int, value: Any) -> ir.Constant:
    return ir.Constant(ir.VectorType(element, lanes), [value] * lanes)


def repeat(builder: Any, scalar: Any, lanes: int) -> Any:
    first = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, lanes), None), scalar, _I32(0))
    return builder.shuffle_vector(first, first, _all(_I32, lanes, 0))


def pick(builder: Any, a: Any, b: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(_I32, len(lanes)), lanes))


def join(builder: Any, parts: list[Any], lanes: int) -> list[Any]:
    """Vectors of at least so many lanes, each made of adjacent parts."""
    while parts[0].type.count < lanes:
        both = list(range(2 * parts[0].type.count))
        parts = [pick(builder, early, late, both) for early, late in zip(parts[::2], parts[1::2], strict=True)]
    return parts


def call(builder: Any, name: str, result: ir.Type, *args: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def vector_at(builder: Any, pointer: Any, index: int, kind: ir.Type) -> Any:
    """The address of element `index`, if `pointer` pointed at elements of this kind."""
    return builder.gep(builder.bitcast(pointer, kind.as_pointer()), [_I32(index)])


def pinned(builder: Any, value: Any) -> Any:
    """The same pointer or register of floats. The optimiser can neither see through this nor move it past another."""
    register = "r" if not isinstance(value.type, ir.VectorType) else "v" if has("sse2") else "w"
    return builder.asm(ir.FunctionType(value.type, [value.type]), "", f"={register},0", [value], side_effect=True)


def look_up(builder: Any, table: Sequence[int], indices: Any) -> Any:
    """Of a constant table of 16, the entry at each lane's index, as floats."""
    floats = ir.VectorType(_F32, LANES)
    entries = [float(entry) for entry in table]
    if has("avx512f"):
        return call(builder, "llvm.x86.avx512.permvar.sf.512", floats, ir.Constant(floats, entries), indices)
    if has("avx2"):
        early, late = (
            call(builder, "llvm.x86.avx2.permps", floats, ir.Constant(floats, half), indices)
            for half in (entries[:8], entries[8:])
        )
        return builder.select(builder.icmp_signed("<", indices, _all(_I32, LANES, 8)), early, late)
    whole, result = ir.Constant(ir.VectorType(_F32, len(entries)), entries), ir.Constant(floats, None)
    for lane in map(_I32, range(LANES)):
        entry = builder.extract_element(whole, builder.extract_element(indices, lane))
        result = builder.insert_element(result, entry, lane)
    return result


def widen(builder: Any, raw: Any, stored: types.Type) -> Any:
    lanes = raw.type.count
    floats = ir.VectorType(_F32, lanes)
    if stored == type_of_bfloat16:
        return builder.bitcast(
            builder.shl(builder.zext(raw, ir.VectorType(_I32, lanes)), _all(_I32, lanes, 16)), floats
        )
    if stored == type_of_float16 and not _CONVERTS_HALVES:
        return _widen_by_bits(builder, raw)
    if stored == type_of_float16:
        return builder.fpext(builder.bitcast(raw, ir.VectorType(ir.HalfType(), lanes)), floats)
    if stored == types.int8:
        return builder.sitofp(raw, floats)
    if stored == types.uint8:
        return builder.uitofp(raw, floats)
    if stored == type_of_float8:  # Its bits, moved up, are the value / 256 in float16, also when it is subnormal.
        shifted = builder.shl(builder.sext(raw, ir.VectorType(_I16, lanes)), _all(_I16, lanes, 7))
        halves = builder.and_(shifted, _all(_I16, lanes, ~0x4000))
        return builder.fmul(widen(builder, halves, type_of_float16), _all(_F32, lanes, 256.0))
    return raw


def _widen_by_bits(builder: Any, halves: Any) -> Any:
    """The exponent and fraction, moved up, are the value / 2^112, also when it is subnormal."""
    lanes = halves.type.count
    words, floats, word = ir.VectorType(_I32, lanes), ir.VectorType(_F32, lanes), functools.partial(_all, _I32, lanes)
    bits = builder.zext(halves, words)
    moved = builder.shl(builder.and_(bits, word(0x7FFF)), word(13))
    finite = builder.bitcast(builder.fmul(builder.bitcast(moved, floats), _all(_F32, lanes, 2.0**112)), words)
    special = builder.icmp_unsigned(">=", moved, word(0x7C00 << 13))
    size = builder.select(special, builder.or_(moved, word(0x7F800000)), finite)
    return builder.bitcast(builder.or_(size, builder.shl(builder.and_(bits, word(0x8000)), word(16))), floats)


def _narrow_by_bits(builder: Any, value: Any) -> Any:
    """To the nearest, ties to even. Adding 0.5 rounds a subnormal one into the low bits."""
    lanes = value.type.count
    words, word = ir.VectorType(_I32, lanes), functools.partial(_all, _I32, lanes)
    bits = builder.bitcast(value, words)
    size = builder.and_(bits, word(0x7FFFFFFF))
    odd = builder.and_(builder.lshr(size, word(13)), word(1))
    result = builder.lshr(builder.add(builder.add(size, odd), word(0xFFF - (112 << 23))), word(13))
    tiny = builder.bitcast(builder.fadd(builder.bitcast(size, value.type), _all(_F32, lanes, 0.5)), words)
    result = builder.select(builder.icmp_unsigned("<", size, word(113 << 23)), builder.and_(tiny, word(0xFFFF)), result)
    for least, special in ((143 << 23, 0x7C00), (0x7F800001, 0x7E00)):
        result = builder.select(builder.icmp_unsigned(">=", size, word(least)), word(special), result)
    sign = builder.and_(builder.lshr(bits, word(16)), word(0x8000))
    return builder.trunc(builder.or_(result, sign), ir.VectorType(_I16, lanes))


@intrinsic
def load_nibbles(pointer: Any, offset: Any) -> Any:
    """The signed 4-bit integers from the `offset`-th on, two in a byte, the first in the low bits. None is masked."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = builder.gep(args[0], [builder.ashr(args[1], _I64(1))])
        kind = ir.VectorType(_I32 if LANES >= 8 else _I16, max(1, LANES // 8))
        words = builder.load(builder.bitcast(address, kind.as_pointer()), align=1)
        # Each lane takes its word, and shifts its own four bits to the top and back.
        by_lane = pick(builder, words, words, [lane // 8 for lane in range(LANES)])
        spread = builder.zext(by_lane, ir.VectorType(_I32, LANES))
        top = builder.shl(spread, ir.Constant(spread.type, [28 - lane % 8 * 4 for lane in range(LANES)]))
        return builder.sitofp(builder.ashr(top, _all(_I32, LANES, 28)), ir.VectorType(_F32, LANES))

    return Vector(LANES)(pointer, types.int64), emit


def _narrow(builder: Any, value: Any, stored: types.Type) -> Any:
    lanes = value.type.count
    halves = ir.VectorType(_I16, lanes)
    if stored == type_of_bfloat16:
        bits, sixteen = builder.bitcast(value, ir.VectorType(_I32, lanes)), _all(_I32, lanes, 16)
        odd = builder.and_(builder.lshr(bits, sixteen), _all(_I32, lanes, 1))
        nearest_even = builder.lshr(builder.add(builder.add(bits, odd), _all(_I32, lanes, 0x7FFF)), sixteen)
        is_nan = builder.fcmp_unordered("uno", value, value)
        return builder.select(is_nan, _all(_I16, lanes, 0x7FC0), builder.trunc(nearest_even, halves))
    if stored == type_of_float16 and not _CONVERTS_HALVES:
        return _narrow_by_bits(builder, value)
    if stored == type_of_float16:
        return builder.bitcast(builder.fptrunc(value, ir.VectorType(ir.HalfType(), lanes)), halves)
    return value


def _access(builder: Any, pointer: Any, count: Any, lanes: int) -> tuple[Any, Any, Any, str]:
    """A pointer to a whole vector, whether `count` fills it, the mask if not, and the masked intrinsics' suffix."""
    element = pointer.type.pointee
    address = builder.bitcast(pointer, ir.VectorType(element, lanes).as_pointer())
    order = ir.Constant(ir.VectorType(_I32, lanes), list(range(lanes)))
    mask = builder.icmp_signed("<", order, repeat(builder, builder.trunc(count, _I32), lanes))
    suffix = f"v{lanes}{'f32' if element == _F32 else element}.p0"
    return address, builder.icmp_signed(">=", count, _I64(lanes)), mask, suffix


def _read(builder: Any, pointer: Any, count: Any, stored: types.Type, lanes: int) -> Any:
    address, full, mask, suffix = _access(builder, pointer, count, lanes)
    kind = address.type.pointee
    raw = cgutils.alloca_once(builder, kind)
    with builder.if_else(full, likely=True) as (whole, part):
        with whole:
            builder.store(builder.load(address, align=1), raw)
        with part:
            zeros = ir.Constant(kind, None)
            builder.store(call(builder, f"llvm.masked.load.{suffix}", kind, address, _I32(1), mask, zeros), raw)
    return widen(builder, builder.load(raw), stored)


def _loader(lanes: int) -> Callable[..., Floats]:
    @intrinsic
    def load(pointer: Any, offset: Any, count: Any) -> Any:
        """The first `count` values at `pointer + offset`, at most a vector's worth. Other lanes are 0."""

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return _read(builder, builder.gep(args[0], [args[1]]), args[2], pointer.dtype, lanes)

        return Vector(lanes)(pointer, types.int64, types.int64), emit

    return load


def _filler(lanes: int) -> Callable[..., Floats]:
    @intrinsic
    def fill(value: Any) -> Any:
        """`value` in every lane."""
        return Vector(lanes)(types.float32), lambda context, builder, signature, args: repeat(builder, args[0], lanes)

    return fill


load, load_wide = _loader(LANES), _loader(WIDE)
fill, fill_wide = _filler(LANES), _filler(WIDE)


@intrinsic
def splat(pointer: Any, offset: Any) -> Any:
    """The one value at `pointer + offset` in every lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return widen(builder, repeat(builder, builder.load(builder.gep(args[0], [args[1]])), LANES), pointer.dtype)

    return Vector(LANES)(pointer, types.int64), emit


@intrinsic
def scalar(pointer: Any, offset: Any) -> Any:
    """The one value at `pointer + offset`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        raw = repeat(builder, builder.load(builder.gep(args[0], [args[1]])), 1)
        return builder.extract_element(widen(builder, raw, pointer.dtype), _I32(0))

    return types.float32(pointer, types.int64), emit


@intrinsic
def store(pointer: Any, offset: Any, vector: Any, count: Any) -> Any:
    """Write the first `count` lanes, or all if there are fewer, at `pointer + offset`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address, full, mask, suffix = _access(builder, builder.gep(args[0], [args[1]]), args[3], vector.lanes)
        raw = _narrow(builder, args[2], pointer.dtype)
        with builder.if_else(full, likely=True) as (whole, part):
            with whole:
                builder.store(raw, address, align=1)
            with part:
                call(builder, f"llvm.masked.store.{suffix}", ir.VoidType(), raw, address, _I32(1), mask)

    return types.void(pointer, types.int64, vector, types.int64), emit


@intrinsic
def transpose(source: Any, source_stride: Any, rows: Any, columns: Any, target: Any, target_stride: Any) -> Any:
    """Write a LANES x LANES square, transposed. Only `rows` x `columns` of it are read; the rest is 0."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        square = []
        for row in map(_I64, range(LANES)):
            count = builder.select(builder.icmp_signed("<", row, args[2]), args[3], _I64(0))
            square.append(_read(builder, builder.gep(args[0], [builder.mul(row, args[1])]), count, source.dtype, LANES))
        # Interleaving row i with row i + LANES / 2, log2(LANES) times over, is a transpose.
        half = LANES // 2
        zips = [[start + lane // 2 + lane % 2 * LANES for lane in range(LANES)] for start in (0, half)]
        for _ in range(LANES.bit_length() - 1):
            square = [pick(builder, square[i], square[i + half], lanes) for i in range(half) for lanes in zips]
        for index, vector in enumerate(square):
            address = builder.gep(args[4], [builder.mul(_I64(index), args[5])])
            builder.store(vector, builder.bitcast(address, vector.type.as_pointer()), align=1)

    return types.void(source, types.int64, types.int64, types.int64, target, types.int64), emit


def _lanewise(operation: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
    """Type and emit `operation` over vectors, with scalar operands repeated in every lane."""
    vector = next(kind for kind in operands if isinstance(kind, Vector))

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return operation(builder, *(repeat(builder, arg, vector.lanes) if arg.type == _F32 else arg for arg in args))

    return vector(*(kind if isinstance(kind, Vector) else types.float32 for kind in operands)), emit


def _define_operator(instruction: str, *functions: Any) -> None:
    def definition(*operands: Any) -> Any:
        if not any(isinstance(kind, Vector) for kind in operands):
            return None
        return _lanewise(lambda builder, x, y: getattr(builder, instruction)(x, y, flags=FUSED), operands)

    for function in functions:
        for operands in ((Vector, Vector), (Vector, types.float32), (types.float32, Vector)):
            define(function, definition, *operands)


_define_operator("fadd", operator.add, operator.iadd)
_define_operator("fsub", operator.sub)
_define_operator("fmul", operator.mul, operator.imul)
_define_operator("fdiv", operator.truediv)


@intrinsic
def if_less(a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """`then if a < b else otherwise`, lane by lane."""
    operands = (a, b, then, otherwise)
    return _lanewise(lambda builder, a, b, x, y: builder.select(builder.fcmp_ordered("<", a, b), x, y), operands)


def fold(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """One number from all lanes, by combining the two halves again and again."""
    while half := vector.type.count // 2:
        vector = combine(*(pick(builder, vector, vector, list(range(start, start + half))) for start in (0, half)))
    return builder.extract_element(vector, _I32(0))


def _reducer(combine: Callable[..., Any]) -> Callable[..., float]:
    @intrinsic
    def reduce(vector: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return fold(builder, args[0], functools.partial(combine, builder))

        return types.float32(vector), emit

    return reduce


total = _reducer(lambda builder, a, b: builder.fadd(a, b))
largest = _reducer(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), b, a))


@intrinsic
def store_totals(target: Any, vectors: Any) -> Any:
    """Write the total of each of a tuple of vectors. Their number is a power of two, and they share the shuffles."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def add_neighbours(a: Any, b: Any, count: int) -> Any:
            return builder.fadd(*(pick(builder, a, b, list(range(start, count, 2))) for start in (0, 1)))

        sums = cgutils.unpack_tuple(builder, args[1])
        for _ in range(LANES.bit_length() - 1):
            lanes = sums[0].type.count
            pairs = zip(sums[::2], sums[1::2], strict=False)
            sums = [add_neighbours(a, b, 2 * lanes) for a, b in pairs] or [add_neighbours(sums[0], sums[0], lanes)]
        for index, vector in enumerate(sums):
            builder.store(vector, vector_at(builder, args[0], index, vector.type), align=1)

    return types.void(target, vectors), emit


@intrinsic
def _low_bits_as_exponent(vector: Any) -> Any:
    def shift(builder: Any, value: Any) -> Any:
        bits = builder.bitcast(value, ir.VectorType(_I32, vector.lanes))
        return builder.bitcast(builder.shl(bits, _all(_I32, vector.lanes, 23)), value.type)

    return _lanewise(shift, (vector,))


ROUNDER = 1.5 * 2**23  # Adding it rounds a float to an integer, held in its low bits.
_BIASED_ROUNDER = ROUNDER + 127  # With the exponent's bias.


@inline
def exp(x: Floats) -> Floats:
    """e^x as 2^n e^r with |r| <= ln(2) / 2. Saturates above 88; gives 0 below -80, which keeps denormals out."""
    capped = if_less(88.0, x, 88.0, x)
    rounded = capped * 1.4426950408889634 + _BIASED_ROUNDER
    n = rounded - _BIASED_ROUNDER
    r = capped - n * 0.693359375 + n * 2.1219444005469057e-4  # ln(2) in two parts, the first exact in 9 bits
    series = 1.0 + r * (1.0 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720 + r * (1 / 5040)))))))
    return if_less(x, -80.0, 0.0, series * _low_bits_as_exponent(rounded))


@inline
def sigmoid(x: Floats) -> Floats:
    return 1.0 / (1.0 + exp(0.0 - x))


@inline
def gate_values(gate: Floats, up: Floats) -> Floats:
    """silu(gate) * up."""
    return gate * sigmoid(gate) * up


@intrinsic
def pointer_to(address: Any, like: Any) -> Any:
    """`address` as a pointer of the same type as `like`."""
    return like(types.int64, like), lambda context, builder, signature, args: builder.inttoptr(args[0], args[1].type)


@intrinsic
def at(pointer: Any, offset: Any) -> Any:
    """`pointer + offset`, in elements."""
    return pointer(pointer, types.int64), lambda context, builder, signature, args: builder.gep(args[0], [args[1]])


@intrinsic
def given(pointer: Any) -> Any:
    """False for the pointer that stands for `None`."""
    return types.boolean(pointer), lambda context, builder, signature, args: cgutils.is_not_null(builder, args[0])


@intrinsic
def address(pointer: Any) -> Any:
    return types.int64(pointer), lambda context, builder, signature, args: builder.ptrtoint(args[0], _I64)


def emit_prefetch(builder: Any, pointer: Any) -> None:
    call(
        builder,
        "llvm.prefetch.p0",
        ir.VoidType(),
        builder.bitcast(pointer, cgutils.voidptr_t),
        _I32(0),
        _I32(3),
        _I32(1),
    )


@intrinsic
def prefetch(pointer: Any, offset: Any) -> Any:
    """Ask for the cache line at `pointer + offset`. The address need not be valid."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit_prefetch(builder, builder.gep(args[0], [args[1]]))

    return types.void(pointer, types.int64), emit


@intrinsic
def copy_bytes(target: Any, source: Any, count: Any, padded_count: Any) -> Any:
    """Copy `count` bytes between two addresses, and add zeros up to `padded_count`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        to, start = (builder.inttoptr(number, cgutils.voidptr_t) for number in args[:2])
        cgutils.memset(builder, to, args[3], 0)
        cgutils.raw_memcpy(builder, to, start, args[2], 1)

    return types.void(*[types.int64] * 4), emit


def _stack_memory(element: types.Type) -> Callable[..., Pointer]:
    def scratch(size: Any) -> Any:
        """A constant number of uninitialised elements on this thread's stack."""

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            memory = cgutils.alloca_once(builder, context.get_value_type(element), size=size.literal_value)
            memory.align = 64
            return memory

        return types.CPointer(element)(size), emit

    define(scratch, scratch, literal=True)
    return scratch


scratch, integer_scratch = _stack_memory(types.float32), _stack_memory(types.int64)

"""One row of inputs times rows of int4 weights, which is bound by arithmetic unless each code costs very little.

So codes are never converted: they are multiplied as bytes. Each lane holds a word of eight codes. The eight inputs
that meet them become integers of 22 bits with one factor, and each integer is cut into three digits that fit a byte.
That adds an error of about 3e-7 to a result. Two digits are a tenth faster, and would add 2e-5.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from zoo.kernels.cpu.simd import (
    LANES,
    Pointer,
    Vector,
    at,
    fill,
    if_less,
    inline,
    load,
    multiply_pairs,
    prefetch,
    scratch,
    store,
    total,
    transpose,
    widen,
)
from zoo.kernels.quantized import GROUP

_RUN, _DEEPEST = 8 * LANES, 1 << 15  # The columns of one vector of words, and of the longest row.
_BYTES, _SCALES, _SQUARE = _RUN // 2, _RUN // GROUP, LANES * max(8, LANES)
_DIGITS, _DIGIT_BITS = 3, 7  # The last has the sign too.
_LARGEST, _TINY = 2.0 ** (_DIGITS * _DIGIT_BITS) - 1, 1e-25
# A run's inputs become eight vectors: each digit of the even and of the odd columns, an excess, and the factors.
_EXCESS, _FACTORS = 2 * _DIGITS, (2 * _DIGITS + 1) * LANES
_I32 = ir.IntType(32)
_AS_BYTES, _AS_HALVES, _AS_WORDS = (ir.VectorType(ir.IntType(bits), LANES * 32 // bits) for bits in (8, 16, 32))
_AS_FLOATS = ir.VectorType(ir.FloatType(), LANES)


def _vector(builder: Any, pointer: Any, index: int, kind: ir.VectorType) -> Any:
    return builder.gep(builder.bitcast(pointer, kind.as_pointer()), [_I32(index)])


@intrinsic
def _write_digits(_: Any, columns: Any, inverses: Any, target: Any) -> Any:
    """Of eight vectors of inputs, times `inverses`. Codes are read 8 too large, so the excess is 8 times their sum."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        rounder = _AS_FLOATS(1.5 * 2**23)  # Adding it leaves the nearest integer in the low bits.
        vectors = [_AS_WORDS(0)] * (_EXCESS + 1)
        for column in range(8):
            scaled = builder.fmul(builder.load(_vector(builder, args[0], column, _AS_FLOATS)), args[1])
            whole = builder.sub(*(builder.bitcast(x, _AS_WORDS) for x in (builder.fadd(scaled, rounder), rounder)))
            vectors[_EXCESS] = builder.add(vectors[_EXCESS], builder.mul(whole, _AS_WORDS(8)))
            for place in range(_DIGITS):
                mask = 255 if place == _DIGITS - 1 else (1 << _DIGIT_BITS) - 1
                digit = builder.and_(builder.lshr(whole, _AS_WORDS(place * _DIGIT_BITS)), _AS_WORDS(mask))
                index = 2 * place + column % 2
                vectors[index] = builder.or_(vectors[index], builder.shl(digit, _AS_WORDS(column // 2 * 8)))
        for index, vector in enumerate(vectors):
            builder.store(vector, _vector(builder, args[2], index, _AS_WORDS))

    return types.void(columns, inverses, target), emit


@intrinsic
def _products(_: Any, words: Any, digits: Any) -> Any:
    """For each of LANES words, the sum of its codes times their integers."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        raised = builder.xor(builder.load(_vector(builder, args[0], 0, _AS_HALVES), align=1), _AS_HALVES(0x8888))
        codes = [
            builder.bitcast(builder.and_(builder.lshr(raised, _AS_HALVES(shift)), _AS_HALVES(0x0F0F)), _AS_BYTES)
            for shift in (0, 4)
        ]
        sums = builder.sub(_AS_WORDS(0), builder.load(_vector(builder, args[1], _EXCESS, _AS_WORDS)))
        for place in range(_DIGITS):
            even, odd = (
                multiply_pairs(builder, own, builder.load(_vector(builder, args[1], 2 * place + index, _AS_BYTES)))
                for index, own in enumerate(codes)
            )
            worth = _AS_HALVES(1 << place * _DIGIT_BITS)
            sums = builder.add(sums, multiply_pairs(builder, builder.add(even, odd), worth))
        return builder.sitofp(sums, _AS_FLOATS)

    return Vector(LANES)(words, digits), emit


@intrinsic
def _scales(_: Any, pointer: Any) -> Any:
    """The scale of each word's group."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.VectorType(args[0].type.pointee, _SCALES)
        raw = builder.load(builder.bitcast(args[0], kind.as_pointer()), align=1)
        order = ir.Constant(ir.VectorType(_I32, LANES), [lane * 8 // GROUP for lane in range(LANES)])
        return widen(builder, builder.shuffle_vector(raw, raw, order), pointer.dtype)

    return Vector(LANES)(pointer), emit


@inline
def suits(depth: int) -> bool:
    return depth % _RUN == 0 and depth <= _DEEPEST


@inline
def _arrange(x: Pointer, runs: int, arranged: Pointer) -> None:
    columns = scratch(_SQUARE)
    for run in range(runs):
        own, peaks, zeros = at(arranged, run * _RUN), fill(_TINY), fill(0.0)
        for column in range(0, 8, LANES):
            transpose(at(x, run * _RUN + column), 8, LANES, 8 - column, at(columns, column * LANES), LANES)
        for column in range(8):
            values = load(columns, column * LANES, LANES)
            sizes = if_less(values, 0.0 - values, 0.0 - values, values)
            peaks = if_less(peaks, sizes, sizes, peaks)
            zeros += values * 0.0  # An input that is not finite makes its factor NaN.
        _write_digits(columns, _LARGEST / peaks, own)
        store(own, _FACTORS, peaks / _LARGEST + zeros, LANES)


@inline
def dots(x: Pointer, values: Pointer, scales: Pointer, count: int, depth: int, sums: Pointer) -> None:
    """With `count` adjacent rows, of a depth that `suits`."""
    arranged, runs = scratch(_DEEPEST), depth // _RUN
    _arrange(x, runs, arranged)
    pitch, scale_pitch = runs * _BYTES, runs * _SCALES
    for n in range(0, count, 4):  # Four rows share each read of the digits.
        n0, n1, n2, n3 = n, min(n + 1, count - 1), min(n + 2, count - 1), min(n + 3, count - 1)
        r0 = r1 = r2 = r3 = fill(0.0)
        for run in range(runs):
            own, w, s = at(arranged, run * _RUN), at(values, run * _BYTES), at(scales, run * _SCALES)
            for line in range(0, 4 * _BYTES, 64):
                prefetch(values, n * pitch + 4 * run * _BYTES + line + max(4096, 8 * pitch))
            factors = load(own, _FACTORS, LANES)
            r0 += _products(at(w, n0 * pitch), own) * (factors * _scales(at(s, n0 * scale_pitch)))
            r1 += _products(at(w, n1 * pitch), own) * (factors * _scales(at(s, n1 * scale_pitch)))
            r2 += _products(at(w, n2 * pitch), own) * (factors * _scales(at(s, n2 * scale_pitch)))
            r3 += _products(at(w, n3 * pitch), own) * (factors * _scales(at(s, n3 * scale_pitch)))
        sums[n0], sums[n1], sums[n2], sums[n3] = total(r0), total(r1), total(r2), total(r3)

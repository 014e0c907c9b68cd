"""One row of inputs times rows of four-bit weights, which is bound by arithmetic unless each code costs very little.

So codes are never converted: they are multiplied as bytes. Each lane takes two words, which hold 16 codes. The inputs
that meet them become integers of 22 bits with one factor, and each integer is cut into three digits that fit a byte.
That adds an error of about 3e-7 to a result, and more if all 16 inputs are under 1e-25. An infinite one gives NaN.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types

from zoo.kernels.cpu.dot_products import BYTES, FLOATS, HALVES, WORDS, add_halves, multiply_bytes
from zoo.kernels.cpu.frontend import intrinsic
from zoo.kernels.cpu.matrix import read, row_of
from zoo.kernels.cpu.simd import (
    FUSED,
    LANES,
    ROUNDER,
    Pointer,
    Vector,
    at,
    fill,
    if_less,
    inline,
    load,
    pick,
    pinned,
    prefetch,
    scratch,
    store,
    total,
    transpose,
    vector_at,
    widen,
)
from zoo.kernels.cpu.tile import copy
from zoo.kernels.packing import ZERO_BITS, Beside, Packing

_SIGNED_GROUP = 32  # The columns of int4 that share a scale.
_COLUMNS, _DIGITS, _DIGIT_BITS = 16, 3, 7  # Of a lane. The last digit has the sign too.
_LARGEST, _TINY = 2.0 ** (_DIGITS * _DIGIT_BITS) - 1, 1e-25
_RUN, _DEEPEST = _COLUMNS * LANES, 1 << 15  # Columns at a time, and in all. Those that are left over go as floats.
_BYTES, _AHEAD = _RUN // 2, 2048
# Which 16 columns of a run each lane takes. In this order, no word has to leave its 128 bits of a register.
_ORDER = tuple(lane // 4 * 2 + lane % 2 + lane // 2 % 2 * LANES // 2 for lane in range(LANES))
# A run's inputs become vectors: four for each digit, one for the excess, and one of factors.
_EXCESS, _FACTORS = 4 * _DIGITS, (4 * _DIGITS + 1) * LANES


@intrinsic
def _write_digits(columns: Any, inverses: Any, target: Any) -> Any:
    """Of 16 vectors of inputs, times `inverses`. Codes are read 8 too large, so the excess is 8 times their sum."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        rounder = FLOATS(ROUNDER)
        vectors = [WORDS(0)] * (_EXCESS + 1)
        for column in range(_COLUMNS):
            scaled = builder.fmul(builder.load(vector_at(builder, args[0], column, FLOATS)), args[1])
            whole = builder.sub(*(builder.bitcast(x, WORDS) for x in (builder.fadd(scaled, rounder), rounder)))
            vectors[_EXCESS] = builder.add(vectors[_EXCESS], builder.mul(whole, WORDS(8)))
            word, byte, half = column // 8, column // 2 % 4, column % 2
            for place in range(_DIGITS):
                mask = 255 if place == _DIGITS - 1 else (1 << _DIGIT_BITS) - 1
                digit = builder.and_(builder.lshr(whole, WORDS(place * _DIGIT_BITS)), WORDS(mask))
                index = 4 * place + 2 * word + half
                vectors[index] = builder.or_(vectors[index], builder.shl(digit, WORDS(8 * byte)))
        for index, vector in enumerate(vectors):
            builder.store(vector, vector_at(builder, args[2], index, WORDS))

    return types.void(columns, inverses, target), emit


def _integer_sums(builder: Any, values: Any, digits: Any, signed: bool) -> tuple[Any, Any]:
    """For each lane of a run: the sum of its codes times their integers, and the excess.

    An unsigned code counts as 8 less than it is, which keeps the sums small.
    """
    # Hidden from the optimiser, which would keep the digits for the next row and run out of registers.
    hidden_digits = pinned(builder, digits)
    first, second = (builder.load(vector_at(builder, values, i, WORDS), align=1) for i in (0, 1))
    codes = []
    for word in (0, 1):
        words = builder.bitcast(pick(builder, first, second, [2 * lane + word for lane in _ORDER]), HALVES)
        raised = builder.xor(words, HALVES(0x8888)) if signed else words
        for half in (raised, builder.lshr(raised, HALVES(4))):
            codes.append(builder.bitcast(builder.and_(half, HALVES(0x0F0F)), BYTES))
    excess = builder.load(vector_at(builder, hidden_digits, _EXCESS, WORDS))
    sums = builder.sub(WORDS(0), excess)
    for place in range(_DIGITS):
        partial = HALVES(0)
        for index, nibbles in enumerate(codes, 4 * place):
            inputs = builder.load(vector_at(builder, hidden_digits, index, BYTES))
            partial = builder.add(partial, multiply_bytes(builder, nibbles, inputs))
        sums = builder.add(sums, add_halves(builder, partial, 1 << place * _DIGIT_BITS))
    return builder.sitofp(sums, FLOATS), builder.sitofp(excess, FLOATS)


def _run_products(packing: Packing | None) -> Any:
    """An intrinsic that gives each lane's products of one run, but for its inputs' factor."""
    group, per_group = (packing.group, packing.scales_per_block) if packing else (_SIGNED_GROUP, 1)

    @intrinsic
    def products(values: Any, scales: Any, digits: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            kind = ir.VectorType(args[1].type.pointee, max(1, _RUN // group) * per_group)
            stored = builder.load(vector_at(builder, args[1], 0, kind), align=1)

            def by_lane(index: int) -> Any:
                return pick(builder, stored, stored, [lane * _COLUMNS // group * per_group + index for lane in _ORDER])

            sums, excess = _integer_sums(builder, args[0], args[2], signed=packing is None)
            if packing:
                if packing.beside == Beside.SCALE_AND_ZERO:
                    zeros, step = widen(builder, by_lane(1), scales.dtype), 1.0
                else:
                    bits = builder.and_(builder.zext(by_lane(0), WORDS), WORDS((1 << ZERO_BITS) - 1))
                    zeros, step = builder.sitofp(bits, FLOATS), packing.zero_step
                share = builder.fadd(FLOATS(1), builder.fmul(zeros, FLOATS(-step / 8), flags=FUSED), flags=FUSED)
                sums = builder.fadd(sums, builder.fmul(excess, share, flags=FUSED), flags=FUSED)
            return builder.fmul(sums, widen(builder, by_lane(0), scales.dtype))

        return Vector(LANES)(values, scales, digits), emit

    return products


@inline
def _arrange(x: Pointer, target: Pointer) -> None:
    """One run."""
    by_lane, columns, peaks, zeros = scratch(_RUN), scratch(_RUN), fill(_TINY), fill(0.0)
    for lane in range(LANES):
        copy(at(x, _ORDER[lane] * _COLUMNS), at(by_lane, lane * _COLUMNS), _COLUMNS)
    for column in range(0, _COLUMNS, LANES):
        transpose(at(by_lane, column), _COLUMNS, LANES, LANES, at(columns, column * LANES), LANES)
    for column in range(_COLUMNS):
        values = load(columns, column * LANES, LANES)
        sizes = if_less(values, 0.0 - values, 0.0 - values, values)
        peaks = if_less(peaks, sizes, sizes, peaks)
        zeros += values * 0.0  # An input that is not finite makes its factor NaN.
    _write_digits(columns, _LARGEST / peaks, target)
    store(target, _FACTORS, peaks / _LARGEST + zeros, LANES)


def integer_product(packing: Packing | None) -> Callable[..., None]:
    """A decoder's `multiply_rows`, for a packing of plain nibbles, or with None for int4."""
    products = _run_products(packing)
    group_bits = (packing.group if packing else _SIGNED_GROUP).bit_length() - 1
    per_group = packing.scales_per_block if packing else 1

    def multiply_as_integers(
        x: Pointer, all_values: Pointer, all_scales: Pointer, first: int, count: int, depth: int, sums: Pointer
    ) -> None:
        """One row of inputs times the `count` rows of the weight from `first` on."""
        values, scales = row_of(all_values, all_scales, first, depth)
        arranged = scratch(_DEEPEST)
        runs = min(depth, _DEEPEST) // _RUN
        for run in range(runs):
            for line in range(0, 4 * _BYTES, 64):  # The first weights arrive meanwhile.
                prefetch(values, 4 * run * _BYTES + line)
            _arrange(at(x, run * _RUN), at(arranged, run * _RUN))
        for n0 in range(0, count, 2):  # One row's sums alone would leave the processor waiting.
            n1 = min(n0 + 1, count - 1)
            w0, w1 = row_of(values, scales, n0, depth), row_of(values, scales, n1, depth)
            r0 = r1 = fill(0.0)
            for k in range(runs * _RUN, depth, LANES):
                inputs = load(x, k, depth - k)
                r0, r1 = r0 + inputs * read(w0, k, depth - k), r1 + inputs * read(w1, k, depth - k)
            for run in range(runs):
                first_scale = (run * _RUN >> group_bits) * per_group
                for line in range(0, 2 * _BYTES, 64):
                    prefetch(w0[0], 2 * run * _BYTES + line + max(_AHEAD, depth))
                prefetch(w0[1], 2 * first_scale + _AHEAD // 8)
                digits = at(arranged, run * _RUN)
                factors = load(digits, _FACTORS, LANES)
                r0 += products(at(w0[0], run * _BYTES), at(w0[1], first_scale), digits) * factors
                r1 += products(at(w1[0], run * _BYTES), at(w1[1], first_scale), digits) * factors
            sums[n0], sums[n1] = total(r0), total(r1)

    return multiply_as_integers

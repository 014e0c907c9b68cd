"""One row of inputs times rows of int4 weights, which is bound by arithmetic unless each code costs very little.

A vector of words holds eight codes in each lane. Masking one place of it and converting gives LANES codes times
16^place, with no shift and no shuffle, so the inputs are put into that order and divided by that power beforehand.
The sums are as exact as those of any other format: the inputs are never rounded.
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
    inline,
    load,
    prefetch,
    repeat,
    scratch,
    store,
    total,
    transpose,
    widen,
)
from zoo.kernels.quantized import GROUP

_RUN, _DEEPEST = 8 * LANES, 1 << 15
_PITCH = _RUN + LANES  # After each run, one vector that takes away what its codes have too much.
_ARRANGED, _BYTES, _SCALES = _DEEPEST // _RUN * _PITCH + LANES * LANES, _RUN // 2, _RUN // GROUP
_I32 = ir.IntType(32)


@intrinsic
def _codes(_: Any, pointer: Any, place: Any) -> Any:
    """The code at `place` in each of LANES words, times 16^place. All but the last place come out 8 too large."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        words = builder.load(builder.bitcast(args[0], ir.VectorType(_I32, LANES).as_pointer()), align=1)
        # Hidden from the optimiser, which would flip the signs after each mask instead of once.
        signs = builder.asm(ir.FunctionType(_I32, [_I32]), "", "=r,0", [_I32(0x08888888)], side_effect=False)
        for attribute in ("readnone", "nounwind"):
            signs.attributes.add(attribute)
        mask = builder.shl(_I32(15), builder.shl(builder.trunc(args[1], _I32), _I32(2)))
        codes = builder.and_(builder.xor(words, repeat(builder, signs, LANES)), repeat(builder, mask, LANES))
        return builder.sitofp(codes, ir.VectorType(ir.FloatType(), LANES))

    return Vector(LANES)(pointer, types.int64), emit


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
    for run in range(runs):
        own, sums = at(arranged, run * _PITCH), fill(0.0)
        for place in range(0, 8, LANES):
            transpose(at(x, run * _RUN + place), 8, LANES, 8 - place, at(own, place * LANES), LANES)
        for place in range(8):
            values = load(own, place * LANES, LANES)
            store(own, place * LANES, values * (1.0 / (1 << 4 * place)), LANES)
            sums += values if place < 7 else fill(0.0)
        store(own, _RUN, sums * -8.0, LANES)


@inline
def dots(x: Pointer, values: Pointer, scales: Pointer, count: int, depth: int, sums: Pointer) -> None:
    """With `count` adjacent rows, of a depth that `suits`."""
    arranged, runs = scratch(_ARRANGED), depth // _RUN
    _arrange(x, runs, arranged)
    pitch, scale_pitch = runs * _BYTES, runs * _SCALES
    for n in range(0, count, 4):  # The chain of one row's sums alone would leave the processor waiting.
        n0, n1, n2, n3 = n, min(n + 1, count - 1), min(n + 2, count - 1), min(n + 3, count - 1)
        r0 = r1 = r2 = r3 = fill(0.0)
        for run in range(runs):
            own, w, s = at(arranged, run * _PITCH), at(values, run * _BYTES), at(scales, run * _SCALES)
            for line in range(0, 4 * _BYTES, 64):
                prefetch(values, n * pitch + 4 * run * _BYTES + line + max(4096, 8 * pitch))
            a0 = a1 = a2 = a3 = load(own, _RUN, LANES)
            for place in range(8):
                inputs = load(own, place * LANES, LANES)
                a0 += inputs * _codes(at(w, n0 * pitch), place)
                a1 += inputs * _codes(at(w, n1 * pitch), place)
                a2 += inputs * _codes(at(w, n2 * pitch), place)
                a3 += inputs * _codes(at(w, n3 * pitch), place)
            r0 += a0 * _scales(at(s, n0 * scale_pitch))
            r1 += a1 * _scales(at(s, n1 * scale_pitch))
            r2 += a2 * _scales(at(s, n2 * scale_pitch))
            r3 += a3 * _scales(at(s, n3 * scale_pitch))
        sums[n0], sums[n1], sums[n2], sums[n3] = total(r0), total(r1), total(r2), total(r3)

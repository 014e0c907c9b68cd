"""The inputs of a product in strips, [chunks, tokens, a chunk of one token], as floats or rounded to bytes.

Their dtype says which arithmetic follows: uint8 for integers, bfloat16 for the processor's products of it, or float32.
"""

import math
from typing import Any

import torch
from llvmlite import ir
from numba import types
from torch import Tensor

from zoo.kernels.cpu.compiler import inline_choice
from zoo.kernels.cpu.dot_products import HAS_BFLOAT16, LEAST_INPUT
from zoo.kernels.cpu.frontend import intrinsic
from zoo.kernels.cpu.launch import indices, kernel
from zoo.kernels.cpu.simd import (
    LANES,
    ROUNDER,
    Pointer,
    address,
    at,
    fold,
    given,
    inline,
    load,
    pick,
    pointer_to,
    repeat,
    store,
    vector_at,
    widen,
)
from zoo.kernels.cpu.strip_layout import CHUNK, FLOAT_INPUT_PITCH, INPUT_OFFSET, INPUT_SCALE, INPUT_WORDS, STEP, STEPS
from zoo.kernels.quantized import Matrix, format_of
from zoo.kernels.rounding import LARGEST_INPUT, LEAST_RANGE, rounds_inputs

_I8, _I32, _F32 = ir.IntType(8), ir.IntType(32), ir.FloatType()
_STEP_BYTES = 4 * INPUT_WORDS
_PITCHES = {torch.uint8: STEPS * _STEP_BYTES, torch.bfloat16: FLOAT_INPUT_PITCH, torch.float32: FLOAT_INPUT_PITCH}
_PAIRED_ORDER = [column // 8 * 8 + column % 4 * 2 + column // 4 % 2 for column in range(STEP)]
_CHUNKS_AT_A_TIME = 8

# The dtype of the inputs, and whether bytes are in the order of `Packing.has_paired_nibbles`.
Arithmetic = tuple[torch.dtype, bool]


def arithmetic_for(dtype: torch.dtype, weight: Matrix, round_for_bits: int) -> Arithmetic:
    """For activations of this dtype."""
    format = format_of(weight)
    if format and format.integer_packing and rounds_inputs(weight, round_for_bits):
        return torch.uint8, format.integer_packing.has_paired_nibbles
    is_bfloat16 = isinstance(weight, Tensor) and dtype == weight.dtype == torch.bfloat16
    return torch.bfloat16 if is_bfloat16 and HAS_BFLOAT16 else torch.float32, False


@intrinsic
def _round_step(source: Any, target: Any, paired: Any) -> Any:
    """The same roundings in the same order as `rounding.round_inputs`, so that both choose the same bytes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        words, floats = ir.VectorType(_I32, STEP), ir.VectorType(_F32, STEP)
        raw = builder.load(vector_at(builder, args[0], 0, ir.VectorType(args[0].type.pointee, STEP)), align=1)
        x = widen(builder, raw, source.dtype)
        least = fold(builder, x, lambda a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))
        greatest = fold(builder, x, lambda a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))
        span = builder.fsub(greatest, least)
        span = builder.select(builder.fcmp_ordered(">", span, _F32(LEAST_RANGE)), span, _F32(LEAST_RANGE))
        above = builder.fsub(x, repeat(builder, least, STEP))
        scaled = builder.fmul(above, repeat(builder, builder.fdiv(_F32(LARGEST_INPUT), span), STEP))
        rounded = builder.fadd(scaled, floats(ROUNDER))
        codes = builder.add(builder.bitcast(rounded, words), words(LEAST_INPUT))
        codes = builder.trunc(codes, ir.VectorType(_I8, STEP))
        codes = builder.select(args[2], pick(builder, codes, codes, _PAIRED_ORDER), codes)
        builder.store(codes, vector_at(builder, args[1], 0, codes.type), align=1)

        # These sums are exact, and NaN if an input is not finite, which then reaches the scale too.
        whole = builder.fsub(rounded, floats(ROUNDER))
        halves = (pick(builder, whole, whole, list(range(start, start + STEP // 2))) for start in (0, STEP // 2))
        early, late = (fold(builder, half, builder.fadd) for half in halves)
        total = builder.fadd(early, late)
        scale = builder.fadd(builder.fmul(span, _F32(1 / LARGEST_INPUT)), builder.fmul(total, _F32(0)))
        offset = builder.fsub(least, builder.fmul(scale, _F32(LEAST_INPUT))) if LEAST_INPUT else least
        sums = (
            builder.fadd(builder.fmul(scale, part), builder.fmul(least, _F32(count)))
            for part, count in ((total, STEP), (early, STEP // 2))
        )
        for word, value in enumerate((scale, offset, *sums), INPUT_SCALE):
            builder.store(value, vector_at(builder, args[1], word, _F32))

    return types.void(source, target, types.boolean), emit


def _round_chunk(source: Pointer, target: Pointer, columns: int, paired: int) -> None:
    for step in range(columns // STEP):
        _round_step(at(source, step * STEP), at(target, step * _STEP_BYTES), paired > 0)


def _copy_chunk(source: Pointer, target: Pointer, columns: int, paired: int) -> None:
    """Zeros fill the last step."""
    for i in range(0, (columns + STEP - 1) // STEP * STEP, LANES):
        store(target, i, load(source, i, columns - i), LANES)


_write_chunk = inline_choice(lambda source, target, *_: _round_chunk if target.dtype == types.uint8 else _copy_chunk)


@intrinsic
def input_pitch(inputs: Any) -> Any:
    """The elements of one token in one chunk."""
    pitch = _PITCHES[torch.uint8 if inputs.dtype == types.uint8 else torch.float32]
    return types.int64(inputs), lambda context, builder, signature, args: ir.IntType(64)(pitch)


@inline
def input_row(x: Pointer, sources: Pointer, row: int, depth: int) -> Pointer:
    return at(x, (sources[row] if given(sources) else row) * depth)


@kernel
def _arrange_inputs(
    program: int, x: Pointer, sources: Pointer, out: Pointer, tokens: int, depth: int, paired: int
) -> None:
    chunks = (depth + CHUNK - 1) // CHUNK
    token, part = divmod(program, (chunks + _CHUNKS_AT_A_TIME - 1) // _CHUNKS_AT_A_TIME)
    row = input_row(x, sources, token, depth)
    for chunk in range(part * _CHUNKS_AT_A_TIME, min(chunks, (part + 1) * _CHUNKS_AT_A_TIME)):
        target = at(out, (chunk * tokens + token) * input_pitch(out))
        _write_chunk(at(row, chunk * CHUNK), target, min(CHUNK, depth - chunk * CHUNK), paired)


def arrange_inputs(x: Tensor, arithmetic: Arithmetic, sources: Tensor | None = None) -> Tensor:
    """Of contiguous x [T, K], all rows, or those that int64 `sources` lists."""
    (dtype, paired), depth = arithmetic, x.shape[1]
    tokens, chunks = len(x if sources is None else sources), math.ceil(depth / CHUNK)
    out = x.new_empty(chunks, tokens, _PITCHES[dtype], dtype=dtype)
    programs = tokens * math.ceil(chunks / _CHUNKS_AT_A_TIME)
    _arrange_inputs[programs](x, indices(sources), out, tokens, depth, paired)
    return out


@kernel
def _restore(token: int, inputs: Pointer, out: Pointer, tokens: int, depth: int) -> None:
    for first in range(0, depth, STEP):
        step = at(inputs, ((first // CHUNK * tokens + token) * STEPS + first % CHUNK // STEP) * _STEP_BYTES)
        floats = pointer_to(address(step), out)
        for i in range(STEP):
            level = (int(step[i]) - LEAST_INPUT) % 256 + LEAST_INPUT
            out[token * depth + first + i] = level * floats[INPUT_SCALE] + floats[INPUT_OFFSET]


def as_rounded(x: Tensor) -> Tensor:
    """Contiguous fp32 x [T, K] as a product in integers sees it."""
    out = torch.empty_like(x)
    _restore[len(x)](arrange_inputs(x, (torch.uint8, False)), out, *x.shape)
    return out

"""Any number of tokens times a strip of a weight's rows, which lie along the lanes of two vectors.

The weight stays as it is stored. A chunk of the strip's columns at a time is interleaved into a buffer that fits the
first-level cache, and then meets every token, whose inputs are broadcast. So no sum crosses lanes, and a token's result
depends neither on the other tokens nor on the threads.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types

from zoo.kernels.cpu.compiler import inline_choice
from zoo.kernels.cpu.dot_products import FLOATS, WORDS
from zoo.kernels.cpu.frontend import intrinsic
from zoo.kernels.cpu.interleave import Interleaved
from zoo.kernels.cpu.launch import CodePointer
from zoo.kernels.cpu.matrix import read, row_of
from zoo.kernels.cpu.simd import (
    LANES,
    Pointer,
    address,
    at,
    copy_bytes,
    inline,
    integer_scratch,
    pointer_to,
    prefetch,
    scratch,
    store,
    type_of_bfloat16,
    vector_at,
    widen,
)
from zoo.kernels.cpu.strip_blocks import unpack_integers, widen_integers
from zoo.kernels.cpu.strip_inputs import input_pitch
from zoo.kernels.cpu.strip_layout import (
    CHUNK,
    INTEGER_CHUNK_WORDS,
    STEP,
    STEPS,
    STRIP,
    VECTORS,
    WEIGHT_WORDS,
)
from zoo.kernels.cpu.strip_tiles import multiply_one_token, multiply_tokens
from zoo.kernels.cpu.tile import clear

Ahead = tuple[int, int]  # what to prefetch, as `Interleaved` takes it

_BUFFER_WORDS, _ADDRESSES = CHUNK * STRIP, 2 * STRIP
_STAGED_BYTES = 2 * CHUNK  # More than a row has of values, or of scales, in one chunk of a packing.
_STAGED_BLOCKS, _STAGED_STEP = _ADDRESSES * _STAGED_BYTES // 4, STRIP * STEP


@inline
def _row_bytes(values: Pointer, scales: Pointer, depth: int) -> tuple[int, int]:
    """Of a row's values, and of its scales."""
    second = row_of(values, scales, 1, depth)
    return address(second[0]) - address(values), address(second[1]) - address(scales)


def _unpack_bytes(
    inputs: Pointer, values: Pointer, scales: Pointer, addresses: Pointer, chunk: int, columns: int, buffer: Pointer,
    ahead: Ahead,
) -> None:  # fmt: skip
    """The blocks of a chunk that the row does not fill are copied first, so that nothing beyond them is read."""
    whole = _row_bytes(values, scales, CHUNK)
    if columns < CHUNK:
        staged, copies = scratch(_STAGED_BLOCKS), integer_scratch(_ADDRESSES)
        present = _row_bytes(values, scales, columns)
        for part in range(2):
            for index in range(part * STRIP, (part + 1) * STRIP):
                copies[index] = address(staged) + index * _STAGED_BYTES
                copy_bytes(copies[index], addresses[index] + chunk * whole[part], present[part], whole[part])
        addresses, chunk = copies, 0
    for vector in range(VECTORS):
        lane = vector * LANES
        unpack_integers(
            values, scales, at(addresses, lane), chunk, (ahead[0] + lane * whole[0], ahead[1]), at(buffer, lane)
        )


_unpack_bytes_inline = inline_choice(lambda *parameters: _unpack_bytes)


def _unpack_bytes_to_floats(
    inputs: Pointer, values: Pointer, scales: Pointer, addresses: Pointer, chunk: int, columns: int, buffer: Pointer,
    ahead: Ahead,
) -> None:  # fmt: skip
    integers = scratch(INTEGER_CHUNK_WORDS)
    _unpack_bytes_inline(inputs, values, scales, addresses, chunk, columns, integers, ahead)
    for step in range((columns + STEP - 1) // STEP):
        for lane in range(0, STRIP, LANES):
            source = at(integers, step * WEIGHT_WORDS * STRIP + lane)
            widen_integers(values, source, at(buffer, step * STEP * STRIP + lane))


@intrinsic
def _interleave_step(inputs: Any, stored: Any, addresses: Any, step: Any, buffer: Any, target_step: Any) -> Any:
    """One vector's share of one step of plain floats like `stored`. They stay in pairs if the inputs are bfloat16."""
    size = stored.dtype.bitwidth // 8
    words = STEP * inputs.dtype.bitwidth // 32

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        number = ir.IntType(64)
        rows = Interleaved(builder, args[2], builder.mul(args[3], number(STEP * size)), STEP * size)
        target = builder.gep(args[4], [builder.mul(args[5], number(words * STRIP))])
        for word in range(words):
            if inputs.dtype == stored.dtype:
                vector = rows.at(4 * word)
            elif stored.dtype == type_of_bfloat16:
                vector = builder.shl(rows.at(2 * word, 2), WORDS(16))
            else:
                vector = widen(builder, rows.element(2 * word, 16), stored.dtype)
            builder.store(builder.bitcast(vector, FLOATS), vector_at(builder, target, word * VECTORS, FLOATS))

    return types.void(inputs, stored, addresses, types.int64, buffer, types.int64), emit


def _unpack_decoded(
    inputs: Pointer, values: Pointer, scales: Pointer, addresses: Pointer, chunk: int, columns: int, buffer: Pointer,
    first_step: int,
) -> None:  # fmt: skip
    """The steps from `first_step` on, through the format's own decoder, with zeros after the row's end."""
    staged, copies = pointer_to(address(scratch(_STAGED_STEP)), inputs), integer_scratch(STRIP)
    for step in range(first_step, (columns + STEP - 1) // STEP):
        for n in range(STRIP):
            row = pointer_to(addresses[n], values), pointer_to(addresses[STRIP + n], scales)
            copies[n] = address(at(staged, n * STEP))
            clear(at(staged, n * STEP), STEP)
            for i in range(step * STEP, min(columns, (step + 1) * STEP), LANES):
                store(staged, n * STEP + i % STEP, read(row, chunk * CHUNK + i, columns - i), LANES)
        for lane in range(0, STRIP, LANES):
            _interleave_step(inputs, staged, at(copies, lane), 0, at(buffer, lane), step)


_unpack_decoded_inline = inline_choice(lambda *parameters: _unpack_decoded)


def _unpack_other_format(
    inputs: Pointer, values: Pointer, scales: Pointer, addresses: Pointer, chunk: int, columns: int, buffer: Pointer,
    ahead: Ahead,
) -> None:  # fmt: skip
    _unpack_decoded_inline(inputs, values, scales, addresses, chunk, columns, buffer, 0)


def _unpack_plain(
    inputs: Pointer, values: Pointer, scales: Pointer, addresses: Pointer, chunk: int, columns: int, buffer: Pointer,
    ahead: Ahead,
) -> None:  # fmt: skip
    for lane in range(0, STRIP, LANES):
        for step in range(columns // STEP):
            _interleave_step(inputs, values, at(addresses, lane), chunk * STEPS + step, at(buffer, lane), step)
    _unpack_decoded_inline(inputs, values, scales, addresses, chunk, columns, buffer, columns // STEP)


@inline_choice
def _unpack(inputs: Any, values: Any, *others: Any) -> Callable[..., None]:
    if not isinstance(values, CodePointer):
        return _unpack_plain
    if values.format.integer_packing is None:
        return _unpack_other_format
    return _unpack_bytes if inputs.dtype == types.uint8 else _unpack_bytes_to_floats


def _multiply_in_registers(
    inputs: Pointer, values: Pointer, scales: Pointer, addresses: Pointer, chunk: int, ahead: Ahead, sums: Pointer
) -> bool:
    for lane in range(0, STRIP, LANES):
        share = ahead[0] + lane * _row_bytes(values, scales, CHUNK)[0], ahead[1]
        multiply_one_token(values, scales, at(addresses, lane), chunk, share, inputs, at(sums, lane))
    return True


def _decline(
    inputs: Pointer, values: Pointer, scales: Pointer, addresses: Pointer, chunk: int, ahead: Ahead, sums: Pointer
) -> bool:
    return False


# One token times a whole chunk, without the buffer. Returns whether this arithmetic can do that.
_multiply_directly = inline_choice(
    lambda inputs, *_: _multiply_in_registers if inputs.dtype == types.uint8 else _decline
)


@inline
def multiply_strip(
    inputs: Pointer, all_tokens: int, tokens: int, values: Pointer, scales: Pointer, rows: Pointer, depth: int,
    sums: Pointer, prefetches: bool,
) -> None:  # fmt: skip
    """Fill sums [tokens, STRIP] for the STRIP `rows` of a weight. `inputs` points at the first of these tokens.

    With `prefetches`, the strip that follows in memory is fetched meanwhile, at an even pace.
    """
    addresses, buffer = integer_scratch(_ADDRESSES), scratch(_BUFFER_WORDS)
    for n in range(STRIP):
        row = row_of(values, scales, rows[n], depth)
        addresses[n], addresses[STRIP + n] = address(row[0]), address(row[1])
    clear(sums, tokens * STRIP)
    value_bytes, scale_bytes = _row_bytes(values, scales, depth)
    chunk_bytes = _row_bytes(values, scales, CHUNK)[0]
    steps, chunks = (depth + STEP - 1) // STEP, (depth + CHUNK - 1) // CHUNK
    stride = (STRIP * value_bytes + steps * tokens - 1) // (steps * tokens) if prefetches else 0
    scale_share = STRIP * scale_bytes // chunks if prefetches else 0
    for chunk in range(chunks):
        columns = min(CHUNK, depth - chunk * CHUNK)
        for offset in range(chunk * scale_share, (chunk + 1) * scale_share, 64):
            prefetch(pointer_to(addresses[STRIP] + STRIP * scale_bytes + offset, scales), 0)
        to_next = chunk_bytes if chunk + 1 < chunks else STRIP * value_bytes - chunk * chunk_bytes
        ahead = addresses[0] + STRIP * (value_bytes + chunk * chunk_bytes) * prefetches, to_next
        source = at(inputs, chunk * all_tokens * input_pitch(inputs))
        if (
            tokens == 1
            and columns == CHUNK
            and _multiply_directly(source, values, scales, addresses, chunk, ahead, sums)
        ):
            continue
        _unpack(inputs, values, scales, addresses, chunk, columns, buffer, ahead)
        multiply_tokens(source, tokens, values, buffer, (columns + STEP - 1) // STEP, sums, ahead[0], stride)

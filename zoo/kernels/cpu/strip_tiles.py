"""The register tiles of a product in strips: some tokens times an unpacked chunk, in each kind of arithmetic.

Every tile adds a token's terms in the same order, so the result has the same bits whichever tile it falls into.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from zoo.kernels.cpu.dot_products import FLOATS, WORDS, ByteSums, add_bfloat16_products, add_product
from zoo.kernels.cpu.frontend import intrinsic
from zoo.kernels.cpu.simd import LANES, REGISTERS, emit_prefetch, pinned, repeat, type_of_bfloat16, vector_at
from zoo.kernels.cpu.strip_blocks import has_minima, largest_code, scales_per_step, unpacked_steps
from zoo.kernels.cpu.strip_layout import (
    CODE_WORDS,
    EARLY_INPUT_SUM,
    FLOAT_INPUT_PITCH,
    INPUT_OFFSET,
    INPUT_SCALE,
    INPUT_SUM,
    INPUT_WORDS,
    MINIMA,
    SCALED_CODE_SUM,
    SCALES,
    STEP,
    STEPS,
    STRIP,
    VECTORS,
    WEIGHT_WORDS,
)
from zoo.kernels.packing import Packing

_I64 = ir.IntType(64)
# The tokens of each tile. Fewer than four would leave the float units waiting, and so be no faster.
_INTEGER_TILES = (4, 2, 1)
_FLOAT_TILES = (12, 8, 4) if REGISTERS == 32 else (6, 4)

Sums = list[list[Any]]  # by token, and by vector
Weights = Callable[[int, ir.VectorType], list[Any]]  # gives the vectors at a place in a step


def _broadcast(builder: Any, pointer: Any, word: int, kind: ir.VectorType) -> Any:
    return repeat(builder, builder.load(vector_at(builder, pointer, word, kind.element)), LANES)


def _vectors(builder: Any, buffer: Any, word: int, kind: ir.VectorType) -> list[Any]:
    return [builder.load(vector_at(builder, buffer, word * VECTORS + vector, kind)) for vector in range(VECTORS)]


def _integer_step(builder: Any, packing: Packing, weights: Weights, inputs: Sequence[Any], sums: Sums) -> None:
    """With x = byte * s + o and w = code * S + M, the sum of x w is s S sum(byte code) + o S sum(code) + M sum(x)."""
    halves = scales_per_step(packing)
    scaled = [[FLOATS(-0.0)] * len(totals) for totals in sums]
    for half in range(halves):
        products = [[ByteSums(builder, largest_code(packing)) for _ in totals] for totals in sums]
        for word in range(half * CODE_WORDS // halves, (half + 1) * CODE_WORDS // halves):
            codes = weights(word, WORDS)
            for token, row in zip(inputs, products, strict=True):
                four_inputs = _broadcast(builder, token, word, WORDS)
                for product, four_codes in zip(row, codes, strict=True):
                    product.add(four_inputs, four_codes)
        for vector, scale in enumerate(weights(SCALES + half, FLOATS)):
            for row, totals in zip(products, scaled, strict=True):
                totals[vector] = add_product(builder, totals[vector], row[vector].as_floats(), scale)

    for token, totals, products_of_token in zip(inputs, sums, scaled, strict=True):
        scale, offset, whole, early = (
            _broadcast(builder, token, word, FLOATS) for word in (INPUT_SCALE, INPUT_OFFSET, INPUT_SUM, EARLY_INPUT_SUM)
        )
        terms = [(scale, products_of_token), (offset, weights(SCALED_CODE_SUM, FLOATS))]
        if has_minima(packing):
            input_sums = [whole] if halves == 1 else [early, builder.fsub(whole, early)]
            terms += [(x, weights(MINIMA + half, FLOATS)) for half, x in enumerate(input_sums)]
        for factor, vectors in terms:
            totals[:] = [add_product(builder, total, factor, x) for total, x in zip(totals, vectors, strict=True)]


def _float_word(builder: Any, add: Callable[..., Any], weights: Weights, inputs: Sequence[Any], sums: Sums) -> None:
    """One word of each row: a float, or two bfloat16."""
    vectors = weights(0, FLOATS)
    for token, totals in zip(inputs, sums, strict=True):
        x = _broadcast(builder, token, 0, FLOATS)
        totals[:] = [add(builder, total, x, vector) for total, vector in zip(totals, vectors, strict=True)]


class _Tiles:
    """Emits the loops of `multiply_tokens`."""

    def __init__(self, builder: Any, inputs: Any, values: Any, arguments: Sequence[Any]) -> None:
        self._builder = builder
        self._packing = values.format.integer_packing if inputs.dtype == types.uint8 else None
        self._add = add_bfloat16_products if inputs.dtype == type_of_bfloat16 else add_product
        self._step_words = INPUT_WORDS if self._packing else STEP * inputs.dtype.bitwidth // 32
        self._pitch = STEPS * INPUT_WORDS if self._packing else FLOAT_INPUT_PITCH * inputs.dtype.bitwidth // 32
        self._inputs, self._tokens, _, self._buffer, self._steps, self._sums, ahead, self._stride = arguments
        self._ahead = cgutils.alloca_once_value(builder, ahead)

    def emit(self) -> None:
        builder, start = self._builder, _I64(0)
        sizes = _INTEGER_TILES if self._packing else _FLOAT_TILES
        for size in sizes:
            is_last = size == sizes[-1]
            left = builder.add(builder.sub(self._tokens, start), _I64(size - 1 if is_last else 0))
            end = builder.add(start, builder.mul(builder.udiv(left, _I64(size)), _I64(size)))
            with cgutils.for_range_slice(builder, start, end, _I64(size)) as (first, _):
                self._tile(first, size, may_overhang=is_last)
            start = end

    def _tile(self, first: Any, size: int, may_overhang: bool) -> None:
        """A tile that overhangs repeats the last token."""
        builder, last = self._builder, self._builder.sub(self._tokens, _I64(1))
        tokens = [builder.add(first, _I64(index)) for index in range(size)]
        if may_overhang:
            tokens[1:] = [builder.select(builder.icmp_signed("<", x, last), x, last) for x in tokens[1:]]
        inputs = [self._words(self._inputs, token, self._pitch) for token in tokens]
        targets = [self._words(self._sums, token, STRIP) for token in tokens]
        held = [[cgutils.alloca_once_value(builder, x) for x in _vectors(builder, row, 0, FLOATS)] for row in targets]

        def update(work: Callable[..., None], how: Any, weights: Any, sources: Sequence[Any]) -> None:
            sums = [list(map(builder.load, row)) for row in held]
            work(builder, how, functools.partial(_vectors, builder, weights), sources, sums)
            for row, values in zip(held, sums, strict=True):
                for variable, value in zip(row, values, strict=True):
                    builder.store(value, variable)

        with cgutils.for_range(builder, self._steps) as steps:
            sources = [self._words(token, steps.index, self._step_words) for token in inputs]
            weights = self._words(
                self._buffer, steps.index, (WEIGHT_WORDS if self._packing else self._step_words) * STRIP
            )
            if self._packing:
                update(_integer_step, self._packing, weights, sources)
            else:
                self._prefetch(size)
                with cgutils.for_range(builder, _I64(self._step_words)) as words:
                    sources = [self._words(source, words.index, 1) for source in sources]
                    update(_float_word, self._add, self._words(weights, words.index, STRIP), sources)
        for target, row in zip(targets, held, strict=True):
            for vector, variable in enumerate(row):
                builder.store(builder.load(variable), vector_at(builder, target, vector, FLOATS))

    def _words(self, pointer: Any, index: Any, words: int) -> Any:
        builder = self._builder
        return builder.gep(vector_at(builder, pointer, 0, FLOATS.element), [builder.mul(index, _I64(words))])

    def _prefetch(self, tokens: int) -> None:
        builder = self._builder
        start = builder.load(self._ahead)
        end = builder.add(start, builder.mul(self._stride, _I64(tokens)))
        with cgutils.for_range_slice(builder, start, end, _I64(64)) as (address, _):
            emit_prefetch(builder, builder.inttoptr(address, cgutils.voidptr_t))
        builder.store(end, self._ahead)


@intrinsic
def multiply_tokens(
    inputs: Any, tokens: Any, values: Any, buffer: Any, steps: Any, sums: Any, ahead: Any, stride: Any
) -> Any:
    """Add to sums [tokens, STRIP] the products of one chunk. `values` gives only the weight's format.

    Meanwhile memory is prefetched from the address `ahead` on: `stride` bytes for each step of each token.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _Tiles(builder, inputs, values, args).emit()

    return types.void(inputs, types.int64, values, buffer, types.int64, sums, types.int64, types.int64), emit


@intrinsic
def multiply_one_token(values: Any, scales: Any, addresses: Any, chunk: Any, ahead: Any, inputs: Any, sums: Any) -> Any:
    """Add to a vector of sums the products of rounded inputs with `unpacked_steps`, which then need no buffer."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        target = vector_at(builder, args[6], 0, FLOATS)
        totals, inputs = [[builder.load(target)]], pinned(builder, args[5])
        for step, words in enumerate(unpacked_steps(builder, values, scales, *args[2:5])):
            source = vector_at(builder, inputs, step * INPUT_WORDS, FLOATS.element)
            weights = functools.partial(lambda words, word, kind: [words[word]], words)
            _integer_step(builder, values.format.integer_packing, weights, [source], totals)
            totals = [[pinned(builder, totals[0][0])]]  # Or all steps would be unpacked first, and spill.
        builder.store(totals[0][0], target)

    return types.void(values, scales, addresses, types.int64, ahead, inputs, sums), emit

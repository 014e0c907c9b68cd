"""The GEMM microkernel of the CPU backend, and helpers that copy and clear its buffers.

`multiply` keeps a [TILE_ROWS, WIDE] tile of the result in registers. Attention, the chunked delta rule and the
gradients of products are built on it.
"""

from typing import Any

from zoo.kernels.cpu.dot_products import FLOATS, WORDS, add_bfloat16_products
from zoo.kernels.cpu.frontend import intrinsic
from zoo.kernels.cpu.simd import (
    LANES,
    WIDE,
    Floats,
    Pointer,
    at,
    fill,
    fill_wide,
    inline,
    join,
    load,
    load_wide,
    pick,
    repeat,
    store,
    total,
)

TILE_ROWS = 6


def _tile(add: Any) -> Any:
    """`add(sums, scalar, vector)` gives the sums with one more product."""

    @inline
    def multiply(
        a: Pointer, row_stride: int, k_stride: int, panel: Pointer, depth: int, out: Pointer, accumulate: bool
    ) -> None:
        """out [TILE_ROWS, WIDE] = a [TILE_ROWS, depth] @ panel [depth, WIDE], added to `out` if `accumulate`.

        a[r, k] is at r * row_stride + k * k_stride. It is read one scalar at a time, so it may be row-major or
        column-major and never has to be transposed.
        """
        s0 = s1 = s2 = s3 = s4 = s5 = fill_wide(0.0)
        if accumulate:
            s0, s1, s2 = load_wide(out, 0, WIDE), load_wide(out, WIDE, WIDE), load_wide(out, 2 * WIDE, WIDE)
            s3, s4, s5 = load_wide(out, 3 * WIDE, WIDE), load_wide(out, 4 * WIDE, WIDE), load_wide(out, 5 * WIDE, WIDE)
        for k in range(depth):
            b = load_wide(panel, k * WIDE, WIDE)
            column = at(a, k * k_stride)
            s0 = add(s0, column[0], b)
            s1 = add(s1, column[row_stride], b)
            s2 = add(s2, column[2 * row_stride], b)
            s3 = add(s3, column[3 * row_stride], b)
            s4 = add(s4, column[4 * row_stride], b)
            s5 = add(s5, column[5 * row_stride], b)
        store(out, 0, s0, WIDE)
        store(out, WIDE, s1, WIDE)
        store(out, 2 * WIDE, s2, WIDE)
        store(out, 3 * WIDE, s3, WIDE)
        store(out, 4 * WIDE, s4, WIDE)
        store(out, 5 * WIDE, s5, WIDE)

    return multiply


@inline
def _add_product(sums: Floats, scalar: float, vector: Floats) -> Floats:
    return sums + scalar * vector


@intrinsic
def _add_pair_products(sums: Any, scalar: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pair, parts = repeat(builder, args[1], LANES), []
        for lanes in (list(range(first, first + LANES)) for first in range(0, WIDE, LANES)):
            own_sums, own_pairs = (pick(builder, x, x, lanes) for x in (args[0], args[2]))
            parts.append(add_bfloat16_products(builder, own_sums, pair, own_pairs))
        return join(builder, parts, WIDE)[0]

    return sums(sums, scalar, vector), emit


# In the second, each float's bits are two bfloat16 that follow each other along the depth. It needs HAS_BFLOAT16.
multiply, multiply_pairs = _tile(_add_product), _tile(_add_pair_products)


@intrinsic
def _as_pairs(early: Any, late: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        low, high = (builder.add(builder.bitcast(x, WORDS), WORDS(0x8000)) for x in args)
        return builder.bitcast(builder.or_(builder.lshr(low, WORDS(16)), builder.and_(high, WORDS(-0x10000))), FLOATS)

    return early(early, late), emit


@inline
def pair_rows(rows: Pointer, pitch: int, count: int, width: int) -> None:
    """Round rows 2i and 2i + 1 to bfloat16, and make them row i of an operand of `multiply_pairs`."""
    for row in range(0, count, 2):
        for i in range(0, width, LANES):
            late = load(rows, (row + 1) * pitch + i, LANES) if row + 1 < count else fill(0.0)
            store(rows, row // 2 * pitch + i, _as_pairs(load(rows, row * pitch + i, LANES), late), LANES)


@inline
def dot(a: Pointer, b: Pointer, size: int) -> float:
    sums = fill(0.0)
    for i in range(0, size, LANES):
        sums += load(a, i, size - i) * load(b, i, size - i)
    return total(sums)


@inline
def copy(source: Pointer, target: Pointer, count: int) -> None:
    """Copy `count` values, converting between the two pointers' formats."""
    for i in range(0, count, LANES):
        store(target, i, load(source, i, count - i), count - i)


@inline
def clear(target: Pointer, count: int) -> None:
    for i in range(0, count, WIDE):
        store(target, i, fill_wide(0.0), count - i)

"""The GEMM microkernel of the CPU backend, and helpers that copy and clear its buffers.

`multiply` keeps a [TILE_ROWS, WIDE] tile of the result in registers. Projections of many rows, attention and the
chunked delta rule are built on it.
"""

from zoo.kernels.cpu.simd import LANES, WIDE, Pointer, at, fill_wide, inline, load, load_wide, store

TILE_ROWS = 6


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
        s0 += column[0] * b
        s1 += column[row_stride] * b
        s2 += column[2 * row_stride] * b
        s3 += column[3 * row_stride] * b
        s4 += column[4 * row_stride] * b
        s5 += column[5 * row_stride] * b
    store(out, 0, s0, WIDE)
    store(out, WIDE, s1, WIDE)
    store(out, 2 * WIDE, s2, WIDE)
    store(out, 3 * WIDE, s3, WIDE)
    store(out, 4 * WIDE, s4, WIDE)
    store(out, 5 * WIDE, s5, WIDE)


@inline
def copy(source: Pointer, target: Pointer, count: int) -> None:
    """Copy `count` values, converting between the two pointers' formats."""
    for i in range(0, count, LANES):
        store(target, i, load(source, i, count - i), count - i)


@inline
def clear(target: Pointer, count: int) -> None:
    for i in range(0, count, WIDE):
        store(target, i, fill_wide(0.0), count - i)

"""The register tile under every matrix product with many rows: projections and attention."""

from zoo.kernels.cpu.simd import LANES, WIDE, Pointer, at, fill_wide, inline, load, load_wide, store

TILE_ROWS = 6


@inline
def multiply(a: Pointer, row_stride: int, step: int, panel: Pointer, depth: int, sums: Pointer, resume: bool) -> None:
    """sums[r, :] = the sum over k of a[r * row_stride + k * step] * panel[k, :], added to `sums` if `resume`.

    `panel` is [depth, WIDE] and `sums` is [TILE_ROWS, WIDE]. `a` is read one scalar at a time, so it can lie in
    memory either way round and is never transposed.
    """
    s0 = s1 = s2 = s3 = s4 = s5 = fill_wide(0.0)
    if resume:
        s0, s1, s2 = load_wide(sums, 0, WIDE), load_wide(sums, WIDE, WIDE), load_wide(sums, 2 * WIDE, WIDE)
        s3, s4, s5 = load_wide(sums, 3 * WIDE, WIDE), load_wide(sums, 4 * WIDE, WIDE), load_wide(sums, 5 * WIDE, WIDE)
    for k in range(depth):
        b, column = load_wide(panel, k * WIDE, WIDE), at(a, k * step)
        s0 += column[0] * b
        s1 += column[row_stride] * b
        s2 += column[2 * row_stride] * b
        s3 += column[3 * row_stride] * b
        s4 += column[4 * row_stride] * b
        s5 += column[5 * row_stride] * b
    store(sums, 0, s0, WIDE)
    store(sums, WIDE, s1, WIDE)
    store(sums, 2 * WIDE, s2, WIDE)
    store(sums, 3 * WIDE, s3, WIDE)
    store(sums, 4 * WIDE, s4, WIDE)
    store(sums, 5 * WIDE, s5, WIDE)


@inline
def copy(source: Pointer, target: Pointer, count: int) -> None:
    """Copy `count` values, converting between the two pointers' formats."""
    for i in range(0, count, LANES):
        store(target, i, load(source, i, count - i), count - i)


@inline
def clear(target: Pointer, count: int) -> None:
    for i in range(0, count, WIDE):
        store(target, i, fill_wide(0.0), count - i)

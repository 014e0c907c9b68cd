"""An indexer's keys [T, D] go to `raw` with their angles, and each group that they complete goes to `pooled`.

A pooled key is rotate(rms_norm(the mean of the group's keys)). One program of either kernel owns one token. A group
is read back from `raw`, so its key is the same however its tokens were divided among passes.
"""

from torch import Tensor

from zoo.kernels.contract import expect_slots, expect_table_within
from zoo.kernels.cpu.launch import kernel, real
from zoo.kernels.cpu.pages import locate_token, slot_of
from zoo.kernels.cpu.simd import LANES, Pointer, at, fill, load, scratch, store
from zoo.kernels.cpu.tile import copy
from zoo.kernels.layout import PageTable
from zoo.kernels.ops.attention.cpu import MAX_DIM, require_heads_that_fit
from zoo.kernels.ops.rotary.cpu import norm_and_rotate


@kernel
def _store(
    token: int, k: Pointer, cos: Pointer, sin: Pointer, raw: Pointer, slots: Pointer, stride: int, dim: int, half: int
) -> None:
    if slots[token] >= 0:
        row = at(raw, slots[token] * (dim + 2 * half))
        copy(at(k, token * stride), row, dim)
        copy(at(cos, token * half), at(row, dim), half)
        copy(at(sin, token * half), at(row, dim + half), half)


@kernel
def _pool(
    token: int, raw: Pointer, pooled: Pointer, weight: Pointer, slots: Pointer,
    table: Pointer, lengths: Pointer, starts: Pointer, segments: int, table_stride: int,
    page_size: int, tokens_per_row: int, ratio: int, dim: int, half: int, eps: int,
) -> None:  # fmt: skip
    segment, position = locate_token(starts, lengths, segments, token)
    if slots[token] < 0 or (position + 1) % ratio:
        return
    pages, first, width = at(table, segment * table_stride), position + 1 - ratio, dim + 2 * half
    mean, key = scratch(MAX_DIM), scratch(MAX_DIM)
    for i in range(0, dim, LANES):
        sums = fill(0.0)
        for member in range(first, position + 1):
            sums += load(raw, slot_of(pages, member, page_size) * width + i, dim - i)
        store(mean, i, sums / ratio, dim - i)
    angles = at(raw, slot_of(pages, first, page_size) * width + dim)
    norm_and_rotate(mean, weight, key, angles, at(angles, half), dim, half, real(eps), 1)
    copy(key, at(pooled, slots[token] // tokens_per_row * dim), dim)


def pool_keys(
    k: Tensor, cos: Tensor, sin: Tensor, weight: Tensor, eps: float,
    raw: Tensor, pooled: Tensor, slots: Tensor, table: PageTable, starts: Tensor, ratio: int,
) -> None:  # fmt: skip
    (tokens, dim), (pages, page_size, _), half = k.shape, raw.shape, cos.shape[1]
    require_heads_that_fit(dim)
    expect_slots("slots", slots, pages * page_size)
    expect_table_within(table, starts, pages, page_size)
    _store[tokens](k, cos, sin, raw, slots, k.stride(0), dim, half)
    _pool[tokens](
        raw, pooled, weight, slots, table.pages, table.lengths, starts, len(table.lengths), table.pages.stride(0),
        page_size, page_size // pooled.shape[1], ratio, dim, half, eps,
    )  # fmt: skip

"""Attention of q [T, heads, D] over pages [pages, kv_heads, page_size, D].

When every segment is one token, one program owns one segment, one key head and one split of the keys; the head's
group of queries are the rows of its tile, so keys are read once. Each split leaves its unnormalised output, peak score
and sum of weights, which a second kernel merges. The number of splits depends on the batch and the card, never on the
lengths, so a captured step stays valid as they grow. Any other batch runs the packed kernel through the page table.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.gpu.launch import card, launch
from zoo.kernels.gpu.tiles import attention_tile, padded
from zoo.kernels.layout import Pages, PageTable, Segments, unit_stride
from zoo.kernels.ops.attention.gpu import absorb, attend, base_two_scale

_MAX_SPLITS = 128  # Two key heads then fill a card.
_MERGED = 32  # The channels that one program merges.


@triton.jit(do_not_specialize=["table_stride", "splits"])
def _decode(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, partials: tl.tensor,
    stats: tl.tensor, table: tl.tensor, lengths: tl.tensor,
    table_stride: tl.tensor, q_stride: tl.tensor, page_stride: tl.tensor, splits: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, SCALE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DIM_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    segment, kv_head, split = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    length = tl.load(lengths + segment)
    span = tl.cdiv(length, splits * COLUMNS) * COLUMNS
    end = tl.minimum((split + 1) * span, length)
    row, d = tl.arange(0, ROWS), tl.arange(0, DIM_BLOCK)[None, :]
    head, inside = kv_head * GROUP + row, (row < GROUP)[:, None] & (d < DIM)
    queries = tl.load(q + segment * q_stride + head[:, None] * DIM + d, inside, 0.0)
    result, peak, total = absorb(
        queries, tl.zeros((ROWS, DIM_BLOCK), tl.float32), tl.full((ROWS,), -float("inf"), tl.float32),
        tl.zeros((ROWS,), tl.float32), k + kv_head * PAGE * DIM, v + kv_head * PAGE * DIM, page_stride, page_stride,
        table + segment * table_stride, split * span, end, end - 1, SCALE, DIM, PAGE, COLUMNS,
    )  # fmt: skip
    place = (segment * HEADS + head) * splits + split
    tl.store(partials + place[:, None] * DIM + d, result, inside)
    tl.store(stats + 2 * place, peak, row < GROUP)
    tl.store(stats + 2 * place + 1, total, row < GROUP)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    out: tl.tensor, partials: tl.tensor, stats: tl.tensor, splits: tl.tensor,
    DIM: tl.constexpr, DIM_BLOCK: tl.constexpr, SPLIT_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    query, split = tl.program_id(0).to(tl.int64), tl.arange(0, SPLIT_BLOCK)
    d = tl.program_id(1) * DIM_BLOCK + tl.arange(0, DIM_BLOCK)
    place, live = query * splits + split, split < splits
    peaks = tl.load(stats + 2 * place, live, -float("inf"))
    shares = tl.exp2(peaks - tl.max(peaks))
    total = tl.sum(shares * tl.load(stats + 2 * place + 1, live, 0.0))
    results = tl.load(partials + place[:, None] * DIM + d[None, :], live[:, None] & (d < DIM)[None, :], 0.0)
    tl.store(out + query * DIM + d, tl.sum(results * shares[:, None], 0) / total, d < DIM)


def paged_attention(q: Tensor, pages: Pages, table: PageTable, segments: Segments) -> Tensor:
    q = unit_stride(q, 2)
    if segments.longest > 1:
        return attend(q, pages.keys, pages.values, None, segments, table, causal=True)
    (count, heads, dim), (_, kv_heads, page_size, _), tile = q.shape, pages.keys.shape, attention_tile(q, pages.keys)
    splits = min(_MAX_SPLITS, triton.cdiv(2 * card(q.device).multiprocessors, count * kv_heads))
    partials = q.new_empty(count * heads, splits, dim, dtype=torch.float32)
    stats, out = partials.new_empty(count * heads, splits, 2), q.new_empty(q.shape)
    launch(
        _decode, (count, kv_heads, splits),
        q, pages.keys, pages.values, partials, stats, table.pages, table.lengths,
        table.pages.stride(0), q.stride(0), pages.keys.stride(0), splits,
        HEADS=heads, GROUP=heads // kv_heads, DIM=dim, PAGE=page_size, SCALE=base_two_scale(dim),
        ROWS=padded(heads // kv_heads), COLUMNS=tile.columns,
        DIM_BLOCK=padded(dim), num_warps=4, num_stages=tile.stages,
    )  # fmt: skip
    grid = count * heads, triton.cdiv(dim, _MERGED)
    launch(_merge, grid, out, partials, stats, splits, DIM=dim, DIM_BLOCK=_MERGED, SPLIT_BLOCK=_MAX_SPLITS)
    return out

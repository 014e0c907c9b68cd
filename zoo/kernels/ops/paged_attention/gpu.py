"""out = softmax(q k^T / sqrt(D)) v, causal, for q [T, heads, D] and k, v [pages, kv_heads, page_size, D].

A batch of single tokens uses split-KV decoding (flash-decoding). One program of `_decode` owns one segment, one KV head
and one split of the keys. The query heads of the group are the rows of its tile, so the keys are read once. It writes
the unnormalised output to `partials`, and the maximum score and the sum of exponentials to `stats`. One program of
`_merge` combines the splits for DIM_BLOCK channels of one query head.

The number of splits depends on the batch and the GPU, never on the lengths, so a CUDA graph stays valid as they grow.
Any other batch runs the prefill kernel of `attention` through the page table.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.gpu.launch import card, launch
from zoo.kernels.gpu.tiles import attention_tile, padded
from zoo.kernels.layout import Pages, PageTable, Segments, unit_stride
from zoo.kernels.ops.attention.gpu import absorb, attend, base_two_scale

_MAX_SPLITS = 128  # Enough for one sequence with two KV heads to fill a GPU.
_MERGE_CHANNELS = 32


@triton.jit(do_not_specialize=["table_stride", "splits"])
def _decode(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, partials: tl.tensor,
    stats: tl.tensor, table: tl.tensor, lengths: tl.tensor,
    table_stride: tl.tensor, q_stride: tl.tensor, page_stride: tl.tensor, splits: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, SCALE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DIM_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    segment = tl.program_id(0).to(tl.int64)
    kv_head = tl.program_id(1)
    split = tl.program_id(2)
    length = tl.load(lengths + segment)
    split_length = tl.cdiv(length, splits * COLUMNS) * COLUMNS
    end = tl.minimum((split + 1) * split_length, length)
    row = tl.arange(0, ROWS)
    d = tl.arange(0, DIM_BLOCK)[None, :]
    head = kv_head * GROUP + row
    mask = (row < GROUP)[:, None] & (d < DIM)
    queries = tl.load(q + segment * q_stride + head[:, None] * DIM + d, mask, 0.0)
    acc = tl.zeros((ROWS, DIM_BLOCK), tl.float32)
    row_max = tl.full((ROWS,), -float("inf"), tl.float32)
    row_sum = tl.zeros((ROWS,), tl.float32)
    acc, row_max, row_sum = absorb(
        queries, acc, row_max, row_sum, k + kv_head * PAGE * DIM, v + kv_head * PAGE * DIM, page_stride, page_stride,
        table + segment * table_stride, split * split_length, end, end - 1, SCALE, DIM, PAGE, COLUMNS,
    )  # fmt: skip
    partial_index = (segment * HEADS + head) * splits + split
    tl.store(partials + partial_index[:, None] * DIM + d, acc, mask)
    tl.store(stats + 2 * partial_index, row_max, row < GROUP)
    tl.store(stats + 2 * partial_index + 1, row_sum, row < GROUP)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    out: tl.tensor, partials: tl.tensor, stats: tl.tensor, splits: tl.tensor,
    DIM: tl.constexpr, DIM_BLOCK: tl.constexpr, SPLIT_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    query = tl.program_id(0).to(tl.int64)
    split = tl.arange(0, SPLIT_BLOCK)
    d = tl.program_id(1) * DIM_BLOCK + tl.arange(0, DIM_BLOCK)
    partial_index = query * splits + split
    split_mask = split < splits
    split_max = tl.load(stats + 2 * partial_index, split_mask, -float("inf"))
    rescale = tl.exp2(split_max - tl.max(split_max))
    row_sum = tl.sum(rescale * tl.load(stats + 2 * partial_index + 1, split_mask, 0.0))
    accs = tl.load(partials + partial_index[:, None] * DIM + d[None, :], split_mask[:, None] & (d < DIM)[None, :], 0.0)
    tl.store(out + query * DIM + d, tl.sum(accs * rescale[:, None], 0) / row_sum, d < DIM)


def paged_attention(q: Tensor, pages: Pages, table: PageTable, segments: Segments) -> Tensor:
    q = unit_stride(q, 2)
    if segments.longest > 1:
        return attend(q, pages.keys, pages.values, None, segments, table, causal=True)
    batch, heads, dim = q.shape
    _, kv_heads, page_size, _ = pages.keys.shape
    tile = attention_tile(q, pages.keys)
    splits = min(_MAX_SPLITS, triton.cdiv(2 * card(q.device).multiprocessors, batch * kv_heads))
    partials = q.new_empty(batch * heads, splits, dim, dtype=torch.float32)
    stats = partials.new_empty(batch * heads, splits, 2)
    out = q.new_empty(q.shape)
    launch(
        _decode, (batch, kv_heads, splits),
        q, pages.keys, pages.values, partials, stats, table.pages, table.lengths,
        table.pages.stride(0), q.stride(0), pages.keys.stride(0), splits,
        HEADS=heads, GROUP=heads // kv_heads, DIM=dim, PAGE=page_size, SCALE=base_two_scale(dim),
        ROWS=padded(heads // kv_heads), COLUMNS=tile.columns,
        DIM_BLOCK=padded(dim), num_warps=4, num_stages=tile.stages,
    )  # fmt: skip
    grid = batch * heads, triton.cdiv(dim, _MERGE_CHANNELS)
    launch(_merge, grid, out, partials, stats, splits, DIM=dim, DIM_BLOCK=_MERGE_CHANNELS, SPLIT_BLOCK=_MAX_SPLITS)
    return out

"""softmax(q k^T / sqrt(D)) v with a running softmax, for q [T, heads, D] and keys that are packed or paged.

One program owns ROWS queries of one segment and one head. It walks the parent's keys, then its own segment's: first
the blocks that every one of its queries sees whole, which need no mask on the scores, then those on the diagonal.
Scores are kept in base 2, which the hardware's exponential takes.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.gpu.launch import card, launch
from zoo.kernels.gpu.tiles import all_registers, attention_tile, padded
from zoo.kernels.layout import PageTable, Segments, unit_stride


@triton.jit
def absorb(
    queries: tl.tensor, result: tl.tensor, peak: tl.tensor, total: tl.tensor,
    k: tl.tensor, v: tl.tensor, k_stride: tl.tensor, v_stride: tl.tensor, pages: tl.tensor,
    begin: tl.tensor, end: tl.tensor, last_seen: tl.tensor,
    SCALE: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Add keys `begin` to `end` to a running softmax. Without `last_seen`, they are whole blocks that all queries see.

    `k` and `v` point at one head. Their strides are between tokens or, given a row of the page table, between pages.
    """
    d = tl.arange(0, queries.shape[1])[None, :]
    for start in range(begin, end, COLUMNS):
        key = start + tl.arange(0, COLUMNS)
        if pages is None:
            outer, inner = key.to(tl.int64)[:, None], d
        else:
            outer = tl.load(pages + key // PAGE, key < end, 0).to(tl.int64)[:, None]
            inner = (key % PAGE * DIM)[:, None] + d
        inside = (key < end)[:, None] & (d < DIM)  # Slots past the end may hold NaN, which a weight of 0 would keep.
        keys = tl.load(k + outer * k_stride + inner, inside, 0.0).to(queries.dtype)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * SCALE
        if last_seen is not None:
            scores = tl.where(key[None, :] <= last_seen, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        values = tl.load(v + outer * v_stride + inner, inside, 0.0).to(queries.dtype)
        result = tl.dot(weights.to(queries.dtype), values, result * shrink[:, None], input_precision="ieee")
        peak, total = new_peak, total * shrink + tl.sum(weights, 1)
    return result, peak, total


@triton.jit(do_not_specialize=["table_stride", "blocks"])
def _attend(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, out: tl.tensor, lse: tl.tensor,
    starts: tl.tensor, parents: tl.tensor, table: tl.tensor, lengths: tl.tensor, table_stride: tl.tensor,
    q_stride: tl.tensor, k_stride: tl.tensor, v_stride: tl.tensor, blocks: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, SCALE: tl.constexpr,
    CAUSAL: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DIM_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    segment, head = tl.program_id(0) // blocks, tl.program_id(1)
    first = (blocks - 1 - tl.program_id(0) % blocks) * ROWS  # Late queries see the most keys, so they start first.
    start = tl.load(starts + segment)
    length = tl.load(starts + segment + 1) - start
    if first >= length:
        return
    row, d = first + tl.arange(0, ROWS), tl.arange(0, DIM_BLOCK)[None, :]
    token, inside = (start + row).to(tl.int64), (row < length)[:, None] & (d < DIM)
    queries = tl.load(q + token[:, None] * q_stride + head * DIM + d, inside, 0.0)
    result, total = tl.zeros((ROWS, DIM_BLOCK), tl.float32), tl.zeros((ROWS,), tl.float32)
    peak = tl.full((ROWS,), -float("inf"), tl.float32)
    k, v = k + head // GROUP * PAGE * DIM, v + head // GROUP * PAGE * DIM

    if table is None:
        parent = tl.load(parents + segment)
        begin, end = tl.load(starts + parent, parent >= 0, 0), tl.load(starts + parent + 1, parent >= 0, 0)
        result, peak, total = absorb(
            queries, result, peak, total, k, v, k_stride, v_stride, None, begin, end, end - 1, SCALE, DIM, PAGE, COLUMNS
        )
        k, v = k + start.to(tl.int64) * k_stride, v + start.to(tl.int64) * v_stride
        past = 0
    else:
        table += segment.to(tl.int64) * table_stride
        past = tl.load(lengths + segment) - length
    if CAUSAL:
        whole, end = (past + first + 1) // COLUMNS * COLUMNS, past + tl.minimum(first + ROWS, length)
        last_seen = tl.minimum(past + row, end - 1)[:, None]
    else:
        whole, end, last_seen = length // COLUMNS * COLUMNS, length, length - 1
    result, peak, total = absorb(
        queries, result, peak, total, k, v, k_stride, v_stride, table, 0, whole, None, SCALE, DIM, PAGE, COLUMNS
    )
    result, peak, total = absorb(
        queries, result, peak, total, k, v, k_stride, v_stride, table, whole, end, last_seen, SCALE, DIM, PAGE, COLUMNS
    )

    tl.store(out + (token[:, None] * HEADS + head) * DIM + d, result / total[:, None], inside)
    if lse is not None:
        tl.store(lse + token * HEADS + head, (peak + tl.log2(total)) * 0.6931471805599453, row < length)


def base_two_scale(dim: int) -> float:
    return math.log2(math.e) / math.sqrt(dim)


def attend(
    q: Tensor, k: Tensor, v: Tensor, lse: Tensor | None, segments: Segments, table: PageTable | None, causal: bool
) -> Tensor:
    """Launch over packed keys [T, kv_heads, D], or with a table over pages [pages, kv_heads, page_size, D]."""
    (_, heads, dim), tile = q.shape, attention_tile(q, k)
    out, blocks = q.new_empty(q.shape), triton.cdiv(segments.longest, tile.rows)
    paging = (table.pages, table.lengths, table.pages.stride(0)) if table else (None, None, 0)
    launch(
        _attend, (len(segments) * blocks, heads),
        q, k, v, out, lse, segments.starts, segments.parents, *paging, q.stride(0), k.stride(0), v.stride(0), blocks,
        HEADS=heads, GROUP=heads // k.shape[1], DIM=dim, PAGE=k.shape[2] if table else 1, SCALE=base_two_scale(dim),
        CAUSAL=causal, ROWS=tile.rows, COLUMNS=tile.columns, DIM_BLOCK=padded(dim),
        num_warps=tile.warps, num_stages=tile.stages,
        **all_registers(q) if card(q.device).shared_memory < 160_000 else {},
    )  # fmt: skip
    return out


def attention(
    q: Tensor, k: Tensor, v: Tensor, segments: Segments, *, causal: bool = True, lse: Tensor | None = None
) -> Tensor:
    return attend(unit_stride(q, 2), unit_stride(k, 2), unit_stride(v, 2), lse, segments, None, causal)

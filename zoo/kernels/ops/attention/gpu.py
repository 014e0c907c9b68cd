"""Flash attention: out = softmax(q k^T / sqrt(D)) v, with an online softmax.

q and out are [T, heads, D]. k and v are packed, [T, kv_heads, D], or paged, [pages, kv_heads, page_size, D].

One program owns ROWS queries of one segment and one head, and takes COLUMNS keys at a time. Packed keys begin with
those of the segment's parent. Then come the blocks that all the queries see in full, which need no mask on the scores,
and last the blocks on the diagonal. SCALE includes log2(e), so that the softmax can use the hardware's exp2.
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
    queries: tl.tensor, acc: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor,
    k: tl.tensor, v: tl.tensor, k_stride: tl.tensor, v_stride: tl.tensor, pages: tl.tensor,
    begin: tl.tensor, end: tl.tensor, last_visible: tl.tensor,
    SCALE: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The inner loop: update the online softmax's `acc`, `row_max` and `row_sum` with keys `begin` to `end`.

    `last_visible` is the last key that each query sees. If it is None the scores are not masked, so the range must be
    whole blocks. `k` and `v` point at one head. Their strides are between tokens or, if `pages` is a row of the page
    table, between pages.
    """
    d = tl.arange(0, queries.shape[1])[None, :]
    for start in range(begin, end, COLUMNS):
        key = start + tl.arange(0, COLUMNS)
        if pages is None:
            token_or_page = key.to(tl.int64)[:, None]
            offsets = d
        else:
            token_or_page = tl.load(pages + key // PAGE, key < end, 0).to(tl.int64)[:, None]
            offsets = (key % PAGE * DIM)[:, None] + d
        mask = (key < end)[:, None] & (d < DIM)  # Slots past the end may hold NaN, and 0 * NaN is NaN.
        keys = tl.load(k + token_or_page * k_stride + offsets, mask, 0.0).to(queries.dtype)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * SCALE
        if last_visible is not None:
            scores = tl.where(key[None, :] <= last_visible, scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        p = tl.exp2(scores - new_max[:, None])
        rescale = tl.exp2(row_max - new_max)
        values = tl.load(v + token_or_page * v_stride + offsets, mask, 0.0).to(queries.dtype)
        acc = tl.dot(p.to(queries.dtype), values, acc * rescale[:, None], input_precision="ieee")
        row_max = new_max
        row_sum = row_sum * rescale + tl.sum(p, 1)
    return acc, row_max, row_sum


@triton.jit(do_not_specialize=["table_stride", "blocks"])
def _attend(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, out: tl.tensor, lse: tl.tensor,
    starts: tl.tensor, parents: tl.tensor, table: tl.tensor, lengths: tl.tensor, table_stride: tl.tensor,
    q_stride: tl.tensor, k_stride: tl.tensor, v_stride: tl.tensor, blocks: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, SCALE: tl.constexpr,
    CAUSAL: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DIM_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    segment = tl.program_id(0) // blocks
    head = tl.program_id(1)
    first_row = (blocks - 1 - tl.program_id(0) % blocks) * ROWS  # Late queries see the most keys, so they start first.
    start = tl.load(starts + segment)
    length = tl.load(starts + segment + 1) - start
    if first_row >= length:
        return
    row = first_row + tl.arange(0, ROWS)
    d = tl.arange(0, DIM_BLOCK)[None, :]
    token = (start + row).to(tl.int64)
    mask = (row < length)[:, None] & (d < DIM)
    queries = tl.load(q + token[:, None] * q_stride + head * DIM + d, mask, 0.0)
    acc = tl.zeros((ROWS, DIM_BLOCK), tl.float32)
    row_sum = tl.zeros((ROWS,), tl.float32)
    row_max = tl.full((ROWS,), -float("inf"), tl.float32)
    k += head // GROUP * PAGE * DIM  # PAGE is 1 for packed keys.
    v += head // GROUP * PAGE * DIM

    if table is None:
        parent = tl.load(parents + segment)
        begin = tl.load(starts + parent, parent >= 0, 0)  # With no parent, the range is empty.
        end = tl.load(starts + parent + 1, parent >= 0, 0)
        acc, row_max, row_sum = absorb(
            queries, acc, row_max, row_sum, k, v, k_stride, v_stride, None,
            begin, end, end - 1, SCALE, DIM, PAGE, COLUMNS,
        )  # fmt: skip
        k += start.to(tl.int64) * k_stride
        v += start.to(tl.int64) * v_stride
        cached_length = 0
    else:
        table += segment.to(tl.int64) * table_stride
        cached_length = tl.load(lengths + segment) - length
    if CAUSAL:
        unmasked_end = (cached_length + first_row + 1) // COLUMNS * COLUMNS
        end = cached_length + tl.minimum(first_row + ROWS, length)
        last_visible = tl.minimum(cached_length + row, end - 1)[:, None]
    else:
        unmasked_end = length // COLUMNS * COLUMNS
        end = length
        last_visible = length - 1
    acc, row_max, row_sum = absorb(
        queries, acc, row_max, row_sum, k, v, k_stride, v_stride, table,
        0, unmasked_end, None, SCALE, DIM, PAGE, COLUMNS,
    )  # fmt: skip
    acc, row_max, row_sum = absorb(
        queries, acc, row_max, row_sum, k, v, k_stride, v_stride, table,
        unmasked_end, end, last_visible, SCALE, DIM, PAGE, COLUMNS,
    )  # fmt: skip

    tl.store(out + (token[:, None] * HEADS + head) * DIM + d, acc / row_sum[:, None], mask)
    if lse is not None:  # The factor is ln(2), which turns base 2 back into natural logarithms.
        tl.store(lse + token * HEADS + head, (row_max + tl.log2(row_sum)) * 0.6931471805599453, row < length)


def base_two_scale(dim: int) -> float:
    return math.log2(math.e) / math.sqrt(dim)


def attend(
    q: Tensor, k: Tensor, v: Tensor, lse: Tensor | None, segments: Segments, table: PageTable | None, causal: bool
) -> Tensor:
    """Attention over packed keys or, given a table, over pages."""
    _, heads, dim = q.shape
    tile = attention_tile(q, k)
    out = q.new_empty(q.shape)
    blocks = triton.cdiv(segments.longest, tile.rows)
    paging = (table.pages, table.lengths, table.pages.stride(0)) if table else (None, None, 0)
    register_limit = all_registers(q) if card(q.device).shared_memory < 160_000 else {}
    launch(
        _attend, (len(segments) * blocks, heads),
        q, k, v, out, lse, segments.starts, segments.parents, *paging, q.stride(0), k.stride(0), v.stride(0), blocks,
        HEADS=heads, GROUP=heads // k.shape[1], DIM=dim, PAGE=k.shape[2] if table else 1, SCALE=base_two_scale(dim),
        CAUSAL=causal, ROWS=tile.rows, COLUMNS=tile.columns, DIM_BLOCK=padded(dim),
        num_warps=tile.warps, num_stages=tile.stages, **register_limit,
    )  # fmt: skip
    return out


def attention(
    q: Tensor, k: Tensor, v: Tensor, segments: Segments, *, causal: bool = True, lse: Tensor | None = None
) -> Tensor:
    return attend(unit_stride(q, 2), unit_stride(k, 2), unit_stride(v, 2), lse, segments, None, causal)

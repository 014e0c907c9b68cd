"""out = softmax(q k^T / sqrt(D)) v, causal, for q [T, heads, D] and k, v [pages, kv_heads, page_size, D].

Long segments run the prefill kernel of `attention` through the page table. Those of a few tokens, which are decoded or
verified, use split-KV decoding (flash-decoding). One program of `_decode` owns one segment, one KV head and one split
of the keys, and serves all the tokens and query heads from one read of them. For each it writes a partial result of
D + 2 floats: the unnormalised output, the maximum score and the sum of exponentials. `_merge` combines those. The
splits follow from a sequence's own length, so its result depends neither on the batch nor on the threads.
"""

import itertools
import math

from torch import Tensor

from zoo.kernels.contract import expect_table_within
from zoo.kernels.cpu.launch import fp32, in_dtype, kernel
from zoo.kernels.cpu.pages import is_int8, read_row, row_width
from zoo.kernels.cpu.recording import temporary
from zoo.kernels.cpu.simd import (
    LANES,
    WIDE,
    Pointer,
    at,
    exp,
    fill,
    fill_wide,
    inline,
    largest,
    load,
    load_wide,
    prefetch,
    scratch,
    store,
    store_totals,
    total,
)
from zoo.kernels.cpu.tile import clear
from zoo.kernels.layout import Pages, PageTable, Segments, unit_stride
from zoo.kernels.ops.attention.cpu import FEW_TOKENS, MAX_DIM, attend, prepare_queries

_MIN_SPLIT_KEYS, _MOST_SPLITS = 128, 32
BLOCK_KEYS = 16  # The engine's page size, and a multiple of LANES.
SCORES_SIZE, BLOCK_SIZE = 2 * BLOCK_KEYS, MAX_DIM * BLOCK_KEYS


@inline
def score_block(
    q0: Pointer, q1: Pointer, k: Pointer, prefetch_offset: int, count: int, dim: int, factor: float, scores: Pointer
) -> None:
    """Fill scores [2, BLOCK_KEYS] for two queries and `count` adjacent keys, four keys at a time.

    `prefetch_offset` leads from these keys to the same slots of the sequence's next page.
    """
    scale, sums = scratch(1), scratch(8)
    scale[0] = factor
    for j0 in range(0, count, 4):
        # A short last group repeats its last key, which avoids a second loop for the remainder.
        j1, j2, j3 = min(j0 + 1, count - 1), min(j0 + 2, count - 1), min(j0 + 3, count - 1)
        k0, k1, k2, k3 = at(k, j0 * dim), at(k, j1 * dim), at(k, j2 * dim), at(k, j3 * dim)
        a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = fill(0.0)  # a0 to a3 accumulate for q0, and b0 to b3 for q1.
        for d in range(0, dim, LANES):
            if prefetch_offset:
                for line in range(0, 4 * LANES, 16):
                    prefetch(k0, prefetch_offset + 4 * d + line)
            remaining = dim - d
            a, b = load(q0, d, remaining), load(q1, d, remaining)
            x0, x1 = load(k0, d, remaining), load(k1, d, remaining)
            x2, x3 = load(k2, d, remaining), load(k3, d, remaining)
            a0, a1, a2, a3 = a0 + a * x0, a1 + a * x1, a2 + a * x2, a3 + a * x3
            b0, b1, b2, b3 = b0 + b * x0, b1 + b * x1, b2 + b * x2, b3 + b * x3
        store_totals(sums, (a0, a1, a2, a3, b0, b1, b2, b3))
        for j in range(4):
            scores[j0 + j], scores[BLOCK_KEYS + j0 + j] = sums[j] * scale[0], sums[4 + j] * scale[0]


@inline
def _softmax_step(scores: Pointer, count: int, stats: Pointer) -> float:
    """Replace scores with exp(score - max), and update `stats`, the running maximum and sum.

    Returns the factor that rescales the output so far to the new maximum.
    """
    padded_count = (count + LANES - 1) // LANES * LANES
    for j in range(count, padded_count):
        scores[j] = -math.inf
    new_max = stats[0]
    sums = fill(0.0)
    for j in range(0, padded_count, LANES):
        new_max = max(new_max, largest(load(scores, j, LANES)))
    for j in range(0, padded_count, LANES):
        p = exp(load(scores, j, LANES) - new_max)
        store(scores, j, p, LANES)
        sums += p
    rescale = math.exp(stats[0] - new_max) if stats[0] < new_max else 1.0
    stats[0], stats[1] = new_max, stats[1] * rescale + total(sums)
    return rescale


@inline
def attend_block(
    q: Pointer, k: Pointer, v: Pointer, prefetch_offset: int, count: int, dim: int,
    partial: Pointer, head_stride: int, two_heads: bool,
) -> None:  # fmt: skip
    """Add `count` adjacent keys to one head's partial result and, if `two_heads`, to the next head's.

    Two heads share each load of k and v. A single head takes both places, and its second result is dropped.
    """
    p = scratch(SCORES_SIZE)
    next_partial = at(partial, head_stride * two_heads)
    score_block(q, at(q, dim * two_heads), k, prefetch_offset, count, dim, 1.0 / math.sqrt(dim), p)
    rescale = _softmax_step(p, count, at(partial, dim))
    next_rescale = _softmax_step(at(p, BLOCK_KEYS), count, at(next_partial, dim)) if two_heads else 0.0
    for d in range(0, dim, 2 * WIDE):
        remaining0, remaining1 = dim - d, dim - d - WIDE
        a0 = load_wide(partial, d, remaining0) * rescale
        a1 = load_wide(partial, d + WIDE, remaining1) * rescale
        b0 = load_wide(next_partial, d, remaining0) * next_rescale
        b1 = load_wide(next_partial, d + WIDE, remaining1) * next_rescale
        for j in range(count):
            if prefetch_offset:
                for line in range(0, 2 * WIDE, 16):
                    prefetch(v, prefetch_offset + d * count + j * 2 * WIDE + line)
            v0, v1 = load_wide(v, j * dim + d, remaining0), load_wide(v, j * dim + d + WIDE, remaining1)
            a0, a1 = a0 + p[j] * v0, a1 + p[j] * v1
            b0, b1 = b0 + p[BLOCK_KEYS + j] * v0, b1 + p[BLOCK_KEYS + j] * v1
        store(partial, d, a0, remaining0)
        store(partial, d + WIDE, a1, remaining1)
        if two_heads:
            store(next_partial, d, b0, remaining0)
            store(next_partial, d + WIDE, b1, remaining1)


@inline
def _split_keys(length: int) -> int:
    keys = _MIN_SPLIT_KEYS
    while keys * _MOST_SPLITS < length:
        keys *= 2
    return keys


@kernel
def _decode(
    program: int, q: Pointer, k: Pointer, v: Pointer, partials: Pointer,
    starts: Pointer, table: Pointer, lengths: Pointer, q_stride: int, table_stride: int, page_size: int,
    heads: int, kv_heads: int, dim: int, splits: int, most_tokens: int,
) -> None:  # fmt: skip
    segment, kv_head, split = program // (kv_heads * splits), program // splits % kv_heads, program % splits
    tokens, length = int(starts[segment + 1] - starts[segment]), int(lengths[segment])
    key = split * _split_keys(length)
    end = min(length, key + _split_keys(length))
    if tokens > FEW_TOKENS or key >= end:
        return
    group, width, head_stride = heads // kv_heads, row_width(k, dim), splits * (dim + 2)
    wide_keys, wide_values = scratch(BLOCK_SIZE), scratch(BLOCK_SIZE)
    pages, own_partials = at(table, segment * table_stride), at(partials, segment * most_tokens * heads * head_stride)
    first_head, last_head = kv_head * group, (kv_head + 1) * group - 1
    for token in range(tokens):
        for head in range(first_head, last_head + 1):
            partial = at(own_partials, (token * heads + head) * head_stride + split * (dim + 2))
            clear(partial, dim + 2)
            partial[dim] = -math.inf
    while key < end:
        logical_page, slot = divmod(key, page_size)
        count = min(BLOCK_KEYS, end - key, page_size - slot)
        page = int(pages[logical_page])
        offset = ((page * kv_heads + kv_head) * page_size + slot) * width
        next_page = pages[min(key + page_size, length - 1) // page_size]
        ahead = (next_page - page) * kv_heads * page_size * width
        for j in range(count if is_int8(k) else 0):  # Codes are widened once, for all the heads of the group.
            for line in range(0, width, 64):
                prefetch(k, offset + ahead + j * width + line)
                prefetch(v, offset + ahead + j * width + line)
            read_row(at(k, offset + j * width), at(wide_keys, j * dim), dim)
            read_row(at(v, offset + j * width), at(wide_values, j * dim), dim)
        for token in range(max(0, key + tokens - length), tokens):
            visible = min(count, length - tokens + token + 1 - key)
            for head in range(first_head, last_head + 1, 2):
                partial = at(own_partials, (token * heads + head) * head_stride + split * (dim + 2))
                query = at(q, (starts[segment] + token) * q_stride + head * dim)
                if is_int8(k):
                    attend_block(query, wide_keys, wide_values, 0, visible, dim, partial, head_stride, head < last_head)
                else:
                    keys, values = at(k, offset), at(v, offset)
                    attend_block(query, keys, values, ahead, visible, dim, partial, head_stride, head < last_head)
                ahead = 0  # The first queries have asked for the next page.
        key += count


@inline
def merge_splits(partial: Pointer, used: int, dim: int, out: Pointer) -> float:
    """Write one head's output from its partial results [used, D + 2], and return its log-sum-exp."""
    size = dim + 2
    row_max = partial[dim]
    row_sum = 0.0
    for split in range(used):
        row_max = max(row_max, partial[split * size + dim])
    for split in range(used):  # Each split's maximum is overwritten with the factor that rescales the split.
        partial[split * size + dim] = math.exp(partial[split * size + dim] - row_max)
        row_sum += partial[split * size + dim] * partial[split * size + dim + 1]
    for d in range(0, dim, WIDE):
        acc = fill_wide(0.0)
        for split in range(used):
            acc += partial[split * size + dim] * load_wide(partial, split * size + d, dim - d)
        store(out, d, acc / row_sum, dim - d)
    return row_max + math.log(row_sum)


@kernel
def _merge(
    program: int, partials: Pointer, out: Pointer, starts: Pointer, lengths: Pointer,
    heads: int, dim: int, splits: int, most_tokens: int,
) -> None:  # fmt: skip
    segment, token, head = program // (most_tokens * heads), program // heads % most_tokens, program % heads
    if not token < starts[segment + 1] - starts[segment] <= FEW_TOKENS:
        return
    size, keys = dim + 2, _split_keys(lengths[segment])
    partial, used = at(partials, program * splits * size), (lengths[segment] + keys - 1) // keys  # [splits, D + 2]
    merge_splits(partial, used, dim, at(out, ((starts[segment] + token) * heads + head) * dim))


def paged_attention(q: Tensor, pages: Pages, table: PageTable, segments: Segments) -> Tensor:
    page_count, kv_heads, page_size, _ = pages.keys.shape
    expect_table_within(table, segments.starts, page_count, page_size)
    queries = prepare_queries(q)
    out = queries.new_empty(q.shape)
    if segments.longest > FEW_TOKENS:
        attend(queries, pages.keys, pages.values, out, None, segments, table, causal=True)
    (_, heads, dim), batch = q.shape, len(segments)
    lengths = [end - start for start, end in itertools.pairwise(segments.starts.tolist())]
    if most_tokens := max((length for length in lengths if length <= FEW_TOKENS), default=0):
        splits = min(_MOST_SPLITS, math.ceil(table.pages.shape[1] * page_size / _MIN_SPLIT_KEYS))
        queries = unit_stride(fp32(queries), 2)
        partials = temporary(queries, batch, most_tokens, heads, splits, dim + 2)
        _decode[batch * kv_heads * splits](
            queries, pages.keys, pages.values, partials, segments.starts, table.pages, table.lengths,
            queries.stride(0), table.pages.stride(0), page_size, heads, kv_heads, dim, splits, most_tokens,
        )  # fmt: skip
        _merge[batch * most_tokens * heads](
            partials, out, segments.starts, table.lengths, heads, dim, splits, most_tokens
        )
    return in_dtype(out, q.dtype)

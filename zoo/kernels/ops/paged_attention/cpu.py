"""out = softmax(q k^T / sqrt(D)) v, causal, for q [T, heads, D] and k, v [pages, kv_heads, page_size, D].

Segments of several tokens run the prefill kernel of `attention` through the page table. Single tokens use split-KV
decoding (flash-decoding). One program of `_decode` owns one segment, one KV head and one split of the keys, and serves
all the query heads of the group from one read of them. For each head it writes a partial result of D + 2 floats: the
unnormalised output, the maximum score and the sum of exponentials. One program of `_merge` combines one segment's.
"""

import itertools
import math

import torch
from torch import Tensor

from zoo.errors import KernelError
from zoo.kernels.cpu.launch import from_fp32, kernel
from zoo.kernels.cpu.pages import is_int8, read_row, row_width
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
    total,
)
from zoo.kernels.cpu.tile import clear
from zoo.kernels.layout import Pages, PageTable, Segments
from zoo.kernels.ops.attention.cpu import MAX_DIM, attend, prepare_queries

_MIN_SPLIT_KEYS = 128
_BLOCK_KEYS = 16  # The engine's page size, and a multiple of LANES.
_SCORES_SIZE, _BLOCK_SIZE = 2 * _BLOCK_KEYS, MAX_DIM * _BLOCK_KEYS


@inline
def _score(q0: Pointer, q1: Pointer, k: Pointer, prefetch_offset: int, count: int, dim: int, scores: Pointer) -> None:
    """Fill scores [2, _BLOCK_KEYS] for two queries and `count` adjacent keys, four keys at a time.

    `prefetch_offset` leads from these keys to the same slots of the sequence's next page.
    """
    scale = 1.0 / math.sqrt(dim)
    for j0 in range(0, count, 4):
        # A short last group repeats its last key, which avoids a second loop for the remainder.
        j1, j2, j3 = min(j0 + 1, count - 1), min(j0 + 2, count - 1), min(j0 + 3, count - 1)
        k0, k1, k2, k3 = at(k, j0 * dim), at(k, j1 * dim), at(k, j2 * dim), at(k, j3 * dim)
        a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = fill(0.0)  # a0 to a3 accumulate for q0, and b0 to b3 for q1.
        for d in range(0, dim, LANES):
            for line in range(0, 4 * LANES, 16):
                prefetch(k0, prefetch_offset + 4 * d + line)
            remaining = dim - d
            a, b = load(q0, d, remaining), load(q1, d, remaining)
            x0, x1 = load(k0, d, remaining), load(k1, d, remaining)
            x2, x3 = load(k2, d, remaining), load(k3, d, remaining)
            a0, a1, a2, a3 = a0 + a * x0, a1 + a * x1, a2 + a * x2, a3 + a * x3
            b0, b1, b2, b3 = b0 + b * x0, b1 + b * x1, b2 + b * x2, b3 + b * x3
        for j, q0_sums, q1_sums in ((j0, a0, b0), (j1, a1, b1), (j2, a2, b2), (j3, a3, b3)):
            scores[j], scores[_BLOCK_KEYS + j] = total(q0_sums) * scale, total(q1_sums) * scale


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
def _attend_block(
    q: Pointer, k: Pointer, v: Pointer, prefetch_offset: int, count: int, dim: int,
    partial: Pointer, head_stride: int, two_heads: bool,
) -> None:  # fmt: skip
    """Add `count` adjacent keys to one head's partial result and, if `two_heads`, to the next head's.

    Two heads share each load of k and v. A single head takes both places, and its second result is dropped.
    """
    p = scratch(_SCORES_SIZE)
    next_partial = at(partial, head_stride * two_heads)
    _score(q, at(q, dim * two_heads), k, prefetch_offset, count, dim, p)
    rescale = _softmax_step(p, count, at(partial, dim))
    next_rescale = _softmax_step(at(p, _BLOCK_KEYS), count, at(next_partial, dim)) if two_heads else 0.0
    for d in range(0, dim, 2 * WIDE):
        remaining0, remaining1 = dim - d, dim - d - WIDE
        a0 = load_wide(partial, d, remaining0) * rescale
        a1 = load_wide(partial, d + WIDE, remaining1) * rescale
        b0 = load_wide(next_partial, d, remaining0) * next_rescale
        b1 = load_wide(next_partial, d + WIDE, remaining1) * next_rescale
        for j in range(count):
            for line in range(0, 2 * WIDE, 16):
                prefetch(v, prefetch_offset + d * count + j * 2 * WIDE + line)
            v0, v1 = load_wide(v, j * dim + d, remaining0), load_wide(v, j * dim + d + WIDE, remaining1)
            a0, a1 = a0 + p[j] * v0, a1 + p[j] * v1
            b0, b1 = b0 + p[_BLOCK_KEYS + j] * v0, b1 + p[_BLOCK_KEYS + j] * v1
        store(partial, d, a0, remaining0)
        store(partial, d + WIDE, a1, remaining1)
        if two_heads:
            store(next_partial, d, b0, remaining0)
            store(next_partial, d + WIDE, b1, remaining1)


@kernel
def _decode(
    program: int, q: Pointer, k: Pointer, v: Pointer, partials: Pointer,
    starts: Pointer, table: Pointer, lengths: Pointer,
    q_stride: int, table_stride: int, page_size: int, heads: int, kv_heads: int, dim: int, splits: int,
) -> None:  # fmt: skip
    segment = program // (kv_heads * splits)
    kv_head = program // splits % kv_heads
    split = program % splits
    if starts[segment + 1] - starts[segment] != 1:
        return
    group, width = heads // kv_heads, row_width(k, dim)
    wide_keys, wide_values = scratch(_BLOCK_SIZE), scratch(_BLOCK_SIZE)
    pages = at(table, segment * table_stride)
    first_head, last_head = kv_head * group, (kv_head + 1) * group - 1
    for head in range(first_head, last_head + 1):
        partial = at(partials, ((segment * heads + head) * splits + split) * (dim + 2))
        clear(partial, dim + 2)
        partial[dim] = -math.inf
    key = lengths[segment] * split // splits
    end = lengths[segment] * (split + 1) // splits
    while key < end:
        logical_page, slot = divmod(key, page_size)
        count = min(_BLOCK_KEYS, end - key, page_size - slot)
        page = int(pages[logical_page])
        offset = ((page * kv_heads + kv_head) * page_size + slot) * width
        next_page = pages[min(key + page_size, end - 1) // page_size]
        prefetch_offset = (next_page - page) * kv_heads * page_size * width
        for j in range(count if is_int8(k) else 0):  # Codes are widened once, for all the heads of the group.
            for line in range(0, width, 64):
                prefetch(k, offset + prefetch_offset + j * width + line)
                prefetch(v, offset + prefetch_offset + j * width + line)
            read_row(at(k, offset + j * width), at(wide_keys, j * dim), dim)
            read_row(at(v, offset + j * width), at(wide_values, j * dim), dim)
        for head in range(first_head, last_head + 1, 2):
            partial = at(partials, ((segment * heads + head) * splits + split) * (dim + 2))
            query, head_stride = at(q, starts[segment] * q_stride + head * dim), splits * (dim + 2)
            if is_int8(k):
                _attend_block(query, wide_keys, wide_values, 0, count, dim, partial, head_stride, head < last_head)
            else:
                keys, values = at(k, offset), at(v, offset)
                _attend_block(query, keys, values, prefetch_offset, count, dim, partial, head_stride, head < last_head)
        key += count


@kernel
def _merge(segment: int, partials: Pointer, out: Pointer, starts: Pointer, heads: int, dim: int, splits: int) -> None:
    if starts[segment + 1] - starts[segment] != 1:
        return
    size = dim + 2
    for head in range(heads):
        partial = at(partials, (segment * heads + head) * splits * size)  # [splits, D + 2]
        row_max = partial[dim]
        row_sum = 0.0
        for split in range(splits):
            row_max = max(row_max, partial[split * size + dim])
        for split in range(splits):  # Each split's maximum is overwritten with the factor that rescales the split.
            partial[split * size + dim] = math.exp(partial[split * size + dim] - row_max)
            row_sum += partial[split * size + dim] * partial[split * size + dim + 1]
        for d in range(0, dim, WIDE):
            acc = fill_wide(0.0)
            for split in range(splits):
                acc += partial[split * size + dim] * load_wide(partial, split * size + d, dim - d)
            store(out, (starts[segment] * heads + head) * dim + d, acc / row_sum, dim - d)


def _check_table(table: PageTable, segments: Segments, pages: int, page_size: int) -> None:
    spans = itertools.pairwise(segments.starts.tolist())
    for row, length, (start, end) in zip(table.pages.tolist(), table.lengths.tolist(), spans, strict=True):
        used = row[: math.ceil(length / page_size)]
        if not (end - start <= length <= len(row) * page_size and min(used) >= 0 and max(used) < pages):
            raise KernelError(f"the table must hold each segment's own tokens, in pages from 0 to {pages - 1}")


def paged_attention(q: Tensor, pages: Pages, table: PageTable, segments: Segments) -> Tensor:
    page_count, kv_heads, page_size, _ = pages.keys.shape
    _check_table(table, segments, page_count, page_size)
    queries = prepare_queries(q)
    out = queries.new_empty(q.shape)
    if segments.longest > 1:
        attend(queries, pages.keys, pages.values, out, None, segments, table, causal=True)
    may_have_single_tokens = segments.tokens < len(segments) * segments.longest or segments.longest == 1
    if may_have_single_tokens:
        batch = len(segments)
        _, heads, dim = q.shape
        wanted_splits = math.ceil(4 * torch.get_num_threads() / (batch * kv_heads))  # Four programs a thread.
        splits = max(1, min(wanted_splits, table.pages.shape[1] * page_size // _MIN_SPLIT_KEYS))
        partials = queries.new_empty(batch, heads, splits, dim + 2)
        _decode[batch * kv_heads * splits](
            queries, pages.keys, pages.values, partials, segments.starts, table.pages, table.lengths,
            queries.stride(0), table.pages.stride(0), page_size, heads, kv_heads, dim, splits,
        )  # fmt: skip
        _merge[batch](partials, out, segments.starts, heads, dim, splits)
    return from_fp32(out, q.dtype)

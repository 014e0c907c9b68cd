"""Attention of q [T, heads, D] over pages [pages, kv_heads, page_size, D].

A segment of several tokens runs the packed attention kernel through its page table. For a single token, one program
owns one key head and one split of the keys, and serves the head's whole group from one read of them. Each split
leaves its unnormalised output, peak score and sum of weights, which a second kernel merges.
"""

import itertools
import math

import torch
from torch import Tensor

from zoo.errors import KernelError
from zoo.kernels.cpu.launch import kernel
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
from zoo.kernels.ops.attention.cpu import attend, prepare_queries

_SHORTEST_SPLIT = 128


@inline
def _absorb(q: Pointer, k: Pointer, v: Pointer, count: int, dim: int, partial: Pointer, weights: Pointer) -> None:
    """Add `count` adjacent keys, at most LANES, to one query's `partial`: D outputs, then the peak and the sum."""
    scale = 1.0 / math.sqrt(dim)
    store(weights, 0, fill(-math.inf), LANES)
    for j in range(count):
        dot = fill(0.0)
        for d in range(0, dim, LANES):
            prefetch(v, j * dim + d)
            dot += load(q, d, dim - d) * load(k, j * dim + d, dim - d)
        weights[j] = total(dot) * scale
    scores = load(weights, 0, LANES)
    peak = max(partial[dim], largest(scores))
    shrink = math.exp(partial[dim] - peak)
    store(weights, 0, exp(scores - peak), LANES)
    partial[dim], partial[dim + 1] = peak, partial[dim + 1] * shrink + total(load(weights, 0, LANES))
    for d in range(0, dim, WIDE):
        result = load_wide(partial, d, dim - d) * shrink
        for j in range(count):
            result += weights[j] * load_wide(v, j * dim + d, dim - d)
        store(partial, d, result, dim - d)


@kernel
def _decode(
    program: int, q: Pointer, k: Pointer, v: Pointer, partials: Pointer,
    starts: Pointer, table: Pointer, lengths: Pointer,
    q_stride: int, table_stride: int, page_size: int, heads: int, kv_heads: int, dim: int, splits: int,
) -> None:  # fmt: skip
    segment, kv_head, split = program // (kv_heads * splits), program // splits % kv_heads, program % splits
    if starts[segment + 1] - starts[segment] != 1:
        return
    group, weights = heads // kv_heads, scratch(LANES)
    own = range(kv_head * group, (kv_head + 1) * group)
    for head in own:
        partial = at(partials, ((segment * heads + head) * splits + split) * (dim + 2))
        clear(partial, dim + 2)
        partial[dim] = -math.inf
    key, end = lengths[segment] * split // splits, lengths[segment] * (split + 1) // splits
    while key < end:
        count = min(LANES, end - key, page_size - key % page_size)
        page = int(table[segment * table_stride + key // page_size])
        place = ((page * kv_heads + kv_head) * page_size + key % page_size) * dim
        for head in own:
            partial = at(partials, ((segment * heads + head) * splits + split) * (dim + 2))
            _absorb(
                at(q, starts[segment] * q_stride + head * dim), at(k, place), at(v, place), count, dim, partial, weights
            )
        key += count


@kernel
def _merge(segment: int, partials: Pointer, out: Pointer, starts: Pointer, heads: int, dim: int, splits: int) -> None:
    if starts[segment + 1] - starts[segment] != 1:
        return
    size = dim + 2
    for head in range(heads):
        own = at(partials, (segment * heads + head) * splits * size)
        peak, weight_sum = own[dim], 0.0
        for split in range(splits):
            peak = max(peak, own[split * size + dim])
        for split in range(splits):
            own[split * size + dim] = math.exp(own[split * size + dim] - peak)
            weight_sum += own[split * size + dim] * own[split * size + dim + 1]
        for d in range(0, dim, WIDE):
            result = fill_wide(0.0)
            for split in range(splits):
                result += own[split * size + dim] * load_wide(own, split * size + d, dim - d)
            store(out, (starts[segment] * heads + head) * dim + d, result / weight_sum, dim - d)


def _check_table(table: PageTable, segments: Segments, pages: int, page_size: int) -> None:
    spans = itertools.pairwise(segments.starts.tolist())
    for row, length, (start, end) in zip(table.pages.tolist(), table.lengths.tolist(), spans, strict=True):
        used = row[: math.ceil(length / page_size)]
        if not (end - start <= length <= len(row) * page_size and min(used) >= 0 and max(used) < pages):
            raise KernelError(f"the table must hold each segment's own tokens, in pages from 0 to {pages - 1}")


def paged_attention(q: Tensor, pages: Pages, table: PageTable, segments: Segments) -> Tensor:
    _check_table(table, segments, pages.keys.shape[0], pages.keys.shape[2])
    queries = prepare_queries(q)
    out = queries.new_empty(q.shape)
    if segments.longest > 1:
        attend(queries, pages.keys, pages.values, out, None, segments, table, causal=True)
    if segments.tokens < len(segments) * segments.longest or segments.longest == 1:
        count, (_, heads, dim), (_, kv_heads, page_size, _) = len(segments), q.shape, pages.keys.shape
        wanted = math.ceil(4 * torch.get_num_threads() / (count * kv_heads))
        splits = max(1, min(wanted, table.pages.shape[1] * page_size // _SHORTEST_SPLIT))
        partials = queries.new_empty(count, heads, splits, dim + 2)
        _decode[count * kv_heads * splits](
            queries, pages.keys, pages.values, partials, segments.starts, table.pages, table.lengths,
            queries.stride(0), table.pages.stride(0), page_size, heads, kv_heads, dim, splits,
        )  # fmt: skip
        _merge[count](partials, out, segments.starts, heads, dim, splits)
    return out.to(q.dtype)

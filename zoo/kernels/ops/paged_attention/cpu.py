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
_KEYS = 16  # At a time: a page of the engine's, and a whole number of vectors.
_SCORES = 2 * _KEYS


@inline
def _score(q0: Pointer, q1: Pointer, k: Pointer, ahead: int, count: int, dim: int, scores: Pointer) -> None:
    """Two queries by `count` adjacent keys, four at a time. The keys `ahead` of these are fetched meanwhile."""
    scale = 1.0 / math.sqrt(dim)
    for j0 in range(0, count, 4):
        j1, j2, j3 = min(j0 + 1, count - 1), min(j0 + 2, count - 1), min(j0 + 3, count - 1)
        k0, k1, k2, k3 = at(k, j0 * dim), at(k, j1 * dim), at(k, j2 * dim), at(k, j3 * dim)
        a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = fill(0.0)
        for d in range(0, dim, LANES):
            for line in range(0, 4 * LANES, 16):
                prefetch(k0, ahead + 4 * d + line)
            left = dim - d
            a, b = load(q0, d, left), load(q1, d, left)
            x0, x1, x2, x3 = load(k0, d, left), load(k1, d, left), load(k2, d, left), load(k3, d, left)
            a0, a1, a2, a3 = a0 + a * x0, a1 + a * x1, a2 + a * x2, a3 + a * x3
            b0, b1, b2, b3 = b0 + b * x0, b1 + b * x1, b2 + b * x2, b3 + b * x3
        for j, first, second in ((j0, a0, b0), (j1, a1, b1), (j2, a2, b2), (j3, a3, b3)):
            scores[j], scores[_KEYS + j] = total(first) * scale, total(second) * scale


@inline
def _weigh(scores: Pointer, count: int, stats: Pointer) -> float:
    """Turn scores into weights, and update the peak and the sum in `stats`. Returns what the outputs shrink by."""
    scores_end = (count + LANES - 1) // LANES * LANES
    for j in range(count, scores_end):
        scores[j] = -math.inf
    peak, sums = stats[0], fill(0.0)
    for j in range(0, scores_end, LANES):
        peak = max(peak, largest(load(scores, j, LANES)))
    for j in range(0, scores_end, LANES):
        weights = exp(load(scores, j, LANES) - peak)
        store(scores, j, weights, LANES)
        sums += weights
    shrink = math.exp(stats[0] - peak) if stats[0] < peak else 1.0
    stats[0], stats[1] = peak, stats[1] * shrink + total(sums)
    return shrink


@inline
def _absorb(
    q: Pointer, k: Pointer, v: Pointer, ahead: int, count: int, dim: int, partial: Pointer, pitch: int, pair: bool
) -> None:
    """Add adjacent keys to a query's `partial` (D outputs, the peak, the sum) and, if `pair`, to the next query's."""
    weights, other = scratch(_SCORES), at(partial, pitch * pair)
    _score(q, at(q, dim * pair), k, ahead, count, dim, weights)
    shrink = _weigh(weights, count, at(partial, dim))
    other_shrink = _weigh(at(weights, _KEYS), count, at(other, dim)) if pair else 0.0
    for d in range(0, dim, 2 * WIDE):
        left, right = dim - d, dim - d - WIDE
        a0, a1 = load_wide(partial, d, left) * shrink, load_wide(partial, d + WIDE, right) * shrink
        b0, b1 = load_wide(other, d, left) * other_shrink, load_wide(other, d + WIDE, right) * other_shrink
        for j in range(count):
            for line in range(0, 2 * WIDE, 16):
                prefetch(v, ahead + d * count + j * 2 * WIDE + line)
            x0, x1 = load_wide(v, j * dim + d, left), load_wide(v, j * dim + d + WIDE, right)
            a0, a1 = a0 + weights[j] * x0, a1 + weights[j] * x1
            b0, b1 = b0 + weights[_KEYS + j] * x0, b1 + weights[_KEYS + j] * x1
        store(partial, d, a0, left)
        store(partial, d + WIDE, a1, right)
        if pair:
            store(other, d, b0, left)
            store(other, d + WIDE, b1, right)


@kernel
def _decode(
    program: int, q: Pointer, k: Pointer, v: Pointer, partials: Pointer,
    starts: Pointer, table: Pointer, lengths: Pointer,
    q_stride: int, table_stride: int, page_size: int, heads: int, kv_heads: int, dim: int, splits: int,
) -> None:  # fmt: skip
    segment, kv_head, split = program // (kv_heads * splits), program // splits % kv_heads, program % splits
    if starts[segment + 1] - starts[segment] != 1:
        return
    group, pages = heads // kv_heads, at(table, segment * table_stride)
    first, last = kv_head * group, (kv_head + 1) * group - 1
    for head in range(first, last + 1):
        partial = at(partials, ((segment * heads + head) * splits + split) * (dim + 2))
        clear(partial, dim + 2)
        partial[dim] = -math.inf
    key, end = lengths[segment] * split // splits, lengths[segment] * (split + 1) // splits
    while key < end:
        index, offset = divmod(key, page_size)
        count, page = min(_KEYS, end - key, page_size - offset), int(pages[index])
        place = ((page * kv_heads + kv_head) * page_size + offset) * dim
        ahead = (pages[min(key + page_size, end - 1) // page_size] - page) * kv_heads * page_size * dim
        for head in range(first, last + 1, 2):
            partial = at(partials, ((segment * heads + head) * splits + split) * (dim + 2))
            query = at(q, starts[segment] * q_stride + head * dim)
            _absorb(query, at(k, place), at(v, place), ahead, count, dim, partial, splits * (dim + 2), head < last)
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

"""The gradients of attention for q [T, heads, D] and k, v [T, kv_heads, D], on the register tile.

A query is a (token, head of the group) pair. One program of `_of_queries` owns WIDE queries of one segment and key
head, and walks the keys that they see. One of `_of_keys` owns WIDE keys, and walks the queries of their segment and of
its children. What a program owns lies along the vector lanes, so nothing is summed across lanes or programs.
"""

import math

from torch import Tensor

from zoo.kernels.cpu.launch import fp32, kernel
from zoo.kernels.cpu.simd import WIDE, Pointer, at, exp, if_less, inline, load_wide, scratch, store
from zoo.kernels.cpu.tile import TILE_ROWS, clear, copy, multiply
from zoo.kernels.layout import Segments
from zoo.kernels.ops.attention.cpu import MAX_DIM

_ROWS = 8 * TILE_ROWS
_PITCH = MAX_DIM + 16
_BLOCK, _SCORES, _PANEL = _ROWS * _PITCH, _ROWS * WIDE, _PITCH * WIDE


@inline
def _zeros(memory: Pointer, count: int) -> Pointer:
    clear(memory, count)
    return memory


@inline
def _across(rows: Pointer, count: int, panel: Pointer, dim: int, scores: Pointer) -> None:
    for j in range(0, count, TILE_ROWS):
        multiply(at(rows, j * _PITCH), _PITCH, 1, panel, dim, at(scores, j * WIDE), False)


@inline
def _gather(rows: Pointer, count: int, weights: Pointer, dim: int, result: Pointer) -> None:
    for d in range(0, dim, TILE_ROWS):
        multiply(at(rows, d), 1, _PITCH, weights, count, at(result, d * WIDE), True)


@inline
def _to_lane(source: Pointer, panel: Pointer, lane: int, dim: int, factor: float) -> None:
    for d in range(dim):
        panel[d * WIDE + lane] = source[d] * factor


@inline
def _from_lane(panel: Pointer, lane: int, target: Pointer, dim: int, factor: float) -> None:
    for d in range(dim):
        target[d] = panel[d * WIDE + lane] * factor


@kernel
def _of_queries(
    program: int, q: Pointer, k: Pointer, v: Pointer, lse: Pointer, grad: Pointer, mean: Pointer, of_q: Pointer,
    starts: Pointer, parents: Pointer, heads: int, kv_heads: int, dim: int, causal: int, blocks: int,
) -> None:  # fmt: skip
    segment, kv_head, group = program // (blocks * kv_heads), program // blocks % kv_heads, heads // kv_heads
    start, length, parent = int(starts[segment]), int(starts[segment + 1] - starts[segment]), parents[segment]
    first = (blocks - 1 - program % blocks) * WIDE
    lanes, scale, size = min(WIDE, length * group - first), 1.0 / math.sqrt(dim), (dim + TILE_ROWS) * WIDE
    if lanes <= 0:
        return
    past = starts[parent + 1] - starts[parent] if parent >= 0 else 0
    queries, grads, result = _zeros(scratch(_PANEL), size), _zeros(scratch(_PANEL), size), _zeros(scratch(_PANEL), size)
    keys, values = _zeros(scratch(_BLOCK), _BLOCK), _zeros(scratch(_BLOCK), _BLOCK)
    sums, means, seen = _zeros(scratch(WIDE), WIDE), _zeros(scratch(WIDE), WIDE), _zeros(scratch(WIDE), WIDE)
    scores, pulls = scratch(_SCORES), scratch(_SCORES)
    for lane in range(lanes):
        query = (start + (first + lane) // group) * heads + kv_head * group + (first + lane) % group
        sums[lane], means[lane] = lse[query], mean[query]
        seen[lane] = past + ((first + lane) // group + 1 if causal else length)
        _to_lane(at(q, query * dim), queries, lane, dim, scale)
        _to_lane(at(grad, query * dim), grads, lane, dim, 1.0)

    end = int(seen[lanes - 1])
    for block in range(0, end, _ROWS):
        count = min(_ROWS, end - block)
        for j in range(count):
            row = starts[parent] + block + j if block + j < past else start + block + j - past
            copy(at(k, (row * kv_heads + kv_head) * dim), at(keys, j * _PITCH), dim)
            copy(at(v, (row * kv_heads + kv_head) * dim), at(values, j * _PITCH), dim)
        _across(keys, count, queries, dim, scores)
        _across(values, count, grads, dim, pulls)
        for j in range(count):
            weight = exp(load_wide(scores, j * WIDE, WIDE) - load_wide(sums, 0, WIDE))
            weight = if_less(block + j, load_wide(seen, 0, WIDE), weight, 0.0)
            store(pulls, j * WIDE, weight * (load_wide(pulls, j * WIDE, WIDE) - load_wide(means, 0, WIDE)), WIDE)
        _gather(keys, count, pulls, dim, result)
    for lane in range(lanes):
        query = (start + (first + lane) // group) * heads + kv_head * group + (first + lane) % group
        _from_lane(result, lane, at(of_q, query * dim), dim, scale)


@kernel
def _of_keys(
    program: int, q: Pointer, k: Pointer, v: Pointer, lse: Pointer, grad: Pointer, mean: Pointer,
    of_k: Pointer, of_v: Pointer, starts: Pointer, parents: Pointer,
    heads: int, kv_heads: int, dim: int, causal: int, blocks: int, relatives: int,
) -> None:  # fmt: skip
    segment, kv_head, group = program // (blocks * kv_heads), program // blocks % kv_heads, heads // kv_heads
    first = starts[segment] + program % blocks * WIDE
    lanes, scale, size = min(WIDE, starts[segment + 1] - first), 1.0 / math.sqrt(dim), (dim + TILE_ROWS) * WIDE
    if lanes <= 0:
        return
    keys, values = _zeros(scratch(_PANEL), size), _zeros(scratch(_PANEL), size)
    of_keys, of_values = _zeros(scratch(_PANEL), size), _zeros(scratch(_PANEL), size)
    queries, grads = _zeros(scratch(_BLOCK), _BLOCK), _zeros(scratch(_BLOCK), _BLOCK)
    scores, pulls, order = scratch(_SCORES), scratch(_SCORES), scratch(WIDE)
    for lane in range(WIDE):
        order[lane] = lane
    for lane in range(lanes):
        _to_lane(at(k, ((first + lane) * kv_heads + kv_head) * dim), keys, lane, dim, scale)
        _to_lane(at(v, ((first + lane) * kv_heads + kv_head) * dim), values, lane, dim, 1.0)

    for child in range(-1, relatives if parents[segment] < 0 else 0):  # -1 stands for the segment itself.
        if child >= 0 and parents[child] != segment:
            continue
        other, masked = segment if child < 0 else child, causal and child < 0
        end = starts[other + 1] * group
        for block in range((first if masked else starts[other]) * group, end, _ROWS):
            count = min(_ROWS, end - block)
            for j in range(count):
                query = (block + j) // group * heads + kv_head * group + (block + j) % group
                copy(at(q, query * dim), at(queries, j * _PITCH), dim)
                copy(at(grad, query * dim), at(grads, j * _PITCH), dim)
            _across(queries, count, keys, dim, scores)
            _across(grads, count, values, dim, pulls)
            for j in range(count):
                query = (block + j) // group * heads + kv_head * group + (block + j) % group
                seen = min(lanes, (block + j) // group - first + 1) if masked else lanes
                weight = if_less(
                    load_wide(order, 0, WIDE), seen, exp(load_wide(scores, j * WIDE, WIDE) - lse[query]), 0.0
                )
                store(scores, j * WIDE, weight, WIDE)
                store(pulls, j * WIDE, weight * (load_wide(pulls, j * WIDE, WIDE) - mean[query]), WIDE)
            _gather(queries, count, pulls, dim, of_keys)
            _gather(grads, count, scores, dim, of_values)
    for lane in range(lanes):
        _from_lane(of_keys, lane, at(of_k, ((first + lane) * kv_heads + kv_head) * dim), dim, scale)
        _from_lane(of_values, lane, at(of_v, ((first + lane) * kv_heads + kv_head) * dim), dim, 1.0)


def gradients(
    q: Tensor, k: Tensor, v: Tensor, lse: Tensor, grad: Tensor, mean: Tensor, segments: Segments, causal: bool
) -> tuple[Tensor, Tensor, Tensor]:
    inputs, (_, heads, dim), kv_heads = [fp32(x) for x in (q, k, v, lse, grad, mean)], q.shape, k.shape[1]
    of_q, of_k, of_v = (lse.new_empty(x.shape) for x in (q, k, v))
    layout = segments.starts, segments.parents, heads, kv_heads, dim, causal
    blocks = math.ceil(segments.longest * (heads // kv_heads) / WIDE)
    _of_queries[len(segments) * kv_heads * blocks](*inputs, of_q, *layout, blocks)
    blocks, relatives = math.ceil(segments.longest / WIDE), len(segments) * segments.has_parents
    _of_keys[len(segments) * kv_heads * blocks](*inputs, of_k, of_v, *layout, blocks, relatives)
    return of_q, of_k, of_v

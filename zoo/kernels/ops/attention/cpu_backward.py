"""The backward pass of flash attention, for q [T, heads, D] and k, v [T, kv_heads, D].

With `lse` [T, heads] from the forward pass, and `delta` = rowsum(dO * O) - dlse from the caller:

    P = exp(Q K^T / sqrt(D) - lse)     dP = dO V^T     dS = P * (dP - delta)
    dQ = dS K / sqrt(D)     dK = dS^T Q / sqrt(D)     dV = P^T dO

A query is a (token, head of the group) pair. One program of `_of_queries` owns dQ for WIDE queries of one segment and
KV head, and loops over the keys that they see. One of `_of_keys` owns dK and dV for WIDE keys, and loops over the
queries of their segment and of its descendants. What a program owns lies along the vector lanes, in [D, WIDE] panels,
so nothing is summed across lanes or programs.
"""

import math

from torch import Tensor

from zoo.kernels.cpu.ancestors import count_inherited, token_before
from zoo.kernels.cpu.launch import fp32, kernel
from zoo.kernels.cpu.simd import WIDE, Pointer, at, exp, given, if_less, inline, load_wide, scratch, store
from zoo.kernels.cpu.tile import TILE_ROWS, clear, copy, multiply
from zoo.kernels.layout import Segments, subtree_tensors
from zoo.kernels.ops.attention.cpu import MAX_DIM

_BLOCK_ROWS = 8 * TILE_ROWS
_PITCH = MAX_DIM + 16  # The row stride of scratch buffers, padded because the last tile can reach past D.
_BLOCK_SIZE = _BLOCK_ROWS * _PITCH
_SCORES_SIZE = _BLOCK_ROWS * WIDE
_PANEL_SIZE = _PITCH * WIDE


@inline
def _zeros(memory: Pointer, count: int) -> Pointer:
    clear(memory, count)
    return memory


@inline
def _matmul(rows: Pointer, count: int, panel: Pointer, dim: int, out: Pointer) -> None:
    """out [count, WIDE] = rows [count, D] @ panel [D, WIDE]."""
    for j in range(0, count, TILE_ROWS):
        multiply(at(rows, j * _PITCH), _PITCH, 1, panel, dim, at(out, j * WIDE), False)


@inline
def _add_transposed_matmul(rows: Pointer, count: int, weights: Pointer, dim: int, acc: Pointer) -> None:
    """acc [D, WIDE] += rows [count, D].T @ weights [count, WIDE]."""
    for d in range(0, dim, TILE_ROWS):
        multiply(at(rows, d), 1, _PITCH, weights, count, at(acc, d * WIDE), True)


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
    program: int, q: Pointer, k: Pointer, v: Pointer, lse: Pointer, grad_out: Pointer, delta: Pointer, grad_q: Pointer,
    starts: Pointer, parents: Pointer, heads: int, kv_heads: int, dim: int, causal: int, blocks: int,
) -> None:  # fmt: skip
    segment = program // (blocks * kv_heads)
    kv_head = program // blocks % kv_heads
    group = heads // kv_heads
    start = int(starts[segment])
    length = int(starts[segment + 1] - starts[segment])
    first_query = (blocks - 1 - program % blocks) * WIDE  # Late queries see the most keys, so they start first.
    lanes = min(WIDE, length * group - first_query)
    scale = 1.0 / math.sqrt(dim)
    panel_used = (dim + TILE_ROWS) * WIDE
    if lanes <= 0:
        return
    prefix_length = count_inherited(starts, parents, segment)
    queries = _zeros(scratch(_PANEL_SIZE), panel_used)
    do = _zeros(scratch(_PANEL_SIZE), panel_used)
    dq = _zeros(scratch(_PANEL_SIZE), panel_used)
    keys = _zeros(scratch(_BLOCK_SIZE), _BLOCK_SIZE)
    values = _zeros(scratch(_BLOCK_SIZE), _BLOCK_SIZE)
    row_lse = _zeros(scratch(WIDE), WIDE)
    row_delta = _zeros(scratch(WIDE), WIDE)
    visible_keys = _zeros(scratch(WIDE), WIDE)  # How many keys each query sees.
    scores = scratch(_SCORES_SIZE)
    ds = scratch(_SCORES_SIZE)  # Holds dP until dS overwrites it.
    for lane in range(lanes):
        query = (start + (first_query + lane) // group) * heads + kv_head * group + (first_query + lane) % group
        row_lse[lane], row_delta[lane] = lse[query], delta[query]
        visible_keys[lane] = prefix_length + ((first_query + lane) // group + 1 if causal else length)
        _to_lane(at(q, query * dim), queries, lane, dim, scale)
        _to_lane(at(grad_out, query * dim), do, lane, dim, 1.0)

    key_end = int(visible_keys[lanes - 1])
    ancestor, inherited_row = segment, start  # Every query sees all inherited keys, so they may come last first.
    for first_key in range(0, key_end, _BLOCK_ROWS):
        count = min(_BLOCK_ROWS, key_end - first_key)
        for j in range(count):
            row = start + first_key + j - prefix_length
            if first_key + j < prefix_length:
                ancestor, inherited_row = token_before(starts, parents, ancestor, inherited_row)
                row = inherited_row
            copy(at(k, (row * kv_heads + kv_head) * dim), at(keys, j * _PITCH), dim)
            copy(at(v, (row * kv_heads + kv_head) * dim), at(values, j * _PITCH), dim)
        _matmul(keys, count, queries, dim, scores)
        _matmul(values, count, do, dim, ds)
        for j in range(count):
            p = exp(load_wide(scores, j * WIDE, WIDE) - load_wide(row_lse, 0, WIDE))
            p = if_less(first_key + j, load_wide(visible_keys, 0, WIDE), p, 0.0)
            store(ds, j * WIDE, p * (load_wide(ds, j * WIDE, WIDE) - load_wide(row_delta, 0, WIDE)), WIDE)
        _add_transposed_matmul(keys, count, ds, dim, dq)
    for lane in range(lanes):
        query = (start + (first_query + lane) // group) * heads + kv_head * group + (first_query + lane) % group
        _from_lane(dq, lane, at(grad_q, query * dim), dim, scale)


@kernel
def _of_keys(
    program: int, q: Pointer, k: Pointer, v: Pointer, lse: Pointer, grad_out: Pointer, delta: Pointer,
    grad_k: Pointer, grad_v: Pointer, starts: Pointer, depth_first: Pointer, subtrees: Pointer,
    heads: int, kv_heads: int, dim: int, causal: int, blocks: int,
) -> None:  # fmt: skip
    segment = program // (blocks * kv_heads)
    kv_head = program // blocks % kv_heads
    group = heads // kv_heads
    first_key = starts[segment] + program % blocks * WIDE
    lanes = min(WIDE, starts[segment + 1] - first_key)
    scale = 1.0 / math.sqrt(dim)
    panel_used = (dim + TILE_ROWS) * WIDE
    if lanes <= 0:
        return
    keys = _zeros(scratch(_PANEL_SIZE), panel_used)
    values = _zeros(scratch(_PANEL_SIZE), panel_used)
    dk = _zeros(scratch(_PANEL_SIZE), panel_used)
    dv = _zeros(scratch(_PANEL_SIZE), panel_used)
    queries = _zeros(scratch(_BLOCK_SIZE), _BLOCK_SIZE)
    do = _zeros(scratch(_BLOCK_SIZE), _BLOCK_SIZE)
    scores = scratch(_SCORES_SIZE)  # P overwrites them.
    ds = scratch(_SCORES_SIZE)  # Holds dP until dS overwrites it.
    lane_ids = scratch(WIDE)
    for lane in range(WIDE):
        lane_ids[lane] = lane
    for lane in range(lanes):
        _to_lane(at(k, ((first_key + lane) * kv_heads + kv_head) * dim), keys, lane, dim, scale)
        _to_lane(at(v, ((first_key + lane) * kv_heads + kv_head) * dim), values, lane, dim, 1.0)

    first_place, end_place = 0, 1
    if given(subtrees):
        first_place, end_place = int(subtrees[2 * segment]), int(subtrees[2 * segment + 1])
    for place in range(first_place, end_place):
        query_segment = int(depth_first[place]) if given(subtrees) else segment
        is_causal = causal and query_segment == segment  # A descendant sees all of these keys.
        query_end = starts[query_segment + 1] * group
        for first_query in range((first_key if is_causal else starts[query_segment]) * group, query_end, _BLOCK_ROWS):
            count = min(_BLOCK_ROWS, query_end - first_query)
            for j in range(count):
                query = (first_query + j) // group * heads + kv_head * group + (first_query + j) % group
                copy(at(q, query * dim), at(queries, j * _PITCH), dim)
                copy(at(grad_out, query * dim), at(do, j * _PITCH), dim)
            _matmul(queries, count, keys, dim, scores)
            _matmul(do, count, values, dim, ds)
            for j in range(count):
                query = (first_query + j) // group * heads + kv_head * group + (first_query + j) % group
                visible_keys = min(lanes, (first_query + j) // group - first_key + 1) if is_causal else lanes
                p = if_less(
                    load_wide(lane_ids, 0, WIDE), visible_keys, exp(load_wide(scores, j * WIDE, WIDE) - lse[query]), 0.0
                )
                store(scores, j * WIDE, p, WIDE)
                store(ds, j * WIDE, p * (load_wide(ds, j * WIDE, WIDE) - delta[query]), WIDE)
            _add_transposed_matmul(queries, count, ds, dim, dk)
            _add_transposed_matmul(do, count, scores, dim, dv)
    for lane in range(lanes):
        _from_lane(dk, lane, at(grad_k, ((first_key + lane) * kv_heads + kv_head) * dim), dim, scale)
        _from_lane(dv, lane, at(grad_v, ((first_key + lane) * kv_heads + kv_head) * dim), dim, 1.0)


def gradients(
    q: Tensor, k: Tensor, v: Tensor, lse: Tensor, grad_out: Tensor, delta: Tensor, segments: Segments, causal: bool
) -> tuple[Tensor, Tensor, Tensor]:
    inputs = [fp32(x) for x in (q, k, v, lse, grad_out, delta)]
    _, heads, dim = q.shape
    kv_heads = k.shape[1]
    grad_q, grad_k, grad_v = (lse.new_empty(x.shape) for x in (q, k, v))
    settings = heads, kv_heads, dim, causal
    query_blocks = math.ceil(segments.longest * (heads // kv_heads) / WIDE)
    _of_queries[len(segments) * kv_heads * query_blocks](
        *inputs, grad_q, segments.starts, segments.parents, *settings, query_blocks
    )
    key_blocks = math.ceil(segments.longest / WIDE)
    layout = segments.starts, *subtree_tensors(segments)
    _of_keys[len(segments) * kv_heads * key_blocks](*inputs, grad_k, grad_v, *layout, *settings, key_blocks)
    return grad_q, grad_k, grad_v

"""The gradients of attention for q [T, heads, D] and k, v [T, kv_heads, D].

One program of `_of_queries` owns ROWS queries of one segment and head, and walks the parent's keys and then its own.
One of `_of_keys` owns ROWS keys of one key head, and walks the queries of their segment and of its children, for each
head of the group. So every sum stays in one program, and there are no atomics.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.gpu.launch import launch
from zoo.kernels.gpu.tiles import all_registers, attention_backward_tile, padded
from zoo.kernels.layout import Segments


@triton.jit
def _rows(
    token: tl.tensor, end: tl.tensor, head: tl.tensor, HEADS: tl.constexpr, DIM: tl.constexpr, DIM_BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The places of these tokens' values, and which of them exist."""
    d = tl.arange(0, DIM_BLOCK)[None, :]
    return (token.to(tl.int64) * HEADS + head)[:, None] * DIM + d, (token < end)[:, None] & (d < DIM)


@triton.jit(do_not_specialize=["blocks"])
def _of_queries(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, lse: tl.tensor, grad: tl.tensor, mean: tl.tensor, of_q: tl.tensor,
    starts: tl.tensor, parents: tl.tensor, blocks: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, SCALE: tl.constexpr, CAUSAL: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DIM_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    segment, head = tl.program_id(0) // blocks, tl.program_id(1)
    start, end, parent = tl.load(starts + segment), tl.load(starts + segment + 1), tl.load(parents + segment)
    first = start + (blocks - 1 - tl.program_id(0) % blocks) * ROWS
    if first >= end:
        return
    token = first + tl.arange(0, ROWS)
    place, inside = _rows(token, end, head, HEADS, DIM, DIM_BLOCK)
    queries, grads = tl.load(q + place, inside, 0.0), tl.load(grad + place, inside, 0.0)
    own = token.to(tl.int64) * HEADS + head
    sums, means = tl.load(lse + own, token < end, 0.0)[:, None], tl.load(mean + own, token < end, 0.0)[:, None]
    before = tl.load(starts + parent, parent >= 0, 0)
    past = tl.load(starts + parent + 1, parent >= 0, 0) - before
    count = past + (tl.minimum(first + ROWS, end) if CAUSAL else end) - start
    result = tl.zeros((ROWS, DIM_BLOCK), tl.float32)
    for block in range(0, count, COLUMNS):
        index = block + tl.arange(0, COLUMNS)  # Among the parent's keys and then the segment's.
        key = tl.where(index < past, before + index, start + index - past)
        key_place, has_key = _rows(key, key + count - index, head // GROUP, HEADS // GROUP, DIM, DIM_BLOCK)
        keys, values = tl.load(k + key_place, has_key, 0.0), tl.load(v + key_place, has_key, 0.0)
        seen = (index < count)[None, :]
        if CAUSAL:
            seen &= index[None, :] <= (past + token - start)[:, None]
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * SCALE - sums
        weights = tl.exp(tl.where(seen, scores, -float("inf")))
        pulls = weights * (tl.dot(grads, tl.trans(values), input_precision="ieee") - means)
        result = tl.dot(pulls.to(keys.dtype), keys, result, input_precision="ieee")
    tl.store(of_q + place, result * SCALE, inside)


@triton.jit(do_not_specialize=["blocks", "relatives"])
def _of_keys(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, lse: tl.tensor, grad: tl.tensor, mean: tl.tensor,
    of_k: tl.tensor, of_v: tl.tensor, starts: tl.tensor, parents: tl.tensor, blocks: tl.tensor, relatives: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, SCALE: tl.constexpr, CAUSAL: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DIM_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    segment, kv_head = tl.program_id(0) // blocks, tl.program_id(1)
    first, last = tl.load(starts + segment) + tl.program_id(0) % blocks * ROWS, tl.load(starts + segment + 1)
    if first >= last:
        return
    key = first + tl.arange(0, ROWS)
    place, inside = _rows(key, last, kv_head, HEADS // GROUP, DIM, DIM_BLOCK)
    keys, values = tl.load(k + place, inside, 0.0), tl.load(v + place, inside, 0.0)
    of_keys, of_values = tl.zeros((ROWS, DIM_BLOCK), tl.float32), tl.zeros((ROWS, DIM_BLOCK), tl.float32)
    for turn in range(1 + tl.where(tl.load(parents + segment) < 0, relatives, 0)):  # Turn 0 is the segment's own.
        other, masked = tl.where(turn == 0, segment, turn - 1), (turn == 0) & CAUSAL
        begin, end = tl.where(masked, first, tl.load(starts + other)), tl.load(starts + other + 1)
        steps = tl.where((turn == 0) | (tl.load(parents + other) == segment), tl.cdiv(end - begin, COLUMNS), 0)
        for step in range(steps * GROUP):
            token, head = begin + step // GROUP * COLUMNS + tl.arange(0, COLUMNS), kv_head * GROUP + step % GROUP
            query_place, has_query = _rows(token, end, head, HEADS, DIM, DIM_BLOCK)
            queries, grads = tl.load(q + query_place, has_query, 0.0), tl.load(grad + query_place, has_query, 0.0)
            own, live = token.to(tl.int64) * HEADS + head, token < end
            seen = key[:, None] < tl.where(live, tl.where(masked, token + 1, last), 0)[None, :]
            scores = tl.dot(keys, tl.trans(queries), input_precision="ieee") * SCALE
            weights = tl.exp(tl.where(seen, scores - tl.load(lse + own, live, 0.0)[None, :], -float("inf")))
            of_values = tl.dot(weights.to(keys.dtype), grads, of_values, input_precision="ieee")
            pulls = tl.dot(values, tl.trans(grads), input_precision="ieee") - tl.load(mean + own, live, 0.0)[None, :]
            of_keys = tl.dot((weights * pulls).to(keys.dtype), queries, of_keys, input_precision="ieee")
    tl.store(of_k + place, of_keys * SCALE, inside)
    tl.store(of_v + place, of_values, inside)


def gradients(
    q: Tensor, k: Tensor, v: Tensor, lse: Tensor, grad: Tensor, mean: Tensor, segments: Segments, causal: bool
) -> tuple[Tensor, Tensor, Tensor]:
    (_, heads, dim), kv_heads, tile = q.shape, k.shape[1], attention_backward_tile(q)
    of_q, of_k, of_v = (x.new_empty(x.shape) for x in (q, k, v))
    inputs, blocks = (q, k, v, lse, grad, mean), triton.cdiv(segments.longest, tile.rows)
    layout, programs = (segments.starts, segments.parents, blocks), len(segments) * blocks
    constants = {
        "HEADS": heads, "GROUP": heads // kv_heads, "DIM": dim, "SCALE": 1 / math.sqrt(dim), "CAUSAL": causal,
        "ROWS": tile.rows, "COLUMNS": tile.columns, "DIM_BLOCK": padded(dim),
        "num_warps": tile.warps, "num_stages": tile.stages, **all_registers(q),
    }  # fmt: skip
    launch(_of_queries, (programs, heads), *inputs, of_q, *layout, **constants)
    relatives = len(segments) * segments.has_parents
    launch(_of_keys, (programs, kv_heads), *inputs, of_k, of_v, *layout, relatives, **constants)
    return of_q, of_k, of_v

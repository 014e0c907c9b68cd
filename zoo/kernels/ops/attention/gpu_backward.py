"""The backward pass of flash attention, for q [T, heads, D] and k, v [T, kv_heads, D].

With `lse` [T, heads] from the forward pass, and `delta` = rowsum(dO * O) - dlse from the caller:

    P = exp(Q K^T / sqrt(D) - lse)     dP = dO V^T     dS = P * (dP - delta)
    dQ = dS K / sqrt(D)     dK = dS^T Q / sqrt(D)     dV = P^T dO

One program of `_of_queries` owns dQ for ROWS queries of one segment and head, and loops over the segment's keys and
then its ancestors'. One of `_of_keys` owns dK and dV for ROWS keys of one KV head, and loops over the queries of their
segment and of its descendants, for each head of the group. Every sum stays in one program, so there are no atomics.
"""

import functools
import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.gpu.launch import launch
from zoo.kernels.gpu.ragged import find_block
from zoo.kernels.gpu.tiles import Tile, padded
from zoo.kernels.gpu.tuning import run_fastest
from zoo.kernels.layout import Segments, block_slots, subtree_tensors
from zoo.kernels.ops.attention.gpu import describe
from zoo.kernels.ops.attention.gpu_tiles import backward_tiles


@triton.jit
def _offsets_and_mask(
    token: tl.tensor, end: tl.tensor, head: tl.tensor, HEADS: tl.constexpr, DIM: tl.constexpr, DIM_BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Address one head of these tokens in a [T, HEADS, DIM] tensor. Tokens from `end` on are masked out."""
    d = tl.arange(0, DIM_BLOCK)[None, :]
    return (token.to(tl.int64) * HEADS + head)[:, None] * DIM + d, (token < end)[:, None] & (d < DIM)


@triton.jit(do_not_specialize=["segments"])
def _of_queries(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, lse: tl.tensor, grad_out: tl.tensor, delta: tl.tensor, grad_q: tl.tensor,
    starts: tl.tensor, parents: tl.tensor, segments: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, SCALE: tl.constexpr, CAUSAL: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DIM_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    segment, first_row = find_block(starts, segments, tl.num_programs(0) - 1 - tl.program_id(0), ROWS)
    head = tl.program_id(1)
    start, end = tl.load(starts + segment), tl.load(starts + segment + 1)
    first_token = start + first_row
    if first_token >= end:
        return
    token = first_token + tl.arange(0, ROWS)
    q_offsets, q_mask = _offsets_and_mask(token, end, head, HEADS, DIM, DIM_BLOCK)
    queries = tl.load(q + q_offsets, q_mask, 0.0)
    do = tl.load(grad_out + q_offsets, q_mask, 0.0)
    token_head = token.to(tl.int64) * HEADS + head
    row_lse = tl.load(lse + token_head, token < end, 0.0)[:, None]
    row_delta = tl.load(delta + token_head, token < end, 0.0)[:, None]
    dq = tl.zeros((ROWS, DIM_BLOCK), tl.float32)
    key_segment = segment
    while key_segment >= 0:
        is_causal = (key_segment == segment) & CAUSAL  # All the keys of an ancestor are seen.
        key_end = tl.where(is_causal, tl.minimum(first_token + ROWS, end), tl.load(starts + key_segment + 1))
        for first_key in range(tl.load(starts + key_segment), key_end, COLUMNS):
            key = first_key + tl.arange(0, COLUMNS)
            kv_offsets, kv_mask = _offsets_and_mask(key, key_end, head // GROUP, HEADS // GROUP, DIM, DIM_BLOCK)
            keys = tl.load(k + kv_offsets, kv_mask, 0.0)
            values = tl.load(v + kv_offsets, kv_mask, 0.0)
            visible = key[None, :] < tl.where(is_causal, tl.minimum(token + 1, key_end), key_end)[:, None]
            log_p = tl.dot(queries, tl.trans(keys), input_precision="ieee") * SCALE - row_lse
            p = tl.exp(tl.where(visible, log_p, -float("inf")))
            ds = p * (tl.dot(do, tl.trans(values), input_precision="ieee") - row_delta)
            dq = tl.dot(ds.to(keys.dtype), keys, dq, input_precision="ieee")
        key_segment = tl.load(parents + key_segment)
    tl.store(grad_q + q_offsets, dq * SCALE, q_mask)


@triton.jit(do_not_specialize=["segments"])
def _of_keys(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, lse: tl.tensor, grad_out: tl.tensor, delta: tl.tensor,
    grad_k: tl.tensor, grad_v: tl.tensor,
    starts: tl.tensor, depth_first: tl.tensor, subtrees: tl.tensor, segments: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, SCALE: tl.constexpr, CAUSAL: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DIM_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    segment, first_row = find_block(starts, segments, tl.program_id(0), ROWS)
    kv_head = tl.program_id(1)
    first_key = tl.load(starts + segment) + first_row
    key_end = tl.load(starts + segment + 1)
    if first_key >= key_end:
        return
    key = first_key + tl.arange(0, ROWS)
    kv_offsets, kv_mask = _offsets_and_mask(key, key_end, kv_head, HEADS // GROUP, DIM, DIM_BLOCK)
    keys = tl.load(k + kv_offsets, kv_mask, 0.0)
    values = tl.load(v + kv_offsets, kv_mask, 0.0)
    dk = tl.zeros((ROWS, DIM_BLOCK), tl.float32)
    dv = tl.zeros((ROWS, DIM_BLOCK), tl.float32)
    if subtrees is None:
        first_place, end_place = segment, segment + 1
    else:
        first_place, end_place = tl.load(subtrees + 2 * segment), tl.load(subtrees + 2 * segment + 1)
    # Values that are hoisted out of this loop stay in registers beside dK and dV, which then spill on sm_100.
    for place in tl.range(first_place, end_place, disable_licm=True):
        query_segment = segment if subtrees is None else tl.load(depth_first + place)
        is_causal = (query_segment == segment) & CAUSAL  # A descendant sees all of these keys.
        begin = tl.where(is_causal, first_key, tl.load(starts + query_segment))
        end = tl.load(starts + query_segment + 1)
        for step in range(tl.cdiv(end - begin, COLUMNS) * GROUP):
            token = begin + step // GROUP * COLUMNS + tl.arange(0, COLUMNS)
            head = kv_head * GROUP + step % GROUP
            q_offsets, q_mask = _offsets_and_mask(token, end, head, HEADS, DIM, DIM_BLOCK)
            queries = tl.load(q + q_offsets, q_mask, 0.0)
            do = tl.load(grad_out + q_offsets, q_mask, 0.0)
            token_head = token.to(tl.int64) * HEADS + head
            token_mask = token < end
            # These tiles are transposed: [keys, queries].
            visible = key[:, None] < tl.where(token_mask, tl.where(is_causal, token + 1, key_end), 0)[None, :]
            scores = tl.dot(keys, tl.trans(queries), input_precision="ieee") * SCALE
            log_p = scores - tl.load(lse + token_head, token_mask, 0.0)[None, :]
            p = tl.exp(tl.where(visible, log_p, -float("inf")))
            dv = tl.dot(p.to(keys.dtype), do, dv, input_precision="ieee")
            dp = tl.dot(values, tl.trans(do), input_precision="ieee")
            ds = p * (dp - tl.load(delta + token_head, token_mask, 0.0)[None, :])
            dk = tl.dot(ds.to(keys.dtype), queries, dk, input_precision="ieee")
    tl.store(grad_k + kv_offsets, dk * SCALE, kv_mask)
    tl.store(grad_v + kv_offsets, dv, kv_mask)


def gradients(
    q: Tensor, k: Tensor, v: Tensor, lse: Tensor, grad_out: Tensor, delta: Tensor, segments: Segments, causal: bool
) -> tuple[Tensor, Tensor, Tensor]:
    _, heads, dim = q.shape
    kv_heads = k.shape[1]
    grad_q, grad_k, grad_v = (x.new_empty(x.shape) for x in (q, k, v))

    def run(kernel: Any, heads_in_grid: int, others: tuple[Any, ...], tile: Tile) -> None:
        launch(
            kernel, (block_slots(segments, tile.rows), heads_in_grid), q, k, v, lse, grad_out, delta, *others,
            HEADS=heads, GROUP=heads // kv_heads, DIM=dim, SCALE=1 / math.sqrt(dim), CAUSAL=causal,
            ROWS=tile.rows, COLUMNS=tile.columns, DIM_BLOCK=padded(dim), **tile.options(q.device),
        )  # fmt: skip

    starts, count = segments.starts, len(segments)
    of_queries = functools.partial(run, _of_queries, heads, (grad_q, starts, segments.parents, count))
    of_keys = functools.partial(run, _of_keys, kv_heads, (grad_k, grad_v, starts, *subtree_tensors(segments), count))
    shape = describe(q, k, segments, causal)
    run_fastest("attention backward, queries", shape, q.device, backward_tiles(q), of_queries)
    run_fastest("attention backward, keys", shape, q.device, backward_tiles(q), of_keys)
    return grad_q, grad_k, grad_v

"""The gradients of `sparse_attention`, as `op.py` gives them, for q [T, heads, D] and pages of k and v.

One program of `_of_queries` owns dQ for one query and the heads of one KV head. One of `_of_keys` owns dK and dV for a
block of COLUMNS slots of one KV head, and goes through the queries that read any of them. There are no atomics.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.gpu.launch import launch
from zoo.kernels.gpu.pages import offset_of
from zoo.kernels.gpu.tiles import Tile
from zoo.kernels.ops.attention.gpu_tiles import require_room_for_gradients
from zoo.kernels.ops.sparse_attention.gpu import group_of_heads, sizes_of
from zoo.kernels.ops.sparse_attention.readers import BLOCK_SLOTS, readers


@triton.jit
def _weights_and_slopes(
    queries: tl.tensor, dout: tl.tensor, keys: tl.tensor, values: tl.tensor, lse: tl.tensor, mean: tl.tensor,
    exists: tl.tensor, is_read: tl.tensor, SCALE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """P and dS / sqrt(D), as [heads, keys]. `lse` and `mean` point at those of the heads."""
    counts = exists[:, None] & is_read[None, :]  # Other slots may hold NaN.
    scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * SCALE
    p = tl.exp(tl.where(counts, scores - tl.load(lse, exists, 0.0)[:, None], -float("inf")))
    dp = tl.dot(dout, tl.trans(values), input_precision="ieee") - tl.load(mean, exists, 0.0)[:, None]
    return p.to(queries.dtype), (p * tl.where(counts, dp, 0.0) * SCALE).to(queries.dtype)


@triton.jit
def _of_queries(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, slots: tl.tensor, lse: tl.tensor, grad_out: tl.tensor, mean: tl.tensor,
    grad_q: tl.tensor,
    WIDTH: tl.constexpr, PAGE: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    SCALE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DIM_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token, kv_head = tl.program_id(0), tl.program_id(1)
    row, exists = group_of_heads(token, kv_head, KV_HEADS, GROUP, ROWS)
    d = tl.arange(0, DIM_BLOCK)[None, :]
    rows, mask = row[:, None] * DIM + d, exists[:, None] & (d < DIM)
    queries, dout = tl.load(q + rows, mask, 0.0), tl.load(grad_out + rows, mask, 0.0)
    dq = tl.zeros((ROWS, DIM_BLOCK), tl.float32)
    for first in range(0, WIDTH, COLUMNS):
        entry = first + tl.arange(0, COLUMNS)
        slot = tl.load(slots + token.to(tl.int64) * WIDTH + entry, entry < WIDTH, -1)
        offsets, live = offset_of(slot, kv_head, KV_HEADS, PAGE)[:, None] * DIM + d, (slot[:, None] >= 0) & (d < DIM)
        keys, values = tl.load(k + offsets, live, 0.0), tl.load(v + offsets, live, 0.0)
        _, slopes = _weights_and_slopes(queries, dout, keys, values, lse + row, mean + row, exists, slot >= 0, SCALE)
        dq = tl.dot(slopes, keys, dq, input_precision="ieee")
    tl.store(grad_q + rows, dq, mask)


@triton.jit(do_not_specialize=["slot_count"])
def _of_keys(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, slots: tl.tensor, lse: tl.tensor, grad_out: tl.tensor, mean: tl.tensor,
    entries: tl.tensor, bounds: tl.tensor, grad_k: tl.tensor, grad_v: tl.tensor, slot_count: tl.tensor,
    WIDTH: tl.constexpr, PAGE: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    SCALE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DIM_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    block, kv_head = tl.program_id(0), tl.program_id(1)
    index, end = tl.load(bounds + block), tl.load(bounds + block + 1)
    if index >= end:
        return
    lane, d = tl.arange(0, COLUMNS), tl.arange(0, DIM_BLOCK)[None, :]
    slot = block * COLUMNS + lane
    offsets = offset_of(slot, kv_head, KV_HEADS, PAGE)[:, None] * DIM + d
    live = (slot[:, None] < slot_count) & (d < DIM)
    dk, dv = tl.load(grad_k + offsets, live, 0.0), tl.load(grad_v + offsets, live, 0.0)
    while index < end:  # The entries of one query are adjacent, and there are at most COLUMNS of them.
        token, entry = tl.load(entries + index) // WIDTH, tl.load(entries + index + lane, index + lane < end, 0)
        is_its_own = (index + lane < end) & (entry < (token + 1) * WIDTH)
        is_read = tl.sum((slot[:, None] == tl.load(slots + entry, is_its_own, -1)[None, :]).to(tl.int32), 1) > 0
        row, exists = group_of_heads(token, kv_head, KV_HEADS, GROUP, ROWS)
        rows, mask = row[:, None] * DIM + d, exists[:, None] & (d < DIM)
        queries, dout = tl.load(q + rows, mask, 0.0), tl.load(grad_out + rows, mask, 0.0)
        # Holding these across the loop would overflow the shared memory of the smallest cards.
        keys, values = tl.load(k + offsets, live, 0.0), tl.load(v + offsets, live, 0.0)
        p, slopes = _weights_and_slopes(queries, dout, keys, values, lse + row, mean + row, exists, is_read, SCALE)
        dk = tl.dot(tl.trans(slopes), queries, dk, input_precision="ieee")
        dv = tl.dot(tl.trans(p), dout, dv, input_precision="ieee")
        index += tl.sum(is_its_own.to(tl.int32))
    tl.store(grad_k + offsets, dk, live)
    tl.store(grad_v + offsets, dv, live)


def gradients(
    q: Tensor, k: Tensor, v: Tensor, slots: Tensor, lse: Tensor, grad_out: Tensor, mean: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    require_room_for_gradients(q)
    pages, kv_heads, page_size, dim = k.shape
    grad_q, (grad_k, grad_v) = q.new_empty(q.shape), (x.new_zeros(x.shape, dtype=torch.float32) for x in (k, v))
    shared = q, k.to(q.dtype), v.to(q.dtype), slots, lse, grad_out, mean
    tile = Tile(BLOCK_SLOTS, BLOCK_SLOTS, 8, 1)
    constants = {
        **sizes_of(q, k, slots),
        "SCALE": 1 / math.sqrt(dim),
        "COLUMNS": tile.columns,
        **tile.options(q.device),
    }
    launch(_of_queries, (len(q), kv_heads), *shared, grad_q, **constants)
    blocks = triton.cdiv(pages * page_size, BLOCK_SLOTS)
    for entries, bounds in readers(slots, blocks):
        launch(_of_keys, (blocks, kv_heads), *shared, entries, bounds, grad_k, grad_v, pages * page_size, **constants)
    return grad_q, grad_k, grad_v

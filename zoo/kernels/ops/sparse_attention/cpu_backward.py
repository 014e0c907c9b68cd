"""The gradients of `sparse_attention`, as `op.py` gives them, for q [T, heads, D] and pages of k and v.

One program of `_of_queries` owns dQ for one query and the heads of one KV head. One of `_of_keys` owns dK and dV for a
block of slots of one KV head, and goes through the queries that read them.
"""

import math

from torch import Tensor

from zoo.kernels.cpu.launch import fp32, kernel
from zoo.kernels.cpu.pages import offset_of
from zoo.kernels.cpu.simd import LANES, Pointer, at, inline, load, store
from zoo.kernels.cpu.tile import dot
from zoo.kernels.ops.sparse_attention.readers import BLOCK_SLOTS, readers


@inline
def _weight_and_slope(
    q: Pointer, key: Pointer, value: Pointer, lse: Pointer, grad_out: Pointer, mean: Pointer, row: int, dim: int
) -> tuple[float, float]:
    """P and dS / sqrt(D), for one key and the head of a query in this row of q."""
    weight = math.exp(dot(at(q, row * dim), key, dim) / math.sqrt(dim) - lse[row])
    return weight, weight * (dot(at(grad_out, row * dim), value, dim) - mean[row]) / math.sqrt(dim)


@inline
def _add(target: Pointer, factor: float, source: Pointer, dim: int) -> None:
    for i in range(0, dim, LANES):
        store(target, i, load(target, i, dim - i) + factor * load(source, i, dim - i), dim - i)


@kernel
def _of_queries(
    program: int, q: Pointer, k: Pointer, v: Pointer, slots: Pointer, lse: Pointer, grad_out: Pointer, mean: Pointer,
    width: int, page_size: int, group: int, kv_heads: int, dim: int, grad_q: Pointer,
) -> None:  # fmt: skip
    token, kv_head = divmod(program, kv_heads)
    for entry in range(token * width, (token + 1) * width):
        if slots[entry] >= 0:
            offset = offset_of(slots[entry], kv_head, kv_heads, page_size) * dim
            for row in range(program * group, (program + 1) * group):
                slope = _weight_and_slope(q, at(k, offset), at(v, offset), lse, grad_out, mean, row, dim)[1]
                _add(at(grad_q, row * dim), slope, at(k, offset), dim)


@kernel
def _of_keys(
    program: int, q: Pointer, k: Pointer, v: Pointer, slots: Pointer, lse: Pointer, grad_out: Pointer, mean: Pointer,
    width: int, page_size: int, group: int, kv_heads: int, dim: int,
    entries: Pointer, bounds: Pointer, grad_k: Pointer, grad_v: Pointer,
) -> None:  # fmt: skip
    block, kv_head = divmod(program, kv_heads)
    for index in range(bounds[block], bounds[block + 1]):
        offset = offset_of(slots[entries[index]], kv_head, kv_heads, page_size) * dim
        first_row = (entries[index] // width * kv_heads + kv_head) * group
        for row in range(first_row, first_row + group):
            weight, slope = _weight_and_slope(q, at(k, offset), at(v, offset), lse, grad_out, mean, row, dim)
            _add(at(grad_k, offset), slope, at(q, row * dim), dim)
            _add(at(grad_v, offset), weight, at(grad_out, row * dim), dim)


def gradients(
    q: Tensor, k: Tensor, v: Tensor, slots: Tensor, lse: Tensor, grad_out: Tensor, mean: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v, grad_out = map(fp32, (q, k, v, grad_out))
    (tokens, heads, dim), (pages, kv_heads, page_size, _) = q.shape, k.shape
    grad_q, grad_k, grad_v = (x.new_zeros(x.shape) for x in (q, k, v))
    shared = q, k, v, slots, lse, grad_out, mean, slots.shape[1], page_size, heads // kv_heads, kv_heads, dim
    _of_queries[tokens * kv_heads](*shared, grad_q)
    blocks = math.ceil(pages * page_size / BLOCK_SLOTS)
    for entries, bounds in readers(slots, blocks):
        _of_keys[blocks * kv_heads](*shared, entries, bounds, grad_k, grad_v)
    return grad_q, grad_k, grad_v

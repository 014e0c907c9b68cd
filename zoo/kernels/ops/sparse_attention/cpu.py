"""out = softmax(q k^T / sqrt(D)) v over each query's own slots, for q [T, heads, D] and pages of k and v.

One program of `_attend` owns one query, one KV head and `_SPLIT_KEYS` of its slots. It gathers a block of keys and
values at a time, and serves all the heads of the group from it. Partial results are laid out and merged as in
`paged_attention`. A query's result depends neither on the batch nor on the threads.
"""

import math

from torch import Tensor

from zoo.errors import KernelError
from zoo.kernels.cpu.launch import fp32, kernel
from zoo.kernels.cpu.pages import offset_of, read_row, row_width
from zoo.kernels.cpu.recording import temporary
from zoo.kernels.cpu.simd import Pointer, at, prefetch, scratch
from zoo.kernels.cpu.tile import clear
from zoo.kernels.layout import Pages
from zoo.kernels.ops.attention.cpu import require_heads_that_fit
from zoo.kernels.ops.paged_attention.cpu import BLOCK_KEYS, BLOCK_SIZE, attend_block, merge_splits

_SPLIT_KEYS = 256
_QUERIES_AT_ONCE = 16  # Their partial results stay in the processor's cache.


@kernel
def _attend(
    program: int, q: Pointer, k: Pointer, v: Pointer, slots: Pointer, partials: Pointer,
    first_token: int, width: int, page_size: int, heads: int, kv_heads: int, dim: int, splits: int, tokens: int,
) -> None:  # fmt: skip
    kv_head, split, row = program // (splits * tokens), program // tokens % splits, program % tokens
    group, head_stride, listed = heads // kv_heads, splits * (dim + 2), at(slots, (first_token + row) * width)
    queries = at(q, ((first_token + row) * heads + kv_head * group) * dim)
    own_partials = at(partials, (row * heads + kv_head * group) * head_stride + split * (dim + 2))
    for head in range(group):
        clear(at(own_partials, head * head_stride), dim + 2)
        own_partials[head * head_stride + dim] = -math.inf
    keys, values, count = scratch(BLOCK_SIZE), scratch(BLOCK_SIZE), 0
    end, row_size = min(width, (split + 1) * _SPLIT_KEYS), row_width(k, dim)
    for entry in range(split * _SPLIT_KEYS, end):
        ahead = offset_of(max(0, listed[min(entry + 4, end - 1)]), kv_head, kv_heads, page_size) * row_size
        for line in range(0, row_size, 16):
            prefetch(k, ahead + line)
            prefetch(v, ahead + line)
        if listed[entry] >= 0:
            offset = offset_of(listed[entry], kv_head, kv_heads, page_size) * row_size
            read_row(at(k, offset), at(keys, count * dim), dim)
            read_row(at(v, offset), at(values, count * dim), dim)
            count += 1
        if count == BLOCK_KEYS or (count and entry == end - 1):
            for head in range(0, group, 2):
                query, partial = at(queries, head * dim), at(own_partials, head * head_stride)
                attend_block(query, keys, values, 0, count, dim, partial, head_stride, head + 1 < group)
            count = 0


@kernel
def _merge(program: int, partials: Pointer, out: Pointer, lse: Pointer, first: int, dim: int, splits: int) -> None:
    partial = at(partials, program * splits * (dim + 2))
    lse[first + program] = merge_splits(partial, splits, dim, at(out, (first + program) * dim))


def sparse_attention(q: Tensor, pages: Pages, slots: Tensor, out: Tensor, lse: Tensor) -> None:
    (tokens, heads, dim), (page_count, kv_heads, page_size, _), width = q.shape, pages.keys.shape, slots.shape[1]
    require_heads_that_fit(dim)
    greatest = slots.numpy().max(1, initial=-1)
    if ((greatest < 0) | (greatest >= page_count * page_size)).any():
        raise KernelError(f"each query needs a slot, and slots must be below {page_count * page_size}")
    q, splits = fp32(q), math.ceil(width / _SPLIT_KEYS)
    partials = temporary(q, min(tokens, _QUERIES_AT_ONCE), heads, splits, dim + 2)
    for first in range(0, tokens, _QUERIES_AT_ONCE):
        count = min(_QUERIES_AT_ONCE, tokens - first)
        _attend[count * kv_heads * splits](
            q, pages.keys, pages.values, slots, partials, first, width, page_size, heads, kv_heads, dim, splits, count
        )
        _merge[count * heads](partials, out, lse, first * heads, dim, splits)

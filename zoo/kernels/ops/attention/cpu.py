"""Flash attention: out = softmax(q k^T / sqrt(D)) v, with an online softmax.

q and out are [T, heads, D]. k and v are packed, [T, kv_heads, D], or paged, [pages, kv_heads, page_size, D].

One program owns WIDE queries of one segment and one KV head, where a query is a (token, head of the group) pair.
The queries lie along the vector lanes, so scores are [keys, WIDE] and the accumulator is [D, WIDE]. Both matrix
products then fit the register tile (`tile.multiply`), and the softmax needs no reduction across lanes. If queries and
keys are bfloat16 and the processor multiplies that, both products use it, and the probabilities are rounded to it.
"""

import math
from typing import Any

from torch import Tensor

from zoo.errors import KernelError
from zoo.kernels.cpu.ancestors import count_inherited, token_before
from zoo.kernels.cpu.compiler import inline_choice
from zoo.kernels.cpu.dot_products import HAS_BFLOAT16
from zoo.kernels.cpu.launch import fp32, fp32_or_bfloat16, kernel
from zoo.kernels.cpu.pages import read_row, row_width
from zoo.kernels.cpu.simd import (
    LANES,
    WIDE,
    Pointer,
    address,
    at,
    exp,
    fill_wide,
    given,
    if_less,
    inline,
    load,
    load_wide,
    pointer_to,
    scratch,
    store,
    transpose,
    type_of_bfloat16,
)
from zoo.kernels.cpu.tile import TILE_ROWS, clear, copy, multiply, multiply_pairs, pair_rows
from zoo.kernels.layout import PageTable, Segments, unit_stride

MAX_DIM = 256
FEW_TOKENS = 8  # Over pages, a segment of no more tokens goes to `paged_attention`'s own kernel.
_BLOCK_KEYS = 8 * TILE_ROWS
_PITCH = MAX_DIM + 16  # The row stride of scratch buffers, padded because the last tile can reach past D.
_KV_BLOCK_SIZE = _BLOCK_KEYS * _PITCH
_SCORES_SIZE = _BLOCK_KEYS * WIDE
_PANEL_SIZE = _PITCH * WIDE


@inline
def _softmax_step(
    scores: Pointer, count: int, scale: float, row_max: Pointer, row_sum: Pointer, acc: Pointer, dim: int
) -> None:
    """Replace scores [count, WIDE] with exp(scale (score - max)), and rescale `row_sum` and `acc` to the new max."""
    old_max = new_max = load_wide(row_max, 0, WIDE)
    for j in range(count):
        score = load_wide(scores, j * WIDE, WIDE)
        new_max = if_less(new_max, score, score, new_max)
    rescale = exp((old_max - new_max) * scale)
    new_sum = load_wide(row_sum, 0, WIDE) * rescale
    for j in range(count):
        p = exp((load_wide(scores, j * WIDE, WIDE) - new_max) * scale)
        new_sum += p
        store(scores, j * WIDE, p, WIDE)
    store(row_max, 0, new_max, WIDE)
    store(row_sum, 0, new_sum, WIDE)
    for d in range(dim):
        store(acc, d * WIDE, load_wide(acc, d * WIDE, WIDE) * rescale, WIDE)


def _takes_pairs(q: Any, k: Any) -> bool:
    return HAS_BFLOAT16 and q.dtype == k.dtype == type_of_bfloat16


def _widened(q: Pointer, k: Pointer, row: Pointer, target: Pointer, dim: int) -> int:
    read_row(row, target, dim)
    return dim


def _in_pairs(q: Pointer, k: Pointer, row: Pointer, target: Pointer, dim: int) -> int:
    copy(pointer_to(address(row), target), target, dim // 2)
    return dim // 2


def _score_floats(q: Pointer, k: Pointer, keys: Pointer, queries: Pointer, words: int, scores: Pointer) -> None:
    multiply(keys, _PITCH, 1, queries, words, scores, False)


def _score_pairs(q: Pointer, k: Pointer, keys: Pointer, queries: Pointer, words: int, scores: Pointer) -> None:
    multiply_pairs(keys, _PITCH, 1, queries, words, scores, False)


def _mix_floats(q: Pointer, k: Pointer, values: Pointer, shares: Pointer, count: int, dim: int, acc: Pointer) -> None:
    for d in range(0, dim, TILE_ROWS):
        multiply(at(values, d), 1, _PITCH, shares, count, at(acc, d * WIDE), True)


def _mix_pairs(q: Pointer, k: Pointer, values: Pointer, shares: Pointer, count: int, dim: int, acc: Pointer) -> None:
    pair_rows(values, _PITCH, count, dim)
    pair_rows(shares, WIDE, count, WIDE)
    for d in range(0, dim, TILE_ROWS):
        multiply_pairs(at(values, d), 1, _PITCH, shares, (count + 1) // 2, at(acc, d * WIDE), True)


# The types of q and k choose the arithmetic. The first reads a query or a key, and returns the words that it fills.
_read_operand = inline_choice(lambda q, k, *_: _in_pairs if _takes_pairs(q, k) else _widened)
_score = inline_choice(lambda q, k, *_: _score_pairs if _takes_pairs(q, k) else _score_floats)
_mix = inline_choice(lambda q, k, *_: _mix_pairs if _takes_pairs(q, k) else _mix_floats)


@kernel
def _attend(
    program: int, q: Pointer, k: Pointer, v: Pointer, out: Pointer, lse: Pointer,
    starts: Pointer, parents: Pointer, table: Pointer, lengths: Pointer, table_stride: int, page_size: int,
    q_stride: int, k_stride: int, v_stride: int, heads: int, kv_heads: int, dim: int, causal: int, blocks: int,
) -> None:  # fmt: skip
    segment = program // (blocks * kv_heads)
    kv_head = program // blocks % kv_heads
    group = heads // kv_heads
    start = int(starts[segment])
    length = int(starts[segment + 1] - starts[segment])
    first_query = (blocks - 1 - program % blocks) * WIDE  # Late queries see the most keys, so they start first.
    lanes = min(WIDE, length * group - first_query)
    if lanes <= 0 or (given(table) and length <= FEW_TOKENS):
        return
    # The keys before the segment's first token are cached ones, or those of its ancestors.
    prefix_length = lengths[segment] - length if given(table) else count_inherited(starts, parents, segment)

    queries = scratch(_PANEL_SIZE)  # [D, WIDE]
    acc = scratch(_PANEL_SIZE)  # [D, WIDE]
    scores = scratch(_SCORES_SIZE)  # [keys, WIDE]
    keys, values = scratch(_KV_BLOCK_SIZE), scratch(_KV_BLOCK_SIZE)  # [keys, _PITCH]
    row_max, row_sum = scratch(WIDE), scratch(WIDE)
    last_visible = scratch(WIDE)  # The last key that the causal mask lets each query see.
    clear(queries, dim * WIDE)
    clear(acc, (dim + TILE_ROWS) * WIDE)
    clear(keys, _KV_BLOCK_SIZE)
    clear(values, _KV_BLOCK_SIZE)
    clear(row_sum, WIDE)
    store(row_max, 0, fill_wide(-math.inf), WIDE)
    store(last_visible, 0, fill_wide(math.inf), WIDE)
    scale, words = 1.0 / math.sqrt(dim), 0
    for first in range(0, lanes, LANES):  # The queries pass through `keys`, a square at a time.
        for lane in range(first, min(lanes, first + LANES)):
            token, head = divmod(first_query + lane, group)
            last_visible[lane] = prefix_length + token
            query = at(q, (start + token) * q_stride + (kv_head * group + head) * dim)
            words = _read_operand(q, k, query, at(keys, (lane - first) * _PITCH), dim)
        for d in range(0, words, LANES):
            transpose(at(keys, d), _PITCH, lanes - first, words - d, at(queries, d * WIDE + first), WIDE)

    key_end = prefix_length + ((first_query + lanes - 1) // group + 1 if causal else length)
    ancestor, inherited_row = segment, start  # Every query sees all inherited keys, so they may come last first.
    for first_key in range(0, key_end, _BLOCK_KEYS):
        count = min(_BLOCK_KEYS, key_end - first_key)
        for j in range(count):
            key = first_key + j
            if given(table):
                page = int(table[segment * table_stride + key // page_size])
                k_offset = v_offset = ((page * kv_heads + kv_head) * page_size + key % page_size) * row_width(k, dim)
            else:
                row = start + key - prefix_length
                if key < prefix_length:
                    ancestor, inherited_row = token_before(starts, parents, ancestor, inherited_row)
                    row = inherited_row
                k_offset = row * k_stride + kv_head * dim
                v_offset = row * v_stride + kv_head * dim
            _read_operand(q, k, at(k, k_offset), at(keys, j * _PITCH), dim)
            read_row(at(v, v_offset), at(values, j * _PITCH), dim)
        for j in range(0, count, TILE_ROWS):  # scores = K Q^T
            _score(q, k, at(keys, j * _PITCH), queries, words, at(scores, j * WIDE))
        if causal:  # Only keys after the program's first query can be hidden from any of its queries.
            for j in range(max(0, prefix_length + first_query // group + 1 - first_key), count):
                masked_scores = if_less(
                    load_wide(last_visible, 0, WIDE), first_key + j, -math.inf, load_wide(scores, j * WIDE, WIDE)
                )
                store(scores, j * WIDE, masked_scores, WIDE)
        _softmax_step(scores, count, scale, row_max, row_sum, acc, dim)
        _mix(q, k, values, scores, count, dim, acc)  # acc += V^T P

    for first in range(0, lanes, LANES):
        for d in range(0, dim, LANES):
            transpose(at(acc, d * WIDE + first), WIDE, dim - d, LANES, at(keys, d), _PITCH)
        for lane in range(first, min(lanes, first + LANES)):
            token, head = divmod(first_query + lane, group)
            index, inverse_sum = (start + token) * heads + kv_head * group + head, 1.0 / row_sum[lane]
            for d in range(0, dim, LANES):
                store(out, index * dim + d, load(keys, (lane - first) * _PITCH + d, LANES) * inverse_sum, dim - d)
            if given(lse):
                lse[index] = row_max[lane] * scale + math.log(row_sum[lane])


def require_heads_that_fit(dim: int) -> None:
    if dim > MAX_DIM:
        raise KernelError(f'the cpu kernels take heads of up to {MAX_DIM}, not {dim}; use kernels="reference"')


def prepare_queries(q: Tensor) -> Tensor:
    require_heads_that_fit(q.shape[2])
    return unit_stride(fp32(q) if q.shape[2] % 2 else fp32_or_bfloat16(q), 2)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor | None,
    segments: Segments,
    table: PageTable | None,
    causal: bool,
) -> None:
    """Fill `out` from packed keys or, given a table, from pages. With a table, those of FEW_TOKENS are skipped."""
    _, heads, dim = q.shape
    kv_heads = k.shape[1]
    blocks = math.ceil(segments.longest * (heads // kv_heads) / WIDE)
    paging = (table.pages, table.lengths, table.pages.stride(0), k.shape[2]) if table else (None, None, 0, 1)
    _attend[len(segments) * kv_heads * blocks](
        q, k, v, out, lse, segments.starts, segments.parents, *paging,
        q.stride(0), k.stride(0), v.stride(0), heads, kv_heads, dim, causal, blocks,
    )  # fmt: skip


def attention(
    q: Tensor, k: Tensor, v: Tensor, segments: Segments, *, causal: bool = True, lse: Tensor | None = None
) -> Tensor:
    queries = prepare_queries(q)
    out = queries.new_empty(q.shape)
    attend(queries, unit_stride(k, 2), unit_stride(v, 2), out, lse, segments, None, causal)
    return out.to(q.dtype)

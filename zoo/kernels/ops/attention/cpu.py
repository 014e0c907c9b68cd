"""Flash attention: out = softmax(q k^T / sqrt(D)) v, with an online softmax.

q and out are [T, heads, D]. k and v are packed, [T, kv_heads, D], or paged, [pages, kv_heads, page_size, D].

One program owns WIDE queries of one segment and one KV head, where a query is a (token, head of the group) pair.
The queries lie along the vector lanes, so scores are [keys, WIDE] and the accumulator is [D, WIDE]. Both matrix
products then fit the register tile (`tile.multiply`), and the softmax needs no reduction across lanes.
"""

import math

from torch import Tensor

from zoo.errors import KernelError
from zoo.kernels.cpu.launch import fp32, kernel
from zoo.kernels.cpu.pages import read_row, row_width
from zoo.kernels.cpu.simd import WIDE, Pointer, at, exp, fill_wide, given, if_less, inline, load_wide, scratch, store
from zoo.kernels.cpu.tile import TILE_ROWS, clear, multiply
from zoo.kernels.layout import PageTable, Segments, unit_stride

MAX_DIM = 256
FEW_TOKENS = 8  # Over pages, a segment of no more tokens goes to `paged_attention`'s own kernel.
_BLOCK_KEYS = 8 * TILE_ROWS
_PITCH = MAX_DIM + 16  # The row stride of scratch buffers, padded because the last tile can reach past D.
_KV_BLOCK_SIZE = _BLOCK_KEYS * _PITCH
_SCORES_SIZE = _BLOCK_KEYS * WIDE
_PANEL_SIZE = _PITCH * WIDE


@inline
def _softmax_step(scores: Pointer, count: int, row_max: Pointer, row_sum: Pointer, acc: Pointer, dim: int) -> None:
    """Replace scores [count, WIDE] with exp(score - max), and rescale `row_sum` and `acc` to the new maximum."""
    old_max = new_max = load_wide(row_max, 0, WIDE)
    for j in range(count):
        score = load_wide(scores, j * WIDE, WIDE)
        new_max = if_less(new_max, score, score, new_max)
    rescale = exp(old_max - new_max)
    new_sum = load_wide(row_sum, 0, WIDE) * rescale
    for j in range(count):
        p = exp(load_wide(scores, j * WIDE, WIDE) - new_max)
        new_sum += p
        store(scores, j * WIDE, p, WIDE)
    store(row_max, 0, new_max, WIDE)
    store(row_sum, 0, new_sum, WIDE)
    for d in range(dim):
        store(acc, d * WIDE, load_wide(acc, d * WIDE, WIDE) * rescale, WIDE)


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
    parent = parents[segment]
    first_query = (blocks - 1 - program % blocks) * WIDE  # Late queries see the most keys, so they start first.
    lanes = min(WIDE, length * group - first_query)
    if lanes <= 0 or (given(table) and length <= FEW_TOKENS):
        return
    prefix_length = 0  # The keys before the segment's first token: cached ones, or its parent's.
    if given(table):
        prefix_length = lengths[segment] - length
    elif parent >= 0:
        prefix_length = starts[parent + 1] - starts[parent]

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
    scale = 1.0 / math.sqrt(dim)
    for lane in range(lanes):
        token = (first_query + lane) // group
        head = kv_head * group + (first_query + lane) % group
        last_visible[lane] = prefix_length + token
        for d in range(dim):
            queries[d * WIDE + lane] = q[(start + token) * q_stride + head * dim + d] * scale

    key_end = prefix_length + ((first_query + lanes - 1) // group + 1 if causal else length)
    for first_key in range(0, key_end, _BLOCK_KEYS):
        count = min(_BLOCK_KEYS, key_end - first_key)
        for j in range(count):
            key = first_key + j
            if given(table):
                page = int(table[segment * table_stride + key // page_size])
                k_offset = v_offset = ((page * kv_heads + kv_head) * page_size + key % page_size) * row_width(k, dim)
            else:
                row = starts[parent] + key if key < prefix_length else start + key - prefix_length
                k_offset = row * k_stride + kv_head * dim
                v_offset = row * v_stride + kv_head * dim
            read_row(at(k, k_offset), at(keys, j * _PITCH), dim)
            read_row(at(v, v_offset), at(values, j * _PITCH), dim)
        for j in range(0, count, TILE_ROWS):  # scores = K Q^T
            multiply(at(keys, j * _PITCH), _PITCH, 1, queries, dim, at(scores, j * WIDE), False)
        if causal:  # Only keys after the program's first query can be hidden from any of its queries.
            for j in range(max(0, prefix_length + first_query // group + 1 - first_key), count):
                masked_scores = if_less(
                    load_wide(last_visible, 0, WIDE), first_key + j, -math.inf, load_wide(scores, j * WIDE, WIDE)
                )
                store(scores, j * WIDE, masked_scores, WIDE)
        _softmax_step(scores, count, row_max, row_sum, acc, dim)
        for d in range(0, dim, TILE_ROWS):  # acc += V^T P
            multiply(at(values, d), 1, _PITCH, scores, count, at(acc, d * WIDE), True)

    for lane in range(lanes):
        query = (start + (first_query + lane) // group) * heads + kv_head * group + (first_query + lane) % group
        inverse_sum = 1.0 / row_sum[lane]
        for d in range(dim):
            out[query * dim + d] = acc[d * WIDE + lane] * inverse_sum
        if given(lse):
            lse[query] = row_max[lane] + math.log(row_sum[lane])


def prepare_queries(q: Tensor) -> Tensor:
    if q.shape[2] > MAX_DIM:
        raise KernelError(f'the cpu kernels take heads of up to {MAX_DIM}, not {q.shape[2]}; use kernels="reference"')
    return unit_stride(fp32(q), 2)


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

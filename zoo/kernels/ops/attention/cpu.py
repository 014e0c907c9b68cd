"""softmax(q k^T / sqrt(D)) v with a running softmax, for q [T, heads, D] and keys that are packed or paged.

One program owns WIDE queries of one segment and one key head, where a query is a (token, head of the group) pair.
The queries lie along the vector lanes, so scores are [keys, WIDE] and the output is [D, WIDE]: both products are the
register tile, and the softmax needs no reduction across lanes.
"""

import math

from torch import Tensor

from zoo.errors import KernelError
from zoo.kernels.cpu.launch import fp32, kernel
from zoo.kernels.cpu.simd import WIDE, Pointer, at, exp, fill_wide, given, if_less, inline, load_wide, scratch, store
from zoo.kernels.cpu.tile import TILE_ROWS, clear, copy, multiply
from zoo.kernels.layout import PageTable, Segments, unit_stride

MAX_DIM = 256
_KEYS = 8 * TILE_ROWS
_PITCH = MAX_DIM + 16  # Room for a last tile that overhangs D.
_KEY_BLOCK, _SCORES, _PANEL = _KEYS * _PITCH, _KEYS * WIDE, _PITCH * WIDE


@inline
def _softmax_step(scores: Pointer, count: int, peaks: Pointer, sums: Pointer, result: Pointer, dim: int) -> None:
    """Turn a block of scores into weights, and rescale what was summed so far to the new peaks."""
    old = peak = load_wide(peaks, 0, WIDE)
    for j in range(count):
        score = load_wide(scores, j * WIDE, WIDE)
        peak = if_less(peak, score, score, peak)
    shrink = exp(old - peak)
    total = load_wide(sums, 0, WIDE) * shrink
    for j in range(count):
        weight = exp(load_wide(scores, j * WIDE, WIDE) - peak)
        total += weight
        store(scores, j * WIDE, weight, WIDE)
    store(peaks, 0, peak, WIDE)
    store(sums, 0, total, WIDE)
    for d in range(dim):
        store(result, d * WIDE, load_wide(result, d * WIDE, WIDE) * shrink, WIDE)


@kernel
def _attend(
    program: int, q: Pointer, k: Pointer, v: Pointer, out: Pointer, lse: Pointer,
    starts: Pointer, parents: Pointer, table: Pointer, lengths: Pointer, table_stride: int, page_size: int,
    q_stride: int, k_stride: int, v_stride: int, heads: int, kv_heads: int, dim: int, causal: int, blocks: int,
) -> None:  # fmt: skip
    segment, kv_head, group = program // (blocks * kv_heads), program // blocks % kv_heads, heads // kv_heads
    start, length, parent = int(starts[segment]), int(starts[segment + 1] - starts[segment]), parents[segment]
    first = (blocks - 1 - program % blocks) * WIDE  # Late queries see the most keys, so they start first.
    lanes = min(WIDE, length * group - first)
    if lanes <= 0 or (given(table) and length == 1):  # Single paged tokens have their own kernel.
        return
    past = 0
    if given(table):
        past = lengths[segment] - length
    elif parent >= 0:
        past = starts[parent + 1] - starts[parent]

    queries, result, scores = scratch(_PANEL), scratch(_PANEL), scratch(_SCORES)
    keys, values = scratch(_KEY_BLOCK), scratch(_KEY_BLOCK)
    peaks, sums, last_seen = scratch(WIDE), scratch(WIDE), scratch(WIDE)
    clear(queries, dim * WIDE)
    clear(result, (dim + TILE_ROWS) * WIDE)
    clear(keys, _KEY_BLOCK)
    clear(values, _KEY_BLOCK)
    clear(sums, WIDE)
    store(peaks, 0, fill_wide(-math.inf), WIDE)
    store(last_seen, 0, fill_wide(math.inf), WIDE)
    scale = 1.0 / math.sqrt(dim)
    for lane in range(lanes):
        token, head = (first + lane) // group, kv_head * group + (first + lane) % group
        last_seen[lane] = past + token
        for d in range(dim):
            queries[d * WIDE + lane] = q[(start + token) * q_stride + head * dim + d] * scale

    end = past + ((first + lanes - 1) // group + 1 if causal else length)
    for block in range(0, end, _KEYS):
        count = min(_KEYS, end - block)
        for j in range(count):
            key = block + j
            if given(table):
                page = int(table[segment * table_stride + key // page_size])
                k_at = v_at = ((page * kv_heads + kv_head) * page_size + key % page_size) * dim
            else:
                row = starts[parent] + key if key < past else start + key - past
                k_at, v_at = row * k_stride + kv_head * dim, row * v_stride + kv_head * dim
            copy(at(k, k_at), at(keys, j * _PITCH), dim)
            copy(at(v, v_at), at(values, j * _PITCH), dim)
        for j in range(0, count, TILE_ROWS):
            multiply(at(keys, j * _PITCH), _PITCH, 1, queries, dim, at(scores, j * WIDE), False)
        if causal:
            for j in range(max(0, past + first // group + 1 - block), count):
                hidden = if_less(load_wide(last_seen, 0, WIDE), block + j, -math.inf, load_wide(scores, j * WIDE, WIDE))
                store(scores, j * WIDE, hidden, WIDE)
        _softmax_step(scores, count, peaks, sums, result, dim)
        for d in range(0, dim, TILE_ROWS):
            multiply(at(values, d), 1, _PITCH, scores, count, at(result, d * WIDE), True)

    for lane in range(lanes):
        query = (start + (first + lane) // group) * heads + kv_head * group + (first + lane) % group
        inverse = 1.0 / sums[lane]
        for d in range(dim):
            out[query * dim + d] = result[d * WIDE + lane] * inverse
        if given(lse):
            lse[query] = peaks[lane] + math.log(sums[lane])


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
    """Launch over packed keys [T, kv_heads, D], or with a table over pages [pages, kv_heads, page_size, D]."""
    heads, kv_heads, dim = q.shape[1], k.shape[1], q.shape[2]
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

"""The gradients of the chunked gated delta rule, in the terms of `gpu.py`, with P = lower(Q K^T * D).

The forward kernels run again for each chunk's first state S and for V'. Then one program of `_scan_back` owns COLUMNS
columns of one head's dS over a whole segment, from its last chunk to its first, where dS becomes the initial state's:

    dV' = P^T dO + (D[last] K) dS     dS = d[last] dS + (d Q)^T dO - W^T dV'

The rest needs no order: one program of `_chunk_back` owns one chunk of one head. With dR = A^T dV':

    dV = beta dR     X = lower(dO V'^T) * D     Y = -beta strictly_lower(dR V'^T) * D
    dQ = d dO S^T + X K     dK = X^T Q + (Y + Y^T) K - beta d dR S^T + D[last] V' dS^T

A token's log decay gets the sum over the decays that span it, never a difference of sums.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.gpu.launch import launch
from zoo.kernels.gpu.tiles import MIN_DOT, scalar_dots, wide_program
from zoo.kernels.layout import Segments, block_slots
from zoo.kernels.ops.delta_rule.gpu import columns_of, prepare, reading_of, scan, sizes_of, state_grid
from zoo.kernels.ops.delta_rule.reference import EPS
from zoo.kernels.scan import own_slots

_EPS = tl.constexpr(EPS)
# At 64 the sums of `_chunk_back` would not fit the registers, and Triton before 3.7.1 miscompiles such tiles on Hopper.
_CHUNK = 32


@triton.jit
def _scan_back(
    queries: tl.tensor, keys: tl.tensor, w: tl.tensor, scores: tl.tensor, decays: tl.tensor,
    grad: tl.tensor, of_final: tl.tensor, of_corrections: tl.tensor, of_marks: tl.tensor, of_initial: tl.tensor,
    starts: tl.tensor,
    HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, K_BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    segment, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    r, c, i = tl.arange(0, K_BLOCK), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :], tl.arange(0, CHUNK)
    place, inside = (head * K + r[:, None]) * V + c, (r < K)[:, None] & (c < V)
    carried = tl.load(of_final + segment * (HEADS * K * V) + place, inside, 0.0)
    start, end = tl.load(starts + segment), tl.load(starts + segment + 1)
    last = start + (end - start - 1) // CHUNK * CHUNK
    for back in range(0, end - start, CHUNK):
        first = last - back
        own, live = ((first + i).to(tl.int64) * HEADS + head)[:, None], (first + i < end)[:, None]
        by_key, has_key = own * K + r[None, :], live & (r < K)[None, :]
        narrow, incoming = carried.to(grad.dtype.element_ty), tl.load(grad + own * V + c, live & (c < V), 0.0)
        tl.store(of_marks + (segment + first // CHUNK) * (HEADS * K * V) + place, narrow, inside)
        pulled = tl.dot(tl.load(keys + by_key, has_key, 0.0), narrow, input_precision="ieee")
        weights = tl.load(scores + own * CHUNK + i[None, :], live, 0.0)
        pulled = tl.dot(tl.trans(weights), incoming, pulled, input_precision="ieee")
        tl.store(of_corrections + own * V + c, pulled, live & (c < V))
        carried *= tl.load(decays + (tl.minimum(first + CHUNK, end) - 1).to(tl.int64) * HEADS + head)
        carried = tl.dot(tl.trans(tl.load(queries + by_key, has_key, 0.0)), incoming, carried, input_precision="ieee")
        faded = tl.trans(tl.load(w + by_key, has_key, 0.0))
        carried = tl.dot(faded, (-pulled).to(narrow.dtype), carried, input_precision="ieee")
    tl.store(of_initial + segment * (HEADS * K * V) + place, carried, inside)


@triton.jit
def _product(a: tl.tensor, b: tl.tensor, sums: tl.tensor, OPERAND: tl.constexpr) -> tl.tensor:
    return tl.dot(a.to(OPERAND), b.to(OPERAND), sums, input_precision="ieee")


@triton.jit
def _unit(x: tl.tensor, inside: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Rows scaled to length 1, and the factors that did it."""
    raw = tl.load(x, inside, 0.0).to(tl.float32)
    factor = tl.rsqrt(tl.sum(raw * raw, 1) + _EPS)[:, None]
    return raw * factor, factor


@triton.jit(do_not_specialize=["chunks"])
def _chunk_back(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, g: tl.tensor, beta: tl.tensor, grad: tl.tensor,
    inverses: tl.tensor, corrections: tl.tensor, of_corrections: tl.tensor, marks: tl.tensor, of_marks: tl.tensor,
    of_q: tl.tensor, of_k: tl.tensor, of_v: tl.tensor, of_g: tl.tensor, of_beta: tl.tensor,
    starts: tl.tensor, chunks: tl.tensor,
    GROUP: tl.constexpr, SCALE: tl.constexpr, HEADS: tl.constexpr,
    K: tl.constexpr, V: tl.constexpr, K_BLOCK: tl.constexpr, COLUMNS: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    OPERAND: tl.constexpr = q.dtype.element_ty
    segment, head = tl.program_id(0) // chunks, tl.program_id(1)
    first, end = tl.load(starts + segment) + tl.program_id(0) % chunks * CHUNK, tl.load(starts + segment + 1)
    if first >= end:
        return
    token, r = first.to(tl.int64) + tl.arange(0, CHUNK), tl.arange(0, K_BLOCK)
    i, j, live, own = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :], token < end, token * HEADS + head
    log_decay, step = tl.load(g + own, live, 0.0), tl.load(beta + own, live, 0.0)
    state_rows = (((segment.to(tl.int64) + first // CHUNK) * HEADS + head) * K + r[:, None]) * V
    by_key, has_key = (own // GROUP)[:, None] * K + r[None, :], live[:, None] & (r < K)[None, :]
    results, from_start = own[:, None] * K + r[None, :], tl.exp(tl.cumsum(log_decay, 0))

    # The queries come first and apart, so that fewer sums are held at once.
    of_query, x = tl.zeros((CHUNK, K_BLOCK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    for column in range(0, V, COLUMNS):
        c = column + tl.arange(0, COLUMNS)[None, :]
        place, inside = own[:, None] * V + c, live[:, None] & (c < V)
        incoming, state = (
            tl.load(grad + place, inside, 0.0),
            tl.load(marks + state_rows + c, (r < K)[:, None] & (c < V), 0.0),
        )
        x = _product(incoming, tl.trans(tl.load(corrections + place, inside, 0.0)), x, OPERAND)
        of_query = _product(incoming, tl.trans(state), of_query, OPERAND)
    spans = tl.where(i > j, log_decay[:, None], 0.0)
    between = tl.exp(tl.cumsum(spans, 0))
    x, of_query = tl.where(i >= j, x * between * SCALE, 0.0), of_query * (from_start * SCALE)[:, None]
    query, query_factor = _unit(q + by_key, has_key)
    key, key_factor = _unit(k + by_key, has_key)
    pairs = tl.cumsum(x * _product(query, tl.trans(key), tl.zeros_like(x), OPERAND), 0, reverse=True)
    by_queries = tl.sum(tl.where(j < i, pairs, tl.sum(query * of_query, 1)[None, :]), 1)
    of_query = _product(x, key, of_query, OPERAND)
    tl.store(of_q + results, (of_query - query * tl.sum(query * of_query, 1)[:, None]) * query_factor, has_key)

    inverse = tl.trans(tl.load(inverses + own[:, None] * CHUNK + j, live[:, None], 0.0))
    by_recall, by_update = tl.zeros((CHUNK, K_BLOCK), tl.float32), tl.zeros((CHUNK, K_BLOCK), tl.float32)
    y, by_step, kept = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros_like(step), 0.0
    for column in range(0, V, COLUMNS):
        c = column + tl.arange(0, COLUMNS)[None, :]
        place, inside, in_state = own[:, None] * V + c, live[:, None] & (c < V), (r < K)[:, None] & (c < V)
        correction, state = tl.load(corrections + place, inside, 0.0), tl.load(marks + state_rows + c, in_state, 0.0)
        carried = tl.load(of_marks + state_rows + c, in_state, 0.0)
        pulled = tl.dot(inverse, tl.load(of_corrections + place, inside, 0.0), input_precision="ieee")
        tl.store(of_v + place, pulled * step[:, None], inside)
        by_step += tl.sum(pulled * tl.load(v + place, inside, 0.0).to(tl.float32), 1)
        y = _product(pulled, tl.trans(correction), y, OPERAND)
        by_recall = _product(pulled, tl.trans(state), by_recall, OPERAND)
        by_update = _product(correction, tl.trans(carried), by_update, OPERAND)
        kept += tl.sum(state.to(tl.float32) * carried.to(tl.float32))
    key = tl.load(k + by_key, has_key, 0.0).to(tl.float32) * key_factor
    to_end = tl.exp(tl.sum(tl.where(i > j, log_decay[:, None], 0.0), 0))
    recalled, updated = tl.sum(key * by_recall, 1) * from_start, tl.sum(key * by_update, 1) * to_end
    of_key = by_update * to_end[:, None] - by_recall * (step * from_start)[:, None]
    y = tl.where(i > j, -y * between, 0.0)
    solved = y * _product(key, tl.trans(key), tl.zeros_like(y), OPERAND)
    tl.store(of_beta + own, by_step - recalled + tl.sum(solved, 1), live)
    later = tl.cumsum(solved * step[:, None], 0, reverse=True)
    spanning = tl.where(j < i, later + updated[None, :], (-step * recalled)[None, :])
    tl.store(of_g + own, by_queries + tl.sum(spanning, 1) + kept * tl.exp(tl.sum(log_decay)), live)

    y *= step[:, None]
    of_key = _product(tl.trans(x), tl.load(q + by_key, has_key, 0.0) * query_factor, of_key, OPERAND)
    of_key = _product(y + tl.trans(y), key, of_key, OPERAND)
    tl.store(of_k + results, (of_key - key * tl.sum(key * of_key, 1)[:, None]) * key_factor, has_key)


def gradients(
    initial: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor,
    grad: Tensor, of_final: Tensor, segments: Segments,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Those of q and k are by value head."""
    (tokens, heads, _), chunk = v.shape, MIN_DOT if scalar_dots(q) else _CHUNK
    inverses = q.new_empty(tokens, heads, chunk)
    marks, of_marks = (q.new_empty(block_slots(segments, chunk), *initial.shape[1:]) for _ in range(2))
    queries, keys, w, _, scores, decays = prepared = prepare(q, k, v, (g, beta, None, None), segments, chunk, inverses)
    corrections = scan(prepared, segments, own_slots(initial), None, marks)

    of_initial, of_corrections, of_v = (torch.empty_like(like) for like in (initial, v, v))
    tiles = {**sizes_of(q, v), "CHUNK": chunk, "num_stages": 1, **wide_program(q)}
    launch(
        _scan_back, state_grid(segments, v), queries, keys, w, scores, decays,
        grad, of_final, of_corrections, of_marks, of_initial, segments.starts, COLUMNS=columns_of(v), **tiles,
    )  # fmt: skip
    of_q, of_k, of_g, of_beta = (torch.empty_like(like) for like in (queries, keys, g, beta))
    chunks = triton.cdiv(segments.longest, chunk)
    launch(
        _chunk_back, (len(segments) * chunks, heads), q, k, v, g, beta, grad,
        inverses, corrections, of_corrections, marks, of_marks, of_q, of_k, of_v, of_g, of_beta,
        segments.starts, chunks, COLUMNS=chunk, **reading_of(q, v), **tiles,
    )  # fmt: skip
    return of_initial, of_q, of_k, of_v, of_g, of_beta

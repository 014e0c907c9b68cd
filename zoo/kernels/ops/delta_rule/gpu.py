"""The gated delta rule for q, k [T, key_heads, K] and v [T, heads, V].

A few tokens a segment go one by one, with the state in registers. More go in chunks, on the matrix units. With
D[i, j] the decay from token j to token i, d[i] that from the start of the chunk, and S the state before it:

    A = (I + strictly_lower(beta K K^T * D))^-1     U = A (beta V)     W = A (beta d K)
    V' = U - W S     out = (d Q) S + lower(Q K^T * D) V'     S = d[last] S + (D[last] K)^T V'

The first line does not depend on S: one program of `_prepare` owns one chunk of one head. The second is sequential: one
program of `_scan` owns COLUMNS columns of one head's state over a whole segment. Parents run first, then children.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from zoo.errors import KernelError
from zoo.kernels.gpu.launch import card, launch
from zoo.kernels.gpu.masks import masked
from zoo.kernels.gpu.tiles import MIN_DOT, all_registers, padded, scalar_dots, wide_program
from zoo.kernels.layout import Segments, States, state_tensors, unit_stride
from zoo.kernels.ops.delta_rule.reference import EPS
from zoo.kernels.ops.swiglu.gpu import sigmoid

_EPS = tl.constexpr(EPS)
_FEW_TOKENS = 8  # Decoding, and checking drafts.
_MAX_DIM = 128  # The tiles of one chunk must fit in shared memory.


@triton.jit
def _gates(
    g: tl.tensor,
    beta: tl.tensor,
    A_log: tl.tensor,
    dt_bias: tl.tensor,
    place: tl.tensor,
    head: tl.tensor,
    live: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """The log decay and the step. Both are 0 where there is no token, which leaves the state as it is."""
    log_decay, step = tl.load(g + place, live, 0.0).to(tl.float32), tl.load(beta + place, live, 0.0).to(tl.float32)
    if A_log is not None:
        raw = log_decay + tl.load(dt_bias + head).to(tl.float32)
        small = tl.exp(-tl.abs(raw))  # log(1 + x) loses a small x, which a large A would then magnify.
        softplus = tl.where(raw < 0, 0.0, raw) + tl.where(
            small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small)
        )
        log_decay = tl.where(live, -tl.exp(tl.load(A_log + head).to(tl.float32)) * softplus, 0.0)
        step = tl.where(live, sigmoid(step), 0.0)
    return log_decay, step


@triton.jit
def _first_state(
    segment: tl.tensor, parent: tl.tensor, initial: tl.tensor, read: tl.tensor, handed_on: tl.tensor,
    place: tl.tensor, inside: tl.tensor, SIZE: tl.constexpr, CHILDREN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if CHILDREN:
        state = tl.load(handed_on + parent.to(tl.int64) * SIZE + place, inside, 0.0)
    elif read is not None:
        slot = tl.load(read + segment).to(tl.int64)
        state = tl.load(initial + slot * SIZE + place, masked(inside, slot >= 0), 0.0)
    else:
        state = tl.zeros(place.shape, tl.float32)
    return state


@triton.jit
def _leave_state(
    state: tl.tensor, segment: tl.tensor, final: tl.tensor, write: tl.tensor, handed_on: tl.tensor,
    place: tl.tensor, inside: tl.tensor, SIZE: tl.constexpr, CHILDREN: tl.constexpr,
) -> None:  # fmt: skip
    if write is not None:
        slot = tl.load(write + segment).to(tl.int64)
        tl.store(final + slot * SIZE + place, state, masked(inside, slot >= 0))
    if handed_on is not None and not CHILDREN:
        tl.store(handed_on + segment.to(tl.int64) * SIZE + place, state, inside)


@triton.jit
def _recur(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, g: tl.tensor, beta: tl.tensor, A_log: tl.tensor, dt_bias: tl.tensor,
    q_stride: tl.tensor, k_stride: tl.tensor, v_stride: tl.tensor, snapshots: tl.tensor, out: tl.tensor,
    starts: tl.tensor, parents: tl.tensor,
    initial: tl.tensor, final: tl.tensor, read: tl.tensor, write: tl.tensor, handed_on: tl.tensor,
    GROUP: tl.constexpr, SCALE: tl.constexpr, HEADS: tl.constexpr,
    K: tl.constexpr, V: tl.constexpr, K_BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr, CHILDREN: tl.constexpr,
) -> None:  # fmt: skip
    segment, head, parent = tl.program_id(0), tl.program_id(1), tl.load(parents + tl.program_id(0))
    if (parent >= 0) != CHILDREN:
        return
    r, c = tl.arange(0, K_BLOCK), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    place, inside = (head * K + r[:, None]) * V + c[None, :], (r < K)[:, None] & (c < V)[None, :]
    state = _first_state(segment, parent, initial, read, handed_on, place, inside, HEADS * K * V, CHILDREN)
    start = tl.load(starts + segment)
    for i in range(tl.load(starts + segment + 1) - start):
        token = start.to(tl.int64) + i
        query = tl.load(q + token * q_stride + head // GROUP * K + r, r < K, 0.0).to(tl.float32)
        key = tl.load(k + token * k_stride + head // GROUP * K + r, r < K, 0.0).to(tl.float32)
        value = tl.load(v + token * v_stride + head * V + c, c < V, 0.0).to(tl.float32)
        query *= tl.rsqrt(tl.sum(query * query) + _EPS) * SCALE
        key *= tl.rsqrt(tl.sum(key * key) + _EPS)
        log_decay, step = _gates(g, beta, A_log, dt_bias, token * HEADS + head, head, token >= 0)
        state *= tl.exp(log_decay)
        state += key[:, None] * (step * (value - tl.sum(key[:, None] * state, 0)))[None, :]
        tl.store(out + (token * HEADS + head) * V + c, tl.sum(query[:, None] * state, 0), c < V)
        if snapshots is not None:
            tl.store(snapshots + token * (HEADS * K * V) + place, state, inside)
    _leave_state(state, segment, final, write, handed_on, place, inside, HEADS * K * V, CHILDREN)


@triton.jit
def _invert(lower: tl.tensor, CHUNK: tl.constexpr, OPERAND: tl.constexpr) -> tl.tensor:
    """(I + lower)^-1: the diagonal blocks of 16 by substitution, all at once, then pairs of blocks joined."""
    BLOCKS: tl.constexpr = CHUNK // 16
    diagonal = tl.arange(0, BLOCKS)[:, None, None, None] == tl.arange(0, BLOCKS)[None, None, :, None]
    blocks = tl.sum(tl.where(diagonal, tl.reshape(lower, (BLOCKS, 16, BLOCKS, 16)), 0.0), 2)
    row, column = tl.arange(0, 16)[None, :, None], tl.arange(0, 16)[None, None, :]
    inverses = tl.zeros((BLOCKS, 16, 16), tl.float32) + tl.where(row == column, 1.0, 0.0)
    for j in range(15):  # Row j is final, and leaves every row below it.
        factors = tl.sum(tl.where(column == j, blocks, 0.0), 2)
        inverses -= factors[:, :, None] * tl.sum(tl.where(row == j, inverses, 0.0), 1)[:, None, :]
    inverse = tl.reshape(tl.where(diagonal, inverses[:, :, None, :], 0.0), (CHUNK, CHUNK))

    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    for level in tl.static_range(BLOCKS // 2):  # The corner of [[A, 0], [C, B]]^-1 is -B^-1 C A^-1.
        corners = tl.where(
            (i // (32 << level) == j // (32 << level)) & (i // (16 << level) != j // (16 << level)), lower, 0.0
        )
        half = tl.dot(inverse.to(OPERAND), corners.to(OPERAND), input_precision="ieee")
        inverse -= tl.dot(half.to(OPERAND), inverse.to(OPERAND), input_precision="ieee")
    return inverse


@triton.jit(do_not_specialize=["chunks"])
def _prepare(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, g: tl.tensor, beta: tl.tensor, A_log: tl.tensor, dt_bias: tl.tensor,
    q_stride: tl.tensor, k_stride: tl.tensor, v_stride: tl.tensor,
    queries: tl.tensor, keys: tl.tensor, w: tl.tensor, u: tl.tensor, scores: tl.tensor, decays: tl.tensor,
    inverses: tl.tensor, starts: tl.tensor, chunks: tl.tensor,
    GROUP: tl.constexpr, SCALE: tl.constexpr, HEADS: tl.constexpr,
    K: tl.constexpr, V: tl.constexpr, K_BLOCK: tl.constexpr,
    V_BLOCK: tl.constexpr, CHUNK: tl.constexpr, OPERAND: tl.constexpr,
) -> None:  # fmt: skip
    segment, head = tl.program_id(0) // chunks, tl.program_id(1)
    first, end = tl.load(starts + segment) + tl.program_id(0) % chunks * CHUNK, tl.load(starts + segment + 1)
    if first >= end:
        return
    token = first.to(tl.int64) + tl.arange(0, CHUNK)
    i, j, live, own = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :], token < end, token * HEADS + head
    log_decay, step = _gates(g, beta, A_log, dt_bias, own, head, live)
    # Each span of log decay is summed by itself. A difference of running sums would lose it beside one strong gate.
    spans = tl.where(i > j, log_decay[:, None], 0.0)
    between, to_end = tl.exp(tl.cumsum(spans, 0)), tl.exp(tl.sum(spans, 0))
    from_start = tl.exp(tl.cumsum(log_decay, 0))
    tl.store(decays + own, from_start, live)

    r = tl.arange(0, K_BLOCK)[None, :]
    inside = live[:, None] & (r < K)
    key = tl.load(k + token[:, None] * k_stride + head // GROUP * K + r, inside, 0.0)
    key_scale = tl.rsqrt(tl.sum(key.to(tl.float32) * key.to(tl.float32), 1) + _EPS)
    tl.store(keys + own[:, None] * K + r, key * (key_scale * to_end)[:, None], inside)
    query = tl.load(q + token[:, None] * q_stride + head // GROUP * K + r, inside, 0.0)
    query_scale = tl.rsqrt(tl.sum(query.to(tl.float32) * query.to(tl.float32), 1) + _EPS) * SCALE
    tl.store(queries + own[:, None] * K + r, query * (query_scale * from_start)[:, None], inside)
    between *= key_scale[None, :]
    query_key = tl.dot(query, tl.trans(key), input_precision="ieee") * query_scale[:, None] * between
    tl.store(scores + own[:, None] * CHUNK + j, tl.where(i >= j, query_key, 0.0), live[:, None])

    key_key = tl.dot(key, tl.trans(key), input_precision="ieee") * (key_scale * step)[:, None] * between
    inverse = _invert(tl.where(i > j, key_key, 0.0), CHUNK, OPERAND)
    if inverses is not None:
        tl.store(inverses + own[:, None] * CHUNK + j, inverse, live[:, None])
    inverse = (inverse * step[None, :]).to(key.dtype)
    faded = (key * (key_scale * from_start)[:, None]).to(key.dtype)
    tl.store(w + own[:, None] * K + r, tl.dot(inverse, faded, input_precision="ieee"), inside)
    c = tl.arange(0, V_BLOCK)[None, :]
    value = tl.load(v + token[:, None] * v_stride + head * V + c, live[:, None] & (c < V), 0.0)
    tl.store(u + own[:, None] * V + c, tl.dot(inverse, value, input_precision="ieee"), live[:, None] & (c < V))


@triton.jit
def _scan(
    queries: tl.tensor, keys: tl.tensor, w: tl.tensor, u: tl.tensor,
    scores: tl.tensor, decays: tl.tensor, out: tl.tensor, marks: tl.tensor,
    starts: tl.tensor, parents: tl.tensor,
    initial: tl.tensor, final: tl.tensor, read: tl.tensor, write: tl.tensor, handed_on: tl.tensor,
    HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, K_BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr, CHUNK: tl.constexpr, CHILDREN: tl.constexpr,
) -> None:  # fmt: skip
    segment, head, parent = tl.program_id(0), tl.program_id(1), tl.load(parents + tl.program_id(0))
    if (parent >= 0) != CHILDREN:
        return
    r, c, i = tl.arange(0, K_BLOCK), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :], tl.arange(0, CHUNK)
    place, inside = (head * K + r[:, None]) * V + c, (r < K)[:, None] & (c < V)
    state = _first_state(segment, parent, initial, read, handed_on, place, inside, HEADS * K * V, CHILDREN)
    end = tl.load(starts + segment + 1)
    for first in range(tl.load(starts + segment), end, CHUNK):
        own, live = ((first + i).to(tl.int64) * HEADS + head)[:, None], (first + i < end)[:, None]
        by_key, has_key = own * K + r[None, :], live & (r < K)[None, :]
        narrow = state.to(out.dtype.element_ty)
        corrections = tl.load(u + own * V + c, live & (c < V), 0.0).to(tl.float32)
        corrections = (corrections - tl.dot(tl.load(w + by_key, has_key, 0.0), narrow, input_precision="ieee")).to(
            narrow.dtype
        )
        if marks is None:
            result = tl.dot(tl.load(queries + by_key, has_key, 0.0), narrow, input_precision="ieee")
            weights = tl.load(scores + own * CHUNK + i[None, :], live, 0.0)
            tl.store(out + own * V + c, tl.dot(weights, corrections, result, input_precision="ieee"), live & (c < V))
        else:  # For the backward pass: each chunk's first state, and V' in place of the output.
            tl.store(marks + (segment.to(tl.int64) + first // CHUNK) * (HEADS * K * V) + place, narrow, inside)
            tl.store(out + own * V + c, corrections, live & (c < V))
        state *= tl.load(decays + (tl.minimum(first + CHUNK, end) - 1).to(tl.int64) * HEADS + head)
        state = tl.dot(tl.trans(tl.load(keys + by_key, has_key, 0.0)), corrections, state, input_precision="ieee")
    _leave_state(state, segment, final, write, handed_on, place, inside, HEADS * K * V, CHILDREN)


def sizes_of(q: Tensor, v: Tensor) -> dict[str, int]:
    return {"HEADS": v.shape[1], "K": q.shape[2], "V": v.shape[2], "K_BLOCK": padded(q.shape[2])}


def reading_of(q: Tensor, v: Tensor) -> dict[str, float]:
    return {"GROUP": v.shape[1] // q.shape[1], "SCALE": 1 / math.sqrt(q.shape[2])}


def columns_of(v: Tensor) -> int:
    """Four programs a head, so one sequence of 32 heads fills a card."""
    return 32 if card(v.device).matrix_units else MIN_DOT


def state_grid(segments: Segments, v: Tensor) -> tuple[int, int, int]:
    return len(segments), v.shape[1], triton.cdiv(v.shape[2], columns_of(v))


def prepare(
    q: Tensor, k: Tensor, v: Tensor, gates: Sequence[Tensor | None], segments: Segments, chunk: int,
    inverses: Tensor | None = None,
) -> list[Tensor]:  # fmt: skip
    """d Q, D[last] K, W, U, the scores and d, for every token and value head. `inverses` is filled with A."""
    (tokens, heads, value_dim), key_dim, chunks = v.shape, q.shape[2], triton.cdiv(segments.longest, chunk)
    prepared = [q.new_empty(tokens, heads, size) for size in (key_dim, key_dim, key_dim, value_dim, chunk)]
    prepared.append(q.new_empty(tokens, heads, dtype=torch.float32))
    launch(
        _prepare, (len(segments) * chunks, heads), q, k, v, *gates, q.stride(0), k.stride(0), v.stride(0),
        *prepared, inverses, segments.starts, chunks, **reading_of(q, v), **sizes_of(q, v),
        V_BLOCK=padded(value_dim), CHUNK=chunk, **wide_program(q),
        OPERAND=tl.float32 if q.dtype == torch.float32 else tl.float16,  # For the inverse, bf16 is too coarse.
    )  # fmt: skip
    return prepared


def scan(
    prepared: Sequence[Tensor], segments: Segments, states: States | None, handed_on: Tensor | None,
    marks: Tensor | None = None,
) -> Tensor:  # fmt: skip
    queries, _, _, u, scores, _ = prepared
    out, stages = u.new_empty(u.shape), 2 if card(u.device).shared_memory > 160_000 else 1  # A stage takes 60 kB.
    for children in (False, True)[: 1 + segments.has_parents]:
        launch(
            _scan, state_grid(segments, u), *prepared, out, marks,
            segments.starts, segments.parents, *state_tensors(states), handed_on, **sizes_of(queries, u),
            COLUMNS=columns_of(u), CHUNK=scores.shape[2], CHILDREN=children, num_stages=stages, **wide_program(u),
        )  # fmt: skip
    return out


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    segments: Segments,
    *,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    states: States | None = None,
    snapshots: Tensor | None = None,
) -> Tensor:
    shape = v.shape[1], q.shape[2], v.shape[2]
    if max(shape[1:]) > _MAX_DIM:
        raise KernelError(f'the triton delta rule takes heads of up to {_MAX_DIM}; use kernels="reference"')
    q, k, v = (unit_stride(x, 2) for x in (q, k, v))
    gates = [None if x is None else x.contiguous() for x in (g, beta, A_log, dt_bias)]
    handed_on = v.new_empty(len(segments), *shape, dtype=torch.float32) if segments.has_parents else None
    if segments.longest > _FEW_TOKENS and snapshots is None:
        chunk = MIN_DOT if not card(q.device).matrix_units else 32 if scalar_dots(q) else 64
        return scan(prepare(q, k, v, gates, segments, chunk), segments, states, handed_on)
    out, columns = v.new_empty(v.shape), columns_of(v)
    while columns > 8 and v.shape[1] * triton.cdiv(v.shape[2], columns) < card(v.device).multiprocessors:
        columns //= 2  # One sequence should fill the card. Eight floats are the least that memory delivers.
    grid = len(segments), v.shape[1], triton.cdiv(v.shape[2], columns)
    for children in (False, True)[: 1 + segments.has_parents]:
        launch(
            _recur, grid, q, k, v, *gates, q.stride(0), k.stride(0), v.stride(0), snapshots, out,
            segments.starts, segments.parents, *state_tensors(states), handed_on,
            **reading_of(q, v), **sizes_of(q, v), COLUMNS=columns, CHILDREN=children,
            **{} if snapshots is None else all_registers(v),
        )  # fmt: skip
    return out

"""The gated delta rule, for q, k [T, key_heads, K], v [T, heads, V] and a state S [K, V] for each head.

With k scaled to length 1 and q to length 1 / sqrt(K), each token does:

    S = exp(g) S     v' = beta (v - k S)     S = S + k^T v'     out = q S

Batches of short segments, calls with snapshots, and the single tokens at the front of any batch use this form:
one program of `_recur` owns COLUMNS columns of one head's state over one segment, and keeps them in registers.

The others go in chunks, on the matrix units, in the WY representation. With D[i, j] the decay from token j to token i,
d[i] that from the start of the chunk, and S the state before the chunk:

    A = (I + strictly_lower(beta K K^T * D))^-1     U = A (beta V)     W = A (beta d K)
    V' = U - W S     out = (d Q) S + lower(Q K^T * D) V'     S = d[last] S + (D[last] K)^T V'

V' is `v_new` in the code. The first line does not depend on S: one program of `_prepare` owns one chunk of one head.
The second is sequential: one program of `_scan` owns COLUMNS columns of one head's state over a whole segment.

In both forms, each generation of segments has a launch, which starts from the final states of the one before.
"""

import triton
import triton.language as tl

from zoo.kernels.gpu.masks import masked
from zoo.kernels.gpu.ragged import find_block
from zoo.kernels.ops.delta_rule.reference import EPS
from zoo.kernels.ops.swiglu.gpu import sigmoid

_EPS = tl.constexpr(EPS)


@triton.jit
def _load_gates(
    g: tl.tensor, beta: tl.tensor, A_log: tl.tensor, dt_bias: tl.tensor,
    offsets: tl.tensor, head: tl.tensor, mask: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The log decay and beta. Both are 0 where `mask` is false, so that padding leaves the state unchanged."""
    log_decay = tl.load(g + offsets, mask, 0.0).to(tl.float32)
    token_beta = tl.load(beta + offsets, mask, 0.0).to(tl.float32)
    if A_log is not None:  # g and beta are raw projections: use -exp(A_log) softplus(g + dt_bias) and sigmoid(beta).
        dt = log_decay + tl.load(dt_bias + head).to(tl.float32)
        # softplus(dt) = max(dt, 0) + log(1 + x). A small x takes the Taylor series, because 1 + x would round it away
        # and a large exp(A_log) would magnify the error.
        x = tl.exp(-tl.abs(dt))
        softplus = tl.where(dt < 0, 0.0, dt) + tl.where(x < 0.01, x * (1 - x * (0.5 - x / 3)), tl.log(1 + x))
        log_decay = tl.where(mask, -tl.exp(tl.load(A_log + head).to(tl.float32)) * softplus, 0.0)
        token_beta = tl.where(mask, sigmoid(token_beta), 0.0)
    return log_decay, token_beta


@triton.jit
def _find_segment(order: tl.tensor, first_place: tl.tensor) -> tl.tensor:
    """This program's segment. If `order` is None, the segments are taken as they lie."""
    place = first_place + tl.program_id(0)
    return place if order is None else tl.load(order + place)


@triton.jit
def _load_state(
    segment: tl.tensor, parents: tl.tensor, initial: tl.tensor, read: tl.tensor, parent_states: tl.tensor,
    offsets: tl.tensor, mask: tl.tensor, SIZE: tl.constexpr, CHILDREN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A segment's initial state: its parent's final state, a slot of `initial`, or zeros."""
    if CHILDREN:
        state = tl.load(parent_states + tl.load(parents + segment).to(tl.int64) * SIZE + offsets, mask, 0.0)
    elif read is not None:
        slot = tl.load(read + segment).to(tl.int64)
        state = tl.load(initial + slot * SIZE + offsets, masked(mask, slot >= 0), 0.0)
    else:
        state = tl.zeros(offsets.shape, tl.float32)
    return state


@triton.jit
def _store_state(
    state: tl.tensor, segment: tl.tensor, final: tl.tensor, write: tl.tensor, parent_states: tl.tensor,
    offsets: tl.tensor, mask: tl.tensor, SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """Write a segment's final state to its slot of `final`, and to `parent_states` for the children's launch."""
    if write is not None:
        slot = tl.load(write + segment).to(tl.int64)
        tl.store(final + slot * SIZE + offsets, state, masked(mask, slot >= 0))
    if parent_states is not None:
        tl.store(parent_states + segment.to(tl.int64) * SIZE + offsets, state, mask)


@triton.jit(do_not_specialize=["first_place"])
def _recur(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, g: tl.tensor, beta: tl.tensor, A_log: tl.tensor, dt_bias: tl.tensor,
    q_stride: tl.tensor, k_stride: tl.tensor, v_stride: tl.tensor, snapshots: tl.tensor, out: tl.tensor,
    starts: tl.tensor, parents: tl.tensor, order: tl.tensor, first_place: tl.tensor,
    initial: tl.tensor, final: tl.tensor, read: tl.tensor, write: tl.tensor, parent_states: tl.tensor,
    GROUP: tl.constexpr, SCALE: tl.constexpr, HEADS: tl.constexpr,
    K: tl.constexpr, V: tl.constexpr, K_BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr, CHILDREN: tl.constexpr,
) -> None:  # fmt: skip
    segment = _find_segment(order, first_place)
    head = tl.program_id(1)
    r = tl.arange(0, K_BLOCK)  # The state's rows and columns.
    c = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    state_offsets = (head * K + r[:, None]) * V + c[None, :]
    state_mask = (r < K)[:, None] & (c < V)[None, :]
    state = _load_state(
        segment, parents, initial, read, parent_states, state_offsets, state_mask, HEADS * K * V, CHILDREN
    )
    start = tl.load(starts + segment)
    for i in range(tl.load(starts + segment + 1) - start):
        token = start.to(tl.int64) + i
        query = tl.load(q + token * q_stride + head // GROUP * K + r, r < K, 0.0).to(tl.float32)
        key = tl.load(k + token * k_stride + head // GROUP * K + r, r < K, 0.0).to(tl.float32)
        value = tl.load(v + token * v_stride + head * V + c, c < V, 0.0).to(tl.float32)
        query *= tl.rsqrt(tl.sum(query * query) + _EPS) * SCALE
        key *= tl.rsqrt(tl.sum(key * key) + _EPS)
        log_decay, token_beta = _load_gates(g, beta, A_log, dt_bias, token * HEADS + head, head, token >= 0)
        state *= tl.exp(log_decay)
        state += key[:, None] * (token_beta * (value - tl.sum(key[:, None] * state, 0)))[None, :]
        tl.store(out + (token * HEADS + head) * V + c, tl.sum(query[:, None] * state, 0), c < V)
        if snapshots is not None:
            tl.store(snapshots + token * (HEADS * K * V) + state_offsets, state, state_mask)
    _store_state(state, segment, final, write, parent_states, state_offsets, state_mask, HEADS * K * V)


@triton.jit
def _invert(lower: tl.tensor, CHUNK: tl.constexpr, OPERAND: tl.constexpr) -> tl.tensor:
    """(I + lower)^-1 for a strictly lower triangular [CHUNK, CHUNK] tile, where CHUNK is 16, 32 or 64.

    Forward substitution inverts all the 16 x 16 diagonal blocks at once. Each level then merges pairs of blocks.
    """
    BLOCKS: tl.constexpr = CHUNK // 16
    diagonal = tl.arange(0, BLOCKS)[:, None, None, None] == tl.arange(0, BLOCKS)[None, None, :, None]
    blocks = tl.sum(tl.where(diagonal, tl.reshape(lower, (BLOCKS, 16, BLOCKS, 16)), 0.0), 2)
    row, column = tl.arange(0, 16)[None, :, None], tl.arange(0, 16)[None, None, :]
    inverses = tl.zeros((BLOCKS, 16, 16), tl.float32) + tl.where(row == column, 1.0, 0.0)
    for j in range(15):  # Row j is final by now, so its multiples can be subtracted from the rows below it.
        factors = tl.sum(tl.where(column == j, blocks, 0.0), 2)
        inverses -= factors[:, :, None] * tl.sum(tl.where(row == j, inverses, 0.0), 1)[:, None, :]
    inverse = tl.reshape(tl.where(diagonal, inverses[:, :, None, :], 0.0), (CHUNK, CHUNK))

    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    for level in tl.static_range(BLOCKS // 2):  # The lower left corner of [[A, 0], [C, B]]^-1 is -B^-1 C A^-1.
        same_pair = i // (32 << level) == j // (32 << level)
        different_block = i // (16 << level) != j // (16 << level)
        corners = tl.where(same_pair & different_block, lower, 0.0)
        left_product = tl.dot(inverse.to(OPERAND), corners.to(OPERAND), input_precision="ieee")
        inverse -= tl.dot(left_product.to(OPERAND), inverse.to(OPERAND), input_precision="ieee")
    return inverse


@triton.jit(do_not_specialize=["segments", "first_slot"])
def _prepare(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, g: tl.tensor, beta: tl.tensor, A_log: tl.tensor, dt_bias: tl.tensor,
    q_stride: tl.tensor, k_stride: tl.tensor, v_stride: tl.tensor,
    q_decayed: tl.tensor, k_decayed: tl.tensor, w: tl.tensor, u: tl.tensor, scores: tl.tensor, decays: tl.tensor,
    inverses: tl.tensor, starts: tl.tensor, segments: tl.tensor, first_slot: tl.tensor,
    GROUP: tl.constexpr, SCALE: tl.constexpr, HEADS: tl.constexpr,
    K: tl.constexpr, V: tl.constexpr, K_BLOCK: tl.constexpr,
    V_BLOCK: tl.constexpr, CHUNK: tl.constexpr, OPERAND: tl.constexpr,
) -> None:  # fmt: skip
    segment, first_row = find_block(starts, segments, first_slot + tl.program_id(0), CHUNK)
    head = tl.program_id(1)
    first = tl.load(starts + segment) + first_row
    end = tl.load(starts + segment + 1)
    if first >= end:
        return
    token = first.to(tl.int64) + tl.arange(0, CHUNK)
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    token_mask = token < end
    token_head = token * HEADS + head
    log_decay, token_beta = _load_gates(g, beta, A_log, dt_bias, token_head, head, token_mask)
    # D[i, j] sums the log decays of tokens j + 1 to i directly. As a difference of two cumulative sums, it would lose
    # its precision after one strong gate.
    later_log_decay = tl.where(i > j, log_decay[:, None], 0.0)
    pair_decay = tl.exp(tl.cumsum(later_log_decay, 0))  # D
    decay_to_end = tl.exp(tl.sum(later_log_decay, 0))  # D[last]
    decay_from_start = tl.exp(tl.cumsum(log_decay, 0))  # d
    tl.store(decays + token_head, decay_from_start, token_mask)

    r = tl.arange(0, K_BLOCK)[None, :]
    k_mask = token_mask[:, None] & (r < K)
    key = tl.load(k + token[:, None] * k_stride + head // GROUP * K + r, k_mask, 0.0)
    key_scale = tl.rsqrt(tl.sum(key.to(tl.float32) * key.to(tl.float32), 1) + _EPS)
    tl.store(k_decayed + token_head[:, None] * K + r, key * (key_scale * decay_to_end)[:, None], k_mask)
    query = tl.load(q + token[:, None] * q_stride + head // GROUP * K + r, k_mask, 0.0)
    query_scale = tl.rsqrt(tl.sum(query.to(tl.float32) * query.to(tl.float32), 1) + _EPS) * SCALE
    tl.store(q_decayed + token_head[:, None] * K + r, query * (query_scale * decay_from_start)[:, None], k_mask)
    pair_decay *= key_scale[None, :]  # Both products below take raw keys, and are normalised afterwards.
    query_key = tl.dot(query, tl.trans(key), input_precision="ieee") * query_scale[:, None] * pair_decay
    tl.store(scores + token_head[:, None] * CHUNK + j, tl.where(i >= j, query_key, 0.0), token_mask[:, None])

    key_key = tl.dot(key, tl.trans(key), input_precision="ieee") * (key_scale * token_beta)[:, None] * pair_decay
    inverse = _invert(tl.where(i > j, key_key, 0.0), CHUNK, OPERAND)  # A
    if inverses is not None:
        tl.store(inverses + token_head[:, None] * CHUNK + j, inverse, token_mask[:, None])
    inverse_beta = (inverse * token_beta[None, :]).to(key.dtype)
    key_from_start = (key * (key_scale * decay_from_start)[:, None]).to(key.dtype)  # d K
    tl.store(w + token_head[:, None] * K + r, tl.dot(inverse_beta, key_from_start, input_precision="ieee"), k_mask)
    c = tl.arange(0, V_BLOCK)[None, :]
    value = tl.load(v + token[:, None] * v_stride + head * V + c, token_mask[:, None] & (c < V), 0.0)
    u_pointers = u + token_head[:, None] * V + c
    tl.store(u_pointers, tl.dot(inverse_beta, value, input_precision="ieee"), token_mask[:, None] & (c < V))


@triton.jit(do_not_specialize=["first_place"])
def _scan(
    q_decayed: tl.tensor, k_decayed: tl.tensor, w: tl.tensor, u: tl.tensor,
    scores: tl.tensor, decays: tl.tensor, out: tl.tensor, chunk_states: tl.tensor,
    starts: tl.tensor, parents: tl.tensor, order: tl.tensor, first_place: tl.tensor,
    initial: tl.tensor, final: tl.tensor, read: tl.tensor, write: tl.tensor, parent_states: tl.tensor,
    HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, K_BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr, CHUNK: tl.constexpr, CHILDREN: tl.constexpr,
) -> None:  # fmt: skip
    segment = _find_segment(order, first_place)
    head = tl.program_id(1)
    r = tl.arange(0, K_BLOCK)  # The state's rows and columns.
    c = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    i = tl.arange(0, CHUNK)
    state_offsets = (head * K + r[:, None]) * V + c
    state_mask = (r < K)[:, None] & (c < V)
    state = _load_state(
        segment, parents, initial, read, parent_states, state_offsets, state_mask, HEADS * K * V, CHILDREN
    )
    end = tl.load(starts + segment + 1)
    for first in range(tl.load(starts + segment), end, CHUNK):
        token_head = ((first + i).to(tl.int64) * HEADS + head)[:, None]
        token_mask = (first + i < end)[:, None]
        k_offsets = token_head * K + r[None, :]
        k_mask = token_mask & (r < K)[None, :]
        state_operand = state.to(out.dtype.element_ty)  # Products take the inputs' dtype; the state stays fp32.
        v_new = tl.load(u + token_head * V + c, token_mask & (c < V), 0.0).to(tl.float32)
        v_new -= tl.dot(tl.load(w + k_offsets, k_mask, 0.0), state_operand, input_precision="ieee")
        v_new = v_new.to(state_operand.dtype)
        if chunk_states is None:
            acc = tl.dot(tl.load(q_decayed + k_offsets, k_mask, 0.0), state_operand, input_precision="ieee")
            p = tl.load(scores + token_head * CHUNK + i[None, :], token_mask, 0.0)
            tl.store(out + token_head * V + c, tl.dot(p, v_new, acc, input_precision="ieee"), token_mask & (c < V))
        else:
            slot = segment.to(tl.int64) + first // CHUNK  # The numbering of `block_slots`.
            tl.store(chunk_states + slot * (HEADS * K * V) + state_offsets, state_operand, state_mask)
            tl.store(out + token_head * V + c, v_new, token_mask & (c < V))
        state *= tl.load(decays + (tl.minimum(first + CHUNK, end) - 1).to(tl.int64) * HEADS + head)
        state = tl.dot(tl.trans(tl.load(k_decayed + k_offsets, k_mask, 0.0)), v_new, state, input_precision="ieee")
    _store_state(state, segment, final, write, parent_states, state_offsets, state_mask, HEADS * K * V)

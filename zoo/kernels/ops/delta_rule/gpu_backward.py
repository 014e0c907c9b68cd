"""The backward pass of the chunked gated delta rule, for q, k [T, key_heads, K] and v [T, heads, V].

The notation is that of `gpu_kernels.py`, with P = lower(Q K^T * D). A lone `d` is the decay from the start of the
chunk, and dS, dO and so on are gradients.

The forward kernels run again, to recompute V' and the state S before each chunk. Then one program of `_scan_back` owns
COLUMNS columns of one head's dS over a whole segment. It goes from the last chunk to the first, and ends with the
gradient of the initial state:

    dV' = P^T dO + (D[last] K) dS     dS = d[last] dS + (d Q)^T dO - W^T dV'

The rest is parallel: one program of `_chunk_back` owns one chunk of one head. With V' = A R, so that dR = A^T dV', and
with X and Y the gradients of Q K^T and K K^T:

    dV = beta dR     X = lower(dO V'^T) * D     Y = -beta strictly_lower(dR V'^T) * D
    dQ = (d dO) S^T + X K     dK = X^T Q + (Y + Y^T) K - (beta d dR) S^T + D[last] V' dS^T

A token's dg is summed directly over the decays that include the token. A difference of cumulative sums would cancel.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.gpu.launch import launch
from zoo.kernels.gpu.ragged import find_block
from zoo.kernels.gpu.tiles import MIN_DOT, Tile, scalar_dots
from zoo.kernels.gpu.tuning import describe_size, run_fastest
from zoo.kernels.layout import Segments, block_slots
from zoo.kernels.ops.delta_rule.gpu import chunk_tiles, describe, prepare, reading_of, scan, scan_tiles, sizes_of
from zoo.kernels.ops.delta_rule.reference import EPS
from zoo.kernels.scan import slot_for_each_segment

_EPS = tl.constexpr(EPS)
# At 64 the sums of `_chunk_back` would not fit the registers, and Triton before 3.7.1 miscompiles such tiles on Hopper.
_CHUNK = 32


@triton.jit
def _scan_back(
    q_decayed: tl.tensor, k_decayed: tl.tensor, w: tl.tensor, scores: tl.tensor, decays: tl.tensor,
    grad_out: tl.tensor, grad_final: tl.tensor,
    grad_v_new: tl.tensor, grad_chunk_states: tl.tensor, grad_initial: tl.tensor, starts: tl.tensor,
    HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, K_BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """Write dV', the gradient of the state after each chunk, and that of the initial state."""
    segment = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    r = tl.arange(0, K_BLOCK)  # The state's rows and columns.
    c = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    i = tl.arange(0, CHUNK)
    state_offsets = (head * K + r[:, None]) * V + c
    state_mask = (r < K)[:, None] & (c < V)
    dstate = tl.load(grad_final + segment * (HEADS * K * V) + state_offsets, state_mask, 0.0)
    start, end = tl.load(starts + segment), tl.load(starts + segment + 1)
    last_chunk_start = start + (end - start - 1) // CHUNK * CHUNK
    for tokens_back in range(0, end - start, CHUNK):
        first = last_chunk_start - tokens_back
        token_head = ((first + i).to(tl.int64) * HEADS + head)[:, None]
        token_mask = (first + i < end)[:, None]
        k_offsets = token_head * K + r[None, :]
        k_mask = token_mask & (r < K)[None, :]
        dstate_operand = dstate.to(grad_out.dtype.element_ty)
        do = tl.load(grad_out + token_head * V + c, token_mask & (c < V), 0.0)
        slot = segment + first // CHUNK  # The numbering of `block_slots`.
        tl.store(grad_chunk_states + slot * (HEADS * K * V) + state_offsets, dstate_operand, state_mask)
        dv_new = tl.dot(tl.load(k_decayed + k_offsets, k_mask, 0.0), dstate_operand, input_precision="ieee")
        p = tl.load(scores + token_head * CHUNK + i[None, :], token_mask, 0.0)
        dv_new = tl.dot(tl.trans(p), do, dv_new, input_precision="ieee")
        tl.store(grad_v_new + token_head * V + c, dv_new, token_mask & (c < V))
        dstate *= tl.load(decays + (tl.minimum(first + CHUNK, end) - 1).to(tl.int64) * HEADS + head)
        dstate = tl.dot(tl.trans(tl.load(q_decayed + k_offsets, k_mask, 0.0)), do, dstate, input_precision="ieee")
        w_transposed = tl.trans(tl.load(w + k_offsets, k_mask, 0.0))
        dstate = tl.dot(w_transposed, (-dv_new).to(dstate_operand.dtype), dstate, input_precision="ieee")
    tl.store(grad_initial + segment * (HEADS * K * V) + state_offsets, dstate, state_mask)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor, OPERAND: tl.constexpr) -> tl.tensor:
    return tl.dot(a.to(OPERAND), b.to(OPERAND), acc, input_precision="ieee")


@triton.jit
def _load_normalised(x: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The rows at `x` scaled to length 1, and their inverse norms."""
    raw = tl.load(x, mask, 0.0).to(tl.float32)
    inverse_norm = tl.rsqrt(tl.sum(raw * raw, 1) + _EPS)[:, None]
    return raw * inverse_norm, inverse_norm


@triton.jit(do_not_specialize=["segments"])
def _chunk_back(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, g: tl.tensor, beta: tl.tensor, grad_out: tl.tensor,
    inverses: tl.tensor, v_new: tl.tensor, grad_v_new: tl.tensor, chunk_states: tl.tensor, grad_chunk_states: tl.tensor,
    grad_q: tl.tensor, grad_k: tl.tensor, grad_v: tl.tensor, grad_g: tl.tensor, grad_beta: tl.tensor,
    starts: tl.tensor, segments: tl.tensor,
    GROUP: tl.constexpr, SCALE: tl.constexpr, HEADS: tl.constexpr,
    K: tl.constexpr, V: tl.constexpr, K_BLOCK: tl.constexpr, COLUMNS: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    OPERAND: tl.constexpr = q.dtype.element_ty
    segment, first_row = find_block(starts, segments, tl.program_id(0), CHUNK)
    head = tl.program_id(1)
    first = tl.load(starts + segment) + first_row
    end = tl.load(starts + segment + 1)
    if first >= end:
        return
    token = first.to(tl.int64) + tl.arange(0, CHUNK)
    r = tl.arange(0, K_BLOCK)
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    token_mask = token < end
    token_head = token * HEADS + head
    log_decay = tl.load(g + token_head, token_mask, 0.0)
    token_beta = tl.load(beta + token_head, token_mask, 0.0)
    state_rows = (((segment.to(tl.int64) + first // CHUNK) * HEADS + head) * K + r[:, None]) * V
    k_offsets = (token_head // GROUP)[:, None] * K + r[None, :]
    k_mask = token_mask[:, None] & (r < K)[None, :]
    grad_offsets = token_head[:, None] * K + r[None, :]  # dQ and dK are written for each value head.
    decay_from_start = tl.exp(tl.cumsum(log_decay, 0))  # d

    # dQ has a loop of its own, so that fewer accumulators are in registers at once.
    dq = tl.zeros((CHUNK, K_BLOCK), tl.float32)
    dqk = tl.zeros((CHUNK, CHUNK), tl.float32)  # X
    for first_column in range(0, V, COLUMNS):
        c = first_column + tl.arange(0, COLUMNS)[None, :]
        v_offsets = token_head[:, None] * V + c
        v_mask = token_mask[:, None] & (c < V)
        do = tl.load(grad_out + v_offsets, v_mask, 0.0)
        state = tl.load(chunk_states + state_rows + c, (r < K)[:, None] & (c < V), 0.0)
        dqk = _dot(do, tl.trans(tl.load(v_new + v_offsets, v_mask, 0.0)), dqk, OPERAND)
        dq = _dot(do, tl.trans(state), dq, OPERAND)
    later_log_decay = tl.where(i > j, log_decay[:, None], 0.0)
    pair_decay = tl.exp(tl.cumsum(later_log_decay, 0))  # D
    dqk = tl.where(i >= j, dqk * pair_decay * SCALE, 0.0)
    dq *= (decay_from_start * SCALE)[:, None]
    query, q_inverse_norm = _load_normalised(q + k_offsets, k_mask)
    key, k_inverse_norm = _load_normalised(k + k_offsets, k_mask)
    # g[i] is a term of log D[m, j] for j < i <= m, and of log d[j] for j >= i.
    dg_scores = tl.cumsum(dqk * _dot(query, tl.trans(key), tl.zeros_like(dqk), OPERAND), 0, reverse=True)
    dg_output = tl.sum(tl.where(j < i, dg_scores, tl.sum(query * dq, 1)[None, :]), 1)
    dq = _dot(dqk, key, dq, OPERAND)
    # The stores of dQ and dK include the backward pass of the L2 norm.
    tl.store(grad_q + grad_offsets, (dq - query * tl.sum(query * dq, 1)[:, None]) * q_inverse_norm, k_mask)

    inverse_transposed = tl.trans(tl.load(inverses + token_head[:, None] * CHUNK + j, token_mask[:, None], 0.0))
    dk_read = tl.zeros((CHUNK, K_BLOCK), tl.float32)  # dR S^T, from reading the state
    dk_write = tl.zeros((CHUNK, K_BLOCK), tl.float32)  # V' dS^T, from updating it
    dkk = tl.zeros((CHUNK, CHUNK), tl.float32)  # Y
    dr_dot_v = tl.zeros_like(token_beta)
    state_dot_dstate = 0.0
    for first_column in range(0, V, COLUMNS):
        c = first_column + tl.arange(0, COLUMNS)[None, :]
        v_offsets = token_head[:, None] * V + c
        v_mask = token_mask[:, None] & (c < V)
        state_mask = (r < K)[:, None] & (c < V)
        v_new_tile = tl.load(v_new + v_offsets, v_mask, 0.0)
        state = tl.load(chunk_states + state_rows + c, state_mask, 0.0)
        dstate = tl.load(grad_chunk_states + state_rows + c, state_mask, 0.0)
        dr = tl.dot(inverse_transposed, tl.load(grad_v_new + v_offsets, v_mask, 0.0), input_precision="ieee")
        tl.store(grad_v + v_offsets, dr * token_beta[:, None], v_mask)
        dr_dot_v += tl.sum(dr * tl.load(v + v_offsets, v_mask, 0.0).to(tl.float32), 1)
        dkk = _dot(dr, tl.trans(v_new_tile), dkk, OPERAND)
        dk_read = _dot(dr, tl.trans(state), dk_read, OPERAND)
        dk_write = _dot(v_new_tile, tl.trans(dstate), dk_write, OPERAND)
        state_dot_dstate += tl.sum(state.to(tl.float32) * dstate.to(tl.float32))
    key = tl.load(k + k_offsets, k_mask, 0.0).to(tl.float32) * k_inverse_norm
    decay_to_end = tl.exp(tl.sum(tl.where(i > j, log_decay[:, None], 0.0), 0))  # D[last]
    read_term = tl.sum(key * dk_read, 1) * decay_from_start
    write_term = tl.sum(key * dk_write, 1) * decay_to_end
    dk = dk_write * decay_to_end[:, None] - dk_read * (token_beta * decay_from_start)[:, None]
    dkk = tl.where(i > j, -dkk * pair_decay, 0.0)  # Still without its factor beta, which dbeta must not include.
    pair_terms = dkk * _dot(key, tl.trans(key), tl.zeros_like(dkk), OPERAND)
    tl.store(grad_beta + token_head, dr_dot_v - read_term + tl.sum(pair_terms, 1), token_mask)
    dg_pairs = tl.cumsum(pair_terms * token_beta[:, None], 0, reverse=True)
    dg_update = tl.where(j < i, dg_pairs + write_term[None, :], (-token_beta * read_term)[None, :])
    tl.store(
        grad_g + token_head, dg_output + tl.sum(dg_update, 1) + state_dot_dstate * tl.exp(tl.sum(log_decay)), token_mask
    )

    dkk *= token_beta[:, None]
    dk = _dot(tl.trans(dqk), tl.load(q + k_offsets, k_mask, 0.0) * q_inverse_norm, dk, OPERAND)
    dk = _dot(dkk + tl.trans(dkk), key, dk, OPERAND)
    tl.store(grad_k + grad_offsets, (dk - key * tl.sum(key * dk, 1)[:, None]) * k_inverse_norm, k_mask)


def gradients(
    initial: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor,
    grad_out: Tensor, grad_final: Tensor, segments: Segments,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The gradients of the first six arguments. Those of q and k are [T, heads, K]; the caller sums each group."""
    tokens, heads, _ = v.shape
    chunk = MIN_DOT if scalar_dots(q) else _CHUNK
    inverses = q.new_empty(tokens, heads, chunk)
    chunk_states, grad_chunk_states = (q.new_empty(block_slots(segments, chunk), *initial.shape[1:]) for _ in range(2))
    prepared = prepare(q, k, v, (g, beta, None, None), segments, chunk, inverses)
    q_decayed, k_decayed, w, _, scores, decays = prepared
    grad_initial, v_new, grad_v_new, grad_v = (torch.empty_like(x) for x in (initial, v, v, v))
    grad_q, grad_k, grad_g, grad_beta = (torch.empty_like(x) for x in (q_decayed, k_decayed, g, beta))
    scan(prepared, v_new, segments, slot_for_each_segment(initial), None, chunk_states)

    def across_chunks(tile: Tile) -> None:
        launch(
            _scan_back, (len(segments), heads, triton.cdiv(v.shape[2], tile.columns)),
            q_decayed, k_decayed, w, scores, decays, grad_out, grad_final, grad_v_new, grad_chunk_states, grad_initial,
            segments.starts, **sizes_of(q, v), COLUMNS=tile.columns, CHUNK=chunk, **tile.options(q.device),
        )  # fmt: skip

    def within_chunks(tile: Tile) -> None:
        launch(
            _chunk_back, (block_slots(segments, chunk), heads), q, k, v, g, beta, grad_out,
            inverses, v_new, grad_v_new, chunk_states, grad_chunk_states, grad_q, grad_k, grad_v, grad_g, grad_beta,
            segments.starts, len(segments), **reading_of(q, v), **sizes_of(q, v), COLUMNS=chunk, CHUNK=chunk,
            **tile.options(q.device),
        )  # fmt: skip

    shape = f"{describe(q, v)}, {describe_size(len(segments), (1,), 'sequences')}"
    run_fastest("delta_rule backward, across chunks", shape, q.device, scan_tiles(v, chunk), across_chunks)
    run_fastest("delta_rule backward, within chunks", describe(q, v), q.device, chunk_tiles(q, chunk), within_chunks)
    return grad_initial, grad_q, grad_k, grad_v, grad_g, grad_beta

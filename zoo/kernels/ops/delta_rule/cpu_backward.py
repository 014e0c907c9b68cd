"""The backward pass of the gated delta rule, token by token, for q, k [T, key_heads, K] and v [T, heads, V].

Each column s of the state [K, V] is independent. With k scaled to length 1 and q to length 1 / sqrt(K):

    forward:   decayed = exp(g) s;  error = v - k.decayed;  s = decayed + beta error k;  out = q.s
    backward:  ds += dout q;  dq += dout s;  dv = beta k.ds;  dbeta += error k.ds
               dk += beta error ds - dv decayed;  ds -= dv k;  dg += ds.decayed;  ds = exp(g) ds

One program of `_normalise` owns one token. One of `_gradients` owns one head of one segment, and takes `_COLUMNS`
columns at a time, with K along the vector lanes. A forward sweep checkpoints the state every `_CHUNK` tokens. The
backward sweep takes the chunks in reverse, and recomputes the states within each from its checkpoint.
"""

import math

from torch import Tensor

from zoo.kernels.cpu.launch import fp32, kernel
from zoo.kernels.cpu.simd import LANES, Pointer, at, fill, inline, load, scratch, store, total
from zoo.kernels.cpu.tile import copy, dot
from zoo.kernels.layout import Segments, block_slots
from zoo.kernels.ops.delta_rule.cpu import MAX_DIM, flush, rescale
from zoo.kernels.ops.delta_rule.reference import EPS

_COLUMNS = 16
_CHUNK = 16
_STATE_SIZE = _COLUMNS * MAX_DIM
_CHUNK_STATES_SIZE = _CHUNK * _STATE_SIZE
_ERRORS_SIZE = _CHUNK * _COLUMNS


@inline
def _forward_step(
    state: Pointer, decayed: Pointer, errors: Pointer, key: Pointer, v: Pointer, decay: float, beta: float,
    columns: int, pitch: int,
) -> None:  # fmt: skip
    """Advance `state` [columns, pitch] by one token, and save `decayed` and `errors` for `_backward_step`."""
    for c in range(columns):
        v_predicted = fill(0.0)
        for i in range(0, pitch, LANES):
            s_decayed = load(state, c * pitch + i, LANES) * decay
            store(decayed, c * pitch + i, s_decayed, LANES)
            v_predicted += s_decayed * load(key, i, LANES)
        errors[c] = v[c] - total(v_predicted)
    for c in range(columns):
        v_new = fill(beta * errors[c])
        for i in range(0, pitch, LANES):
            store(state, c * pitch + i, load(decayed, c * pitch + i, LANES) + v_new * load(key, i, LANES), LANES)


@inline
def _backward_step(
    grad_state: Pointer, decayed: Pointer, errors: Pointer, query: Pointer, key: Pointer, grad_out: Pointer,
    grad_q: Pointer, grad_k: Pointer, grad_v: Pointer, decay: float, beta: float, columns: int, pitch: int,
) -> tuple[float, float]:  # fmt: skip
    """Take `grad_state` back through one token, add to its dq and dk, and write its dv.

    Returns these columns' terms of dg and dbeta.
    """
    dbeta = 0.0
    dg = fill(0.0)
    for c in range(columns):
        k_dot_ds = fill(0.0)
        for i in range(0, pitch, LANES):
            ds = load(grad_state, c * pitch + i, LANES) + grad_out[c] * load(query, i, LANES)
            store(grad_state, c * pitch + i, ds, LANES)
            k_dot_ds += ds * load(key, i, LANES)
        grad_v[c] = beta * total(k_dot_ds)
        dbeta += errors[c] * total(k_dot_ds)
        errors[c] *= beta  # The loop below needs only beta * error.
    for i in range(0, pitch, LANES):
        k = load(key, i, LANES)
        dq = load(grad_q, i, LANES)
        dk = load(grad_k, i, LANES)
        dg_partial = fill(0.0)
        for c in range(columns):
            s_decayed = load(decayed, c * pitch + i, LANES)
            ds = load(grad_state, c * pitch + i, LANES)
            dq += grad_out[c] * (s_decayed + errors[c] * k)
            dk += errors[c] * ds - grad_v[c] * s_decayed
            ds = ds - grad_v[c] * k
            dg_partial += ds * s_decayed
            store(grad_state, c * pitch + i, ds * decay, LANES)
        store(grad_q, i, dq, LANES)
        store(grad_k, i, dk, LANES)
        dg += dg_partial
    return total(dg), dbeta


@inline
def _l2_norm_backward(x: Pointer, grad: Pointer, size: int, scale: float) -> None:
    """Turn `grad`, in place, from the gradient of scale * x / |x| into that of x."""
    inverse_norm = 1.0 / math.sqrt(dot(x, x, size) + EPS)
    projection = dot(x, grad, size) * inverse_norm * inverse_norm
    for i in range(0, size, LANES):
        dx = (load(grad, i, size - i) - load(x, i, size - i) * projection) * (inverse_norm * scale)
        store(grad, i, dx, size - i)


@kernel
def _normalise(token: int, x: Pointer, out: Pointer, heads: int, size: int, pitch: int, divisor: int) -> None:
    """out = x / (|x| sqrt(divisor)) for each head of one token."""
    for row in range(token * heads, (token + 1) * heads):
        vector = at(x, row * size)
        rescale(vector, at(out, row * pitch), size, 1.0 / math.sqrt((dot(vector, vector, size) + EPS) * divisor))


@kernel
def _gradients(
    program: int, initial: Pointer, q: Pointer, k: Pointer, v: Pointer, g: Pointer, beta: Pointer,
    q_normed: Pointer, k_normed: Pointer, grad_out: Pointer, grad_final: Pointer, checkpoints: Pointer,
    grad_initial: Pointer, grad_q: Pointer, grad_k: Pointer, grad_v: Pointer, grad_g: Pointer, grad_beta: Pointer,
    starts: Pointer, heads: int, group: int, key_dim: int, value_dim: int, pitch: int,
) -> None:  # fmt: skip
    segment, head = divmod(program, heads)
    start, end = int(starts[segment]), int(starts[segment + 1])
    state_size = _COLUMNS * pitch
    state, grad_state = scratch(_STATE_SIZE), scratch(_STATE_SIZE)  # Transposed: [_COLUMNS, pitch]
    decayed = scratch(_CHUNK_STATES_SIZE)  # [_CHUNK, _COLUMNS, pitch]
    errors = scratch(_ERRORS_SIZE)  # [_CHUNK, _COLUMNS]
    chunks = (end - start + _CHUNK - 1) // _CHUNK
    first_slot = start // _CHUNK + segment  # The numbering of `block_slots`.
    for first_column in range(0, value_dim, _COLUMNS):
        columns = min(_COLUMNS, value_dim - first_column)
        state_offset = program * key_dim * value_dim + first_column
        for c in range(columns):
            for r in range(pitch):
                state[c * pitch + r] = initial[state_offset + r * value_dim + c] if r < key_dim else 0.0
                grad_state[c * pitch + r] = grad_final[state_offset + r * value_dim + c] if r < key_dim else 0.0
        for visit in range(2 * chunks - 1):  # Both sweeps: chunks 0, 1, ..., last, ..., 1, 0.
            chunk = min(visit, 2 * chunks - 2 - visit)
            backward = visit >= chunks - 1
            checkpoint = at(checkpoints, ((first_slot + chunk) * heads + head) * state_size)
            first_token = start + chunk * _CHUNK
            # The first visit to a chunk saves its checkpoint, and the second restores it.
            copy(checkpoint if visit >= chunks else state, state if visit >= chunks else checkpoint, columns * pitch)
            count = min(_CHUNK, end - first_token)
            for i in range(count):
                token_head = (first_token + i) * heads + head
                saved = i if backward else 0  # Only the backward sweep reads what is saved.
                _forward_step(
                    state, at(decayed, saved * state_size), at(errors, saved * _COLUMNS),
                    at(k_normed, token_head // group * pitch), at(v, token_head * value_dim + first_column),
                    flush(math.exp(g[token_head])), beta[token_head], columns, pitch,
                )  # fmt: skip
            for i in range(count - 1 if backward else -1, -1, -1):
                token_head = (first_token + i) * heads + head
                dg, dbeta = _backward_step(
                    grad_state, at(decayed, i * state_size), at(errors, i * _COLUMNS),
                    at(q_normed, token_head // group * pitch), at(k_normed, token_head // group * pitch),
                    at(grad_out, token_head * value_dim + first_column),
                    at(grad_q, token_head * pitch), at(grad_k, token_head * pitch),
                    at(grad_v, token_head * value_dim + first_column),
                    flush(math.exp(g[token_head])), beta[token_head], columns, pitch,
                )  # fmt: skip
                grad_g[token_head] += dg
                grad_beta[token_head] += dbeta
        for c in range(columns):
            for r in range(key_dim):
                grad_initial[state_offset + r * value_dim + c] = grad_state[c * pitch + r]
    for token_head in range(start * heads + head, end * heads, heads):
        _l2_norm_backward(
            at(q, token_head // group * key_dim), at(grad_q, token_head * pitch), key_dim, 1.0 / math.sqrt(key_dim)
        )
        _l2_norm_backward(at(k, token_head // group * key_dim), at(grad_k, token_head * pitch), key_dim, 1.0)


def gradients(
    initial: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor,
    grad_out: Tensor, grad_final: Tensor, segments: Segments,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The gradients of the first six arguments. Those of q and k are [T, heads, K]; the caller sums each group."""
    q, k, v, grad_out = map(fp32, (q, k, v, grad_out))
    tokens, key_heads, key_dim = q.shape
    _, heads, value_dim = v.shape
    pitch = math.ceil(key_dim / LANES) * LANES  # K is padded with zeros, so that the inner loops need no masks.
    q_normed, k_normed = q.new_zeros(2, tokens, key_heads, pitch)
    _normalise[tokens](q, q_normed, key_heads, key_dim, pitch, key_dim)
    _normalise[tokens](k, k_normed, key_heads, key_dim, pitch, 1)
    checkpoints = q.new_empty(block_slots(segments, _CHUNK), heads, _COLUMNS, pitch)
    grad_q, grad_k = q.new_zeros(2, tokens, heads, pitch)
    grad_g, grad_beta = q.new_zeros(2, tokens, heads)
    grad_initial = q.new_empty(initial.shape)
    grad_v = q.new_empty(v.shape)
    _gradients[len(segments) * heads](
        initial, q, k, v, g, beta, q_normed, k_normed, grad_out, grad_final, checkpoints,
        grad_initial, grad_q, grad_k, grad_v, grad_g, grad_beta,
        segments.starts, heads, heads // key_heads, key_dim, value_dim, pitch,
    )  # fmt: skip
    return grad_initial, grad_q[..., :key_dim], grad_k[..., :key_dim], grad_v, grad_g, grad_beta

"""The gated delta rule, for q, k [T, key_heads, K], v [T, heads, V] and a state S [K, V] for each head.

With k scaled to length 1 and q to length 1 / sqrt(K), each token does:

    S = exp(g) S     v' = beta (v - k S)     S = S + k^T v'     out = q S

One program owns one head of one segment. Short segments, and calls with snapshots, use this recurrent form. The others
go in chunks, so that the three products with the state run on the register tile. With D[i, j] the decay from token j
to token i, and d[i] that from the start of the chunk:

    V'[i] = beta[i] (v[i] - d[i] k[i] S - sum over j < i of (k[i] . k[j]) D[i, j] V'[j])
    out[i] = d[i] q[i] S + sum over j <= i of (q[i] . k[j]) D[i, j] V'[j]
    S = d[last] S + sum over j of D[last, j] k[j]^T V'[j]

V' is `v_new` in the code. Decays are running products, never quotients or differences of logarithms, so a strong gate
causes no overflow or cancellation. The state's columns are independent, and are held in strips of [K, WIDE]. Each
generation of segments has a launch of its own, which starts from the final states of the one before.
"""

import math

from torch import Tensor

from zoo.errors import KernelError
from zoo.kernels.contract import expect_state_slots
from zoo.kernels.cpu.launch import fp32, kernel
from zoo.kernels.cpu.simd import (
    LANES,
    WIDE,
    Pointer,
    at,
    fill_wide,
    given,
    inline,
    load,
    load_wide,
    pointer_to,
    scalar,
    scratch,
    store,
)
from zoo.kernels.cpu.tile import TILE_ROWS, clear, dot, multiply
from zoo.kernels.layout import Segments, States, generation_launches, state_tensors, unit_stride
from zoo.kernels.ops.delta_rule.reference import EPS

MAX_DIM = 256
_CHUNK = 3 * TILE_ROWS  # Small, because the products between the tokens of a chunk grow with its square.
_PITCH = MAX_DIM + 16  # K, padded because the last tile can reach past it.
_STATE_SIZE = _PITCH * MAX_DIM
_VECTORS_SIZE = _CHUNK * _PITCH
_PAIRS_SIZE = _CHUNK * _CHUNK
_STRIP_SIZE = _CHUNK * WIDE


@inline
def rescale(source: Pointer, target: Pointer, size: int, factor: float) -> None:
    for i in range(0, size, LANES):
        store(target, i, load(source, i, size - i) * factor, size - i)


@inline
def flush(decay: float) -> float:
    """Flush a tiny decay to 0. Its products could be denormal, which is slow, and are too small to show in fp32."""
    return 0.0 if decay < 1e-20 else decay


@inline
def _copy_state(
    source: Pointer, source_row: int, source_strip: int, target: Pointer, target_row: int, target_strip: int,
    key_dim: int, value_dim: int,
) -> None:  # fmt: skip
    """Copy a state between layouts, in which row r of the strip at column c lies at r * row + c * strip.

    (row, strip) is (V, 1) for a tensor's [K, V], and (WIDE, _PITCH) for the kernel's strips.
    """
    for r in range(key_dim):
        for c in range(0, value_dim, WIDE):
            value = load_wide(source, r * source_row + c * source_strip, value_dim - c)
            store(target, r * target_row + c * target_strip, value, WIDE if target_strip > 1 else value_dim - c)


@inline
def _recurrent_step(
    q: Pointer, k: Pointer, v: Pointer, decay: float, beta: float, state: Pointer, out: Pointer,
    key_dim: int, remaining: int,
) -> None:  # fmt: skip
    """Advance one strip of the state by one token. `remaining` counts the columns from this strip to the last."""
    k_state = q_state = fill_wide(0.0)
    for r in range(key_dim):
        k_state += k[r] * load_wide(state, r * WIDE, WIDE)
    v_new = (load_wide(v, 0, remaining) - k_state * decay) * beta
    for r in range(key_dim):
        row = load_wide(state, r * WIDE, WIDE) * decay + k[r] * v_new
        store(state, r * WIDE, row, WIDE)
        q_state += q[r] * row
    store(out, 0, q_state, remaining)


@inline
def _chunk_step(
    q: Pointer, k: Pointer, v: Pointer, decays: Pointer, betas: Pointer, state: Pointer, out: Pointer,
    count: int, key_dim: int, value_dim: int, v_stride: int, out_stride: int,
) -> None:  # fmt: skip
    """Advance the whole state by a chunk of `count` tokens."""
    key_key = scratch(_PAIRS_SIZE)  # (k[i] . k[j]) D[i, j]
    query_key = scratch(_PAIRS_SIZE)  # (q[i] . k[j]) D[i, j]
    decay_from_start = scratch(_CHUNK)  # d[i]
    decayed_keys = scratch(_VECTORS_SIZE)  # D[last, j] k[j]
    for i in range(count):
        decay = 1.0
        for j in range(i, -1, -1):
            key_key[i * _CHUNK + j] = decay * dot(at(k, i * _PITCH), at(k, j * _PITCH), key_dim)
            query_key[i * _CHUNK + j] = decay * dot(at(q, i * _PITCH), at(k, j * _PITCH), key_dim)
            if i == count - 1:
                rescale(at(k, j * _PITCH), at(decayed_keys, j * _PITCH), key_dim + TILE_ROWS, decay)
            decay = flush(decay * decays[j])
        decay_from_start[i] = decay

    v_new = scratch(_STRIP_SIZE)  # Row i holds k[i] S until V'[i] overwrites it.
    q_state = scratch(_STRIP_SIZE)
    for c in range(0, value_dim, WIDE):
        strip = at(state, c * _PITCH)
        for i in range(0, count, TILE_ROWS):
            multiply(at(k, i * _PITCH), _PITCH, 1, strip, key_dim, at(v_new, i * WIDE), False)
            multiply(at(q, i * _PITCH), _PITCH, 1, strip, key_dim, at(q_state, i * WIDE), False)
        for i in range(count):
            v_predicted = load_wide(v_new, i * WIDE, WIDE) * decay_from_start[i]
            acc = load_wide(q_state, i * WIDE, WIDE) * decay_from_start[i]
            for j in range(i):
                v_new_j = load_wide(v_new, j * WIDE, WIDE)
                v_predicted += key_key[i * _CHUNK + j] * v_new_j
                acc += query_key[i * _CHUNK + j] * v_new_j
            v_new_i = (load_wide(v, i * v_stride + c, value_dim - c) - v_predicted) * betas[i]
            store(v_new, i * WIDE, v_new_i, WIDE)
            store(out, i * out_stride + c, acc + query_key[i * _CHUNK + i] * v_new_i, value_dim - c)
        rescale(strip, strip, key_dim * WIDE, decay_from_start[count - 1])
        for r in range(0, key_dim, TILE_ROWS):
            multiply(at(decayed_keys, r), 1, _PITCH, v_new, count, at(strip, r * WIDE), True)


@kernel
def _scan(
    program: int, q: Pointer, k: Pointer, v: Pointer, g: Pointer,
    beta: Pointer, A_log: Pointer, dt_bias: Pointer, out: Pointer,
    starts: Pointer, parents: Pointer, initial: Pointer, final: Pointer, read: Pointer, write: Pointer,
    snapshots: Pointer, parent_states: Pointer, q_stride: int, k_stride: int, v_stride: int,
    heads: int, group: int, key_dim: int, value_dim: int, order: Pointer, first_place: int, has_children: int,
) -> None:  # fmt: skip
    segment, head = divmod(program, heads)
    if given(order):
        segment = int(order[first_place + segment])
    parent = parents[segment]
    state_size = key_dim * value_dim
    state = scratch(_STATE_SIZE)
    queries, keys = scratch(_VECTORS_SIZE), scratch(_VECTORS_SIZE)
    decays, betas = scratch(_CHUNK), scratch(_CHUNK)
    source = pointer_to(0, out)  # The initial state. Null stands for zeros.
    if parent >= 0:
        source = at(parent_states, (parent * heads + head) * state_size)
    elif given(read) and read[segment] >= 0:
        source = at(initial, (read[segment] * heads + head) * state_size)
    start, end = int(starts[segment]), int(starts[segment + 1])
    chunk = 1 if given(snapshots) or end - start < TILE_ROWS else _CHUNK
    if chunk > 1 or not given(source):  # Tiles read past the ends of the state, the queries and the keys.
        for c in range(0, value_dim, WIDE):
            clear(at(state, c * _PITCH), (key_dim + TILE_ROWS) * WIDE)
        clear(queries, _VECTORS_SIZE)
        clear(keys, _VECTORS_SIZE)
    if given(source):
        _copy_state(source, value_dim, 1, state, WIDE, _PITCH, key_dim, value_dim)

    for first in range(start, end, chunk):
        count = min(chunk, end - first)
        for i in range(count):
            query = at(q, (first + i) * q_stride + head // group * key_dim)
            key = at(k, (first + i) * k_stride + head // group * key_dim)
            rescale(
                query, at(queries, i * _PITCH), key_dim, 1.0 / math.sqrt((dot(query, query, key_dim) + EPS) * key_dim)
            )
            rescale(key, at(keys, i * _PITCH), key_dim, 1.0 / math.sqrt(dot(key, key, key_dim) + EPS))
            log_decay = float(g[(first + i) * heads + head])
            token_beta = float(beta[(first + i) * heads + head])
            if given(A_log):  # g and beta are raw projections: use -exp(A_log) softplus(g + dt_bias) and sigmoid(beta).
                dt = log_decay + scalar(dt_bias, head)
                log_decay = -math.exp(scalar(A_log, head)) * (dt if dt > 20 else math.log1p(math.exp(dt)))
                token_beta = 1.0 / (1.0 + math.exp(-token_beta))
            decays[i] = flush(math.exp(log_decay))
            betas[i] = token_beta
        values = at(v, first * v_stride + head * value_dim)
        outputs = at(out, (first * heads + head) * value_dim)
        if chunk > 1:
            out_stride = heads * value_dim
            _chunk_step(
                queries, keys, values, decays, betas, state, outputs, count, key_dim, value_dim, v_stride, out_stride
            )
            continue
        for c in range(0, value_dim, WIDE):
            strip = at(state, c * _PITCH)
            _recurrent_step(
                queries, keys, at(values, c), decays[0], betas[0], strip, at(outputs, c), key_dim, value_dim - c
            )
        if given(snapshots):
            snapshot = at(snapshots, (first * heads + head) * state_size)
            _copy_state(state, WIDE, _PITCH, snapshot, value_dim, 1, key_dim, value_dim)

    if given(write) and write[segment] >= 0:
        final_state = at(final, (write[segment] * heads + head) * state_size)
        _copy_state(state, WIDE, _PITCH, final_state, value_dim, 1, key_dim, value_dim)
    if has_children:
        parent_state = at(parent_states, (segment * heads + head) * state_size)
        _copy_state(state, WIDE, _PITCH, parent_state, value_dim, 1, key_dim, value_dim)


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
    dtype = v.dtype
    _, key_heads, key_dim = q.shape
    _, heads, value_dim = v.shape
    if max(key_dim, value_dim) > MAX_DIM:
        raise KernelError(f'the cpu kernels take heads of up to {MAX_DIM}; use kernels="reference"')
    q, k, v = (unit_stride(fp32(x), 2) for x in (q, k, v))
    gates = [None if x is None else x.contiguous() for x in (fp32(g), fp32(beta), A_log, dt_bias)]
    expect_state_slots(states)
    out = v.new_empty(v.shape)
    parent_states = v.new_empty(len(segments), heads, key_dim, value_dim) if segments.has_parents else None
    for order, first, count in generation_launches(segments, 0, len(segments)):
        has_children = first + count < len(segments)
        _scan[count * heads](
            q, k, v, *gates, out, segments.starts, segments.parents, *state_tensors(states), snapshots, parent_states,
            q.stride(0), k.stride(0), v.stride(0), heads, heads // key_heads, key_dim, value_dim,
            order, first, has_children,
        )  # fmt: skip
    return out.to(dtype)

"""The gated delta rule for q, k [T, key_heads, K] and v [T, heads, V]. One program owns one head of one segment.

Short segments go token by token. Longer ones go in chunks, where three products with the state run on the register
tile. With D[i, j] the decay from token j to token i, and d[i] that from the start of the chunk:

    V'[i] = beta[i] (v[i] - d[i] k[i] S - sum over j < i of (k[i] . k[j]) D[i, j] V'[j])
    out[i] = d[i] q[i] S + sum over j <= i of (q[i] . k[j]) D[i, j] V'[j]
    S = d[last] S + sum over j of D[last, j] k[j] V'[j]

Decays are multiplied up, never divided or taken from differences, so no gate can overflow or cancel. The state's
columns are independent, and lie in strips of WIDE. Parents run in one launch and their children in a second.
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
    fill,
    fill_wide,
    given,
    inline,
    load,
    load_wide,
    pointer_to,
    scalar,
    scratch,
    store,
    total,
)
from zoo.kernels.cpu.tile import TILE_ROWS, clear, multiply
from zoo.kernels.layout import Segments, States, state_tensors, unit_stride
from zoo.kernels.ops.delta_rule.reference import EPS

MAX_DIM = 256
_CHUNK = 3 * TILE_ROWS  # Work within a chunk grows with its square, and work on the state does not.
_PITCH = MAX_DIM + 16
_STATE, _VECTORS, _PAIRS, _STRIP = _PITCH * MAX_DIM, _CHUNK * _PITCH, _CHUNK * _CHUNK, _CHUNK * WIDE


@inline
def dot(a: Pointer, b: Pointer, size: int) -> float:
    sums = fill(0.0)
    for i in range(0, size, LANES):
        sums += load(a, i, size - i) * load(b, i, size - i)
    return total(sums)


@inline
def rescale(source: Pointer, target: Pointer, size: int, factor: float) -> None:
    for i in range(0, size, LANES):
        store(target, i, load(source, i, size - i) * factor, size - i)


@inline
def flush(decay: float) -> float:
    """Products with anything smaller could be denormal, which is slow, and would not show in fp32."""
    return 0.0 if decay < 1e-20 else decay


@inline
def _move(
    source: Pointer, source_row: int, source_strip: int, target: Pointer, target_row: int, target_strip: int,
    key_dim: int, value_dim: int,
) -> None:  # fmt: skip
    """Copy a state between layouts, in which row r of the strip at column c lies at r * row + c * strip."""
    for r in range(key_dim):
        for c in range(0, value_dim, WIDE):
            value = load_wide(source, r * source_row + c * source_strip, value_dim - c)
            store(target, r * target_row + c * target_strip, value, WIDE if target_strip > 1 else value_dim - c)


@inline
def _token(
    q: Pointer, k: Pointer, v: Pointer, decay: float, beta: float, state: Pointer, out: Pointer, key_dim: int, left: int
) -> None:
    """One token on one strip of the state."""
    recalled = result = fill_wide(0.0)
    for r in range(key_dim):
        recalled += k[r] * load_wide(state, r * WIDE, WIDE)
    correction = (load_wide(v, 0, left) - recalled * decay) * beta
    for r in range(key_dim):
        row = load_wide(state, r * WIDE, WIDE) * decay + k[r] * correction
        store(state, r * WIDE, row, WIDE)
        result += q[r] * row
    store(out, 0, result, left)


@inline
def _chunk(
    q: Pointer, k: Pointer, v: Pointer, decays: Pointer, betas: Pointer, state: Pointer, out: Pointer,
    count: int, key_dim: int, value_dim: int, v_stride: int, out_stride: int,
) -> None:  # fmt: skip
    key_key, query_key, from_start, faded_keys = scratch(_PAIRS), scratch(_PAIRS), scratch(_CHUNK), scratch(_VECTORS)
    for i in range(count):
        decay = 1.0
        for j in range(i, -1, -1):
            key_key[i * _CHUNK + j] = decay * dot(at(k, i * _PITCH), at(k, j * _PITCH), key_dim)
            query_key[i * _CHUNK + j] = decay * dot(at(q, i * _PITCH), at(k, j * _PITCH), key_dim)
            if i == count - 1:
                rescale(at(k, j * _PITCH), at(faded_keys, j * _PITCH), key_dim + TILE_ROWS, decay)
            decay = flush(decay * decays[j])
        from_start[i] = decay

    corrections, results = scratch(_STRIP), scratch(_STRIP)
    for c in range(0, value_dim, WIDE):
        strip = at(state, c * _PITCH)
        for i in range(0, count, TILE_ROWS):
            multiply(at(k, i * _PITCH), _PITCH, 1, strip, key_dim, at(corrections, i * WIDE), False)
            multiply(at(q, i * _PITCH), _PITCH, 1, strip, key_dim, at(results, i * WIDE), False)
        for i in range(count):
            recalled = load_wide(corrections, i * WIDE, WIDE) * from_start[i]
            result = load_wide(results, i * WIDE, WIDE) * from_start[i]
            for j in range(i):
                earlier = load_wide(corrections, j * WIDE, WIDE)
                recalled += key_key[i * _CHUNK + j] * earlier
                result += query_key[i * _CHUNK + j] * earlier
            correction = (load_wide(v, i * v_stride + c, value_dim - c) - recalled) * betas[i]
            store(corrections, i * WIDE, correction, WIDE)
            store(out, i * out_stride + c, result + query_key[i * _CHUNK + i] * correction, value_dim - c)
        rescale(strip, strip, key_dim * WIDE, from_start[count - 1])
        for r in range(0, key_dim, TILE_ROWS):
            multiply(at(faded_keys, r), 1, _PITCH, corrections, count, at(strip, r * WIDE), True)


@kernel
def _scan(
    program: int, q: Pointer, k: Pointer, v: Pointer, g: Pointer,
    beta: Pointer, A_log: Pointer, dt_bias: Pointer, out: Pointer,
    starts: Pointer, parents: Pointer, initial: Pointer, final: Pointer, read: Pointer, write: Pointer,
    snapshots: Pointer, handed_on: Pointer, q_stride: int, k_stride: int, v_stride: int,
    heads: int, group: int, key_dim: int, value_dim: int, children: int,
) -> None:  # fmt: skip
    segment, head = divmod(program, heads)
    parent, size = parents[segment], key_dim * value_dim
    if (parent >= 0) != children:
        return
    state, queries, keys = scratch(_STATE), scratch(_VECTORS), scratch(_VECTORS)
    decays, betas, source = scratch(_CHUNK), scratch(_CHUNK), pointer_to(0, out)
    if children:
        source = at(handed_on, (parent * heads + head) * size)
    elif given(read) and read[segment] >= 0:
        source = at(initial, (read[segment] * heads + head) * size)
    start, end = int(starts[segment]), int(starts[segment + 1])
    step = 1 if given(snapshots) or end - start < TILE_ROWS else _CHUNK
    if step > 1 or not given(source):  # Tiles overhang the state, the queries and the keys.
        for c in range(0, value_dim, WIDE):
            clear(at(state, c * _PITCH), (key_dim + TILE_ROWS) * WIDE)
        clear(queries, _VECTORS)
        clear(keys, _VECTORS)
    if given(source):
        _move(source, value_dim, 1, state, WIDE, _PITCH, key_dim, value_dim)

    for first in range(start, end, step):
        count = min(step, end - first)
        for i in range(count):
            query, key = (
                at(q, (first + i) * q_stride + head // group * key_dim),
                at(k, (first + i) * k_stride + head // group * key_dim),
            )
            rescale(
                query, at(queries, i * _PITCH), key_dim, 1.0 / math.sqrt((dot(query, query, key_dim) + EPS) * key_dim)
            )
            rescale(key, at(keys, i * _PITCH), key_dim, 1.0 / math.sqrt(dot(key, key, key_dim) + EPS))
            log_decay, share = float(g[(first + i) * heads + head]), float(beta[(first + i) * heads + head])
            if given(A_log):
                raw = log_decay + scalar(dt_bias, head)
                log_decay = -math.exp(scalar(A_log, head)) * (raw if raw > 20 else math.log1p(math.exp(raw)))
                share = 1.0 / (1.0 + math.exp(-share))
            decays[i], betas[i] = flush(math.exp(log_decay)), share
        values, results = at(v, first * v_stride + head * value_dim), at(out, (first * heads + head) * value_dim)
        if step > 1:
            pitch = heads * value_dim
            _chunk(queries, keys, values, decays, betas, state, results, count, key_dim, value_dim, v_stride, pitch)
            continue
        for c in range(0, value_dim, WIDE):
            strip = at(state, c * _PITCH)
            _token(queries, keys, at(values, c), decays[0], betas[0], strip, at(results, c), key_dim, value_dim - c)
        if given(snapshots):
            _move(state, WIDE, _PITCH, at(snapshots, (first * heads + head) * size), value_dim, 1, key_dim, value_dim)

    if given(write) and write[segment] >= 0:
        _move(state, WIDE, _PITCH, at(final, (write[segment] * heads + head) * size), value_dim, 1, key_dim, value_dim)
    if given(handed_on) and not children:
        _move(state, WIDE, _PITCH, at(handed_on, (segment * heads + head) * size), value_dim, 1, key_dim, value_dim)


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
    dtype, (_, key_heads, key_dim), (_, heads, value_dim) = v.dtype, q.shape, v.shape
    if max(key_dim, value_dim) > MAX_DIM:
        raise KernelError(f'the cpu kernels take heads of up to {MAX_DIM}; use kernels="reference"')
    q, k, v = (unit_stride(fp32(x), 2) for x in (q, k, v))
    gates = [None if x is None else x.contiguous() for x in (fp32(g), fp32(beta), A_log, dt_bias)]
    expect_state_slots(states)
    out = v.new_empty(v.shape)
    handed_on = v.new_empty(len(segments), heads, key_dim, value_dim) if segments.has_parents else None
    for children in range(1 + segments.has_parents):
        _scan[len(segments) * heads](
            q, k, v, *gates, out, segments.starts, segments.parents, *state_tensors(states), snapshots, handed_on,
            q.stride(0), k.stride(0), v.stride(0), heads, heads // key_heads, key_dim, value_dim, children,
        )  # fmt: skip
    return out.to(dtype)

"""The gradients of the gated delta rule, token by token. One program owns one head of one segment.

A column s of the state depends on no other. With a the decay, D the gradient of s, and q and k of unit length:

    forward:   r = a s;  e = v - k.r;  s = r + beta e k;  out = q.s
    backward:  D += dout q;  dq += dout s;  du = k.D;  dv = beta du;  dbeta += e du
               dk += beta e D - dv r;  D -= dv k;  dg += D.r;  D = a D

`_COLUMNS` columns go at a time, with K along the vector lanes. A first pass leaves the state before every `_CHUNK`
tokens. The second takes the chunks in reverse, and forms the states within each again.
"""

import math

from torch import Tensor

from zoo.kernels.cpu.launch import fp32, kernel
from zoo.kernels.cpu.simd import LANES, Pointer, at, fill, inline, load, scratch, store, total
from zoo.kernels.cpu.tile import copy
from zoo.kernels.layout import Segments, block_slots
from zoo.kernels.ops.delta_rule.cpu import MAX_DIM, dot, flush, rescale
from zoo.kernels.ops.delta_rule.reference import EPS

_COLUMNS, _CHUNK = 16, 16
_STATE = _COLUMNS * MAX_DIM
_STATES, _ERRORS = _CHUNK * _STATE, _CHUNK * _COLUMNS


@inline
def _advance(
    state: Pointer, decayed: Pointer, errors: Pointer, key: Pointer, v: Pointer, decay: float, beta: float,
    columns: int, pitch: int,
) -> None:  # fmt: skip
    for c in range(columns):
        recalled = fill(0.0)
        for i in range(0, pitch, LANES):
            value = load(state, c * pitch + i, LANES) * decay
            store(decayed, c * pitch + i, value, LANES)
            recalled += value * load(key, i, LANES)
        errors[c] = v[c] - total(recalled)
    for c in range(columns):
        step = fill(beta * errors[c])
        for i in range(0, pitch, LANES):
            store(state, c * pitch + i, load(decayed, c * pitch + i, LANES) + step * load(key, i, LANES), LANES)


@inline
def _retreat(
    carried: Pointer, decayed: Pointer, errors: Pointer, query: Pointer, key: Pointer, grad: Pointer,
    of_query: Pointer, of_key: Pointer, of_v: Pointer, decay: float, beta: float, columns: int, pitch: int,
) -> tuple[float, float]:  # fmt: skip
    """Returns these columns' shares of dg and dbeta."""
    of_beta, of_decay = 0.0, fill(0.0)
    for c in range(columns):
        along = fill(0.0)
        for i in range(0, pitch, LANES):
            value = load(carried, c * pitch + i, LANES) + grad[c] * load(query, i, LANES)
            store(carried, c * pitch + i, value, LANES)
            along += value * load(key, i, LANES)
        of_v[c] = beta * total(along)
        of_beta += errors[c] * total(along)
        errors[c] *= beta
    for i in range(0, pitch, LANES):
        k, dq, dk, dg = load(key, i, LANES), load(of_query, i, LANES), load(of_key, i, LANES), fill(0.0)
        for c in range(columns):
            before, value = load(decayed, c * pitch + i, LANES), load(carried, c * pitch + i, LANES)
            dq += grad[c] * (before + errors[c] * k)
            dk += errors[c] * value - of_v[c] * before
            value = value - of_v[c] * k
            dg += value * before
            store(carried, c * pitch + i, value * decay, LANES)
        store(of_query, i, dq, LANES)
        store(of_key, i, dk, LANES)
        of_decay += dg
    return total(of_decay), of_beta


@inline
def _through_norm(raw: Pointer, grad: Pointer, size: int, factor: float) -> None:
    """The gradient of factor * raw / |raw| becomes that of raw."""
    inverse = 1.0 / math.sqrt(dot(raw, raw, size) + EPS)
    along = dot(raw, grad, size) * inverse * inverse
    for i in range(0, size, LANES):
        store(grad, i, (load(grad, i, size - i) - load(raw, i, size - i) * along) * (inverse * factor), size - i)


@kernel
def _normalise(token: int, x: Pointer, out: Pointer, heads: int, size: int, pitch: int, divisor: int) -> None:
    for row in range(token * heads, (token + 1) * heads):
        own = at(x, row * size)
        rescale(own, at(out, row * pitch), size, 1.0 / math.sqrt((dot(own, own, size) + EPS) * divisor))


@kernel
def _gradients(
    program: int, initial: Pointer, q: Pointer, k: Pointer, v: Pointer, g: Pointer, beta: Pointer,
    queries: Pointer, keys: Pointer, grad: Pointer, of_final: Pointer, marks: Pointer,
    of_initial: Pointer, of_q: Pointer, of_k: Pointer, of_v: Pointer, of_g: Pointer, of_beta: Pointer,
    starts: Pointer, heads: int, group: int, key_dim: int, value_dim: int, pitch: int,
) -> None:  # fmt: skip
    segment, head = divmod(program, heads)
    start, end, size = int(starts[segment]), int(starts[segment + 1]), _COLUMNS * pitch
    state, carried, decayed, errors = scratch(_STATE), scratch(_STATE), scratch(_STATES), scratch(_ERRORS)
    chunks, slot = (end - start + _CHUNK - 1) // _CHUNK, start // _CHUNK + segment
    for first in range(0, value_dim, _COLUMNS):
        columns, corner = min(_COLUMNS, value_dim - first), program * key_dim * value_dim + first
        for c in range(columns):
            for r in range(pitch):
                state[c * pitch + r] = initial[corner + r * value_dim + c] if r < key_dim else 0.0
                carried[c * pitch + r] = of_final[corner + r * value_dim + c] if r < key_dim else 0.0
        for visit in range(2 * chunks - 1):  # Forwards up to the last chunk, and from there backwards.
            chunk, returning = min(visit, 2 * chunks - 2 - visit), visit >= chunks - 1
            mark, begin = at(marks, ((slot + chunk) * heads + head) * size), start + chunk * _CHUNK
            copy(mark if visit >= chunks else state, state if visit >= chunks else mark, columns * pitch)
            count = min(_CHUNK, end - begin)
            for i in range(count):
                own, held = (begin + i) * heads + head, i if returning else 0
                _advance(
                    state, at(decayed, held * size), at(errors, held * _COLUMNS), at(keys, own // group * pitch),
                    at(v, own * value_dim + first), flush(math.exp(g[own])), beta[own], columns, pitch,
                )  # fmt: skip
            for i in range(count - 1 if returning else -1, -1, -1):
                own = (begin + i) * heads + head
                shares = _retreat(
                    carried, at(decayed, i * size), at(errors, i * _COLUMNS),
                    at(queries, own // group * pitch), at(keys, own // group * pitch),
                    at(grad, own * value_dim + first),
                    at(of_q, own * pitch), at(of_k, own * pitch), at(of_v, own * value_dim + first),
                    flush(math.exp(g[own])), beta[own], columns, pitch,
                )  # fmt: skip
                of_g[own] += shares[0]
                of_beta[own] += shares[1]
        for c in range(columns):
            for r in range(key_dim):
                of_initial[corner + r * value_dim + c] = carried[c * pitch + r]
    for own in range(start * heads + head, end * heads, heads):
        _through_norm(at(q, own // group * key_dim), at(of_q, own * pitch), key_dim, 1.0 / math.sqrt(key_dim))
        _through_norm(at(k, own // group * key_dim), at(of_k, own * pitch), key_dim, 1.0)


def gradients(
    initial: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor,
    grad: Tensor, of_final: Tensor, segments: Segments,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Those of q and k are by value head."""
    q, k, v, grad = map(fp32, (q, k, v, grad))
    (tokens, key_heads, key_dim), (_, heads, value_dim) = q.shape, v.shape
    pitch = math.ceil(key_dim / LANES) * LANES
    queries, keys = q.new_zeros(2, tokens, key_heads, pitch)
    _normalise[tokens](q, queries, key_heads, key_dim, pitch, key_dim)
    _normalise[tokens](k, keys, key_heads, key_dim, pitch, 1)
    marks = q.new_empty(block_slots(segments, _CHUNK), heads, _COLUMNS, pitch)
    (of_q, of_k), (of_g, of_beta) = q.new_zeros(2, tokens, heads, pitch), q.new_zeros(2, tokens, heads)
    of_initial, of_v = q.new_empty(initial.shape), q.new_empty(v.shape)
    _gradients[len(segments) * heads](
        initial, q, k, v, g, beta, queries, keys, grad, of_final, marks, of_initial, of_q, of_k, of_v, of_g, of_beta,
        segments.starts, heads, heads // key_heads, key_dim, value_dim, pitch,
    )  # fmt: skip
    return of_initial, of_q[..., :key_dim], of_k[..., :key_dim], of_v, of_g, of_beta

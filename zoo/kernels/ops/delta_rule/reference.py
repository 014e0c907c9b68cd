import math

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.errors import KernelError
from zoo.kernels.contract import expect, expect_groups, expect_packed, expect_states
from zoo.kernels.layout import Segments, States
from zoo.kernels.scan import scan

EPS = 1e-6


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
    """The gated delta rule. With q and k scaled to unit length, each token of each value head does, in fp32:

        S = exp(g) S;  S = S + k (beta (v - k S));  out = q S / sqrt(K)

    q, k: [T, key_heads, K]; v: [T, heads, V]; consecutive value heads share a key head. Returns [T, heads, V].
    g, beta: [T, heads], the log decay and the step. Given `A_log` and `dt_bias` [heads], they are raw projections, and
    -exp(A_log) softplus(g + dt_bias) and sigmoid(beta) are used.
    The state S is fp32 [heads, K, V]. A segment starts from its parent's, from `states`, or from zeros.
    `snapshots` [T, heads, K, V] is filled with the state after every token if it is given.
    """
    dtype, heads, key_dim = v.dtype, v.shape[1], q.shape[2]
    q, k = (_unit(x.float()).repeat_interleave(heads // x.shape[1], 1) for x in (q, k))
    v, (g, beta) = v.float(), gates(g, beta, A_log, dt_bias)

    def step(t: int, state: Tensor) -> tuple[Tensor, Tensor]:
        state = state * g[t, :, None, None].exp()
        correction = beta[t, :, None] * (v[t] - (k[t, :, :, None] * state).sum(1))
        state = state + k[t, :, :, None] * correction[:, None, :]
        return (q[t, :, :, None] * state).sum(1) / math.sqrt(key_dim), state

    return scan(step, v.new_zeros(heads, key_dim, v.shape[2]), segments, states, snapshots).to(dtype)


def gates(g: Tensor, beta: Tensor, A_log: Tensor | None, dt_bias: Tensor | None) -> tuple[Tensor, Tensor]:
    if A_log is None or dt_bias is None:
        return g.float(), beta.float()
    return -A_log.float().exp() * F.softplus(g.float() + dt_bias.float()), beta.float().sigmoid()


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + EPS)


def check(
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
) -> None:
    expect_packed("q", q, segments, None, None)
    expect("k", k, *q.shape, dtype=q.dtype)
    expect("v", v, segments.tokens, None, None, dtype=q.dtype)
    tokens, heads, value_dim = v.shape
    expect_groups(heads, q.shape[1])
    expect("g", g, tokens, heads)
    expect("beta", beta, tokens, heads)
    expect("A_log", A_log, heads)
    expect("dt_bias", dt_bias, heads)
    if (A_log is None) != (dt_bias is None):
        raise KernelError("A_log and dt_bias go together")
    expect_states(states, snapshots, segments, heads, q.shape[2], value_dim)

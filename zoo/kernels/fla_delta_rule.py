"""Calls of `delta_rule` in the convention of flash-linear-attention's `chunk_gated_delta_rule`."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.errors import KernelError
from zoo.kernels.contract import expect, expect_groups
from zoo.kernels.layout import Segments, States
from zoo.kernels.ops.delta_rule.reference import EPS


def delta_rule(
    op: Callable[..., Tensor], /, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor,
    segments: Segments | None = None,
    *, A_log: Tensor | None = None, dt_bias: Tensor | None = None,
    states: States | None = None, snapshots: Tensor | None = None,
    scale: float | None = None, initial_state: Tensor | None = None, output_final_state: bool = False,
    cu_seqlens: Tensor | None = None, use_qk_l2norm_in_kernel: bool = False, use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False, allow_neg_eigval: bool = False, state_v_first: bool = False,
    cu_seqlens_cpu: Tensor | None = None, chunk_indices: Tensor | None = None, cp_context: None = None,
) -> Any:  # fmt: skip
    """Without `segments`, the call is that of flash-linear-attention's `chunk_gated_delta_rule`.

    The inputs are then [B, T, ...], and the result is the output and the last states, or None in their place without
    `output_final_state`. The keywords from `scale` on belong to this form alone, and have that library's meaning:
    q and k are scaled to unit length only with `use_qk_l2norm_in_kernel`, and `A_log` and `dt_bias` only concern g.
    `chunk_indices` only saves that library some work, and is not read.
    """
    if cp_context is not None:
        raise KernelError("delta_rule cannot divide a sequence among devices, so cp_context must be None")
    if segments is not None:
        if not isinstance(segments, Segments):
            raise KernelError("the sixth argument of delta_rule is a Segments; give a scale as scale=")
        flags = (
            output_final_state, use_qk_l2norm_in_kernel, use_gate_in_kernel, use_beta_sigmoid_in_kernel,
            allow_neg_eigval, state_v_first,
        )  # fmt: skip
        if any(flags) or any(value is not None for value in (scale, initial_state, cu_seqlens, cu_seqlens_cpu)):
            raise KernelError("flash-linear-attention's keywords are for a call of delta_rule without segments")
        return op(q, k, v, g, beta, segments, A_log=A_log, dt_bias=dt_bias, states=states, snapshots=snapshots)
    if states is not None or snapshots is not None:
        raise KernelError("states and snapshots need segments; without them, use initial_state and output_final_state")

    if q.dim() != 4:
        raise KernelError(f"q must be [B, T, heads, D], or [T, heads, D] with segments, but is {list(q.shape)}")
    rows, length, _, key_dim = q.shape
    expect("k", k, *q.shape, dtype=q.dtype)
    expect("v", v, rows, length, None, None, dtype=q.dtype)
    expect_groups(v.shape[2], q.shape[2])
    expect("g", g, *v.shape[:3])
    expect("beta", beta, *v.shape[:3])
    g = _log_decay(g, use_gate_in_kernel, A_log, dt_bias)
    beta = _step(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)

    lengths = _lengths(rows, length, cu_seqlens if cu_seqlens_cpu is None else cu_seqlens_cpu)
    segments = Segments.of([count for count in lengths if count], device=q.device)
    if initial_state is not None or output_final_state:
        states = _states(initial_state, state_v_first, lengths, q, v)

    dtype = v.dtype
    factor: Tensor | float = 1.0 if scale is None else scale * math.sqrt(key_dim)
    if not use_qk_l2norm_in_kernel:
        # The kernels divide each key by its length n. A step with k, v and beta equals one with k / n, v / n and
        # beta n^2, and the output is linear in q. In 16 bits, v / n could overflow.
        q, k = q.float(), k.float()
        q_length, k_length = _vector_length(q, v.shape[2]), _vector_length(k, v.shape[2])
        v = v / k_length
        beta = beta * k_length[..., 0].square()
        factor = factor * q_length
    out = op(*(x.flatten(0, 1) for x in (q, k, v, g, beta)), segments, states=states).unflatten(0, (rows, length))
    if scale is not None or not use_qk_l2norm_in_kernel:
        out = (out * factor).to(dtype)

    if states is None or not output_final_state:
        return out, None
    return out, states.final.mT.contiguous() if state_v_first else states.final


def _log_decay(g: Tensor, is_raw: bool, A_log: Tensor | None, dt_bias: Tensor | None) -> Tensor:
    if not is_raw and A_log is None and dt_bias is None:
        return g.float()
    if not is_raw or A_log is None:
        raise KernelError("without segments, use_gate_in_kernel=True and A_log go together, and dt_bias needs both")
    expect("A_log", A_log, g.shape[2])
    expect("dt_bias", dt_bias, g.shape[2])
    return -A_log.float().exp() * F.softplus(g.float() if dt_bias is None else g.float() + dt_bias.float())


def _step(beta: Tensor, is_raw: bool, up_to_two: bool) -> Tensor:
    if up_to_two and not is_raw:
        raise KernelError("allow_neg_eigval=True needs use_beta_sigmoid_in_kernel=True")
    return beta.float().sigmoid() * (2 if up_to_two else 1) if is_raw else beta.float()


def _lengths(rows: int, length: int, cu_seqlens: Tensor | None) -> list[int]:
    if cu_seqlens is None:
        return [length] * rows
    if rows != 1:
        raise KernelError(f"cu_seqlens needs a batch of one row, not {rows}")
    return lengths_between(cu_seqlens, length)


def lengths_between(boundaries: Tensor, tokens: int) -> list[int]:
    """The lengths of packed sequences, some of which may be empty, from their cumulative lengths."""
    starts = boundaries.tolist()
    if boundaries.dim() != 1 or starts[:1] + starts[-1:] != [0, tokens] or starts != sorted(starts):
        raise KernelError(f"cumulative lengths must rise from 0 to the {tokens} tokens, but are {starts}")
    return [end - start for start, end in itertools.pairwise(starts)]


def _states(initial: Tensor | None, v_first: bool, lengths: list[int], q: Tensor, v: Tensor) -> States:
    """A slot for each sequence. An empty one is not a segment, and its last state is its first."""
    shape = len(lengths), v.shape[2], q.shape[3], v.shape[3]
    if initial is None:
        initial = q.new_zeros(shape, dtype=torch.float32)
    else:
        expect("initial_state", initial, *shape[:2], *(shape[:1:-1] if v_first else shape[2:]))
        initial = (initial.mT if v_first else initial).float().contiguous()
    slots = torch.tensor([slot for slot, count in enumerate(lengths) if count], dtype=torch.int32, device=q.device)
    return States(initial, initial.clone(), slots, slots)


def _vector_length(x: Tensor, value_heads: int) -> Tensor:
    """[B, T, value_heads, 1]: what the kernels divide q or k by."""
    return (x.square().sum(3, keepdim=True) + EPS).sqrt().repeat_interleave(value_heads // x.shape[2], 2)

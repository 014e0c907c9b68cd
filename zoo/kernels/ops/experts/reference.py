import functools

import torch
from torch import Tensor

from zoo.errors import KernelError
from zoo.kernels.contract import expect, expect_matrix
from zoo.kernels.layout import ExpertWeights
from zoo.kernels.ops.project.reference import project
from zoo.kernels.quantized import Quantized


def experts(
    x: Tensor,
    weights: ExpertWeights,
    shares: Tensor,
    chosen: Tensor,
    *,
    shared: Tensor | None = None,
    shared_gate: Tensor | None = None,
    residual: Tensor | None = None,
    round_for_bits: int = 0,
) -> Tensor:
    """The sum over each token's chosen experts of share * down(silu(gate(x)) * up(x)).

    x: [T, H]; shares: fp32 [T, k] and chosen: int32 [T, k], as `route` gives them. Returns [T, H] in x's dtype.
    `shared` [T, H], the output of a shared expert, is added times sigmoid(`shared_gate` [T, 1]); then `residual`.
    `round_for_bits` is as in `project`.
    """
    multiply = functools.partial(project, round_for_bits=round_for_bits)
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in chosen.unique().tolist():
        tokens, slots = (chosen == expert).nonzero(as_tuple=True)
        (hidden,) = multiply(x[tokens], [weights.gate[expert], weights.up[expert]], activation="swiglu")
        out = out.index_add(0, tokens, multiply(hidden, [weights.down[expert]])[0] * shares[tokens, slots, None])
    if shared is not None and shared_gate is not None:
        out = out + shared * shared_gate.float().sigmoid()
    return (out if residual is None else out + residual).to(x.dtype)


def check(
    x: Tensor,
    weights: ExpertWeights,
    shares: Tensor,
    chosen: Tensor,
    *,
    shared: Tensor | None = None,
    shared_gate: Tensor | None = None,
    residual: Tensor | None = None,
    round_for_bits: int = 0,
) -> None:
    expect("x", x, None, None)
    tokens, width = x.shape
    expect("chosen", chosen, tokens, None, dtype=torch.int32)
    expect("shares", shares, *chosen.shape, dtype=torch.float32)
    expect("shared", shared, tokens, width, dtype=x.dtype)
    expect("shared_gate", shared_gate, tokens, 1, dtype=x.dtype)
    expect("residual", residual, tokens, width, dtype=x.dtype)
    if (shared is None) != (shared_gate is None):
        raise KernelError("shared and shared_gate go together")
    count = len(weights.gate)
    if not 0 < count == len(weights.up) == len(weights.down):
        raise KernelError("gate, up and down must hold the same number of experts, and at least one")
    inner = weights.gate[0].shape[0]
    for name, shape in (("gate", (inner, width)), ("up", (inner, width)), ("down", (width, inner))):
        if isinstance(matrices := getattr(weights, name), (Tensor, Quantized)):
            expect_matrix(f"weights.{name}", matrices, count, *shape)

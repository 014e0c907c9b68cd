"""What the fusions compute, in plain PyTorch, and the checks of their arguments. Sampling has a file of its own."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.errors import KernelError
from zoo.kernels.contract import expect, expect_matrix
from zoo.kernels.layout import ExpertWeights
from zoo.kernels.ops.experts import reference as plain_experts
from zoo.kernels.ops.project import reference as plain_project
from zoo.kernels.ops.rms_norm.reference import rms_norm
from zoo.kernels.quantized import Matrix, Quantized, storage
from zoo.kernels.terms import Factors, Norm


def _normalised(x: Tensor, norm: Norm | None) -> Tensor:
    return rms_norm(x, norm.weight, norm.eps, zero_centered=norm.zero_centered) if norm else x


def _plain(weight: Matrix) -> Tensor:
    return weight.float() if isinstance(weight, Tensor) else weight.dequantize()


def _delta(factors: Factors | None) -> Tensor | float:
    return factors.scale * factors.B.float() @ factors.A.float() if factors else 0.0


def _in_float8(x: Tensor) -> Tensor:
    """Each 128 inputs of a token are scaled so that the largest is 448, rounded to float8, and scaled back."""
    blocks = F.pad(x.float(), (0, -x.shape[1] % 128)).unflatten(1, (-1, 128))
    scales = blocks.abs().amax(2, keepdim=True).clamp(min=1e-30) * (1 / 448)
    return ((blocks / scales).to(torch.float8_e4m3fn).float() * scales).flatten(1)[:, : x.shape[1]]


def project(
    x: Tensor, weights: Sequence[Matrix], biases: Sequence[Tensor] | None = None,
    *, activation: str | None = None, residual: Tensor | None = None,
    norm: Norm | None = None, factors: Sequence[Factors | None] = (), float8_inputs: bool = False,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The op `project`, after a `norm` of x, and with LoRA's `factors`, or None, for each weight.

    `activation` may also be "gelu_tanh", for one weight. With `float8_inputs`, FP8 weights meet x rounded to float8.
    """
    x = _normalised(x, norm)
    outs = []
    for index, weight in enumerate(weights):
        is_rounded = float8_inputs and isinstance(weight, Quantized) and weight.format == "fp8"
        out = F.linear(_in_float8(x) if is_rounded else x.float(), _plain(weight))
        if factors and (term := factors[index]):
            out = out + term.scale * F.linear(F.linear(x.float(), term.A.float()), term.B.float())
        outs.append(out + biases[index] if biases else out)
    if activation:
        outs = [F.silu(outs[0]) * outs[1] if activation == "swiglu" else F.gelu(outs[0], approximate="tanh")]
    return tuple((out if residual is None else out + residual).to(x.dtype) for out in outs)


def check_project(
    x: Tensor, weights: Sequence[Matrix], biases: Sequence[Tensor] | None = None,
    *, activation: str | None = None, residual: Tensor | None = None,
    norm: Norm | None = None, factors: Sequence[Factors | None] = (), float8_inputs: bool = False,
) -> None:  # fmt: skip
    is_gelu = activation == "gelu_tanh" and len(weights) == 1
    plain_project.check(x, weights, biases, activation=None if is_gelu else activation, residual=residual)
    expect("the norm's weight", norm.weight if norm else None, x.shape[1])
    for weight, term in zip(weights, factors, strict=False):
        _check_factors(term, *weight.shape)


def _check_factors(factors: Factors | None, *shape: int) -> None:
    if factors:
        *stack, outputs, inputs = shape
        expect("lora_A", factors.A, *stack, None, inputs)
        expect("lora_B", factors.B, *stack, outputs, factors.A.shape[-2])


def experts(
    x: Tensor, weights: ExpertWeights, shares: Tensor, chosen: Tensor,
    *, shared: Tensor | None = None, shared_gate: Tensor | None = None, residual: Tensor | None = None,
    norm: Norm | None = None, shared_expert: Sequence[Matrix] = (), factors: Sequence[Factors | None] = (None, None),
) -> Tensor:  # fmt: skip
    """The op `experts` on stacks, after a `norm` of x, with LoRA's `factors` for gate and up together, and for down.

    `shared_expert`, the matrices gate, up and down, computes `shared`.
    """
    x = _normalised(x, norm)
    if shared_expert:
        (shared,) = project(project(x, shared_expert[:2], activation="swiglu")[0], shared_expert[2:])
    if any(factors):
        gate, up, down = (_plain(stack) for stack in vars(weights).values())
        gate, up = (torch.cat([gate, up], 1) + _delta(factors[0])).chunk(2, 1)
        weights = ExpertWeights(gate, up, down + _delta(factors[1]))
    return plain_experts.experts(x, weights, shares, chosen, shared=shared, shared_gate=shared_gate, residual=residual)


def check_experts(
    x: Tensor, weights: ExpertWeights, shares: Tensor, chosen: Tensor,
    *, norm: Norm | None = None, shared_expert: Sequence[Matrix] = (), factors: Sequence[Factors | None] = (None, None),
    **added: Any,
) -> None:  # fmt: skip
    if shared_expert:
        added["shared"] = x
    plain_experts.check(x, weights, shares, chosen, **added)
    count, inner, width = len(weights.gate), *weights.gate[0].shape
    expect("the norm's weight", norm.weight if norm else None, width)
    _check_factors(factors[0], count, 2 * inner, width)
    _check_factors(factors[1], count, width, inner)
    if shared_expert:
        gate, up, down = shared_expert
        expect_matrix("the shared expert's gate", gate, None, width)
        expect_matrix("the shared expert's up", up, *gate.shape)
        expect_matrix("the shared expert's down", down, width, gate.shape[0])
        if storage(gate) != storage(up):
            raise KernelError("gate and up must be stored in one format")


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """LayerNorm of x [T, H], computed in fp32."""
    return F.layer_norm(x.float(), weight.shape, weight.float(), bias.float(), eps).to(x.dtype)


def check_layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> None:
    expect("x", x, None, None)
    expect("weight", weight, x.shape[1])
    expect("bias", bias, x.shape[1])


def log_probabilities(logits: Tensor, rows: Tensor, targets: Tensor, slopes: Tensor | None = None) -> Tensor:
    """fp32 [n]: the log-probability of each target after its row of logits [R, V]. Both are int64 [n], and in range.

    `slopes` [n, V], if given, is filled with the gradient of each result by its row.
    """
    logprobs = logits.log_softmax(1, dtype=torch.float32)
    if slopes is not None:
        slopes.copy_(F.one_hot(targets, logits.shape[1]) - logprobs[rows].exp())
    return logprobs[rows, targets]


def check_log_probabilities(logits: Tensor, rows: Tensor, targets: Tensor, slopes: Tensor | None = None) -> None:
    expect("logits", logits, None, None)
    expect("slopes", slopes, targets.shape[0], logits.shape[1])

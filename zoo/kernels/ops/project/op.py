"""`project` and its gradients, registered with PyTorch.

Weights are kept for the backward pass as they are stored, and x only if a weight is trained. For a gradient, SwiGLU
runs apart from the products.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from zoo.kernels.backends import backward_kernels, forward_kernel
from zoo.kernels.flat import (
    flat_weights,
    weights_from,
)
from zoo.kernels.library import refuse_gradient, register
from zoo.kernels.op import Op
from zoo.kernels.ops.project import reference
from zoo.kernels.ops.swiglu import op as swiglu
from zoo.kernels.quantized import Matrix, as_stored, columns_of, in_stored_order
from zoo.kernels.rounding import for_backend


@register(fake=lambda grads, values, scales, formats, depths: grads[0].new_empty(grads[0].shape[0], depths[0]))
def _project_backward_input(
    backend: str, grads: list[Tensor], values: list[Tensor], scales: list[Tensor], formats: str, depths: list[int]
) -> Tensor:
    pull_back = backward_kernels("project", backend).input_gradient
    terms = map(pull_back, map(Tensor.contiguous, grads), weights_from(values, scales, formats, depths))
    return functools.reduce(Tensor.add_, terms)


@register(fake=lambda grad, x, dtype: grad.new_empty(grad.shape[1], x.shape[1], dtype=dtype))
def _project_backward_weight(backend: str, grad: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    return backward_kernels("project", backend).weight_gradient(grad, x).to(dtype)


def _save(ctx: Any, inputs: Any, output: Sequence[Tensor]) -> None:
    ctx.backend, x, values, ctx.scales, ctx.formats, ctx.depths, _, _, fuses_swiglu, _ = inputs
    if fuses_swiglu:
        refuse_gradient("project", "of its fused SwiGLU")
    ctx.save_for_backward(x if any(tensor.requires_grad for tensor in values) else None, *values)


def _backward(ctx: Any, grads: list[Tensor]) -> Any:
    x, *values = ctx.saved_tensors
    _, needs_x, needs_weights, _, _, _, needs_biases, needs_residual, _, _ = ctx.needs_input_grad
    grad_x = None
    if needs_x:
        grad_x = _project_backward_input(ctx.backend, grads, values, ctx.scales, ctx.formats, ctx.depths)
    grad_weights = [
        _project_backward_weight(ctx.backend, grad, x, weight.dtype) if needed else None
        for grad, weight, needed in zip(grads, values, needs_weights, strict=True)
    ]
    grad_biases = [grads[i].sum(0, dtype=torch.float32) if needed else None for i, needed in enumerate(needs_biases)]
    grad_residual = grads[0] if needs_residual else None
    return None, grad_x, grad_weights, [None] * len(ctx.scales), None, None, grad_biases, grad_residual, None, None


def _fake(x: Tensor, values: list[Tensor], *others: Any) -> list[Tensor]:
    fuses_swiglu = others[-2]
    return [x.new_empty(x.shape[0], weight.shape[0]) for weight in (values[:1] if fuses_swiglu else values)]


@register(fake=_fake, save=_save, backward=_backward)
def _project(
    backend: str, x: Tensor, values: list[Tensor], scales: list[Tensor], formats: str, depths: list[int],
    biases: list[Tensor], residual: Tensor | None, fuses_swiglu: bool, round_for_bits: int,
) -> list[Tensor]:  # fmt: skip
    weights = weights_from(values, scales, formats, depths)
    activation = "swiglu" if fuses_swiglu else None
    run, rounding = forward_kernel("project", backend), for_backend(backend, round_for_bits)
    return list(run(x, weights, biases, activation=activation, residual=residual, **rounding))


def tuned(
    backend: str, x: Tensor, weights: Sequence[Matrix], biases: Sequence[Tensor] | None = None,
    *, activation: str | None = None, residual: Tensor | None = None, round_for_bits: int = 0,
) -> tuple[Tensor, ...]:  # fmt: skip
    if any(columns_of(weight) is not None for weight in weights):
        return _one_by_one(backend, x, weights, biases, activation, residual, round_for_bits)
    epilogue = list(biases or ()), residual, activation is not None
    return tuple(_project(backend, x, *flat_weights(weights), *epilogue, round_for_bits))


def _one_by_one(
    backend: str, x: Tensor, weights: Sequence[Matrix], biases: Sequence[Tensor] | None,
    activation: str | None, residual: Tensor | None, round_for_bits: int,
) -> tuple[Tensor, ...]:  # fmt: skip
    """For weights with reordered columns, each of which needs the inputs in its own order."""
    outs: list[Tensor] = []
    for index, weight in enumerate(weights):
        inputs = x if (columns := columns_of(weight)) is None else in_stored_order(x, columns)
        bias = biases and biases[index : index + 1]
        outs += tuned(
            backend,
            inputs,
            [as_stored(weight)],
            bias,
            residual=None if activation else residual,
            round_for_bits=round_for_bits,
        )
    return _gated(backend, outs, residual) if activation else tuple(outs)


def _gated(backend: str, gate_and_up: Sequence[Tensor], residual: Tensor | None) -> tuple[Tensor]:
    out = swiglu.tuned(backend, *gate_and_up)
    return (out if residual is None else out + residual,)


def differentiable(
    backend: str, x: Tensor, weights: Sequence[Matrix], biases: Sequence[Tensor] | None = None,
    *, activation: str | None = None, residual: Tensor | None = None, round_for_bits: int = 0,
) -> tuple[Tensor, ...]:  # fmt: skip
    if activation is None:
        return tuned(backend, x, weights, biases, residual=residual, round_for_bits=round_for_bits)
    return _gated(backend, tuned(backend, x, weights, biases, round_for_bits=round_for_bits), residual)


project = Op(reference.project, reference.check, tuned, differentiable)

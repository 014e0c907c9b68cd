"""Weights are kept for the backward pass as they are stored, and x only if a weight is trained."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from zoo.kernels.autograd import Backend, Gradients, Step, node
from zoo.kernels.ops.swiglu.gradient import swiglu
from zoo.kernels.quantized import Matrix, parts


def project(
    backend: Backend,
    x: Tensor,
    weights: Sequence[Matrix],
    biases: Sequence[Tensor] | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> tuple[Tensor, ...]:
    if activation:
        out = swiglu(backend, *project(backend, x, weights, biases))
        return (out if residual is None else out + residual,)
    kernels, leaves = backend.backward("project"), [parts(weight)[0] for weight in weights]
    trained, has_biases = any(leaf.requires_grad for leaf in leaves), bool(biases)

    def forward(x: Tensor, residual: Tensor | None, *_: Tensor) -> Any:
        return backend.forward("project")(x, weights, biases, residual=residual), [x if trained else None, *leaves]

    def backward(step: Step) -> Gradients:
        x, grads, (of_x, of_residual, *of_rest) = step.kept[0], step.grads, step.wanted
        pulled = map(kernels.input_gradient, grads, weights)
        return (
            functools.reduce(Tensor.add_, pulled) if of_x else None,
            grads[0] if of_residual else None,
            *(kernels.weight_gradient(grad, x) if of_rest[i] else None for i, grad in enumerate(grads)),
            *(
                grad.sum(0, dtype=torch.float32) if of_rest[len(grads) + i] else None
                for i, grad in enumerate(grads if has_biases else ())
            ),
        )

    return node(forward, backward, x, residual, *leaves, *(biases or ()))

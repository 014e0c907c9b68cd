"""`grouped_project` and its gradients, registered with PyTorch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from zoo.errors import KernelError
from zoo.kernels.backends import backward_kernels, forward_kernel
from zoo.kernels.cpu.recording import on_host
from zoo.kernels.flat import as_list, flat_weights, matrices_from, weights_from
from zoo.kernels.layout import Matrices
from zoo.kernels.library import register
from zoo.kernels.op import Op
from zoo.kernels.ops.grouped_project import reference
from zoo.kernels.quantized import Matrix, as_stored, columns_of, in_stored_order
from zoo.kernels.rounding import for_backend


@register(fake=lambda grad, counts, values, scales, formats, depths: grad.new_empty(grad.shape[0], depths[0]))
def grouped_project_backward_input(
    backend: str,
    grad: Tensor,
    counts: Tensor,
    values: list[Tensor],
    scales: list[Tensor],
    formats: str,
    depths: list[int],
) -> Tensor:
    weights = matrices_from(weights_from(values, scales, formats, depths))
    return backward_kernels("grouped_project", backend).input_gradient(grad.contiguous(), weights, counts)


@register(fake=lambda grad, x, counts, dtype: grad.new_empty(counts.shape[0], grad.shape[1], x.shape[1], dtype=dtype))
def grouped_project_backward_weight(
    backend: str, grad: Tensor, x: Tensor, counts: Tensor, dtype: torch.dtype
) -> Tensor:
    return backward_kernels("grouped_project", backend).weight_gradient(grad.contiguous(), x, counts, dtype)


def _save(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.backend, x, counts, values, ctx.scales, ctx.formats, ctx.depths, _ = inputs
    ctx.save_for_backward(x if any(tensor.requires_grad for tensor in values) else None, counts, *values)


def _backward(ctx: Any, grad: Tensor) -> Any:
    x, counts, *values = ctx.saved_tensors
    grad_x = None
    if ctx.needs_input_grad[1]:
        grad_x = grouped_project_backward_input(ctx.backend, grad, counts, values, ctx.scales, ctx.formats, ctx.depths)
    grad_weights: list[Any] = [None] * len(values)
    if x is not None:
        stack = grouped_project_backward_weight(ctx.backend, grad, x, counts, values[0].dtype)
        grad_weights = [stack] if values[0].dim() == 3 else list(stack.unbind())
    return None, grad_x, None, grad_weights, [None] * len(ctx.scales), None, None, None


def _fake(x: Tensor, counts: Tensor, values: list[Tensor], *others: Any) -> Tensor:
    return x.new_empty(x.shape[0], values[0].shape[-2])


@register(fake=_fake, save=_save, backward=_backward)
def _grouped_project(
    backend: str, x: Tensor, counts: Tensor, values: list[Tensor], scales: list[Tensor], formats: str,
    depths: list[int], round_for_bits: int,
) -> Tensor:  # fmt: skip
    weights = matrices_from(weights_from(values, scales, formats, depths))
    return forward_kernel("grouped_project", backend)(x, weights, counts, **for_backend(backend, round_for_bits))


def differentiable(backend: str, x: Tensor, weights: Matrices, counts: Tensor, *, round_for_bits: int = 0) -> Tensor:
    """Passes on every matrix of a list, so that each gets a gradient."""
    matrices = as_list(weights)
    orders = [columns for columns in map(columns_of, matrices) if columns is not None]
    if orders:
        if len(orders) < len(matrices):
            raise KernelError("either all matrices have reordered columns, or none")
        by_group = torch.cat(orders).flatten(0, -2)
        x = in_stored_order(x, by_group.repeat_interleave(counts, 0, output_size=x.shape[0]))
    return _grouped_project(backend, x, counts, *flat_weights(list(map(as_stored, matrices))), round_for_bits)


def tuned(backend: str, x: Tensor, weights: Matrices, counts: Tensor, *, round_for_bits: int = 0) -> Tensor:
    if isinstance(weights, Matrix) or not x.is_cpu or not len(x) or torch.compiler.is_compiling():
        return differentiable(backend, x, weights, counts, round_for_bits=round_for_bits)
    return _with_matrices_in_use(backend, x, weights, counts, round_for_bits)


@on_host
def _with_matrices_in_use(
    backend: str, x: Tensor, weights: Sequence[Matrix], counts: Tensor, round_for_bits: int
) -> Tensor:
    """Of a list of hundreds, only those that have rows are looked up."""
    used = counts.nonzero()[:, 0].tolist() or [0]
    return differentiable(backend, x, [weights[index] for index in used], counts[used], round_for_bits=round_for_bits)


grouped_project = Op(reference.grouped_project, reference.check, tuned, differentiable)

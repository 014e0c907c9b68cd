"""`sparse_attention` and its gradient, registered with PyTorch.

The backward kernels form the attention weights P again from the log-sum-exp. With `mean` each query's dO . O:

    dS = P (dO V^T - mean)     dQ = dS K / sqrt(D)     dK = dS^T Q / sqrt(D)     dV = P^T dO
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from zoo.kernels.backends import backward_kernels, forward_kernel
from zoo.kernels.layout import Pages
from zoo.kernels.library import cast_like, empty_like, refuse_gradient, register
from zoo.kernels.op import Op
from zoo.kernels.ops.sparse_attention import reference


@register(fake=lambda q, keys, values, *others: empty_like(q, keys, values))
def _sparse_attention_backward(
    backend: str, q: Tensor, keys: Tensor, values: Tensor, slots: Tensor, lse: Tensor, grad: Tensor, mean: Tensor
) -> list[Tensor]:
    tensors = (tensor.contiguous() for tensor in (q, keys, values, slots, lse, grad, mean))
    return cast_like(backward_kernels("sparse_attention", backend).gradients(*tensors), q, keys, values)


def _save(ctx: Any, inputs: Any, output: Sequence[Tensor]) -> None:
    ctx.backend, *tensors = inputs
    ctx.save_for_backward(*tensors, *output)


def _backward(ctx: Any, grad: Tensor, grad_lse: Tensor) -> Any:
    q, keys, values, slots, out, lse = ctx.saved_tensors
    if keys.dtype == torch.int8:
        refuse_gradient("sparse_attention", "with pages of int8")
    mean = (grad.float() * out).sum(2) - grad_lse
    return None, *_sparse_attention_backward(ctx.backend, q, keys, values, slots, lse, grad, mean), None


def _empty_results(q: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)


@register(fake=_empty_results, save=_save, backward=_backward)
def _sparse_attention(backend: str, q: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exp of each query's scores."""
    out, lse = _empty_results(q)
    forward_kernel("sparse_attention", backend)(q.contiguous(), Pages(keys, values), slots.contiguous(), out, lse)
    return out, lse


def tuned(backend: str, q: Tensor, pages: Pages, slots: Tensor) -> Tensor:
    return _sparse_attention(backend, q, pages.keys, pages.values, slots)[0]


sparse_attention = Op(reference.sparse_attention, reference.check, tuned)

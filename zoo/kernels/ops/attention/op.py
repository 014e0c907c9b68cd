"""`attention` and its gradient, registered with PyTorch.

The backward kernels form the attention weights P again from the log-sum-exp. With `mean` each query's dO . O - dlse:

    dS = P (dO V^T - mean)     dQ = dS K / sqrt(D)     dK = dS^T Q / sqrt(D)     dV = P^T dO
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from zoo.kernels.backends import backward_kernels, forward_kernel
from zoo.kernels.flat import flat_segments, flat_tree, segments_from, tree_from
from zoo.kernels.layout import Segments
from zoo.kernels.library import cast_like, empty_like, register
from zoo.kernels.op import Op
from zoo.kernels.ops.attention import reference


@register(fake=lambda q, k, v, *others: empty_like(q, k, v))
def _attention_backward(
    backend: str, q: Tensor, k: Tensor, v: Tensor, lse: Tensor, grad: Tensor, mean: Tensor,
    starts: Tensor, parents: Tensor, longest: int, has_parents: bool,
    breadth_first: Tensor | None, depth_first: Tensor | None, subtrees: Tensor | None, generation_sizes: list[int],
    causal: bool,
) -> list[Tensor]:  # fmt: skip
    tensors = (tensor.contiguous() for tensor in (q, k, v, lse, grad, mean))
    tree = tree_from(breadth_first, depth_first, subtrees, generation_sizes)
    segments = segments_from(q, starts, parents, longest, has_parents, tree=tree)
    return cast_like(backward_kernels("attention", backend).gradients(*tensors, segments, causal), q, k, v)


def _save(ctx: Any, inputs: Any, output: Sequence[Tensor]) -> None:
    ctx.backend, q, k, v, starts, parents, ctx.longest, ctx.has_parents, *tree, ctx.sizes, ctx.causal, _ = inputs
    ctx.save_for_backward(q, k, v, *output, starts, parents, *tree)


def _backward(ctx: Any, grad: Tensor, grad_lse: Tensor) -> Any:
    q, k, v, out, lse, starts, parents, *tree = ctx.saved_tensors
    mean = (grad.float() * out).sum(2) - grad_lse
    layout = starts, parents, ctx.longest, ctx.has_parents, *tree, ctx.sizes
    gradients = _attention_backward(ctx.backend, q, k, v, lse, grad, mean, *layout, ctx.causal)
    return None, *gradients, *[None] * 10


def _fake(q: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    needs_lse = others[-1]
    return q.new_empty(q.shape), q.new_empty(q.shape[:2] if needs_lse else 0, dtype=torch.float32)


@register(fake=_fake, save=_save, backward=_backward)
def _attention(
    backend: str, q: Tensor, k: Tensor, v: Tensor,
    starts: Tensor, parents: Tensor, longest: int, has_parents: bool,
    breadth_first: Tensor | None, depth_first: Tensor | None, subtrees: Tensor | None, generation_sizes: list[int],
    causal: bool, needs_lse: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The output, and the log-sum-exp of each query's scores, which is empty unless it is needed.

    The forward kernels follow the parents alone. The tree is kept for the backward ones.
    """
    segments = segments_from(q, starts, parents, longest, has_parents)
    lse = q.new_empty(q.shape[:2] if needs_lse else 0, dtype=torch.float32)
    return forward_kernel("attention", backend)(q, k, v, segments, causal=causal, lse=lse if needs_lse else None), lse


def tuned(
    backend: str, q: Tensor, k: Tensor, v: Tensor, segments: Segments, *, causal: bool = True, lse: Tensor | None = None
) -> Tensor:
    has_gradient = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    needs_lse = has_gradient or lse is not None
    out, computed_lse = _attention(
        backend, q, k, v, *flat_segments(segments), *flat_tree(segments), bool(causal), needs_lse
    )
    if lse is not None:
        lse.copy_(computed_lse)
    return out


attention = Op(reference.attention, reference.check, tuned)

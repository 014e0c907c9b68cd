"""`route` and its gradient, registered with PyTorch.

With c = sum(shares * dshares), a chosen logit gets share * dshare, and every logit loses c times its probability.
After renormalisation that probability is the share, which is 0 for the experts that were not chosen.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from zoo.kernels.backends import backward_kernels, forward_kernel
from zoo.kernels.library import register
from zoo.kernels.op import Op
from zoo.kernels.ops.route import reference


@register(fake=lambda logits, *others: logits.new_empty(logits.shape))
def _route_backward(
    backend: str, logits: Tensor, shares: Tensor, chosen: Tensor, grad: Tensor, renormalize: bool
) -> Tensor:
    kernels = backward_kernels("route", backend)
    return kernels.gradient(logits, shares, chosen, grad.contiguous(), renormalize).to(logits.dtype)


def _save(ctx: Any, inputs: Any, output: Sequence[Tensor]) -> None:
    ctx.backend, logits, _, ctx.renormalize = inputs
    ctx.save_for_backward(logits, *output)


def _backward(ctx: Any, grad_shares: Tensor, grad_chosen: Tensor) -> Any:
    return None, _route_backward(ctx.backend, *ctx.saved_tensors, grad_shares, ctx.renormalize), None, None


def _fake(logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    shape = logits.shape[0], top_k
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int32)


@register(fake=_fake, save=_save, backward=_backward)
def _route(backend: str, logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    return forward_kernel("route", backend)(logits, top_k, renormalize=renormalize)


def tuned(backend: str, logits: Tensor, top_k: int, *, renormalize: bool = True) -> tuple[Tensor, Tensor]:
    return _route(backend, logits, top_k, bool(renormalize))


route = Op(reference.route, reference.check, tuned)

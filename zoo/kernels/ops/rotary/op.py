"""`rotary` and its gradient, registered with PyTorch.

For a gradient the norms run apart from the rotation, whose gradient is the rotation the other way.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from zoo.kernels.backends import forward_kernel
from zoo.kernels.layout import Pages
from zoo.kernels.library import refuse_gradient, register
from zoo.kernels.op import Op
from zoo.kernels.ops.rms_norm import op as rms_norm
from zoo.kernels.ops.rotary import reference


def _save(ctx: Any, inputs: Any, output: Sequence[Tensor]) -> None:
    ctx.backend, _, _, cos, sin = inputs
    ctx.save_for_backward(cos, sin)


def _backward(ctx: Any, grad_q: Tensor, grad_k: Tensor) -> Any:
    cos, sin = ctx.saved_tensors
    return None, *_rotate(ctx.backend, grad_q, grad_k, cos, -sin), None, None


def _fake(q: Tensor, k: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape)


@register(fake=_fake, save=_save, backward=_backward)
def _rotate(backend: str, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return forward_kernel("rotary", backend)(q, k, cos, sin)


@register(fake=_fake, mutates=("keys", "values"))
def _rotary(
    backend: str, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor,
    q_weight: Tensor | None, k_weight: Tensor | None, eps: float, zero_centered: bool,
    v: Tensor | None, keys: Tensor | None, values: Tensor | None, slots: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    pages = None if keys is None or values is None else Pages(keys, values)
    return forward_kernel("rotary", backend)(
        q, k, cos, sin,
        q_weight=q_weight, k_weight=k_weight, eps=eps, zero_centered=zero_centered, v=v, pages=pages, slots=slots,
    )  # fmt: skip


def tuned(
    backend: str, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor,
    *, q_weight: Tensor | None = None, k_weight: Tensor | None = None, eps: float = 1e-6, zero_centered: bool = False,
    v: Tensor | None = None, pages: Pages | None = None, slots: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    keys, values = (pages.keys, pages.values) if pages else (None, None)
    return _rotary(backend, q, k, cos, sin, q_weight, k_weight, float(eps), bool(zero_centered), v, keys, values, slots)


def differentiable(
    backend: str, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor,
    *, q_weight: Tensor | None = None, k_weight: Tensor | None = None, eps: float = 1e-6, zero_centered: bool = False,
    v: Tensor | None = None, pages: Pages | None = None, slots: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    if pages is not None or cos.requires_grad or sin.requires_grad:
        refuse_gradient("rotary", "through pages, or of the angles")
    if q_weight is not None and k_weight is not None:
        q = rms_norm.tuned(backend, q.flatten(0, 1), q_weight, eps, zero_centered=zero_centered).view(q.shape)
        k = rms_norm.tuned(backend, k.flatten(0, 1), k_weight, eps, zero_centered=zero_centered).view(k.shape)
    return _rotate(backend, q, k, cos, sin)


rotary = Op(reference.rotary, reference.check, tuned, differentiable)

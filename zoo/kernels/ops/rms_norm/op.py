"""`rms_norm` and its gradient, registered with PyTorch."""

from typing import Any

from torch import Tensor

from zoo.kernels.backends import backward_kernels, forward_kernel
from zoo.kernels.library import cast_like, empty_like, register
from zoo.kernels.op import Op
from zoo.kernels.ops.rms_norm import reference


@register(fake=lambda x, weight, gate, *others: empty_like(x, weight, gate))
def _rms_norm_backward(
    backend: str, x: Tensor, weight: Tensor, gate: Tensor | None, grad: Tensor, eps: float, zero_centered: bool
) -> list[Tensor]:
    gradients = backward_kernels("rms_norm", backend).gradients(x, weight, gate, grad.contiguous(), eps, zero_centered)
    return cast_like(gradients, x, weight, gate)


def _save(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.backend, x, weight, gate, ctx.eps, ctx.zero_centered = inputs
    ctx.save_for_backward(x, weight, gate)


def _backward(ctx: Any, grad: Tensor) -> Any:
    grad_x, grad_weight, *grad_gate = _rms_norm_backward(
        ctx.backend, *ctx.saved_tensors, grad, ctx.eps, ctx.zero_centered
    )
    return None, grad_x, grad_weight, grad_gate[0] if grad_gate else None, None, None


@register(fake=lambda x, *others: x.new_empty(x.shape), save=_save, backward=_backward)
def _rms_norm(backend: str, x: Tensor, weight: Tensor, gate: Tensor | None, eps: float, zero_centered: bool) -> Tensor:
    return forward_kernel("rms_norm", backend)(x, weight, eps, zero_centered=zero_centered, gate=gate)


def tuned(
    backend: str, x: Tensor, weight: Tensor, eps: float, *, zero_centered: bool = False, gate: Tensor | None = None
) -> Tensor:
    return _rms_norm(backend, x, weight, gate, float(eps), bool(zero_centered))


rms_norm = Op(reference.rms_norm, reference.check, tuned)

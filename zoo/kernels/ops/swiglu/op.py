"""`swiglu` and its gradient, registered with PyTorch."""

from typing import Any

from torch import Tensor

from zoo.kernels.backends import backward_kernels, forward_kernel
from zoo.kernels.library import empty_like, register
from zoo.kernels.op import Op
from zoo.kernels.ops.swiglu import reference


@register(fake=lambda gate, up, grad: empty_like(gate, up))
def _swiglu_backward(backend: str, gate: Tensor, up: Tensor, grad: Tensor) -> list[Tensor]:
    return list(backward_kernels("swiglu", backend).gradients(gate, up, grad.contiguous()))


def _save(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.backend, gate, up = inputs
    ctx.save_for_backward(gate, up)


def _backward(ctx: Any, grad: Tensor) -> Any:
    return None, *_swiglu_backward(ctx.backend, *ctx.saved_tensors, grad)


@register(fake=lambda gate, up: gate.new_empty(gate.shape), save=_save, backward=_backward)
def _swiglu(backend: str, gate: Tensor, up: Tensor) -> Tensor:
    return forward_kernel("swiglu", backend)(gate, up)


def tuned(backend: str, gate: Tensor, up: Tensor) -> Tensor:
    return _swiglu(backend, gate, up)


swiglu = Op(reference.swiglu, reference.check, tuned)

"""`output_gate` and its gradient, registered with PyTorch."""

from typing import Any

from torch import Tensor

from zoo.kernels.backends import backward_kernels, forward_kernel
from zoo.kernels.library import empty_like, register
from zoo.kernels.op import Op
from zoo.kernels.ops.output_gate import reference


@register(fake=lambda x, gate, grad: empty_like(x, gate))
def _output_gate_backward(backend: str, x: Tensor, gate: Tensor, grad: Tensor) -> list[Tensor]:
    return list(backward_kernels("output_gate", backend).gradients(x, gate, grad.contiguous()))


def _save(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.backend, x, gate = inputs
    ctx.save_for_backward(x, gate)


def _backward(ctx: Any, grad: Tensor) -> Any:
    return None, *_output_gate_backward(ctx.backend, *ctx.saved_tensors, grad)


@register(fake=lambda x, gate: x.new_empty(x.shape), save=_save, backward=_backward)
def _output_gate(backend: str, x: Tensor, gate: Tensor) -> Tensor:
    return forward_kernel("output_gate", backend)(x, gate)


def tuned(backend: str, x: Tensor, gate: Tensor) -> Tensor:
    return _output_gate(backend, x, gate)


output_gate = Op(reference.output_gate, reference.check, tuned)

"""`stream_norm` and its gradient, registered with PyTorch. For one stream x of one token:

forward:   rstd = 1 / sqrt(mean(x^2) + eps)     x_hat = x * rstd     out = x_hat * (1 + weight) * scale
backward:  dx_hat = dout * (1 + weight) * scale     dx = rstd * (dx_hat - x_hat * mean(dx_hat * x_hat))
           dweight = sum over tokens of dout * x_hat * scale
"""

from typing import Any

from torch import Tensor

from zoo.kernels.backends import backward_kernels, forward_kernel
from zoo.kernels.library import cast_like, empty_like, register
from zoo.kernels.op import Op
from zoo.kernels.ops.stream_norm import reference


@register(fake=lambda streams, weight, *others: empty_like(streams, weight))
def _stream_norm_backward(
    backend: str, streams: Tensor, weight: Tensor, grad: Tensor, eps: float, scale: float
) -> list[Tensor]:
    tensors = (tensor.contiguous() for tensor in (streams, weight, grad))
    return cast_like(backward_kernels("stream_norm", backend).gradients(*tensors, eps, scale), streams, weight)


def _save(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.backend, streams, weight, *ctx.settings = inputs
    ctx.save_for_backward(streams, weight)


def _backward(ctx: Any, grad: Tensor) -> Any:
    return None, *_stream_norm_backward(ctx.backend, *ctx.saved_tensors, grad, *ctx.settings), None, None


@register(fake=lambda streams, *others: streams.new_empty(streams.shape), save=_save, backward=_backward)
def _stream_norm(backend: str, streams: Tensor, weight: Tensor, eps: float, scale: float) -> Tensor:
    return forward_kernel("stream_norm", backend)(streams.contiguous(), weight.contiguous(), eps, scale)


def tuned(backend: str, streams: Tensor, weight: Tensor, eps: float, *, scale: float = 1.0) -> Tensor:
    return _stream_norm(backend, streams, weight, float(eps), float(scale))


stream_norm = Op(reference.stream_norm, reference.check, tuned)

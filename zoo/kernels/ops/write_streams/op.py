"""`write_streams` and its gradient, registered with PyTorch. With s = sigmoid(gates):

dstreams = dout     dx = the sum over streams of 2 s dout     dgates = 2 s (1 - s) (dout . x)
"""

from typing import Any

from torch import Tensor

from zoo.kernels.backends import backward_kernels, forward_kernel
from zoo.kernels.library import empty_like, register
from zoo.kernels.op import Op
from zoo.kernels.ops.write_streams import reference


@register(fake=lambda x, gates, grad: empty_like(x, gates))
def _write_streams_backward(backend: str, x: Tensor, gates: Tensor, grad: Tensor) -> list[Tensor]:
    tensors = (tensor.contiguous() for tensor in (x, gates, grad))
    return list(backward_kernels("write_streams", backend).gradients(*tensors))


def _save(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.backend, _, x, gates = inputs
    ctx.save_for_backward(x, gates)


def _backward(ctx: Any, grad: Tensor) -> Any:
    return None, grad, *_write_streams_backward(ctx.backend, *ctx.saved_tensors, grad)


@register(fake=lambda streams, x, gates: streams.new_empty(streams.shape), save=_save, backward=_backward)
def _write_streams(backend: str, streams: Tensor, x: Tensor, gates: Tensor) -> Tensor:
    return forward_kernel("write_streams", backend)(streams.contiguous(), x.contiguous(), gates.contiguous())


def tuned(backend: str, streams: Tensor, x: Tensor, gates: Tensor) -> Tensor:
    return _write_streams(backend, streams, x, gates)


write_streams = Op(reference.write_streams, reference.check, tuned)

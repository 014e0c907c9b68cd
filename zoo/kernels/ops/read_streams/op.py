"""`read_streams` and its gradient, registered with PyTorch. With s = sigmoid(gates):

dstreams = dout * s     dgates = dstreams * (1 - s) * streams
"""

from typing import Any

from torch import Tensor

from zoo.kernels.backends import backward_kernels, forward_kernel
from zoo.kernels.library import empty_like, register
from zoo.kernels.op import Op
from zoo.kernels.ops.read_streams import reference


@register(fake=lambda streams, gates, grad: empty_like(streams, gates))
def _read_streams_backward(backend: str, streams: Tensor, gates: Tensor, grad: Tensor) -> list[Tensor]:
    tensors = (tensor.contiguous() for tensor in (streams, gates, grad))
    return list(backward_kernels("read_streams", backend).gradients(*tensors))


def _save(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.backend, *tensors = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, grad: Tensor) -> Any:
    return None, *_read_streams_backward(ctx.backend, *ctx.saved_tensors, grad)


@register(fake=lambda streams, gates: streams.new_empty(streams.shape[::2]), save=_save, backward=_backward)
def _read_streams(backend: str, streams: Tensor, gates: Tensor) -> Tensor:
    return forward_kernel("read_streams", backend)(streams.contiguous(), gates.contiguous())


def tuned(backend: str, streams: Tensor, gates: Tensor) -> Tensor:
    return _read_streams(backend, streams, gates)


read_streams = Op(reference.read_streams, reference.check, tuned)

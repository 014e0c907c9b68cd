from torch import Tensor

from zoo.kernels.autograd import Backend, simple_node


def rms_norm(
    backend: Backend, x: Tensor, weight: Tensor, eps: float, *, zero_centered: bool = False, gate: Tensor | None = None
) -> Tensor:
    forward, backward = backend.forward("rms_norm"), backend.backward("rms_norm").gradients
    return simple_node(
        lambda x, weight, gate: forward(x, weight, eps, zero_centered=zero_centered, gate=gate),
        lambda *tensors: backward(*tensors, float(eps), bool(zero_centered)),
        x, weight, gate,
    )  # fmt: skip

from torch import Tensor

from zoo.kernels.autograd import Backend, simple_node


def swiglu(backend: Backend, gate: Tensor, up: Tensor) -> Tensor:
    return simple_node(backend.forward("swiglu"), backend.backward("swiglu").gradients, gate, up)

from torch import Tensor

from zoo.kernels.autograd import Backend, simple_node


def output_gate(backend: Backend, x: Tensor, gate: Tensor) -> Tensor:
    return simple_node(backend.forward("output_gate"), backend.backward("output_gate").gradients, x, gate)

"""out = x * sigmoid(gate), where all three are [T, heads, D]. One program owns one token."""

from torch import Tensor

from zoo.kernels.cpu.launch import kernel
from zoo.kernels.cpu.simd import LANES, Pointer, load, sigmoid, store
from zoo.kernels.layout import unit_stride


@kernel
def _gate(
    token: int, x: Pointer, gate: Pointer, out: Pointer, stride: int, head_stride: int, heads: int, dim: int
) -> None:
    for head in range(heads):
        for d in range(0, dim, LANES):
            offset = (token * heads + head) * dim + d
            sigmoid_gate = sigmoid(load(gate, token * stride + head * head_stride + d, dim - d))
            store(out, offset, load(x, offset, dim - d) * sigmoid_gate, dim - d)


def output_gate(x: Tensor, gate: Tensor) -> Tensor:
    tokens, heads, dim = x.shape
    out = x.new_empty(x.shape)
    gate = unit_stride(gate)
    _gate[tokens](x.contiguous(), gate, out, gate.stride(0), gate.stride(1), heads, dim)
    return out

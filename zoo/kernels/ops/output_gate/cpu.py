"""out = x * sigmoid(gate), all of [T, heads, D]. One program owns one token."""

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
            place, share = (
                (token * heads + head) * dim + d,
                sigmoid(load(gate, token * stride + head * head_stride + d, dim - d)),
            )
            store(out, place, load(x, place, dim - d) * share, dim - d)


def output_gate(x: Tensor, gate: Tensor) -> Tensor:
    out, gate = x.new_empty(x.shape), unit_stride(gate)
    _gate[x.shape[0]](x.contiguous(), gate, out, gate.stride(0), gate.stride(1), *x.shape[1:])
    return out

"""out = silu(gate) * up, where all three are [T, I]. One program owns one row."""

from torch import Tensor

from zoo.kernels.cpu.launch import kernel
from zoo.kernels.cpu.simd import LANES, Pointer, gate_values, load, store
from zoo.kernels.layout import unit_stride


@kernel
def _swiglu(row: int, gate: Pointer, up: Pointer, out: Pointer, gate_stride: int, up_stride: int, width: int) -> None:
    for i in range(0, width, LANES):
        remaining = width - i
        value = gate_values(load(gate, row * gate_stride + i, remaining), load(up, row * up_stride + i, remaining))
        store(out, row * width + i, value, remaining)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    gate, up = unit_stride(gate), unit_stride(up)
    rows, width = gate.shape
    out = gate.new_empty(rows, width)
    _swiglu[rows](gate, up, out, gate.stride(0), up.stride(0), width)
    return out

from torch import Tensor

from zoo.kernels.contract import expect


def output_gate(x: Tensor, gate: Tensor) -> Tensor:
    """x * sigmoid(gate), computed in fp32: the gate on the output of Qwen3.5's attention.

    x, gate: [T, heads, D]. The gate's heads may lie apart, as they do between the queries. Returns [T, heads, D].
    """
    return (x.float() * gate.float().sigmoid()).to(x.dtype)


def check(x: Tensor, gate: Tensor) -> None:
    expect("x", x, None, None, None)
    expect("gate", gate, *x.shape, dtype=x.dtype)

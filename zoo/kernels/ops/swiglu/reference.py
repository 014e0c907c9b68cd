import torch.nn.functional as F
from torch import Tensor

from zoo.kernels.contract import expect


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) * up, computed in fp32.

    gate, up: [T, I]. Returns [T, I] in their dtype.
    """
    return (F.silu(gate.float()) * up.float()).to(gate.dtype)


def check(gate: Tensor, up: Tensor) -> None:
    expect("gate", gate, None, None)
    expect("up", up, *gate.shape, dtype=gate.dtype)

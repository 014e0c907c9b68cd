import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.kernels.contract import expect


def rms_norm(
    x: Tensor, weight: Tensor, eps: float, *, zero_centered: bool = False, gate: Tensor | None = None
) -> Tensor:
    """x / sqrt(mean(x^2) + eps) * weight over the last axis, computed in fp32.

    x: [T, H]; weight: [H]. Returns [T, H] in x's dtype.
    `zero_centered` uses 1 + weight. `gate` [T, H] multiplies the result by silu(gate).
    """
    wide = x.float()
    out = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * (weight.float() + zero_centered)
    return (out if gate is None else out * F.silu(gate.float())).to(x.dtype)


def check(x: Tensor, weight: Tensor, eps: float, *, zero_centered: bool = False, gate: Tensor | None = None) -> None:
    expect("x", x, None, None)
    expect("weight", weight, x.shape[1])
    expect("gate", gate, *x.shape, dtype=x.dtype)

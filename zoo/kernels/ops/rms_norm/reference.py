import torch
from torch import Tensor

from zoo.kernels.contract import expect


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """x / sqrt(mean(x^2) + eps) * weight over the last axis, computed in fp32.

    x: [T, H]; weight: [H]. Returns [T, H] in x's dtype.
    """
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight.float()).to(x.dtype)


def check(x: Tensor, weight: Tensor, eps: float) -> None:
    expect("x", x, None, None)
    expect("weight", weight, x.shape[1])

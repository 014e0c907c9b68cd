"""dx = dy @ weight and dweight = dy.T @ x for each group. The second is a plain fp32 GEMM."""

import torch
from torch import Tensor

from zoo.kernels.cpu.launch import fp32
from zoo.kernels.cpu.product_backward import input_gradient

__all__ = ["input_gradient", "weight_gradient"]


def weight_gradient(grad: Tensor, x: Tensor, counts: Tensor, dtype: torch.dtype) -> Tensor:
    out, sizes = grad.new_zeros(len(counts), grad.shape[1], x.shape[1], dtype=dtype), counts.tolist()
    for target, grads, inputs in zip(out, grad.split(sizes), x.split(sizes), strict=True):
        if len(grads):
            target.copy_(fp32(grads).T @ fp32(inputs))
    return out

"""The gradients of x @ weight.T. That of x is the grouped kernel's with one group, which reads the weight in place."""

import torch
from torch import Tensor

from zoo.kernels.cpu import product_backward as grouped
from zoo.kernels.cpu.launch import fp32
from zoo.kernels.quantized import Matrix, as_stack


def input_gradient(grad: Tensor, weight: Matrix) -> Tensor:
    return grouped.input_gradient(grad, as_stack(weight), torch.tensor([len(grad)], device="cpu"))


def weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    return fp32(grad).T @ fp32(x)

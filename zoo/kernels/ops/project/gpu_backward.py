"""The gradients of x @ weight.T: large GEMMs for the vendor's library, unless the weight is quantised."""

import torch
from torch import Tensor

from zoo.kernels.gpu import product_backward as grouped
from zoo.kernels.quantized import Matrix, as_stack


def input_gradient(grad: Tensor, weight: Matrix) -> Tensor:
    if isinstance(weight, Tensor):
        return grad @ weight.to(grad.dtype)
    return grouped.input_gradient(grad, as_stack(weight), grad.new_full((1,), grad.shape[0], dtype=torch.int32))


def weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    return grad.T @ x

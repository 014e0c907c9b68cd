"""The gradients of x @ weight.T: large GEMMs for the vendor's library. If the weight is quantised, zoo competes."""

import torch
from torch import Tensor

from zoo.devices import dtype_name
from zoo.kernels.gpu import product_backward as grouped
from zoo.kernels.gpu.matrix import widen
from zoo.kernels.gpu.tuning import run_fastest
from zoo.kernels.ops.project.gpu import LIBRARY, MOST_WIDENED
from zoo.kernels.quantized import Matrix, as_stack, contiguous


def input_gradient(grad: Tensor, weight: Matrix) -> Tensor:
    if isinstance(weight, Tensor):
        return grad @ weight.to(grad.dtype)

    def run(way: str) -> Tensor:
        if way == LIBRARY:
            return grad @ widen(contiguous(weight), grad.dtype)
        return grouped.input_gradient(grad, as_stack(weight), grad.new_full((1,), grad.shape[0], dtype=torch.int32))

    width, depth = weight.shape
    ways = ["zoo's kernel", *[LIBRARY] * (width * depth <= MOST_WIDENED)]
    shape = f"{width} x {depth} {weight.format} by {dtype_name(grad.dtype)}, {grouped.describe_share(grad.shape[0], 1)}"
    return run_fastest("project backward", shape, grad.device, ways, run)


def weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    return grad.T @ x

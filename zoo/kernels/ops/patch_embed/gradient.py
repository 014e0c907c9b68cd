from typing import Any

import torch
from torch import Tensor

from zoo.kernels.autograd import Backend, Gradients, Step, node


def patch_embed(backend: Backend, patches: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    kernels = backend.backward("grouped_project")

    def forward(patches: Tensor, weight: Tensor, bias: Tensor) -> Any:
        return [backend.forward("patch_embed")(patches, weight, bias)], [patches, weight]

    def backward(step: Step) -> Gradients:
        (patches, weight), (grad,) = step.kept, step.grads
        counts = grad.new_full((1,), grad.shape[0], dtype=torch.int32)
        return (
            kernels.input_gradient(grad, weight.flatten(1).contiguous()[None], counts) if step.wanted[0] else None,
            kernels.weight_gradient(grad, patches, counts, weight.dtype).view(weight.shape) if step.wanted[1] else None,
            grad.sum(0, dtype=torch.float32),
        )

    return node(forward, backward, patches, weight, bias)[0]

"""`patch_embed`, registered with PyTorch. Its gradients are those of a grouped product with one group."""

from typing import Any

import torch
from torch import Tensor

from zoo.kernels.backends import forward_kernel
from zoo.kernels.flat import flat_weights
from zoo.kernels.library import register
from zoo.kernels.op import Op
from zoo.kernels.ops.grouped_project.op import grouped_project_backward_input, grouped_project_backward_weight
from zoo.kernels.ops.patch_embed import reference


def _save(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.backend, patches, weight, _ = inputs
    ctx.save_for_backward(patches, weight)


def _backward(ctx: Any, grad: Tensor) -> Any:
    patches, weight = ctx.saved_tensors
    counts = grad.new_full((1,), grad.shape[0], dtype=torch.int32)
    grad_patches = grad_weight = None
    if ctx.needs_input_grad[1]:
        stack = weight.flatten(1).contiguous()[None]
        grad_patches = grouped_project_backward_input(ctx.backend, grad, counts, *flat_weights([stack]))
    if ctx.needs_input_grad[2]:
        grad_weight = grouped_project_backward_weight(ctx.backend, grad, patches, counts, weight.dtype).view(
            weight.shape
        )
    return None, grad_patches, grad_weight, grad.sum(0, dtype=torch.float32)


def _fake(patches: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return patches.new_empty(patches.shape[0], weight.shape[0])


@register(fake=_fake, save=_save, backward=_backward)
def _patch_embed(backend: str, patches: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return forward_kernel("patch_embed", backend)(patches, weight, bias)


def tuned(backend: str, patches: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return _patch_embed(backend, patches, weight, bias)


patch_embed = Op(reference.patch_embed, reference.check, tuned)

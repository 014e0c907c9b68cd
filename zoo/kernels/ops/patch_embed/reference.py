import torch.nn.functional as F
from torch import Tensor

from zoo.kernels.contract import expect


def patch_embed(patches: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Embed flattened patches. A convolution whose stride is its kernel size is exactly this one matrix product.

    patches: [N, channels * frames * P * P]; weight: [H, channels, frames, P, P], as published; bias: [H].
    Returns [N, H] in the patches' dtype.
    """
    return F.linear(patches, weight.flatten(1).to(patches.dtype), bias.to(patches.dtype))


def check(patches: Tensor, weight: Tensor, bias: Tensor) -> None:
    expect("weight", weight, None, None, None, None, None)
    expect("patches", patches, None, weight.shape[1:].numel())
    expect("bias", bias, weight.shape[0])

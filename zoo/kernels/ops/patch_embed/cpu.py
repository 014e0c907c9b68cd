"""out = patches @ weight.flatten(1).T + bias: the projection kernel, which already has the bias in its epilogue."""

from torch import Tensor

from zoo.kernels.ops.project.cpu import project


def patch_embed(patches: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return project(patches, [weight.flatten(1)], [bias])[0]

"""out [N, H] = patches @ weight.T + bias, for patches [N, K] and the weight flattened to [H, K]: a projection."""

from torch import Tensor

from zoo.kernels.ops.project.gpu import project


def patch_embed(patches: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return project(patches, [weight.flatten(1)], [bias])[0]

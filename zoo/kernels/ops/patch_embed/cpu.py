"""out [N, H] = patches [N, K] @ weight.flatten(1).T + bias.

This needs no kernel of its own, because that of `project` already adds a bias in its epilogue.
"""

from torch import Tensor

from zoo.kernels.ops.project.cpu import project


def patch_embed(patches: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return project(patches, [weight.flatten(1)], [bias])[0]

"""The vision tower's first convolution as zoo's matrix product.

The `Conv3d` is patched, and not the layer around it, so an adapter that wraps the convolution still adds its term.
"""

from typing import Any

from torch import Tensor, nn

from zoo import kernels
from zoo.errors import KernelError, UnsupportedError
from zoo.integrations.transformers.forwards import Site, autocast_input, unpatched_type


def convolutions(name: str, embedding: Any) -> list[tuple[str, nn.Module]]:
    """The layer's convolution and peft's copies of it, with their paths. An adapter's factors have other shapes."""
    patch_shape = embedding.in_channels, embedding.temporal_patch_size, embedding.patch_size, embedding.patch_size
    found = [
        (path, module)
        for path, module in embedding.named_modules(prefix=name)
        if unpatched_type(module) is nn.Conv3d and module.weight.shape == (embedding.embed_dim, *patch_shape)
    ]
    if not found:
        raise UnsupportedError(f"zoo cannot patch {name}.proj, because it does not know {embedding.proj}")
    return found


def forward(convolution: Any, site: Site, input: Tensor) -> Tensor:
    """[N, channels, frames, P, P] to [N, H, 1, 1, 1]."""
    weight = convolution.weight
    if input.shape[1:] != weight.shape[1:]:
        raise KernelError(f"{site.name} takes patches of shape {list(weight.shape[1:])}, not {list(input.shape[1:])}")
    bias = weight.new_zeros(len(weight)) if convolution.bias is None else convolution.bias
    embeddings = kernels.patch_embed.using(site.backend)(autocast_input(input).flatten(1), weight, bias)
    return embeddings[..., None, None, None]

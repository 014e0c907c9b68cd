"""Causal attention from projected heads, with or without a cache."""

from functools import partial

from torch import Tensor

from zoo.kernels.table import Kernels
from zoo.models.batch import Batch
from zoo.models.layers.rope import Rope
from zoo.models.layers.weights import RMSNorm, untouched


def attend(
    q: Tensor, k: Tensor, v: Tensor, norms: tuple[RMSNorm, RMSNorm] | None,
    rope: Rope, batch: Batch, index: int, kernels: Kernels,
) -> Tensor:  # fmt: skip
    """Normalise and rotate q [T, heads, D] and k, store k and v as layer `index` if the batch has a cache, attend."""
    if norms and not (all(map(untouched, norms)) and norms[0].weight.dtype == norms[1].weight.dtype):
        # The rotary kernel would apply them without calling them, and takes both in one dtype.
        q, k = (norm(x.flatten(0, 1)).view(x.shape) for norm, x in zip(norms, (q, k), strict=True))
        norms = None
    rotary = kernels.rotary
    if norms:
        q_norm, k_norm = norms
        rotary = partial(
            rotary, q_weight=q_norm.weight, k_weight=k_norm.weight, eps=q_norm.eps, zero_centered=q_norm.zero_centered
        )
    if batch.stored is None:
        q, k = rotary(q, k, *batch.angles(rope))
        return kernels.attention(q, k, v, batch.segments)
    pages = batch.stored.pages[index]
    q, _ = rotary(q, k, *batch.angles(rope), v=v, pages=pages, slots=batch.stored.slots)
    return kernels.paged_attention(q, pages, batch.stored.table, batch.segments)

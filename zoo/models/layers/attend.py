"""Causal attention from projected heads, with or without a cache."""

from torch import Tensor

from zoo.kernels.table import Kernels
from zoo.models.batch import Batch
from zoo.models.layers.rope import Rope
from zoo.models.layers.weights import RMSNorm, hooked


def attend(
    q: Tensor, k: Tensor, v: Tensor, norms: tuple[RMSNorm, RMSNorm] | None,
    rope: Rope, batch: Batch, index: int, kernels: Kernels,
) -> Tensor:  # fmt: skip
    """Normalise and rotate q [T, heads, D] and k, store k and v as layer `index` if the batch has a cache, attend."""
    if norms and any(map(hooked, norms)):  # The rotary kernel would apply them without calling them.
        q, k = (norm(x.flatten(0, 1)).view(x.shape) for norm, x in zip(norms, (q, k), strict=True))
        norms = None
    q_weight, k_weight, eps = (norms[0].weight, norms[1].weight, norms[0].eps) if norms else (None, None, 0.0)
    cos, sin = batch.angles(rope)
    if batch.stored is None:
        q, k = kernels.rotary(q, k, cos, sin, q_weight=q_weight, k_weight=k_weight, eps=eps)
        return kernels.attention(q, k, v, batch.segments)
    pages, slots = batch.stored.layers[index], batch.stored.slots
    q, _ = kernels.rotary(q, k, cos, sin, q_weight=q_weight, k_weight=k_weight, eps=eps, v=v, pages=pages, slots=slots)
    return kernels.paged_attention(q, pages, batch.stored.table, batch.segments)

"""Causal attention from projected heads, with or without a cache."""

import math
from functools import partial

import torch
from torch import Tensor

from zoo.errors import InputError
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
        q, k = _normalised(q, norms[0]), _normalised(k, norms[1])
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


def attention_weights(
    q: Tensor, k: Tensor, norms: tuple[RMSNorm, RMSNorm] | None, rope: Rope, batch: Batch, kernels: Kernels
) -> list[Tensor]:
    """The weights with which `attend` mixes the values: fp32 [heads, queries, keys] for each sequence."""
    if batch.stored is not None or batch.segments.has_parents:
        raise InputError("attention weights need whole sequences: call model(...) with no cache and no share_prefix")
    if norms:
        q, k = _normalised(q, norms[0]), _normalised(k, norms[1])
    q, k = kernels.rotary(q, k, *batch.angles(rope))
    k = k.repeat_interleave(q.shape[1] // k.shape[1], dim=1)
    weights = []
    for queries, keys in zip(q.split(batch.segments.lengths), k.split(batch.segments.lengths), strict=True):
        scores = torch.einsum("qhd,khd->hqk", queries.float(), keys.float()) / math.sqrt(q.shape[2])
        future = torch.ones_like(scores[0], dtype=torch.bool).triu(1)
        weights.append(scores.masked_fill(future, -math.inf).softmax(-1))
    return weights


def _normalised(heads: Tensor, norm: RMSNorm) -> Tensor:
    return norm(heads.flatten(0, 1)).view(heads.shape)

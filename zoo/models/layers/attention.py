"""What every family's causal attention has in common: the rotation, the cache and the attention itself."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from zoo.errors import InputError
from zoo.kernels import Pages
from zoo.kernels.table import Kernels
from zoo.models.batch import Batch
from zoo.models.config import Config
from zoo.models.layers import autocast
from zoo.models.layers.branch import Branch
from zoo.models.layers.norms import RMSNorm
from zoo.models.layers.rope import Rope
from zoo.models.layers.split import Split
from zoo.models.layers.state import PagedState
from zoo.models.revision import is_untouched

Norms = tuple[RMSNorm, RMSNorm]  # of each query head and of each key head


class AttentionBranch(Branch):
    """Causal attention in block `index`, with rotary positions and a cache. A subclass adds the projections.

    `query_split`, `key_split` (for values too) and `output_split` divide those by heads.
    """

    def __init__(self, config: Config, kernels: Kernels, index: int) -> None:
        super().__init__()
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        self.kernels = kernels
        self.head_dim = config.head_dim
        self.working_width = (6 * heads + 4 * kv_heads) * config.head_dim
        self.query_split = Split.by_outputs(heads, "attention heads")
        self.key_split = Split.by_outputs(kv_heads, "key and value heads", repeated=True)
        self.output_split = Split.by_inputs(heads, "attention heads")
        self._rope = Rope(config.rope)
        self._keys = PagedState("keys", index, (kv_heads, config.head_dim), split=self.key_split, takes_int8=True)
        self._values = PagedState("values", index, (kv_heads, config.head_dim), split=self.key_split, takes_int8=True)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, batch: Batch, norms: Norms | None = None, slots: Tensor | None = None
    ) -> Tensor:
        """Normalise and rotate q and k, store k and v if the batch has a cache, and attend. Returns [T, heads * D].

        q, k and v are [T, heads * D] or [T, heads, D]. `norms` are the `RMSNorm` of a query head and of a key head.
        With `slots`, as from `kernels.select_keys`, each query reads only those keys.
        """
        if batch.attention and self in batch.attention:
            batch.attention[self] = self.mixing_weights(q, k, batch, norms, slots)
        q, k, v = self._by_head(q), self._by_head(k), self._by_head(v)
        rotary, (cos, sin) = _rotary_with(self.kernels, norms), batch.angles(self._rope)
        if batch.stored is None:
            q, k = rotary(q, k, cos, sin)
            if slots is None:
                return self.kernels.attention(q, k, v, batch.segments).flatten(1)
            pages = Pages(k[:, :, None].contiguous(), v[:, :, None].contiguous())
        else:
            pages = Pages(self._keys.pages(batch), self._values.pages(batch))
            q, _ = rotary(q, k, cos, sin, v=v, pages=pages, slots=batch.stored.slots)
            if slots is None:
                return self.kernels.paged_attention(q, pages, batch.stored.table, batch.segments).flatten(1)
        return self.kernels.sparse_attention(q, pages, slots).flatten(1)

    def _by_head(self, x: Tensor) -> Tensor:
        return x.view(x.shape[0], -1, self.head_dim)

    def mixing_weights(
        self, q: Tensor, k: Tensor, batch: Batch, norms: Norms | None = None, slots: Tensor | None = None
    ) -> list[Tensor]:
        """The weights with which `attend` mixes the values: fp32 [heads, queries, keys] for each sequence."""
        if batch.stored is not None or batch.segments.has_parents:
            raise InputError(
                "attention weights need whole sequences: call model(...) with no cache and no share_prefix"
            )
        q, k = self._by_head(q), self._by_head(k)
        if norms:
            q, k = _normalised(q, norms[0]), _normalised(k, norms[1])
        q, k = self.kernels.rotary(q, k, *batch.angles(self._rope))
        k = k.repeat_interleave(q.shape[1] // k.shape[1], dim=1)
        weights, first = [], 0
        for queries, keys in zip(q.split(batch.segments.lengths), k.split(batch.segments.lengths), strict=True):
            with autocast.off(q.device):
                scores = torch.einsum("qhd,khd->hqk", queries.float(), keys.float()) / math.sqrt(self.head_dim)
            unseen = torch.ones_like(scores[0], dtype=torch.bool).triu(1)
            if slots is not None:
                listed = slots[first : first + len(queries)].long()
                unseen = torch.ones_like(unseen).scatter(1, listed.where(listed >= 0, listed[:, :1]) - first, False)
            weights.append(scores.masked_fill(unseen, -math.inf).softmax(-1))
            first += len(queries)
        return weights


def _rotary_with(kernels: Kernels, norms: Norms | None) -> Callable[..., tuple[Tensor, Tensor]]:
    """`kernels.rotary`, after these norms. The kernel applies them itself, unless they have to be called."""
    if norms is None:
        return kernels.rotary
    q_norm, k_norm = norms
    if is_untouched(q_norm) and is_untouched(k_norm) and q_norm.weight.dtype == k_norm.weight.dtype:
        weights = {"q_weight": q_norm.weight, "k_weight": k_norm.weight}
        return partial(kernels.rotary, **weights, eps=q_norm.eps, zero_centered=q_norm.zero_centered)
    return lambda q, k, *args, **kwargs: kernels.rotary(_normalised(q, q_norm), _normalised(k, k_norm), *args, **kwargs)


def _normalised(heads: Tensor, norm: RMSNorm) -> Tensor:
    return norm(heads.flatten(0, 1)).view(heads.shape)

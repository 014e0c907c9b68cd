"""The small attention that chooses, for each query, the keys that the real attention reads.

Keys are pooled in groups of `ratio` tokens. A query takes its best `budget / ratio` groups, and the group that is not
yet complete. The choice is discrete, so the indexer gets no gradient.
"""

import math

import torch
from torch import Tensor, nn

from zoo.kernels import PageTable
from zoo.kernels.layout import longest_context, table_of_packed
from zoo.kernels.ops.pool_keys.reference import pool_keys_with
from zoo.kernels.table import Kernels
from zoo.models.batch import Batch
from zoo.models.config import Config
from zoo.models.layers.linear import Linear
from zoo.models.layers.norms import RMSNorm
from zoo.models.layers.rope import Rope
from zoo.models.layers.split import WHOLE
from zoo.models.layers.state import PAGE_SIZE, PagedState
from zoo.models.layers.weights import Role
from zoo.models.revision import is_untouched


class Indexer(nn.Module):
    gets_gradients = False  # So `add_lora` refuses it.

    def __init__(
        self, config: Config, kernels: Kernels, index: int, *, heads: int, dim: int, ratio: int, budget: int
    ) -> None:
        super().__init__()
        self.kernels = kernels
        self.dim, self.ratio, self.budget = dim, ratio, budget
        # Like a router, it is never quantised: its errors would change which keys are read.
        self.index_qk_proj = Linear(config.hidden_size, (heads + 1) * dim, kernels, role=Role.ROUTER, split=WHOLE)
        self.q_layernorm = RMSNorm(dim, config.rms_norm_eps, kernels, zero_centered=True)
        self.k_layernorm = RMSNorm(dim, config.rms_norm_eps, kernels, zero_centered=True)
        self._rope = Rope(config.rope)
        # With every token's own key and angles kept, a sequence can be cut, forked or rolled back inside a group.
        self._raw = PagedState("indexer's keys", index, (1, dim + config.rope.width), split=WHOLE)
        self._pooled = PagedState(
            "indexer's pooled keys", index, (1, dim), split=WHOLE, tokens_per_row=math.gcd(PAGE_SIZE, ratio)
        )

    def forward(self, x: Tensor, batch: Batch) -> Tensor | None:
        """Each query's slots, as `sparse_attention` takes them, or None if no sequence is long enough to skip a key."""
        with torch.no_grad():
            return self._choose(x, batch)

    def _choose(self, x: Tensor, batch: Batch) -> Tensor | None:
        stored, segments = batch.stored, batch.segments
        longest = stored.table.pages.shape[1] * PAGE_SIZE if stored else longest_context(segments)
        sees_everything = longest < self.budget + self.ratio
        if sees_everything and stored is None:
            return None
        heads = self.index_qk_proj(x).view(x.shape[0], -1, self.dim)
        pooled, table, page_size = self._pool(heads[:, -1], batch)
        if sees_everything:
            return None
        q = self.q_layernorm(heads.flatten(0, 1)).view(heads.shape)[:, :-1]  # Leaving the key out would take a copy.
        q, _ = self.kernels.rotary(q, q[:, :1], *batch.angles(self._rope))
        sizes = {"page_size": page_size, "ratio": self.ratio, "budget": self.budget}
        return self.kernels.select_keys(q, pooled, table, segments, **sizes)

    def _pool(self, k: Tensor, batch: Batch) -> tuple[Tensor, PageTable, int]:
        """Add keys to the cache, or to pages of one row. Returns the pooled keys, their table and the page size."""
        if stored := batch.stored:
            raw, pooled = self._raw.pages(batch)[:, 0], self._pooled.pages(batch)[:, 0]
            slots, table = stored.slots, stored.table
        else:
            raw, pooled = (k.new_empty(k.shape[0], *state.shape) for state in (self._raw, self._pooled))
            slots, table = torch.arange(k.shape[0], dtype=torch.int32, device=k.device), table_of_packed(batch.segments)
        norm, (cos, sin) = self.k_layernorm, batch.angles(self._rope)
        places = raw, pooled, slots, table, batch.segments
        if is_untouched(norm):
            self.kernels.pool_keys(k, cos, sin, norm.weight, norm.eps, *places, ratio=self.ratio)
        else:
            pool_keys_with(norm, k, cos, sin, *places, ratio=self.ratio)
        return pooled, table, raw.shape[1]

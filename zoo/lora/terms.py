"""The terms that an adapter adds to a layer, in fp32: scale * B A, or new rows for some tokens."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zoo.kernels import ExpertWeights
from zoo.kernels.ops.experts.op import mix
from zoo.kernels.table import Kernels
from zoo.kernels.terms import Factors
from zoo.models.revision import is_untouched


class Term(nn.Module):
    """A layer's child `adapter`, which is called with the layer's input and output."""

    enabled: bool

    def as_factors(self) -> Factors | None:
        """The term for a fused product, which then does not call this module. None if it has to be called."""
        return None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Lets `to` move the parameters to another device, but keeps them in fp32."""
        return super()._apply(
            lambda x: fn(x) if fn(x.new_empty(0)).dtype == x.dtype else x.to(fn(x.new_empty(0)).device)
        )


class LowRank(Term):
    """For a matrix [out, in], `lora_A` is [rank, in] and `lora_B` [out, rank]. For experts, both are stacks."""

    def __init__(self, A: Tensor, B: Tensor, scale: float, dropout: float) -> None:
        super().__init__()
        self.lora_A, self.lora_B = (nn.Parameter(factor.float().contiguous()) for factor in (A, B))
        self.scale = scale
        self.dropout = dropout
        self.enabled = True

    @classmethod
    def fresh(cls, shape: tuple[int, ...], rank: int, scale: float, dropout: float, device: torch.device) -> Self:
        """Returns a new term for a weight of this shape. B starts at zero, so the term adds nothing yet."""
        *stack, outputs, inputs = shape
        A = torch.empty(*stack, rank, inputs, device=device).uniform_(-1, 1) / math.sqrt(inputs)
        return cls(A, torch.zeros(*stack, outputs, rank, device=device), scale, dropout)

    @property
    def rank(self) -> int:
        return self.lora_A.shape[-2]

    def forward(self, x: Tensor, out: Tensor) -> Tensor:
        with torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False):
            low_rank = F.linear(self.drop(x), self.lora_A.to(x.dtype))
            return torch.addmm(out, low_rank, self.lora_B.to(x.dtype).T, alpha=self.scale)

    def as_factors(self) -> Factors | None:
        is_plain = is_untouched(self) and not (self.dropout and self.training)
        return Factors(self.lora_A, self.lora_B, self.scale) if is_plain else None

    def drop(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.dropout) if self.dropout and self.training else x

    def delta(self) -> Tensor:
        """What merging adds to the weight."""
        return (self.lora_B.detach() * self.scale) @ self.lora_A.detach()

    def extra_repr(self) -> str:
        return f"rank={self.rank}, scale={self.scale:g}"


class EmbeddingLowRank(LowRank):
    """LoRA for an embedding, which is treated as a matrix [H, vocabulary] that is applied to one-hot inputs."""

    def forward(self, x: Tensor, out: Tensor) -> Tensor:
        return out + (F.embedding(x, self.lora_A.T) @ self.lora_B.T * self.scale).to(out.dtype)

    def delta(self) -> Tensor:
        return super().delta().T


class TokenRows(Term):
    """peft's trainable tokens: `rows`, [len(token_ids), H], stand in for those rows of a table."""

    token_ids: Tensor
    row_of_token: Tensor  # [vocabulary], with -1 for a token that has no row here

    def __init__(self, token_ids: Sequence[int], rows: nn.Parameter, vocab_size: int) -> None:
        super().__init__()
        self.rows = rows
        self.enabled = True
        ids = torch.tensor(token_ids, device=rows.device)
        row_of_token = ids.new_full((vocab_size,), -1)
        row_of_token[ids] = torch.arange(len(ids), device=rows.device)
        self.register_buffer("token_ids", ids, persistent=False)
        self.register_buffer("row_of_token", row_of_token, persistent=False)

    def merged(self, table: Tensor) -> Tensor:
        return table.detach().float().index_copy(0, self.token_ids.to(table.device), self.rows.detach())


class EmbeddingRows(TokenRows):
    def forward(self, x: Tensor, out: Tensor) -> Tensor:
        row = self.row_of_token[x]
        return torch.where(row[..., None] >= 0, F.embedding(row.clamp(min=0), self.rows).to(out.dtype), out)


class HeadRows(TokenRows):
    def forward(self, x: Tensor, out: Tensor) -> Tensor:
        return out.index_copy(-1, self.token_ids, F.linear(x, self.rows.to(x.dtype)).to(out.dtype))


class ExpertsLowRank(nn.ModuleDict):
    """LoRA for a block's experts: a `LowRank` for "gate_up_proj", for "down_proj" or for both.

    It runs the experts itself, and does not just add to their output, because SwiGLU lies between the two terms.
    """

    enabled = True

    def as_factors(self) -> list[Factors | None] | None:
        """The terms of both stacks for a fusion, or None if this module has to be called."""
        terms: dict[str, Any] = dict(self.items())
        factors = {name: term.as_factors() for name, term in terms.items()}
        is_plain = is_untouched(self) and all(factors.values())
        return [factors.get("gate_up_proj"), factors.get("down_proj")] if is_plain else None

    def forward(
        self,
        x: Tensor,
        weights: ExpertWeights,
        shares: Tensor,
        chosen: Tensor,
        kernels: Kernels,
        **added: Tensor | None,
    ) -> Tensor:
        def run(rows: Tensor, counts: Tensor) -> Tensor:
            def term(name: str, inputs: Tensor) -> Tensor:
                factors: Any = self[name]
                low_rank = kernels.grouped_project(factors.drop(inputs), factors.lora_A, counts)
                return kernels.grouped_project(low_rank * factors.scale, factors.lora_B, counts)

            gate, up = (kernels.grouped_project(rows, matrices, counts) for matrices in (weights.gate, weights.up))
            if "gate_up_proj" in self:
                gate_delta, up_delta = term("gate_up_proj", rows).chunk(2, dim=1)
                gate, up = gate + gate_delta, up + up_delta
            hidden = kernels.swiglu(gate, up)
            out = kernels.grouped_project(hidden, weights.down, counts)
            return out + term("down_proj", hidden) if "down_proj" in self else out

        return mix(run, len(weights.gate), x, shares, chosen, **added)

"""Several adapters over one base, of which each token of a step takes its own.

A layer's factors are joined along their rank, and a token's products with those of other adapters are set to zero. So
the shapes do not depend on which adapters a batch has, and its steps can be recorded.
"""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.lora.adapter import HEAD, sites, untie
from zoo.lora.terms import EmbeddingLowRank, LowRank, Term
from zoo.models.network import Network

_adapter_of_token = contextvars.ContextVar[Tensor | None]("adapter_of_token", default=None)


@contextlib.contextmanager
def routed(adapters: Tensor | None) -> Iterator[None]:
    """Within `with`, token t takes adapter number `adapters[t]`, and 0 is none. A single number serves all tokens."""
    previous = _adapter_of_token.set(adapters)
    try:
        yield
    finally:
        _adapter_of_token.reset(previous)


def for_all_tokens(adapter: int, device: torch.device) -> Tensor | None:
    return torch.full((1,), adapter, device=device) if adapter else None


class RoutedLowRank(Term):
    """The terms of several adapters for one layer. Outside `routed`, the layer runs as if it had none."""

    A: Tensor  # [ranks, in]
    B: Tensor  # [out, ranks], scaled
    owners: Tensor  # [ranks], the number of the adapter that each belongs to

    def __init__(self, terms: Mapping[int, LowRank], dtype: torch.dtype) -> None:
        super().__init__()
        self._takes_ids = any(isinstance(term, EmbeddingLowRank) for term in terms.values())
        A = torch.cat([term.lora_A.detach() for term in terms.values()])
        B = torch.cat([term.lora_B.detach() * term.scale for term in terms.values()], 1)
        owners = torch.tensor([number for number, term in terms.items() for _ in range(term.rank)], device=A.device)
        for name, tensor in {"A": A.to(dtype), "B": B.to(dtype), "owners": owners}.items():
            self.register_buffer(name, tensor, persistent=False)

    @property
    def enabled(self) -> bool:  # type: ignore[override]
        return _adapter_of_token.get() is not None

    def forward(self, x: Tensor, out: Tensor) -> Tensor:
        adapters = _adapter_of_token.get()
        assert adapters is not None
        low_rank = F.embedding(x, self.A.T) if self._takes_ids else F.linear(x, self.A.to(x.dtype))
        by_token = low_rank.view(len(adapters), -1, len(self.owners))  # A token may have a row for each of its streams.
        own = torch.where(adapters[:, None, None] == self.owners, by_token, 0).view_as(low_rank)
        return torch.addmm(out, own.to(out.dtype), self.B.to(out.dtype).T)


def attach_routed(network: Network, adapters: Sequence[Mapping[str, LowRank]]) -> None:
    """Puts the adapters' terms, which are given by their sites, on the network. They are numbered from 1."""
    names = {name for terms in adapters for name in terms}
    if any(HEAD in name or "embed_tokens" in name for name in names):
        untie(network)
    found = sites(network)
    for name in sorted(names):
        numbered = {number: terms[name] for number, terms in enumerate(adapters, 1) if name in terms}
        found[name].module.adapter = RoutedLowRank(numbered, network.dtype).eval()

"""Capturing what happens inside a block: its attention weights, and the experts that its router chose."""

import re
from collections import UserDict
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from zoo.errors import InputError
from zoo.models.layers.attention import AttentionBranch
from zoo.models.layers.feed_forward import SparseMoeBlock
from zoo.models.network import Network
from zoo.tasks.packing import Packing

_BRANCH_OF_KIND = {"attention": AttentionBranch, "experts": SparseMoeBlock, "expert_weights": SparseMoeBlock}
_NAME = re.compile(rf"({'|'.join(_BRANCH_OF_KIND)})(?:\.(-?\d{{1,9}}))?")


@dataclass(frozen=True)
class Inside:
    kind: str
    block: int
    branch: Any


@dataclass(frozen=True)
class Insides:
    by_name: Mapping[str, Inside]
    attention: UserDict[nn.Module, list[Tensor]]  # for `Batch.attention`

    @classmethod
    def take_from(cls, capture: Any, network: Network) -> tuple[Self, Any]:
        """Returns those that `capture` names, such as "attention.3", and the rest of `capture`."""
        capture = list(capture) if isinstance(capture, (Iterator, Set)) else capture
        names = [capture] if isinstance(capture, str) else capture if isinstance(capture, (list, tuple)) else ()
        matches = {name: match for name in names if isinstance(name, str) and (match := _NAME.fullmatch(name))}
        by_name = {name: inside for match in matches.values() for name, inside in _resolve(match, network)}
        attention = UserDict[nn.Module, list[Tensor]]({x.branch: [] for x in by_name.values() if x.kind == "attention"})
        rest = [name for name in names if not (isinstance(name, str) and name in matches)] if matches else capture
        return cls(by_name, attention), rest

    @property
    def needs_routing(self) -> bool:
        return any(inside.kind != "attention" for inside in self.by_name.values())

    @property
    def blocks(self) -> list[int]:
        return [inside.block for inside in self.by_name.values()]

    def padded(self, packing: Packing, routing: Mapping[Any, Tensor]) -> dict[str, Tensor]:
        """After the pass. `routing` has the routers' logits, for the tokens that `packing` says have run."""
        results = {}
        for name, inside in self.by_name.items():
            branch = inside.branch
            if inside.kind == "attention":
                results[name] = _padded_weights(self.attention[branch], packing)
                continue
            count, renormalize = branch.moe.num_experts_per_tok, branch.moe.norm_topk_prob
            shares, chosen = branch.kernels.route(packing.whole(routing[branch]), count, renormalize=renormalize)
            # Padding gets -1, since 0 is an expert.
            results[name] = (
                packing.spread(chosen.long() + 1) - 1 if inside.kind == "experts" else packing.spread(shares)
            )
        return results


def _resolve(match: re.Match[str], network: Network) -> Iterable[tuple[str, Inside]]:
    kind, layers = match[1], network.decoder.layers
    found = {
        index: Inside(kind, index, module)
        for index, layer in enumerate(layers)
        for module in layer.modules()
        if isinstance(module, _BRANCH_OF_KIND[kind])
    }
    if match[2] is None and found:
        return [(f"{kind}.{index}", inside) for index, inside in found.items()]
    index = int(match[2] or 0)
    index += len(layers) if index < 0 else 0
    if index not in found:
        noun = "attention" if kind == "attention" else "experts"
        raise InputError(f"there is no {match[0]!r} to capture; the blocks with {noun} are {list(found)}")
    return [(match[0], found[index])]


def _padded_weights(by_sequence: list[Tensor], packing: Packing) -> Tensor:
    """From [heads, queries, keys] for each sequence to [B, heads, T, T], with zeros for the padding."""
    rows, width = packing.mask.shape
    padded = by_sequence[0].new_zeros(rows, len(by_sequence[0]), width, width)
    places = np.split(np.nonzero(packing.mask)[1], np.cumsum(packing.lengths)[:-1])
    for row, weights, columns in zip(packing.rows, by_sequence, map(torch.from_numpy, places), strict=True):
        padded[row][:, columns[:, None], columns] = weights
    return padded

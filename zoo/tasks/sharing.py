"""Prefix sharing within one batch: the sequences form a tree, in which every common prefix runs once."""

import itertools
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from zoo.errors import InputError
from zoo.kernels.tree import by_generation
from zoo.models.batch import VisualTokens
from zoo.models.positions import common_length
from zoo.tasks.packing import Integers

# Every sequence's index, in some order, with the number of first tokens that it shares with the one before it there.
Overlaps = list[tuple[int, int]]


def read_share(share_prefix: Any) -> bool | int:
    if share_prefix is None or isinstance(share_prefix, (bool, np.bool_)):
        return bool(share_prefix)
    if isinstance(share_prefix, Tensor) and not share_prefix.dim():
        return read_share(share_prefix.item())
    if not isinstance(share_prefix, numbers.Integral) or share_prefix < 0:
        raise InputError(f"share_prefix must be True, False or a number of tokens, not {share_prefix!r}")
    return int(share_prefix)


def all_overlaps(keys: Sequence[Integers]) -> Overlaps:
    """Finds every common prefix. In sorted order, no earlier sequence shares more than the one just before."""
    order = sorted(range(len(keys)), key=lambda index: keys[index].tobytes())
    return [(order[0], 0), *((b, common_length(keys[a], keys[b])) for a, b in itertools.pairwise(order))]


def one_prefix(keys: Sequence[Integers], embeds: Sequence[Tensor] | None, length: int) -> Overlaps:
    """Shares the first `length` tokens of all the sequences, after checking that they are equal."""
    for index, key in enumerate(keys):
        if len(key) < length:
            raise InputError(f"share_prefix is {length}, and sequence {index} has only {len(key)} tokens")
        matching_length = common_length(keys[0][:length], key[:length])
        if embeds and not embeds[index].is_meta:
            differing = (embeds[index][:matching_length] != embeds[0][:matching_length]).any(1).nonzero()
            matching_length = int(differing[0]) if len(differing) else matching_length
        if matching_length < length:
            raise InputError(
                f"share_prefix is {length}, and sequence {index} differs from the first at token {matching_length}, "
                "in its id, embedding, position or pixels"
            )
    return [(index, length if index else 0) for index in range(len(keys))]


def _merge_tokens(lengths: Sequence[int], overlaps: Overlaps) -> tuple[Integers, Integers]:
    """Numbers the distinct tokens, which are the nodes of a tree. A node's only child has the next number.

    Returns the node of each token of the whole sequences, and the node before each node, or -1.
    """
    paths = {}
    predecessors = []
    path = np.zeros(0, np.int64)
    node_count = 0
    for index, shared in overlaps:
        new_nodes = np.arange(node_count, node_count + lengths[index] - shared)
        path = paths[index] = np.concatenate([path[:shared], new_nodes])
        predecessors.append(np.concatenate([[-1], path])[shared:-1])
        node_count += len(new_nodes)
    return np.concatenate([paths[index] for index in range(len(lengths))]), np.concatenate(predecessors)


@dataclass(frozen=True)
class Sharing:
    """The segments that run in place of whole sequences. They lie by generation, so the scans need not sort them."""

    lengths: list[int]
    parents: list[int | None]
    kept: Integers  # for each token that runs, its index among the tokens of the whole sequences
    source: Integers  # for each token of the whole sequences, the index of the token that runs in its place

    @classmethod
    def of(cls, lengths: Sequence[int], overlaps: Overlaps) -> Self:
        nodes, predecessors = _merge_tokens(lengths, overlaps)
        first_tokens = np.unique(nodes, return_index=True)[1]  # Of equal tokens, the earliest is the one that runs.
        # Only a fork ends a segment. A sequence may end inside one, so rows that extend each other need no depth.
        child_counts = np.bincount(predecessors + 1)
        begins = (predecessors < 0) | (child_counts[predecessors + 1] > 1)
        segment_of = begins.cumsum() - 1
        spans = np.split(np.arange(len(begins)), np.flatnonzero(begins)[1:])
        parents = [None if node < 0 else int(segment_of[node]) for node in predecessors[begins]]
        order = [
            segment
            for members in by_generation(parents)
            for segment in sorted(members, key=lambda member: first_tokens[spans[member][0]])
        ]
        places: dict[int | None, int] = {segment: place for place, segment in enumerate(order)}
        running_nodes = np.concatenate([spans[segment] for segment in order])
        return cls(
            [len(spans[segment]) for segment in order],
            [places.get(parents[segment]) for segment in order],
            first_tokens[running_nodes],
            running_nodes.argsort()[nodes],
        )

    def keep(self, packed: Tensor, axis: int = 0) -> Tensor:
        """Selects the tokens that run from a tensor that has all tokens along `axis`."""
        return packed.index_select(axis, torch.from_numpy(self.kept).to(packed.device))

    def keep_visual(self, visual: VisualTokens | None) -> VisualTokens | None:
        """Selects the visual tokens that run, and renumbers their rows for the deduplicated batch."""
        if visual is None:
            return None
        rows = visual.rows.cpu().numpy()
        running = np.flatnonzero(self.kept[self.source[rows]] == rows)
        new_rows = torch.from_numpy(self.source[rows[running]]).to(visual.rows.device)
        feature_indices = torch.from_numpy(running).to(visual.rows.device)
        return VisualTokens(new_rows, visual.features.index_select(0, feature_indices))

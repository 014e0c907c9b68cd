"""Prefix sharing within one batch: a prefix that several sequences have in common runs once."""

import itertools
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from zoo.errors import InputError
from zoo.models.batch import VisualTokens
from zoo.models.positions import common_length
from zoo.tasks.packing import Integers

Group = tuple[list[int], int]  # the indices of some sequences, and the length of the prefix that they share


def read_share(share_prefix: Any) -> bool | int:
    if share_prefix is None or isinstance(share_prefix, (bool, np.bool_)):
        return bool(share_prefix)
    if isinstance(share_prefix, Tensor) and not share_prefix.dim():
        return read_share(share_prefix.item())
    if not isinstance(share_prefix, numbers.Integral) or share_prefix < 0:
        raise InputError(f"share_prefix must be True, False or a number of tokens, not {share_prefix!r}")
    return int(share_prefix)


def best_groups(keys: Sequence[Integers]) -> list[Group]:
    """Groups the sequences so that sharing one prefix in each group saves the most tokens.

    Sorting makes sequences with a common prefix adjacent, and dynamic programming then cuts the sorted list into
    groups. A group's prefix is the shortest that any two neighbours in it share.
    """
    order = sorted(range(len(keys)), key=lambda index: keys[index].tobytes())
    shared_with_next = np.array([common_length(keys[a], keys[b]) for a, b in itertools.pairwise(order)], np.int64)
    # For the first n sorted sequences, `saved[n]` is the most tokens that can be saved, and `last_group[n]` is the
    # start and prefix length of the last group in that solution.
    saved = np.zeros(len(order) + 1, np.int64)
    last_group = [(0, 0)]
    for end in range(1, len(order) + 1):
        # `lengths[k]` is the prefix length of the group of k + 1 sequences that ends here.
        lengths = np.concatenate([[0], np.minimum.accumulate(shared_with_next[: end - 1][::-1])])
        totals = saved[:end][::-1] + np.arange(end) * lengths
        best = int(totals.argmax())
        saved[end] = totals[best]
        last_group.append((end - 1 - best, int(lengths[best])))
    groups = []
    end = len(order)
    while end:
        start, length = last_group[end]
        groups.append((sorted(order[start:end]), length))
        end = start
    return sorted(groups)


def one_group(keys: Sequence[Integers], embeds: Sequence[Tensor] | None, length: int) -> list[Group]:
    """Returns one group of all the sequences, after checking that they share their first `length` tokens."""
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
    return [(list(range(len(keys))), length)]


@dataclass(frozen=True)
class Sharing:
    """The segments that run in place of whole sequences: parents first, then what continues them."""

    lengths: list[int]
    parents: list[int | None]
    kept: Integers  # for each token that runs, its index among the tokens of the whole sequences
    source: Integers  # for each token of the whole sequences, the index of the token that runs in its place

    @classmethod
    def of(cls, lengths: Sequence[int], groups: Sequence[Group]) -> Self:
        spans = [np.arange(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(lengths)])]
        roots = []
        children = []
        parents = []
        representative = np.arange(sum(lengths))  # for each token, the equal token that is kept
        for parent, (members, length) in enumerate(groups):
            root = spans[members[0]][: length or None]
            roots.append(root)
            for span in (spans[member] for member in members):
                representative[span[: len(root)]] = root
                if len(span) > len(root):
                    children.append(span[len(root) :])
                    parents.append(parent)
        kept = np.concatenate(roots + children)
        index_in_kept = np.zeros_like(representative)
        index_in_kept[kept] = np.arange(len(kept))
        return cls(
            [len(span) for span in roots + children],
            [*[None] * len(roots), *parents],
            kept,
            index_in_kept[representative],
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

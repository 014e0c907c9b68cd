"""Sequences that begin alike, laid out so that what they share runs once."""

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

Group = tuple[list[int], int]  # sequences, and the length of the prefix that they share


def read_share(share_prefix: Any) -> bool | int:
    if share_prefix is None or isinstance(share_prefix, (bool, np.bool_)):
        return bool(share_prefix)
    if isinstance(share_prefix, Tensor) and not share_prefix.dim():
        return read_share(share_prefix.item())
    if not isinstance(share_prefix, numbers.Integral) or share_prefix < 0:
        raise InputError(f"share_prefix must be True, False or a number of tokens, not {share_prefix!r}")
    return int(share_prefix)


def best_groups(keys: Sequence[Integers]) -> list[Group]:
    """The runs in sorted order that save the most tokens. A run shares the least of what its neighbours do."""
    order = sorted(range(len(keys)), key=lambda index: keys[index].tobytes())
    shared = np.array([common_length(keys[a], keys[b]) for a, b in itertools.pairwise(order)], np.int64)
    saved, last = np.zeros(len(order) + 1, np.int64), [(0, 0)]  # for the first n: the most saved, and the last group
    for end in range(1, len(order) + 1):
        lengths = np.concatenate([[0], np.minimum.accumulate(shared[: end - 1][::-1])])  # by the group's size, less one
        totals = saved[:end][::-1] + np.arange(end) * lengths
        saved[end] = totals[best := int(totals.argmax())]
        last.append((end - 1 - best, int(lengths[best])))
    groups, end = [], len(order)
    while end:
        start, length = last[end]
        groups.append((sorted(order[start:end]), length))
        end = start
    return sorted(groups)


def one_group(keys: Sequence[Integers], embeds: Sequence[Tensor] | None, length: int) -> list[Group]:
    for index, own in enumerate(keys):
        if len(own) < length:
            raise InputError(f"share_prefix is {length}, and sequence {index} has only {len(own)} tokens")
        same = common_length(keys[0][:length], own[:length])
        if embeds and not embeds[index].is_meta:
            differing = (embeds[index][:same] != embeds[0][:same]).any(1).nonzero()
            same = int(differing[0]) if len(differing) else same
        if same < length:
            raise InputError(
                f"share_prefix is {length}, and sequence {index} differs from the first at token {same}, "
                "in its id, embedding, position or pixels"
            )
    return [(list(range(len(keys))), length)]


@dataclass(frozen=True)
class Sharing:
    """The segments that run in place of whole sequences: parents first, then what continues them."""

    lengths: list[int]
    parents: list[int | None]
    kept: Integers  # for each token that runs, which of the sequences' it is
    source: Integers  # for each of the sequences' tokens, the one that runs for it

    @classmethod
    def of(cls, lengths: Sequence[int], groups: Sequence[Group]) -> Self:
        spans = [np.arange(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(lengths)])]
        roots, children, parents, twins = [], [], [], np.arange(sum(lengths))
        for parent, (members, length) in enumerate(groups):
            roots.append(root := spans[members[0]][: length or None])
            for span in (spans[member] for member in members):
                twins[span[: len(root)]] = root
                if len(span) > len(root):
                    children.append(span[len(root) :])
                    parents.append(parent)
        kept, place = np.concatenate(roots + children), np.zeros_like(twins)
        place[kept] = np.arange(len(kept))
        return cls([len(span) for span in roots + children], [*[None] * len(roots), *parents], kept, place[twins])

    def keep(self, packed: Tensor, axis: int = 0) -> Tensor:
        return packed.index_select(axis, torch.from_numpy(self.kept).to(packed.device))

    def keep_visual(self, visual: VisualTokens | None) -> VisualTokens | None:
        if visual is None:
            return None
        rows = visual.rows.cpu().numpy()
        running = np.flatnonzero(self.kept[self.source[rows]] == rows)
        places, own = (torch.from_numpy(x).to(visual.rows.device) for x in (self.source[rows[running]], running))
        return VisualTokens(places, visual.features.index_select(0, own))

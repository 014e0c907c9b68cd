"""The trees that segments form when each may continue another, and the orders in which kernels visit them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from zoo.errors import InputError

Lineage = Sequence[int | None]  # each segment's parent


def by_generation(lineage: Lineage) -> list[list[int]]:
    """The segments that have no parent, then their children, and so on. Each list is in ascending order."""
    children: list[list[int]] = [[] for _ in lineage]
    for child, parent in enumerate(lineage):
        if parent is None:
            continue
        if not 0 <= parent < len(lineage):
            raise InputError(f"the parent of segment {child} must be None or 0 to {len(lineage) - 1}, not {parent}")
        children[parent].append(child)
    generations = []
    members = [segment for segment, parent in enumerate(lineage) if parent is None]
    while members:
        generations.append(members)
        members = sorted([child for parent in members for child in children[parent]])
    if sum(map(len, generations)) < len(lineage):
        lost = min(set(range(len(lineage))).difference(*generations))
        raise InputError(f"the parents of segment {lost} go round in a circle; they must lead to a segment with none")
    return generations


def parents_first(lineage: Lineage) -> list[int]:
    """All segments, one generation after another."""
    return [segment for members in by_generation(lineage) for segment in members]


def inherited_lengths(lengths: Sequence[int], lineage: Lineage) -> list[int]:
    """How many tokens each segment's ancestors have together."""
    inherited = [0] * len(lengths)
    for segment in parents_first(lineage):
        if (parent := lineage[segment]) is not None:
            inherited[segment] = inherited[parent] + lengths[parent]
    return inherited


@dataclass(frozen=True)
class Tree:
    """What kernels need beside the parents. A scan runs by generation, and a key's gradient sums over a subtree."""

    breadth_first: Tensor  # int32 [S]: the segments, one generation after another
    depth_first: Tensor  # int32 [S]: the segments, each followed by its descendants
    subtrees: Tensor  # int32 [S, 2]: where segment s and its descendants begin and end in `depth_first`
    generation_sizes: tuple[int, ...]

    @classmethod
    def of(cls, lineage: Lineage, device: torch.device) -> Self:
        generations = by_generation(lineage)
        order = [segment for members in generations for segment in members]
        sizes = [1] * len(lineage)  # of the subtrees
        for segment in reversed(order):
            if (parent := lineage[segment]) is not None:
                sizes[parent] += sizes[segment]
        depth_first = [0] * len(lineage)
        subtrees = [(0, 0)] * len(lineage)
        next_place: dict[int | None, int] = {None: 0}  # for the next child of each segment
        for segment in order:
            place = next_place[lineage[segment]]
            next_place[lineage[segment]] = place + sizes[segment]
            next_place[segment] = place + 1
            depth_first[place] = segment
            subtrees[segment] = place, place + sizes[segment]
        return cls(
            torch.tensor(order, dtype=torch.int32, device=device),
            torch.tensor(depth_first, dtype=torch.int32, device=device),
            torch.tensor(subtrees, dtype=torch.int32, device=device),
            tuple(map(len, generations)),
        )

    def generation_spans(self) -> list[tuple[int, int]]:
        """Each generation's first place in `breadth_first`, and its size."""
        firsts = itertools.accumulate(self.generation_sizes[:-1], initial=0)
        return list(zip(firsts, self.generation_sizes, strict=True))

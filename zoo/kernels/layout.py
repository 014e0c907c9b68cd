"""How tokens lie in a packed tensor, and how stored keys, states and experts lie in memory."""

import functools
import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self, TypeAlias

import torch
from torch import Tensor

from zoo.errors import InputError
from zoo.kernels.quantized import Matrix
from zoo.kernels.tree import Tree, by_generation, inherited_lengths


@dataclass(frozen=True)
class Segments:
    """The sequences that lie end to end along the first axis of a packed tensor. Make one with `Segments.of`."""

    starts: Tensor  # int32 [S + 1]: segment s is rows starts[s] to starts[s + 1]
    parents: Tensor  # int32 [S]: the segment that s continues, or -1
    lengths: tuple[int, ...]  # these are known on the host, so planning a launch never waits for the device
    lineage: tuple[int | None, ...]
    tokens: int
    longest: int
    has_parents: bool
    _leading_singles: int = field(default=0, kw_only=True, repr=False)  # The first so many segments have one token.
    _tree: Tree | None = field(default=None, kw_only=True, repr=False)  # None if no segment has a parent
    _longest_context: int = field(default=0, kw_only=True, repr=False)  # with a tree: the tokens of its longest path

    @classmethod
    def of(
        cls, lengths: Sequence[int], parents: Sequence[int | None] | None = None, device: torch.device | str = "cpu"
    ) -> Self:
        """Segments of these lengths. `parents[s]` is the segment that `s` continues, which may continue another."""
        lengths = [operator.index(length) for length in lengths]
        if not lengths or min(lengths) < 1:
            raise InputError(f"there must be a segment, and each needs a token; the lengths are {list(lengths)}")
        parents = [None] * len(lengths) if parents is None else parents
        if len(parents) != len(lengths):
            raise InputError(f"{len(lengths)} segments need {len(lengths)} parents, not {len(parents)}")
        return cls(
            torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device),
            torch.tensor([-1 if parent is None else parent for parent in parents], dtype=torch.int32, device=device),
            tuple(lengths),
            tuple(parents),
            sum(lengths),
            max(lengths),
            any(parent is not None for parent in parents),
            _leading_singles=next((index for index, length in enumerate(lengths) if length > 1), len(lengths)),
        )

    def __post_init__(self) -> None:
        if self.has_parents and self.lineage and self._tree is None:
            object.__setattr__(self, "_tree", Tree.of(self.lineage, self.starts.device))
            contexts = map(operator.add, self.lengths, inherited_lengths(self.lengths, self.lineage))
            object.__setattr__(self, "_longest_context", max(contexts))

    def __len__(self) -> int:
        return self.parents.shape[0]

    @functools.cached_property
    def _generations(self) -> "Generations":
        return _split_generations(self)


@dataclass(frozen=True)
class Generations:
    """Segments with parents, as sets without: those that continue nothing, then their children, and so on."""

    members: list[list[int]]  # each generation's segments, by their indices among all
    segments: list[Segments]
    parents: list[Tensor]  # int64, from the second generation on: each member's parent's place in the one before
    order: Tensor | None  # int64 [T]: the rows in that order, unless they lie so already


@dataclass(frozen=True)
class Pages:
    """One layer's stored keys and values. Slot `n` is row `n % page_size` of page `n // page_size`.

    In pages of int8, a row has D codes and then a float16 scale for each 32 of them: D + 2 * ceil(D / 32) bytes.
    """

    keys: Tensor  # [pages, kv_heads, page_size, D], contiguous
    values: Tensor  # the same


@dataclass(frozen=True)
class PageTable:
    """Where each segment's keys and values are stored. On a GPU its entries are not checked."""

    pages: Tensor  # int32 [S, most pages]: each segment's pages in order; surplus entries are never read
    lengths: Tensor  # int32 [S]: its stored tokens, the last of which are the segment's own


@dataclass(frozen=True)
class States:
    """Where each segment of a scan finds its first state and leaves its last. On a GPU the indices are not checked.

    `initial` and `final` may be one tensor, but no slot may be both read and written.
    """

    initial: Tensor  # fp32 [slots, ...], contiguous
    final: Tensor  # the same
    read: Tensor  # int32 [S]: a slot of `initial`, or -1 for zeros. A segment that has a parent starts from that.
    write: Tensor  # int32 [S]: a slot of `final`, or -1 for none


Matrices: TypeAlias = Matrix | Sequence[Matrix]  # a stack, whose matrices may be transposed views, or a list


@dataclass(frozen=True)
class ExpertWeights:
    """E feed-forward networks. Each field is a stack, whose matrices may be transposed views, or a list of matrices.

    Only the experts that tokens are routed to are looked at. The Triton kernels take stacks only.
    """

    gate: Matrices  # [E, I, H]
    up: Matrices  # [E, I, H]
    down: Matrices  # [E, H, I]


def generations(segments: Segments) -> Generations:
    """Computed once for all layers, except under torch.compile, which cannot trace the cache's lock."""
    return _split_generations(segments) if torch.compiler.is_compiling() else segments._generations


def _split_generations(segments: Segments) -> Generations:
    device = segments.starts.device
    members = by_generation(segments.lineage)
    places: dict[int | None, int] = {
        segment: place for generation in members for place, segment in enumerate(generation)
    }
    breadth_first = [segment for generation in members for segment in generation]
    order = None
    if breadth_first != list(range(len(breadth_first))):
        rows = torch.arange(segments.tokens, device="cpu").split(segments.lengths)
        order = torch.cat([rows[segment] for segment in breadth_first]).to(device)
    return Generations(
        members,
        [Segments.of([segments.lengths[segment] for segment in generation], device=device) for generation in members],
        [
            torch.tensor([places[segments.lineage[child]] for child in generation], device=device)
            for generation in members[1:]
        ],
        order,
    )


def table_of_packed(segments: Segments) -> PageTable:
    """For keys that are not cached, as pages of one row: each segment's rows, after those of its ancestors."""
    places = torch.arange(longest_context(segments), dtype=torch.int32, device=segments.starts.device)
    rows, lengths = segments.starts[:-1, None] + places, segments.starts.diff()
    if tree := segments._tree:
        for children in tree.breadth_first.long().split(list(tree.generation_sizes))[1:]:
            parents = segments.parents[children]
            inherited = lengths[parents][:, None]
            rows.index_copy_(0, children, torch.where(places < inherited, rows[parents], rows[children] - inherited))
            lengths.index_copy_(0, children, lengths[children] + inherited[:, 0])
    return PageTable(rows, lengths)


def longest_context(segments: Segments) -> int:
    """The most tokens of any segment together with those of its ancestors."""
    return segments._longest_context if segments.has_parents else segments.longest


def generation_launches(segments: Segments, first: int, count: int) -> list[tuple[Tensor | None, int, int]]:
    """The launches of a scan, in order: a list of segments, and the first place and the count of those to run.

    Without parents there is one launch, for the `count` segments from `first` on, and its list is None.
    """
    if (tree := segments._tree) is None:
        return [(None, first, count)]
    return [(tree.breadth_first, *span) for span in tree.generation_spans()]


def block_slots(segments: Segments, size: int) -> int:
    """Room for every block of `size` tokens, when block b of segment s takes slot starts[s] // size + s + b."""
    return segments.tokens // size + len(segments)


def state_tensors(states: States | None) -> tuple[Tensor | None, ...]:
    """The four fields as a kernel's arguments."""
    return (states.initial, states.final, states.read, states.write) if states else (None,) * 4


def subtree_tensors(segments: Segments) -> tuple[Tensor | None, ...]:
    """The tree's `depth_first` and `subtrees` as a kernel's arguments."""
    return (segments._tree.depth_first, segments._tree.subtrees) if segments._tree else (None, None)


def unit_stride(x: Tensor, axes: int = 1) -> Tensor:
    """`x` with its last `axes` axes dense. Its rows may be any distance apart, so slices of a row are not copied."""
    dense = x.stride(-1) == 1 and (axes == 1 or x.stride(-2) == x.shape[-1])
    return x if dense else x.contiguous()

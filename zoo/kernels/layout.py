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

    @classmethod
    def of(
        cls, lengths: Sequence[int], parents: Sequence[int | None] | None = None, device: torch.device | str = "cpu"
    ) -> Self:
        """Segments of these lengths. `parents[s]` is the segment that `s` continues; a parent has no parent."""
        lengths = [operator.index(length) for length in lengths]
        if not lengths or min(lengths) < 1:
            raise InputError(f"there must be a segment, and each needs a token; the lengths are {list(lengths)}")
        parents = [None] * len(lengths) if parents is None else parents
        if len(parents) != len(lengths):
            raise InputError(f"{len(lengths)} segments need {len(lengths)} parents, not {len(parents)}")
        for child, parent in enumerate(parents):
            if parent is not None and not (0 <= parent < len(lengths) and parents[parent] is None):
                raise InputError(f"the parent of segment {child} must be a segment that has no parent, not {parent}")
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

    def __len__(self) -> int:
        return self.parents.shape[0]

    @functools.cached_property
    def _generations(self) -> "Generations":
        return _split_generations(self)


@dataclass(frozen=True)
class Generations:
    """Segments with parents, as two sets without: those that continue nothing, and then the others."""

    roots: Segments
    children: Segments
    parents: Tensor  # int64: each child's place among the roots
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
    roots = [index for index, parent in enumerate(segments.lineage) if parent is None]
    children = [index for index, parent in enumerate(segments.lineage) if parent is not None]
    place_among_roots: dict[int | None, int] = {root: index for index, root in enumerate(roots)}
    order = None
    if roots[-1] >= len(roots):
        rows = torch.arange(segments.tokens, device="cpu").split(segments.lengths)
        order = torch.cat([rows[index] for index in roots + children]).to(device)
    return Generations(
        Segments.of([segments.lengths[index] for index in roots], device=device),
        Segments.of([segments.lengths[index] for index in children], device=device),
        torch.tensor([place_among_roots[segments.lineage[child]] for child in children], device=device),
        order,
    )


def table_of_packed(segments: Segments) -> PageTable:
    """For keys that are not cached, as pages of one row: each segment's rows, after those of its parent."""
    starts, parent = segments.starts, segments.parents.clamp(min=0)
    counts = starts.diff()
    inherited = (counts[parent] * (segments.parents >= 0))[:, None]
    places = torch.arange(longest_context(segments), dtype=torch.int32, device=starts.device)
    rows = torch.where(places < inherited, starts[parent, None], starts[:-1, None] - inherited) + places
    return PageTable(rows, counts + inherited[:, 0])


def longest_context(segments: Segments) -> int:
    """A bound on the tokens of any segment together with those of its parent."""
    return min(segments.tokens, 2 * segments.longest) if segments.has_parents else segments.longest


def block_slots(segments: Segments, size: int) -> int:
    """Room for every block of `size` tokens, when block b of segment s takes slot starts[s] // size + s + b."""
    return segments.tokens // size + len(segments)


def state_tensors(states: States | None) -> tuple[Tensor | None, ...]:
    """The four fields as a kernel's arguments."""
    return (states.initial, states.final, states.read, states.write) if states else (None,) * 4


def unit_stride(x: Tensor, axes: int = 1) -> Tensor:
    """`x` with its last `axes` axes dense. Its rows may be any distance apart, so slices of a row are not copied."""
    dense = x.stride(-1) == 1 and (axes == 1 or x.stride(-2) == x.shape[-1])
    return x if dense else x.contiguous()

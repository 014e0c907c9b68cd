"""How tokens lie in a packed tensor, and how keys and values lie in pages."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from zoo.errors import InputError


@dataclass(frozen=True)
class Segments:
    """The sequences that lie end to end along the first axis of a packed tensor. Make one with `Segments.of`."""

    starts: Tensor  # int32 [S + 1]: segment s is rows starts[s] to starts[s + 1]
    parents: Tensor  # int32 [S]: the segment that s continues, or -1
    tokens: int  # these two are known on the host, so sizing a launch never waits for the device
    longest: int

    @classmethod
    def of(
        cls, lengths: Sequence[int], parents: Sequence[int | None] | None = None, device: torch.device | str = "cpu"
    ) -> Self:
        """Segments of these lengths. `parents[s]` is the segment that `s` continues; a parent has no parent."""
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
            sum(lengths),
            max(lengths),
        )

    def __len__(self) -> int:
        return self.parents.shape[0]


@dataclass(frozen=True)
class Pages:
    """One layer's stored keys and values. Slot `n` is row `n % page_size` of page `n // page_size`."""

    keys: Tensor  # [pages, kv_heads, page_size, D], contiguous
    values: Tensor  # the same


@dataclass(frozen=True)
class PageTable:
    """Where each segment's keys and values are stored. The kernels trust its entries, which live on the device."""

    pages: Tensor  # int32 [S, most pages]: each segment's pages in order; surplus entries are never read
    lengths: Tensor  # int32 [S]: its stored tokens, the last of which are the segment's own


def unit_stride(x: Tensor, axes: int = 1) -> Tensor:
    """`x` with its last `axes` axes dense. Its rows may be any distance apart, so slices of a row are not copied."""
    dense = x.stride(-1) == 1 and (axes == 1 or x.stride(-2) == x.shape[-1])
    return x if dense else x.contiguous()

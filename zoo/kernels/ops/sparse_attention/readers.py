"""For the backward pass: which queries read each block of slots. A block's sums then need no atomics."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

BLOCK_SLOTS = 16
_MOST_ENTRIES = 1 << 23  # that are sorted at once


class Readers(NamedTuple):
    """Block b is read by `entries[bounds[b] : bounds[b + 1]]`, in ascending order."""

    entries: Tensor  # int64: places in the flattened slots [T, K], so an entry's query is entry // K
    bounds: Tensor  # int64 [blocks + 1]


def readers(slots: Tensor, blocks: int) -> Iterator[Readers]:
    """For one run of queries after another."""
    width = slots.shape[1]
    numbers, step = torch.arange(blocks + 1, dtype=slots.dtype, device=slots.device), max(1, _MOST_ENTRIES // width)
    for first in range(0, len(slots), step):
        sorted_blocks, order = (slots[first : first + step].flatten() // BLOCK_SLOTS).sort(stable=True)
        yield Readers(order.add_(first * width), torch.searchsorted(sorted_blocks, numbers))

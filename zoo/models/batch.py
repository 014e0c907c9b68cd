"""The one description of a packed forward pass: prefill, decode and a shared prefix differ only in this."""

from collections import UserDict
from collections.abc import Hashable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor, nn

from zoo.errors import InputError
from zoo.kernels import PageTable, Segments
from zoo.kernels.tree import inherited_lengths
from zoo.models.layers.rope import Rope


@dataclass(frozen=True)
class Stored:
    """Where the sequences of a batch keep what they have read. Layers reach it through the states that they declare."""

    tensors: Mapping[Hashable, Tensor]  # the pool's memory for each declared state
    table: PageTable
    slots: Tensor  # int32 [T]: each new token's page times the page size, plus its row there
    read: Tensor  # int32 [S]: the slot that holds each sequence's state, or -1 for a new one
    write: Tensor  # int32 [S]: the slot for its state after this pass
    snapshots: Mapping[Hashable, Tensor]  # while drafts are checked: room for each slot state after every token


@dataclass(frozen=True)
class VisualTokens:
    """The tokens of a batch that stand for pixels."""

    rows: Tensor  # int64 [n]: which of the T tokens they are
    features: Tensor  # [n, levels, H]: level 0 replaces the embedding, and level i + 1 is added after block i


@dataclass(frozen=True)
class Batch:
    """T tokens of several sequences, end to end. `Batch.pack` makes one for text with no cache."""

    segments: Segments
    positions: Tensor  # int64 [3, T]: time, height and width, which are equal for text
    stored: Stored | None = None
    visual: VisualTokens | None = None
    # If given, each block with experts leaves its router's logits here. FSDP2 would copy a dict, and cast its tensors.
    routing: MutableMapping[nn.Module, Tensor] | None = None
    ids: Tensor | None = field(default=None, kw_only=True)  # int64 [T]; None if the caller gave only embeddings
    # What the engine has read on the host for each layer that looks up rows of a table.
    looked_up: Mapping[nn.Module, Tensor] = field(default_factory=dict, kw_only=True)
    # Each attention branch that is a key here leaves its weights under it, as [heads, T, T] for each sequence.
    attention: MutableMapping[nn.Module, list[Tensor]] | None = field(default=None, kw_only=True)
    _angles: UserDict[object, tuple[Tensor, Tensor]] = field(
        default_factory=UserDict, repr=False, compare=False, kw_only=True
    )

    @classmethod
    def pack(
        cls, lengths: Sequence[int], parents: Sequence[int | None] | None = None, device: torch.device | str = "cpu"
    ) -> Self:
        """Sequences of these lengths. One with a parent (an index into `lengths`) continues it, to any depth."""
        segments = Segments.of(lengths, parents, device)
        firsts = inherited_lengths(segments.lengths, segments.lineage)
        steps = [first + i for first, length in zip(firsts, lengths, strict=True) for i in range(length)]
        return cls(segments, torch.tensor(steps, device=device).expand(3, -1))

    def __post_init__(self) -> None:
        if self.positions.shape != (3, self.segments.tokens):
            raise InputError(f"positions must have shape [3, {self.segments.tokens}], not {list(self.positions.shape)}")

    def angles(self, rope: Rope) -> tuple[Tensor, Tensor]:
        """Cosines and sines at these positions, computed for the first layer that asks."""
        if torch.compiler.is_compiling():  # A graph cannot look up a tensor by its identity.
            return rope.angles(self.positions)
        if (key := (rope.config, self.positions)) not in self._angles:
            self._angles[key] = rope.angles(self.positions)
        return self._angles[key]

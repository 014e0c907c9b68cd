"""Layers that look up rows of a table by each token and those before it. The table never leaves its files.

The host reads the rows. The engine does that before a step and passes them in the batch, so that the step can be
recorded. In any other pass the layer asks for them itself, and remembers the last tokens in a slot.
"""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from zoo.errors import InputError
from zoo.kernels.tree import parents_first
from zoo.models.batch import Batch
from zoo.models.layers.split import WHOLE
from zoo.models.layers.state import SlotState

Integers = NDArray[np.int64]
NO_TOKEN = -1  # stands before the first token of a sequence


class HostTensor(Protocol):
    """No parameter or buffer: it stays on the host whatever the model's device, and is never trained."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def whole(self) -> Tensor: ...

    def read(self, rows: Integers) -> NDArray[Any]:
        """These rows, with floats widened to fp32."""

    def read_ahead(self, rows: Integers) -> None:
        """Begin to fetch these rows from the disk, without waiting."""


class Lookup(nn.Module):
    """The base of such layers. Each token's output [width] depends on its id and the `reach` ids before it."""

    def __init__(self, index: int, reach: int, width: int) -> None:
        super().__init__()
        self.reach, self.width = reach, width
        self._last_ids = SlotState("last ids", index, (reach,), split=WHOLE, dtype=torch.int64)  # each less NO_TOKEN

    def host_tensors(self) -> Mapping[str, HostTensor]:
        """What a checkpoint holds of this layer, by the names below its own."""
        raise NotImplementedError

    def attach(self, tensors: Mapping[str, HostTensor], where: str) -> None:
        """Take a checkpoint's tensors in place of the random ones. `where` begins their names in an error."""
        raise NotImplementedError

    def read(self, windows: Integers) -> NDArray[np.float32]:
        """Ids [T, reach + 1], each token last in its row, to [T, width]."""
        raise NotImplementedError

    def read_ahead(self, windows: Integers) -> None:
        raise NotImplementedError

    def windows(self, ids: Sequence[int], earlier: Sequence[int]) -> Integers:
        """For consecutive tokens of one sequence, which `earlier` ones precede."""
        before = [*[NO_TOKEN] * self.reach, *earlier[-self.reach :]][-self.reach :]
        return np.lib.stride_tricks.sliding_window_view(np.array([*before, *ids], np.int64), self.reach + 1)

    def forward(self, batch: Batch) -> Tensor:
        """fp32 [T, width] on the batch's device."""
        if self in batch.looked_up:
            return batch.looked_up[self]
        if batch.ids is None:
            raise InputError("this model looks up n-grams of token ids, so it needs input_ids and not inputs_embeds")
        if batch.ids.is_meta:
            return batch.ids.new_empty(len(batch.ids), self.width, dtype=torch.float32)
        ids, histories = batch.ids.tolist(), (self._last_ids.read(batch) + NO_TOKEN).tolist()
        by_segment = [ids[start:end] for start, end in itertools.pairwise(batch.segments.starts.tolist())]
        for segment in parents_first(batch.segments.lineage):
            if (parent := batch.segments.lineage[segment]) is not None:
                histories[segment] = (histories[parent] + by_segment[parent])[-self.reach :]
        windows = np.concatenate(list(map(self.windows, by_segment, histories)))
        self._last_ids.write(batch, torch.from_numpy(windows[:, 1:] - NO_TOKEN).to(batch.ids.device))
        return torch.from_numpy(self.read(windows)).to(batch.ids.device)


def lookups_of(network: nn.Module) -> dict[str, Lookup]:
    return {path: module for path, module in network.named_modules() if isinstance(module, Lookup)}


def host_tensors_of(network: nn.Module) -> Iterator[tuple[str, HostTensor]]:
    """With their full names."""
    for path, lookup in lookups_of(network).items():
        yield from ((f"{path}.{name}", tensor) for name, tensor in lookup.host_tensors().items())


class InMemory:
    """A small `HostTensor`."""

    def __init__(self, values: Integers) -> None:
        self._values, self.shape, self.dtype = values, values.shape, torch.int64

    def whole(self) -> Tensor:
        return torch.from_numpy(self._values)

    def read(self, rows: Integers) -> NDArray[Any]:
        return self._values[rows]

    def read_ahead(self, rows: Integers) -> None:
        pass


class RandomRows:
    """A `HostTensor` for a model with random weights. Its rows repeat, so a table of any size takes little memory."""

    _DISTINCT = 4093
    dtype = torch.float32

    def __init__(self, first_row: int, shape: tuple[int, int], std: float) -> None:
        self._first_row, self.shape, self._std = first_row, shape, std

    def whole(self) -> Tensor:
        return torch.from_numpy(self.read(np.arange(self.shape[0])))

    def read(self, rows: Integers) -> NDArray[Any]:
        noise = _noise(self._DISTINCT, self.shape[1])
        return noise[(rows + self._first_row) % self._DISTINCT] * np.float32(self._std)

    def read_ahead(self, rows: Integers) -> None:
        pass


@functools.cache
def _noise(rows: int, width: int) -> NDArray[np.float32]:
    return np.random.default_rng(0).standard_normal((rows, width), np.float32)

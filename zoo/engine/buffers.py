"""The memory that a step's inputs are written into. It is allocated once, so a recorded step finds them there."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from zoo.engine import limits
from zoo.models.layers.state import PAGE_SIZE
from zoo.models.network import Network

MAX_VERIFIED = 64  # tokens in a step of fixed shape


class Buffers:
    def __init__(self, network: Network) -> None:
        self._device = network.device
        self._memory: dict[str, Tensor] = {}
        self._tokens = limits.prefill_chunk(network) + 8 * limits.MAX_RUNNING + MAX_VERIFIED
        self._rows = max(MAX_VERIFIED, 2 * limits.MAX_RUNNING)
        self._pages = max(1024, 4 * math.ceil(network.config.context_length / PAGE_SIZE))
        # Text, pictures and drafts all enter the blocks from here, in whatever shape the model gives a token.
        self.embeddings = self._allocate((self._tokens, *network.embedding_shape), network.dtype)
        self.hidden = self._allocate((4 * MAX_VERIFIED, network.config.hidden_size), network.dtype)

    def by_token(self, name: str, values: NDArray[Any]) -> Tensor:
        """Up to three values for each token of the largest step."""
        return self._put(name, values, 3 * self._tokens)

    def by_row(self, name: str, values: NDArray[Any]) -> Tensor:
        """A row of values, always of one width, for each token that is chosen."""
        return self._put(name, values, self._rows * math.prod(values.shape[1:]))

    def indices(self, name: str, arrays: list[NDArray[np.int32]]) -> list[Tensor]:
        """The arrays that `pool.locate` gives, on the device."""
        slots, table, *by_sequence = arrays
        rest = self.by_token(f"{name} sequences", np.stack(by_sequence))
        return [
            self.by_token(f"{name} slots", slots),
            self._put(f"{name} table", table, self._rows * self._pages),
            *rest,
        ]

    def _put(self, name: str, values: NDArray[Any], capacity: int) -> Tensor:
        source = torch.from_numpy(np.ascontiguousarray(values))
        if name not in self._memory:
            self._memory[name] = self._allocate((capacity,), source.dtype)
        return self._memory[name].narrow(0, 0, source.numel()).view(source.shape).copy_(source)

    @torch.inference_mode(False)
    def _allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, device=self._device, dtype=dtype)

"""A table of embeddings of hashed n-grams, in shards that stay in their files.

For each order from 2 on, the last so many ids are each multiplied by a number of their own, and joined by XOR. Each of
the order's heads takes that modulo its own prime, and reads that row of its part of the table.
"""

import itertools
import math
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from zoo.errors import CheckpointError
from zoo.models.config import Config
from zoo.models.layers.lookup import NO_TOKEN, HostTensor, InMemory, Integers, Lookup, RandomRows

_MULTIPLIERS, _SIZES, _OFFSETS = "layer_multipliers", "ngram_heads_vocab_sizes", "ngram_heads_offsets"
_UNSHARDED, _SHARD = "ngram_embedding.weight", "ngram_embedding.shard_{}.weight"


@dataclass(frozen=True)
class TableSizes:
    longest: int  # the tokens in the longest n-gram
    heads_per_order: int
    width: int  # of all heads' rows together
    end_token: int  # Nothing at or before it is part of a later n-gram.
    least_rows: int  # of one head
    row_multiple: int  # that the whole table is padded to
    shards: int


class NgramTable(Lookup):
    def __init__(self, config: Config, index: int, sizes: TableSizes, earlier_tables: int) -> None:
        """It begins with random rows. Its heads take the primes that follow those of the model's earlier tables."""
        super().__init__(index, sizes.longest - 1, sizes.width)
        self.sizes = sizes
        self._heads = heads = self.reach * sizes.heads_per_order
        primes = list(itertools.islice(_primes(sizes.least_rows), earlier_tables * heads, (earlier_tables + 1) * heads))
        self._rows = math.ceil(sum(primes) / sizes.row_multiple) * sizes.row_multiple
        odd_numbers = range(1, 2**63 // config.vocab_size, 2)
        numbers = {
            _MULTIPLIERS: random.Random(index).sample(odd_numbers, sizes.longest),
            _SIZES: primes,
            _OFFSETS: [0, *itertools.accumulate(primes[:-1])],
        }
        tensors: dict[str, HostTensor] = {name: InMemory(np.array(x, np.int64)) for name, x in numbers.items()}
        step = math.ceil(self._rows / sizes.shards)
        for shard, first in enumerate(range(0, self._rows, step)):
            shape = min(step, self._rows - first), sizes.width // heads
            tensors[_SHARD.format(shard)] = RandomRows(first, shape, config.initializer_range)
        self.attach(tensors, "")

    def host_tensors(self) -> Mapping[str, HostTensor]:
        return self._tensors

    def attach(self, tensors: Mapping[str, HostTensor], where: str) -> None:
        numbered = map(_SHARD.format, itertools.count())
        names = [_UNSHARDED] if _UNSHARDED in tensors else list(itertools.takewhile(tensors.__contains__, numbered))
        shards = [tensors[name] for name in names]
        lengths = {_MULTIPLIERS: self.reach + 1, _SIZES: self._heads, _OFFSETS: self._heads}
        for name, length in lengths.items():
            if name not in tensors or (tensors[name].shape, tensors[name].dtype) != ((length,), torch.int64):
                raise CheckpointError(
                    f"the checkpoint needs {where}{name} as {length} integers of 64 bits; was it cast to floats?"
                )
        for name, shard in zip(names, shards, strict=True):
            if shard.shape[1:] != (self.width // self._heads,) or not shard.dtype.is_floating_point:
                raise CheckpointError(f"{where}{name} must have rows of {self.width // self._heads} floats")
        first_rows = np.cumsum([0, *(shard.shape[0] for shard in shards)])
        if first_rows[-1] != self._rows:
            cause = (
                f"the checkpoint lacks {_SHARD.format(len(shards))}" if first_rows[-1] < self._rows else "it is larger"
            )
            raise CheckpointError(
                f"{where}ngram_embedding has {first_rows[-1]:,} rows, and config.json makes it {self._rows:,}; "
                f"{cause}, or that config is not its own"
            )
        if surplus := sorted(tensors.keys() - {*names, *lengths}):
            raise CheckpointError(
                f"the model has no place for {where}{surplus[0]}; is config.json the checkpoint's own?"
            )
        multipliers, primes, offsets = (tensors[name].read(np.arange(length)) for name, length in lengths.items())
        if primes.min() < 1 or offsets.min() < 0 or (offsets > self._rows - primes).any():
            raise CheckpointError(f"{where}{_SIZES} and {_OFFSETS} reach outside the table; download it again")
        self._tensors, self._shards, self._first_rows = dict(tensors), shards, first_rows
        self._multipliers, self._primes, self._offsets = multipliers, primes, offsets

    def read(self, windows: Integers) -> NDArray[np.float32]:
        distinct, places = np.unique(self._rows_for(windows).ravel(), return_inverse=True)
        by_shard = list(self._by_shard(distinct))
        for shard, rows in by_shard:  # The disk then works on all of them at once.
            shard.read_ahead(rows)
        values = np.concatenate([shard.read(rows) for shard, rows in by_shard])
        return values[places].reshape(len(windows), self.width)

    def read_ahead(self, windows: Integers) -> None:
        for shard, rows in self._by_shard(np.unique(self._rows_for(windows))):
            shard.read_ahead(rows)

    def _rows_for(self, windows: Integers) -> Integers:
        """[T, heads]"""
        newest_first, end_token = windows[:, ::-1].copy(), self.sizes.end_token
        earlier = newest_first[:, 1:]
        earlier[np.logical_or.accumulate((earlier == end_token) | (earlier == NO_TOKEN), axis=1)] = end_token
        hashes = np.bitwise_xor.accumulate(newest_first * self._multipliers, axis=1)[:, 1:]
        return hashes.repeat(self.sizes.heads_per_order, axis=1) % self._primes + self._offsets

    def _by_shard(self, sorted_rows: Integers) -> Iterator[tuple[HostTensor, Integers]]:
        bounds = sorted_rows.searchsorted(self._first_rows)
        for index in np.flatnonzero(np.diff(bounds)):
            yield self._shards[index], sorted_rows[bounds[index] : bounds[index + 1]] - self._first_rows[index]

    def extra_repr(self) -> str:
        return f"[{self._rows}, {self.width // self._heads}] in {len(self._shards)} shards"


def _primes(least: int) -> Iterator[int]:
    return (n for n in itertools.count(max(2, least)) if all(n % factor for factor in range(2, math.isqrt(n) + 1)))

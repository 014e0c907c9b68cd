"""The cache that users hold."""

import weakref
from typing import Any

from zoo.cache.pool import CachedSequence, Pool
from zoo.errors import InputError


class Cache:
    """What a model has read of a batch of sequences, from `model.new_cache()`.

    The first call that uses it sets the number of rows. Its memory returns to the model when it is dropped.
    """

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._sequences: list[CachedSequence] = []
        weakref.finalize(self, pool.release, self._sequences).atexit = False

    @property
    def lengths(self) -> list[int]:
        """The tokens held for each row, padding not counted."""
        return [sequence.length for sequence in self._sequences]

    def fork(self) -> "Cache":
        """An independent cache with the same contents. They share memory up to the point where they diverge."""
        twin = Cache(self._pool)
        twin._sequences += map(self._pool.fork, self._sequences)
        return twin

    def __copy__(self) -> "Cache":
        return self.fork()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Cache":
        return self.fork()


def repeated(cache: Cache, count: int) -> Cache:
    """A cache with `count` forks of each row."""
    forks = Cache(cache._pool)
    forks._sequences += (cache._pool.fork(sequence) for sequence in cache._sequences for _ in range(count))
    return forks


def sequences_in(cache: Cache, rows: int, pool: Pool) -> list[CachedSequence]:
    """The cache's sequences, for a pass over this many rows."""
    if not isinstance(cache, Cache):
        raise InputError(f"cache must come from model.new_cache(), and is a {type(cache).__name__}")
    if pool is not cache._pool:
        raise InputError("this cache is another model's, or from before the model was moved; call model.new_cache()")
    if not any(cache.lengths):
        pool.release(cache._sequences)
        cache._sequences[:] = [CachedSequence() for _ in range(rows)]
    if rows != len(cache._sequences):
        raise InputError(f"the cache holds {len(cache._sequences)} rows and the input has {rows}")
    return cache._sequences

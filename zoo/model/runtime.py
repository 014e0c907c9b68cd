"""A model's cache pool and its driver, which are made when they are first needed."""

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from zoo.cache.pool import Pool, free_gpu_memory
from zoo.choices import MAX_RUNNING
from zoo.engine.driver import Driver
from zoo.engine.engine import Engine
from zoo.engine.model_runner import ModelRunner
from zoo.errors import InputError
from zoo.inputs.prompts import PromptReader
from zoo.memory.room import Room
from zoo.models.layers.experts import OnHost
from zoo.models.layers.state import declared_states
from zoo.models.network import Network
from zoo.parallel.mesh import Ranks

PREFIX_MEMORY = 10**9
_making_once = threading.RLock()


@dataclass(frozen=True)
class CacheSettings:
    dtype: torch.dtype | None
    memory: int | None
    prefix_memory: int | None
    int8: bool = False
    max_running: int = MAX_RUNNING


class Runtime:
    """Both are made anew after the network is replaced, moved or cast. A copy of the model starts without them."""

    def __init__(
        self, network: Network, reader: PromptReader, cache: CacheSettings, room: Room, ranks: Ranks | None
    ) -> None:
        self.room = room
        self.ranks = ranks
        self.load_draft_head: Callable[[Network], nn.Module] | None = None
        self._cache = cache
        self._tokenizer_size = reader.vocabulary.size if reader.vocabulary else None
        self._network = network
        self._declared = declared_states(network)
        self._pool: Pool | None = None
        self._driver: Driver | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pool": None, "_driver": None}

    def pool(self, network: Network) -> Pool:
        if not hasattr(network, "decoder"):
            raise InputError(f"model.network must be a zoo.models.Network, and a {type(network).__name__} is none")
        wanted_dtype = self._cache.dtype or network.dtype
        with _making_once:
            if network is not self._network:
                self._follow(network)
            pool = self._pool
            if pool is None or (pool.declared, pool.device, pool.dtype) != (
                self._declared,
                network.device,
                wanted_dtype,
            ):
                on_gpu = network.device.type == "cuda"
                self._pool = pool = Pool(
                    self._declared, network.device, wanted_dtype, self._cache.memory, frugal=self.room.limited,
                    free_memory=functools.partial(free_gpu_memory, network.device) if on_gpu else None,
                    lockstep=self.ranks is not None, int8=self._cache.int8,
                )  # fmt: skip
            return pool

    def driver(self, network: Network) -> Driver:
        with _making_once:
            pool = self.pool(network)
            runner = self._driver.engine.runner if self._driver else None
            if runner and (runner.pool is not pool or runner.buffers.embeddings.dtype != network.dtype):
                self.drop_driver()
            self._driver = self._driver or Driver(self._new_engine(network, pool))
            return self._driver

    def bound_cache_by_default(self, size: int) -> None:
        """Limits a cache that nothing else limits. Call it before the model has run."""
        if self._cache.memory is None and not self.room.limited:
            self._cache = replace(self._cache, memory=size)
            self._pool = None

    def expect_change(self) -> None:
        """Called after zoo's own edits of the network, so that steps on other threads notice them too."""
        if driver := self._driver:
            driver.engine.watcher.expect_change()

    def forget(self) -> None:
        """Drop all that was computed from the network: remembered prefixes and recorded steps."""
        if driver := self._driver:
            with driver.engine.pool.lock:
                driver.engine.forget()

    def drop_driver(self) -> None:
        """Let go of everything that points at the weights."""
        self.forget()
        self._driver = None

    def _follow(self, network: Network) -> None:
        self.drop_driver()
        if network.config != self._network.config:  # The checkpoint's draft head would not fit.
            self.load_draft_head = None
        self._declared = declared_states(network)
        self._network = network

    def _new_engine(self, network: Network, pool: Pool) -> Engine:
        vocab_size = min(network.config.vocab_size, self._tokenizer_size or network.config.vocab_size)
        # NCCL's watchdog cannot see into a CUDA graph, and a group cannot be closed while one lives.
        can_record = not self.room.limited and not (self.ranks and network.device.type != "cpu")
        can_record &= not any(isinstance(getattr(module, "place", None), OnHost) for module in network.modules())
        if can_record and network.device.type == "cuda":
            pool.start_large()
        prefix_memory = PREFIX_MEMORY if self._cache.prefix_memory is None else self._cache.prefix_memory
        return Engine(
            ModelRunner(network, pool, vocab_size, can_record, self._cache.max_running),
            self.room,
            0 if self.room.limited else prefix_memory,
            self.load_draft_head and functools.partial(self.load_draft_head, network),
        )

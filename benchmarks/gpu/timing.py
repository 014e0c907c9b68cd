"""Timing on the device, and the two rates that bound every kernel."""

import functools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

Work = Callable[[], object]
_CALLS = 10
_HEAD_START_CYCLES = 4_000_000  # The device idles this long, so that Python can queue all the timed work first.


@dataclass(frozen=True)
class Bench:
    """The device and its timer. With `toy`, sizes are tiny, so that Triton's interpreter can stand in for a GPU."""

    toy: bool

    @property
    def device(self) -> torch.device:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.device.type == "cuda" and torch.cuda.is_bf16_supported(False) else torch.float16

    def size(self, full: int, toy: int) -> int:
        return toy if self.toy else full

    def random(self, *shape: int, scale: float = 1.0) -> Tensor:
        return torch.empty(shape, device=self.device, dtype=self.dtype).normal_(std=scale)

    def seconds(self, work: Work, graphed: bool = False) -> float:
        """Seconds for one call with a cold L2 cache.

        CUDA events are too coarse for a few microseconds. With `graphed`, a graph of several calls is timed, less a
        graph that only flushes the cache.
        """
        if self.device.type == "cpu":
            start = time.perf_counter()
            work()
            return time.perf_counter() - start
        work()
        if not graphed:
            return statistics.median(self._timed(work) for _ in range(_CALLS))
        graphs = [torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()]
        self._flush_l2()
        for graph, call in zip(graphs, (work, lambda: None), strict=True):
            with torch.cuda.graph(graph):
                for _ in range(_CALLS):
                    self._flush_l2()
                    call()
        with_work, flush_only = (
            statistics.median(self._timed(graph.replay) for _ in range(_CALLS)) for graph in graphs
        )
        return max(1e-7, (with_work - flush_only) / _CALLS)

    @functools.cached_property
    def bandwidth(self) -> float:
        """Bytes a second that the device reads from its memory."""
        values = torch.ones(self.size(1 << 29, 1 << 12), device=self.device)
        return values.nbytes / self.seconds(values.sum)

    @functools.cached_property
    def flops(self) -> float:
        """FLOP/s of a large square matrix product."""
        square = self.random(side := self.size(8192, 32), side)
        return 2 * side**3 / self.seconds(lambda: square @ square)

    @functools.cached_property
    def _filler(self) -> Tensor:
        return torch.zeros(1 << 25, device=self.device)

    def _flush_l2(self) -> None:
        self._filler.sum()  # Evict L2 by reading: writing would leave dirty lines for the timed kernel to write back.

    def _timed(self, work: Work) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(_HEAD_START_CYCLES)
        self._flush_l2()
        start.record()
        work()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000

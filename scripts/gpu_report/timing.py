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
_HEAD_START = 4_000_000  # Cycles for which the device idles, while Python queues the work that is then timed.


@dataclass(frozen=True)
class Bench:
    """A `toy` one has tiny sizes, and without a GPU runs in Triton's interpreter. Its times mean nothing."""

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
        """Of one call with a cold L2 cache. Work of a few microseconds is `graphed`, since events are too coarse."""
        if self.device.type == "cpu":
            start = time.perf_counter()
            work()
            return time.perf_counter() - start
        work()
        if not graphed:
            return statistics.median(self._timed(work) for _ in range(_CALLS))
        graphs = [torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()]
        self._flush()
        for graph, own in zip(graphs, (work, lambda: None), strict=True):
            with torch.cuda.graph(graph):
                for _ in range(_CALLS):
                    self._flush()
                    own()
        both, flushing = (statistics.median(self._timed(graph.replay) for _ in range(_CALLS)) for graph in graphs)
        return max(1e-7, (both - flushing) / _CALLS)

    @functools.cached_property
    def bandwidth(self) -> float:
        """Bytes a second, reading."""
        values = torch.ones(self.size(1 << 29, 1 << 12), device=self.device)
        return values.nbytes / self.seconds(values.sum)

    @functools.cached_property
    def flops(self) -> float:
        square = self.random(side := self.size(8192, 32), side)
        return 2 * side**3 / self.seconds(lambda: square @ square)

    @functools.cached_property
    def _filler(self) -> Tensor:
        return torch.zeros(1 << 25, device=self.device)

    def _flush(self) -> None:
        self._filler.sum()  # Reading leaves no dirty lines for the next kernel to write back.

    def _timed(self, work: Work) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(_HEAD_START)
        self._flush()
        start.record()
        work()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000

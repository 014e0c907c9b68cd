"""Steps of fixed shape, recorded once and replayed: as CUDA graphs on a GPU, and as tapes on the CPU kernels."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zoo.kernels.cpu.tape import Tape
from zoo.kernels.garbage_collection import no_garbage_collection
from zoo.models.network import Network
from zoo.models.revision import Revision

Work = Callable[[], list[Tensor]]

# A tape holds the activations of every block, and a step of more tokens takes long enough to hide Python.
_MAX_TAPES, _MAX_TAPED_TOKENS = 8, 16
_MAX_GRAPHS = 128


class Shape(NamedTuple):
    """Steps of one shape share a recording."""

    pool: str  # the name of the pool that it reads
    moves: int  # how often that pool's memory has moved
    sizes: Hashable


class Graph:
    """A CUDA graph with the interface of a tape. Graphs share one pool, so read one's results before another runs."""

    def __init__(self, device: torch.device, memory: Any, stream: torch.cuda.Stream) -> None:
        self._device, self._memory, self._stream, self._graph = device, memory, stream, torch.cuda.CUDAGraph()

    def record(self, work: Work) -> list[Tensor]:
        """Run the work once to compile and tune kernels, then capture it. A step never reads what it writes over."""
        with torch.cuda.device(self._device):
            stream = self._stream
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                work()
            torch.cuda.current_stream().wait_stream(stream)
            capture = torch.cuda.graph(self._graph, pool=self._memory, stream=stream, capture_error_mode="thread_local")
            with no_garbage_collection(), capture:  # Freeing an old graph is not allowed during a capture.
                results = work()
        self.replay()
        return results

    def replay(self) -> None:
        with torch.cuda.device(self._device):
            self._graph.replay()


class Recordings:
    def __init__(self, network: Network, enabled: bool) -> None:
        self._device = network.device
        tuned = {"cpu": "cpu", "cuda": "triton"}.get(self._device.type)
        all_tuned = tuned is not None and all(choice in ("auto", tuned) for choice in network.kernels.choices.values())
        self.enabled = enabled and all_tuned
        self._kept: dict[Shape, tuple[Tape | Graph, list[Tensor], Work]] = {}
        self._revision = Revision()
        self._memory: Any = None

    @property
    def active(self) -> bool:
        return self.enabled and self._revision.can_record

    @property
    def count(self) -> int:
        return len(self._kept)

    @property
    def latest(self) -> tuple[Tape | Graph, list[Tensor]]:
        """The recording that ran last, and its results."""
        return next(reversed(self._kept.values()))[:2]

    def tapes(self, tokens: int) -> bool:
        """Whether a decode step of so many tokens is replayed from a tape."""
        return self.active and self._device.type == "cpu" and tokens <= _MAX_TAPED_TOKENS

    def follow(self, revision: Revision) -> bool:
        """Drop all recordings if the network's structure is not the one that they were made with, and say so."""
        if has_changed := revision.structure != self._revision.structure:
            self.clear()
        self._revision = revision
        return has_changed

    def clear(self) -> None:
        self._kept, self._memory = {}, None

    def run(self, shape: Shape, tokens: int, work: Work) -> list[Tensor]:
        """Do the work of a step of this shape: by a replay if there is a recording, and else in Python."""
        on_cpu = self._device.type == "cpu"
        if not (self.tapes(tokens) if on_cpu else self.active):
            return work()
        if shape in self._kept:
            self._kept[shape] = recording, results, _ = self._kept.pop(shape)
            recording.replay()
            return results
        if len(self._kept) >= (_MAX_TAPES if on_cpu else _MAX_GRAPHS):
            del self._kept[next(iter(self._kept))]
        recording = self._blank()
        results = recording.record(work)
        self._kept[shape] = recording, results, work  # The function keeps alive the tensors that it reads.
        # Those for memory that has moved are of no use. They go last, since graphs share a pool only while one lives.
        self._kept = {
            old: kept for old, kept in self._kept.items() if old.pool != shape.pool or old.moves == shape.moves
        }
        return results

    def _blank(self) -> Tape | Graph:
        if self._device.type == "cpu":
            return Tape()
        # Captures reuse each other's memory only if they are made on one stream.
        self._memory = self._memory or (torch.cuda.graph_pool_handle(), torch.cuda.Stream(self._device))
        return Graph(self._device, *self._memory)

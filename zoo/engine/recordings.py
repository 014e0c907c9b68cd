"""Steps of fixed shape, recorded once and replayed: as CUDA graphs on a GPU, and as tapes on the CPU kernels."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from zoo.kernels.cpu.tape import Tape
from zoo.models.layers.decoder import Network

Work = Callable[[], list[Tensor]]

# A tape holds the activations of every block, and a step of more tokens takes long enough to hide Python.
_MOST_TAPES, _MOST_TAPED_TOKENS = 8, 16
_MOST_GRAPHS = 128


class Graph:
    """A CUDA graph with the interface of a tape. Graphs share one pool, so read one's results before another runs."""

    def __init__(self, device: torch.device, memory: Any, stream: torch.cuda.Stream) -> None:
        self._device, self._memory, self._stream, self._graph = device, memory, stream, torch.cuda.CUDAGraph()

    def record(self, work: Work) -> list[Tensor]:
        """A step reads nothing that it writes, so the run that compiles its kernels changes no result."""
        with torch.cuda.device(self._device):
            stream = self._stream
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                work()
            torch.cuda.current_stream().wait_stream(stream)
            with torch.cuda.graph(self._graph, pool=self._memory, stream=stream, capture_error_mode="thread_local"):
                results = work()
        self.replay()
        return results

    def replay(self) -> None:
        with torch.cuda.device(self._device):
            self._graph.replay()


class Recordings:
    def __init__(self, network: Network, enabled: bool) -> None:
        self._device = network.device
        own = {"cpu": "cpu", "cuda": "triton"}.get(self._device.type)
        self._possible = (
            enabled and own is not None and all(how in ("auto", own) for how in network.kernels.choices.values())
        )
        self._kept: dict[Hashable, tuple[Tape | Graph, list[Tensor], Work]] = {}
        self._structure: object = None
        self._memory: Any = None

    @property
    def active(self) -> bool:
        return self._possible and self._structure is not None

    def follow(self, structure: object) -> None:
        """Everything that recordings depend on besides their keys, or None if steps have to run in Python."""
        if structure is not self._structure and structure != self._structure:
            self.clear()
            self._structure = structure

    def clear(self) -> None:
        """A recording holds the settings that it was made with, such as a norm's `eps`, and cannot see them change."""
        self._kept, self._memory = {}, None

    def run(self, key: Hashable, tokens: int, work: Work) -> list[Tensor]:
        on_cpu = self._device.type == "cpu"
        if not self.active or (on_cpu and tokens > _MOST_TAPED_TOKENS):
            return work()
        if key in self._kept:
            self._kept[key] = recording, results, _ = self._kept.pop(key)
            recording.replay()
            return results
        if len(self._kept) >= (_MOST_TAPES if on_cpu else _MOST_GRAPHS):
            del self._kept[next(iter(self._kept))]
        recording = self._blank()
        results = recording.record(work)
        self._kept[key] = recording, results, work  # The function keeps alive the tensors that it reads.
        return results

    def _blank(self) -> Tape | Graph:
        if self._device.type == "cpu":
            return Tape()
        # Captures reuse each other's memory only if they are made on one stream.
        self._memory = self._memory or (torch.cuda.graph_pool_handle(), torch.cuda.Stream(self._device))
        return Graph(self._device, *self._memory)

"""How a step's inputs reach the device and its results the host, with one copy for the inputs and no waiting.

The inputs are written into memory that stays where it is, so a recorded step finds them there.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from zoo.engine import limits
from zoo.models.network import Network

MAX_VERIFIED = 64  # tokens in a step of fixed shape
_ALIGNMENT = 16  # Triton compiles a kernel again for a pointer that is aligned otherwise.
_TORCH_DTYPES = {np.dtype(name): getattr(torch, name) for name in ("int32", "int64", "float32", "float64", "uint8")}


class _Layout(NamedTuple):
    """Where arrays of some shapes and dtypes go. Steps in a row mostly have the same."""

    forms: list[Any]
    places: list[NDArray[Any] | None]  # on the host
    tensors: list[Any]
    memory: Tensor
    staged: Tensor | None  # the host's copy of `memory`, unless that is on the host


class Buffers:
    def __init__(self, network: Network, max_running: int) -> None:
        self._device = network.device
        self._inputs: dict[int, Tensor] = {}  # by their size, which is a power of two
        self._layout: _Layout | None = None
        tokens = limits.prefill_chunk(network) + 8 * max_running + MAX_VERIFIED
        # Text, pictures and drafts all enter the blocks from here, in whatever shape the model gives a token.
        self.embeddings = self._allocate((tokens, *network.embedding_shape), network.dtype)
        self.hidden = self._allocate((4 * MAX_VERIFIED, *network.embedding_shape), network.dtype)

    def upload(self, arrays: Sequence[NDArray[Any] | None]) -> list[Any]:
        """A tensor for each array, valid until the next upload. Arrays of the same shapes get the same addresses."""
        forms = [None if array is None else (array.shape, array.dtype) for array in arrays]
        if self._layout is None or self._layout.forms != forms:
            self._layout = self._lay_out(arrays, forms)
        for place, array in zip(self._layout.places, arrays, strict=True):
            if place is not None:
                place[...] = array
        if self._layout.staged is not None:
            self._layout.memory.copy_(_pinned(self._layout.staged, self._device), non_blocking=True)
        return self._layout.tensors

    @property
    def on_host(self) -> list[Any]:
        """The arrays of the last upload. On a CPU they are the memory of its tensors."""
        assert self._layout
        return self._layout.places

    def _lay_out(self, arrays: Sequence[NDArray[Any] | None], forms: list[Any]) -> _Layout:
        sizes = [0 if array is None else array.nbytes + -array.nbytes % _ALIGNMENT for array in arrays]
        *offsets, size = itertools.accumulate(sizes, initial=0)
        capacity = 1 << size.bit_length()
        if capacity not in self._inputs:
            self._inputs[capacity] = self._allocate((capacity,), torch.uint8)
        memory = self._inputs[capacity].narrow(0, 0, size)
        packed = memory.numpy() if memory.is_cpu else np.empty(size, np.uint8)
        located = list(zip(arrays, offsets, strict=True))
        places = [None if x is None else np.ndarray(x.shape, x.dtype, packed, offset) for x, offset in located]
        tensors = [None if x is None else _view(memory, offset, x) for x, offset in located]
        return _Layout(forms, places, tensors, memory, None if memory.is_cpu else torch.from_numpy(packed))

    @torch.inference_mode(False)
    def _allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, device=self._device, dtype=dtype)


def _view(memory: Tensor, offset: int, like: NDArray[Any]) -> Tensor:
    return memory.narrow(0, offset, like.nbytes).view(_TORCH_DTYPES[like.dtype]).view(like.shape)


def _pinned(values: Tensor, device: torch.device) -> Tensor:
    """A copy from other memory would wait for the card. PyTorch reuses pinned memory only once its copy is done."""
    return values.pin_memory() if device.type == "cuda" else values


class Download:
    """Copies of a step's results, which are begun at once, so that the next step may write over the originals."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.arrived = None
        self._copies = [tensor.to("cpu", non_blocking=tensor.is_cuda, copy=True) for tensor in tensors]
        if tensors and tensors[0].is_cuda:
            self.arrived = torch.cuda.current_stream(tensors[0].device).record_event()

    def wait(self) -> list[Tensor]:
        if self.arrived is not None:
            self.arrived.synchronize()
        return self._copies

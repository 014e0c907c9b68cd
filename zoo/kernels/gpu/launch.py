"""The one place where Triton kernels meet a device. Checks that have no GPU replace `launcher`."""

import functools
import statistics
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import triton

from zoo.errors import KernelError

_TIMED_RUNS = 9
# The card idles this long, so that the host has queued the work before its timing begins.
_HEAD_START_CYCLES = 1_000_000


@dataclass(frozen=True)
class Card:
    """What tile choices need to know of a GPU."""

    name: str
    capability: int  # 90 for Hopper, and 0 for a card that is not NVIDIA's
    shared_memory: int  # bytes that one program may use
    multiprocessors: int
    warp_size: int = 32  # 64 on AMD's data-centre cards

    @property
    def nvidia(self) -> bool:
        return self.capability > 0

    @property
    def matrix_units(self) -> bool:
        """Whether it has any that Triton can use. Triton has no instructions for Turing's."""
        return not self.nvidia or self.capability >= 80

    @property
    def float8(self) -> bool:
        """Whether it converts and multiplies float8 (e4m3) itself."""
        return self.capability >= 89


_INTERPRETER = Card("Triton's interpreter", 86, 99 * 1024, 2)


class Launcher:
    def serves(self, device: torch.device) -> bool:
        return device.type == "cuda" or (device.type == "cpu" and triton.knobs.runtime.interpret)

    def card(self, device: torch.device) -> Card:
        return _card(device) if device.type == "cuda" else _INTERPRETER

    def can_time(self, device: torch.device) -> bool:
        """False in the interpreter, and while a CUDA graph is being captured."""
        if device.type != "cuda":
            return False
        with torch.cuda.device(device):
            return not torch.cuda.is_current_stream_capturing()

    def seconds(self, work: Callable[[], object], device: torch.device) -> float:
        """The median time that the card takes for `work`, with a cold L2 cache and without the host's time."""
        work()  # Compile it.
        with torch.cuda.device(device):
            filler = torch.zeros(torch.cuda.get_device_properties(device).L2_cache_size // 2, device=device)
            runs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_TIMED_RUNS)]
            for start, end in runs:
                filler.sum()  # It is twice the size of the cache. Writing it would leave lines to be written back.
                torch.cuda._sleep(_HEAD_START_CYCLES)
                start.record()
                work()
                end.record()
            end.synchronize()
        return statistics.median(start.elapsed_time(end) for start, end in runs) / 1000

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        device = arguments[0].device
        if device.type == "cuda":
            with torch.cuda.device(device):  # Triton launches on the current card, whichever holds the tensors.
                kernel[grid](*arguments, **constants)
        elif arguments[0].dtype != torch.float32 and any(x.dtype == torch.bfloat16 for x in tensors_among(arguments)):
            raise KernelError(
                "Triton's interpreter computes bfloat16 wrongly; use dtype=torch.float32 or torch.float16"
            )
        else:
            kernel[grid](*arguments, **constants)


def tensors_among(arguments: Iterable[Any]) -> Iterator[torch.Tensor]:
    """Of a launch's arguments, some of which are tuples."""
    for argument in arguments:
        yield from (x for x in (argument if type(argument) is tuple else [argument]) if isinstance(x, torch.Tensor))


@functools.cache
def _card(device: torch.device) -> Card:
    properties = triton.runtime.driver.active.utils.get_device_properties(device.index)
    major, minor = torch.cuda.get_device_capability(device)
    return Card(
        torch.cuda.get_device_name(device),
        0 if torch.version.hip else 10 * major + minor,
        properties["max_shared_mem"],
        properties["multiprocessor_count"],
        properties["warpSize"],
    )


launcher = Launcher()


def card(device: torch.device) -> Card:
    return launcher.card(device)


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """Run `kernel` over `grid` on the device of its first argument."""
    if arguments[0].dtype == torch.float64:
        raise KernelError('the triton kernels do not take torch.float64 tensors; use kernels="reference"')
    if 0 not in grid:
        launcher.launch(kernel, grid, *arguments, **constants, enable_fp_fusion=True)  # Triton 3.10 turns it off.

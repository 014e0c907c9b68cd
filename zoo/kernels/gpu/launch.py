"""The one place where Triton kernels meet a device. Checks that have no GPU replace `launcher`."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import triton

from zoo.errors import KernelError


@dataclass(frozen=True)
class Card:
    """What tile choices need to know of a GPU."""

    shared_memory: int  # bytes that one program may use
    multiprocessors: int
    matrix_units: bool = True  # that Triton can use: it has no instructions for Turing's
    warp_size: int = 32  # 64 on AMD's data-centre cards
    nvidia: bool = True


class Launcher:
    def serves(self, device: torch.device) -> bool:
        return device.type == "cuda" or (device.type == "cpu" and triton.knobs.runtime.interpret)

    def card(self, device: torch.device) -> Card:
        return _card(device) if device.type == "cuda" else Card(shared_memory=99 * 1024, multiprocessors=2)

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        device = arguments[0].device
        if device.type == "cuda":
            with torch.cuda.device(device):  # Triton launches on the current card, whichever holds the tensors.
                kernel[grid](*arguments, **constants)
        elif arguments[0].dtype != torch.float32 and torch.bfloat16 in (getattr(x, "dtype", None) for x in arguments):
            raise KernelError(
                "Triton's interpreter computes bfloat16 wrongly; use dtype=torch.float32 or torch.float16"
            )
        else:
            kernel[grid](*arguments, **constants)


@functools.cache
def _card(device: torch.device) -> Card:
    properties = triton.runtime.driver.active.utils.get_device_properties(device.index)
    matrix_units = torch.cuda.get_device_capability(device) >= (8, 0)
    return Card(
        properties["max_shared_mem"],
        properties["multiprocessor_count"],
        matrix_units,
        properties["warpSize"],
        not torch.version.hip,
    )


launcher = Launcher()


def card(device: torch.device) -> Card:
    return launcher.card(device)


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """Run `kernel` over `grid` on the device of its first argument."""
    if arguments[0].dtype == torch.float64:
        raise KernelError('the triton kernels do not take torch.float64 tensors; use kernels="reference"')
    if 0 not in grid:
        launcher.launch(kernel, grid, *arguments, **constants)

"""Measuring how much memory is in use: by this process, or on one GPU."""

import gc
import mmap
from pathlib import Path

import torch

from zoo.memory.mapped import trim_heap


class ProcessMeter:
    """This process's resident size, mapped pages included. It needs Linux."""

    headroom = 96 << 20  # The most memory that compiling one kernel takes.
    warm_up = 224 << 20  # The most that stays resident once all kernels are compiled, with their libraries' pages.

    def __init__(self) -> None:
        self._start: int | None = None

    def used(self) -> int:
        return self._read()[0]

    def still_to_come(self) -> int:
        """Returns the part of `warm_up` that is not used yet, going by the growth since this was first called."""
        resident, from_files = self._read()
        if self._start is None:
            self._start = resident - from_files
        return min(self.warm_up, max(0, self.warm_up - (resident - from_files - self._start)))

    def compact(self, *, thoroughly: bool = False) -> None:
        if thoroughly:
            gc.collect()
        trim_heap()

    def _read(self) -> tuple[int, int]:
        _, resident, from_files, *_ = Path("/proc/self/statm").read_bytes().split()
        return int(resident) * mmap.PAGESIZE, int(from_files) * mmap.PAGESIZE


class DeviceMeter:
    """What PyTorch has allocated on one GPU."""

    headroom = 64 << 20  # The matrix library's workspace.

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def used(self) -> int:
        return torch.accelerator.memory_allocated(self._device)

    def still_to_come(self) -> int:
        return 0

    def compact(self, *, thoroughly: bool = False) -> None:
        if thoroughly:
            gc.collect()


Meter = ProcessMeter | DeviceMeter

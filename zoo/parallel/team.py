"""The processes that torchrun starts for one command.

In a job over rows, each takes a share of them and only the first writes. So what is stored does not depend on how many
there were, and the others need not be able to see it. For the server, they form a mesh.
"""

import contextlib
import datetime
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from zoo.errors import InputError, StorageError

Value = TypeVar("Value")

# A process sends its outcomes to rank 0 after this long, or at this size.
_ROUND_SECONDS, _ROUND_BYTES = 5, 1 << 27
_TIMEOUT = datetime.timedelta(days=1)  # A process that dies is noticed at once; this is for one that is slow.


@contextlib.contextmanager
def _collective() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise StorageError("another process of this job has stopped; mend its fault and run again to resume") from error


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1

    @classmethod
    @contextlib.contextmanager
    def joined(cls) -> Iterator[Self]:
        """Joins the process group that torchrun set up. Without torchrun, yields a team of one."""
        if not (dist.is_available() and dist.is_torchelastic_launched()):
            yield cls()
            return
        dist.init_process_group("gloo", timeout=_TIMEOUT)
        try:
            yield cls(dist.get_rank(), dist.get_world_size())
        finally:
            dist.destroy_process_group()

    def device(self, requested: str | None) -> str | None:
        """Returns this process's own GPU, unless another device was requested."""
        if self.size == 1 or requested not in (None, "auto", "cuda") or not torch.cuda.is_available():
            return requested
        return f"cuda:{os.environ['LOCAL_RANK']}"

    def mesh(self, device: torch.device) -> DeviceMesh | None:
        """Returns a mesh of all processes, or None for a team of one. It has a group of its own."""
        if self.size == 1:
            return None
        if device.type == "cuda":
            torch.cuda.set_device(device)
        group: Any = dist.new_group(backend="nccl" if device.type == "cuda" else "gloo")
        return DeviceMesh.from_group(group, device.type)

    def from_first(self, value: Value) -> Value:
        """Returns rank 0's value."""
        message = [value]
        if self.size > 1:
            with _collective():
                dist.broadcast_object_list(message, 0)
        return value if self.rank == 0 else message[0]

    def agreed(self, settings: object, value: Value) -> Value:
        """Returns rank 0's value, and raises unless this process has the same settings."""
        first_settings, value = self.from_first((settings, value))
        if first_settings != settings:
            raise InputError(
                f"rank {self.rank} has another checkpoint or other settings than rank 0; give all the same"
            )
        return value

    def gather(self, outcomes: Iterator[Value], size_of: Callable[[Value], int]) -> Iterator[Value]:
        """Yields every process's outcomes on rank 0, and none elsewhere. All processes must run it to the end."""
        if self.size == 1:
            yield from outcomes
            return
        while True:
            local = _next_round(outcomes, size_of)
            by_rank: list[Any] = [None] * self.size
            total = torch.tensor(len(local))
            with _collective():
                dist.gather_object(local, None if self.rank else by_rank)
                dist.all_reduce(total)
            if not total:
                return
            yield from (outcome for rank_outcomes in by_rank for outcome in rank_outcomes or ())


def _next_round(outcomes: Iterator[Value], size_of: Callable[[Value], int]) -> list[Value]:
    batch = []
    nbytes = 0
    deadline = time.monotonic() + _ROUND_SECONDS
    for outcome in outcomes:
        batch.append(outcome)
        nbytes += size_of(outcome)
        if nbytes >= _ROUND_BYTES or time.monotonic() >= deadline:
            break
    return batch

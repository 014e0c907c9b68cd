"""The processes that torchrun starts for one job. Each takes a share of the rows, and only the first writes.

So the folder does not depend on how many there were, and the others need not be able to see it.
"""

import contextlib
import datetime
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.distributed as dist

from zoo.errors import InputError, StorageError
from zoo.extraction.job import Outcome
from zoo.extraction.manifest import Entry
from zoo.extraction.recipe import Recipe

# A process hands in what it has after this long, or at this size.
_ROUND_SECONDS, _ROUND_BYTES = 5, 1 << 27
_PATIENCE = datetime.timedelta(days=1)  # A process that dies is noticed at once; this is for one that is slow.


@contextlib.contextmanager
def _talking() -> Iterator[None]:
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
        """Without torchrun, a team of one."""
        if not (dist.is_available() and dist.is_torchelastic_launched()):
            yield cls()
            return
        dist.init_process_group("gloo", timeout=_PATIENCE)
        try:
            yield cls(dist.get_rank(), dist.get_world_size())
        finally:
            dist.destroy_process_group()

    def device(self, given: str | None) -> str | None:
        """A GPU for each process."""
        if self.size == 1 or given not in (None, "auto", "cuda") or not torch.cuda.is_available():
            return given
        return f"cuda:{os.environ['LOCAL_RANK']}"

    def divide(self, recipe: Recipe, left: Sequence[Entry] = ()) -> Sequence[Entry]:
        """This process's share of the rows that the first has `left`."""
        if self.size == 1:
            return left
        message: list[Any] = [recipe, left]
        with _talking():
            dist.broadcast_object_list(message, 0)
        if message[0] != recipe:
            raise InputError(
                f"rank {self.rank} has another checkpoint or other settings than rank 0; give all the same"
            )
        return message[1][self.rank :: self.size]

    def pool(self, outcomes: Iterator[Outcome]) -> Iterator[Outcome]:
        """Everyone's for the first process, and none for the others. They must all run it to the end."""
        if self.size == 1:
            yield from outcomes
            return
        while True:
            own, every = _next_round(outcomes), list[Any]([None] * self.size)
            going = torch.tensor(len(own))
            with _talking():
                dist.gather_object(own, None if self.rank else every)
                dist.all_reduce(going)
            if not going:
                return
            yield from (outcome for handed_in in every for outcome in handed_in or ())


def _next_round(outcomes: Iterator[Outcome]) -> list[Outcome]:
    taken, size, end = [], 0, time.monotonic() + _ROUND_SECONDS
    for entry, outcome in outcomes:
        taken.append((entry, outcome))
        size += 0 if isinstance(outcome, str) else sum(tensor.nbytes for tensor in outcome[1].values())
        if size >= _ROUND_BYTES or time.monotonic() >= end:
            break
    return taken

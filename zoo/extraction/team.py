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

    def share_of(self, recipe: Recipe, pending: Sequence[Entry] = ()) -> Sequence[Entry]:
        """Returns this process's share of the rows that are `pending` on rank 0."""
        if self.size == 1:
            return pending
        message: list[Any] = [recipe, pending]
        with _collective():
            dist.broadcast_object_list(message, 0)
        if message[0] != recipe:
            raise InputError(
                f"rank {self.rank} has another checkpoint or other settings than rank 0; give all the same"
            )
        return message[1][self.rank :: self.size]

    def gather(self, outcomes: Iterator[Outcome]) -> Iterator[Outcome]:
        """Yields every process's outcomes on rank 0, and none elsewhere. All processes must run it to the end."""
        if self.size == 1:
            yield from outcomes
            return
        while True:
            local = _next_round(outcomes)
            by_rank: list[Any] = [None] * self.size
            total = torch.tensor(len(local))
            with _collective():
                dist.gather_object(local, None if self.rank else by_rank)
                dist.all_reduce(total)
            if not total:
                return
            yield from (outcome for rank_outcomes in by_rank for outcome in rank_outcomes or ())


def _next_round(outcomes: Iterator[Outcome]) -> list[Outcome]:
    batch = []
    nbytes = 0
    deadline = time.monotonic() + _ROUND_SECONDS
    for entry, outcome in outcomes:
        batch.append((entry, outcome))
        nbytes += 0 if isinstance(outcome, str) else sum(tensor.nbytes for tensor in outcome[1].values())
        if nbytes >= _ROUND_BYTES or time.monotonic() >= deadline:
            break
    return batch

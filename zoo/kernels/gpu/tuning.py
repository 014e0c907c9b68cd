"""Choosing among a kernel's candidates by timing them on the card, once for each class of shape.

A candidate is a `Tile`, or the name of another way to do the same work, such as "cuBLAS". The first one is the guess
that serves when tuning is off, or when a class is first met during the capture of a CUDA graph.

Times are kept in Triton's cache folder. Triton's autotuner itself does not serve: it times one kernel on the caller's
own tensors, and here a candidate may be a library's call, or several launches with scratch memory of their own.
"""

import contextlib
import functools
import hashlib
import json
import logging
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
import triton
from torch import Tensor
from triton.runtime.cache import get_cache_manager
from triton.runtime.errors import OutOfResources

from zoo.devices import dtype_name
from zoo.kernels.gpu import launch, tuning_switch

Candidate = TypeVar("Candidate")
Result = TypeVar("Result")

_FILE_NAME = "zoo-tuning.json"
_PROGRAMS_THAT_MATTER = 16  # for each multiprocessor. With fewer, a kernel that only streams takes a launch's time.
_MARGIN = 0.98  # A candidate has to beat the first guess by more than the noise of the timing.


class Library(str):
    """The name of a candidate that is not zoo's own kernel."""


@dataclass(frozen=True)
class Timings:
    """The result of tuning one kernel for one class of shape."""

    kernel: str
    shape: str
    candidates: Sequence[Any]
    seconds: Sequence[float]  # infinite for a candidate that could not run

    @functools.cached_property
    def winner(self) -> int:
        fastest = min(range(len(self.seconds)), key=self.seconds.__getitem__)
        return fastest if self.seconds[fastest] < _MARGIN * self.seconds[0] else 0


@dataclass
class _Forced:
    index: int = 0
    most_candidates: int = 1  # that any kernel has had so far


timings: dict[tuple[str, str, str], Timings] = {}  # all that this process uses, by card, kernel and shape
_lock = threading.RLock()  # Two threads that timed at once would slow each other.
_forced: _Forced | None = None


def each_candidate(limit: int | None = None) -> Iterator[int]:
    """For checks: in turn n of a loop over this, every kernel of the process takes its candidate n, with no timing.

    A kernel that has fewer counts round. The loop ends once all have had all theirs, or after `limit` turns.
    """
    global _forced
    _forced = forced = _Forced()
    try:
        while forced.index < min(forced.most_candidates, limit or math.inf):
            yield forced.index
            forced.index += 1
    finally:
        _forced = None


def run_fastest(
    kernel: str, shape: str, device: torch.device, candidates: Sequence[Candidate], run: Callable[[Candidate], Result],
    rehearsal: Callable[[], Callable[[Candidate], object]] | None = None,
) -> Result:  # fmt: skip
    """`run` the fastest candidate. `shape` names the class of the call, and must determine the candidates.

    Timing calls `run` many times. If it writes state, or if its inputs are not typical of their class, give a
    `rehearsal`, which makes a stand-in for `run` on inputs of its own.
    """
    if _forced:
        _forced.most_candidates = max(_forced.most_candidates, len(candidates))
        return run(candidates[_forced.index % len(candidates)])
    if len(candidates) == 1 or not tuning_switch.is_on():
        return run(candidates[0])
    key = launch.card(device).name, kernel, shape
    if key not in timings and launch.launcher.can_time(device):
        with _lock:
            if key not in timings:
                seconds = _recall_or_time(key, device, candidates, rehearsal or (lambda: run))
                timings[key] = Timings(kernel, shape, candidates, seconds)
    return run(candidates[timings[key].winner if key in timings else 0])


def launch_with_best_warps(
    kernel: Any, grid: tuple[int, ...], warps: int, *arguments: Any, write_slots: Tensor | None = None, **constants: Any
) -> None:
    """For a kernel that only streams its inputs: try half and twice these `warps`, if its grid is large enough to care.

    `write_slots` is the argument that says where it writes state. It is timed with slots of -1, which mean nowhere.
    """
    device = arguments[0].device
    card = launch.card(device)
    if math.prod(grid) < _PROGRAMS_THAT_MATTER * card.multiprocessors:
        return launch.launch(kernel, grid, *arguments, **constants, num_warps=warps)

    def run(arguments: Sequence[Any], candidate: str) -> None:
        launch.launch(kernel, grid, *arguments, **constants, num_warps=choices[candidate])

    def rehearsal() -> Callable[[str], None]:
        return functools.partial(
            run, [torch.full_like(x, -1) if x is write_slots and x is not None else x for x in arguments]
        )

    choices = {f"{count} warps": count for count in (warps, warps // 2, warps * 2) if 0 < count * card.warp_size <= 512}
    *_, op, module = kernel.fn.__module__.split(".")
    name = op + " backward" * module.endswith("backward")
    sizes = ", ".join(f"{key.lower()} {value}" for key, value in constants.items() if "BLOCK" not in key)
    shape = f"{kernel.fn.__name__.strip('_')}, {dtype_name(arguments[0].dtype)}, {sizes}"
    return run_fastest(name, shape, device, list(choices), functools.partial(run, arguments), rehearsal)


def size_class(size: int, limits: Sequence[int]) -> float:
    """The first of these limits that holds `size`, or infinity."""
    return next((limit for limit in limits if size <= limit), math.inf)


def describe_size(size: int, limits: Sequence[int], noun: str) -> str:
    limit = size_class(size, limits)
    return f"over {limits[-1]} {noun}" if limit == math.inf else f"up to {limit} {noun}"


def _recall_or_time(
    key: tuple[str, str, str], device: torch.device, candidates: Sequence[Candidate],
    rehearsal: Callable[[], Callable[[Candidate], object]],
) -> list[float]:  # fmt: skip
    identity = repr((key, list(map(str, candidates)), triton.__version__, torch.__version__, _source_digest()))
    cache = get_cache_manager(hashlib.sha256(identity.encode()).hexdigest())
    if path := cache.get_file(_FILE_NAME):
        with contextlib.suppress(ValueError, TypeError, KeyError):  # A damaged file is replaced.
            stored = json.loads(Path(path).read_bytes())
            return [float(stored[str(candidate)]) for candidate in candidates]
    logging.getLogger("zoo").info(f"tuning {key[1]} for {key[2]}")
    stand_in, seconds, is_whole = functools.cache(rehearsal), [], True
    for candidate in candidates:
        try:
            seconds.append(launch.launcher.seconds(functools.partial(stand_in(), candidate), device))
        except OutOfResources:
            seconds.append(math.inf)
        except Exception as error:  # Such as a lack of memory. If no candidate runs, the call itself will raise.
            reason = f"{type(error).__name__}: {str(error).strip()[-200:]}"
            logging.getLogger("zoo").warning(f"{candidate} is left out of tuning {key[1]} for {key[2]}. {reason}")
            seconds.append(math.inf)
            is_whole = False
    if is_whole:  # Otherwise the next process tries again.
        cache.put(json.dumps(dict(zip(map(str, candidates), seconds, strict=True))), _FILE_NAME, binary=False)
    return seconds


@functools.cache
def _source_digest() -> str:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()

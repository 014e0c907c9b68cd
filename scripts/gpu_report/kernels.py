"""The sections on single kernels: their errors, their times, and the search for better tiles."""

import contextlib
import itertools
import math
import multiprocessing
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any
from unittest import mock

import torch

from scripts.gpu_report.timing import Bench
from scripts.gpu_report.workloads import Call, Workload, attention, workloads
from zoo.kernels.cases import cases
from zoo.kernels.compare import TOLERANCE
from zoo.kernels.gpu import launch
from zoo.kernels.gpu.tiles import Tile
from zoo.kernels.ops.attention import gpu as attention_kernels


def table(*columns: str) -> str:
    return row(*columns) + "\n" + row(*["---"] * len(columns))


def row(*cells: object) -> str:
    return "| " + " | ".join(str(cell).replace("|", "/") for cell in cells) + " |"


def attempt(work: Callable[[], float]) -> float | str:
    try:
        return work()
    except Exception as error:  # One kernel that does not compile is a finding, and the others still run.
        if torch.cuda.is_available():
            torch.cuda.synchronize()  # After a bad access nothing can run, and this ends the section.
        lines = str(error).strip().splitlines() or [""]  # Triton's compiler puts the source first.
        return f"{type(error).__name__}: {lines[0 if isinstance(error, RuntimeError) else -1][:100]}"


def _error(bench: Bench, index: int) -> float | str:
    return attempt(partial(cases()[index].error, "triton", bench.device, bench.dtype, bench.dtype))


def errors(bench: Bench) -> Iterator[str]:
    every, limit = cases(), TOLERANCE[bench.dtype]
    chosen = list(range(len(every)))
    if bench.toy:  # The first of each op, forward and backward.
        chosen = sorted({(every[index].op, every[index].backward): index for index in reversed(chosen)}.values())
    yield f"Relative RMS error against the reference in {bench.dtype}; the limit is {limit:.1e}.\n"
    yield table("Op", "Case", "Error", "Result")
    # Nearly all the time goes to compiling, so several processes share the card.
    with ProcessPoolExecutor(min(6, max(1, (os.cpu_count() or 1) // 2)), multiprocessing.get_context("spawn")) as pool:
        for index, error in zip(chosen, pool.map(partial(_error, bench), chosen), strict=True):
            shown, passed = (error, False) if isinstance(error, str) else (f"{error:.1e}", error <= limit)
            yield row(every[index].op, every[index].label, shown, "ok" if passed else "FAILED")


def _backward(call: Call, load: Workload) -> Call:
    with torch.enable_grad():
        for tensor in load.trained:
            tensor.requires_grad_()
        result = call()
    outputs = [x for x in (result if isinstance(result, tuple) else [result]) if x.requires_grad]
    incoming = list(map(torch.randn_like, outputs))
    return lambda: torch.autograd.grad(outputs, load.trained, incoming, retain_graph=True)


def _seconds(bench: Bench, call: Call, load: Workload, backward: bool) -> float:
    try:
        return bench.seconds(_backward(call, load)) if backward else bench.seconds(call, load.brief)
    finally:
        for tensor in load.trained:
            tensor.requires_grad_(False)


def times(bench: Bench) -> Iterator[str]:
    rates = f"{bench.bandwidth / 1e9:,.0f} GB/s and {bench.flops / 1e12:,.0f} TFLOP/s"
    yield f"Microseconds. Floors are at the measured {rates}."
    yield "A backward pass counts as twice the forward's floors if it takes several gradients, else once.\n"
    yield table("Op", "Case", "zoo", "Floor by bytes", "Floor by FLOPs", "Peers", "Best peer over zoo")
    for load in workloads(bench):
        for backward in (False, True)[: 1 + bool(load.trained)]:
            ours, *theirs = (
                attempt(partial(_seconds, bench, call, load, backward)) for call in (load.ours, *load.peers.values())
            )
            shown = [own if isinstance(own, str) else f"{own * 1e6:,.1f}" for own in (ours, *theirs)]
            scale = 2e6 if backward and len(load.trained) > 1 else 1e6
            floors = (f"{scale * own:,.1f}" for own in (load.bytes / bench.bandwidth, load.flops / bench.flops))
            best = min((own for own in theirs if not isinstance(own, str)), default=None)
            ratio = "FAILED" if isinstance(ours, str) else f"{best / ours:.2f}x" if best else ""
            peers = "; ".join(f"{name} {own}" for name, own in zip(load.peers, shown[1:], strict=True))
            yield row(load.op, load.label + ", backward" * backward, shown[0], *floors, peers, ratio)


@contextlib.contextmanager
def _launching(changes: Mapping[str, Mapping[str, int]]) -> Iterator[dict[str, dict[str, Any]]]:
    """Launch the named kernels with other constants. Gives the constants of all that are launched."""
    real, seen = launch.launcher.launch, dict[str, dict[str, Any]]()

    def change(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        seen[name := f"{kernel.fn.__module__.split('.')[-2]}.{kernel.fn.__name__}"] = constants
        real(kernel, grid, *arguments, **constants | dict(changes.get(name, {})))

    with mock.patch.object(launch.launcher, "launch", change):
        yield seen


def _best(timings: Mapping[Any, float | str]) -> tuple[Any, float]:
    return min(
        ((key, math.inf if isinstance(own, str) else own) for key, own in timings.items()), key=lambda own: own[1]
    )


def sweep(bench: Bench) -> Iterator[str]:
    def some(*choices: tuple[int, ...]) -> list[tuple[int, ...]]:
        return list(itertools.product(*choices))[: 1 if bench.toy else None]

    yield "The best tiles for `_ATTENTION` in zoo/kernels/gpu/tiles.py, and then the best options of each launch.\n"
    yield table("Case", "Kernel", "Best", "Microseconds", "As shipped")
    for load in (load for load in attention(bench) if load.op == "attention"):
        timings = {}
        for tile in itertools.starmap(Tile, some((64, 128), (32, 64, 128), (4, 8), (2, 3, 4))):
            with mock.patch.object(attention_kernels, "attention_tile", return_value=tile):
                timings[tile] = attempt(partial(_seconds, bench, load.ours, load, False))
        tile, least = _best(timings)
        yield row(
            load.label, "attention._attend", tile, f"{least * 1e6:,.1f}", f"{bench.seconds(load.ours) * 1e6:,.1f}"
        )
    for load in workloads(bench):
        for backward in (False, True)[: 1 + bool(load.trained and not bench.toy)]:
            shipped, timed = _seconds(bench, load.ours, load, backward), load.ours
            if backward:
                timed = _backward(load.ours, load)
            with _launching({}) as seen:
                timed()
            for name, constants in seen.items():
                results = {}
                for warps, stages in some((2, 4, 8), (1, 2, 3, 4) if "num_stages" in constants else (3,)):
                    with _launching({name: {"num_warps": warps, "num_stages": stages}}):
                        results[f"{warps} warps, {stages} stages"] = attempt(
                            partial(_seconds, bench, load.ours, load, backward)
                        )
                options, least = _best(results)
                yield row(
                    load.label + ", backward" * backward, name, options, f"{least * 1e6:,.1f}", f"{shipped * 1e6:,.1f}"
                )

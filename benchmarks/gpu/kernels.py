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

from benchmarks.gpu.timing import Bench
from benchmarks.gpu.workloads import Call, Workload, attention, workloads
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
    """The result of `work`, or one line that describes its exception."""
    try:
        return work()
    except Exception as error:  # One kernel that does not compile is a finding, and the others still run.
        if torch.cuda.is_available():
            torch.cuda.synchronize()  # Raises after an illegal memory access, when no later kernel could run.
        lines = str(error).strip().splitlines() or [""]  # Triton's compile errors give the source, then the reason.
        return f"{type(error).__name__}: {lines[0 if isinstance(error, RuntimeError) else -1][:100]}"


def _error(bench: Bench, index: int) -> float | str:
    return attempt(partial(cases()[index].error, "triton", bench.device, bench.dtype, bench.dtype))


def errors(bench: Bench) -> Iterator[str]:
    all_cases, limit = cases(), TOLERANCE[bench.dtype]
    chosen = list(range(len(all_cases)))
    if bench.toy:  # Keep the first forward and the first backward case of each op.
        chosen = sorted(
            {(all_cases[index].op, all_cases[index].backward): index for index in reversed(chosen)}.values()
        )
    yield f"Relative RMS error against the reference in {bench.dtype}; the limit is {limit:.1e}.\n"
    yield table("Op", "Case", "Error", "Result")
    # Nearly all the time goes to compiling, so several processes share the card.
    with ProcessPoolExecutor(min(6, max(1, (os.cpu_count() or 1) // 2)), multiprocessing.get_context("spawn")) as pool:
        for index, error in zip(chosen, pool.map(partial(_error, bench), chosen), strict=True):
            shown, passed = (error, False) if isinstance(error, str) else (f"{error:.1e}", error <= limit)
            yield row(all_cases[index].op, all_cases[index].label, shown, "ok" if passed else "FAILED")


def _backward(call: Call, workload: Workload) -> Call:
    with torch.enable_grad():
        for tensor in workload.trained:
            tensor.requires_grad_()
        result = call()
    outputs = [x for x in (result if isinstance(result, tuple) else [result]) if x.requires_grad]
    incoming = list(map(torch.randn_like, outputs))
    return lambda: torch.autograd.grad(outputs, workload.trained, incoming, retain_graph=True)


def _seconds(bench: Bench, call: Call, workload: Workload, backward: bool) -> float:
    try:
        return bench.seconds(_backward(call, workload)) if backward else bench.seconds(call, workload.brief)
    finally:
        for tensor in workload.trained:
            tensor.requires_grad_(False)


def times(bench: Bench) -> Iterator[str]:
    rates = f"{bench.bandwidth / 1e9:,.0f} GB/s and {bench.flops / 1e12:,.0f} TFLOP/s"
    yield f"Microseconds. Floors are at the measured {rates}."
    yield "A backward pass counts as twice the forward's floors if it takes several gradients, else once.\n"
    yield table("Op", "Case", "zoo", "Floor by bytes", "Floor by FLOPs", "Peers", "Best peer over zoo")
    for workload in workloads(bench):
        for backward in (False, True)[: 1 + bool(workload.trained)]:
            zoo_time, *peer_times = (
                attempt(partial(_seconds, bench, call, workload, backward))
                for call in (workload.call, *workload.peers.values())
            )
            shown = [time if isinstance(time, str) else f"{time * 1e6:,.1f}" for time in (zoo_time, *peer_times)]
            scale = 2e6 if backward and len(workload.trained) > 1 else 1e6
            floors = (
                f"{scale * floor:,.1f}" for floor in (workload.bytes / bench.bandwidth, workload.flops / bench.flops)
            )
            best = min((time for time in peer_times if not isinstance(time, str)), default=None)
            ratio = "FAILED" if isinstance(zoo_time, str) else f"{best / zoo_time:.2f}x" if best else ""
            peers = "; ".join(f"{name} {time}" for name, time in zip(workload.peers, shown[1:], strict=True))
            yield row(workload.op, workload.label + ", backward" * backward, shown[0], *floors, peers, ratio)


@contextlib.contextmanager
def _launching(changes: Mapping[str, Mapping[str, int]]) -> Iterator[dict[str, dict[str, Any]]]:
    """Override the launch constants of the named kernels. Yields the original constants of each kernel launched."""
    real_launch, seen = launch.launcher.launch, dict[str, dict[str, Any]]()

    def change(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        seen[name := f"{kernel.fn.__module__.split('.')[-2]}.{kernel.fn.__name__}"] = constants
        real_launch(kernel, grid, *arguments, **constants | dict(changes.get(name, {})))

    with mock.patch.object(launch.launcher, "launch", change):
        yield seen


def _best(timings: Mapping[Any, float | str]) -> tuple[Any, float]:
    """The fastest setting and its seconds. A setting that failed has an error's text in place of a time."""
    seconds = {setting: math.inf if isinstance(time, str) else time for setting, time in timings.items()}
    return min(seconds.items(), key=lambda item: item[1])


def sweep(bench: Bench) -> Iterator[str]:
    def combinations(*choices: tuple[int, ...]) -> list[tuple[int, ...]]:
        return list(itertools.product(*choices))[: 1 if bench.toy else None]

    yield "The best tiles for `_ATTENTION` in zoo/kernels/gpu/tiles.py, and then the best options of each launch.\n"
    yield table("Case", "Kernel", "Best", "Microseconds", "As shipped")
    for workload in (workload for workload in attention(bench) if workload.op == "attention"):
        timings = {}
        for tile in itertools.starmap(Tile, combinations((64, 128), (32, 64, 128), (4, 8), (2, 3, 4))):
            with mock.patch.object(attention_kernels, "attention_tile", return_value=tile):
                timings[tile] = attempt(partial(_seconds, bench, workload.call, workload, False))
        tile, best_seconds = _best(timings)
        yield row(
            workload.label,
            "attention._attend",
            tile,
            f"{best_seconds * 1e6:,.1f}",
            f"{bench.seconds(workload.call) * 1e6:,.1f}",
        )
    for workload in workloads(bench):
        for backward in (False, True)[: 1 + bool(workload.trained and not bench.toy)]:
            shipped_seconds, timed = _seconds(bench, workload.call, workload, backward), workload.call
            if backward:
                timed = _backward(workload.call, workload)
            with _launching({}) as seen:
                timed()
            for name, constants in seen.items():
                results = {}
                for warps, stages in combinations((2, 4, 8), (1, 2, 3, 4) if "num_stages" in constants else (3,)):
                    with _launching({name: {"num_warps": warps, "num_stages": stages}}):
                        results[f"{warps} warps, {stages} stages"] = attempt(
                            partial(_seconds, bench, workload.call, workload, backward)
                        )
                options, best_seconds = _best(results)
                yield row(
                    workload.label + ", backward" * backward,
                    name,
                    options,
                    f"{best_seconds * 1e6:,.1f}",
                    f"{shipped_seconds * 1e6:,.1f}",
                )

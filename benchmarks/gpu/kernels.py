"""The sections on single kernels: their errors, their times, and the times of all their tiles."""

import itertools
import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch

from benchmarks.gpu.timing import Bench
from benchmarks.gpu.workloads import Call, Workload, workloads
from zoo.kernels.cases import cases
from zoo.kernels.compare import TOLERANCE, Case
from zoo.kernels.fusion_cases import fusion_cases
from zoo.kernels.gpu import launch, tuning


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


def _cases(bench: Bench) -> list[Case]:
    return [*cases(), *fusion_cases(launch.card(torch.empty(0, device=bench.device).device).float8)]


def _error(bench: Bench, index: int) -> float | str:
    return attempt(partial(_cases(bench)[index].error, "triton", bench.device, bench.dtype, bench.dtype))


def errors(bench: Bench) -> Iterator[str]:
    all_cases, limit = _cases(bench), TOLERANCE[bench.dtype]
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


def sweep(bench: Bench) -> Iterator[str]:
    """Tune on every workload. A first guess that loses by much should change places in its kernel's list."""
    if bench.device.type == "cpu":  # The interpreter is timed by the host's clock.
        vars(launch.launcher).update(can_time=lambda device: True, seconds=lambda work, device: bench.seconds(work))
    yield "Microseconds of every candidate. The first is the guess that serves when tuning is off.\n"
    yield table("Kernel", "Shape", "Winner", "First guess over winner", "Candidates")
    for workload in itertools.islice(workloads(bench), 3 if bench.toy else None):
        known = len(tuning.timings)
        for backward in (False, True)[: 1 + bool(workload.trained)]:
            if isinstance(fault := attempt(partial(_seconds, bench, workload.call, workload, backward)), str):
                yield row(workload.op, workload.label, f"FAILED: {fault}", "", "")
        for entry in list(tuning.timings.values())[known:]:
            timed = zip(entry.candidates, entry.seconds, strict=True)
            candidates = "; ".join(f"{candidate}: {seconds * 1e6:,.1f}" for candidate, seconds in timed)
            gain = f"{entry.seconds[0] / entry.seconds[entry.winner]:.2f}x"
            yield row(entry.kernel, entry.shape, entry.candidates[entry.winner], gain, candidates)

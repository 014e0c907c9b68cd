"""What the benchmarks share: the machine's read bandwidth, peak memory, and contenders in processes of their own."""

import json
import os
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import click
import torch

Figures = dict[str, float]


def _status(file: str, key: str) -> str | None:
    lines = Path(file).read_text().splitlines() if Path(file).exists() else []
    return next((line.split(":", 1)[-1].strip() for line in lines if line.startswith(key)), None)


def machine() -> str:
    processor = _status("/proc/cpuinfo", "model name") or platform.processor()
    level = torch.backends.cpu.get_cpu_capability()
    return f"{processor} ({level}), {torch.get_num_threads()} threads, torch {torch.__version__}"


def peak_memory() -> float:
    """This process's peak resident bytes, mapped weights included. (On Linux, getrusage may report its parent's.)"""
    if peak := _status("/proc/self/status", "VmHWM"):
        return int(peak.split()[0]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def run_measured(command: Sequence[str]) -> tuple[subprocess.CompletedProcess[str], float]:
    """A command's outcome and its peak resident bytes, as Linux tells a parent that is itself small."""
    parent = (
        "import resource, subprocess, sys; status = subprocess.call(sys.argv[1:]); "
        "print('', resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, end=''); sys.exit(status)"
    )
    run = subprocess.run([sys.executable, "-c", parent, *command], capture_output=True, text=True)
    run.stdout, _, peak = run.stdout.rpartition(" ")
    return run, int(peak) * 1024


def available_memory() -> float:
    """Bytes that this process could still take, or 0 where the system does not say."""
    free = int((_status("/proc/meminfo", "MemAvailable") or "0").split()[0]) * 1024
    limit = _status("/sys/fs/cgroup/memory.max", "")
    return min(free, int(limit)) if limit and limit.isdigit() else free


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def token_rate(times: Sequence[float]) -> float:
    """From the times at which tokens were ready."""
    return (len(times) - 1) / (times[-1] - times[0])


def alternate(works: Sequence[Callable[[], object]], rounds: int, calls: int = 1) -> list[float]:
    """The median seconds of one call of each, taken in turns after a round that is not counted."""
    times = [[statistics.mean(seconds(work) for _ in range(calls)) for work in works] for _ in range(1 + rounds)]
    return [statistics.median(own) for own in zip(*times[1:], strict=True)]


def block_bytes(network: Any) -> float:
    """The weights that one token reads in the blocks: of the experts, only those it is routed to."""
    moe = network.config.moe
    return sum(
        weight.nbytes * (moe.num_experts_per_tok / moe.num_experts if ".experts." in name else 1)
        for name, weight in network.decoder.layers.named_parameters()
    )


def token_bytes(network: Any) -> float:
    """Those of the blocks, and the head."""
    return block_bytes(network) + (network.lm_head or network.decoder.embed_tokens).weight.nbytes


def read_bandwidth() -> float:
    """Bytes a second that all threads can read from memory: the best pass of a prefetching loop over 1 GiB."""
    from zoo.kernels.cpu.launch import kernel
    from zoo.kernels.cpu.simd import WIDE, Pointer, fill_wide, load_wide, prefetch, total

    @kernel
    def add_up(program: int, values: Pointer, sums: Pointer, count: int) -> None:
        result = fill_wide(0.0)
        for i in range(program * count, (program + 1) * count, WIDE):
            for line in range(0, WIDE, 16):
                prefetch(values, i + line + 1024)
            result += load_wide(values, i, WIDE)
        sums[program] = total(result)

    values, sums = torch.rand(1 << 28), torch.empty(256)
    return values.nbytes / min(seconds(lambda: add_up[256](values, sums, 1 << 20)) for _ in range(8))


def compete(module: str, arguments: Sequence[str], contenders: Sequence[str], rounds: int) -> dict[str, list[Figures]]:
    """Each round runs `module --contender NAME` for every name, in the reverse of the last round's order."""
    results: dict[str, list[Figures]] = {name: [] for name in contenders}
    for index in range(rounds):
        for name in contenders[:: -1 if index % 2 else 1]:
            command = [sys.executable, "-m", module, *arguments, "--contender", name]
            run = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "HF_HUB_OFFLINE": "1"})
            if run.returncode:
                raise click.ClickException(f"{name} failed with status {run.returncode}:\n{run.stderr[-2000:]}")
            results[name].append(json.loads(run.stdout.splitlines()[-1]))
            shown = ", ".join(f"{key} {value:.4g}" for key, value in results[name][-1].items())
            click.echo(f"round {index + 1}, {name}: {shown}", err=True)
    return results


def medians(results: Mapping[str, Sequence[Figures]]) -> dict[str, Figures]:
    return {
        name: {key: statistics.median(run[key] for run in runs) for key in runs[0]} for name, runs in results.items()
    }

"""Timing, the memory's read bandwidth, and running each contender in a process of its own."""

import json
import os
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import click
import torch

from tests.process_memory import read_system_field

Figures = dict[str, float]


def describe_machine() -> str:
    processor = read_system_field("/proc/cpuinfo", "model name") or platform.processor()
    level = torch.backends.cpu.get_cpu_capability()
    return f"{processor} ({level}), {torch.get_num_threads()} threads, torch {torch.__version__}"


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def token_rate(times: Sequence[float]) -> float:
    """Tokens a second after the first token, from the times at which the tokens were ready."""
    return (len(times) - 1) / (times[-1] - times[0])


def time_in_turns(works: Sequence[Callable[[], object]], rounds: int, calls: int = 1) -> list[float]:
    """The median seconds per call of each function. Every round runs them all, and a first round warms them up."""
    times = [[statistics.mean(seconds(work) for _ in range(calls)) for work in works] for _ in range(1 + rounds)]
    return [statistics.median(samples) for samples in zip(*times[1:], strict=True)]


def block_bytes(network: Any) -> float:
    """Bytes of weights that one token reads in the blocks. Only the experts that it is routed to count."""
    moe = network.config.moe
    return sum(
        weight.nbytes * (moe.num_experts_per_tok / moe.num_experts if ".experts." in name else 1)
        for name, weight in network.decoder.layers.named_parameters()
    )


def token_bytes(network: Any) -> float:
    """Bytes of weights that one token reads in the blocks and the LM head."""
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


def run_contenders(
    benchmark: str, arguments: Sequence[str], contenders: Sequence[str], rounds: int
) -> dict[str, Figures]:
    """Each contender's median figures. It runs in a new process each round, so that its peak memory is its alone.

    Every other round reverses the order, so that a drift in the machine's speed favours none of them.
    """
    results: dict[str, list[Figures]] = {name: [] for name in contenders}
    for index in range(rounds):
        for name in contenders[:: -1 if index % 2 else 1]:
            command = [sys.executable, "-m", "benchmarks", benchmark, *arguments, "--contender", name]
            run = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "HF_HUB_OFFLINE": "1"})
            if run.returncode:
                raise click.ClickException(f"{name} failed with status {run.returncode}:\n{run.stderr[-2000:]}")
            results[name].append(json.loads(run.stdout.splitlines()[-1]))
            shown = ", ".join(f"{key} {value:.4g}" for key, value in results[name][-1].items())
            click.echo(f"round {index + 1}, {name}: {shown}", err=True)
    return {
        name: {key: statistics.median(run[key] for run in runs) for key in runs[0]} for name, runs in results.items()
    }

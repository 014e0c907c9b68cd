"""Decode speed, prefill speed and peak memory on the CPU, beside transformers in bf16 and fp32."""

import json
from pathlib import Path

import click
import torch

import zoo
from benchmarks.common.contenders import (
    TRANSFORMERS_BF16,
    TRANSFORMERS_FP32,
    ZOO,
    ZOO_BF16,
    measure_generation,
    transformers_generator,
    warm_up,
    zoo_generator,
)
from benchmarks.common.measure import describe_machine, read_bandwidth, run_contenders, token_bytes
from benchmarks.common.options import contender_option, count_option, folder_argument
from tests.oracle import load_transformers
from tests.synthetic import MARKER

_OURS, _THEIRS = (ZOO, ZOO_BF16), (TRANSFORMERS_BF16, TRANSFORMERS_FP32)


@click.command()
@folder_argument
@count_option("--rounds", 3)
@count_option("--prompt-tokens", 512)
@count_option("--new-tokens", 32)
@contender_option
def main(folder: Path, rounds: int, prompt_tokens: int, new_tokens: int, contender: str | None) -> None:
    """Benchmark the checkpoint in FOLDER. Figures are medians over the rounds."""
    if contender:
        if contender in _OURS:
            generate = zoo_generator(
                zoo.load(folder, device="cpu", dtype="bfloat16" if contender == ZOO_BF16 else None)
            )
            warm_up(generate)
        else:
            dtype = torch.bfloat16 if contender == TRANSFORMERS_BF16 else torch.float32
            generate = transformers_generator(load_transformers(folder, dtype))
        click.echo(json.dumps(measure_generation(generate, folder, prompt_tokens, new_tokens)))
        return
    network = zoo.load(folder, device="cpu").network
    weight_bytes = sum(weight.nbytes for weight in network.parameters())
    bandwidth_before = read_bandwidth()
    arguments = [str(folder), f"--prompt-tokens={prompt_tokens}", f"--new-tokens={new_tokens}"]
    figures = run_contenders("transformers", arguments, [*_OURS, *_THEIRS], rounds)
    bandwidth = max(bandwidth_before, read_bandwidth())

    click.echo(f"{folder.name}{' (synthetic)' if (folder / MARKER).exists() else ''} on {describe_machine()}")
    limit = bandwidth / token_bytes(network)
    click.echo(f"Read bandwidth {bandwidth / 1e9:.1f} GB/s reads all that a token needs {limit:.1f} times a second\n")
    click.echo(
        f"| | Decode, tokens/s | Prefill of {prompt_tokens}, tokens/s | Peak memory, GB |\n| --- | --- | --- | --- |"
    )
    for name, row in figures.items():
        click.echo(f"| {name} | {row['decode']:.1f} | {row['prefill']:.0f} | {row['memory'] / 1e9:.2f} |")
    click.echo()
    for work in ("decode", "prefill"):
        ours, theirs = (max(figures[name][work] for name in names) for names in (_OURS, _THEIRS))
        click.echo(f"{work.capitalize()}: {ours / theirs:.2f}x transformers, each in its faster dtype")
    overhead_bytes = figures[ZOO]["memory"] - weight_bytes
    click.echo(f"Peak memory: {overhead_bytes / 1e9:+.2f} GB on the {weight_bytes / 1e9:.2f} GB of weights")

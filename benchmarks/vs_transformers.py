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
    measure_generation,
    transformers_generator,
    zoo_generator,
)
from benchmarks.common.measure import describe_machine, read_bandwidth, run_contenders, token_bytes
from benchmarks.common.options import contender_option, count_option, folder_argument
from tests.oracle import load_transformers
from tests.synthetic import MARKER


@click.command()
@folder_argument
@count_option("--rounds", 3)
@count_option("--prompt-tokens", 512)
@count_option("--new-tokens", 32)
@contender_option
def main(folder: Path, rounds: int, prompt_tokens: int, new_tokens: int, contender: str | None) -> None:
    """Benchmark the checkpoint in FOLDER. Figures are medians over the rounds."""
    if contender:
        if contender == ZOO:
            generate = zoo_generator(zoo.load(folder, device="cpu"))
        else:
            dtype = torch.bfloat16 if contender == TRANSFORMERS_BF16 else torch.float32
            generate = transformers_generator(load_transformers(folder, dtype))
        click.echo(json.dumps(measure_generation(generate, folder, prompt_tokens, new_tokens)))
        return
    network = zoo.load(folder, device="cpu").network
    weight_bytes = sum(weight.nbytes for weight in network.parameters())
    bandwidth_before = read_bandwidth()
    arguments = [str(folder), f"--prompt-tokens={prompt_tokens}", f"--new-tokens={new_tokens}"]
    figures = run_contenders("transformers", arguments, [ZOO, TRANSFORMERS_BF16, TRANSFORMERS_FP32], rounds)
    bandwidth = max(bandwidth_before, read_bandwidth())

    click.echo(f"{folder.name}{' (synthetic)' if (folder / MARKER).exists() else ''} on {describe_machine()}")
    limit = bandwidth / token_bytes(network)
    click.echo(f"Read bandwidth {bandwidth / 1e9:.1f} GB/s, which limits decode to {limit:.1f} tokens/s\n")
    click.echo(
        f"| | Decode, tokens/s | Prefill of {prompt_tokens}, tokens/s | Peak memory, GB |\n| --- | --- | --- | --- |"
    )
    for name, row in figures.items():
        click.echo(f"| {name} | {row['decode']:.1f} | {row['prefill']:.0f} | {row['memory'] / 1e9:.2f} |")
    decode_ratio = figures[ZOO]["decode"] / max(
        figures[name]["decode"] for name in (TRANSFORMERS_BF16, TRANSFORMERS_FP32)
    )
    prefill_ratio = figures[ZOO]["prefill"] / figures[TRANSFORMERS_FP32]["prefill"]
    overhead_bytes = figures[ZOO]["memory"] - weight_bytes
    click.echo(f"\nDecode: {decode_ratio:.2f}x the faster transformers")
    click.echo(f"Prefill: {prefill_ratio:.2f}x transformers in fp32")
    click.echo(f"Peak memory: {overhead_bytes / 1e9:+.2f} GB on the {weight_bytes / 1e9:.2f} GB of weights")

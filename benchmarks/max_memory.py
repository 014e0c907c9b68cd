"""Speed and peak memory under `max_memory`, beside the resident model and accelerate's disk offload."""

import json
import tempfile
from pathlib import Path

import click
import torch

import zoo
from benchmarks.common.contenders import measure_generation, transformers_generator, zoo_generator
from benchmarks.common.measure import describe_machine, run_contenders
from benchmarks.common.options import contender_option, count_option, folder_argument
from tests.oracle import load_transformers
from tests.process_memory import peak_memory
from zoo.sizes import parse_size

RESIDENT, STREAMED, OFFLOADED = "zoo, resident", "zoo, streamed", "transformers bf16, offloaded"


@click.command()
@folder_argument
@click.option("--max-memory", required=True)
@count_option("--rounds", 3)
@count_option("--prompt-tokens", 512)
@count_option("--new-tokens", 8)
@contender_option
def main(
    folder: Path, max_memory: str, rounds: int, prompt_tokens: int, new_tokens: int, contender: str | None
) -> None:
    """Benchmark the checkpoint in FOLDER, which should fit the page cache. transformers is timed in decode only."""
    if contender == OFFLOADED:
        with tempfile.TemporaryDirectory() as scratch:
            # accelerate's limit counts only weights, so subtract the memory that the imports have already taken.
            weight_budget = {"cpu": max(1, parse_size(max_memory, "--max-memory") - int(peak_memory()))}
            model = load_transformers(
                folder, torch.bfloat16, device_map="auto", max_memory=weight_budget, offload_folder=scratch
            )
            click.echo(json.dumps(measure_generation(transformers_generator(model), folder, None, new_tokens)))
    elif contender:
        model = zoo.load(folder, device="cpu", max_memory=max_memory if contender == STREAMED else None)
        click.echo(json.dumps(measure_generation(zoo_generator(model), folder, prompt_tokens, new_tokens)))
    else:
        arguments = [
            str(folder),
            f"--max-memory={max_memory}",
            f"--prompt-tokens={prompt_tokens}",
            f"--new-tokens={new_tokens}",
        ]
        figures = run_contenders("max-memory", arguments, [RESIDENT, STREAMED, OFFLOADED], rounds)
        click.echo(f"{folder.name} within {max_memory} on {describe_machine()}\n")
        click.echo(f"| | Decode, tokens/s | Prefill of {prompt_tokens}, tokens/s | Peak memory, GB |")
        click.echo("| --- | --- | --- | --- |")
        for name, row in figures.items():
            prefill = f"{row['prefill']:.1f}" if "prefill" in row else ""
            click.echo(f"| {name} | {row['decode']:.2f} | {prefill} | {row['memory'] / 1e9:.2f} |")
        click.echo(f"\nStreamed prefill: {figures[STREAMED]['prefill'] / figures[RESIDENT]['prefill']:.2f}x resident")

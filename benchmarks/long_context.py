"""A decode step after a long prompt beside one after a short one, which shows what an indexer saves."""

import statistics
import time
from pathlib import Path

import click
import torch

import zoo
from benchmarks.common.contenders import warm_up, zoo_generator
from benchmarks.common.measure import describe_machine, token_rate
from benchmarks.common.options import count_option, folder_argument


@click.command()
@folder_argument
@count_option("--short", 2048)
@count_option("--long", 32_768)
@count_option("--rounds", 7)
@count_option("--new-tokens", 16)
@click.option("--dtype")
def main(folder: Path, short: int, long: int, rounds: int, new_tokens: int, dtype: str | None) -> None:
    """Both prompts are read once. Decoding then takes turns, from the prefix cache."""
    click.echo(describe_machine())
    model = zoo.load(folder, device="cpu", vision=False, dtype=dtype, prefix_memory="8GB")
    generate = zoo_generator(model)
    warm_up(generate)
    prompts = [torch.randint(model.config.vocab_size // 2, (length,)).tolist() for length in (short, long)]
    for prompt in prompts:
        start = time.perf_counter()
        click.echo(f"Prefill of {len(prompt):,}: {len(prompt) / (generate(prompt, 3)[0] - start):.0f} tokens/s")
    steps = [[1e3 / token_rate(generate(prompt, new_tokens + 1)) for prompt in prompts] for _ in range(rounds)]
    for prompt, times in zip(prompts, zip(*steps, strict=True), strict=True):
        click.echo(f"A decode step after {len(prompt):,}: {statistics.median(times):.1f} ms")
    click.echo(f"The second takes {statistics.median(late / early for early, late in steps):.2f}x as long")

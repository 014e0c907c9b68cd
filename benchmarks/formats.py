"""Decode and prefill on the CPU in each of zoo's recipes, and on GGUF files of the same weights, in turns."""

import statistics
import tempfile
from functools import partial
from pathlib import Path

import click
import torch

import zoo
from benchmarks.common.contenders import SHORT_PROMPT_TOKENS, zoo_generator
from benchmarks.common.measure import describe_machine, seconds, token_rate
from benchmarks.common.options import count_option, folder_argument
from tests import llama_cpp


@click.command()
@folder_argument
@count_option("--rounds", 5)
@count_option("--prompt-tokens", 256)
@count_option("--new-tokens", 32)
def main(folder: Path, rounds: int, prompt_tokens: int, new_tokens: int) -> None:
    """Benchmark the checkpoint in FOLDER. Ratios are over int4_plain."""
    with tempfile.TemporaryDirectory() as scratch:
        models = {recipe: zoo.load(folder, device="cpu", quantize=recipe) for recipe in ("int4_plain", "int4")}
        llama_cpp.convert([folder, "--outtype=bf16", f"--outfile={scratch}/bf16.gguf"])
        for kind in ("Q4_0", "Q4_K_M"):
            llama_cpp.program("llama-quantize", f"{scratch}/bf16.gguf", path := Path(scratch, f"{kind}.gguf"), kind)
            models[kind] = zoo.load(path, device="cpu")

        def rates(model: zoo.Model) -> tuple[float, float]:
            generate, ids = zoo_generator(model), torch.randint(model.config.vocab_size // 2, (prompt_tokens,)).tolist()
            prefill = prompt_tokens / seconds(partial(generate, ids, 1))
            return token_rate(generate(ids[-SHORT_PROMPT_TOKENS:], new_tokens + 1)), prefill

        by_round = [list(map(rates, models.values())) for _ in range(1 + rounds)][1:]  # The first warms them up.
    click.echo(f"{folder.name} on {describe_machine()}\n")
    click.echo("| Tokens/s | Decode | Ratio | Prefill | Ratio |\n| --- | --- | --- | --- | --- |")
    for index, name in enumerate(models):
        cells = (
            f"{statistics.median(row[index][work] for row in by_round):.1f} | "
            f"{statistics.median(row[index][work] / row[0][work] for row in by_round):.2f}x"
            for work in (0, 1)
        )
        click.echo(f"| {name} | {' | '.join(cells)} |")

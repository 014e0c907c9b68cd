"""Decode and prefill in bf16, int8 and int4, beside llama.cpp in bf16, Q8_0 and Q4_0 on the same weights.

python -m scripts.benchmark_llama weights/Qwen3-0.6B

The two sides of a pair take turns in one process, so a busy moment on the machine falls on both.
"""

import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import click
import torch

import zoo
from scripts import llama_peer
from scripts.contenders import Generator, of_zoo
from scripts.measure import machine, read_bandwidth, seconds, token_rate

PAIRS = {"bf16": "bf16", "int8": "Q8_0", "int4": "Q4_0"}
_SHORT_PROMPT, _DECODES_A_ROUND = 16, 3


def _of_peer(runner: llama_peer.Runner) -> Generator:
    """Like zoo, it does not read the same prompt twice."""
    last: list[int] = []

    def generate(ids: list[int], count: int) -> list[float]:
        runner.cut(kept := len(ids) - 1 if ids == last else 0)
        last[:], ids, times = ids, ids[kept:], []
        for _ in range(count):
            ids = [int(runner.logits(ids).numpy().argmax())]
            times.append(time.perf_counter())
        return times

    return generate


def _row(label: str, rate: Callable[[Generator], float], sides: Sequence[Generator], rounds: int) -> None:
    rates = [[rate(side) for side in sides] for _ in range(1 + rounds)][1:]
    ours, theirs = map(statistics.median, zip(*rates, strict=True))
    click.echo(f"| {label} | {ours:.1f} | {theirs:.1f} | {statistics.median(a / b for a, b in rates):.2f}x |")


@click.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--rounds", default=3, type=click.IntRange(1), show_default=True)
@click.option("--prompt-tokens", default=512, type=click.IntRange(1), show_default=True)
@click.option("--context", default=4096, type=click.IntRange(1), show_default=True)
@click.option("--new-tokens", default=32, type=click.IntRange(1), show_default=True)
def main(folder: Path, rounds: int, prompt_tokens: int, context: int, new_tokens: int) -> None:
    """Benchmark the checkpoint in FOLDER, with 16-bit keys and values on both sides."""
    vocabulary, room = zoo.models.Config.read(folder).vocab_size, max(context, prompt_tokens) + new_tokens + 32

    def prompt(length: int) -> list[int]:
        return torch.randint(vocabulary // 2, (length,)).tolist()

    def decode(ids: list[int], generate: Generator) -> float:
        return token_rate(generate(ids, new_tokens + 1))

    def prefill(generate: Generator) -> float:
        return prompt_tokens / seconds(partial(generate, prompt(prompt_tokens), 1))

    click.echo(f"{folder.name} on {machine()}; read bandwidth {read_bandwidth() / 1e9:.1f} GB/s\n")
    click.echo("| Tokens/s | zoo | llama.cpp | Ratio |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as scratch:
        source = llama_peer.write(folder, Path(scratch, "bf16.gguf"))
        for ours, theirs in PAIRS.items():
            plain, decodes = ours == "bf16", rounds * _DECODES_A_ROUND
            model = zoo.load(folder, device="cpu", quantize=None if plain else ours, cache_dtype=torch.float16)
            runner = llama_peer.Runner(source if plain else llama_peer.quantise(source, theirs), room)
            sides = of_zoo(model), _of_peer(runner)
            _row(f"Decode, {ours}", partial(decode, prompt(_SHORT_PROMPT)), sides, decodes)
            _row(f"Prefill of {prompt_tokens}, {ours}", prefill, sides, rounds)
            if plain:
                _row(f"Decode after {context:,}, {ours}", partial(decode, prompt(context)), sides, rounds)


if __name__ == "__main__":
    main()

"""Decode and prefill in bf16, int8 and int4, beside llama.cpp in bf16, Q8_0 and Q4_0 on the same weights.

zoo and llama.cpp take turns in one process, so that a busy moment on the machine slows both.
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
from benchmarks.common import llama_runner
from benchmarks.common.contenders import SHORT_PROMPT_TOKENS, TimedGenerator, zoo_generator
from benchmarks.common.measure import describe_machine, read_bandwidth, seconds, token_rate
from benchmarks.common.options import count_option, folder_argument

GGUF_TYPES = {
    "bf16": "bf16",
    "int8": "Q8_0",
    "int4_plain": "Q4_0",
    "int4": "Q4_0",
}  # llama.cpp's counterpart of each of zoo's formats
_DECODES_PER_ROUND = 3


def _llama_generator(runner: llama_runner.Runner) -> TimedGenerator:
    """When a prompt is repeated, all but its last token stay in the KV cache, as in zoo's prefix cache."""
    previous_prompt: list[int] = []

    def generate(ids: list[int], count: int) -> list[float]:
        cached_tokens = len(ids) - 1 if ids == previous_prompt else 0
        runner.truncate(cached_tokens)
        previous_prompt[:] = ids
        pending, times = ids[cached_tokens:], []
        for _ in range(count):
            pending = [int(runner.logits(pending).numpy().argmax())]
            times.append(time.perf_counter())
        return times

    return generate


def _print_row(
    label: str, measure_rate: Callable[[TimedGenerator], float], generators: Sequence[TimedGenerator], rounds: int
) -> None:
    """`generators` are zoo's and llama.cpp's. A first round warms them up."""
    rates = [[measure_rate(generate) for generate in generators] for _ in range(1 + rounds)][1:]
    ratio = statistics.median(zoo_rate / llama_rate for zoo_rate, llama_rate in rates)
    zoo_rate, llama_rate = map(statistics.median, zip(*rates, strict=True))
    click.echo(f"| {label} | {zoo_rate:.1f} | {llama_rate:.1f} | {ratio:.2f}x |")


@click.command()
@folder_argument
@count_option("--rounds", 3)
@count_option("--prompt-tokens", 512)
@count_option("--context", 4096)
@count_option("--new-tokens", 32)
def main(folder: Path, rounds: int, prompt_tokens: int, context: int, new_tokens: int) -> None:
    """Benchmark the checkpoint in FOLDER, with 16-bit keys and values on both sides."""
    vocab_size = zoo.models.Config.read(folder).vocab_size
    cache_tokens = max(context, prompt_tokens) + new_tokens + 32

    def prompt(length: int) -> list[int]:
        return torch.randint(vocab_size // 2, (length,)).tolist()

    def decode(ids: list[int], generate: TimedGenerator) -> float:
        return token_rate(generate(ids, new_tokens + 1))

    def prefill(generate: TimedGenerator) -> float:
        return prompt_tokens / seconds(partial(generate, prompt(prompt_tokens), 1))

    click.echo(f"{folder.name} on {describe_machine()}; read bandwidth {read_bandwidth() / 1e9:.1f} GB/s\n")
    click.echo("| Tokens/s | zoo | llama.cpp | Ratio |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as scratch:
        bf16_gguf = llama_runner.write_gguf(folder, Path(scratch, "bf16.gguf"))
        for format, gguf_type in GGUF_TYPES.items():
            quantize = None if format == "bf16" else format
            model = zoo.load(folder, device="cpu", quantize=quantize, cache_dtype=torch.float16)
            gguf = llama_runner.quantize(bf16_gguf, gguf_type) if quantize else bf16_gguf
            generators = zoo_generator(model), _llama_generator(llama_runner.Runner(gguf, cache_tokens))
            short_decode = partial(decode, prompt(SHORT_PROMPT_TOKENS))
            _print_row(f"Decode, {format}", short_decode, generators, rounds * _DECODES_PER_ROUND)
            _print_row(f"Prefill of {prompt_tokens}, {format}", prefill, generators, rounds)
            if not quantize:
                _print_row(f"Decode after {context:,}, {format}", partial(decode, prompt(context)), generators, rounds)

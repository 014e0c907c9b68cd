"""Decode and prefill beside llama.cpp on the same weights, in 16, 8 and 4 bits.

zoo and llama.cpp take turns in one process, so that a busy moment on the machine slows both.
"""

import contextlib
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click
import torch

import zoo
from benchmarks.common import llama_runner
from benchmarks.common.contenders import SHORT_PROMPT_TOKENS, TimedGenerator, warm_up, zoo_generator
from benchmarks.common.gguf_files import gguf_of, with_few_tokens
from benchmarks.common.measure import describe_machine, read_bandwidth, seconds, token_rate
from benchmarks.common.options import count_option, folder_argument
from zoo.models.layers.weights import set_weight, weight_of

# For each row: llama.cpp's kind of file, and the options with which zoo loads the checkpoint, or None for that file.
PAIRS: dict[str, tuple[str, dict[str, Any] | None]] = {
    "Q4_K_M": ("Q4_K_M", None),
    "int4": ("Q4_0", {"quantize": "int4"}),
    "int8": ("Q8_0", {"quantize": "int8"}),
    "int8-rounded": ("Q8_0", {"quantize": "int8", "quantize_activations": True}),
    "bf16": ("bf16", {"dtype": "bfloat16", "cache_dtype": "bfloat16"}),
    "default": ("bf16", {}),
}
_DECODES_PER_ROUND = 3
_FEW_TOKENS = 2048


def _llama_generator(runner: llama_runner.Runner) -> TimedGenerator:
    def generate(ids: list[int], count: int) -> list[float]:
        runner.truncate(0)
        pending, times = ids, []
        for _ in range(count):
            pending = [int(runner.logits(pending).numpy().argmax())]
            times.append(time.perf_counter())
        return times

    return generate


def _cells(measure_rate: Callable[[TimedGenerator], float], generators: Sequence[TimedGenerator], rounds: int) -> str:
    """`generators` are zoo's and llama.cpp's. A first round warms them up."""
    rates = [[measure_rate(generate) for generate in generators] for _ in range(1 + rounds)][1:]
    ratio = statistics.median(zoo_rate / llama_rate for zoo_rate, llama_rate in rates)
    zoo_rate, llama_rate = map(statistics.median, zip(*rates, strict=True))
    return f"{zoo_rate:.1f} | {llama_rate:.1f} | {ratio:.2f}x"


@click.command()
@folder_argument
@click.option("--only", multiple=True, type=click.Choice(list(PAIRS)), help="One row of the table. Repeatable.")
@click.option("--blocks", is_flag=True, help=f"Cut both heads to {_FEW_TOKENS} rows, which leaves the blocks' time.")
@count_option("--rounds", 3)
@count_option("--prompt-tokens", 512)
@count_option("--new-tokens", 24)
def main(folder: Path, only: Sequence[str], blocks: bool, rounds: int, prompt_tokens: int, new_tokens: int) -> None:
    """Benchmark the checkpoint in FOLDER, with 16-bit keys and values on both sides."""
    highest_id = min(_FEW_TOKENS, zoo.models.Config.read(folder).vocab_size)

    def decode(generate: TimedGenerator) -> float:
        return token_rate(generate(torch.randint(highest_id, (SHORT_PROMPT_TOKENS,)).tolist(), new_tokens + 1))

    def prefill(generate: TimedGenerator) -> float:
        return prompt_tokens / seconds(partial(generate, torch.randint(highest_id, (prompt_tokens,)).tolist(), 1))

    click.echo(f"{folder.name} on {describe_machine()}; read bandwidth {read_bandwidth() / 1e9:.1f} GB/s\n")
    click.echo("| Tokens/s | Decode | llama.cpp | Ratio | Prefill | llama.cpp | Ratio |\n" + "| --- " * 7 + "|")
    for name in only or PAIRS:
        kind, options = PAIRS[name]
        gguf = gguf_of(folder, kind)
        source = gguf if options is None else folder
        model = zoo.load(source, device="cpu", vision=False, **{"cache_dtype": "float16", **(options or {})})
        with tempfile.TemporaryDirectory() as scratch:
            if blocks:
                gguf = with_few_tokens(gguf, Path(scratch, "blocks.gguf"), _FEW_TOKENS)
                head = model.network.lm_head or model.network.decoder.embed_tokens
                set_weight(head, "weight", weight_of(head).narrow(-2, 0, _FEW_TOKENS))
            with contextlib.closing(llama_runner.Runner(gguf, prompt_tokens + new_tokens + 32)) as runner:
                generators = zoo_generator(model), _llama_generator(runner)
                warm_up(generators[0])
                decoding = _cells(decode, generators, rounds * _DECODES_PER_ROUND)
                click.echo(f"| {name} | {decoding} | {_cells(prefill, generators, rounds)} |")

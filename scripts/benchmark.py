"""Decode speed, prefill speed and peak memory on the CPU, beside transformers in bf16 and fp32.

python -m scripts.benchmark weights/Qwen3-0.6B
"""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import torch

import zoo
from scripts.measure import Figures, compete, machine, medians, peak_memory, read_bandwidth, token_bytes, token_rate
from scripts.synthesize import MARKER

ZOO, PEER_BF16, PEER_FP32 = "zoo", "transformers bf16", "transformers fp32"
_SHORT_PROMPT = 16

# Generates this many greedy tokens after these ids, and gives the time at which each was ready.
Generator = Callable[[list[int], int], list[float]]


def of_zoo(model: zoo.Model) -> Generator:
    return lambda ids, count: [
        time.perf_counter() for _ in model.stream(ids, max_tokens=count, temperature=0, ignore_eos=True)
    ]


class _Clock:
    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        del self.times[0]  # The first call announced the prompt.


def load_peer(folder: Path, dtype: torch.dtype, **options: Any) -> Any:
    import transformers

    vision = zoo.models.Config.read(folder).vision
    kind = transformers.AutoModelForImageTextToText if vision else transformers.AutoModelForCausalLM
    return kind.from_pretrained(folder, dtype=dtype, **options).eval()


def of_peer(model: Any) -> Generator:
    def generate(ids: list[int], count: int) -> list[float]:
        clock, inputs = _Clock(), torch.tensor([ids], device=model.device)
        mask = torch.ones_like(inputs)
        model.generate(
            inputs,
            attention_mask=mask,
            max_new_tokens=count,
            eos_token_id=[],
            pad_token_id=0,
            do_sample=False,
            streamer=clock,
        )
        return clock.times

    return generate


def speeds(generate: Generator, folder: Path, prompt_tokens: int | None, new_tokens: int) -> Figures:
    generator = torch.Generator().manual_seed(0)
    vocabulary = zoo.models.Config.read(folder).vocab_size

    def prompt(length: int) -> list[int]:
        return torch.randint(vocabulary // 2, (length,), generator=generator).tolist()

    generate(prompt(prompt_tokens or _SHORT_PROMPT), 3)  # Touches the weights and compiles the kernels.
    figures = {}
    if prompt_tokens:
        ids, start = prompt(prompt_tokens), time.perf_counter()
        figures["prefill"] = prompt_tokens / (generate(ids, 1)[0] - start)
    generate(prompt(_SHORT_PROMPT), 3)  # Each side prepares its step once for a range of lengths.
    times = generate(prompt(_SHORT_PROMPT), new_tokens + 1)
    return figures | {"decode": token_rate(times), "memory": peak_memory()}


@click.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--rounds", default=3, type=click.IntRange(1), show_default=True)
@click.option("--prompt-tokens", default=512, type=click.IntRange(1), show_default=True)
@click.option("--new-tokens", default=32, type=click.IntRange(1), show_default=True)
@click.option("--contender", hidden=True)
def main(folder: Path, rounds: int, prompt_tokens: int, new_tokens: int, contender: str | None) -> None:
    """Benchmark the checkpoint in FOLDER. Figures are medians over the rounds."""
    if contender:
        dtype = torch.bfloat16 if contender == PEER_BF16 else torch.float32
        generate = of_zoo(zoo.load(folder, device="cpu")) if contender == ZOO else of_peer(load_peer(folder, dtype))
        click.echo(json.dumps(speeds(generate, folder, prompt_tokens, new_tokens)))
        return
    try:
        network = zoo.load(folder, device="cpu").network
    except zoo.ZooError as error:
        raise click.ClickException(str(error)) from error
    weights, before = sum(weight.nbytes for weight in network.parameters()), read_bandwidth()
    arguments = [str(folder), f"--prompt-tokens={prompt_tokens}", f"--new-tokens={new_tokens}"]
    figures = medians(compete("scripts.benchmark", arguments, [ZOO, PEER_BF16, PEER_FP32], rounds))
    bandwidth = max(before, read_bandwidth())

    click.echo(f"{folder.name}{' (synthetic)' if (folder / MARKER).exists() else ''} on {machine()}")
    limit = bandwidth / token_bytes(network)
    click.echo(f"Read bandwidth {bandwidth / 1e9:.1f} GB/s, which limits decode to {limit:.1f} tokens/s\n")
    click.echo(
        f"| | Decode, tokens/s | Prefill of {prompt_tokens}, tokens/s | Peak memory, GB |\n| --- | --- | --- | --- |"
    )
    for name, row in figures.items():
        click.echo(f"| {name} | {row['decode']:.1f} | {row['prefill']:.0f} | {row['memory'] / 1e9:.2f} |")
    ours, faster = figures[ZOO], max(figures[name]["decode"] for name in (PEER_BF16, PEER_FP32))
    click.echo(f"\nDecode: {ours['decode'] / faster:.2f}x the faster transformers")
    click.echo(f"Prefill: {ours['prefill'] / figures[PEER_FP32]['prefill']:.2f}x transformers in fp32")
    click.echo(f"Peak memory: {(ours['memory'] - weights) / 1e9:+.2f} GB on the {weights / 1e9:.2f} GB of weights")


if __name__ == "__main__":
    main()

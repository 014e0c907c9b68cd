"""Decode and prefill speed in bf16, int8 and int4, beside llama.cpp in bf16, Q8_0 and Q4_0 if it is installed.

python -m scripts.benchmark_quantized weights/Qwen3-0.6B
"""

import importlib.util
import json
import tempfile
import time
from pathlib import Path

import click

import zoo
from scripts.benchmark import Generator, of_zoo, speeds
from scripts.measure import compete, machine, medians, read_bandwidth

PAIRS = {"bf16": "bf16", "int8": "Q8_0", "int4": "Q4_0"}


def _of_peer(path: Path, context: int) -> Generator:
    from scripts.llama_peer import Runner

    runner = Runner(path, context)

    def generate(ids: list[int], count: int) -> list[float]:
        runner.reset()
        times = []
        for _ in range(count):
            ids = [int(runner.logits(ids).numpy().argmax())]
            times.append(time.perf_counter())
        return times

    return generate


@click.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--rounds", default=3, type=click.IntRange(1), show_default=True)
@click.option("--prompt-tokens", default=512, type=click.IntRange(1), show_default=True)
@click.option("--new-tokens", default=32, type=click.IntRange(1), show_default=True)
@click.option("--contender", hidden=True)
@click.option("--ggufs", hidden=True, type=Path)
def main(folder: Path, rounds: int, prompt_tokens: int, new_tokens: int, contender: str | None, ggufs: Path) -> None:
    """Benchmark the checkpoint in FOLDER. Figures are medians over the rounds."""
    if contender:
        side, kind = contender.split()
        if side == "zoo":
            generate = of_zoo(zoo.load(folder, device="cpu", quantize=None if kind == "bf16" else kind))
        else:
            generate = _of_peer(ggufs / f"{kind}.gguf", prompt_tokens + new_tokens + 32)
        click.echo(json.dumps(speeds(generate, folder, prompt_tokens, new_tokens)))
        return
    with tempfile.TemporaryDirectory() as scratch:
        contenders = [f"zoo {kind}" for kind in PAIRS]
        if importlib.util.find_spec("llama_cpp"):
            from scripts import llama_peer

            source = llama_peer.write(folder, Path(scratch, "bf16.gguf"))
            for kind in llama_peer.KINDS:
                llama_peer.quantise(source, kind)
            contenders = [name for ours, theirs in PAIRS.items() for name in (f"zoo {ours}", f"llama.cpp {theirs}")]
        arguments = [
            str(folder),
            f"--prompt-tokens={prompt_tokens}",
            f"--new-tokens={new_tokens}",
            f"--ggufs={scratch}",
        ]
        figures = medians(compete("scripts.benchmark_quantized", arguments, contenders, rounds))
    click.echo(f"{folder.name} on {machine()}; read bandwidth {read_bandwidth() / 1e9:.1f} GB/s\n")
    click.echo(
        f"| | Decode, tokens/s | Over zoo bf16 | Prefill of {prompt_tokens}, tokens/s |\n| --- | --- | --- | --- |"
    )
    for name, row in figures.items():
        gain = row["decode"] / figures["zoo bf16"]["decode"]
        click.echo(f"| {name} | {row['decode']:.1f} | {gain:.2f}x | {row['prefill']:.0f} |")


if __name__ == "__main__":
    main()

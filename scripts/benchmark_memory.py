"""Speed and peak memory under `max_memory`, beside the resident model and transformers with accelerate's disk offload.

python -m scripts.benchmark_memory weights/Qwen3-VL-4B --max-memory 2GB
"""

import json
import tempfile
from pathlib import Path

import click
import torch

import zoo
from scripts.contenders import load_peer, of_peer, of_zoo, speeds
from scripts.measure import compete, machine, medians, peak_memory
from zoo.sizes import parse_size

RESIDENT, STREAMED, PEER = "zoo, resident", "zoo, streamed", "transformers bf16, offloaded"


@click.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--max-memory", required=True)
@click.option("--rounds", default=3, type=click.IntRange(1), show_default=True)
@click.option("--prompt-tokens", default=512, type=click.IntRange(1), show_default=True)
@click.option("--new-tokens", default=8, type=click.IntRange(1), show_default=True)
@click.option("--contender", hidden=True)
def main(
    folder: Path, max_memory: str, rounds: int, prompt_tokens: int, new_tokens: int, contender: str | None
) -> None:
    """Benchmark the checkpoint in FOLDER, which should fit the page cache. The peer only decodes."""
    if contender == PEER:
        with tempfile.TemporaryDirectory() as scratch:
            # accelerate's limit is on weights alone, so it gets what the imports leave.
            room = {"cpu": max(1, parse_size(max_memory, "--max-memory") - int(peak_memory()))}
            model = load_peer(folder, torch.bfloat16, device_map="auto", max_memory=room, offload_folder=scratch)
            click.echo(json.dumps(speeds(of_peer(model), folder, None, new_tokens)))
    elif contender:
        model = zoo.load(folder, device="cpu", max_memory=max_memory if contender == STREAMED else None)
        click.echo(json.dumps(speeds(of_zoo(model), folder, prompt_tokens, new_tokens)))
    else:
        arguments = [
            str(folder),
            f"--max-memory={max_memory}",
            f"--prompt-tokens={prompt_tokens}",
            f"--new-tokens={new_tokens}",
        ]
        figures = medians(compete("scripts.benchmark_memory", arguments, [RESIDENT, STREAMED, PEER], rounds))
        click.echo(f"{folder.name} within {max_memory} on {machine()}\n")
        click.echo(f"| | Decode, tokens/s | Prefill of {prompt_tokens}, tokens/s | Peak memory, GB |")
        click.echo("| --- | --- | --- | --- |")
        for name, row in figures.items():
            prefill = f"{row['prefill']:.1f}" if "prefill" in row else ""
            click.echo(f"| {name} | {row['decode']:.2f} | {prefill} | {row['memory'] / 1e9:.2f} |")
        click.echo(f"\nStreamed prefill: {figures[STREAMED]['prefill'] / figures[RESIDENT]['prefill']:.2f}x resident")


if __name__ == "__main__":
    main()

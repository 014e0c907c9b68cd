"""Decode speed, prefill speed and peak memory on the CPU, beside transformers in bf16 and fp32.

python -m scripts.benchmark weights/Qwen3-0.6B
"""

import json
from pathlib import Path

import click
import torch

import zoo
from scripts.contenders import PEER_BF16, PEER_FP32, ZOO, load_peer, of_peer, of_zoo, speeds
from scripts.measure import compete, machine, medians, read_bandwidth, token_bytes
from scripts.synthesize import MARKER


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

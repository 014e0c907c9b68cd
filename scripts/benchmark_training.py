"""One LoRA step that ranks candidates after a prompt: shared, unshared, and in transformers with peft.

python -m scripts.benchmark_training weights/Qwen3.5-0.8B
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import torch
from torch import Tensor

import zoo
from scripts.contenders import load_peer
from scripts.measure import compete, machine, medians, peak_memory, seconds

SHARED, UNSHARED, PEER = "zoo, shared", "zoo, unshared", "transformers fp32 with peft"
_RANK = 16


def _of_peer(folder: Path, length: int) -> tuple[Any, Callable[[Tensor], Tensor]]:
    import peft

    layers = r".*layers\.\d+\.(self_attn|linear_attn|mlp)\.\w*proj\w*"
    model = peft.get_peft_model(load_peer(folder, torch.float32), peft.LoraConfig(r=_RANK, target_modules=layers))

    def total(rows: Tensor) -> Tensor:
        logits = model(input_ids=rows, logits_to_keep=length + 1, use_cache=False).logits[:, :-1]
        return logits.log_softmax(2).gather(2, rows[:, -length:, None]).sum()

    return model, total


def _of_zoo(folder: Path, length: int, shared: bool) -> tuple[Any, Callable[[Tensor], Tensor]]:
    model = zoo.load(folder, device="cpu").add_lora(_RANK)

    def total(rows: Tensor) -> Tensor:
        if shared:
            return model.score(rows[0, :-length].tolist(), rows[:, -length:].tolist()).sum()
        return model(
            rows, labels=rows.masked_fill(torch.arange(rows.shape[1]) < rows.shape[1] - length, -100)
        ).logprobs.sum()

    return model, total


@click.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--rounds", default=3, type=click.IntRange(1), show_default=True)
@click.option("--prompt-tokens", default=512, type=click.IntRange(1), show_default=True)
@click.option("--candidates", default=8, type=click.IntRange(1), show_default=True)
@click.option("--length", default=16, type=click.IntRange(1), show_default=True, help="Of a candidate.")
@click.option("--micro-batch", default=2, type=click.IntRange(1), show_default=True, help="Rows of an unshared pass.")
@click.option("--contender", hidden=True)
def main(
    folder: Path, rounds: int, prompt_tokens: int, candidates: int, length: int, micro_batch: int, contender: str | None
) -> None:
    """Benchmark the checkpoint in FOLDER. Figures are medians over the rounds."""
    if contender:
        model, total = _of_peer(folder, length) if contender == PEER else _of_zoo(folder, length, contender == SHARED)
        rows = torch.randint(1000, (candidates, prompt_tokens + length), generator=torch.Generator().manual_seed(0))
        rows[:, :prompt_tokens] = rows[0, :prompt_tokens].clone()
        total(rows[:2, -length - 64 :]).backward()  # Touches the weights and compiles the kernels.
        sums = []

        def step() -> None:
            for part in rows.split(candidates if contender == SHARED else micro_batch):
                (value := total(part)).backward()
                sums.append(value.item())

        figures = {"seconds": seconds(step), "memory": peak_memory(), "score": sum(sums)}
        click.echo(
            json.dumps(figures | {"trained": sum(own.numel() for own in model.parameters() if own.requires_grad)})
        )
        return
    sizes = {"prompt-tokens": prompt_tokens, "candidates": candidates, "length": length, "micro-batch": micro_batch}
    arguments = [str(folder), *(f"--{name}={value}" for name, value in sizes.items())]
    results = medians(compete("scripts.benchmark_training", arguments, [SHARED, UNSHARED, PEER], rounds))
    click.echo(f"{folder.name} on {machine()}\n")
    click.echo("| | Seconds | Over shared | Peak memory, GB | Total score | Trained |\n" + "| --- " * 6 + "|")
    for name, row in results.items():
        ratio, rest = row["seconds"] / results[SHARED]["seconds"], f"{row['score']:.2f} | {row['trained']:,.0f}"
        click.echo(f"| {name} | {row['seconds']:.1f} | {ratio:.2f}x | {row['memory'] / 1e9:.2f} | {rest} |")


if __name__ == "__main__":
    main()

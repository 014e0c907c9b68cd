"""One LoRA step that ranks candidates after a prompt: shared, unshared, and in transformers with peft."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import torch
from torch import Tensor

import zoo
from benchmarks.common.measure import describe_machine, run_contenders, seconds
from benchmarks.common.options import contender_option, count_option, folder_argument
from tests.oracle import load_transformers
from tests.process_memory import peak_memory

SHARED, UNSHARED, PEFT = "zoo, shared", "zoo, unshared", "transformers fp32 with peft"
RANK = 16

# Rows [n, prompt + candidate] of ids -> the sum of the candidates' log-probabilities.
Scorer = Callable[[Tensor], Tensor]


def load_peft(folder: Path, length: int) -> tuple[Any, Scorer]:
    import peft

    layers = r".*layers\.\d+\.(self_attn|linear_attn|mlp)\.\w*proj\w*"
    model = peft.get_peft_model(
        load_transformers(folder, torch.float32), peft.LoraConfig(r=RANK, target_modules=layers)
    )

    def total_score(rows: Tensor) -> Tensor:
        logits = model(input_ids=rows, logits_to_keep=length + 1, use_cache=False).logits[:, :-1]
        return logits.log_softmax(2).gather(2, rows[:, -length:, None]).sum()

    return model, total_score


def _load_zoo(folder: Path, length: int, shared: bool) -> tuple[Any, Scorer]:
    model = zoo.load(folder, device="cpu").add_lora(RANK)

    def total_score(rows: Tensor) -> Tensor:
        if shared:
            return model.score(rows[0, :-length].tolist(), rows[:, -length:].tolist()).sum()
        in_prompt = torch.arange(rows.shape[1]) < rows.shape[1] - length
        return model(rows, labels=rows.masked_fill(in_prompt, -100)).logprobs.sum()

    return model, total_score


@click.command()
@folder_argument
@count_option("--rounds", 3)
@count_option("--prompt-tokens", 512)
@count_option("--candidates", 8)
@count_option("--length", 16, help="Tokens in a candidate.")
@count_option("--micro-batch", 2, help="Rows of an unshared pass.")
@contender_option
def main(
    folder: Path, rounds: int, prompt_tokens: int, candidates: int, length: int, micro_batch: int, contender: str | None
) -> None:
    """Benchmark the checkpoint in FOLDER. Figures are medians over the rounds."""
    if contender:
        model, total_score = (
            load_peft(folder, length) if contender == PEFT else _load_zoo(folder, length, contender == SHARED)
        )
        rows = torch.randint(1000, (candidates, prompt_tokens + length), generator=torch.Generator().manual_seed(0))
        rows[:, :prompt_tokens] = rows[0, :prompt_tokens].clone()
        total_score(rows[:2, -length - 64 :]).backward()  # Touches the weights and compiles the kernels.
        scores = []

        def step() -> None:
            for part in rows.split(candidates if contender == SHARED else micro_batch):
                (value := total_score(part)).backward()
                scores.append(value.item())

        figures = {"seconds": seconds(step), "memory": peak_memory(), "score": sum(scores)}
        figures["trained"] = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
        click.echo(json.dumps(figures))
        return
    sizes = {"prompt-tokens": prompt_tokens, "candidates": candidates, "length": length, "micro-batch": micro_batch}
    arguments = [str(folder), *(f"--{name}={value}" for name, value in sizes.items())]
    results = run_contenders("training", arguments, [SHARED, UNSHARED, PEFT], rounds)
    click.echo(f"{folder.name} on {describe_machine()}\n")
    click.echo("| | Seconds | Over shared | Peak memory, GB | Total score | Trained |\n" + "| --- " * 6 + "|")
    for name, row in results.items():
        ratio = row["seconds"] / results[SHARED]["seconds"]
        click.echo(
            f"| {name} | {row['seconds']:.1f} | {ratio:.2f}x | {row['memory'] / 1e9:.2f} "
            f"| {row['score']:.2f} | {row['trained']:,.0f} |"
        )

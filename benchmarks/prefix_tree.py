"""One LoRA step on 16 rollouts that branch three times: as a tree, as separate rows, and in transformers with peft."""

import json
import math
from pathlib import Path

import click
import torch
from torch import Tensor

import zoo
from benchmarks.common.measure import describe_machine, run_contenders, seconds
from benchmarks.common.options import contender_option, count_option, folder_argument
from benchmarks.training import PEFT, RANK, SHARED, UNSHARED, Scorer, load_peft
from tests.process_memory import peak_memory

_BRANCHES = (2, 4, 16)  # how many different rollouts there are after each fork
_ROLLOUTS = _BRANCHES[-1]


def rollouts(prompt_tokens: int, turn_tokens: int) -> Tensor:
    """Ids [16, prompt + 3 turns]. A turn begins with the number of its branch, so no two share a token by chance."""
    generator = torch.Generator().manual_seed(0)
    parts = []
    for branches, length in [(1, prompt_tokens), *((branches, turn_tokens) for branches in _BRANCHES)]:
        ids = torch.randint(256, (branches, length), generator=generator)
        ids[:, 0] = torch.arange(branches)
        parts.append(ids.repeat_interleave(_ROLLOUTS // branches, 0))
    return torch.cat(parts, 1)


def _load_zoo(folder: Path, reply_tokens: int, shared: bool) -> tuple[zoo.Model, Scorer]:
    model = zoo.load(folder, device="cpu").add_lora(RANK)

    def total_score(rows: Tensor) -> Tensor:
        labels = rows.masked_fill(torch.arange(rows.shape[1]) < rows.shape[1] - reply_tokens, -100)
        return model(rows, labels=labels, hidden=False, share_prefix=shared).logprobs.sum()

    return model, total_score


def _measure(folder: Path, contender: str, rows: Tensor, reply_tokens: int, micro_batch: int) -> dict[str, float]:
    if contender == PEFT:
        model, total_score = load_peft(folder, reply_tokens)
        first_block = next(module for name, module in model.named_modules() if name.endswith("layers.0"))
    else:
        model, total_score = _load_zoo(folder, reply_tokens, contender == SHARED)
        first_block = model.layers[0]
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad])
    total_score(rows[:2, -reply_tokens - 1 :]).backward()  # Touches the weights and compiles the kernels.
    optimizer.zero_grad()
    scores, tokens = [], []
    first_block.register_forward_hook(lambda block, args, hidden: tokens.append(math.prod(hidden.shape[:-1])))

    def step() -> None:
        for part in rows.split(_ROLLOUTS if contender == SHARED else micro_batch):
            score = total_score(part)
            (-score).backward()
            scores.append(score.item())
        optimizer.step()

    return {"seconds": seconds(step), "memory": peak_memory(), "score": sum(scores), "tokens": sum(tokens)}


@click.command()
@folder_argument
@count_option("--rounds", 3)
@count_option("--prompt-tokens", 32)
@count_option("--turn-tokens", 32, help="Tokens after each of the three forks. All of them have labels.")
@count_option("--micro-batch", 4, help="Rows of an unshared pass.")
@contender_option
def main(
    folder: Path, rounds: int, prompt_tokens: int, turn_tokens: int, micro_batch: int, contender: str | None
) -> None:
    """Benchmark the checkpoint in FOLDER. Figures are medians over the rounds."""
    if contender:
        rows = rollouts(prompt_tokens, turn_tokens)
        click.echo(json.dumps(_measure(folder, contender, rows, len(_BRANCHES) * turn_tokens, micro_batch)))
        return
    sizes = {"prompt-tokens": prompt_tokens, "turn-tokens": turn_tokens, "micro-batch": micro_batch}
    arguments = [str(folder), *(f"--{name}={value}" for name, value in sizes.items())]
    results = run_contenders("prefix-tree", arguments, [SHARED, UNSHARED, PEFT], rounds)
    click.echo(f"{folder.name} on {describe_machine()}\n")
    click.echo("| | Tokens | Seconds | Over shared | Peak memory, GB | Total score |\n" + "| --- " * 6 + "|")
    for name, row in results.items():
        click.echo(
            f"| {name} | {row['tokens']:.0f} | {row['seconds']:.1f} "
            f"| {row['seconds'] / results[SHARED]['seconds']:.2f}x | {row['memory'] / 1e9:.2f} | {row['score']:.2f} |"
        )
    gain, ratio = (results[UNSHARED][figure] / results[SHARED][figure] for figure in ("seconds", "tokens"))
    click.echo(f"\nSharing gains {gain:.2f}x, which is {gain / ratio:.0%} of the ratio of tokens, {ratio:.2f}.")

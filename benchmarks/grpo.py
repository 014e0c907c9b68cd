"""One GRPO step of a LoRA, from sampling to the optimizer: `scripts/train_grpo.py`'s beside TRL's GRPOTrainer.

Both sample the same number of tokens for the same prompts, with no reference model, no dropout and no checkpointing.
"""

import itertools
import json
import runpy
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import torch

import zoo
from benchmarks.common.measure import describe_machine, run_contenders
from benchmarks.common.options import contender_option, count_option
from tests.oracle import load_transformers
from tests.process_memory import peak_memory
from zoo.hub.locate import locate

ZOO, TRL = "zoo", "TRL's GRPOTrainer, fp32"
_SCRIPT = runpy.run_path(str(Path(__file__).parents[1] / "scripts/train_grpo.py"))
_RANK = 16
_STEPS = 3  # The first warms up.

Talk = list[dict[str, str]]


def _steps_in_zoo(folder: Path, talks: Sequence[Talk], rollouts: int, new_tokens: int) -> list[float]:
    """Returns the times at which the steps ended."""
    model = zoo.load(folder, device="cpu").add_lora(_RANK)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-5)
    ends = []
    for _ in range(_STEPS):
        replies = model.generate_batch(
            talks, n=rollouts, max_tokens=new_tokens, min_tokens=new_tokens, temperature=1, top_k=0, top_p=1
        )
        rewards = torch.tensor([float(len(reply.text)) for reply in replies]).view(-1, rollouts)
        optimizer.zero_grad()
        _SCRIPT["grpo_loss"](model, replies, rewards, 1).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        ends.append(time.perf_counter())
    return ends


def _steps_in_trl(folder: Path, talks: Sequence[Talk], rollouts: int, new_tokens: int) -> list[float]:
    import datasets
    import peft
    import transformers
    import trl

    ends = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            ends.append(time.perf_counter())

    def length(completions: Sequence[Talk], **_: Any) -> list[float]:
        return [float(len(completion[0]["content"])) for completion in completions]

    library: Any = trl
    with tempfile.TemporaryDirectory() as scratch:
        arguments = library.GRPOConfig(
            scratch, use_cpu=True, bf16=False, gradient_checkpointing=False, beta=0, learning_rate=1e-5,
            per_device_train_batch_size=len(talks) * rollouts, num_generations=rollouts, max_steps=_STEPS,
            max_completion_length=new_tokens, generation_kwargs={"min_new_tokens": new_tokens},
            save_strategy="no", report_to=[], disable_tqdm=True,
        )  # fmt: skip
        library.GRPOTrainer(
            load_transformers(folder, torch.float32), length, arguments,
            datasets.Dataset.from_list([{"prompt": talk} for talk in talks]),
            processing_class=transformers.AutoTokenizer.from_pretrained(folder), callbacks=[Clock()],
            peft_config=peft.LoraConfig(r=_RANK, lora_alpha=2 * _RANK, target_modules="all-linear"),
        ).train()  # fmt: skip
    return ends


@click.command()
@click.argument("source", metavar="MODEL")
@count_option("--rounds", 1)
@count_option("--prompts", 4)
@count_option("--rollouts", 8)
@count_option("--new-tokens", 16)
@contender_option
def main(source: str, rounds: int, prompts: int, rollouts: int, new_tokens: int, contender: str | None) -> None:
    """Benchmark MODEL on the prompts of `scripts/train_grpo.py`."""
    folder = locate(source, None, lambda config: None)
    if contender:
        talks = [[{"role": "user", "content": prompt}] for prompt, _ in _SCRIPT["sums"]()[:prompts]]
        ends = (_steps_in_zoo if contender == ZOO else _steps_in_trl)(folder, talks, rollouts, new_tokens)
        seconds = statistics.median(end - start for start, end in itertools.pairwise(ends))
        click.echo(json.dumps({"seconds": seconds, "memory": peak_memory()}))
        return
    arguments = [str(folder), f"--prompts={prompts}", f"--rollouts={rollouts}", f"--new-tokens={new_tokens}"]
    results = run_contenders("grpo", arguments, [ZOO, TRL], rounds)
    click.echo(f"{source} on {describe_machine()}\n\n| | Seconds | Over zoo | Peak memory, GB |\n" + "| --- " * 4 + "|")
    for name, row in results.items():
        ratio = row["seconds"] / results[ZOO]["seconds"]
        click.echo(f"| {name} | {row['seconds']:.1f} | {ratio:.2f}x | {row['memory'] / 1e9:.2f} |")

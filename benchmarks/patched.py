"""One LoRA step of a transformers model with peft, as it is and with zoo's kernels patched in."""

import statistics
from pathlib import Path
from typing import Any

import click
import torch
import torch.nn.functional as F

from benchmarks.common.measure import describe_machine, seconds
from benchmarks.common.options import count_option, folder_argument
from zoo.integrations.transformers import patch, unpatch

_RANK = 16
_PROFILED_OPS = 10


def _load(folder: Path, dtype: torch.dtype, adapt_experts: bool) -> Any:
    import peft
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    projections = r".*layers\.\d+\.(self_attn|linear_attn)\.\w*proj\w*"
    stacks = ["experts.gate_up_proj", "experts.down_proj"] if adapt_experts else None
    config = peft.LoraConfig(r=_RANK, target_modules=projections, target_parameters=stacks)
    torch.manual_seed(0)
    return peft.get_peft_model(model, config).train()


@click.command()
@folder_argument
@count_option("--rounds", 3)
@count_option("--rows", 1)
@count_option("--length", 512, help="Tokens in a row.")
@count_option("--labelled", 52, help="The last tokens of a row, which the head and the loss run on.")
@click.option("--adapt-experts", is_flag=True, help="Put the LoRA on the experts as well as on the projections.")
@click.option("--dtype", type=click.Choice(["float32", "bfloat16"]), default="float32", show_default=True)
@click.option("--profile", is_flag=True, help="Also list the ops in which each side spends most of a step.")
def main(
    folder: Path, rounds: int, rows: int, length: int, labelled: int, adapt_experts: bool, dtype: str, profile: bool
) -> None:
    """Benchmark the checkpoint in FOLDER. One model is patched and unpatched in turns, and figures are medians."""
    model = _load(folder, getattr(torch, dtype), adapt_experts)
    ids = torch.randint(model.config.vocab_size, (rows, length + 1), generator=torch.Generator().manual_seed(0))
    labelled = min(labelled, length)
    sides = {"plain": unpatch, "patched": patch}
    losses, gradient_norms = {}, {}

    def step(side: str) -> None:
        model.zero_grad()
        logits = model(input_ids=ids[:, :-1], logits_to_keep=labelled, use_cache=False).logits
        loss = F.cross_entropy(logits.float().flatten(0, 1), ids[:, -labelled:].flatten())
        loss.backward()
        losses[side] = loss.item()
        gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
        gradient_norms[side] = torch.nn.utils.get_total_norm(gradients).item()

    times: dict[str, list[float]] = {side: [] for side in sides}
    for _ in range(1 + rounds):  # The first round touches the weights and compiles the kernels.
        for side, switch in sides.items():
            switch(model)
            times[side].append(seconds(lambda: step(side)))  # noqa: B023
    medians = {side: statistics.median(samples[1:]) for side, samples in times.items()}

    click.echo(f"{folder.name} in {dtype} on {describe_machine()}\n")
    click.echo("| | Seconds | Loss | Norm of the gradient |\n" + "| --- " * 4 + "|")
    for side in sides:
        click.echo(f"| {side} | {medians[side]:.2f} | {losses[side]:.5f} | {gradient_norms[side]:.5f} |")
    click.echo(f"\nPatched, a step is {medians['plain'] / medians['patched']:.2f}x as fast.")
    for side, switch in sides.items() if profile else ():
        switch(model)
        with torch.profiler.profile() as profiler:
            step(side)
        ops = sorted(profiler.key_averages(), key=lambda op: -op.self_cpu_time_total)[:_PROFILED_OPS]
        click.echo(f"\nSeconds, {side}: " + ", ".join(f"{op.key} {op.self_cpu_time_total / 1e6:.2f}" for op in ops))

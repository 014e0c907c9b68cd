"""The CPU's attention over a long cache of float16, with a model's heads."""

import itertools
from pathlib import Path

import click
import torch

import zoo
from benchmarks.common.measure import describe_machine, read_bandwidth, time_in_turns
from benchmarks.common.options import count_option, folder_argument
from zoo import kernels
from zoo.models.layers.state import PAGE_SIZE

_CACHE_BYTES = 1 << 28  # Calls take turns among several blocks' caches, so that none stays in the processor's.


@click.command()
@folder_argument
@count_option("--context", 16384)
@count_option("--rounds", 5)
@torch.no_grad()
def main(folder: Path, context: int, rounds: int) -> None:
    """Time one block's attention for the checkpoint in FOLDER, of which only the config is read."""
    config, count = zoo.models.Config.read(folder), -(-context // PAGE_SIZE)
    one = torch.randn(2, count, config.num_key_value_heads, PAGE_SIZE, config.head_dim).half()
    caches = itertools.cycle([kernels.Pages(*one.clone()) for _ in range(1 + _CACHE_BYTES // one.nbytes)])
    table = kernels.PageTable(torch.arange(count).int()[None], torch.tensor([context]).int())
    click.echo(f"{folder.name} on {describe_machine()}; read bandwidth {read_bandwidth() / 1e9:.1f} GB/s\n")
    click.echo("| Tokens | Milliseconds | GB/s | GFLOP/s |\n| --- | --- | --- | --- |")
    for tokens in (1, 4, 256):
        q, segments = torch.randn(tokens, config.num_attention_heads, config.head_dim), kernels.Segments.of([tokens])

        def attend(q: torch.Tensor = q, segments: kernels.Segments = segments) -> object:
            return kernels.paged_attention(q, next(caches), table, segments)

        (time,) = time_in_turns([attend], rounds, calls=1 if tokens > 8 else 8)
        flops = 4 * q.numel() * context
        click.echo(f"| {tokens} | {time * 1e3:.1f} | {one.nbytes / time / 1e9:.1f} | {flops / time / 1e9:.0f} |")

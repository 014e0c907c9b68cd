"""The programs and barriers of a CPU's decode step, counted for more threads than the machine need have."""

from collections import defaultdict

import click

from benchmarks.common.options import count_option
from tests.cpu_launches import BLOCKS, CONTEXT, decode_launches, stages
from tests.published import metadata


@click.command()
@click.argument("name", metavar="MODEL")
@click.option("--format", default="affine4", show_default=True, help='Of the weights, or "bf16".')
@count_option("--threads", 32)
def main(name: str, format: str, threads: int) -> None:
    """Count for MODEL, the name of a Qwen repository such as Qwen3-4B. No weights are needed."""
    found = stages(decode_launches(metadata(name), None if format == "bf16" else format, threads))
    click.echo(f"{len(found)} barriers in {BLOCKS} blocks and the head, after {CONTEXT:,} tokens\n")
    by_kernel = defaultdict(list)
    for kernel, programs in found:
        by_kernel[kernel].append(programs)
    click.echo("| Kernel | Barriers | Fewest programs | Most |\n| --- | --- | --- | --- |")
    for kernel, counts in by_kernel.items():
        click.echo(f"| {kernel} | {len(counts)} | {min(counts)} | {max(counts)} |")

"""How peak memory grows with the length of a prompt."""

import sys
from pathlib import Path

import click

from benchmarks.common.measure import describe_machine
from benchmarks.common.options import count_option, folder_argument
from tests.process_memory import run_measured

_PREFILL = """
import sys, zoo
model = zoo.load(sys.argv[1], device="cpu", num_layers=int(sys.argv[2]))
model.generate([i % 100 for i in range(int(sys.argv[3]))], max_tokens=1)
"""


def _peak_bytes(folder: Path, layers: int, length: int) -> float:
    run, peak = run_measured([sys.executable, "-c", _PREFILL, str(folder), str(layers), str(length)])
    if run.returncode:
        raise click.ClickException(run.stderr[-2000:])
    return peak


@click.command()
@folder_argument
@count_option("--layers", 4)
@click.option("--length", "lengths", multiple=True, type=click.IntRange(1), default=[1000, 4000, 7000, 10_000])
def main(folder: Path, layers: int, lengths: tuple[int, ...]) -> None:
    """Report the peak resident size of a process that reads one prompt, for each length."""
    click.echo(describe_machine())
    _peak_bytes(folder, layers, min(lengths))  # Compile the kernels, so that the compiler's memory is not counted.
    for length in lengths:
        click.echo(f"{length:,} tokens: {_peak_bytes(folder, layers, length) / 1e6:,.0f} MB")

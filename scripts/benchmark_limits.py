"""Decode beside the memory's limit, the growth of memory with a prompt's length, and the time to start.

python -m scripts.benchmark_limits decode weights/Qwen3-4B
python -m scripts.benchmark_limits growth weights/Qwen3-0.6B
python -m scripts.benchmark_limits start weights/Qwen3-0.6B
"""

import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial

import click

import zoo
from scripts.contenders import of_zoo
from scripts.measure import alternate, machine, read_bandwidth, run_measured, token_bytes, token_rate

_PREFILL = """
import sys, zoo
model = zoo.load(sys.argv[1], device="cpu", num_layers=int(sys.argv[2]))
model.generate([i % 100 for i in range(int(sys.argv[3]))], max_tokens=1)
"""
_PEER_START = """
import os, sys, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
messages = [{"role": "user", "content": "Hi"}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
model.generate(**inputs, max_new_tokens=1)
os._exit(0)
"""
_START = """
import os, sys, zoo.cli
zoo.cli.main(["generate", sys.argv[1], "Hi", "--max-tokens=1"], standalone_mode=False)
os._exit(0)
"""

folder_argument = click.argument("folder", type=click.Path(exists=True, file_okay=False))


@click.group()
def main() -> None:
    click.echo(machine())


@main.command()
@folder_argument
@click.option("--rounds", default=5, type=click.IntRange(1), show_default=True)
@click.option("--new-tokens", default=16, type=click.IntRange(1), show_default=True)
def decode(folder: str, rounds: int, new_tokens: int) -> None:
    """Decoding takes turns with a plain read of memory."""
    model = zoo.load(folder, device="cpu")
    generate, size = partial(of_zoo(model), list(range(16)), new_tokens + 1), token_bytes(model.network)
    rates = [(token_rate(generate()), read_bandwidth() / size) for _ in range(2 + rounds)][2:]
    ours, limit = map(statistics.median, zip(*rates, strict=True))
    share = statistics.median(a / b for a, b in rates)
    click.echo(f"{size / 1e9:.2f} GB a token: {ours:.2f} tokens/s, {share:.0%} of the limit of {limit:.2f}")


@main.command()
@folder_argument
@click.option("--layers", default=4, type=click.IntRange(1), show_default=True)
@click.option("--length", "lengths", multiple=True, type=click.IntRange(1), default=[1000, 4000, 7000, 10_000])
def growth(folder: str, layers: int, lengths: tuple[int, ...]) -> None:
    """The peak resident size of a process that reads one prompt."""
    for index, length in enumerate((min(lengths), *lengths)):  # The first run may compile.
        run, peak = run_measured([sys.executable, "-c", _PREFILL, folder, str(layers), str(length)])
        if run.returncode:
            raise click.ClickException(run.stderr[-2000:])
        if index:
            click.echo(f"{length:,} tokens: {peak / 1e6:,.0f} MB")


@main.command()
@folder_argument
@click.option("--rounds", default=3, type=click.IntRange(1), show_default=True)
def start(folder: str, rounds: int) -> None:
    """From the start of a process to its first token, with the files cached: with and without compiled kernels."""

    def run(script: str, **settings: str) -> None:
        subprocess.run(
            [sys.executable, "-c", script, folder], check=True, capture_output=True, env=os.environ | settings
        )

    def run_without_kernels() -> None:
        with tempfile.TemporaryDirectory() as empty:
            run(_START, NUMBA_CACHE_DIR=empty)

    ours, theirs, first = alternate([partial(run, _START), partial(run, _PEER_START), run_without_kernels], rounds)
    click.echo(f"zoo: {ours:.2f} s; transformers: {theirs:.2f} s; {ours / theirs:.2f} of its time")
    click.echo(f"zoo with no kernel compiled yet: {first:.2f} s")


if __name__ == "__main__":
    main()

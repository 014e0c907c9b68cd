"""Decode speed beside its upper bound: the memory's read bandwidth over the bytes of weights that a token reads."""

import statistics
from functools import partial
from pathlib import Path

import click

import zoo
from benchmarks.common.contenders import SHORT_PROMPT_TOKENS, zoo_generator
from benchmarks.common.measure import describe_machine, read_bandwidth, token_bytes, token_rate
from benchmarks.common.options import count_option, folder_argument

_WARM_UP_ROUNDS = 2


@click.command()
@folder_argument
@count_option("--rounds", 5)
@count_option("--new-tokens", 16)
def main(folder: Path, rounds: int, new_tokens: int) -> None:
    """Decode with the checkpoint in FOLDER, in turns with a plain read of memory."""
    click.echo(describe_machine())
    model = zoo.load(folder, device="cpu")
    model._driver.engine.runner.cheap_head.enabled = False  # So that a token reads all the bytes that are counted.
    generate = partial(zoo_generator(model), list(range(SHORT_PROMPT_TOKENS)), new_tokens + 1)
    bytes_per_token = token_bytes(model.network)
    rates = [(token_rate(generate()), read_bandwidth() / bytes_per_token) for _ in range(_WARM_UP_ROUNDS + rounds)]
    del rates[:_WARM_UP_ROUNDS]
    share = statistics.median(rate / limit for rate, limit in rates)
    rate, limit = map(statistics.median, zip(*rates, strict=True))
    click.echo(f"{bytes_per_token / 1e9:.2f} GB a token: {rate:.2f} tokens/s, {share:.0%} of the limit of {limit:.2f}")

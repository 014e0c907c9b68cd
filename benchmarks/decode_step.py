"""What a CPU's decode step spends outside the kernels, and what the shortlist of the head saves."""

import statistics
import time
from typing import Any
from unittest import mock

import click

import zoo
from benchmarks.common.contenders import TimedGenerator, warm_up, zoo_generator
from benchmarks.common.measure import describe_machine, token_rate
from benchmarks.common.options import count_option
from zoo.kernels.cpu import threads

_PROMPT = "Explain how vaccines work."


def _python_time(generate: TimedGenerator, ids: list[int], count: int) -> tuple[float, float]:
    """The seconds of a step that lie outside the threads' parallel regions, and their share."""
    regions, run = [], threads.run

    def timed(*arguments: Any, **keywords: Any) -> None:
        start = time.perf_counter()
        run(*arguments, **keywords)
        regions.append((start, time.perf_counter() - start))

    with mock.patch.object(threads, "run", timed):
        first, *_, last = generate(ids, count + 1)
    outside = last - first - sum(length for start, length in regions if first < start < last)
    return outside / count, outside / (last - first)


@click.command()
@click.argument("source", metavar="MODEL")
@click.option("--quantize")
@count_option("--rounds", 7)
@count_option("--new-tokens", 48)
def main(source: str, quantize: str | None, rounds: int, new_tokens: int) -> None:
    """Decode greedily. With random weights, the shortlist is shorter than a trained model's."""
    click.echo(describe_machine())
    model = zoo.load(source, device="cpu", quantize=quantize)
    ids, generate = model.processor([_PROMPT])["input_ids"][0].tolist(), zoo_generator(model)
    warm_up(generate)
    for name, generator in (("generate", generate), ("stream", zoo_generator(model, streams=True))):
        timings = [_python_time(generator, ids, new_tokens) for _ in range(rounds)]
        each, share = map(statistics.median, zip(*timings, strict=True))
        click.echo(f"Python in `{name}`: {each * 1e3:.2f} ms a step, which is {share:.1%}")

    def rate(with_shortlist: bool) -> float:
        model._driver.engine.runner.cheap_head.enabled = with_shortlist
        return token_rate(generate(ids, new_tokens + 1))

    gains = [rate(True) / rate(False) for _ in range(1 + rounds)][1:]
    click.echo(f"With the shortlist: {statistics.median(gains):.2f}x")

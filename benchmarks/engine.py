"""What the engine adds: batching, prefix reuse and n-gram speculation, each beside the same model without it."""

import inspect
import statistics
import textwrap
from functools import partial
from typing import Any

import click
import torch

import zoo
from benchmarks.common.contenders import warm_up, zoo_generator
from benchmarks.common.measure import describe_machine, seconds, time_in_turns
from benchmarks.common.options import count_option

_BATCHES = (1, 2, 4, 8, 32)
GREEDY: dict[str, Any] = {"temperature": 0, "ignore_eos": True}
CODE = textwrap.dedent(inspect.getsource(statistics.median_low)) + inspect.getsource(statistics.median_high)
TASKS = {
    "Copy and edit code": f"Rename the variable data to values in this code, and give all of it back:\n\n{CODE}",
    "Open prose: a story": "Write a story about a lighthouse keeper.",
    "Open prose: an explanation": "Explain how vaccines work.",
    "Open prose: advice": "What should I think about before moving to another country?",
}


@click.command()
@click.argument("source", metavar="MODEL")
@count_option("--new-tokens", 24)
@count_option("--rounds", 3)
@click.option("--quantize")
def batching(source: str, new_tokens: int, rounds: int, quantize: str | None) -> None:
    """Time the decode steps of 1 to 32 requests at once, in turns, after prompts of 16 tokens."""
    click.echo(describe_machine())
    model = zoo.load(source, quantize=quantize, cache_dtype=torch.float16)
    prompts = torch.randint(256, (max(_BATCHES), 16)).tolist()
    warm_up(zoo_generator(model))

    def rate(count: int) -> float:
        """The prompts are in the prefix cache, and a reply of one token takes off what they still cost."""
        run = partial(model.generate_batch, prompts[:count], **GREEDY)
        first, whole = (seconds(partial(run, max_tokens=tokens)) for tokens in (1, 1 + new_tokens))
        return count * new_tokens / (whole - first)

    model.generate_batch(prompts, max_tokens=2, **GREEDY)
    rates = [list(map(rate, _BATCHES)) for _ in range(1 + rounds)][1:]
    click.echo("| Requests | Tokens/s | Over one |\n| --- | --- | --- |")
    for index, count in enumerate(_BATCHES):
        gain = statistics.median(row[index] / row[0] for row in rates)
        click.echo(f"| {count} | {statistics.median(row[index] for row in rates):.1f} | {gain:.2f}x |")


@click.command()
@click.argument("source", metavar="MODEL")
@count_option("--prompt-tokens", 2000)
@count_option("--rounds", 3)
def prefix_cache(source: str, prompt_tokens: int, rounds: int) -> None:
    """Time the first token of a second turn. As in a real chat, the history lacks the first turn's thinking."""
    click.echo(describe_machine())
    model = zoo.load(source)
    text = model.processor.decode(model.processor.encode(inspect.getsource(statistics))[:prompt_tokens])
    first_turn = [{"role": "user", "content": text}]
    second_turn = [
        *first_turn,
        {"role": "assistant", "content": "It is a module of statistics."},
        {"role": "user", "content": "Why?"},
    ]
    times = []
    for _ in range(rounds):
        model.clear_prefix_cache()
        model.generate(first_turn, max_tokens=8, **GREEDY)
        warm = seconds(lambda: model.generate(second_turn, max_tokens=1))
        model.clear_prefix_cache()
        times.append((warm, seconds(lambda: model.generate(second_turn, max_tokens=1))))
    warm, cold = map(statistics.median, zip(*times, strict=True))
    click.echo(f"Cold: {cold:.2f} s; warm: {warm:.3f} s; {cold / warm:.1f}x")


@click.command()
@click.argument("source", metavar="MODEL")
@count_option("--new-tokens", 256)
@count_option("--rounds", 3)
def speculation(source: str, new_tokens: int, rounds: int) -> None:
    """Time whole greedy replies, prefill included, with and without n-gram drafts. MODEL must be trained."""
    click.echo(describe_machine())
    model = zoo.load(source, prefix_memory=0)
    click.echo("| | Tokens | Plain, tokens/s | With drafts | Gain | Accepted |\n" + "| --- " * 6 + "|")
    for name, prompt in TASKS.items():
        runs = [
            partial(model.generate, prompt, max_tokens=new_tokens, temperature=0, speculate=method)
            for method in (None, "ngram")
        ]
        plain_seconds, drafted_seconds = time_in_turns(runs, rounds)
        reply = runs[1]()
        count = len(reply.tokens)
        click.echo(
            f"| {name} | {count} | {count / plain_seconds:.0f} | {count / drafted_seconds:.0f} "
            f"| {plain_seconds / drafted_seconds:.2f}x | {reply.accepted_tokens} of {reply.drafted_tokens} |"
        )

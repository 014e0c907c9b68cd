"""What the engine adds: batching, prefix reuse and n-gram speculation, each beside the same model without it.

python -m scripts.benchmark_engine batch weights/Qwen3-0.6B
python -m scripts.benchmark_engine prefix weights/Qwen3.5-0.8B
python -m scripts.benchmark_engine ngram SmolLM2-135M
"""

import inspect
import statistics
import textwrap
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import click
import torch

import zoo
from scripts.measure import alternate, machine, seconds

GREEDY: dict[str, Any] = {"temperature": 0, "ignore_eos": True}
CODE = textwrap.dedent(inspect.getsource(statistics.median_low)) + inspect.getsource(statistics.median_high)
TASKS = {
    "Copy and edit code": f"Rename the variable data to values in this code, and give all of it back:\n\n{CODE}",
    "Open prose: a story": "Write a story about a lighthouse keeper.",
    "Open prose: an explanation": "Explain how vaccines work.",
    "Open prose: advice": "What should I think about before moving to another country?",
}

rounds_option = click.option("--rounds", default=3, type=click.IntRange(1), show_default=True)


@click.group()
def main() -> None:
    click.echo(machine())


@main.command()
@click.argument("source", metavar="MODEL")
@click.option("--new-tokens", default=64, type=click.IntRange(1), show_default=True)
@rounds_option
def batch(source: str, new_tokens: int, rounds: int) -> None:
    """Requests of 16 tokens from threads of their own, prefill included."""
    model, prompts = zoo.load(source, prefix_memory=0), torch.randint(256, (8, 16)).tolist()
    with ThreadPoolExecutor(len(prompts)) as threads:

        def run(count: int) -> None:
            list(threads.map(partial(model.generate, max_tokens=new_tokens, **GREEDY), prompts[:count]))

        one, eight = alternate([partial(run, 1), partial(run, 8)], rounds)
    click.echo(f"One: {new_tokens / one:.1f} tokens/s; eight: {8 * new_tokens / eight:.1f}; {8 * one / eight:.2f}x")


@main.command()
@click.argument("source", metavar="MODEL")
@click.option("--prompt-tokens", default=2000, type=click.IntRange(1), show_default=True)
@rounds_option
def prefix(source: str, prompt_tokens: int, rounds: int) -> None:
    """Seconds to the first token of a second turn, whose history has lost the first turn's thinking."""
    model, times = zoo.load(source), []
    text = model.processor.decode(model.processor.encode(inspect.getsource(statistics))[:prompt_tokens])
    first = [{"role": "user", "content": text}]
    second = [
        *first,
        {"role": "assistant", "content": "It is a module of statistics."},
        {"role": "user", "content": "Why?"},
    ]
    for _ in range(rounds):
        model.clear_prefix_cache()
        model.generate(first, max_tokens=8, **GREEDY)
        warm = seconds(lambda: model.generate(second, max_tokens=1))
        model.clear_prefix_cache()
        times.append((warm, seconds(lambda: model.generate(second, max_tokens=1))))
    warm, cold = map(statistics.median, zip(*times, strict=True))
    click.echo(f"Cold: {cold:.2f} s; warm: {warm:.3f} s; {cold / warm:.1f}x")


@main.command()
@click.argument("source", metavar="MODEL")
@click.option("--new-tokens", default=256, type=click.IntRange(1), show_default=True)
@rounds_option
def ngram(source: str, new_tokens: int, rounds: int) -> None:
    """Whole greedy replies, prefill included. It needs trained weights."""
    model = zoo.load(source, prefix_memory=0)
    click.echo("| | Tokens | Plain, tokens/s | With drafts | Gain | Accepted |\n" + "| --- " * 6 + "|")
    for name, prompt in TASKS.items():
        runs = [
            partial(model.generate, prompt, max_tokens=new_tokens, temperature=0, speculate=own)
            for own in (None, "ngram")
        ]
        (plain, drafted), reply = alternate(runs, rounds), runs[1]()
        count, share = len(reply.tokens), f"{reply.accepted_tokens} of {reply.drafted_tokens}"
        click.echo(
            f"| {name} | {count} | {count / plain:.0f} | {count / drafted:.0f} | {plain / drafted:.2f}x | {share} |"
        )


if __name__ == "__main__":
    main()

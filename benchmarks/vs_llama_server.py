"""`zoo serve` beside llama.cpp's `llama-server` on the same GGUF file, with clients that share a system message.

Both servers run throughout and take turns, so that a busy moment on the machine slows both. A first round at each load
is not counted, and leaves the system message in both servers' caches.
"""

import asyncio
import json
import random
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import click
import httpx
import torch

from benchmarks.common.gguf_files import gguf_of
from benchmarks.common.measure import describe_machine
from benchmarks.common.options import count_option, folder_argument
from benchmarks.common.servers import ZOO_SERVE, running
from tests import llama_cpp as tools

_WORDS = "the river stone light house green small water north table paper music seven cloud window field"
_FEWEST_REQUESTS = 4  # in a round; a lone client sends them one after another


class Round(NamedTuple):
    rate: float  # generated tokens a second, over the whole round
    waits: list[float]  # seconds to each request's first token


def _text(rng: random.Random, words: int) -> str:
    return " ".join(rng.choices(_WORDS.split(), k=words))


async def _ask(client: httpx.AsyncClient, url: str, body: dict[str, Any]) -> float:
    """Returns the seconds to the first token."""
    start, first, last = time.perf_counter(), None, ""
    async with client.stream("POST", f"{url}/v1/chat/completions", json=body) as response:
        response.raise_for_status()
        async for line in response.aiter_lines():
            if line.startswith("data: {"):
                last = line.removeprefix("data: ")
                if first is None and any(x["delta"].get("content") for x in json.loads(last).get("choices", ())):
                    first = time.perf_counter()
    if json.loads(last).get("usage", {}).get("completion_tokens") != body["max_tokens"]:
        raise click.ClickException(f"{url} did not generate {body['max_tokens']} tokens: {last:.300}")
    return (first or time.perf_counter()) - start


async def _round(url: str, bodies: Sequence[dict[str, Any]], clients: int) -> Round:
    async with httpx.AsyncClient(timeout=None, limits=httpx.Limits(max_keepalive_connections=0)) as client:

        async def one_client(index: int) -> list[float]:
            return [await _ask(client, url, body) for body in bodies[index::clients]]

        start = time.perf_counter()
        waits = await asyncio.gather(*map(one_client, range(clients)))
        rate = sum(body["max_tokens"] for body in bodies) / (time.perf_counter() - start)
    return Round(rate, [wait for of_client in waits for wait in of_client])


def _row(clients: int, ours: Sequence[Round], theirs: Sequence[Round]) -> str:
    ratio = statistics.median(a.rate / b.rate for a, b in zip(ours, theirs, strict=True))
    rates = [f"{statistics.median(one.rate for one in rounds):.1f}" for rounds in (ours, theirs)]
    waits = [[wait for one in rounds for wait in one.waits] for rounds in (ours, theirs)]
    firsts = [f"{statistics.median(seconds):.2f} s, {max(seconds):.2f} s" for seconds in waits]
    return f"| {' | '.join([str(clients), *rates, f'{ratio:.2f}x', *firsts])} |"


@click.command()
@folder_argument
@click.option("--kind", default="Q4_K_M", show_default=True, help="The kind of GGUF file.")
@click.option("--clients", "loads", multiple=True, default=(1, 8, 32), type=click.IntRange(1), help="Repeatable.")
@click.option(
    "--llama-server", type=click.Path(exists=True), help="The program.  [default: one built for this processor]"
)
@click.option("--llama-flag", "llama_flags", multiple=True, help="One more argument for it. Repeatable.")
@count_option("--rounds", 3)
@count_option("--system-words", 256)
@count_option("--question-words", 24)
@count_option("--new-tokens", 64)
def main(
    folder: Path, kind: str, loads: Sequence[int], llama_server: str | None, llama_flags: Sequence[str], rounds: int,
    system_words: int, question_words: int, new_tokens: int,
) -> None:  # fmt: skip
    """Benchmark the checkpoint in FOLDER, with 16-bit keys and values on both sides."""
    gguf, slots, rng = gguf_of(folder, kind), max(loads), random.Random(0)
    system = _text(rng, system_words)
    sampling = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "min_p": 0, "ignore_eos": True}

    def body() -> dict[str, Any]:
        question = _text(rng, question_words)
        return {
            "messages": [{"role": "system", "content": system}, {"role": "user", "content": question}],
            "max_tokens": new_tokens, "stream": True, "stream_options": {"include_usage": True},
            "chat_template_kwargs": {"enable_thinking": False}, **sampling,
        }  # fmt: skip

    context = slots * (2 * (system_words + question_words) + new_tokens + 64)
    theirs = [
        llama_server or tools.native_server(),
        "--model",
        gguf,
        "--parallel",
        slots,
        "--ctx-size",
        context,
    ]
    theirs += ["--threads", torch.get_num_threads(), *llama_flags]
    click.echo(f"{gguf.name} on {describe_machine()}\n")
    click.echo("| Clients | Tokens/s | llama-server | Ratio | First token: median, worst | llama-server |")
    click.echo("| --- " * 6 + "|")
    with (
        running([*ZOO_SERVE, gguf, "--cache-dtype=float16", f"--max-num-seqs={slots}"]) as zoo,
        running(theirs) as llama,
    ):
        for clients in loads:
            work = [[body() for _ in range(max(clients, _FEWEST_REQUESTS))] for _ in range(1 + rounds)]
            results = [[asyncio.run(_round(x.url, bodies, clients)) for x in (zoo, llama)] for bodies in work]
            click.echo(_row(clients, *zip(*results[1:], strict=True)))

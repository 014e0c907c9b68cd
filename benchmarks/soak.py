"""The server under good, bad and abandoned requests: its memory, and whether every good one is answered."""

import asyncio
import collections
import contextlib
import json
import random
from pathlib import Path
from typing import Any

import click
import httpx

from benchmarks.common.options import count_option, folder_argument
from benchmarks.common.servers import ZOO_SERVE, running
from tests.process_memory import read_system_field

_NEW_TOKENS = 8
_PHASES = 5
_FLAG = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"], "additionalProperties": False}


def _chat(rng: random.Random, **fields: Any) -> dict[str, Any]:
    question = f"Question {rng.randrange(10**6)}. " * rng.randint(1, 4)
    return {"messages": [{"role": "user", "content": question}], "max_tokens": _NEW_TOKENS, "ignore_eos": True} | fields


async def _good(client: httpx.AsyncClient, rng: random.Random) -> bool:
    kind = rng.choice(["chat", "stream", "messages", "responses", "call", "embeddings"])
    if kind == "stream":
        return (await client.post("chat/completions", json=_chat(rng, stream=True))).text.endswith("[DONE]\n\n")
    if kind == "embeddings":
        return len((await client.post("embeddings", json={"input": ["a", str(rng.random())]})).json()["data"]) == 2
    if kind == "call":
        name = f"f{rng.randrange(10**6)}"  # Each has a grammar of its own.
        tools = [{"type": "function", "function": {"name": name, "parameters": _FLAG}}]
        body = _chat(rng, tools=tools, tool_choice={"name": name}, max_tokens=200, ignore_eos=False)
        (call,) = (await client.post("chat/completions", json=body)).json()["choices"][0]["message"]["tool_calls"]
        return json.loads(call["function"]["arguments"]).keys() == {"ok"}
    route, body, count = {
        "chat": ("chat/completions", _chat(rng, temperature=1, frequency_penalty=0.5), "completion_tokens"),
        "messages": ("messages", _chat(rng), "output_tokens"),
        "responses": (
            "responses",
            {"input": "Hi", "max_output_tokens": _NEW_TOKENS, "ignore_eos": True},
            "output_tokens",
        ),
    }[kind]
    return bool((await client.post(route, json=body)).json()["usage"][count] == _NEW_TOKENS)


async def _bad(client: httpx.AsyncClient, rng: random.Random) -> bool:
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    faults: list[dict[str, Any]] = [
        {"top_p": 2},
        {"guided_regex": "(", "ignore_eos": False},
        {"messages": [{"role": "user", "content": [picture]}]},
    ]
    content = rng.choice(["{", *(json.dumps(_chat(rng, **fault)) for fault in faults)])
    return (await client.post("chat/completions", content=content)).status_code == 400


async def _abandoned(client: httpx.AsyncClient, rng: random.Random) -> bool:
    body = _chat(rng, max_tokens=10**6, n=rng.randint(1, 3), stream=rng.random() < 0.5)
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(client.post("chat/completions", json=body), rng.uniform(0.01, 0.3))
    return True


async def _phase(url: str, seeds: range, clients: int) -> collections.Counter[tuple[str, bool]]:
    outcomes, waiting = collections.Counter[tuple[str, bool]](), iter(seeds)
    limits = httpx.Limits(max_keepalive_connections=0)
    async with httpx.AsyncClient(base_url=f"{url}/v1/", timeout=300, limits=limits) as client:

        async def one_client() -> None:
            for rng in map(random.Random, waiting):
                ask = rng.choice([_good, _good, _bad, _abandoned])
                try:
                    outcomes[ask.__name__, await ask(client, rng)] += 1
                except (httpx.HTTPError, LookupError, ValueError):
                    outcomes[ask.__name__, False] += 1

        await asyncio.gather(*(one_client() for _ in range(clients)))
        async with asyncio.timeout(60):
            while (await client.get(f"{url}/health")).json()["requests"]:
                await asyncio.sleep(0.1)
    return outcomes


@click.command()
@folder_argument
@count_option("--requests", 400, f"In each of {_PHASES} phases.")
@count_option("--clients", 16)
@click.option("--prefix-memory", default="32MB", show_default=True, help="So small that the first phase fills it.")
def main(folder: Path, requests: int, clients: int, prefix_memory: str) -> None:
    """Soak a server of the checkpoint in FOLDER, on Linux. The exit status is 1 if any answer was wrong."""
    click.echo("| Requests | Good, answered | Bad, refused | Abandoned | Wrong | Resident MB |\n" + "| --- " * 6 + "|")
    total = collections.Counter[tuple[str, bool]]()
    with running([*ZOO_SERVE, folder, f"--prefix-memory={prefix_memory}"]) as server:
        for start in range(0, _PHASES * requests, requests):
            total += asyncio.run(_phase(server.url, range(start, start + requests), clients))
            kibibytes = int(str(read_system_field(f"/proc/{server.pid}/status", "VmRSS")).split()[0])
            wrong = sum(count for (_, is_right), count in total.items() if not is_right)
            right = [total[ask.__name__, True] for ask in (_good, _bad, _abandoned)]
            click.echo(f"| {' | '.join(map(str, [total.total(), *right, wrong, round(kibibytes * 1.024e-3)]))} |")
    if wrong:
        raise click.ClickException(f"{wrong} requests got no answer or a wrong one")

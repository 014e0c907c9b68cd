"""`zoo serve`."""

import contextlib
import logging
import math
import signal
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from zoo.cli.console import note
from zoo.cli.settings import load_options, served_name
from zoo.cli.tune import warm_up
from zoo.devices import parse_device
from zoo.engine.background import Background
from zoo.errors import InputError
from zoo.extras import require_extra
from zoo.inputs.pictures import MediaLimits
from zoo.loading.load import load
from zoo.loading.named_adapters import add_named_adapters
from zoo.memory.machine import total_memory
from zoo.model import Model
from zoo.parallel.team import Team
from zoo.sizes import parse_size

if TYPE_CHECKING:
    from zoo.server.policy import Policy

_CACHE_SHARE = 4  # On a CPU, the caches of all ranks may take this part of the memory.


def run(source: str, host: str, port: int, **flags: Any) -> None:
    require_extra("serve", "zoo serve", "fastapi", "uvicorn", "prometheus_client")
    from zoo.server.process import Server
    from zoo.server.served import Served
    from zoo.server.service import Service

    policy = _policy(host, flags)
    name = flags["name"] or served_name(source)
    adapter_sources = _adapter_sources(flags["lora_modules"], name)
    defaults = {key: flags[key] for key in ("max_tokens", "thinking", "speculate") if flags[key] is not None}
    with Team.joined() as team, contextlib.nullcontext() if team.rank else _bind(host, port, policy) as listener:
        model = _load(source, flags, team)
        adapters = add_named_adapters(model, adapter_sources)
        if _can_generate(model):
            warm_up(model, flags["speculate"])
        if flags["thinking"]:
            model.processor("Hello", thinking=True)
        logging.getLogger("zoo").setLevel(logging.WARNING)
        share = team.from_first if team.size > 1 else None
        if listener is None:
            for number in (signal.SIGINT, signal.SIGTERM):  # The first rank says when to stop.
                signal.signal(number, signal.SIG_IGN)
            Background(model._driver, model, share).follow()
            return
        server = Server(Service(Served(model, name, policy, defaults, adapters), share))
        if not policy.local_only and policy.api_key is None:
            note("Warning: whoever can reach this port can use the model; set --api-key.")
        listener.listen()
        note(f"Serving {name} at http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/v1")
        server.run([listener])


def _policy(host: str, flags: dict[str, Any]) -> "Policy":
    from zoo.server.policy import Policy, is_loopback

    if flags["api_key"] is not None and not flags["api_key"].strip():
        raise click.UsageError("--api-key is empty.")
    return Policy(
        api_key=flags["api_key"],
        local_only=is_loopback(host),
        allowed_origins=[
            origin.strip().rstrip("/") for given in flags["allowed_origins"] for origin in given.split(",")
        ],
        max_body=parse_size(flags["max_body"], "--max-body"),
        media=MediaLimits(flags["max_request_pixels"], flags["max_pixels"] or math.inf, flags["max_frames"]),
        max_request_tokens=flags["max_request_tokens"],
        max_queue=flags["max_queue"] or max(Policy.max_queue, 2 * (flags["max_num_seqs"] or 0)),
        allow_urls=flags["allow_urls"],
        allow_files=flags["allow_files"],
        send_timeout=flags["send_timeout"],
        shutdown_timeout=flags["shutdown_timeout"],
    )


def _adapter_sources(pairs: Sequence[str], base_name: str) -> dict[str, str]:
    sources: dict[str, str] = {}
    for name, _, source in (pair.partition("=") for pair in pairs):
        if not (name and source):
            raise click.UsageError(f"--lora-modules takes NAME=ADAPTER, not {name!r}.")
        if name in (*sources, base_name):
            raise click.UsageError(f"--lora-modules: there are two models called {name}.")
        sources[name] = str(Path(source).expanduser()) if source.startswith("~") else source
    return sources


def _load(source: str, flags: dict[str, Any], team: Team) -> Model:
    options = load_options(flags | {"device": team.device(flags["device"])})
    model = load(source, **options, mesh=team.mesh(parse_device(options["device"])))
    if model.device.type == "cpu":
        model._runtime.bound_cache_by_default(team.from_first(total_memory() // _CACHE_SHARE // team.size))
    return model


def _can_generate(model: Model) -> bool:
    try:
        model.network.require_head()
    except InputError:
        return False
    return True


def _bind(host: str, port: int, policy: "Policy") -> socket.socket:
    """Binds the port. That comes before the model loads, so that a port in use is reported at once."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # The system then closes the connection of a client that reads nothing.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(2000 * policy.send_timeout))
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise click.ClickException(f"cannot listen on {host}:{port}: {error.strerror}; try another --port") from error
    return listener

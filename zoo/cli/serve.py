"""`zoo serve`."""

import logging
import socket
from pathlib import Path
from typing import Any

import click

from zoo.cli.console import note
from zoo.cli.settings import load_options
from zoo.cli.tune import warm_up
from zoo.extras import require_extra
from zoo.loading.load import load
from zoo.sizes import parse_size


def run(source: str, host: str, port: int, **flags: Any) -> None:
    require_extra("serve", "zoo serve", "fastapi", "uvicorn")
    import uvicorn

    from zoo.server.app import build
    from zoo.server.policy import Policy, is_loopback

    if flags["api_key"] is not None and not flags["api_key"].strip():
        raise click.UsageError("--api-key is empty.")
    policy = Policy(
        flags["api_key"], is_loopback(host), parse_size(flags["max_body"], "--max-body"),
        flags["max_request_pixels"], flags["max_queue"], flags["allow_urls"], flags["allow_files"],
    )  # fmt: skip
    defaults = {key: flags[key] for key in ("max_tokens", "thinking", "speculate") if flags[key] is not None}
    with _bind(host, port) as listener:
        model = load(source, **load_options(flags))
        name = flags["name"] or (Path(source).resolve().name if Path(source).exists() else source)
        app = build(model, name, policy, defaults)
        warm_up(model, flags["speculate"])
        if flags["thinking"]:
            model.processor("Hello", thinking=True)
        if not policy.local_only and policy.api_key is None:
            note("Warning: whoever can reach this port can use the model; set --api-key.")
        logging.getLogger("zoo").setLevel(logging.WARNING)
        listener.listen()
        note(f"Serving {name} at http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/v1")
        uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=5)).run([listener])


def _bind(host: str, port: int) -> socket.socket:
    """Binds the port. That comes before the model loads, so that a port in use is reported at once."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise click.ClickException(f"cannot listen on {host}:{port}: {error.strerror}; try another --port") from error
    return listener

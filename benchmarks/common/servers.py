"""A server's process on loopback."""

import contextlib
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import click
import httpx

ZOO_SERVE = (sys.executable, "-m", "zoo", "serve", "--device=cpu")


class Running(NamedTuple):
    url: str
    pid: int


@contextlib.contextmanager
def running(command: Sequence[object]) -> Iterator[Running]:
    """Starts a server that takes `--port` and has a route /health, and waits until that answers."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, arguments = f"http://127.0.0.1:{port}", [*map(str, command), "--port", str(port)]
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(arguments, stdout=log, stderr=log) as process:
        try:
            while not _is_healthy(url):
                if process.poll() is not None:
                    log.seek(0)
                    raise click.ClickException(f"{arguments[0]} has stopped:\n{log.read()[-2000:]}")
                time.sleep(0.2)
            yield Running(url, process.pid)
        finally:
            process.terminate()


def _is_healthy(url: str) -> bool:
    try:
        return httpx.get(f"{url}/health").is_success
    except httpx.TransportError:
        return False

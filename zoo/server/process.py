"""Running the server until a signal, and letting its requests end first."""

import asyncio
import logging
import socket

import uvicorn

from zoo.server.app import build
from zoo.server.service import Service

_SECONDS_FOR_LAST_ERRORS = 3


def _is_news(record: logging.LogRecord) -> bool:
    """uvicorn reports each stream that was given up because its client read nothing."""
    return "without completing response" not in record.getMessage()


class Server(uvicorn.Server):
    def __init__(self, service: Service) -> None:
        self._service, self._patience = service, service.served.policy.shutdown_timeout
        last_moment = int(self._patience) + _SECONDS_FOR_LAST_ERRORS
        super().__init__(uvicorn.Config(build(service), log_level="warning", timeout_graceful_shutdown=last_moment))
        logging.getLogger("uvicorn.error").addFilter(_is_news)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn closes the port and waits. Requests that outlast the server's patience end with an error."""
        asyncio.get_running_loop().call_later(self._patience, self._service.out_of_time.set)
        await super().shutdown(sockets)
        if self._service.open_requests:  # A second Ctrl-C has cut the wait short.
            self._service.out_of_time.set()
            await asyncio.sleep(0.1)

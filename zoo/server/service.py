"""What all of a server's requests share: the model's thread, the threads that read, and the count of open requests."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from zoo.engine.background import Background, Order
from zoo.server.metrics import Metrics
from zoo.server.served import Served

_READERS = 4  # Threads that tokenise and decode. Each may hold a request's pixels.


class Service:
    def __init__(self, served: Served, share: Callable[[list[Order]], list[Order]] | None = None) -> None:
        """`share` is that of `Background`."""
        served.model._reader.require_vocabulary()
        self.served = served
        self.is_on_a_mesh = share is not None
        self.background = Background(served.model._driver, served.model, share)
        self.readers = ThreadPoolExecutor(_READERS, "zoo-reader")
        # Embedding and reranking wait for the model on their threads, which must not keep other requests unread.
        self.retrievers = ThreadPoolExecutor(_READERS, "zoo-retriever")
        self.open_requests = 0  # that have been let in and have not ended
        self.out_of_time = asyncio.Event()  # is set once the server stops and has waited long enough for them
        self.metrics = Metrics(served.model._driver, lambda: self.open_requests)

    def close(self) -> None:
        for threads in (self.readers, self.retrievers):
            threads.shutdown(wait=False, cancel_futures=True)
        self.background.stop()

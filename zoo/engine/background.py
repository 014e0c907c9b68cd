"""A thread that takes a driver's steps for an event loop, and does all else that needs the model between them.

Whatever changes the next step reaches the thread as an order. On a mesh, the first rank sends its orders to the others
before each step, and they follow the same loop, so all ranks take the same steps.
"""

import asyncio
import contextlib
import itertools
import logging
import queue
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, InvalidStateError
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from zoo.engine.driver import Driver
from zoo.engine.job import Job
from zoo.errors import ZooError
from zoo.replies.reply import Piece

Subject = TypeVar("Subject")
Result = TypeVar("Result")

_LONGEST_SILENCE = 10  # seconds; the other ranks would take a longer one for a fault


class EngineStoppedError(ZooError):
    def __init__(self) -> None:
        super().__init__("the engine has stopped")


class Order(NamedTuple):
    kind: Literal["call", "start", "end", "stop"]
    number: int = 0  # An "end" has that of its "start".
    task: Any = None  # takes the subject, and can be pickled if there is a mesh


class Background(Generic[Subject]):
    def __init__(
        self, driver: Driver, subject: Subject, share: Callable[[list[Order]], list[Order]] | None = None
    ) -> None:
        """On a mesh, `share` returns the first rank's orders on every rank."""
        self._driver, self._subject, self._share = driver, subject, share
        self._orders = queue.SimpleQueue[Order]()
        self._numbers = itertools.count(1)
        self._futures: dict[int, Future[Any]] = {}
        self._jobs: dict[int, Job] = {}
        self._has_ended = False
        self._thread = threading.Thread(target=self._lead, name="zoo-engine", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._orders.put(Order("stop"))
        self._thread.join()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def call(self, task: Callable[[Subject], Result]) -> Future[Result]:
        """Has the task done between two steps. From any thread."""
        return self._order(Order("call", next(self._numbers), task))

    @contextlib.asynccontextmanager
    async def running(
        self, make_job: Callable[[Subject], Job], count: int
    ) -> AsyncIterator[AsyncIterator[tuple[int, Piece]]]:
        """Starts a job of `count` requests, and gives its pieces. Leaving the block ends it."""
        number = next(self._numbers)
        try:
            job = await asyncio.wrap_future(self._order(Order("start", number, make_job)))
            yield _pieces(job, count)
        finally:
            self._orders.put(Order("end", number))

    def _order(self, order: Order) -> Future[Any]:
        future = self._futures[order.number] = Future[Any]()
        self._orders.put(order)
        if self._has_ended:
            self._settle(order.number, EngineStoppedError())
        return future

    def _lead(self) -> None:
        try:
            while self._obey(self._next_orders()):
                pass
        except Exception as error:
            logging.getLogger("zoo").error(f"the engine has stopped: {type(error).__name__}: {error}")
        finally:
            self._has_ended = True
            for number in list(self._futures):
                self._settle(number, EngineStoppedError())
            for job in self._jobs.values():
                job.tell(EngineStoppedError())
                self._driver.cancel(job)

    def follow(self) -> None:
        """What the other ranks of a mesh do, on the calling thread, until the first rank stops."""
        while self._obey([]):
            for job in self._jobs.values():
                job.events.clear()

    def _next_orders(self) -> list[Order]:
        orders = []
        with contextlib.suppress(queue.Empty):
            orders.append(self._orders.get(block=self._driver.idle, timeout=_LONGEST_SILENCE))
            while True:
                orders.append(self._orders.get_nowait())
        return orders

    def _obey(self, orders: list[Order]) -> bool:
        """Carries out the orders and takes a step. Returns whether to go on."""
        for order in self._share(orders) if self._share else orders:
            if order.kind == "stop":
                return False
            if order.kind != "end":
                self._settle(order.number, self._attempt(order))
            elif job := self._jobs.pop(order.number, None):
                self._driver.cancel(job)
        if not self._driver.idle:
            self._driver.step()
        return True

    def _attempt(self, order: Order) -> Any:
        try:
            result = order.task(self._subject)
        except Exception as error:
            return error
        if order.kind == "start":
            self._jobs[order.number] = result
            self._driver.submit(result)
        return result

    def _settle(self, number: int, outcome: Any) -> None:
        if future := self._futures.pop(number, None):
            with contextlib.suppress(InvalidStateError):  # Its caller has given up.
                (future.set_exception if isinstance(outcome, Exception) else future.set_result)(outcome)


async def _pieces(job: Job, unfinished: int) -> AsyncIterator[tuple[int, Piece]]:
    loop, arrived = asyncio.get_running_loop(), asyncio.Event()

    def wake_reader() -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(arrived.set)

    job.notify = wake_reader
    while unfinished:
        while not job.events:
            await arrived.wait()
            arrived.clear()
        index, piece = job.take_piece()
        unfinished -= piece.reply is not None
        yield index, piece

"""The one thread that takes the scheduler's steps, and the way from it to the event loop."""

import asyncio
import contextlib
import functools
import threading
from collections.abc import AsyncGenerator

from zoo.engine.request import Job
from zoo.engine.scheduler import Scheduler
from zoo.replies.reply import Piece


class Worker:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._work, self._stopping = scheduler, threading.Event(), False
        self._thread = threading.Thread(target=self._run, name="zoo-engine", daemon=True)

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping = True
        self._work.set()
        self._thread.join()

    async def pieces(self, job: Job) -> AsyncGenerator[tuple[int, Piece], None]:
        """Closing it, or cancelling its task, ends the job."""
        arrived, loop, left = asyncio.Event(), asyncio.get_running_loop(), len(job.requests)
        job.notify = functools.partial(_wake, loop, arrived)
        self._scheduler.submit(job)
        self._work.set()
        try:
            while left:
                while not job.events:
                    await arrived.wait()
                    arrived.clear()
                if isinstance(event := job.events.popleft(), BaseException):
                    raise event
                left -= event[1].reply is not None
                yield event
        finally:
            job.cancelled = True
            self._work.set()

    def _run(self) -> None:
        while not self._stopping:  # Looked at after `clear`, which may erase the call to stop.
            self._work.wait()
            self._work.clear()
            while not (self._scheduler.idle or self._stopping):
                self._scheduler.step()


def _wake(loop: asyncio.AbstractEventLoop, event: asyncio.Event) -> None:
    with contextlib.suppress(RuntimeError):  # The loop has closed.
        loop.call_soon_threadsafe(event.set)

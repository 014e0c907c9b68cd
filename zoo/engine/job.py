"""The requests of one call, and the queue through which their pieces reach the caller."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from zoo.engine.limits import StepLimits
from zoo.engine.request import Request
from zoo.replies.reply import Piece

Event = tuple[int, Piece] | BaseException  # a piece with its prompt's index, or the error that ends the job


@dataclass(eq=False)
class Job:
    """Its requests are made as their turn comes and leave as they finish. An error ends them all."""

    upcoming: Iterator[Request]
    upcoming_count: int
    limits: StepLimits
    requests: list[Request] = field(default_factory=list)
    events: deque[Event] = field(default_factory=deque)
    notify: Callable[[], object] = lambda: None  # is called after each event
    thread: int = field(default_factory=threading.get_ident)  # that last asked for a piece
    group: object = field(default_factory=object)  # Jobs of one group have one reader, and run together.
    is_streamed: bool = True  # whether anybody sees a piece before the replies are whole
    cancelled: bool = False
    must_run_alone: bool = False  # because it was in a step that failed, and may be the cause
    failed_index: int | None = None  # of the prompt whose error ended it, if that is known

    @property
    def finished(self) -> bool:
        return not self.upcoming_count and not self.requests  # In this order, since another thread may be in `fill`.

    def fill(self, count: int) -> None:
        """Make requests until it has `count`. This decodes pictures, so the caller does it, outside any step."""
        while self.upcoming_count and len(self.requests) < count and not self.cancelled:
            self.requests.append(next(self.upcoming))
            self.upcoming_count -= 1

    def tell(self, event: Event) -> None:
        self.events.append(event)
        self.notify()

    def take_piece(self) -> tuple[int, Piece]:
        """The oldest event. If that is an error, it is raised."""
        event = self.events.popleft()
        if isinstance(event, BaseException):
            raise event
        return event

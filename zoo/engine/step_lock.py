"""The lock by which threads take turns at steps. Ctrl-C at any moment ends the turn of the thread that gets it.

Locks are only ever held by `with`, which takes and releases them in C. A `threading.Condition` does so in Python, where
an interrupt can leave its lock held, or its waiters asleep.
"""

import threading
from collections.abc import Callable


class _Turn:
    def __init__(self) -> None:
        self.thread, self.running = threading.get_ident(), threading.Lock()


class StepLock:
    def __init__(self) -> None:
        self._current: _Turn | None = None
        self._choosing = threading.RLock()  # The collector may close a stream, which asks for a turn, at any point.

    @property
    def is_mine(self) -> bool:
        turn = self._current
        return turn is not None and turn.thread == threading.get_ident()

    def attempt(self, work: Callable[[], object]) -> bool:
        """Do the work and return True, unless some thread's turn is running."""
        turn = _Turn()
        with turn.running:
            try:
                with self._choosing:
                    if self._current is not None:
                        return False
                    self._current = turn
                work()
                return True
            finally:  # No call in here, since a call is where an interrupt is raised.
                if self._current is turn:
                    self._current = None

    def wait(self) -> None:
        """Wait for the end of the turn that is running, if any is."""
        if turn := self._current:
            with turn.running:
                pass

"""The one interface through which work asks for memory before it allocates."""

import contextlib


class Room:
    """Memory without a limit. A model that was loaded with a limit has a subclass that enforces it.

    Sizes are in bytes. `job` names the work in the error, as in "tokenising 1,000 characters".
    """

    limited = False

    @property
    def on_host(self) -> "Room":
        """The room for work in main memory, such as decoding a picture."""
        return self

    def hold(self, size: int = 0, job: str = "this call") -> contextlib.AbstractContextManager[None]:
        """Reserve `size` for this thread until the `with` ends, or raise."""
        return contextlib.nullcontext()

    def expect(self, size: int, job: str = "this call") -> None:
        """Within `hold`: change the reservation to `size`, or raise."""

    def spare(self, wanted: int) -> int:
        """How much of `wanted` a new job could have."""
        return wanted

    def require(self, size: int, job: str) -> None:
        """Raise unless a new job could have `size`."""

    def refuse_if_limited(self, action: str, cure: str = "load the model without it") -> None:
        """Raise under a limit, for an action that needs all weights to be in memory."""


UNLIMITED = Room()

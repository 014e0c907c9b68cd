"""One prompt on its way to a reply, and the call that it belongs to."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from zoo.cache.pool import CachedSequence
from zoo.engine.layout import Layout
from zoo.engine.limits import StepLimits
from zoo.engine.ngram import NgramDrafter
from zoo.replies.reply import Piece
from zoo.replies.writer import ReplyWriter
from zoo.sampling.sampler import Sampler


@dataclass
class DraftState:
    """How far the drafting head has followed a sequence."""

    history: CachedSequence = field(default_factory=CachedSequence)
    hidden: Tensor | None = None  # the model's states for the tokens after those


@dataclass(eq=False)
class Request:
    index: int
    tokens: list[int]  # the prompt's, then the reply's
    layout: Layout
    chooser: Sampler
    writer: ReplyWriter
    boundary: int  # the part of the prompt that a next turn will begin with
    ngrams: NgramDrafter | None
    uses_head: bool
    history: CachedSequence | None = None  # None while it waits
    trail: DraftState | None = None
    depth: float = 1  # how many tokens the head drafts
    marks: set[int] = field(default_factory=set)  # the lengths at which the prefix cache takes a copy
    epoch: int = -1  # of the weights that it was read with

    @property
    def stored(self) -> int:
        return self.history.length if self.history else 0

    @property
    def unread(self) -> int:
        return len(self.tokens) - self.stored

    @property
    def decoding(self) -> bool:
        return self.unread == 1 and bool(self.writer.tokens)

    def keys(self) -> NDArray[np.int64]:
        return np.concatenate([self.layout.keys, np.array(self.writer.tokens, np.int64)])


@dataclass(eq=False)
class Job:
    """The requests of one call. They are made as their turn comes and leave as they finish; an error ends them all."""

    upcoming: Iterator[Request]
    unmade: int  # how many `upcoming` still has
    allowance: StepLimits
    requests: list[Request] = field(default_factory=list)
    events: deque[tuple[int, Piece] | BaseException] = field(default_factory=deque)
    notify: Callable[[], object] = lambda: None  # is called after each event
    thread: int = field(default_factory=threading.get_ident)  # that last asked for a piece
    cancelled: bool = False
    suspect: bool = False  # whether it was in a step that failed, and has yet to run alone
    culprit: int | None = None  # the index of the request whose error ended it, if that is known

    @property
    def finished(self) -> bool:
        return not self.unmade and not self.requests  # In this order, since another thread may be in `fill`.

    def fill(self, count: int) -> None:
        """Make requests until it has `count`. This decodes pictures, so it is the caller's work and no step's."""
        while self.unmade and len(self.requests) < count and not self.cancelled:
            self.requests.append(next(self.upcoming))
            self.unmade -= 1

    def tell(self, event: tuple[int, Piece] | BaseException) -> None:
        self.events.append(event)
        self.notify()

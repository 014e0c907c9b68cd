"""The state that lasts from step to step for one network, and how a request takes and leaves its share."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from zoo.cache.pool import CachedSequence, Pool
from zoo.engine.model_runner import ModelRunner, RunResult
from zoo.engine.mtp import MtpDrafter
from zoo.engine.prefix_cache import PrefixCache
from zoo.engine.request import Request
from zoo.errors import InputError
from zoo.memory.room import Room
from zoo.models.layers.lookup import lookups_of
from zoo.models.revision import Revision, Watcher


@dataclass(frozen=True)
class StepAhead:
    """A decode step that was queued before its turn. `run_ahead.py` makes and uses it."""

    result: RunResult
    starts: dict[Request, tuple[CachedSequence, int]]  # by row: the sequence, and the length that it must have by then
    revision: Revision


class Engine:
    """Whoever uses it holds `pool.lock`, or is the only thread."""

    def __init__(
        self, runner: ModelRunner, room: Room, prefix_memory: int, load_draft_head: Callable[[], nn.Module] | None
    ) -> None:
        self.runner = runner
        self.network = runner.network
        self.pool: Pool = runner.pool
        self.room = room
        self.prefixes = PrefixCache(runner.pool, prefix_memory)
        self.watcher = Watcher(runner.network, runner.network.tower)
        self.drafter: MtpDrafter | None = None
        self.ahead: StepAhead | None = None
        self._load_draft_head = load_draft_head

    def notice_changes(self, *, closely: bool = False) -> None:
        """Drop what was computed from the network, if that has changed. Look `closely` before reusing a prefix."""
        self.watcher.look()
        if closely and self.prefixes.limit:
            self.watcher.look_closely()
        self._follow_revision()

    def forget(self) -> None:
        """Drop all remembered prefixes and recorded steps, and keep running requests from leaving prefixes."""
        self.watcher.raise_revision()
        self._follow_revision()

    def _follow_revision(self) -> None:
        revision, runner = self.watcher.revision, self.runner
        self.prefixes.follow(revision)
        if runner.cheap_head.follow(revision):
            runner.recordings.clear()
        if runner.recordings.follow(revision):
            runner.lookups = [*lookups_of(self.network).values()]

    def start(self, request: Request, leader: Request | None = None) -> None:
        """Give a waiting request a fork of its leader's sequence, or else the longest prefix that is remembered."""
        if leader and leader.sequence:
            request.lengths_to_keep, request.revision = set(), leader.revision
            request.sequence = self.pool.fork(leader.sequence)
        else:
            self.prefixes.resume(request)
        if not request.writer.tokens:
            request.writer.cached = request.cached_length
        request.sequence = request.sequence or CachedSequence()

    def release(self, request: Request, *, keep_prefix: bool) -> None:
        """Take its sequence from a request. If it goes on, it is read again."""
        if keep_prefix:
            self.prefixes.keep(request)
        sequence, draft_state = request.sequence, request.draft_state
        request.sequence = request.draft_state = None
        if sequence:
            self.pool.release([sequence])
        if draft_state and self.drafter:
            self.drafter.pool.release([draft_state.sequence])

    def require_drafter(self) -> None:
        """Load the draft head, the first time that it is asked for."""
        if self.drafter is None:
            if self._load_draft_head is None:
                raise InputError(
                    'speculate="mtp" needs a checkpoint with a draft head in its mtp.* tensors; use "ngram"'
                )
            drafter = MtpDrafter(self._load_draft_head(), self.runner)
            self.prefixes.draft_pool = drafter.pool
            self.drafter = drafter

"""Decides who runs in each step: one token for every request that is decoding, and chunks of prompts beside them.

Requests are served in the order in which they came. When the pool is full, remembered prefixes go first, then the
youngest request, which is read again when there is room. There is no thread here: whoever wants a piece takes the next
step, for everyone.
"""

import contextlib
import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch

from zoo.cache.pool import CachedSequence
from zoo.cache.store import is_out_of_memory
from zoo.engine import limits as allowance
from zoo.engine.prefix_cache import PrefixCache
from zoo.engine.request import Job, Request
from zoo.engine.step import Outcome, Runner
from zoo.engine.step_lock import StepLock
from zoo.errors import CacheFullError, InputError
from zoo.memory.room import Room
from zoo.models.stamps import Stamp, Watch, sample_weights
from zoo.replies.reply import Piece

_AHEAD = 32  # Pieces by which another thread's steps may run ahead of a call's reader.


class Scheduler:
    _is_finalizing = staticmethod(sys.is_finalizing)

    def __init__(self, runner: Runner, prefixes: PrefixCache, room: Room) -> None:
        self.runner, self.prefixes, self._room = runner, prefixes, room
        self._network, self._pool = runner.stepper.network, runner.stepper.pool
        self._arrivals, self._jobs = deque[Job](), list[Job]()
        self._turns = StepLock()
        self._watcher = Watch(self._network, self._network.tower)
        self._stamp: Stamp | None = None
        self._whole: object = None
        self._epoch = 0
        self._out_of_memory = False  # whether a job has failed for that, and the pool has yet to shrink

    @property
    def idle(self) -> bool:
        return not (self._jobs or self._arrivals)

    def submit(self, job: Job) -> None:
        self._arrivals.append(job)

    def cancel(self, job: Job) -> None:
        """From any thread, at any time. A step that is running finishes the work."""
        job.cancelled = True
        if not self._is_finalizing():  # A stream that was left unfinished ends when even `sys` is gone.
            self._turns.attempt(self._sweep)

    def pieces(self, job: Job) -> Iterator[tuple[int, Piece]]:
        """Run a job. While its reader pauses, this thread's other calls leave it alone."""
        left = len(job.requests) + job.unmade  # Once it is submitted, another thread's step may finish some.
        try:
            self.submit(job)
            while left:
                job.thread = threading.get_ident()
                job.fill(job.allowance.running)
                while not job.events:
                    self.step(job)
                if isinstance(event := job.events.popleft(), BaseException):
                    raise event
                left -= event[1].reply is not None
                yield event
        finally:
            self.cancel(job)

    def step(self, caller: Job | None = None) -> None:
        """One step for all jobs; or for the `caller`, unless a piece for it comes first, and other threads' jobs."""
        if self._turns.mine:
            raise InputError("a hook cannot generate with the model that is calling it")
        while not (caller and caller.events) and not self._turns.attempt(lambda: self._step(caller)):
            self._turns.wait()

    def forget(self) -> None:
        """Drop all remembered prefixes, and keep running requests from leaving more."""
        with self._pool.lock:
            self._epoch += 1
            self.prefixes.clear()

    def remembered(self) -> tuple[bool, int]:
        """Whether prefixes are reused at present, and the bytes that they take."""
        with self._pool.lock:
            self._watch()
            self._check_weights()
            return bool(self._whole), self.prefixes.bytes

    def _step(self, caller: Job | None) -> None:
        thread, gradients = threading.get_ident(), torch.is_grad_enabled()
        try:
            with self._pool.lock, torch.no_grad():
                self._sweep()
                jobs = [j for j in self._jobs if caller in (None, j) or (j.thread != thread and len(j.events) < _AHEAD)]
                jobs = [job for job in jobs if job.suspect][:1] or jobs
                self._run(jobs[:1] if self._room.limited else jobs)  # A budget was checked for one job at a time.
        finally:
            torch.set_grad_enabled(gradients)  # `no_grad` does not, if Ctrl-C comes as it begins or ends.
            self._sweep()

    def _sweep(self) -> None:
        """Things leave a list last, so the next sweep finishes one that was interrupted."""
        with self._pool.lock:
            while self._arrivals:
                if self._arrivals[0] not in self._jobs:
                    self._jobs.append(self._arrivals[0])
                self._arrivals.popleft()
            for job in [job for job in self._jobs if job.cancelled or job.finished]:
                while job.requests:
                    self._release(job.requests[-1], keep=True)
                    job.requests.pop()
                self._jobs.remove(job)
            if self._out_of_memory:  # The pool may have grown until it left no room for any step.
                self.prefixes.clear()
                self._pool.give_back()
                self._out_of_memory = False
            if not self._jobs:
                self._pool.allow_growth()

    def _run(self, jobs: Sequence[Job]) -> None:
        plan: dict[Request, int] = {}
        owners = {request: job for job in jobs for request in job.requests[: job.allowance.running]}
        try:
            self._watch()
            self._plan(owners, plan)
            outcomes = self.runner.advance(plan) if plan else ()
        except Exception as error:  # Whose fault it was shows when each runs alone.
            involved = list(dict.fromkeys(owners[request] for request in plan)) or jobs
            for job in involved:
                job.suspect = True
            if len(involved) == 1 and not self._try_smaller_steps(involved[0], error):
                self._fail(involved[0], error)
            return
        except BaseException:  # The drafting head may have got ahead of the model, so its requests are read again.
            for request in plan:
                if request.trail:
                    self._release(request, keep=False)
            raise
        try:
            self._deliver(outcomes, owners)
        except BaseException as error:  # Requests may be half advanced, so none of them can go on.
            for request in plan:
                request.epoch = -1
                self._fail(owners[request], error)
            if not isinstance(error, Exception):
                raise

    def _try_smaller_steps(self, job: Job, error: Exception) -> bool:
        """Whether the job gets another try, because its step ran out of memory and can be made smaller."""
        smaller = job.allowance.halved()
        if not is_out_of_memory(error) or self._pool.lockstep or smaller == job.allowance:
            return False
        job.allowance = smaller
        return True

    def _deliver(self, outcomes: Iterable[Outcome], owners: Mapping[Request, Job]) -> None:
        for request, outcome in outcomes:
            job = owners[request]
            job.suspect = False
            if isinstance(outcome, Exception):
                request.epoch = -1
                self._fail(job, outcome, request)
                continue
            if outcome and outcome[-1].reply:
                job.requests.remove(request)
                self._release(request, keep=True)
            elif request.stored in request.marks:
                self._keep(request)
            for piece in outcome:
                job.tell((request.index, piece))

    def _fail(self, job: Job, error: BaseException, culprit: Request | None = None) -> None:
        if culprit and not job.cancelled:
            job.culprit = culprit.index
        self._out_of_memory |= is_out_of_memory(error) or is_out_of_memory(error.__cause__)
        job.tell(error)  # First, or Ctrl-C could leave its reader waiting on a job that is gone.
        job.cancelled = True

    def _plan(self, owners: dict[Request, Job], plan: dict[Request, int]) -> None:
        token_room = min((job.allowance.chunk for job in owners.values()), default=0)  # for the tokens of prompts
        blocked = False  # whether a request found no space in the pool, so that no later one may start
        weights_are_checked = False
        requests = list(owners)[: allowance.MAX_RUNNING]
        for index, request in enumerate(requests):
            if owners[request].cancelled or not (token_room or request.decoding) or (blocked and not request.history):
                continue
            if not request.history:
                if _repeats_a_prompt_being_read(request, plan):
                    continue
                if not weights_are_checked:
                    self._check_weights()
                    weights_are_checked = True
                self._resume(request)
                if plan and request.history and not self._pool.has_room(request.history, request.unread, len(plan)):
                    self._release(request, keep=False)
                    blocked = True
                    continue
            ends = [mark for mark in request.marks if mark > request.stored]
            count = 1 if request.decoding else min(token_room, request.unread, *(end - request.stored for end in ends))
            try:
                self._make_room(request, count, requests[: index + 1], can_wait=bool(plan))
            except CacheFullError as error:
                blocked = True
                if not plan:  # It is alone, beside the caches that users hold.
                    self._fail(owners[request], error, request)
                continue
            except Exception as error:  # The pool could not grow for this one.
                self._fail(owners[request], error, request)
                continue
            token_room -= 0 if request.decoding else count
            plan[request] = count

    def _make_room(self, request: Request, count: int, spared: Sequence[Request], can_wait: bool) -> None:
        assert request.history
        need = self._pool.bytes_to_extend([request.history], [count]) if self._room.limited else 0
        with self._room.hold(need, "the next step"):
            while True:
                with contextlib.suppress(CacheFullError):
                    return self._pool.reserve(request.history, count, can_wait=True)
                others = [own for job in self._jobs for own in job.requests if own.history and own not in spared]
                if not others:
                    return self._pool.reserve(request.history, count, can_wait=can_wait)
                self._release(others[-1], keep=True)

    def _resume(self, request: Request) -> None:
        request.marks, request.epoch = set(), self._epoch if self._whole else -1
        if self._whole:
            self.prefixes.resume(request)
        if not request.writer.tokens:
            request.writer.cached = request.stored
        request.history = request.history or CachedSequence()

    def _keep(self, request: Request) -> None:
        if request.epoch == self._epoch:
            self.prefixes.keep(request)

    def _release(self, request: Request, keep: bool) -> None:
        if keep:
            self._keep(request)
        history, trail, request.history, request.trail = request.history, request.trail, None, None
        if history:
            self._pool.release([history])
        if trail and self.runner.drafter:
            self.runner.drafter.pool.release([trail.history])

    def _watch(self) -> None:
        """At every step: a change of the network ends its recordings, and what was remembered of it."""
        stamp = self._watcher.stamp()
        if stamp is not self._stamp and stamp != self._stamp:
            self.forget()
        self._stamp = stamp
        self.runner.stepper.recordings.follow(stamp and stamp.structure)

    def _check_weights(self) -> None:
        """Before a prefix is reused, look at everything."""
        stamp = Stamp.of(self._network, quick=False) if self.prefixes.limit else None
        whole = stamp and (stamp, sample_weights(self._network))
        if whole != self._whole:
            self.forget()
        self._whole = whole


def _repeats_a_prompt_being_read(request: Request, running: Iterable[Request]) -> bool:
    """Whether another request is about to leave this one's prompt in the prefix cache, so that waiting saves work."""
    return any(
        other.layout.fingerprint == request.layout.fingerprint and any(mark > other.stored for mark in other.marks)
        for other in running
    )

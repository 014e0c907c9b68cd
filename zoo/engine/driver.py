"""Takes an engine's steps. All that concerns threads, cancellation, slow readers and Ctrl-C is here.

The thread that waits for a token runs the next step for all requests. The server's event loop must not block, so
`background.py` gives it a thread that does.
"""

import itertools
import sys
import threading
from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import TypeVar

import torch

from zoo.cache.store import is_out_of_memory
from zoo.engine import run_ahead, scheduler, step
from zoo.engine.engine import Engine
from zoo.engine.job import Job
from zoo.engine.request import Request
from zoo.engine.scheduler import Plan
from zoo.engine.step_lock import StepLock
from zoo.errors import InputError
from zoo.models.layers import autocast
from zoo.replies.reply import Piece

Key = TypeVar("Key")

_MAX_UNREAD_PIECES = 32  # Other threads' steps leave a job alone once its reader is this far behind.


class Driver:
    _is_finalizing = staticmethod(sys.is_finalizing)

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._arrivals = deque[Job]()  # Any thread adds to it. Only the one that holds the step lock touches `_jobs`.
        self._jobs: list[Job] = []
        self._step_lock = StepLock()
        self._ran_out_of_memory = False  # and the pool has yet to shrink

    @property
    def idle(self) -> bool:
        return not (self._jobs or self._arrivals)

    def count_requests(self, *, started: bool) -> int:
        """Those that hold cache, or those that wait. From any thread."""
        requests = (request for job in [*self._jobs, *self._arrivals.copy()] for request in job.requests.copy())
        return sum((request.sequence is not None) == started for request in requests)

    def submit(self, job: Job) -> None:
        self.engine.watcher.expect_change()
        self._arrivals.append(job)

    def cancel(self, job: Job) -> None:
        """End a job, from any thread and at any time. If a step is running, that step releases its cache."""
        job.cancelled = True
        if not self._is_finalizing():  # A stream that was left unfinished is closed when even `sys` is gone.
            self._step_lock.attempt(self._sweep)

    def pieces(self, job: Job, *, for_user: bool) -> Iterator[tuple[int, Piece]]:
        """Run a job on this thread. While its reader pauses, this thread's other calls leave it alone.

        `for_user` says that the user's code runs between the pieces, and may change the network.
        """
        unfinished = len(job.requests) + job.upcoming_count  # Once it is submitted, other threads may finish some.
        job.is_streamed = for_user
        try:
            self.submit(job)
            while unfinished:
                job.thread = threading.get_ident()
                job.fill(job.limits.running)
                while not job.events:
                    self.step(job)
                index, piece = job.take_piece()
                unfinished -= piece.reply is not None
                yield index, piece
                if for_user:
                    self.engine.watcher.expect_change()
        finally:
            self.cancel(job)

    def outcomes(
        self, jobs: Iterator[tuple[Key, Job | Exception | None]]
    ) -> Generator[tuple[Key, list[tuple[int, Piece]] | Exception], None, None]:
        """Run jobs together on this thread, and yield all pieces or the error of each as it ends.

        A job is taken from `jobs` only when there is a place for it. An error in place of a job is passed on, and None
        has no pieces.
        """
        running: dict[Job, tuple[Key, int, list[tuple[int, Piece]]]] = {}
        group = object()
        places = 1 if self.engine.room.limited else self.engine.runner.max_running
        try:
            while True:
                while sum(len(job.requests) for job in running) < places and (entry := next(jobs, None)):
                    key, job = entry
                    if not isinstance(job, Job):
                        yield key, [] if job is None else job
                        continue
                    job.group, running[job] = group, (key, len(job.requests), [])
                    self.submit(job)
                if not running:
                    return
                for job in running:
                    job.thread = threading.get_ident()
                if not any(job.events for job in running):
                    self.step(next(iter(running)))
                for job, (key, count, pieces) in list(running.items()):
                    if (outcome := _collect(job, count, pieces)) is not None:
                        del running[job]
                        yield key, outcome
                        self.engine.watcher.expect_change()
        finally:
            for job in running:
                self.cancel(job)

    def step(self, caller: Job | None = None) -> None:
        """Take one step for all jobs, or for `caller` and other threads' jobs, unless `caller` gets a piece first."""
        if self._step_lock.is_mine:
            raise InputError("a hook cannot generate with the model that is calling it")
        while not (caller and caller.events) and not self._step_lock.attempt(lambda: self._step(caller)):
            self._step_lock.wait()

    def _step(self, caller: Job | None) -> None:
        grad_was_enabled = torch.is_grad_enabled()
        try:
            # A step serves other callers too, and leaves prefixes, so one caller's autocast must not reach it.
            with self.engine.pool.lock, torch.no_grad(), autocast.off(self.engine.pool.device):
                self._sweep()
                self._plan_run_commit(self._jobs_to_run(caller))
        finally:
            torch.set_grad_enabled(grad_was_enabled)  # `no_grad` fails to, if Ctrl-C comes as it begins or ends.
            self._sweep()

    def _jobs_to_run(self, caller: Job | None) -> list[Job]:
        thread = threading.get_ident()
        jobs = [
            job
            for job in self._jobs
            if caller is None
            or job.group is caller.group
            or (job.thread != thread and len(job.events) < _MAX_UNREAD_PIECES)
        ]
        jobs = [job for job in jobs if job.must_run_alone][:1] or jobs
        return jobs[:1] if self.engine.room.limited else jobs  # Room was required for one job at a time.

    def _plan_run_commit(self, jobs: Sequence[Job]) -> None:
        engine, plan = self.engine, Plan()
        job_of = {request: job for job in jobs for request in job.requests[: job.limits.running]}
        token_budget = min((job.limits.prefill_tokens for job in job_of.values()), default=0)
        try:
            every_request = _in_turns(self._jobs)
            plan = scheduler.plan(engine, [x for x in every_request if x in job_of], token_budget, every_request)
            for request, error in plan.failures.items():
                self._fail(job_of[request], error, request)
            wanted = {request: count for request, count in plan.token_counts.items() if not job_of[request].cancelled}
            may_burst = len(self._jobs) == 1 and not self._jobs[0].is_streamed
            ends_burst = self._is_needed_elsewhere if may_burst else None
            plan = Plan(wanted, may_run_ahead=len(jobs) == len(self._jobs), ends_burst=ends_burst)
            plan = run_ahead.narrow(engine, plan)
            if not plan.token_counts:
                return
            output = step.run(engine, plan)
        except Exception as error:
            self._retry_or_fail([job_of[request] for request in plan.token_counts] or jobs, error)
            return
        except BaseException:  # The draft head may have got ahead of the model, so its requests are read again.
            for request in plan.token_counts:
                if request.draft_state:
                    engine.release(request, keep_prefix=False)
            raise
        try:
            self._deliver(step.commit(engine, plan, output), job_of)
        except BaseException as error:  # Requests may be half advanced, so none of them can go on.
            for request in plan.token_counts:
                request.revision = None
                self._fail(job_of[request], error)
            if not isinstance(error, Exception):
                raise

    def _is_needed_elsewhere(self) -> bool:
        return bool(self._arrivals) or self._jobs[0].cancelled or self.engine.watcher.expects_change

    def _retry_or_fail(self, involved: Sequence[Job], error: Exception) -> None:
        """After a step has failed, its jobs run one by one to find the cause, in smaller steps if memory ran out."""
        for job in involved:
            job.must_run_alone = True
        if len(set(involved)) == 1:
            job, smaller = involved[0], involved[0].limits.halved()
            if is_out_of_memory(error) and not self.engine.pool.lockstep and smaller != job.limits:
                job.limits = smaller
            else:
                self._fail(job, error)

    def _deliver(
        self, outcomes: Iterator[tuple[Request, list[Piece] | Exception]], job_of: Mapping[Request, Job]
    ) -> None:
        for request, outcome in outcomes:
            job = job_of[request]
            job.must_run_alone = False
            if isinstance(outcome, Exception):
                self._fail(job, outcome, request)
                continue
            if outcome and outcome[-1].reply:
                job.requests.remove(request)
            for piece in outcome:
                job.tell((request.index, piece))

    def _fail(self, job: Job, error: BaseException, cause: Request | None = None) -> None:
        if cause and not job.cancelled:
            job.failed_index = cause.index
        self._ran_out_of_memory |= is_out_of_memory(error) or is_out_of_memory(error.__cause__)
        job.tell(error)  # This comes first, or Ctrl-C could leave its reader waiting on a job that is gone.
        job.cancelled = True

    def _sweep(self) -> None:
        """Take in new jobs, and release those that have ended.

        A job or request leaves its list last, so that the next sweep finishes one that Ctrl-C has interrupted.
        """
        pool = self.engine.pool
        with pool.lock:
            while self._arrivals:
                if self._arrivals[0] not in self._jobs:
                    self.engine.runner.cheap_head.expect_change()
                    self._jobs.append(self._arrivals[0])
                self._arrivals.popleft()
            for job in [job for job in self._jobs if job.cancelled or job.finished]:
                while job.requests:
                    self.engine.release(job.requests[-1], keep_prefix=True)
                    job.requests.pop()
                self._jobs.remove(job)
            if self._ran_out_of_memory:  # The pool may have grown until it left no room for any step.
                self.engine.prefixes.clear()
                pool.give_back()
                self._ran_out_of_memory = False
            if not self._jobs:
                self.engine.ahead = None
                pool.allow_growth()


def _in_turns(jobs: Sequence[Job]) -> list[Request]:
    """The first request of each job, then the second of each and so on, so that a large job starves no small one."""
    return [request for turn in itertools.zip_longest(*(job.requests for job in jobs)) for request in turn if request]


def _collect(job: Job, count: int, pieces: list[tuple[int, Piece]]) -> list[tuple[int, Piece]] | Exception | None:
    """Moves a job's events to `pieces`. Returns those once they hold `count` replies, or the job's error."""
    has_new_reply = False
    while job.events:
        try:
            pieces.append(job.take_piece())
        except Exception as error:
            return error
        has_new_reply |= pieces[-1][1].reply is not None
    return pieces if has_new_reply and sum(piece.reply is not None for _, piece in pieces) == count else None

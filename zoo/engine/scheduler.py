"""The first part of a step: who runs. Every decoding request gets one token, and chunks of prompts run beside them.

Requests are served in the order in which they are given. When the pool is full, remembered prefixes go first, and then
the last request is preempted, to be read again when there is room.
"""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from zoo.engine.engine import Engine
from zoo.engine.request import Request
from zoo.errors import CacheFullError


@dataclass
class Plan:
    token_counts: dict[Request, int] = field(default_factory=dict)  # The pool has room for these.
    failures: dict[Request, Exception] = field(default_factory=dict)  # It will never have room for these.
    may_run_ahead: bool = False  # whether the same requests are likely to have the next step too
    ends_burst: Callable[[], object] | None = None  # If given, more steps may follow at once, until it says otherwise.


def plan(engine: Engine, requests: Sequence[Request], token_budget: int, preemptible: Sequence[Request]) -> Plan:
    """Choose among `requests`, oldest first, and reserve cache for them. Their prompts share `token_budget` tokens.

    `preemptible` are all that may have to give up their cache, oldest first, also those that are paused.
    """
    result = Plan()
    planned = result.token_counts
    pool_is_full = False  # Once a request has found no room, no later one may start.
    has_looked_closely = False
    engine.notice_changes()
    for index, request in enumerate(requests[: engine.runner.max_running]):
        if not (token_budget or request.is_decoding):
            continue
        if request.sequence is None:
            leader = _leader_of(request, planned)
            must_wait = leader.cached_length < leader.fork_length if leader else _is_being_read(request, planned)
            if pool_is_full or must_wait:
                continue
            if not has_looked_closely:
                engine.notice_changes(closely=True)
                has_looked_closely = True
            engine.start(request, leader)
            assert request.sequence
            # Each running request should still find a page for its next tokens.
            if planned and not engine.pool.has_room(request.sequence, request.pending_tokens, spare=len(planned)):
                engine.release(request, keep_prefix=False)
                pool_is_full = True
                continue
        count = 1 if request.is_decoding else _chunk_length(request, token_budget)
        try:
            _reserve(engine, request, count, preemptible, requests[: index + 1], can_wait=bool(planned))
        except CacheFullError as error:
            pool_is_full = True
            if not planned:  # It is alone, so waiting would free nothing.
                result.failures[request] = error
            continue
        except Exception as error:  # The pool could not grow for this one.
            result.failures[request] = error
            continue
        planned[request] = count
        if not request.is_decoding:
            token_budget -= count
    # Single tokens come first, where the GPU's kernels give them tiles of their own.
    result.token_counts = dict(sorted(planned.items(), key=lambda item: item[1] > 1))
    return result


def _chunk_length(request: Request, token_budget: int) -> int:
    """A chunk ends wherever a copy is wanted, since a recurrent state cannot be cut afterwards."""
    lengths = (*request.lengths_to_keep, request.fork_length)
    to_copies = [length - request.cached_length for length in lengths if length > request.cached_length]
    return min(token_budget, request.pending_tokens, *to_copies)


def _reserve(
    engine: Engine,
    request: Request,
    count: int,
    preemptible: Sequence[Request],
    spared: Sequence[Request],
    can_wait: bool,
) -> None:
    """Reserve cache for `count` tokens, and preempt younger requests for it one by one."""
    assert request.sequence
    growth = engine.pool.bytes_to_extend([request.sequence], [count]) if engine.room.limited else 0
    with engine.room.hold(growth, "the next step"):
        while True:
            with contextlib.suppress(CacheFullError):
                return engine.pool.reserve(request.sequence, count, can_wait=True)
            others = [other for other in preemptible if other.sequence and other not in spared]
            if not others:
                return engine.pool.reserve(request.sequence, count, can_wait=can_wait)
            engine.release(others[-1], keep_prefix=True)


def _leader_of(request: Request, running: Iterable[Request]) -> Request | None:
    """A request of the same group that has not yet passed the place where they part."""
    others = (other for other in running if other.group is request.group) if request.group else ()
    return next((other for other in others if other.cached_length <= other.fork_length), None)


def _is_being_read(request: Request, running: Iterable[Request]) -> bool:
    """Whether another request is about to leave this one's prompt in the prefix cache, so that waiting saves work."""
    return any(
        other.layout.fingerprint == request.layout.fingerprint
        and any(length > other.cached_length for length in other.lengths_to_keep)
        for other in running
    )

"""Keeping a GPU busy: the next decode step is queued before the host has seen the tokens of this one.

That step takes its token ids from the device. It writes only to cache that is reserved and not yet counted, so it is
simply dropped for a request that has ended or was preempted meanwhile, and for all if the network has changed.
"""

from collections.abc import Sequence

from zoo.engine.engine import Engine, StepAhead
from zoo.engine.model_runner import Row, RunResult
from zoo.engine.request import Request
from zoo.engine.scheduler import Plan
from zoo.errors import CacheFullError

# A recurrent state takes tens of megabytes. In a larger batch, the host's share of a step is small anyway.
_MOST_WITH_A_THIRD_SLOT = 8


def _served(engine: Engine, plan: Plan) -> list[Request]:
    """The requests of a plan for which the step that has run ahead still holds."""
    ahead = engine.ahead
    if ahead is None or ahead.revision != engine.watcher.revision:
        return []
    return [
        request
        for request, (sequence, length) in ahead.starts.items()
        if request in plan.token_counts and request.sequence is sequence and request.cached_length == length
    ]


def narrow(engine: Engine, plan: Plan) -> Plan:
    """If a step has run ahead for some of a plan's requests, the others wait one step, so that it is not wasted."""
    served = _served(engine, plan)
    if not served or len(served) == len(plan.token_counts):
        return plan
    return Plan(dict.fromkeys(served, 1))


def take(engine: Engine, plan: Plan) -> RunResult | None:
    """The result of the step that has run ahead, in the order of the plan, if it serves all of it."""
    served, ahead = _served(engine, plan), engine.ahead
    engine.ahead = None
    if ahead is None or len(served) < len(plan.token_counts):
        return None
    rows = list(ahead.starts)
    return ahead.result.of_rows([rows.index(request) for request in plan.token_counts])


def launch(engine: Engine, requests: Sequence[Request], result: RunResult) -> None:
    """Queue the step after the decode step that will give `result`, if nothing in it depends on the host."""
    if result.tokens is None or not engine.runner.can_run_ahead:
        return
    if not all(request.is_predictable for request in requests):
        return
    if engine.pool.has_slots and len(requests) > _MOST_WITH_A_THIRD_SLOT:
        return
    rows, starts = [], {}
    for request in requests:
        assert request.sequence
        try:
            later = engine.pool.reserve_ahead(request.sequence)
        except CacheFullError:
            return
        placement = request.layout.placement(later.length, later.length + 1)
        rows.append(Row(later, [0], placement, [request.sampler.input_after_next()], adapter=request.layout.adapter))
        starts[request] = request.sequence, later.length
    engine.ahead = StepAhead(engine.runner.run_after(rows, result.tokens), starts, engine.watcher.revision)

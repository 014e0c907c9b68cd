"""Several decode steps in a row on a CPU, for a caller who sees no token until the reply is whole.

The weights push Python out of the processor's caches, so planning and committing a step takes about a millisecond.
Within one page of the cache, the inputs of the next step are those of the last one, moved on by a token. A burst makes
that change in place, replays the recording, and leaves all its tokens to one commit.
"""

from collections.abc import Callable, Sequence

from zoo.engine.engine import Engine
from zoo.engine.request import Request
from zoo.errors import CacheFullError
from zoo.kernels.fusions.sampling import GENERATED, NOT_FINITE, SEEN
from zoo.models.layers.state import PAGE_SIZE
from zoo.sampling.sample import SampledToken, read_sampled


def reserve(engine: Engine, requests: Sequence[Request]) -> int:
    """Before a decode step: make room for a burst that begins with it, and return how many steps that may have."""
    pool = engine.pool
    if pool.lockstep or not engine.runner.can_burst(len(requests)):
        return 1
    if not all(request.is_predictable and request.writer.ends_by_token_alone for request in requests):
        return 1
    steps = min(min(request.writer.tokens_left, PAGE_SIZE - request.cached_length % PAGE_SIZE) for request in requests)
    if steps > 1 and pool.has_slots:  # The steps write two slots in turn, and the first stays whole in case one fails.
        if len(requests) > max(1, pool.states.size - pool.states.in_use):  # A batch is not worth growing the pool.
            return 1
        try:
            for request in requests:
                assert request.sequence
                pool.reserve_ahead(request.sequence)
        except CacheFullError:
            return 1
    return steps


def follow(
    engine: Engine, requests: Sequence[Request], first: list[SampledToken], steps: int, must_stop: Callable[[], object]
) -> list[list[SampledToken]]:
    """Go on from the step that has just sampled `first`, until any request ends. Returns each request's tokens."""
    ids, positions, numbers, marks, _, _, _, slots, _, lengths, read, write = engine.runner.buffers.on_host
    recording, (_, *results) = engine.runner.recordings.latest
    sequences = [request.sequence for request in requests if request.sequence]
    uniforms = list(zip(*(request.sampler.next_uniforms(steps) for request in requests), strict=True))
    end_tokens = {NOT_FINITE}.union(*(request.writer.end_tokens for request in requests))
    sampled = [first]
    for step in range(1, steps):
        tokens = [choice.token for choice in sampled[-1]]
        if must_stop() or not end_tokens.isdisjoint(tokens):
            break
        for row, (token, sequence) in enumerate(zip(tokens, sequences, strict=True)):
            ids[row] = token
            if numbers is not None:
                numbers[row, -1] = uniforms[step][row]
            if marks is not None:
                marks[row, token] = SEEN | GENERATED
            if engine.pool.has_slots:
                sequence.next_state, sequence.state_after_next = sequence.state_after_next, sequence.next_state
                read[row], write[row] = sequence.state_after_next, sequence.next_state
        positions += 1
        slots += 1
        lengths += 1
        recording.replay()
        sampled.append(read_sampled(results))
    engine.runner.cheap_head.count_steps(len(sampled) - 1)
    return [list(of_request) for of_request in zip(*sampled, strict=True)]

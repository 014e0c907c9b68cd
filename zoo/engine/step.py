"""The second and third parts of a step: running the network on a plan, and committing what it gave to the requests.

A draft stands if it is the token that sampling chooses at its place. That is rejection sampling for a drafter that is
sure of itself, so the distribution is the model's, and a seed gives the same tokens with drafts as without.
"""

import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch

from zoo.engine import burst, prompt_scores, run_ahead
from zoo.engine.engine import Engine
from zoo.engine.limits import step_bytes
from zoo.engine.model_runner import Row, RunResult
from zoo.engine.mtp import adapt_depth
from zoo.engine.request import Request
from zoo.engine.scheduler import Plan
from zoo.errors import CacheFullError, NumericalError
from zoo.kernels.fusions.sampling import NOT_FINITE
from zoo.replies.reply import Piece
from zoo.sampling.sample import SampledToken

ROW_WIDTHS = (1, 2, 3, 4, 8)  # A decode step pads each request's token and drafts to one of these.


@dataclass(frozen=True)
class StepOutput:
    """Everything is in the order of the plan."""

    result: RunResult
    sampled: list[list[SampledToken]]
    drafts: list[list[int]]
    row_width: int  # 1 if no drafts were checked


def run(engine: Engine, plan: Plan) -> StepOutput:
    """Draft, run the network and sample. No request advances, so after an error the same plan can be made again."""
    requests = list(plan.token_counts)
    decodes_only = all(request.is_decoding for request in requests)
    drafts = _draft(engine, requests) if decodes_only else [[] for _ in requests]
    width = _row_width(drafts)
    steps = burst.reserve(engine, requests) if decodes_only and plan.ends_burst else 1
    result = run_ahead.take(engine, plan)
    if result is None:
        rows = [
            _row(request, plan.token_counts[request], ids, width) for request, ids in zip(requests, drafts, strict=True)
        ]
        with engine.room.hold(_bytes_for(engine, requests, rows) if engine.room.limited else 0, "the next step"):
            result = engine.runner.run(rows, decodes_only)
    if decodes_only and plan.may_run_ahead:
        run_ahead.launch(engine, requests, result)
    followed = [index for index, request in enumerate(requests) if request.uses_draft_head and width == 1]
    if engine.drafter and followed:
        engine.drafter.follow(
            [requests[index] for index in followed],
            [result.embeddings[index] for index in followed],
            [result.hidden[index] for index in followed],
        )
    sampled = result.wait()
    if steps > 1 and plan.ends_burst:
        sampled = burst.follow(engine, requests, [token for (token,) in sampled], steps, plan.ends_burst)
    return StepOutput(result, sampled, drafts, width)


def commit(engine: Engine, plan: Plan, output: StepOutput) -> Iterator[tuple[Request, list[Piece] | Exception]]:
    """Advance each request in turn, and yield its new pieces or the error that ends it. A finished one is released."""
    for index, (request, count) in enumerate(plan.token_counts.items()):
        outcome: list[Piece] | Exception
        try:
            outcome = _advance(engine, request, count, output, index)
            if outcome and outcome[-1].reply:
                engine.release(request, keep_prefix=True)
            elif request.cached_length in request.lengths_to_keep:
                engine.prefixes.keep(request)
        except Exception as error:  # It concerns this request alone, whose cache may be half advanced.
            request.revision = None
            outcome = error
        yield request, outcome


def _row_width(drafts: Iterable[Sequence[int]]) -> int:
    longest = max(map(len, drafts))
    return next(width for width in ROW_WIDTHS if width > longest)


def _draft(engine: Engine, requests: Sequence[Request]) -> list[list[int]]:
    """Each request's drafts, with cache reserved for them. There are none if that would push out another request."""
    widest = max(width for width in ROW_WIDTHS if width == 1 or width * len(requests) <= engine.runner.max_verified)
    drafted: dict[Request, list[int]] = {}
    if widest > 1:
        drafted = {
            request: request.ngrams.draft(request.tokens)[: widest - 1] for request in requests if request.ngrams
        }
        with_head = [request for request in requests if request.uses_draft_head]
        if engine.drafter and with_head:
            depth = min(widest - 1, max(int(request.draft_depth) for request in with_head))
            for request, ids in zip(with_head, engine.drafter.draft(with_head, depth), strict=True):
                drafted[request] = ids[: int(request.draft_depth)]
    drafts = [drafted.get(request, [])[: request.writer.tokens_left - 1] for request in requests]
    if (width := _row_width(drafts)) > 1:
        try:
            for request in requests:
                assert request.sequence
                engine.pool.reserve(request.sequence, width, can_wait=True)
        except CacheFullError:
            return [[] for _ in requests]
    return drafts


def _row(request: Request, count: int, drafts: list[int], width: int) -> Row:
    start = request.cached_length
    padding = width - 1 - len(drafts)
    ids = request.tokens[start : start + count] + drafts + [0] * padding
    sampler_inputs = request.sampler.sampler_inputs(drafts) if count == request.pending_tokens else []
    placement = request.layout.placement(start, start + len(ids))
    sampler_inputs += sampler_inputs[-1:] * padding
    scored_ids = () if request.writer.first_unscored is None else request.tokens[start + 1 : start + 1 + count]
    return Row(request.sequence, ids, placement, sampler_inputs, request.tokens, request.layout.adapter, scored_ids)


def _bytes_for(engine: Engine, requests: Sequence[Request], rows: Sequence[Row]) -> int:
    context = max(len(request.tokens) for request in requests)
    sampled = sum(len(row.sampler_inputs) for row in rows)
    scored = prompt_scores.ROWS_OF_MEMORY if any(row.scored_ids for row in rows) else 0
    return step_bytes(engine.network, sum(len(row.ids) for row in rows), context, max(sampled, scored))


def _advance(engine: Engine, request: Request, count: int, output: StepOutput, index: int) -> list[Piece]:
    assert request.sequence
    drafts = output.drafts[index]
    pieces = []
    if output.result.scores and output.result.scores[index]:
        request.writer.score_prompt(request.cached_length, output.result.scores[index])
    request.writer.drafted += len(drafts)
    for sampled, draft in zip(output.sampled[index], itertools.chain(drafts, itertools.repeat(None)), strict=False):
        if sampled.token == NOT_FINITE:
            raise _not_finite(engine)
        request.writer.accepted += sampled.token == draft
        request.tokens.append(sampled.token)
        request.sampler.accept(sampled.token)
        pieces.append(request.writer.add(sampled))
        if pieces[-1].reply or (output.row_width > 1 and sampled.token != draft):
            break
    if len(output.sampled[index]) > 1:
        count = len(pieces)  # The cache keeps the request's last token, and all new ones but the last.
    if output.row_width > 1:
        if count < output.row_width:
            engine.runner.roll_back(request.sequence, index * output.row_width + count - 1)
        if request.ngrams:
            request.ngrams.learn(len(drafts), count - 1)
        if request.uses_draft_head and engine.drafter:
            engine.drafter.settle(request, output.result.hidden[index][:count])
            adapt_depth(request, len(drafts), count - 1)
    engine.pool.advance(request.sequence, count)
    if not pieces:
        logging.getLogger("zoo").info(f"read {request.cached_length:,} of {len(request.tokens):,} prompt tokens")
    return pieces


def _not_finite(engine: Engine) -> NumericalError:
    can_overflow = torch.float16 in (engine.network.dtype, engine.pool.dtype)
    cure = "try dtype=torch.bfloat16 or torch.float32" if can_overflow else "check the weights and any hooks"
    return NumericalError(f"the model's logits are NaN or infinite; {cure}")

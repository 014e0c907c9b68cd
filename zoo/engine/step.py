"""Takes requests that have room one step further: a chunk of a prompt, a token, or a token with its drafts.

A draft stands if it is the token that sampling chooses at its place. That is rejection sampling for a drafter that is
sure of itself, so the distribution is the model's, and a seed gives the same tokens with drafts as without.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence

import torch

from zoo.engine.limits import step_bytes
from zoo.engine.model_runner import ModelRunner, Result, Row
from zoo.engine.mtp import MtpDrafter, adapt_depth
from zoo.engine.request import Request
from zoo.errors import CacheFullError, NumericalError
from zoo.memory.room import Room
from zoo.replies.reply import Piece
from zoo.sampling.choose import NOT_FINITE, Chosen

Outcome = tuple[Request, list[Piece] | Exception]
_WIDTHS = (1, 2, 3, 4, 8)  # of a row in a step of fixed shape


class Runner:
    def __init__(self, stepper: ModelRunner, room: Room) -> None:
        self.stepper, self._pool, self._room = stepper, stepper.pool, room
        self.drafter: MtpDrafter | None = None

    def advance(self, plan: Mapping[Request, int]) -> Iterator[Outcome]:
        """Each request reads its count of tokens. If this raises, none has changed; they do as they are yielded."""
        requests, fixed = list(plan), all(request.decoding for request in plan)
        drafts = self._drafts(requests) if fixed else [[] for _ in requests]
        width = next(own for own in _WIDTHS if own > max(map(len, drafts)))
        rows = [_row(request, plan[request], own, width) for request, own in zip(requests, drafts, strict=True)]
        tokens, context = sum(len(row.ids) for row in rows), max(len(request.tokens) for request in requests)
        need = step_bytes(self.stepper.network, tokens, context, sum(len(row.choices) for row in rows))
        with self._room.hold(need, "the next step"):
            result = self.stepper.run(rows, fixed)
        following = [index for index, request in enumerate(requests) if request.uses_head and width == 1]
        if self.drafter and following:
            inputs, hidden = ([own[index] for index in following] for own in (result.embeddings, result.hidden))
            self.drafter.follow([requests[index] for index in following], inputs, hidden)

        def outcomes() -> Iterator[Outcome]:
            for index, request in enumerate(requests):
                outcome: list[Piece] | Exception
                try:
                    outcome = self._commit(request, plan[request], drafts[index], result, index, width)
                except Exception as error:  # It concerns this request alone.
                    outcome = error
                yield request, outcome

        return outcomes()

    def _drafts(self, requests: Sequence[Request]) -> list[list[int]]:
        """With room in the pool for the widest. Drafts never push out another request."""
        most = max(own for own in _WIDTHS if own == 1 or own * len(requests) <= self.stepper.most_verified) - 1
        drafts = {
            request: request.ngrams.draft(request.tokens)[:most] for request in requests if request.ngrams and most
        }
        if self.drafter and most and (headed := [request for request in requests if request.uses_head]):
            depth = min(most, max(int(request.depth) for request in headed))
            for request, own in zip(headed, self.drafter.draft(headed, depth), strict=True):
                drafts[request] = own[: int(request.depth)]
        each = [drafts.get(request, [])[: request.writer.room - 1] for request in requests]
        width = next(own for own in _WIDTHS if own > max(map(len, each)))
        try:
            for request in requests if width > 1 else ():
                assert request.history
                self._pool.reserve(request.history, width, can_wait=True)
        except CacheFullError:
            return [[] for _ in requests]
        return each

    def _commit(
        self, request: Request, count: int, drafts: list[int], result: Result, index: int, width: int
    ) -> list[Piece]:
        assert request.history
        writer, pieces = request.writer, list[Piece]()
        chosen: Sequence[Chosen] = result.chosen[index][: 1 + len(drafts)]
        writer.drafted += len(drafts)
        for own, draft in zip(chosen, [*drafts, None], strict=False):
            if own.token == NOT_FINITE:
                raise self._not_finite()
            writer.accepted += own.token == draft
            request.tokens.append(own.token)
            request.chooser.accept(own.token)
            pieces.append(writer.add(own))
            if pieces[-1].reply or own.token != draft:
                break
        if width > 1:
            count = len(pieces)
            if count < width:
                self.stepper.roll_back(request.history, index * width + count - 1)
            if request.ngrams:
                request.ngrams.learn(len(drafts), count - 1)
            if request.uses_head and self.drafter:
                self.drafter.settle(request, result.hidden[index][:count])
                adapt_depth(request, len(drafts), count - 1)
        self._pool.advance(request.history, count)
        if not pieces:
            logging.getLogger("zoo").info(f"read {request.stored:,} of {len(request.tokens):,} prompt tokens")
        return pieces

    def _not_finite(self) -> NumericalError:
        narrow = torch.float16 in (self.stepper.network.dtype, self._pool.dtype)
        cure = "try dtype=torch.bfloat16 or torch.float32" if narrow else "check the weights and any hooks"
        return NumericalError(f"the model's logits are NaN or infinite; {cure}")


def _row(request: Request, count: int, drafts: list[int], width: int) -> Row:
    start, padding = request.stored, width - 1 - len(drafts)
    ids = request.tokens[start : start + count] + drafts + [0] * padding
    choices = request.chooser.choices(drafts) if count == request.unread else []
    return Row(request.history, ids, request.layout.stretch(start, start + len(ids)), choices + choices[-1:] * padding)

"""Drafts from the model's own head.

The head reads pairs: hidden state i with the embedding of token i + 1. So it trails the model by at least a token, and
a `DraftState` holds the hidden states that it has yet to read. What it writes while drafting is written over later.
"""

from collections.abc import Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from zoo.cache.pool import Pool, locate
from zoo.engine.model_runner import ModelRunner
from zoo.engine.recordings import Work
from zoo.engine.request import DraftState, Request
from zoo.kernels import Segments
from zoo.models.batch import Batch
from zoo.models.families.qwen3_5_mtp import MtpHead

MOST_DRAFTS = 3
_BEHIND = 1 + MOST_DRAFTS  # The most pairs that a step leaves unread.


def _trail(request: Request) -> DraftState:
    request.trail = request.trail or DraftState()
    return request.trail


class MtpDrafter:
    def __init__(self, head: MtpHead, stepper: ModelRunner) -> None:
        self.head, self._stepper, self._network = head, stepper, stepper.network
        # It holds no more tokens than the model's pool does, so it needs no limit of its own.
        self.pool = Pool(head.config, stepper.pool.device, stepper.pool.dtype, None)

    def follow(self, requests: Sequence[Request], embeddings: Sequence[Tensor], hidden: Sequence[Tensor]) -> None:
        """Read all pairs that a step of the model completed, given its inputs and outputs. Then advance the model."""
        network, trails = self._network, list(map(_trail, requests))
        inputs, states, positions = [], [], []
        for request, trail, new_inputs, new_states in zip(requests, trails, embeddings, hidden, strict=True):
            start = trail.history.length
            if earlier := request.tokens[start + 1 : request.stored]:
                new_inputs = torch.cat([network.embed(torch.tensor(earlier, device=network.device)), new_inputs])
            inputs.append(new_inputs[0 if request.stored else 1 :])
            states.append(new_states if trail.hidden is None else torch.cat([trail.hidden, new_states]))
            positions.append(request.layout.positions(start, start + len(inputs[-1])))
        reading = [(trail.history, len(own)) for trail, own in zip(trails, inputs, strict=True) if len(own)]
        if reading:
            histories, counts = zip(*reading, strict=True)
            with self.pool.extending(histories, counts) as stored:
                places = torch.from_numpy(np.concatenate(positions, axis=1)).to(network.device)
                shifted = self._stepper.buffers.embeddings[: sum(counts)].copy_(torch.cat(inputs))
                batch = Batch(Segments.of(counts, device=network.device), places, stored)
                self.head(shifted, torch.cat([own[:-1] for own in states]), batch)
            for history, count in reading:
                self.pool.advance(history, count)
        for trail, own in zip(trails, states, strict=True):
            trail.hidden = own[-1:].clone()

    def draft(self, requests: Sequence[Request], depth: int) -> list[list[int]]:
        rows = self._stepper.bucket(len(requests), 1 + depth)
        key, work = self.prepare(requests, rows, depth)
        return self._stepper.recordings.run(key, rows * _BEHIND, work)[0].tolist()[: len(requests)]

    def settle(self, request: Request, hidden: Tensor) -> None:
        """After drafts were checked, with the model's states for the tokens that stand."""
        trail = _trail(request)
        self.pool.advance(trail.history, request.stored - trail.history.length)
        trail.hidden = hidden.clone()

    def prepare(self, requests: Sequence[Request], rows: int, depth: int) -> tuple[Hashable, Work]:
        """A pass over the unread pairs, padded to one length; then a pass of one pair for each further draft."""
        network, stepper, buffers, reach = self._network, self._stepper, self._stepper.buffers, _BEHIND + depth - 1
        ids, places = np.zeros((rows, _BEHIND), np.int64), np.zeros((3, rows, reach), np.int64)
        behind, hidden = np.ones(rows, np.int64), buffers.hidden[: rows * _BEHIND].zero_()
        for row, request in enumerate(requests):
            trail = _trail(request)
            assert trail.hidden is not None
            start, behind[row] = trail.history.length, len(trail.hidden)
            self.pool.reserve(trail.history, reach)
            ids[row, : behind[row]], places[:, row] = (
                request.tokens[start + 1 :],
                request.layout.positions(start, start + reach),
            )
            hidden.narrow(0, row * _BEHIND, len(trail.hidden)).copy_(trail.hidden)
        histories = [*(_trail(request).history for request in requests), *[None] * (rows - len(requests))]
        slots, table, lengths, read, write = locate(histories, [reach] * rows, stepper.narrowest_table)
        slots, every, passes = slots.reshape(rows, reach), np.arange(rows)[:, None], []
        for index in range(depth):
            columns = behind[:, None] + index - 1 if index else np.arange(_BEHIND)[None]
            seen = (lengths - reach + columns[:, -1] + 1).astype(np.int32)
            indices = buffers.indices(f"draft {index}", [slots[every, columns].ravel(), table, seen, read, write])
            positions = buffers.by_token(f"draft {index} positions", places[:, every, columns].reshape(3, -1))
            passes.append((stepper.segments(rows, columns.shape[1]), positions, self.pool.describe(indices)))
        first, last = buffers.by_token("ids", ids.ravel()), buffers.by_row("picked", every[:, 0] * _BEHIND + behind - 1)

        def work() -> list[Tensor]:
            tokens, states, drafts = first, hidden, list[Tensor]()
            for batch in passes:
                embeddings = buffers.embeddings[: len(tokens)].copy_(network.embed(tokens))
                states = self.head(embeddings, states, Batch(*batch))
                states = states if drafts else states.index_select(0, last)
                drafts.append(tokens := network.logits(states)[:, : stepper.size].argmax(1))
            return [torch.stack(drafts, dim=1)]

        return ("draft", rows, depth, table.shape[1], self.pool.pages.moves), work


def adapt_depth(request: Request, drafted: int, accepted: int) -> None:
    """One draft more after three steps in which all stood, and one fewer after a miss."""
    if drafted:
        request.depth = (
            min(MOST_DRAFTS, request.depth + 0.34) if accepted == drafted else max(1, int(request.depth) - 1)
        )

"""Drafts from the model's own head, by multi-token prediction.

The head reads pairs: hidden state i with the embedding of token i + 1. So it trails the model by at least a token, and
a `DraftState` holds the hidden states that it has yet to read. What it caches while drafting is written over later.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from zoo.cache.pool import Pool, locate
from zoo.engine.model_runner import ModelRunner
from zoo.engine.recordings import Shape, Work
from zoo.engine.request import DraftState, Request
from zoo.kernels import Segments
from zoo.models.batch import Batch
from zoo.models.layers.state import declared_states

MAX_DRAFTS = 3
_MAX_UNREAD = 1 + MAX_DRAFTS  # The most pairs that a step leaves unread.


def _draft_state(request: Request) -> DraftState:
    request.draft_state = request.draft_state or DraftState()
    return request.draft_state


class MtpDrafter:
    def __init__(self, head: Any, runner: ModelRunner) -> None:
        self.head = head
        self._runner = runner
        # It holds no more tokens than the model's pool does, so it needs no limit of its own.
        self.pool = Pool(declared_states(head), runner.pool.device, runner.pool.dtype, None, int8=runner.pool.int8)
        self.pool.pages.first_size = runner.pool.pages.first_size

    def follow(self, requests: Sequence[Request], embeddings: Sequence[Tensor], hidden: Sequence[Tensor]) -> None:
        """Read all pairs that a step of the model has completed, from its inputs and outputs, before its commit."""
        network = self._runner.network
        drafts = list(map(_draft_state, requests))
        inputs, states, positions = [], [], []
        for request, draft, new_inputs, new_states in zip(requests, drafts, embeddings, hidden, strict=True):
            start = draft.sequence.length
            if earlier := request.tokens[start + 1 : request.cached_length]:
                new_inputs = torch.cat([network.embed(torch.tensor(earlier, device=network.device)), new_inputs])
            inputs.append(new_inputs if request.cached_length else new_inputs[1:])  # The first token is in no pair.
            states.append(new_states if draft.hidden is None else torch.cat([draft.hidden, new_states]))
            positions.append(request.layout.positions(start, start + len(inputs[-1])))
        reading = [(draft.sequence, len(pairs)) for draft, pairs in zip(drafts, inputs, strict=True) if len(pairs)]
        if reading:
            sequences, counts = zip(*reading, strict=True)
            with self.pool.extending(sequences, counts) as stored:
                packed_positions = torch.from_numpy(np.concatenate(positions, axis=1)).to(network.device)
                packed_inputs = self._runner.buffers.embeddings[: sum(counts)].copy_(torch.cat(inputs))
                batch = Batch(Segments.of(counts, device=network.device), packed_positions, stored)
                self.head(packed_inputs, torch.cat([rows[:-1] for rows in states]), batch)
            for sequence, count in reading:
                self.pool.advance(sequence, count)
        for draft, rows in zip(drafts, states, strict=True):
            draft.hidden = rows[-1:].clone()

    def draft(self, requests: Sequence[Request], depth: int) -> list[list[int]]:
        rows = self._runner.bucket(len(requests), 1 + depth)
        shape, work = self.prepare(requests, rows, depth)
        return self._runner.recordings.run(shape, rows * _MAX_UNREAD, work)[0].tolist()[: len(requests)]

    def settle(self, request: Request, hidden: Tensor) -> None:
        """After drafts were checked, take the model's states for the tokens that stand as the next to read."""
        draft = _draft_state(request)
        self.pool.advance(draft.sequence, request.cached_length - draft.sequence.length)
        draft.hidden = hidden.clone()

    def prepare(self, requests: Sequence[Request], rows: int, depth: int) -> tuple[Shape, Work]:
        """Upload the inputs of a pass over the unread pairs, padded to one length, and one for each further draft."""
        runner = self._runner
        network, buffers = runner.network, runner.buffers
        reach = _MAX_UNREAD + depth - 1  # the tokens that a row can write to the cache
        ids = np.zeros((rows, _MAX_UNREAD), np.int64)
        all_positions = np.zeros((3, rows, reach), np.int64)
        unread = np.ones(rows, np.int64)
        hidden = buffers.hidden[: rows * _MAX_UNREAD].zero_()
        for row, request in enumerate(requests):
            draft = _draft_state(request)
            assert draft.hidden is not None
            start = draft.sequence.length
            self.pool.reserve(draft.sequence, reach)
            unread[row] = len(draft.hidden)
            ids[row, : unread[row]] = request.tokens[start + 1 :]
            all_positions[:, row] = request.layout.positions(start, start + reach)
            hidden.narrow(0, row * _MAX_UNREAD, len(draft.hidden)).copy_(draft.hidden)

        sequences = [*(_draft_state(request).sequence for request in requests), *[None] * (rows - len(requests))]
        slots, table, lengths, read, write = locate(sequences, [reach] * rows, runner.narrowest_table)
        slots = slots.reshape(rows, reach)
        row_numbers = np.arange(rows)[:, None]
        arrays: list[Any] = [ids.ravel(), row_numbers[:, 0] * _MAX_UNREAD + unread - 1, table, read, write]
        for index in range(depth):
            columns = unread[:, None] + index - 1 if index else np.arange(_MAX_UNREAD)[None]
            visible = (lengths - reach + columns[:, -1] + 1).astype(np.int32)
            arrays += (
                slots[row_numbers, columns].ravel(),
                visible,
                all_positions[:, row_numbers, columns].reshape(3, -1),
            )
        first_tokens, last_pairs, pages, read, write, *by_pass = buffers.upload(arrays)
        batches = []
        for index in range(depth):
            its_slots, visible, positions = by_pass[3 * index : 3 * index + 3]
            stored = self.pool.describe([its_slots, pages, visible, read, write])
            batches.append((runner.even_segments(rows, 1 if index else _MAX_UNREAD), positions, stored))
        # The recordings keep `work`. If it held the drafter or the runner, only the cyclic collector could free them.
        head, vocab_size = self.head, runner.vocab_size

        def work() -> list[Tensor]:
            tokens, states, drafts = first_tokens, hidden, list[Tensor]()
            for batch in batches:
                embeddings = buffers.embeddings[: len(tokens)].copy_(network.embed(tokens))
                states = head(embeddings, states, Batch(*batch))
                states = states if drafts else states.index_select(0, last_pairs)
                final = states if states.dim() == 2 else head.from_streams(states)
                tokens = network.logits(final)[:, :vocab_size].argmax(1)
                drafts.append(tokens)
            return [torch.stack(drafts, dim=1)]

        return Shape("draft", self.pool.pages.moves, (rows, depth, table.shape[1])), work


def adapt_depth(request: Request, drafted: int, accepted: int) -> None:
    """Draft one token more after three steps in which all stood, and one fewer after a miss."""
    if drafted and accepted == drafted:
        request.draft_depth = min(MAX_DRAFTS, request.draft_depth + 0.34)
    elif drafted:
        request.draft_depth = max(1, int(request.draft_depth) - 1)

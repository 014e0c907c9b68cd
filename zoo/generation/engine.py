"""Runs requests to their end. Each step packs one token of every decoding request with chunks of waiting prompts."""

import logging
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from zoo.errors import InputError, NumericalError
from zoo.generation.allowance import Allowance, step_bytes
from zoo.generation.options import MAX_TOKENS, Defaults, Sampling
from zoo.generation.reply import Piece
from zoo.generation.sampler import NOT_FINITE, Sampler
from zoo.generation.step import Stepper
from zoo.generation.writer import ReplyWriter
from zoo.inputs.prompts import Prepared, PromptReader
from zoo.kernels import Segments
from zoo.models.batch import Batch
from zoo.models.layers.decoder import Network
from zoo.models.pool import History, Pool
from zoo.models.positions import NOUNS, TEXT, Encoded, join, place, split_features, token_kinds
from zoo.transforms import footprint
from zoo.transforms.budget import Budget

_logger = logging.getLogger("zoo")


@dataclass(eq=False)
class Request:
    index: int
    prompt: list[int]
    most_stored: int  # the tokens that its cache can come to hold
    media: Iterator[Encoded]
    sampler: Sampler
    writer: ReplyWriter
    history: History = field(default_factory=History)

    @property
    def unread(self) -> int:
        return max(0, len(self.prompt) - self.history.length)


class Engine:
    """Owns the pool of keys and values, which caches and requests share."""

    def __init__(
        self,
        network: Network,
        reader: PromptReader,
        defaults: Defaults,
        cache_dtype: torch.dtype | None,
        cache_memory: int | None,
        budget: Budget,
    ) -> None:
        self.network, self.reader, self.defaults, self.budget = network, reader, defaults, budget
        self._cache_dtype, self._cache_memory = cache_dtype, cache_memory
        self._pool: Pool | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pool": None}  # A copy of the model starts with no caches.

    @property
    def pool(self) -> Pool:
        """Made anew after the model moves to another device or dtype."""
        device, dtype = self.network.device, self._cache_dtype or self.network.dtype
        if self._pool is None or (self._pool.device, self._pool.dtype) != (device, dtype):
            self._pool = Pool(self.network.config, device, dtype, self._cache_memory, self.budget.limit is not None)
        return self._pool

    def run(self, prompts: Sequence[Prepared], settings: Sampling) -> Iterator[tuple[int, Piece]]:
        """Each piece with its prompt's index. Bad requests raise now; the work is done as the pieces are taken."""
        self.network.require_head()
        if self.network.device.type == "meta":
            raise InputError("a model on the meta device has no weights to generate with")
        pool = self.pool
        for prompt in prompts:
            pool.require_room(len(prompt.ids))
        reply = settings.max_tokens or MAX_TOKENS
        allowance = Allowance.of(self.network, pool, self.budget, prompts, reply, settings.max_tokens is not None)
        requests = (self._request(i, prompt, settings, allowance) for i, prompt in enumerate(prompts))
        return self._drive(deque(requests), pool, allowance)

    def _request(self, index: int, prompt: Prepared, settings: Sampling, allowance: Allowance) -> Request:
        config, vocabulary = self.network.config, self.reader.vocabulary
        room = int(min(config.context_length, allowance.longest))
        limit = min(settings.max_tokens or MAX_TOKENS, room - len(prompt.ids) + 1)  # The last token is never read.
        eos_ids = {*config.eos_token_ids, *self.defaults.eos_ids, *self.reader.eos_ids}
        size = min(config.vocab_size, vocabulary.size) if vocabulary else config.vocab_size
        return Request(
            index,
            prompt.ids,
            len(prompt.ids) + limit - 1,
            self._encode(prompt),
            Sampler(settings, prompt.ids, size, self.network.device),
            ReplyWriter(prompt.ids, settings, limit, eos_ids, vocabulary),
        )

    def _encode(self, prompt: Prepared) -> Iterator[Encoded]:
        """One image or video at a time, when the prefill reaches it."""
        for picture in prompt.pictures:
            tower, noun = self.network.require_tower(), "video" if picture.times else "picture"
            _logger.info(f"looking at a {noun} of {picture.grid[0] * picture.tokens:,} tokens")
            grids = [picture.grid]
            need = footprint.of_tower(self.network, grids) + footprint.of_visual_tokens(self.network, grids)
            with self.budget.hold(need, f"this {noun}"):
                features = tower(self.reader.patches(picture).values.to(self.network.device, self.network.dtype), grids)
            yield from split_features(features, grids, tower.config.spatial_merge_size)

    def _drive(self, waiting: deque[Request], pool: Pool, allowance: Allowance) -> Iterator[tuple[int, Piece]]:
        running: list[Request] = []
        stepper = Stepper(self.network, replay=self.budget.limit is None)
        try:
            while waiting or running:
                # Company is admitted only if all could run to their limits, so no request is starved halfway.
                while waiting and len(running) < allowance.running:
                    lengths = [request.most_stored for request in (*running, waiting[0])]
                    if running and not pool.fits(lengths, [request.history for request in running]):
                        break
                    running.append(waiting.popleft())
                for request, token in self._step(running, pool, stepper, allowance.chunk):
                    piece = request.writer.add(token)
                    if piece.reply:
                        running.remove(request)
                        pool.release([request.history])
                    yield request.index, piece
        finally:
            pool.release([request.history for request in running])

    @torch.no_grad()
    def _step(self, running: Sequence[Request], pool: Pool, stepper: Stepper, room: int) -> list[tuple[Request, int]]:
        device, vision = self.network.device, self.network.config.vision
        requests, counts, ids, placements = [], [], [], []
        for request in running:
            if not request.unread:
                new, kinds = request.writer.tokens[-1:], np.full(1, TEXT)  # Even if it is the image token.
            elif room:
                new = request.prompt[request.history.length : request.history.length + room]
                kinds = token_kinds(np.array(new), vision)
                room -= len(new)
            else:
                continue
            requests.append(request)
            counts.append(len(new))
            ids += new
            placements.append(place(kinds, request.history.cursor, dict.fromkeys(NOUNS, request.media)))

        ends = zip(requests, counts, np.cumsum(counts).tolist(), strict=True)
        last_rows = {request: end - 1 for request, count, end in ends if count >= request.unread}
        positions, visual = join(placements, device)
        histories = [request.history for request in requests]
        context = max(history.length for history in histories) + max(counts)
        need = step_bytes(self.network, len(ids), context, len(last_rows)) + pool.bytes_to_extend(histories, counts)
        with pool.lock, self.budget.hold(need, "the next step"), pool.extending(histories, counts) as stored:
            chosen = stepper.next_tokens(
                torch.tensor(ids, device=device),
                Batch(Segments.of(counts, device=device), positions, stored, visual),
                torch.tensor(list(last_rows.values()), dtype=torch.int64, device=device),
                torch.tensor([request.sampler.roll() for request in last_rows], dtype=torch.float64, device=device),
                [request.sampler for request in last_rows],
            ).tolist()
        if NOT_FINITE in chosen:
            cure = (
                "try dtype=torch.bfloat16 or torch.float32"
                if torch.float16 in (self.network.dtype, pool.dtype)
                else "check the weights and any hooks"
            )
            raise NumericalError(f"the model's logits are NaN or infinite; {cure}")
        for request, count, placement in zip(requests, counts, placements, strict=True):
            pool.advance(request.history, count, placement.after)
            if request.unread:
                _logger.info(f"read {request.history.length:,} of {len(request.prompt):,} prompt tokens")
        return list(zip(last_rows, chosen, strict=True))

"""From prompts and options to a job for the scheduler. The engine owns the pool that caches and requests share."""

import contextlib
import dataclasses
import functools
import hashlib
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from zoo.cache.pool import PAGE_SIZE, Pool, free_gpu_memory
from zoo.engine.layout import Layout, SharedFeatures, digest_of
from zoo.engine.limits import MAX_RUNNING, PromptSize, StepLimits
from zoo.engine.model_runner import ModelRunner
from zoo.engine.mtp import MtpDrafter
from zoo.engine.ngram import NgramDrafter
from zoo.engine.prefix_cache import PrefixCache
from zoo.engine.request import Job, Request
from zoo.engine.scheduler import Scheduler
from zoo.engine.step import Runner
from zoo.errors import InputError, ZooError
from zoo.inputs.prompts import Prepared, PromptReader, Rendering
from zoo.inputs.template import END_THINK, THINK
from zoo.memory.room import Room
from zoo.models.families.qwen3_5_mtp import MtpHead
from zoo.models.layers.decoder import Network
from zoo.parallel.mesh import Ranks, refuse_under_fsdp
from zoo.replies.reply import Piece, Reply
from zoo.replies.text import opens_thinking
from zoo.replies.writer import ReplyWriter
from zoo.sampling.bans import Bans
from zoo.sampling.grammar import Constraint, Grammars
from zoo.sampling.sampler import Sampler, draw_seed
from zoo.sampling.settings import Defaults, Sampling

PREFIX_MEMORY = 10**9
_making = threading.RLock()


@dataclass(frozen=True)
class CacheSettings:
    dtype: torch.dtype | None
    memory: int | None
    prefix_memory: int | None


@dataclass(frozen=True)
class _Outline:
    """What is kept of a prompt between its check and its turn."""

    size: PromptSize
    checksum: str  # by which the ranks of a mesh see that they have the same prompt


def _name_prompt(error: ZooError, index: int) -> None:
    error.args = (f"prompt {index}: {error}",)


@contextlib.contextmanager
def _naming_prompt(index: int, count: int) -> Iterator[None]:
    """Among several prompts, an error says which one it is about."""
    try:
        yield
    except ZooError as error:
        if count > 1:
            _name_prompt(error, index)
        raise


class Engine:
    def __init__(
        self, network: Network, reader: PromptReader, defaults: Defaults, cache: CacheSettings,
        room: Room, ranks: Ranks | None,
    ) -> None:  # fmt: skip
        self.ranks = ranks
        self.network, self.reader, self.defaults, self.room, self._cache = network, reader, defaults, room, cache
        self.load_head: Callable[[Network], MtpHead] | None = None
        self._pool: Pool | None = None
        self._scheduler: Scheduler | None = None
        self._grammars: Grammars | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pool": None, "_scheduler": None, "_grammars": None}  # A copy starts with no caches.

    @property
    def pool(self) -> Pool:
        """Made anew after the model moves to another device or dtype."""
        device, dtype = self.network.device, self._cache.dtype or self.network.dtype
        with _making:
            if self._pool is None or (self._pool.device, self._pool.dtype) != (device, dtype):
                self._pool = Pool(
                    self.network.config, device, dtype, self._cache.memory, self.room.limited,
                    free_memory=functools.partial(free_gpu_memory, device) if device.type == "cuda" else None,
                    lockstep=self.ranks is not None,
                )  # fmt: skip
            return self._pool

    @property
    def scheduler(self) -> Scheduler:
        with _making:
            stepper = self._scheduler.runner.stepper if self._scheduler else None
            if not stepper or stepper.pool is not self.pool or stepper.buffers.embeddings.dtype != self.network.dtype:
                self.reset()
                resident, limit = not self.room.limited, self._cache.prefix_memory
                # NCCL's watchdog cannot see into a CUDA graph, and a group cannot be closed while one lives.
                record = resident and not (self.ranks and self.network.device.type != "cpu")
                runner = Runner(ModelRunner(self.network, self.pool, self._size, record), self.room)
                prefixes = PrefixCache(self.pool, (PREFIX_MEMORY if limit is None else limit) * resident)
                self._scheduler = Scheduler(runner, prefixes, self.room)
            assert self._scheduler
            return self._scheduler

    def forget(self) -> None:
        """Drop all that was computed from the network: remembered prefixes and recorded steps."""
        if self._scheduler:
            with self._scheduler.runner.stepper.pool.lock:
                self._scheduler.forget()
                self._scheduler.runner.stepper.recordings.clear()

    def reset(self) -> None:
        """Let go of everything that points at the weights."""
        self.forget()
        self._scheduler = None

    def run(self, prompts: Sequence[Prepared], settings: Sampling) -> Iterator[tuple[int, Piece]]:
        """Each piece with its prompt's index. Bad requests raise now; the work is done as the pieces are taken."""
        job = self.job(prompts, [settings] * len(prompts))
        return self.scheduler.pieces(job)

    def replies(self, prompts: Sequence[Any], rendering: Rendering, settings: Sampling) -> list[Reply]:
        """A reply to each prompt, in order.

        Every prompt is checked before any runs. Only the first ones are kept from that, and the others are prepared
        again when their turn comes, so the memory that a batch takes does not grow with its pictures.
        """
        first, outlines = deque[Prepared](), list[_Outline]()
        for prepared in self.reader.prepare_each(prompts, rendering):
            outlines.append(self._outline(prepared))
            if len(first) < MAX_RUNNING:
                first.append(prepared)
        in_turn = (first.popleft() if first else self.reader.prepare(prompt, rendering) for prompt in prompts)
        job = self._job(outlines, in_turn, [settings] * len(prompts))
        try:
            replies = {index: piece.reply for index, piece in self.scheduler.pieces(job) if piece.reply}
        except ZooError as error:
            if job.culprit is not None and len(prompts) > 1:
                _name_prompt(error, job.culprit)
            raise
        return [replies[index] for index in range(len(prompts))]

    def job(self, prompts: Sequence[Prepared], settings: Sequence[Sampling]) -> Job:
        """With all its requests made. The settings may differ only in their seeds."""
        job = self._job(list(map(self._outline, prompts)), prompts, settings)
        job.fill(len(prompts))
        return job

    def _outline(self, prompt: Prepared) -> _Outline:
        size = PromptSize(len(prompt.ids), [picture.grid for picture in prompt.pictures])
        if not self.ranks:
            return _Outline(size, "")
        contents = prompt.ids, prompt.thinking, list(map(digest_of, prompt.pictures))
        return _Outline(size, hashlib.sha256(repr(contents).encode()).hexdigest())

    def _job(self, outlines: Sequence[_Outline], prompts: Iterable[Prepared], settings: Sequence[Sampling]) -> Job:
        """Takes each of `prompts` only when the job makes its request."""
        self.network.require_head()
        refuse_under_fsdp(self.network, "generation", "save the model, and load that whole or with mesh=")
        if self.network.device.type == "meta":
            raise InputError("a model on the meta device has no weights to generate with")
        sizes, count = [outline.size for outline in outlines], len(outlines)
        self.pool.follow_free_memory()
        for index, size in enumerate(sizes):
            with _naming_prompt(index, count):
                self.pool.require_room(size.tokens)
        first = settings[0] if settings else Sampling()
        settings = self._with_seeds(outlines, settings)
        self.prepare_speculation(first.speculate)
        reply, exactly = first.max_tokens or self.defaults.longest_reply, first.max_tokens is not None
        allowance = StepLimits.of(self.network, self.pool, self.room, sizes, reply, exactly)
        features, remaining = SharedFeatures(), iter(prompts)

        def request(index: int) -> Request:
            with _naming_prompt(index, count):
                prompt = next(remaining)
            return self._request(index, prompt, settings[index], allowance, features)

        return Job(map(request, range(count)), count, allowance)

    def _with_seeds(self, outlines: Sequence[_Outline], settings: Sequence[Sampling]) -> list[Sampling]:
        """Seeds are all drawn now, so that they do not depend on when a request starts. Every rank gets the same."""
        shared = self._agree(self.ranks, outlines, settings) if self.ranks else None
        return [
            dataclasses.replace(sampling, seed=draw_seed() if shared is None else shared + index)
            if sampling.seed is None and sampling.temperature
            else sampling
            for index, sampling in enumerate(settings)
        ]

    def _agree(self, ranks: Ranks, outlines: Sequence[_Outline], settings: Sequence[Sampling]) -> int:
        """Ranks that reused different prefixes would sum tensors of different sizes."""
        try:
            return ranks.agree(outlines, settings, self.scheduler.remembered())
        except InputError:
            self.forget()
            raise

    def prepare_speculation(self, kind: str | None) -> None:
        if self.room.limited and (kind == "mtp" or (kind and self.network.config.delta)):
            raise InputError(f'max_memory cannot be combined with speculate="{kind}" on this model')
        with _making:
            if kind == "mtp" and (scheduler := self.scheduler).runner.drafter is None:
                if self.load_head is None:
                    raise InputError('speculate="mtp" needs a Qwen3.5 checkpoint with its mtp.* tensors; use "ngram"')
                scheduler.runner.drafter = MtpDrafter(self.load_head(self.network), scheduler.runner.stepper)
                scheduler.prefixes.head_pool = scheduler.runner.drafter.pool

    @property
    def _size(self) -> int:
        vocabulary, size = self.reader.vocabulary, self.network.config.vocab_size
        return min(size, vocabulary.size) if vocabulary else size

    @property
    def _eos_ids(self) -> set[int]:
        return {*self.network.config.eos_token_ids, *self.defaults.eos_ids, *self.reader.eos_ids}

    @functools.cached_property
    def _bans(self) -> Bans | None:
        return self.defaults.bans and self.defaults.bans.with_end_tokens(self._eos_ids)

    def _request(
        self, index: int, prompt: Prepared, settings: Sampling, allowance: StepLimits, features: SharedFeatures
    ) -> Request:
        constraint, speculate = None, settings.speculate
        if settings.json_schema is not None:
            (prompt, constraint), speculate = self._constrain(prompt, settings), None
        token_room = int(min(self.network.config.context_length, allowance.longest))
        wanted = settings.max_tokens or self.defaults.max_tokens(len(prompt.ids))
        limit = min(wanted, token_room - len(prompt.ids) + 1)  # The last token is never read.
        if limit < 1:
            raise InputError(f"the prompt reaches {len(prompt.ids):,} tokens, and there is room for {token_room:,}")
        return Request(
            index,
            list(prompt.ids),
            Layout(prompt, self.network, self.reader, features),
            Sampler(settings, prompt.ids, self._size, constraint, self._bans),
            ReplyWriter(prompt, settings, limit, self._eos_ids, self.reader.vocabulary),
            self._boundary(prompt.ids),
            NgramDrafter() if speculate == "ngram" else None,
            speculate == "mtp",
        )

    def _constrain(self, prompt: Prepared, settings: Sampling) -> tuple[Prepared, Constraint]:
        vocabulary = self.reader.require_vocabulary()
        with _making:
            self._grammars = self._grammars or Grammars(vocabulary, self._eos_ids)
        if prompt.thinking and not opens_thinking(prompt.ids, vocabulary):
            # The grammar has to know whether the first tokens are thinking, so the prompt opens the block.
            prompt = dataclasses.replace(prompt, ids=prompt.ids + vocabulary.encode(f"{THINK}\n"))
        thinking = opens_thinking(prompt.ids, vocabulary)
        constraint = self._grammars.constraint(settings.json_schema or {}, thinking)
        if not thinking:
            constraint.begin_with(vocabulary.encode(prompt.continued.rpartition(END_THINK)[2].lstrip()))
        return prompt, constraint

    def _boundary(self, ids: Sequence[int]) -> int:
        """The next turn renders the assistant's opening differently, from just after its control token."""
        controls = self.reader.vocabulary.control_ids if self.reader.vocabulary else frozenset()
        ending = range(max(0, len(ids) - 2 * PAGE_SIZE), len(ids) - 1)
        return next((index + 1 for index in reversed(ending) if ids[index] in controls), len(ids) - 1)

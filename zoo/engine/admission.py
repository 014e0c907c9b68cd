"""From prompts and sampling settings to a job. Whatever can be refused is refused here, before any step runs."""

import contextlib
import dataclasses
import hashlib
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from zoo.engine.constraints import constrain
from zoo.engine.engine import Engine
from zoo.engine.job import Job
from zoo.engine.layout import PromptLayout, SharedFeatures, digest_of
from zoo.engine.limits import PromptSize, StepLimits
from zoo.engine.ngram import NgramDrafter
from zoo.engine.request import Request
from zoo.errors import InputError, PromptTooLongError, ZooError
from zoo.inputs.prompts import Prepared, PromptReader, TemplateOptions
from zoo.models.layers.state import PAGE_SIZE
from zoo.parallel.mesh import Ranks, refuse_under_fsdp
from zoo.replies.writer import ReplyWriter
from zoo.sampling.bans import Bans
from zoo.sampling.grammar import Grammars
from zoo.sampling.sampler import Sampler, draw_seed
from zoo.sampling.settings import GenerationConfig, SamplingParams

_making_once = threading.RLock()


@dataclass(frozen=True)
class _Outline:
    """What is kept of a prompt between its check and its turn."""

    size: PromptSize
    checksum: str  # by which the ranks of a mesh see that they have the same prompt


def name_prompt(error: ZooError, index: int | None, count: int) -> None:
    """Among several prompts, an error says which one it is about."""
    if index is not None and count > 1:
        error.args = (f"prompt {index}: {error}",)


@contextlib.contextmanager
def _naming_prompt(index: int, count: int) -> Iterator[None]:
    try:
        yield
    except ZooError as error:
        name_prompt(error, index, count)
        raise


class Admission:
    def __init__(self, reader: PromptReader, defaults: GenerationConfig, ranks: Ranks | None) -> None:
        self.reader = reader
        self.defaults = defaults
        self._ranks = ranks
        self._grammars: Grammars | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_grammars": None}

    def job(self, engine: Engine, prompts: Sequence[Prepared], settings: SamplingParams, n: int = 1) -> Job:
        """A job with all its requests made, `n` for each prompt."""
        job = self._job(engine, list(map(self._outline, prompts)), prompts, settings, n)
        job.fill(n * len(prompts))
        return job

    def lazy_job(
        self, engine: Engine, prompts: Sequence[Any], rendering: TemplateOptions, settings: SamplingParams, n: int
    ) -> Job:
        """A job for any number of prompts, whose memory does not grow with their pictures.

        Every prompt is prepared now, to check it. Only the first ones are kept, and the others are prepared again when
        their turn comes.
        """
        kept, outlines = deque[Prepared](), list[_Outline]()
        for prepared in self.reader.prepare_each(prompts, rendering):
            outlines.append(self._outline(prepared))
            if len(kept) * n < engine.runner.max_running:
                kept.append(prepared)
        in_turn = (kept.popleft() if kept else self.reader.prepare(prompt, rendering) for prompt in prompts)
        return self._job(engine, outlines, in_turn, settings, n)

    def _outline(self, prompt: Prepared) -> _Outline:
        size = PromptSize(len(prompt.ids), [picture.grid for picture in prompt.pictures])
        if not self._ranks:
            return _Outline(size, "")
        contents = prompt.ids, prompt.thinking, list(map(digest_of, prompt.pictures))
        return _Outline(size, hashlib.sha256(repr(contents).encode()).hexdigest())

    def _job(
        self,
        engine: Engine,
        outlines: Sequence[_Outline],
        prompts: Iterable[Prepared],
        common: SamplingParams,
        n: int,
    ) -> Job:
        """Takes each of `prompts` only when the job makes its first request."""
        engine.network.require_head()
        refuse_under_fsdp(engine.network, "generation", "save the model, and load that whole or with mesh=")
        if engine.network.device.type == "meta":
            raise InputError("a model on the meta device has no weights to generate with")
        sizes = [outline.size for outline in outlines]
        engine.pool.follow_free_memory()
        for index, size in enumerate(sizes):
            with _naming_prompt(index, len(sizes)):
                engine.pool.require_room(size.tokens)
        _check_token_ids(common, engine.runner.vocab_size)
        seeded = [
            common if common.seed is None else dataclasses.replace(common, seed=common.seed + i) for i in range(n)
        ]
        settings = self._with_seeds(engine, outlines, seeded * len(sizes))
        _prepare_speculation(engine, common.speculate)
        reply_tokens = self.defaults.longest_reply if common.max_tokens is None else common.max_tokens
        step_limits = StepLimits.of(
            engine.network, engine.pool, engine.room, sizes * n, reply_tokens, engine.runner.max_running,
            may_cut_replies=common.max_tokens is None,
        )  # fmt: skip
        features, remaining = SharedFeatures(), iter(prompts)
        # A fork has neither the draft head's state nor the scores of the prompt.
        can_fork = n > 1 and common.speculate != "mtp" and common.prompt_logprobs is None

        def requests() -> Iterator[Request]:
            for number in range(len(sizes)):
                with _naming_prompt(number, len(sizes)):
                    prompt = next(remaining)
                group = object() if can_fork and len(prompt.ids) > 1 else None
                for index in range(n * number, n * (number + 1)):
                    request = self._request(engine, index, prompt, settings[index], step_limits, features)
                    request.group = group
                    yield request

        return Job(requests(), n * len(sizes), step_limits)

    def _with_seeds(
        self, engine: Engine, outlines: Sequence[_Outline], settings: Sequence[SamplingParams]
    ) -> list[SamplingParams]:
        """Draw all missing seeds now, so that they do not depend on when a request starts. All ranks get the same."""
        shared_seed = _agree(self._ranks, engine, outlines, settings) if self._ranks else None
        return [
            dataclasses.replace(sampling, seed=draw_seed() if shared_seed is None else shared_seed + index)
            if sampling.seed is None and sampling.temperature
            else sampling
            for index, sampling in enumerate(settings)
        ]

    def _request(
        self, engine: Engine, index: int, prompt: Prepared, settings: SamplingParams,
        step_limits: StepLimits, features: SharedFeatures,
    ) -> Request:  # fmt: skip
        config = engine.network.config
        eos_ids = {*config.eos_token_ids, *self.defaults.eos_ids, *self.reader.eos_ids}
        prompt, constraint, held_functions = constrain(
            prompt, settings, eos_ids, self.reader.require_vocabulary, lambda: self._require_grammars(eos_ids)
        )
        max_length = int(min(config.context_length, step_limits.max_length))
        if len(prompt.ids) > max_length:
            raise PromptTooLongError(
                f"the prompt reaches {len(prompt.ids):,} tokens, and there is room for {max_length:,}"
            )
        wanted_tokens = settings.max_tokens
        if wanted_tokens is None:
            wanted_tokens = max(self.defaults.max_tokens(len(prompt.ids)), settings.min_tokens)
        max_tokens = min(wanted_tokens, max_length - len(prompt.ids) + 1)  # The last token is never read.
        return Request(
            index,
            list(prompt.ids),
            PromptLayout(prompt, engine.network, self.reader, features, settings.adapter),
            Sampler(settings, prompt.ids, engine.runner.vocab_size, constraint, self._bans(settings, eos_ids)),
            ReplyWriter(prompt, settings, max_tokens, eos_ids, self.reader.vocabulary, held_functions),
            self._reusable_length(prompt.ids),
            NgramDrafter() if settings.speculate == "ngram" else None,
            settings.speculate == "mtp",
        )

    def _bans(self, settings: SamplingParams, eos_ids: set[int]) -> Bans | None:
        bans = self.defaults.bans
        if settings.min_tokens:
            bans = dataclasses.replace(bans or Bans(), min_new_tokens=settings.min_tokens)
        return bans and bans.with_end_tokens({*eos_ids, *settings.stop_token_ids})

    def _require_grammars(self, eos_ids: set[int]) -> Grammars:
        with _making_once:
            self._grammars = self._grammars or Grammars(self.reader.require_vocabulary(), eos_ids)
            return self._grammars

    def _reusable_length(self, ids: Sequence[int]) -> int:
        """Up to the prompt's last control token, after which the next turn renders the assistant's opening anew."""
        controls = self.reader.vocabulary.control_ids if self.reader.vocabulary else frozenset()
        ending = range(max(0, len(ids) - 2 * PAGE_SIZE), len(ids) - 1)
        return next((index + 1 for index in reversed(ending) if ids[index] in controls), len(ids) - 1)


def _check_token_ids(settings: SamplingParams, size: int) -> None:
    for name in ("logit_bias", "stop_token_ids"):
        if (highest := max(getattr(settings, name) or [0])) >= size:
            raise InputError(f"{name} has the token id {highest}, and the ids that can be sampled end at {size - 1}")


def _agree(ranks: Ranks, engine: Engine, outlines: Sequence[_Outline], settings: Sequence[SamplingParams]) -> int:
    """Raise unless all ranks have the same call and the same prefixes. Otherwise their steps would differ in size."""
    with engine.pool.lock:
        engine.watcher.expect_change()
        engine.notice_changes(closely=True)
        remembered = engine.watcher.revision.can_reuse_prefixes, engine.prefixes.bytes
    try:
        return ranks.agree(outlines, settings, remembered)
    except InputError:
        with engine.pool.lock:
            engine.forget()
        raise


def _prepare_speculation(engine: Engine, kind: str | None) -> None:
    if kind == "mtp" or (kind and engine.pool.has_slots):  # These take memory that no job has asked for.
        engine.room.refuse_if_limited(f'speculate="{kind}" on this model')
    if kind == "mtp":
        with _making_once:
            engine.require_drafter()

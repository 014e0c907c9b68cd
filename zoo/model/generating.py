"""A model's methods that generate."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Unpack

from zoo.engine import warm_up
from zoo.engine.admission import name_prompt
from zoo.engine.job import Job
from zoo.errors import InputError, ZooError, require_count
from zoo.inputs.frames import VideoSource
from zoo.inputs.image_files import ImageSource
from zoo.inputs.prompt_forms import Prompt, as_prompts, with_system_message
from zoo.model.base import ModelBase
from zoo.replies.reply import Piece, Reply
from zoo.sampling.options import Options, parse_options


class Generating(ModelBase):
    def generate(
        self,
        prompt: Prompt = "",
        *,
        images: Sequence[ImageSource] | None = None,
        videos: Sequence[VideoSource] | None = None,
        **options: Unpack[Options],
    ) -> Reply:
        """The reply to a string (one user turn), a list of chat messages or a list of token ids.

        Sampling: `temperature`, `top_k`, `top_p`, `min_p`, `presence_penalty`, `frequency_penalty`,
        `repetition_penalty`, `logit_bias`, `seed`; those left out come from the checkpoint.
        Its end: `max_tokens`, `min_tokens`, `thinking_token_budget`, `stop`, `stop_token_ids`, `ignore_eos`.
        Its form: `json_schema`, `regex`, `choices`, `tool_choice`, `parallel_tool_calls`.
        Besides: `logprobs`, `prompt_logprobs`, `echo`. Its speed: `speculate`.
        The prompt: `thinking`, `reasoning_effort`, `tools`, `raw`, `add_generation_prompt`, `continue_final_message`,
        `chat_template_kwargs`.
        """
        (reply,) = (
            piece.reply for piece in self._pieces(prompt, images, videos, options, for_user=False) if piece.reply
        )
        return reply

    def stream(
        self,
        prompt: Prompt = "",
        *,
        images: Sequence[ImageSource] | None = None,
        videos: Sequence[VideoSource] | None = None,
        **options: Unpack[Options],
    ) -> Iterator[Piece]:
        """`generate`, a piece at a time. The last piece carries the whole reply. Drop the iterator to stop."""
        return self._pieces(prompt, images, videos, options, for_user=True)

    def generate_batch(
        self, prompts: Sequence[Prompt], *, n: int | None = None, **options: Unpack[Options]
    ) -> list[Reply]:
        """`n` replies (one) to each prompt, in the prompts' order, computed together. Takes the options of `generate`.

        The replies to one prompt read it once, and have the seeds `seed`, `seed + 1` and so on.
        """
        require_count("n", n)
        n = int(n or 1)
        settings, rendering = parse_options(options, self._admission.defaults.sampling)
        driver, each_prompt = self._driver, as_prompts(prompts)
        job = self._admission.lazy_job(driver.engine, each_prompt, rendering, settings, n)
        try:
            replies = {index: piece.reply for index, piece in driver.pieces(job, for_user=False) if piece.reply}
        except ZooError as error:
            name_prompt(error, job.failed_index and job.failed_index // n, len(each_prompt))
            raise
        return [replies[index] for index in range(n * len(each_prompt))]

    def generate_each(
        self, prompts: Iterable[Prompt | Mapping[str, Any]], **options: Unpack[Options]
    ) -> Iterator[tuple[int, Reply | Exception]]:
        """Yields each prompt's index with its reply or its error, as it ends. Prompts are read as their turn comes.

        In place of a prompt may stand a mapping of "prompt" or "messages", "images", "videos" and options of
        `generate`, which replace those of the call.
        """
        parse_options({**options, "tool_choice": None}, self._admission.defaults.sampling)  # A row may bring tools.
        if isinstance(prompts, (str, Mapping)) or not isinstance(prompts, Iterable):
            raise InputError("generate_each takes an iterable of prompts; for one prompt, use generate")
        driver = self._driver

        def job_or_error(request: Any) -> Job | Exception:
            try:
                return self._job_of_request(request, options)
            except Exception as error:
                return error

        def replies() -> Iterator[tuple[int, Reply | Exception]]:
            with contextlib.closing(driver.outcomes(enumerate(map(job_or_error, prompts)))) as outcomes:
                for index, outcome in outcomes:
                    if isinstance(outcome, Exception):
                        yield index, outcome
                    elif reply := outcome[-1][1].reply:
                        yield index, reply

        return replies()

    def _job_of_request(self, request: Any, options: Mapping[str, Any], system: Any = None) -> Job:
        fields = dict(request) if isinstance(request, Mapping) else {"prompt": request}
        given = [value for key in ("prompt", "messages") if (value := fields.pop(key, None)) is not None]
        images, videos = fields.pop("images", None), fields.pop("videos", None)
        if len(given) > 1 or not (given or images is not None or videos is not None):
            raise InputError('a request needs either "prompt" or "messages"')
        own_options = {name: value for name, value in fields.items() if value is not None}
        prompt, options = given[0] if given else "", {**options, **own_options}
        if system:
            prompt, images, videos = with_system_message(system, prompt, images, videos), None, None
        return self._job(prompt, images, videos, options)

    def _job(self, prompt: Prompt, images: Any, videos: Any, options: Mapping[str, Any]) -> Job:
        settings, rendering = parse_options(options, self._admission.defaults.sampling)
        prepared = self._reader.prepare(prompt, rendering, images, videos)
        return self._admission.job(self._driver.engine, [prepared], settings)

    def _warm_up_steps(self, speculate: str | None) -> list[Callable[[], object]]:
        """Work after which no generation waits for a kernel to be compiled or tuned."""
        # This loads the draft head. Under a limit on memory it is all that there is room for.
        first = functools.partial(self.generate, [0], max_tokens=2, speculate=speculate)
        if self._runtime.room.limited:
            return [first]
        usual = self._admission.defaults.sampling
        return [first, *warm_up.steps(self._driver.engine, usual, speculates=speculate is not None)]

    def _pieces(
        self, prompt: Prompt, images: Sequence[ImageSource] | None, videos: Sequence[VideoSource] | None,
        options: Options, *, for_user: bool,
    ) -> Iterator[Piece]:  # fmt: skip
        """A bad request raises now. The work is done as the pieces are taken."""
        job = self._job(prompt, images, videos, options)
        return (piece for _, piece in self._driver.pieces(job, for_user=for_user))

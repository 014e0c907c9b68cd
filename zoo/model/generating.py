"""A model's methods that generate."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Unpack

from zoo.engine import warm_up
from zoo.engine.admission import name_prompt
from zoo.errors import ZooError
from zoo.inputs.frames import VideoSource
from zoo.inputs.image_files import ImageSource
from zoo.inputs.prompts import Prompt, as_prompts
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

        Sampling: `max_tokens`, `temperature`, `top_k`, `top_p`, `min_p`, `presence_penalty`, `repetition_penalty`,
        `seed`, `stop`, `ignore_eos`; those left out come from the checkpoint.
        The reply: `logprobs`, `json_schema`. Its speed: `speculate`.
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

    def generate_batch(self, prompts: Sequence[Prompt], **options: Unpack[Options]) -> list[Reply]:
        """A reply to each prompt, in order, computed together. Takes the options of `generate`."""
        settings, rendering = parse_options(options, self._admission.defaults.sampling)
        driver, each_prompt = self._driver, as_prompts(prompts)
        job = self._admission.lazy_job(driver.engine, each_prompt, rendering, settings)
        try:
            replies = {index: piece.reply for index, piece in driver.pieces(job, for_user=False) if piece.reply}
        except ZooError as error:
            name_prompt(error, job.failed_index, len(each_prompt))
            raise
        return [replies[index] for index in range(len(each_prompt))]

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
        settings, rendering = parse_options(options, self._admission.defaults.sampling)
        prepared = self._reader.prepare(prompt, rendering, images, videos)
        driver = self._driver
        job = self._admission.job(driver.engine, [prepared], [settings])
        return (piece for _, piece in driver.pieces(job, for_user=for_user))

"""A model's methods that read prompts and generate nothing: features and scores."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from zoo.errors import InputError
from zoo.inputs.frames import VideoSource
from zoo.inputs.image_files import ImageSource
from zoo.inputs.prompt_forms import Prompt, as_prompts
from zoo.inputs.rendering import ReasoningEffort, TemplateOptions, Tool
from zoo.model.base import ModelBase
from zoo.tasks import score as scoring
from zoo.tasks.features import Extractor, Pool, peek_processed, read_batch_tokens, split
from zoo.tasks.layers import Layer


class Scoring(ModelBase):
    def features(
        self,
        prompts: Prompt | Sequence[Prompt] | Mapping[str, Tensor] | Iterable[Mapping[str, Tensor]],
        *,
        layers: Layer | Sequence[Layer] = "final",
        pool: Pool = "last",
        batch_tokens: int | None = None,
        share_prefix: bool | int = False,
        images: Sequence[ImageSource] | None = None,
        videos: Sequence[VideoSource] | None = None,
        thinking: bool | None = None,
        tools: Sequence[Tool] | None = None,
        raw: bool = False,
        add_generation_prompt: bool = True,
        continue_final_message: bool | str = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        reasoning_effort: ReasoningEffort | None = None,
    ) -> dict[Layer, Any]:
        """The hidden states of each prompt, by layer. `prompts` may also be outputs of `processor`.

        pool: "last" and "mean" give [prompts, H]. "frames" (the mean of each image or group of frames) and None (every
            token) give a list with a [count, H] for each prompt.
        batch_tokens: the most tokens in one pass; a longer prompt runs alone.
        share_prefix: as in `forward`, among the prompts of each pass.
        """
        extractor = Extractor.of(self, self.network, self._runtime.room, layers, pool, batch_tokens, share_prefix)
        reader = self._reader
        opened = add_generation_prompt and not continue_final_message
        rendering = TemplateOptions(
            thinking, tools, raw, opened, False, continue_final_message, chat_template_kwargs, reasoning_effort
        )
        processed, items = peek_processed(prompts)
        if not processed:
            return extractor.gather(map(reader.row, reader.prepare_each(as_prompts(items), rendering, images, videos)))
        if rendering != TemplateOptions() or images is not None or videos is not None:
            raise InputError(
                "these prompts are already processed; give images, videos and prompt options to the processor"
            )
        return extractor.gather(row for inputs in items for row in split(inputs, self.network))

    def score(
        self,
        prompt: Prompt,
        candidates: Sequence[scoring.Candidate],
        *,
        images: Sequence[ImageSource] | None = None,
        videos: Sequence[VideoSource] | None = None,
        thinking: bool | None = False,
        tools: Sequence[Tool] | None = None,
        raw: bool = False,
        add_generation_prompt: bool = True,
        continue_final_message: bool | str = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        reasoning_effort: ReasoningEffort | None = None,
    ) -> Tensor:
        """fp32 [candidates]: the summed log-probability of each, a string or a list of ids, after the prompt.

        The prompt and its pictures run once. No end-of-turn token is added to a candidate.
        """
        reader = self._reader
        rendering = _rendering_to_score(
            thinking, tools, raw, add_generation_prompt, continue_final_message, chat_template_kwargs, reasoning_effort
        )
        prepared = reader.prepare(prompt, rendering, images, videos)
        group = prepared, scoring.read_candidates(candidates, prepared, reader, self.config.context_length)
        return scoring.score(self, reader, [group], 1)[0]

    def score_batch(
        self,
        prompts: Sequence[Prompt],
        candidates: Sequence[Sequence[scoring.Candidate]],
        *,
        batch_tokens: int | None = None,
        thinking: bool | None = False,
        tools: Sequence[Tool] | None = None,
        raw: bool = False,
        add_generation_prompt: bool = True,
        continue_final_message: bool | str = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        reasoning_effort: ReasoningEffort | None = None,
    ) -> list[Tensor]:
        """`score` for each prompt and its own list of candidates, packed into passes of up to `batch_tokens`."""
        reader, each_prompt = self._reader, as_prompts(prompts)
        tokens_in_a_pass = read_batch_tokens(batch_tokens, self.network, self._runtime.room, 0)
        rendering = _rendering_to_score(
            thinking, tools, raw, add_generation_prompt, continue_final_message, chat_template_kwargs, reasoning_effort
        )
        prepared = reader.prepare_each(each_prompt, rendering)
        groups = scoring.read_groups(prepared, len(each_prompt), candidates, reader, self.config.context_length)
        return scoring.score(self, reader, groups, tokens_in_a_pass)


def _rendering_to_score(
    thinking: bool | None,
    tools: Sequence[Tool] | None,
    raw: bool,
    add_generation_prompt: bool,
    continue_final_message: bool | str,
    chat_template_kwargs: Mapping[str, Any] | None,
    reasoning_effort: ReasoningEffort | None,
) -> TemplateOptions:
    """`thinking=False` and `add_generation_prompt=True` are the defaults of `score`, so they yield to the others."""
    return TemplateOptions(
        None if thinking is False else thinking,
        tools,
        raw,
        add_generation_prompt and not continue_final_message,
        continue_final_message=continue_final_message,
        chat_template_kwargs=chat_template_kwargs,
        reasoning_effort=reasoning_effort,
        default_thinking=thinking,
    )

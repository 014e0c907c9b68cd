"""Prompts to the keywords of a forward pass."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from zoo.errors import InputError
from zoo.inputs.frames import VideoSource
from zoo.inputs.image_files import ImageSource
from zoo.inputs.prompts import Prompt, PromptReader, as_prompts
from zoo.inputs.rendering import ReasoningEffort, TemplateOptions, Tool
from zoo.inputs.rows import collate


class Processor:
    """`model(**model.processor(prompts))`. It holds no weights and can be pickled, so it serves as a `collate_fn`."""

    def __init__(self, reader: PromptReader) -> None:
        self._reader = reader

    def __call__(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        images: Sequence[ImageSource] | None = None,
        videos: Sequence[VideoSource] | None = None,
        thinking: bool | None = None,
        tools: Sequence[Tool] | None = None,
        raw: bool = False,
        add_generation_prompt: bool | None = None,
        labels: bool = False,
        continue_final_message: bool | str = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        reasoning_effort: ReasoningEffort | None = None,
    ) -> dict[str, Tensor]:
        """Returns `input_ids` and `attention_mask`, padded on the right, and the pixels and grids of any media.

        `labels=True` adds `labels` for the assistant's tokens, or for every token of raw text and of ids.
        `add_generation_prompt` is on unless there are labels, or the final message is continued.
        """
        batch = as_prompts(prompts)
        if not batch:
            raise InputError("there are no prompts")
        opens_turn = not (labels or continue_final_message) if add_generation_prompt is None else add_generation_prompt
        rendering = TemplateOptions(
            thinking, tools, raw, opens_turn, labels, continue_final_message, chat_template_kwargs, reasoning_effort
        )
        prepared = self._reader.prepare_each(batch, rendering, images, videos)
        rows = [self._reader.row(prompt) for prompt in prepared]
        return collate(rows, self._reader.pad_id, self._reader.vision, self._reader.room)

    def encode(self, text: str) -> list[int]:
        """Returns the ids of `text` alone: no template, nothing added, and control tokens in it are recognised."""
        if not isinstance(text, str):
            raise InputError(f"encode takes a string, not {type(text).__name__}")
        return self._reader.require_vocabulary().encode(text)

    def decode(self, ids: Sequence[int] | Tensor, *, skip_special_tokens: bool = False) -> str:
        """Returns the text of one sequence of ids."""
        vocabulary = self._reader.require_vocabulary()
        return vocabulary.decode(self._reader.checked_ids(ids), skip_special_tokens=skip_special_tokens)

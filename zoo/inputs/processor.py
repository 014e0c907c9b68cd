"""Prompts to the keywords of a forward pass."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from torch import Tensor

from zoo.errors import InputError
from zoo.inputs.examples import is_example, prepare_example
from zoo.inputs.frames import VideoSource
from zoo.inputs.image_files import ImageSource
from zoo.inputs.prompt_forms import Prompt, as_prompts, each_in_turn
from zoo.inputs.prompts import Prepared, PromptReader
from zoo.inputs.rendering import ReasoningEffort, TemplateOptions, Tool
from zoo.inputs.rollouts import Sampled, is_episode, is_reply, prepare_episode
from zoo.inputs.rows import collate, joined


def _as_batch(prompts: Any) -> list[Any]:
    """`as_prompts` takes any list of records for one conversation."""
    batch = as_prompts(prompts)
    items = batch[0] if len(batch) == 1 and isinstance(batch[0], list) else ()
    was_wrapped = not (isinstance(prompts, (list, tuple)) and prompts and is_episode(prompts[0]))
    return list(items) if items and was_wrapped and (is_example(items[0]) or is_reply(items[0])) else batch


class Processor:
    """`model(**model.processor(prompts))`. It holds no weights and can be pickled, so it serves as a `collate_fn`."""

    def __init__(self, reader: PromptReader) -> None:
        self._reader = reader

    def __call__(
        self,
        prompts: Prompt | Mapping[str, Any] | Sequence[Prompt | Mapping[str, Any] | Sampled | Sequence[Sampled]],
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
        max_length: int | None = None,
        padding_side: Literal["right", "left"] = "right",
    ) -> dict[str, Tensor]:
        """Returns `input_ids` and `attention_mask`, padded, and the pixels and grids of any media.

        In place of a prompt may stand a data set's row, a `Reply`, or a list of the replies of one conversation.
        `max_length` cuts each sequence's end, and never within a picture.
        `labels=True` adds `labels` for the assistant's tokens, or for every token of raw text and of ids.
        `add_generation_prompt` is on unless there are labels, or the final message is continued.
        """
        batch = _as_batch(prompts)
        if not batch:
            raise InputError("there are no prompts")
        if padding_side not in ("right", "left"):
            raise InputError(f'padding_side must be "right" or "left", not {padding_side!r:.60}')
        opens_turn = not (labels or continue_final_message) if add_generation_prompt is None else add_generation_prompt
        rendering = TemplateOptions(
            thinking, tools, raw, opens_turn, labels, continue_final_message, chat_template_kwargs, reasoning_effort,
            max_length=max_length,
        )  # fmt: skip
        reader = self._reader
        prepared = each_in_turn(
            batch, lambda prompt: self._sequences(prompt, rendering, images, videos), images, videos
        )
        rows = [joined(list(map(reader.row, sequences))) for sequences in prepared]
        return collate(rows, reader.pad_id, reader.vision, reader.room, padding_side)

    def _sequences(self, prompt: Any, rendering: TemplateOptions, images: Any, videos: Any) -> list[Prepared]:
        if not (is_example(prompt) or is_reply(prompt) or is_episode(prompt)):
            return [self._reader.prepare(prompt, rendering, images, videos)]
        if images is not None or videos is not None:
            raise InputError("a row or a reply brings its own pictures, so leave out images= and videos=")
        if is_example(prompt):
            return [prepare_example(self._reader, prompt, rendering)]
        return prepare_episode(self._reader, [prompt] if is_reply(prompt) else prompt, rendering)

    def encode(self, text: str) -> list[int]:
        """Returns the ids of `text` alone: no template, nothing added, and control tokens in it are recognised."""
        if not isinstance(text, str):
            raise InputError(f"encode takes a string, not {type(text).__name__}")
        return self._reader.require_vocabulary().encode(text)

    def decode(self, ids: Sequence[int] | Tensor, *, skip_special_tokens: bool = False) -> str:
        """Returns the text of one sequence of ids."""
        vocabulary = self._reader.require_vocabulary()
        return vocabulary.decode(self._reader.checked_ids(ids), skip_special_tokens=skip_special_tokens)

"""From texts and turns to token ids, cut to a limit in each of the ways that retrieval models are served."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from zoo.errors import CheckpointError, InputError, UnsupportedError
from zoo.inputs.parts import MediaPart
from zoo.inputs.patches import Picture
from zoo.inputs.pipeline_files import Pipeline
from zoo.inputs.prompts import Prepared, PromptReader
from zoo.inputs.rendering import TemplateOptions
from zoo.inputs.warn import warn
from zoo.models.config import Config
from zoo.models.config.family import family_of
from zoo.models.positions import common_length
from zoo.retrieval.items import Part

Turn = tuple[str, Sequence[Part]]  # a role and its content

_OPEN_TURN = {"add_generation_prompt": True}


def choose_pipeline(reader: PromptReader, recipe: Any) -> Pipeline | None:
    """Returns what the checkpoint's sentence-transformers files say, or None where Qwen's own recipe applies."""
    if recipe not in (None, "qwen"):
        raise InputError(f'recipe must be "qwen" or None, not {recipe!r:.60}')
    return None if recipe else reader.require_pipeline_if_any()


class Encoder:
    """Encodes the prompts of one call. Its limit is the user's `max_length`, or else the model's `usual_length`."""

    def __init__(
        self, reader: PromptReader, config: Config, pipeline: Pipeline | None, max_length: Any, usual_length: int
    ) -> None:
        context = config.context_length
        if max_length is not None and (
            isinstance(max_length, bool)
            or not isinstance(max_length, numbers.Integral)
            or not 0 < int(max_length) <= context
        ):
            raise InputError(f"max_length must be from 1 to the model's context of {context:,}, not {max_length!r}")
        usual_length = (pipeline.max_length or context) if pipeline else usual_length
        self.limit = int(max_length or min(usual_length, context))
        self.reader = reader
        self.vocabulary = reader.require_vocabulary()
        self.has_processor = family_of(config.model_type).vision  # also if the tower was left out
        self.shared_pictures: dict[int, Picture] = {}  # by the `id` of a part that many prompts have
        self._config = config
        self._pipeline = pipeline
        self._warns_of_cuts = max_length is None
        self._before, self._after = self.vocabulary.frame()

    def text(self, text: str, reserved: int = 0) -> list[int]:
        """Returns the ids with what the tokenizer adds. `reserved` tokens of the limit are needed elsewhere."""
        ids = self.reader.encode_rendered(text)
        return [*self._before, *self._cut(ids, reserved + len(self._before) + len(self._after)), *self._after]

    def pair(self, first: str, second: str) -> list[int]:
        """Returns two texts as the tokenizer joins them. The longer is cut first."""
        before, between, after = self.vocabulary.frame_of_pair()
        texts = [self.reader.encode_rendered(text) for text in (first, second)]
        added = len(before) + len(between) + len(after)
        room = len(self._cut(texts[0] + texts[1], added))
        if room < len(texts[0]) + len(texts[1]):
            shorter = int(len(texts[1]) < len(texts[0]))
            texts[shorter] = texts[shorter][: room // 2]
            texts[1 - shorter] = texts[1 - shorter][: room - len(texts[shorter])]
        return [*before, *texts[0], *between, *texts[1], *after]

    def chat(self, turns: Sequence[Turn]) -> Prepared:
        """Returns the turns through the chat template, cut at their end.

        sentence-transformers keeps the template's ending if there are no pictures. Qwen's recipe cuts that too.
        """
        whole = self._whole_chat(turns)
        if len(whole.ids) <= self.limit:
            return whole
        kept = len(self._after) if self.has_processor else 0
        if self._pipeline and not whole.pictures:
            samples = (self._whole_chat([(role, [text]) for role, _ in turns]).ids for text in ("0", "1 2 3 4"))
            kept = common_length(*(np.array(ids[::-1]) for ids in samples))
        body, ending = whole.ids[: len(whole.ids) - kept], whole.ids[len(whole.ids) - kept :]
        return self._shortened(whole, self._cut(body, kept) + ending)

    def chat_keeping_controls(self, turns: Sequence[Turn], ending: int) -> Prepared:
        """Returns the turns with only their last ordinary tokens cut. The `ending` ones do not count in the limit."""
        whole = self._whole_chat(turns)
        body, controls = whole.ids[:-ending], self.vocabulary.control_ids
        ordinary = [index for index, token in enumerate(body) if token not in controls]
        past_context = max(0, self.limit + ending - self._config.context_length)
        dropped = set(ordinary[len(self._cut(ordinary, len(body) - len(ordinary) + past_context)) :])
        return replace(whole, ids=[token for index, token in enumerate(whole.ids) if index not in dropped])

    def require_roles(self, *roles: str) -> None:
        """Raises if the chat template leaves out the turn of one of these roles."""
        text = self._render([(role, [f"zoo-{role}"]) for role in roles])
        for role in roles:
            if f"zoo-{role}" not in text:
                raise CheckpointError(f'the chat template leaves out messages with the role "{role}"')

    def _whole_chat(self, turns: Sequence[Turn]) -> Prepared:
        media = [part for _, parts in turns for part in parts if isinstance(part, MediaPart)]
        text = self._render(turns)
        if media:
            prepared = self.reader.prepare_with_pictures(text, media, self.shared_pictures)
            if (tokens := sum(picture.tokens * picture.grid[0] for picture in prepared.pictures)) > self.limit:
                raise self._too_many_pixels(tokens)
        else:
            prepared = Prepared(self.reader.encode_rendered(text))
        # transformers' processors add the tokenizer's own tokens after the template, and its tokenizers do not.
        return replace(prepared, ids=[*self._before, *prepared.ids, *self._after]) if self.has_processor else prepared

    def _render(self, turns: Sequence[Turn]) -> str:
        options = dict((self._pipeline.template_options or {}) if self._pipeline else _OPEN_TURN)
        opens_turn = bool(options.pop("add_generation_prompt", False))
        rendering = TemplateOptions(chat_template_kwargs=options)
        messages = [{"role": role, "content": self._content(parts)} for role, parts in turns]
        variables = {name: value for name, value in options.items() if name != "chat_template"}
        return self.reader.template_for(rendering).render(messages, None, None, opens_turn, variables)

    def _content(self, parts: Sequence[Part]) -> str | list[Mapping[str, str]]:
        texts = [self.reader.as_text(part) if isinstance(part, str) else None for part in parts]
        if None not in texts and not (self._pipeline.has_text_parts if self._pipeline else True):
            return "".join(map(str, texts))
        return [
            {"type": part.noun} if isinstance(part, MediaPart) else {"type": "text", "text": str(text)}
            for part, text in zip(parts, texts, strict=True)
        ]

    def _cut(self, ids: list[int], reserved: int) -> list[int]:
        room = self.limit - reserved
        if len(ids) <= room:
            return ids
        if room < 1:
            raise InputError(
                f"the limit of {self.limit:,} tokens leaves none for the text, as {reserved:,} others cannot be cut; "
                "raise max_length"
            )
        if self.reader.truncates_left:
            raise UnsupportedError(
                f"an input is longer than {self.limit:,} tokens, and truncation_side in tokenizer_config.json is "
                '"left", which zoo does not implement; shorten the input'
            )
        if self._warns_of_cuts:
            warn(f"inputs are cut to this model's usual limit of {self.limit:,} tokens; max_length sets another")
        return ids[:room]

    def _shortened(self, whole: Prepared, ids: list[int]) -> Prepared:
        placeholders = self.reader.vision.placeholders if self.reader.vision else ()
        before, after = (sum(token in placeholders for token in tokens) for tokens in (whole.ids, ids))
        if after < before:
            raise self._too_many_pixels(before)
        return replace(whole, ids=ids)

    def _too_many_pixels(self, tokens: int) -> InputError:
        return InputError(
            f"its images and videos take {tokens:,} tokens or more, and would be cut by the limit of {self.limit:,}; "
            "raise max_length, or give them max_pixels or fewer frames"
        )

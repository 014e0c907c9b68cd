"""One prompt to its token ids and pictures."""

import contextlib
import numbers
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from zoo.errors import CheckpointError, InputError, PromptTooLongError, UnsupportedError
from zoo.fields import Folder, has_tokenizer
from zoo.inputs import placeholders, records, unread_keys
from zoo.inputs.control_tokens import ControlTokens
from zoo.inputs.conversation import Conversation
from zoo.inputs.labels import TurnMarks, trained_turns
from zoo.inputs.messages import normalise
from zoo.inputs.parts import MediaPart, read_parts
from zoo.inputs.patches import Picture
from zoo.inputs.pictures import MediaLimits, PictureReader
from zoo.inputs.pipeline_files import Pipeline
from zoo.inputs.prompt_forms import each_in_turn, media_parts, with_media
from zoo.inputs.rendering import TemplateOptions
from zoo.inputs.rows import IGNORED, Row
from zoo.inputs.template import ChatTemplate, read_templates
from zoo.inputs.tokenizer_files import TokenizerFiles
from zoo.inputs.vocabulary import Vocabulary
from zoo.inputs.warn import warn
from zoo.memory.room import UNLIMITED, Room
from zoo.models.config import Config

_TOKENISING_BYTES = 400  # For each character: the library keeps offsets and a string for every token.
_VISION_START, _VISION_END = "<|vision_start|>", "<|vision_end|>"


@dataclass(frozen=True)
class Prepared:
    """One prompt, with as many image and video tokens as its pictures need."""

    ids: list[int]
    pictures: Sequence[Picture] = ()
    labels: list[int] | None = None
    media: Sequence[MediaPart] = field(default=(), kw_only=True)  # that the pictures came from
    # How the reply is read:
    tools: Sequence[Mapping[str, Any]] = ()  # the tools whose calls are parsed out of the reply
    thinking: bool = False  # whether the model was asked to think
    xml_calls: bool = False  # whether the template writes calls as XML, and not as JSON
    verbatim: bool = False  # whether thinking stays in the reply's text
    continued: str = ""  # the text of the last message, if the reply continues it


class PromptReader:
    """A checkpoint's tokenizer, chat template and pixel settings, any of which it may lack."""

    def __init__(
        self, config: Config, folder: Folder | None, max_pixels: int | None = None, room: Room = UNLIMITED
    ) -> None:
        self._config = config
        self.context_length = config.context_length
        self.vision = config.vision
        self.room = room
        self.pictures = PictureReader(config, folder, max_pixels, room)
        self.vocabulary: Vocabulary | None = None
        self.templates: dict[str, ChatTemplate] = {}
        self.media_limits = MediaLimits()
        self.named_tokens: Mapping[str, str] = {}  # by their roles, such as "eos_token"
        self.eos_ids: tuple[int, ...] = ()
        self.pad_id = 0
        self.truncates_left = False
        self._pipeline: Pipeline | CheckpointError | UnsupportedError | None = None
        if folder and has_tokenizer(folder):
            self._read_tokenizer(folder)

    def _read_tokenizer(self, folder: Folder) -> None:
        files = TokenizerFiles.read(folder, self._config.model_type)
        self.vocabulary = Vocabulary(files.source, files.path)
        self.named_tokens = files.named_tokens
        self.templates = read_templates(folder, files.settings, files.named_tokens)
        ids = {role: self.vocabulary.id_of(token) for role, token in files.named_tokens.items()}
        known = {role: token for role, token in ids.items() if token is not None and token < self._config.vocab_size}
        self.eos_ids = (known["eos_token"],) if "eos_token" in known else ()
        self.pad_id = known.get("pad_token", 0)
        reserved = [known[role] for role in ("bos_token", "eos_token") if role in known]
        reserved += self.vision.placeholders if self.vision else ()
        self._control = ControlTokens(self.vocabulary, list(self.templates.values()), files.settings, reserved)
        self.truncates_left = files.settings.values.get("truncation_side") == "left"
        try:
            self._pipeline = Pipeline.read(folder, self._config._fields, files.settings)
        except (CheckpointError, UnsupportedError) as error:  # Only `embed` and `rerank` need these files.
            self._pipeline = type(error)(str(error))

    def require_pipeline_if_any(self) -> Pipeline | None:
        """Returns what the checkpoint's sentence-transformers files say. Raises if zoo cannot follow them."""
        if isinstance(self._pipeline, Exception):
            raise type(self._pipeline)(str(self._pipeline))
        return self._pipeline

    def as_text(self, text: str) -> str:
        """Guards a user's text, so that `encode_rendered` finds no control tokens in it."""
        return self._control.as_text(text)

    @property
    def template(self) -> ChatTemplate | None:
        return self.templates.get("default")

    def template_for(self, rendering: TemplateOptions) -> ChatTemplate:
        """Returns the named template, or as in transformers "tool_use" if there are tools, and otherwise "default"."""
        self.require_vocabulary()
        if not self.templates:
            raise InputError("this checkpoint has no chat template; pass raw=True to continue plain text")
        name = (rendering.chat_template_kwargs or {}).get("chat_template")
        if name is None:
            name = "tool_use" if rendering.tools is not None and "tool_use" in self.templates else "default"
        if not isinstance(name, str) or name not in self.templates:
            raise InputError(
                f"this checkpoint has no chat template called {name!r:.60}; "
                f'name one of {", ".join(self.templates)} as "chat_template" in chat_template_kwargs'
            )
        return self.templates[name]

    def prepare(self, prompt: Any, rendering: TemplateOptions, images: Any = None, videos: Any = None) -> Prepared:
        if isinstance(prompt, (Tensor, np.ndarray)):
            prompt = prompt.tolist()
        if not isinstance(prompt, Sequence) or isinstance(prompt, (bytes, bytearray)):
            raise InputError(f"a prompt is a string, a list of messages or a list of ids, not {type(prompt).__name__}")
        is_ids = bool(prompt) and not isinstance(prompt, str) and not records.is_record(prompt[0])
        if not is_ids and (parts := media_parts(images, videos)):
            prompt = with_media(prompt, parts)
        if not prompt:
            raise InputError("the prompt is empty; give some text or an image")

        if is_ids:
            prepared = self.prepare_ids(self.checked_ids(prompt), images, videos)
            prepared = replace(prepared, thinking=_thinks_without_template(rendering))
        elif not rendering.raw:
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            prepared = self.prepare_chat(messages, rendering)
        elif isinstance(prompt, str) and not _thinks_without_template(rendering) and not rendering.tools:
            with self._hold_tokenising_memory(prompt):
                prepared = Prepared(self.require_vocabulary().encode(prompt, add_special_tokens=True))
        else:
            raise InputError("raw=True takes a string; messages, images, tools and thinking need the chat template")
        return self.finished(prepared, rendering)

    def prepare_ids(self, ids: list[int], images: Any, videos: Any, labels: list[int] | None = None) -> Prepared:
        parts = [part for part in read_parts(media_parts(images, videos), "the prompt") if isinstance(part, MediaPart)]
        if self.vision:  # They go in the order in which the ids first have each kind.
            image, video = self.vision.placeholders
            if next((token for token in ids if token in (image, video)), None) == video:
                parts.sort(key=lambda part: part.noun != "video")
        return self.with_pictures(ids, parts, labels)

    def with_pictures(self, ids: list[int], parts: Sequence[MediaPart], labels: list[int] | None) -> Prepared:
        """Reads the media for ids that have their placeholders already."""
        if not parts:
            return Prepared(ids, labels=labels)
        vision = self.pictures.require_patcher(parts[0].noun).vision
        pictures: list[Picture] = []
        for part in parts:
            pictures.append(self.read_picture(part, pictures))
        repeats = placeholders.repeats(ids, pictures, vision.placeholders)
        ids = np.repeat(ids, repeats).tolist()
        labels = np.where(
            np.isin(ids, vision.placeholders), IGNORED, np.repeat(labels, repeats) if labels else ids
        ).tolist()
        return Prepared(ids, pictures, labels, media=parts)

    def read_picture(self, part: MediaPart, earlier: Sequence[Picture]) -> Picture:
        with self.room.on_host.hold():
            pixels_left = self.media_limits.pixels - sum(picture.pixels[:, 0].numel() for picture in earlier)
            return self.pictures.read(part, self.media_limits, pixels_left)

    def _truncated(self, prepared: Prepared, length: int) -> Prepared:
        """Cuts the end off. A picture that would be cut goes whole, with all that follows it."""
        count = 0
        if self.vision and prepared.pictures:
            opening = self.vocabulary.id_of(_VISION_START) if self.vocabulary else None
            marks = self.vision.placeholders
            length, count = placeholders.whole_within(prepared.ids, prepared.pictures, marks, length, opening)
        if not length:
            raise InputError("the prompt begins with a picture that has more tokens than max_length; lower max_pixels")
        labels = prepared.labels and prepared.labels[:length]
        if labels and set(labels) == {IGNORED}:
            warn("max_length leaves a row with no token to train on")
        cut = replace(prepared, ids=prepared.ids[:length], labels=labels)
        return replace(cut, pictures=prepared.pictures[:count], media=prepared.media[:count])

    def finished(self, prepared: Prepared, rendering: TemplateOptions) -> Prepared:
        """Applies the options that do not depend on the form of the prompt, and checks it."""
        if rendering.max_length and len(prepared.ids) > rendering.max_length:
            prepared = self._truncated(prepared, rendering.max_length)
        labels = (prepared.labels or prepared.ids) if rendering.labels else None
        xml_calls = bool(rendering.tools and self.templates) and self.template_for(rendering).writes_xml_calls
        return replace(self.checked(prepared), labels=labels, tools=rendering.tools or (), xml_calls=xml_calls)

    def checked(self, prepared: Prepared) -> Prepared:
        """Returns the prompt if the model can read it, and raises otherwise."""
        if len(prepared.ids) > self.context_length:
            raise PromptTooLongError(
                f"the prompt reaches {len(prepared.ids):,} tokens, and the model's context holds "
                f"{self.context_length:,}; shorten it{' or lower max_pixels' if prepared.pictures else ''}"
            )
        if not prepared.ids:
            raise InputError("the prompt is empty: it renders to no tokens")
        if max(prepared.ids) >= self._config.vocab_size:
            raise CheckpointError(
                f"the tokenizer gave id {max(prepared.ids)}, which the model lacks; is it this model's?"
            )
        if self.vision and not prepared.pictures and set(self.vision.placeholders) & set(prepared.ids):
            raise InputError("the prompt has image tokens and no image or video; put it in a message's content")
        return prepared

    def prepare_chat(self, messages: Sequence[Any], rendering: TemplateOptions) -> Prepared:
        template = self.template_for(rendering)
        normalised, parts = normalise(messages)
        if parts:
            self.pictures.require_patcher(parts[0].noun)
        unread_keys.check_messages(normalised, template, rendering.labels)
        unread_keys.check_variables(rendering.variables, template)
        trained = trained_turns(normalised) if rendering.labels else None
        conversation = Conversation(
            list(map(self._control.in_message, normalised)),
            self._control.as_text(rendering.tools),
            rendering.thinks(template.can_think),
            rendering.add_generation_prompt,
            rendering.continued_key,
            {
                name: value if name in template.tokens else self._control.as_text(records.to_plain_deep(value))
                for name, value in rendering.variables.items()
            },
        )
        text = conversation.render(template)
        will_be_cut = rendering.max_length is not None
        if parts:
            prepared = self.prepare_with_pictures(text, parts, past_the_context=will_be_cut)
        else:
            prepared = Prepared(self.encode_rendered(text))
        if rendering.continued_key:
            content = normalised[-1][rendering.continued_key]
            return replace(prepared, continued=content if isinstance(content, str) else content[-1]["text"])
        prepared = replace(prepared, thinking=bool(conversation.thinking))
        if trained is None or (len(prepared.ids) > self.context_length and not will_be_cut):
            return prepared
        labels = TurnMarks.from_template(template, conversation, self.require_vocabulary()).labels(
            prepared.ids, trained
        )
        return replace(prepared, labels=labels)

    def _hold_tokenising_memory(self, text: str) -> contextlib.AbstractContextManager[None]:
        return self.room.on_host.hold(len(text) * _TOKENISING_BYTES, f"tokenising {len(text):,} characters")

    def encode_rendered(self, rendered: str) -> list[int]:
        with self._hold_tokenising_memory(rendered):
            return self.require_vocabulary().encode_rendered(rendered)

    def prepare_with_pictures(
        self, text: str, parts: Sequence[MediaPart], decoded: Mapping[int, Picture] = {}, past_the_context: bool = False
    ) -> Prepared:
        """Reads the media and expands their placeholders. Timestamps go in as text, to merge with the text before.

        `decoded` has the pictures of parts that were read before, by the `id` of the part.
        """
        vocabulary = self.require_vocabulary()
        vision = self.pictures.require_patcher("image").vision
        image, video = (vocabulary.decode([index], skip_special_tokens=False) for index in vision.placeholders)
        marks = [image, f"{_VISION_START}{video}{_VISION_END}", video]
        first, *rest = re.split(f"({'|'.join(map(re.escape, marks))})", text)
        if [mark == image for mark in rest[::2]] != [part.noun == "image" for part in parts]:
            raise CheckpointError(
                f"the chat template marked {len(rest) // 2} places for {len(parts)} images and videos"
            )
        pieces = [first]
        pictures: list[Picture] = []
        token_counts: list[int] = []  # for each placeholder
        for part, after in zip(parts, rest[1::2], strict=True):
            picture = decoded.get(id(part)) or self.read_picture(part, pictures)
            groups = "".join(f"<{time:.1f} seconds>{marks[1]}" for time in picture.times)
            pieces += groups or image, after
            pictures.append(picture)
            token_counts += [picture.tokens] * picture.grid[0]
            if sum(token_counts) > self.context_length and not past_the_context:
                break  # The prompt will be refused: decode no more for it.
        counts = iter(token_counts)
        ids = []
        for token in self.encode_rendered("".join(pieces)):
            ids += [token] * (next(counts) if token in vision.placeholders else 1)
        return Prepared(ids, pictures, media=parts)

    def row(self, prepared: Prepared) -> Row:
        labels = None if prepared.labels is None else torch.tensor(prepared.labels, device="cpu")
        media = [self.pictures.patches(picture) for picture in prepared.pictures]
        return Row(torch.tensor(prepared.ids, device="cpu"), media, labels)

    def prepare_each(
        self, prompts: Sequence[Any], rendering: TemplateOptions, images: Any = None, videos: Any = None
    ) -> Iterator[Prepared]:
        return each_in_turn(prompts, lambda prompt: self.prepare(prompt, rendering, images, videos), images, videos)

    def checked_ids(self, ids: Any) -> list[int]:
        items = ids.tolist() if isinstance(ids, (Tensor, np.ndarray)) else ids
        items = list(items) if hasattr(items, "__iter__") else [items]
        for token in items:
            if isinstance(token, bool) or not isinstance(token, numbers.Integral):
                raise InputError(
                    f"expected one list of token ids and found {token!r:.60}; for several prompts, use generate_batch"
                )
            if not 0 <= int(token) < self._config.vocab_size:
                raise InputError(f"token id {token} is out of range: ids run from 0 to {self._config.vocab_size - 1}")
        return [int(token) for token in items]

    def require_vocabulary(self) -> Vocabulary:
        if self.vocabulary is None:
            raise InputError(
                "this model has no tokenizer.json, nor vocab.json with merges.txt, so it takes token ids and no text; "
                "transformers' save_pretrained writes the first from any other form, such as tokenizer.model"
            )
        return self.vocabulary


def _thinks_without_template(rendering: TemplateOptions) -> bool:
    """Whether thinking is asked for with ids or raw text. Template variables are refused, since none would apply."""
    if names := rendering.variables.keys() - {"reasoning_effort"}:
        raise InputError(f"chat_template_kwargs has {names.pop()!r:.60}, and ids and raw text pass through no template")
    return bool(rendering.thinks(can_think=False))

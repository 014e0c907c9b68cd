"""One prompt to its token ids and pictures."""

import logging
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from torch import Tensor

from zoo.errors import CheckpointError, InputError
from zoo.fields import Fields
from zoo.inputs.image_files import ImageSource, describe, read_image
from zoo.inputs.messages import ImagePart, Message, normalise
from zoo.inputs.patches import Patcher, Picture
from zoo.inputs.template import ChatTemplate, named_tokens
from zoo.inputs.vocabulary import Vocabulary
from zoo.models.config import Config

Prompt: TypeAlias = str | Sequence[Message] | Sequence[int]

_SLOW_TOKENS = 2000  # A full-HD frame. The tower's attention grows with the square of this.
_logger = logging.getLogger("zoo")


@dataclass(frozen=True)
class Rendering:
    """How a prompt becomes text."""

    thinking: bool | None = None
    tools: Sequence[Mapping[str, Any]] | None = None
    raw: bool = False
    add_generation_prompt: bool = True

    def __post_init__(self) -> None:
        for name in ("thinking", "raw", "add_generation_prompt"):
            if getattr(self, name) not in (True, False, None):
                raise InputError(f"{name} must be True or False, not {getattr(self, name)!r}")
        tools = self.tools or ()
        if not isinstance(tools, Sequence) or not all(isinstance(tool, Mapping) for tool in tools):
            raise InputError("tools must be a list of JSON schemas, each a mapping")


@dataclass(frozen=True)
class Prepared:
    """One prompt, with as many image tokens as its pictures need."""

    ids: list[int]
    pictures: Sequence[Picture] = ()


def as_prompts(prompts: Prompt | Sequence[Prompt]) -> list[Any]:
    """A list of prompts, from that or from a single one."""
    items: Any = prompts.tolist() if isinstance(prompts, (Tensor, np.ndarray)) else prompts
    if isinstance(items, (str, Mapping)) or not hasattr(items, "__iter__"):
        return [items]
    items = list(items)
    return [items] if items and isinstance(items[0], (Mapping, numbers.Integral)) else items


class PromptReader:
    """A checkpoint's tokenizer, chat template and image settings, any of which it may lack."""

    def __init__(self, config: Config, folder: Path | None, max_pixels: int | None = None) -> None:
        self._config, self._max_pixels, self._hinted = config, max_pixels, False
        self._patcher: Patcher | None = None
        if config.vision:
            self._patcher = Patcher.read(folder, config.vision) if folder else Patcher(config.vision)
        if max_pixels is not None:
            self.require_patcher().check_budget(max_pixels)

        self.vocabulary: Vocabulary | None = None
        self._template: ChatTemplate | None = None
        self.eos_ids: tuple[int, ...] = ()
        self.pad_id = 0
        if folder and (folder / "tokenizer.json").exists():
            settings = Fields.read(folder / "tokenizer_config.json", optional=True)
            self.vocabulary = Vocabulary(folder / "tokenizer.json")
            self._template = ChatTemplate.read(folder, settings)
            eos_id, pad_id = (
                self.vocabulary.id_of(named_tokens(settings).get(key)) for key in ("eos_token", "pad_token")
            )
            self.eos_ids, self.pad_id = () if eos_id is None else (eos_id,), pad_id or 0

    def prepare(self, prompt: Any, rendering: Rendering, images: Any = None) -> Prepared:
        if isinstance(prompt, (Tensor, np.ndarray)):
            prompt = prompt.tolist()
        if not isinstance(prompt, Sequence) or isinstance(prompt, (bytes, bytearray)):
            raise InputError(f"a prompt is a string, a list of messages or a list of ids, not {type(prompt).__name__}")
        if images is not None and (images := images if isinstance(images, (list, tuple)) else [images]):
            prompt = _with_images(prompt, images)
        if not prompt:
            raise InputError("the prompt is empty; give some text or an image")

        if not isinstance(prompt, str) and not isinstance(prompt[0], Mapping):
            prepared = Prepared(self.checked_ids(prompt))
        elif not rendering.raw:
            prepared = self._chat(
                [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt, rendering
            )
        elif isinstance(prompt, str) and rendering.thinking is None and not rendering.tools:
            prepared = Prepared(self.require_vocabulary().encode(prompt, add_special_tokens=True))
        else:
            raise InputError("raw=True takes a string; messages, images, tools and thinking need the chat template")

        if len(prepared.ids) > self._config.context_length:
            raise InputError(
                f"the prompt reaches {len(prepared.ids):,} tokens, and the model's context holds "
                f"{self._config.context_length:,}; shorten it{' or lower max_pixels' if prepared.pictures else ''}"
            )
        if not prepared.ids:
            raise InputError("the prompt is empty: it renders to no tokens")
        if max(prepared.ids) >= self._config.vocab_size:
            raise CheckpointError(
                f"the tokenizer gave id {max(prepared.ids)}, which the model lacks; is it this model's?"
            )
        vision = self._config.vision
        if vision and not prepared.pictures and vision.image_token_id in prepared.ids:
            raise InputError("the prompt has image tokens and no image; put the image in a message's content")
        return prepared

    def _chat(self, messages: Sequence[Message], rendering: Rendering) -> Prepared:
        vocabulary = self.require_vocabulary()
        if self._template is None:
            raise InputError("this checkpoint has no chat template; pass raw=True to continue plain text")
        plain, parts = normalise(messages)
        if parts:
            self.require_patcher()
        text = self._template.render(
            vocabulary.as_text(plain),
            vocabulary.as_text(rendering.tools),
            rendering.thinking,
            rendering.add_generation_prompt,
        )
        ids = vocabulary.encode_rendered(text)
        if not parts:
            return Prepared(ids)

        placeholder = self.require_patcher().vision.image_token_id
        if ids.count(placeholder) != len(parts):
            raise CheckpointError(f"the chat template marked {ids.count(placeholder)} places for {len(parts)} images")
        pictures: list[Picture] = []
        expanded = []
        for token in ids:
            if token == placeholder:
                pictures.append(self._picture(parts[len(pictures)]))
                expanded += [token] * pictures[-1].tokens
                if len(expanded) > self._config.context_length:
                    break  # The prompt will be refused: decode no more pictures for it.
            else:
                expanded.append(token)
        return Prepared(expanded, pictures)

    def _picture(self, part: ImagePart) -> Picture:
        patcher = self.require_patcher()
        chosen = self._max_pixels if part.max_pixels is None else part.max_pixels
        budget = patcher.max_pixels if chosen is None else patcher.check_budget(chosen)
        picture = patcher.resize(read_image(part.source), budget)
        if chosen is None and picture.tokens > _SLOW_TOKENS and not self._hinted:
            self._hinted = True
            _logger.warning(
                f"{describe(part.source)} becomes {picture.tokens:,} tokens, which is slow; "
                f"max_pixels={1000 * patcher.token_side**2} (--max-pixels) would keep it within 1,000"
            )
        return picture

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
            raise InputError("this model has no tokenizer.json, so it takes token ids and no text")
        return self.vocabulary

    def require_patcher(self) -> Patcher:
        if self._patcher is None:
            raise InputError("this model reads only text; for images load one with a vision tower, such as Qwen3-VL-2B")
        return self._patcher


def _with_images(prompt: Sequence[Any], images: Sequence[ImageSource]) -> list[Message]:
    turn = {"role": "user", "content": prompt} if isinstance(prompt, str) else prompt[0] if len(prompt) == 1 else None
    if not (isinstance(turn, Mapping) and turn.get("role") == "user" and isinstance(turn.get("content"), str)):
        raise InputError(
            "images= goes with one turn of text; in a conversation, put each image in its message's content"
        )
    return [{**turn, "content": [*({"type": "image", "image": image} for image in images), turn["content"]]}]

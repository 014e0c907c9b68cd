"""What both sides are given, and what is kept of their answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from zoo.errors import InputError
from zoo.inputs.prompts import PromptReader
from zoo.models.config import Config

KEPT_LOGITS = 256  # the last tokens of each prompt; a token's logits take up to 1 MB

_TEXTS = (
    "A ferry leaves the harbour at 9:40 and needs 85 minutes to cross. The bus on the far side runs on the hour and "
    "the half hour. Which bus can a passenger catch, and how long is the wait? Answer in English, puis en français, "
    "然后用中文。",
    "Why does this never return?\n\ndef halve(n):\n    while n != 1:\n        n = n / 2\n    return n\n\nhalve(12)",
)
_QUESTION = "Describe the colours and shapes that you see."
_RANDOM_TOKENS = 96  # More than one chunk of the delta rule.


@dataclass(frozen=True)
class Sample:
    prompt: str | list[int] | list[dict[str, Any]]  # plain text, ids or messages
    images: Sequence[Image.Image] = ()


@dataclass(frozen=True)
class Trace:
    """One sample's pass, on the CPU."""

    layers: Mapping[str, Tensor]  # [T, H] each, or [T, streams * H], in the order in which they are computed
    logits: Tensor  # [up to KEPT_LOGITS, vocabulary]


def choose(config: Config, reader: PromptReader, texts: Sequence[str], images: Sequence[Image.Image]) -> list[Sample]:
    """Returns the user's prompts, the first with the images, or else built-in ones that reach all of the model."""
    has_template = reader.template is not None
    if images and not has_template:
        raise InputError("--image needs a tokenizer with a chat template, and this checkpoint has none")
    if reader.vocabulary is None:
        if texts:
            raise InputError("this checkpoint has no tokenizer.json; leave out --prompt to compare on random ids")
        drawn = torch.randperm(config.vocab_size, generator=torch.Generator().manual_seed(0)).tolist()
        placeholders = config.vision.placeholders if config.vision else ()
        return [Sample([token for token in drawn if token not in placeholders][:_RANDOM_TOKENS])]
    if not has_template:
        return [Sample(text) for text in texts or _TEXTS]
    if texts or images:
        first, *rest = texts or [_QUESTION]
        return [_turn(first, images), *map(_turn, rest)]
    return [*map(_turn, _TEXTS), *([_turn(_QUESTION, [_test_image(config)])] if config.vision else [])]


def _turn(text: str, images: Sequence[Image.Image] = ()) -> Sample:
    parts = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": text}]
    return Sample([{"role": "user", "content": parts if images else text}], images)


def _test_image(config: Config) -> Image.Image:
    """Draws rings over two gradients: no symmetry hides a swapped axis, and its size makes both sides scale it."""
    assert config.vision is not None
    side = config.vision.patch_size * config.vision.spatial_merge_size
    y, x = np.meshgrid(np.linspace(0, 1, 7 * side + 3), np.linspace(0, 1, 10 * side - 3), indexing="ij")
    rings = (1 + np.cos(40 * np.hypot(x - 0.3, y - 0.6))) / 2
    return Image.fromarray((255 * np.stack([x, rings, y], axis=-1)).astype(np.uint8))

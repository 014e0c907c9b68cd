"""Replies as rows to train on. Each sampled token is labelled after exactly the tokens that it was sampled after."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol

import torch

from zoo.errors import InputError
from zoo.inputs.parts import MediaPart
from zoo.inputs.prompts import Prepared, PromptReader
from zoo.inputs.rendering import TemplateOptions
from zoo.inputs.rows import IGNORED


class Sampled(Protocol):
    """What is needed of a `Reply`."""

    @property
    def prompt_token_ids(self) -> Sequence[int]: ...

    @property
    def tokens(self) -> list[int]: ...

    @property
    def _media(self) -> Sequence[MediaPart]: ...


def is_reply(value: Any) -> bool:
    return hasattr(value, "prompt_token_ids") and hasattr(value, "_media")


def is_episode(value: Any) -> bool:
    """Whether this is a list of the replies of one conversation."""
    return isinstance(value, (list, tuple)) and bool(value) and all(map(is_reply, value))


def prepare_episode(reader: PromptReader, replies: Sequence[Sampled], rendering: TemplateOptions) -> list[Prepared]:
    """Returns one sequence, and a further one for each turn whose prompt does not begin with all that came before.

    That happens where a template drops earlier thinking, where a reply's text has other tokens than were sampled, or
    where an earlier picture was replaced.
    """
    sequences: list[Prepared] = []
    for reply in replies:
        if not reply.prompt_token_ids:
            raise InputError("this reply has no prompt_token_ids, so it cannot be trained on")
        if reader.vision and not set(reader.vision.placeholders).isdisjoint(reply.tokens):
            raise InputError(
                f"a reply has an image or video token; ban {list(reader.vision.placeholders)} by logit_bias"
            )
        prompt, labels = list(reply.prompt_token_ids), list[int]()
        if sequences and _continues(reader, sequences[-1], prompt, reply._media):
            labels = sequences.pop().labels or []
        labels += [IGNORED] * (len(prompt) - len(labels)) + reply.tokens
        sequences.append(Prepared(prompt + reply.tokens, labels=labels, media=reply._media))
    # The last token of a reply that fills the context is past it.
    rendering = dataclasses.replace(rendering, max_length=rendering.max_length or reader.context_length)
    return [reader.finished(reader.with_pictures(x.ids, x.media, x.labels), rendering) for x in sequences]


def _continues(reader: PromptReader, earlier: Prepared, prompt: list[int], media: Sequence[MediaPart]) -> bool:
    if prompt[: len(earlier.ids)] != earlier.ids:
        return False
    return all(_show_the_same(reader, first, second) for first, second in zip(earlier.media, media, strict=False))


def _show_the_same(reader: PromptReader, first: MediaPart, second: MediaPart) -> bool:
    if first.source is second.source and first.sizing == second.sizing:
        return True
    return torch.equal(reader.read_picture(first, ()).pixels, reader.read_picture(second, ()).pixels)

"""The forms in which callers give prompts: one or several, with `images=` and `videos=` beside them."""

import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
from torch import Tensor

from zoo.errors import InputError
from zoo.inputs import records
from zoo.inputs.messages import Message
from zoo.inputs.video_metadata import is_pair

Prompt: TypeAlias = str | Sequence[Message] | Sequence[int]
Result = TypeVar("Result")


def as_prompts(prompts: Prompt | Sequence[Prompt]) -> list[Any]:
    """Returns a list of prompts, from either a list or a single prompt."""
    items: Any = prompts.tolist() if isinstance(prompts, (Tensor, np.ndarray)) else prompts
    if isinstance(items, (str, Mapping)) or not hasattr(items, "__iter__"):
        return [items]
    items = list(items)
    is_single = items and (isinstance(items[0], numbers.Integral) or records.is_record(items[0]))
    return [items] if is_single else items


def each_in_turn(
    prompts: Sequence[Any], prepare: Callable[[Any], Result], images: Any, videos: Any
) -> Iterator[Result]:
    """Yields the prepared prompts one at a time. If there are several, an error names the one at fault."""
    if len(prompts) > 1 and (images is not None or videos is not None):
        raise InputError("images= and videos= go with a single prompt; in a batch, put each in its message's content")
    for index, prompt in enumerate(prompts):
        try:
            yield prepare(prompt)
        except InputError as error:
            if len(prompts) == 1:
                raise
            raise type(error)(f"prompt {index}: {error}") from error


def media_parts(images: Any, videos: Any) -> list[dict[str, Any]]:
    """Turns `images=` and `videos=` into content parts. A video may already be one, so that it can carry options."""
    parts = [{"type": "image", "image": image} for image in as_list(images)]
    for video in [videos] if is_pair(videos) else as_list(videos):
        parts.append({"type": "video", **(video if isinstance(video, Mapping) else {"video": video})})
    return parts


def with_system_message(system: Any, prompt: Any, images: Any, videos: Any) -> list[Any]:
    """Returns a text or a conversation as messages with their media. One that has a system message keeps its own."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not (isinstance(messages, list) and messages and isinstance(messages[0], Mapping)):
        raise InputError("a system message goes with a text or a list of messages")
    if parts := media_parts(images, videos):
        messages = with_media(messages, parts)
    has_one = messages[0].get("role") in ("system", "developer")
    return messages if has_one else [{"role": "system", "content": system}, *messages]


def as_list(media: Any) -> Sequence[Any]:
    if media is None:
        return []
    return media if isinstance(media, (list, tuple)) else [media]


def with_media(prompt: Sequence[Any], parts: Sequence[Message]) -> list[Message]:
    turn = {"role": "user", "content": prompt} if isinstance(prompt, str) else prompt[0] if len(prompt) == 1 else None
    turn = records.to_plain(turn)
    if not (isinstance(turn, Mapping) and turn.get("role") == "user" and isinstance(turn.get("content"), str)):
        raise InputError(
            "images= and videos= go with one turn of text; in a conversation, put each in its message's content"
        )
    return [{**turn, "content": [*parts, turn["content"]]}]

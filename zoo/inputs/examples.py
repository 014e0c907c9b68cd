"""The rows of data sets, as TRL and its like write them, brought into the form of a prompt."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from zoo.errors import InputError
from zoo.inputs import records
from zoo.inputs.parts import SOURCE_KEYS
from zoo.inputs.prompt_forms import as_list
from zoo.inputs.prompts import Prepared, PromptReader
from zoo.inputs.rendering import TemplateOptions
from zoo.inputs.rows import IGNORED
from zoo.inputs.warn import warn
from zoo.models.positions import common_length

# The first of these that a row has is taken, with the columns that go with it.
_CONTENTS = {
    "input_ids": ("labels", "attention_mask", "completion_mask"),
    "messages": ("tools", "chat_template_kwargs"),
    "prompt": ("completion", "tools", "chat_template_kwargs"),
    "text": (),
}
_MEDIA_COLUMNS = ("images", "image", "videos", "video")
_AXES_OF_A_STACK = {"image": 4, "video": 5}


def is_example(value: Any) -> bool:
    """Whether this is a row of a data set, and not a message."""
    contents = value.keys() & _CONTENTS if isinstance(value, Mapping) else None
    return bool(contents) and ("role" not in value or ("content" not in value and contents != {"text"}))


def prepare_example(reader: PromptReader, example: Mapping[str, Any], rendering: TemplateOptions) -> Prepared:
    row = {key: records.to_plain(value) for key, value in records.without_nulls(example).items()}
    if (key := next((key for key in _CONTENTS if key in row), None)) is None:
        raise InputError(f"a row needs one of {', '.join(_CONTENTS)}, and this has only nulls there")
    if unread := sorted(map(str, row.keys() - {key, *_CONTENTS[key], *_MEDIA_COLUMNS})):
        warn(f"in a row with {key}, the processor does not read the columns {', '.join(unread)}")
    if key == "prompt" and rendering.labels and "completion" in example.keys() - row.keys():
        raise InputError("a row's completion is null, so it has nothing to train on")
    media = {noun: [*_unstacked(row.get(f"{noun}s"), noun), *as_list(row.get(noun))] for noun in ("image", "video")}
    if "tools" in _CONTENTS[key]:
        rendering = _with_own_options(rendering, row)
    if key == "input_ids":
        return _from_ids(reader, row, rendering, media)
    if key == "text" or (key == "prompt" and rendering.raw):
        return _from_text(reader, row[key], row.get("completion") if key == "prompt" else None, rendering, media)
    messages = _as_messages(row[key], "user")
    if key == "prompt" and "completion" in row:
        untrained = [{**x, "loss": False} if x.get("role") == "assistant" else x for x in messages]
        messages = [*untrained, *_as_messages(row["completion"], "assistant")]
    for noun, sources in media.items():
        messages = _with_sources(messages, noun, sources)
    return reader.prepare(messages, rendering)


def _unstacked(sources: Any, noun: str) -> Sequence[Any]:
    """A data set in torch's or numpy's format stacks a row's pictures if they have one size."""
    is_empty_array = getattr(sources, "shape", None) == (0,)
    return (
        list(sources) if is_empty_array or getattr(sources, "ndim", 0) == _AXES_OF_A_STACK[noun] else as_list(sources)
    )


def _with_own_options(rendering: TemplateOptions, row: Mapping[str, Any]) -> TemplateOptions:
    """Data sets keep tools as JSON text, since their schemas fit no column."""
    tools = row.get("tools")
    try:
        tools = json.loads(tools or "null") if isinstance(tools, str) else tools
    except ValueError as error:
        raise InputError(f'the "tools" of a row are text that is not JSON: {error}') from error
    variables = row.get("chat_template_kwargs", {})
    if isinstance(variables, Mapping):
        variables = {**(rendering.chat_template_kwargs or {}), **records.without_nulls(variables)}
    return dataclasses.replace(rendering, tools=tools or rendering.tools, chat_template_kwargs=variables or None)


def _from_ids(
    reader: PromptReader, row: Mapping[str, Any], rendering: TemplateOptions, media: Mapping[str, Sequence[Any]]
) -> Prepared:
    """A row's own `labels` or `completion_mask` say what is trained, and its `attention_mask` what is padding."""
    ids = reader.checked_ids(row["input_ids"])
    columns = {key: records.to_plain_deep(_listed(row[key])) for key in row.keys() & _CONTENTS["input_ids"]}
    for key, values in columns.items():
        if not isinstance(values, list) or len(values) != len(ids):
            raise InputError(f'"{key}" must have an entry for each of the {len(ids):,} input_ids')
    trained, real = (columns.get(key, [True] * len(ids)) for key in ("completion_mask", "attention_mask"))
    kept = [index for index, is_real in enumerate(real) if is_real]
    labels = [columns.get("labels", ids)[index] if trained[index] else IGNORED for index in kept]
    prepared = reader.prepare_ids([ids[index] for index in kept], media["image"], media["video"], labels)
    return reader.finished(prepared, dataclasses.replace(rendering, labels=rendering.labels or "labels" in row))


def _listed(values: Any) -> Any:
    return values.tolist() if hasattr(values, "tolist") else values


def _from_text(
    reader: PromptReader, text: Any, completion: Any, rendering: TemplateOptions, media: Mapping[str, Sequence[Any]]
) -> Prepared:
    """With a completion, only that is trained, and an end token after it."""
    if not isinstance(text, str) or not isinstance(completion, (str, type(None))) or any(media.values()):
        raise InputError('"text", and a prompt and completion with raw=True, must be strings, and take no pictures')
    if completion is None:
        return reader.prepare(text, dataclasses.replace(rendering, raw=True))
    encode = reader.require_vocabulary().encode
    ids = encode(text + completion, add_special_tokens=True)
    ids += reader.eos_ids if ids[-1:] != list(reader.eos_ids) else ()
    # A token that spans the end of the prompt counts as the completion's.
    start = common_length(np.array(encode(text, add_special_tokens=True)), np.array(ids))
    return reader.finished(Prepared(ids, labels=[IGNORED] * start + ids[start:]), rendering)


def _as_messages(value: Any, role: str) -> list[Mapping[str, Any]]:
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    if not isinstance(value, Sequence) or not all(map(records.is_record, value)):
        raise InputError(f"a row's messages, prompt and completion are each a text or messages, not {value!r:.60}")
    return [{key: records.to_plain(item) for key, item in records.to_plain(x).items()} for x in value]


def _with_sources(messages: Sequence[Mapping[str, Any]], noun: str, sources: Sequence[Any]) -> list[Mapping[str, Any]]:
    """Puts each source where a part such as {"type": "image"} or the text <image> stands, or else in the first turn."""
    if not sources:
        return list(messages)
    contents = [_parts_with_marks(message, noun) for message in messages]
    marks = [(parts, index) for parts in contents for index, part in enumerate(parts) if _is_mark(part, noun)]
    new_parts = [x if isinstance(x, Mapping) and noun in x else {noun: x} for x in sources]
    first_turn = next((parts for x, parts in zip(messages, contents, strict=True) if x.get("role") == "user"), None)
    if not marks and first_turn is not None:
        first_turn[:0] = [{"type": noun, **part} for part in new_parts]
    elif len(marks) != len(sources):
        raise InputError(f"a row has {len(sources)} {noun}s, and its messages have places for {len(marks)}")
    for (parts, index), part in zip(marks, new_parts, strict=False):
        parts[index] = {**parts[index], **part}
    return [
        {**message, "content": parts} if parts else message for message, parts in zip(messages, contents, strict=True)
    ]


def _parts_with_marks(message: Mapping[str, Any], noun: str) -> list[Any]:
    content = message.get("content")
    if not isinstance(content, str):
        return list(content) if isinstance(content, Sequence) else []
    first, *rest = content.split(f"<{noun}>") if message.get("role") in ("user", "tool") else [content]
    return [first, *(part for text in rest for part in ({"type": noun}, text))]


def _is_mark(part: Any, noun: str) -> bool:
    return (
        isinstance(part, Mapping)
        and part.get("type") == noun
        and not any(part.get(key) is not None for key in SOURCE_KEYS[noun])
    )

"""`zoo generate`."""

import json
import re
import sys
from pathlib import Path
from typing import Any

import click

from zoo.choices import DEFAULT_MODEL
from zoo.cli.console import show
from zoo.cli.flags import token_ids
from zoo.cli.settings import Settings
from zoo.errors import InputError, suggestion
from zoo.hub.locate import find_local, is_checkpoint, local_adapter, local_models
from zoo.hub.names import hub_id_of, short_names
from zoo.inputs.image_files import read_image
from zoo.replies.as_json import reply_fields

_LIKE_A_MODEL = re.compile(
    r"""(?ix)
    ([\w.-]+/)? (qwen|smollm|llama) -? \d [\w.:-]* /?  # a family and a version
    | \S* [a-z] \S* [-:] \d+ (\.\d+)? [bm] (-\S+)?   # a size, as in Mistral-7B
    | [a-z][\w.-]+ / \w* [a-z] \w* [.-] [\w.-]* \w     # a hub id, but not "and/or"
    | (\.{1,2}|~|/\w+)/ \S+ | \S+ (/|\.safetensors|\.gguf)  # a path
    """
)


def run(words: tuple[str, ...], images: tuple[str, ...], videos: tuple[str, ...], **flags: Any) -> None:
    if len(words) > 2:
        raise click.UsageError("Expected a model and a prompt, and got more; put the prompt in quotes.")
    if not words or (len(words) == 1 and _names_a_model(words[0])):
        raise click.UsageError("Give a prompt, or - to read it from standard input.")
    if len(words) == 1 and _looks_like_a_model(words[0]):
        nearest = suggestion(Path(words[0]).name, [*short_names(), *local_models()])
        raise click.UsageError(
            f'"{words[0]}" looks like the name of a model{nearest}, and there is no prompt. Give both; '
            f"to send this word to the default model, name that first: zoo generate {DEFAULT_MODEL} {words[0]}"
        )
    if len(words) == 2 and _names_a_model(words[1]) and not _names_a_model(words[0]) and " " in words[0]:
        raise click.UsageError(f"The model comes before the prompt: zoo generate {words[1]} PROMPT")
    settings = Settings.of(flags)
    prompt = _read_input() if words[-1] == "-" else words[-1]
    if not (prompt if flags["raw"] else prompt.strip()) and not (images or videos):
        raise InputError("the prompt is empty; give some text or an image")
    if (flags["raw"] or flags["token_ids"]) and (images or videos or settings.system or flags["thinking"] is not None):
        raise click.UsageError(
            "--image, --video, --system and --thinking need the chat template, which --raw and --token-ids leave out."
        )
    if not videos and any(value is not None for value in settings.video.values()):
        raise click.UsageError("The flags that choose frames need --video.")
    if not flags["as_json"] and (flags["logprobs"], flags["prompt_logprobs"]) != (None, None):
        raise click.UsageError("--logprobs and --prompt-logprobs need --json, to be shown.")
    ids = token_ids(prompt) if flags["token_ids"] else None
    content: list[Any] = [{"type": "image", "image": read_image(image)} for image in images]
    content += [*map(settings.video_part, videos), prompt]
    model = settings.load(words[0] if len(words) == 2 else None, needs_vision=bool(images or videos))
    messages = [*settings.system_messages(), {"role": "user", "content": content}]
    request = ids if ids is not None else prompt if flags["raw"] else messages
    if flags["as_json"]:
        click.echo(json.dumps(reply_fields(model.generate(request, **settings.options), with_prompt_ids=True)))
    else:
        show(model.stream(request, **settings.options))


def _looks_like_a_model(word: str) -> bool:
    if len(word) > 255 or len(word.split()) != 1:
        return False
    is_within_a_folder = "/" in word.strip("/") and Path(word).parent.is_dir()
    return is_within_a_folder or bool(_LIKE_A_MODEL.fullmatch(word))


def _names_a_model(word: str) -> bool:
    return bool(hub_id_of(word) or find_local(word) or is_checkpoint(word) or local_adapter(word))


def _read_input() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"standard input is not UTF-8 text (byte {error.start})") from error

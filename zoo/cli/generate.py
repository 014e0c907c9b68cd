"""`zoo generate`."""

import sys
from typing import Any

import click

from zoo.checkpoint.locate import find_local, is_checkpoint
from zoo.checkpoint.names import hub_id_of
from zoo.cli.console import show
from zoo.cli.flags import generation_flags
from zoo.cli.settings import DEFAULT_MODEL, Settings
from zoo.errors import InputError
from zoo.inputs.image_files import read_image


@click.command(epilog=f"MODEL is a name from `zoo list`, a hub id or a folder; by default {DEFAULT_MODEL}.")
@click.argument("words", nargs=-1, metavar="[MODEL] PROMPT")
@click.option("--image", "images", multiple=True, help="A picture's path or URL. Repeatable.")
@click.option("--video", "videos", multiple=True, help="A video's path or URL. Repeatable.")
@click.option("--raw", is_flag=True, help="Continue the text, with no chat template.")
@generation_flags
def generate(words: tuple[str, ...], images: tuple[str, ...], videos: tuple[str, ...], **flags: Any) -> None:
    """Answer one prompt. A PROMPT of - is read from standard input."""
    if len(words) > 2:
        raise click.UsageError("Expected a model and a prompt, and got more; put the prompt in quotes.")
    if not words or (len(words) == 1 and (hub_id_of(words[0]) or find_local(words[0]) or is_checkpoint(words[0]))):
        raise click.UsageError("Give a prompt, or - to read it from standard input.")
    settings, prompt = Settings.of(flags), _read_input() if words[-1] == "-" else words[-1]
    if not (prompt if flags["raw"] else prompt.strip()) and not (images or videos):
        raise InputError("the prompt is empty; give some text or an image")
    if flags["raw"] and (images or videos or settings.system or flags["thinking"] is not None):
        raise click.UsageError(
            "--image, --video, --system and --thinking need the chat template, which --raw leaves out."
        )
    if not videos and any(value is not None for value in settings.video.values()):
        raise click.UsageError("The flags that choose frames need --video.")
    content = [
        *({"type": "image", "image": read_image(image)} for image in images),
        *map(settings.video_part, videos),
        prompt,
    ]
    model = settings.load(words[0] if len(words) == 2 else None, needs_vision=bool(images or videos))
    messages = [*settings.opening(), {"role": "user", "content": content}]
    show(model.stream(prompt if flags["raw"] else messages, **settings.options))


def _read_input() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"standard input is not UTF-8 text (byte {error.start})") from error

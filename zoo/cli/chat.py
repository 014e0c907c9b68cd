"""`zoo chat`."""

import contextlib
import importlib
import re
import sys
from collections.abc import Iterator
from typing import Any

import click

from zoo.cli.console import note, show
from zoo.cli.flags import generation_flags
from zoo.cli.settings import Settings
from zoo.errors import InputError, ZooError
from zoo.inputs.image_files import read_image

_HELP = "/image PATH and /video PATH add to your next message, /clear starts again, /exit or Ctrl-D leaves."


@click.command(epilog=_HELP)
@click.argument("name", required=False, metavar="[MODEL]")
@generation_flags
def chat(name: str | None, **flags: Any) -> None:
    """Hold a conversation. Ctrl-C drops the turn being answered."""
    settings = Settings.of(flags)
    model = settings.load(name)
    messages, failed = settings.opening(), False
    pictures: list[dict[str, Any]] = []
    note(_HELP)
    for line in _lines():
        command, _, argument = line.partition(" ")
        try:
            if command in ("/exit", "/quit"):
                break
            if command == "/clear":
                messages, pictures = settings.opening(), []
            elif command == "/help":
                note(_HELP)
            elif command in ("/image", "/video"):
                if model.config.vision is None:
                    raise InputError("this model reads only text")
                if not argument:
                    raise InputError(f"{command} needs a path or URL")
                path = argument.strip().strip("'\"")
                pictures.append(
                    settings.video_part(path) if command == "/video" else {"type": "image", "image": read_image(path)}
                )
            elif re.fullmatch("/[a-z]+", line):
                raise InputError(f"there is no command {line}. {_HELP}")
            else:
                turn, pictures = {"role": "user", "content": [*pictures, line]}, []
                messages += [turn, show(model.stream([*messages, turn], **settings.options)).message]
        except ZooError as error:  # The conversation so far is kept.
            note(f"Error: {error}")
            failed = True
        except KeyboardInterrupt:
            note("[interrupted]")
    if failed and not sys.stdin.isatty():
        sys.exit(1)


def _lines() -> Iterator[str]:
    typing = sys.stdin.isatty() and sys.stdout.isatty()
    if typing:
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # Gives `input` line editing and history.
    while True:
        try:
            if line := input("> " if typing else "").strip():
                yield line
        except EOFError:
            return
        except UnicodeDecodeError as error:
            raise InputError("standard input is not UTF-8 text") from error

"""`zoo chat`."""

import contextlib
import dataclasses
import importlib
import re
import sys
from collections.abc import Iterator
from typing import Any

from zoo.cli.commands import CHAT_HELP
from zoo.cli.console import note, show
from zoo.cli.settings import Settings
from zoo.errors import InputError, ZooError, suggestion
from zoo.inputs.image_files import read_image

_COMMANDS = ("/image", "/video", "/system", "/clear", "/help", "/exit", "/quit")
_COMMAND = r"/[A-Za-z?][A-Za-z_-]*"


def run(name: str | None, **flags: Any) -> None:
    settings = Settings.of(flags)
    model = settings.load(name)
    turns: list[dict[str, Any]] = []
    pictures: list[dict[str, Any]] = []
    failed = False
    note(CHAT_HELP)
    for line in _lines():
        command, argument = _parse_line(line)
        try:
            if command is None:
                turn = {"role": "user", "content": [*pictures, argument]}
                pictures = []
                turns += [
                    turn,
                    show(model.stream([*settings.system_messages(), *turns, turn], **settings.options)).message,
                ]
            elif argument and command in ("/exit", "/quit", "/clear"):
                raise InputError(f"{command} stands alone on its line; to send this as a message, begin it with //")
            elif command in ("/exit", "/quit"):
                break
            elif command == "/clear":
                turns, pictures = [], []
            elif command in ("/help", "/?"):
                note(CHAT_HELP)
            elif command == "/system":
                settings = dataclasses.replace(settings, system=argument or None)
                note("[the system message is set]" if argument else "[the system message is removed]")
            elif command in ("/image", "/video"):
                if model.config.vision is None:
                    raise InputError("this model reads only text")
                if not argument:
                    raise InputError(f"{command} needs a path or URL")
                path = argument.strip("'\"")
                pictures.append(
                    settings.video_part(path) if command == "/video" else {"type": "image", "image": read_image(path)}
                )
            else:
                raise InputError(f"there is no command {command}{suggestion(command, _COMMANDS)}. {CHAT_HELP}")
        except ZooError as error:  # The conversation so far is kept.
            note(f"Error: {error}")
            failed = True
        except KeyboardInterrupt:
            note("[interrupted]")
    if failed and not sys.stdin.isatty():
        sys.exit(1)


def _parse_line(line: str) -> tuple[str | None, str]:
    """Returns a command and its argument, or None and a message. Paths, /think and /no_think are messages."""
    if re.match(rf"/{_COMMAND}:?(\s|$)", line):
        return None, line[1:]
    match = re.fullmatch(rf"({_COMMAND}):?(?:\s+(.*))?", line)
    if match is None or match[1] in ("/think", "/no_think"):
        return None, line
    return match[1].lower(), match[2] or ""


def _lines() -> Iterator[str]:
    interactive = sys.stdin.isatty() and sys.stdout.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # Gives `input` line editing and history.
    while True:
        try:
            if line := input("> " if interactive else "").strip():
                yield line
        except EOFError:
            return
        except UnicodeDecodeError as error:
            raise InputError("standard input is not UTF-8 text") from error

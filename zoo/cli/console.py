"""What the commands show while they work."""

import contextlib
import logging
import re
import sys
import time
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from zoo.replies.reply import Piece, Reply

_ERASE_LINE = "\r\x1b[K"
# A model can be led to write escape sequences, which a terminal would obey.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def note(message: str) -> None:
    click.echo((_ERASE_LINE if sys.stderr.isatty() else "") + message, err=True)


class _StatusLine(logging.Handler):
    """On a terminal, progress overwrites itself and warnings stay."""

    compile_seconds = 0.0  # of this process so far
    in_reply = False  # Then the line holds the model's text, which progress must neither erase nor cut in two.

    def emit(self, record: logging.LogRecord) -> None:
        _StatusLine.compile_seconds += getattr(record, "compile_seconds", 0.0)
        if record.levelno < (logging.WARNING if self.in_reply else logging.INFO):
            return
        if record.levelno < logging.WARNING and sys.stderr.isatty():
            click.echo(f"{_ERASE_LINE}{record.getMessage()}...", err=True, nl=False)
        else:
            note(record.getMessage())


@contextlib.contextmanager
def status_line() -> Iterator[None]:
    logger = logging.getLogger("zoo")
    handler = _StatusLine()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: note(f"Warning: {message}")
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        _erase_status()


def _erase_status() -> None:
    if sys.stderr.isatty():
        click.echo(_ERASE_LINE, err=True, nl=False)


def _write(text: str, *, thinking: bool) -> None:
    stream = sys.stderr if thinking else sys.stdout
    if stream.isatty():
        text = printable(text)
        text = click.style(text, dim=True) if thinking else text
    encoding = stream.encoding or "utf-8"
    stream.write(text.encode(encoding, "replace").decode(encoding))
    stream.flush()


def _model_clock() -> float:
    """Returns seconds on a clock that stands still while a kernel is compiled."""
    return time.perf_counter() - _StatusLine.compile_seconds


def show(pieces: Iterator["Piece"]) -> "Reply":
    """Stream a reply, then report its speed."""
    start = _model_clock()
    compiled_before = _StatusLine.compile_seconds
    arrivals: list[float] = []
    thinking = False
    try:
        for piece in pieces:
            arrivals.append(_model_clock())
            if len(arrivals) == 1:
                _erase_status()
                _StatusLine.in_reply = True
            if piece.reasoning:
                _write(piece.reasoning, thinking=True)
                thinking = True
            if thinking and (piece.text or piece.reply):
                _write("\n\n", thinking=True)
                thinking = False
            _write(piece.text, thinking=False)
    finally:
        _StatusLine.in_reply = False
        if arrivals:
            _write("\n", thinking=False)
    reply = piece.reply
    assert reply is not None
    count = len(reply.tokens)
    steady = arrivals[1:] if len(arrivals) > 2 else arrivals  # The first decode step is also recorded, for replay.
    rate = f" at {(len(steady) - 1) / (steady[-1] - steady[0]):.1f} tokens/s" if len(steady) > 1 else ""
    compiled = _StatusLine.compile_seconds - compiled_before
    compiling = f"; besides, {compiled:.1f} s of compiling" if compiled else ""
    cut = "; cut off by --max-tokens, the context or a limit on memory" if reply.finish_reason == "length" else ""
    cached = f", {reply.cached_tokens} of them cached" if reply.cached_tokens else ""
    drafts = f"; {reply.accepted_tokens} of {reply.drafted_tokens} drafts accepted" if reply.drafted_tokens else ""
    prefill = f"{reply.prompt_tokens} prompt tokens in {arrivals[0] - start:.1f} s{cached}"
    note(f"[{prefill}; {count} generated{rate}{drafts}{cut}{compiling}]")
    return reply

"""What the commands that work through a file of rows share."""

import contextlib
import signal
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from tqdm import tqdm

from zoo.cli.commands import SOME_ROWS_FAILED
from zoo.cli.console import note, printable
from zoo.extraction.digests import of_checkpoint, of_input_files
from zoo.gguf_format.files import is_gguf
from zoo.hub.locate import locate_config, open_gguf
from zoo.loading.adapters import find_base

Outcome = TypeVar("Outcome")


def model_digests(name: str, path: Path, flags: Mapping[str, Any]) -> tuple[Any, Any]:
    """Returns digests of the weights and of the tokenizer's and processor's files, by which a job knows its model."""
    peft = find_base(name, None, flags["adapter"])[2]
    files = path, flags["config"] and locate_config(flags["config"], inputs=True), peft.folder if peft else None
    gguf = open_gguf(path, vision=flags["vision"], mmproj=flags["mmproj"]).paths if is_gguf(path) else ()
    return of_checkpoint(*files, gguf), of_input_files(*files)


@contextlib.contextmanager
def progress(rows: Path, total: int, done: int) -> Iterator[Callable[[int, str | None], None]]:
    """Yields a function that counts the row on a line, and shows the reason if it failed."""
    interval = 0.1 if sys.stderr.isatty() else 60  # In a log, a line a minute is enough.
    with tqdm(total=total, initial=done, unit="row", smoothing=0, mininterval=interval) as bar:

        def report(line: int, reason: str | None) -> None:
            if reason:
                bar.write(printable(f"{rows.name}, line {line}: {reason}"), file=sys.stderr)
            bar.update()

        yield report


@contextlib.contextmanager
def interruptible(outcomes: Iterator[Outcome]) -> Iterator[Iterator[Outcome]]:
    """Within `with`, a scheduler's SIGTERM acts like Ctrl-C, so that finished rows are saved."""
    stopped = False

    def stop(*_: object) -> None:
        nonlocal stopped
        stopped = True
        raise KeyboardInterrupt

    def until_stopped() -> Iterator[Outcome]:
        for outcome in outcomes:
            yield outcome
            if stopped:  # Python drops an exception that is raised in a finaliser, and the signal comes only once.
                raise KeyboardInterrupt

    old_handler = signal.signal(signal.SIGTERM, stop)
    try:
        yield until_stopped()
    finally:
        signal.signal(signal.SIGTERM, old_handler)


def conclude(out: Path, total: int, done_before: int, failed: int) -> None:
    resumed = f", {done_before:,} of them from before" if done_before else ""
    retry = f" {failed:,} failed; run again to retry them." if failed else ""
    note(f"{total - failed:,} rows are in {out}{resumed}.{retry}")
    if failed:
        sys.exit(SOME_ROWS_FAILED)

"""The `zoo` command. Text goes to stdout; speed, progress, thinking and errors go to stderr."""

import gc
from typing import Any

import click
import torch

from zoo import __version__
from zoo.cli.chat import chat
from zoo.cli.check import check
from zoo.cli.console import status_line
from zoo.cli.evaluate import evaluate
from zoo.cli.features import features
from zoo.cli.generate import generate
from zoo.cli.info import info
from zoo.cli.list_models import list_models
from zoo.cli.parity import parity
from zoo.cli.serve import serve
from zoo.errors import ZooError

gc.freeze()  # What the imports made lasts anyway, and looking through it again and again slows the start.


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            with status_line():
                return super().invoke(ctx)
        except ZooError as error:
            raise click.ClickException(str(error)) from error
        except (MemoryError, RuntimeError) as error:
            if not isinstance(error, (MemoryError, torch.OutOfMemoryError)) and "allocate memory" not in str(error):
                raise
            raise click.ClickException(
                "out of memory; use --quantize, --max-memory, a shorter prompt or --max-pixels"
            ) from error


@click.group(
    cls=_Commands,
    commands=[generate, chat, serve, features, evaluate, list_models, info, check, parity],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="zoo")
def main() -> None:
    """Run Qwen3, Qwen3-VL and Qwen3.5 models."""

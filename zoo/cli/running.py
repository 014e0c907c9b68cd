"""Starts a command's work, and turns its errors into one line each."""

import gc
import importlib
import sys
from types import ModuleType
from typing import Any

import click

from zoo.cli.console import status_line
from zoo.errors import ZooError


def run_command(name: str, /, **arguments: Any) -> None:
    """Call `run` of the module `zoo.cli.<name>`."""
    module = _import_quickly(f"zoo.cli.{name}")
    try:
        with status_line():
            module.run(**arguments)
    except ZooError as error:
        raise click.ClickException(str(error)) from error
    except (MemoryError, RuntimeError) as error:
        from zoo.cache.store import is_out_of_memory

        if not is_out_of_memory(error):
            raise
        raise click.ClickException(
            "out of memory; use --quantize, --max-memory, a shorter prompt or --max-pixels"
        ) from error


def _import_quickly(name: str) -> ModuleType:
    """Imports with garbage collection off. PyTorch's import makes many lasting objects, which it would rescan."""
    if "torch" in sys.modules:
        return importlib.import_module(name)
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        gc.freeze()
        gc.enable()

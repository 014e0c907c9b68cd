"""The `zoo` command. Text goes to stdout; speed, progress, thinking and errors go to stderr."""

from zoo.cli.commands import main

__all__ = ["main"]

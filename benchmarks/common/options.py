"""The command-line parameters that most benchmarks take."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

folder_argument = click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
# With it, the command measures one contender and prints the figures as JSON. `run_contenders` passes it.
contender_option = click.option("--contender", hidden=True)


def count_option(flag: str, default: int, help: str | None = None) -> Callable[[Any], Any]:
    return click.option(flag, default=default, type=click.IntRange(1), show_default=True, help=help)

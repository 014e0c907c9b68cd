"""The command that writes the synthetic checkpoints on which most benchmarks run."""

from pathlib import Path

import click

from tests.published import Unavailable, metadata
from tests.synthetic import synthesize


def _folder_of(source: str) -> Path:
    return Path(source) if Path(source).is_dir() else metadata(source)


@click.command()
@click.argument("source")
@click.argument("target", type=click.Path(path_type=Path))
@click.option("--seed", default=0)
@click.option("--layers", type=click.IntRange(1), help="Keep only this many blocks of the decoder.")
@click.option("--inputs-from", help="Take the tokenizer, template and pixel settings from this other source.")
@click.option("--set", "changes", type=(str, int), multiple=True, help="A key of the decoder's config, and its value.")
def main(
    source: str,
    target: Path,
    seed: int,
    layers: int | None,
    inputs_from: str | None,
    changes: tuple[tuple[str, int], ...],
) -> None:
    """Write a checkpoint with SOURCE's sizes and random weights into the new folder TARGET.

    SOURCE is the name of a Qwen repository, such as Qwen3-0.6B, or a folder with a config.json.
    """
    try:
        synthesize(_folder_of(source), target, seed, layers, _folder_of(inputs_from or source), **dict(changes))
    except (Unavailable, OSError) as error:
        raise click.ClickException(str(error)) from error

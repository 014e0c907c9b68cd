"""`zoo parity`."""

import math
from typing import Any

import click

from zoo.checkpoint.locate import folder_of, locate
from zoo.checkpoint.tensors import weight_files
from zoo.cli.flags import device_flag, dtype_flag, kernels_flag, revision_flag
from zoo.cli.table import column_widths, print_row
from zoo.devices import parse_device, parse_dtype
from zoo.errors import InputError
from zoo.extras import require_extra
from zoo.inputs.image_files import read_image
from zoo.models.config import Config
from zoo.parity.peer import Peer
from zoo.parity.report import TOLERANCE
from zoo.parity.run import Outcome, compare
from zoo.transforms.quantization import FORMATS

_DEFAULTS = ", ".join(f"{limit:g} in {str(dtype).removeprefix('torch.')}" for dtype, limit in TOLERANCE.items())


@click.command()
@click.argument("source", metavar="MODEL")
@click.option("--prompt", "texts", multiple=True, help="Compare on this text. Repeatable.  [default: built-in prompts]")
@click.option("--image", "images", multiple=True, help="A picture's path or URL, for the first prompt. Repeatable.")
@click.option("--tolerance", type=float, help=f"The most mean error in any layer.  [default: {_DEFAULTS}]")
@click.option("--num-layers", type=int, help="Load only the first blocks, on both sides.")
@click.option("--max-pixels", type=int, help="Scale images down to this many pixels, on both sides.")
@device_flag
@dtype_flag
@kernels_flag
@click.option("--quantize", type=click.Choice(FORMATS), help="Narrow zoo's weights, to see what that costs.")
@click.option("--peer-device", default="cpu", show_default=True, help="Where transformers runs.")
@click.option("--peer-dtype", default="float32", show_default=True, help="What transformers computes in.")
@revision_flag
def parity(
    source: str,
    texts: tuple[str, ...],
    images: tuple[str, ...],
    tolerance: float | None,
    peer_device: str,
    peer_dtype: str,
    revision: str | None,
    **loading: Any,
) -> None:
    """Compare a checkpoint in zoo and in transformers. The exit status is 1 if they differ."""
    require_extra("parity", "zoo parity", "transformers", "torchvision", "accelerate")
    if tolerance is not None and not 0 < tolerance < math.inf:
        raise InputError(f"--tolerance must be a number above 0, not {tolerance}")
    if not all(text.strip() for text in texts):
        raise InputError("a --prompt is empty; give some text")
    device, dtype = parse_device(peer_device), parse_dtype(peer_dtype, "--peer-dtype")
    if dtype is None:
        raise InputError("--peer-dtype must name a dtype, such as float32")
    pictures = [read_image(image) for image in images]

    def approve(config: Config) -> None:
        if pictures and config.vision is None:
            raise InputError("this model reads only text; leave out --image")

    folder = folder_of(path := locate(source, revision, approve))
    if weight_files(path) != weight_files(folder):
        raise InputError(f"transformers would load other weights from {folder}; move {path.name} to its own folder")
    outcome = compare(Peer(folder, device, dtype), loading, texts, pictures)
    limit = tolerance or max(TOLERANCE[outcome.dtype], TOLERANCE[dtype])
    click.echo(f"zoo in {outcome.dtype} on {outcome.device}, against transformers in {dtype} on {device}")
    _print(outcome, limit)
    failures = list(outcome.input_differences)
    if past := [name for name, error in outcome.report.errors.items() if error.mean > limit]:
        hint = " (quantisation needs a wider --tolerance)" if loading["quantize"] and tolerance is None else ""
        failures.append(f"the error is past the tolerance of {limit:g}, first at {past[0]}{hint}")
    if failures:
        raise click.ClickException(f"zoo and transformers differ: {'; '.join(failures)}")


def _print(outcome: Outcome, limit: float) -> None:
    report, pictures = outcome.report, sum(len(sample.images) for sample in outcome.samples)
    rows = [("LAYER", "MEAN ERROR", "WORST TOKEN", "RESULT")]
    for name, error in report.errors.items():
        rows.append((name, f"{error.mean:.1e}", f"{error.worst:.1e}", "ok" if error.mean <= limit else "FAILED"))
    widths = column_widths(rows)
    for row in rows:
        print_row(row, widths)
    verdict = "FAILED" if outcome.input_differences else "the same from both processors"
    click.echo(f"Inputs: {verdict} (prompts: {len(outcome.samples)}, images: {pictures})")
    click.echo(f"KL divergence: mean {report.divergence.mean:.1e}, worst {report.divergence.worst:.1e} nats")
    click.echo(f"Top-1 agreement: {report.agreed / report.compared:.1%} ({report.agreed} of {report.compared} tokens)")
    click.echo(f"Tolerance: a mean error of {limit:g}")

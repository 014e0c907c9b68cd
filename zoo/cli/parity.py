"""`zoo parity`."""

import math
from typing import Any

import click

from zoo.checkpoint.tensors import weight_files
from zoo.choices import PARITY_TOLERANCE
from zoo.cli.table import column_widths, print_row
from zoo.devices import dtype_name, parse_device, parse_dtype
from zoo.errors import InputError
from zoo.extras import require_extra
from zoo.gguf_format.files import is_gguf
from zoo.hub.locate import folder_of, locate
from zoo.inputs.image_files import read_image
from zoo.models.config import Config
from zoo.parity.peer import Peer
from zoo.parity.run import Outcome, compare


def run(
    source: str,
    texts: tuple[str, ...],
    images: tuple[str, ...],
    tolerance: float | None,
    peer_device: str,
    peer_dtype: str,
    revision: str | None,
    **loading: Any,
) -> None:
    require_extra("parity", "zoo parity", "transformers", "torchvision", "accelerate")
    if tolerance is not None and not 0 < tolerance < math.inf:
        raise InputError(f"--tolerance must be a number above 0, not {tolerance}")
    if not all(text.strip() for text in texts):
        raise InputError("a --prompt is empty; give some text")
    device = parse_device(peer_device)
    dtype = parse_dtype(peer_dtype, "--peer-dtype")
    if dtype is None:
        raise InputError("--peer-dtype must name a dtype, such as float32")
    pictures = [read_image(image) for image in images]

    def approve(config: Config) -> None:
        if config.classifier:
            raise InputError("zoo parity compares the logits of tokens, and a sequence classifier has none")
        if pictures and config.vision is None:
            raise InputError("this model reads only text; leave out --image")

    folder = folder_of(path := locate(source, revision, approve))
    if is_gguf(path):
        raise InputError(f"zoo parity compares checkpoints that transformers loads as they are, and {path} is GGUF")
    if weight_files(path) != weight_files(folder):
        raise InputError(f"transformers would load other weights from {folder}; move {path.name} to its own folder")
    outcome = compare(Peer(folder, device, dtype), loading, texts, pictures)
    limit = tolerance or max(PARITY_TOLERANCE[dtype_name(outcome.dtype)], PARITY_TOLERANCE[dtype_name(dtype)])
    click.echo(f"zoo in {outcome.dtype} on {outcome.device}, against transformers in {dtype} on {device}")
    _print(outcome, limit)
    failures = list(outcome.input_differences)
    if failed_layers := [name for name, error in outcome.report.errors.items() if error.mean > limit]:
        hint = " (quantisation needs a wider --tolerance)" if loading["quantize"] and tolerance is None else ""
        failures.append(f"the error is past the tolerance of {limit:g}, first at {failed_layers[0]}{hint}")
    if failures:
        raise click.ClickException(f"zoo and transformers differ: {'; '.join(failures)}")


def _print(outcome: Outcome, limit: float) -> None:
    report = outcome.report
    pictures = sum(len(sample.images) for sample in outcome.samples)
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

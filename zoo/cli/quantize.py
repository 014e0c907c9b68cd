"""`zoo quantize`."""

import logging
from pathlib import Path

import click

from zoo.checkpoint.scratch import Scratch
from zoo.checkpoint.staging import folder_to_write, refuse_a_file
from zoo.cli.console import note
from zoo.errors import InputError
from zoo.hub.locate import folder_of
from zoo.loading.find import find
from zoo.loading.load import load_found
from zoo.loading.options import LoadOptions
from zoo.saving.checkpoint import refuse_to_replace
from zoo.sizes import format_size

_SHARD_BYTES = 256 * 10**6  # One shard is in memory at a time.


def run(
    source: str, out: str, quantize: str, quantize_vision: str | None, calibration: str | None,
    mmproj: str | None, revision: str | None,
) -> None:  # fmt: skip
    try:
        text = None if calibration is None else Path(calibration).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise click.BadParameter(f"{calibration}: {error.strerror}.", param_hint="--calibration") from error
    except UnicodeDecodeError as error:
        raise click.BadParameter("it is not UTF-8 text; save it as UTF-8.", param_hint="--calibration") from error
    options = LoadOptions.parse(
        device="cpu", dtype=None, kernels="auto", vision=True, num_layers=None, max_pixels=None, cache_memory=None,
        cache_dtype=None, prefix_memory=None, quantize=quantize, quantize_vision=quantize_vision, calibration=text,
    )  # fmt: skip
    target = folder_to_write(out)
    refuse_a_file(target)
    found = find(source, revision, None, None, mmproj, options)
    if found.peft:
        raise InputError(f"{source} is an adapter; merge it into its base and save that first, or quantise the base")
    if target == folder_of(found.path).resolve():
        refuse_to_replace(target)
    logging.getLogger("zoo").info("quantising")
    scratch = Scratch(target if target.exists() else target.parent)
    model = load_found(found, options, None, scratch)
    logging.getLogger("zoo").info("writing")
    model._saver.save(None, target, None, shard_bytes=_SHARD_BYTES, release=scratch.files.release)
    size = sum(file.stat().st_size for file in Path(target).glob("model*.safetensors"))
    note(f"{target} holds the model in {quantize}: {format_size(size)}.")

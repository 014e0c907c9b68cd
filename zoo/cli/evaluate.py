"""`zoo eval`."""

import importlib
import json
import sys
from typing import Any

import click

from zoo.cli.settings import load_options
from zoo.errors import InputError, ZooError
from zoo.extras import require_extra


def run(source: str, lm_args: tuple[str, ...], **flags: Any) -> None:
    require_extra("eval", "zoo eval", "lm_eval")
    if source.startswith("-"):
        raise click.UsageError("Name the model first: zoo eval MODEL --tasks NAMES.")
    if any(word.partition("=")[0] in ("--model", "-M") for word in lm_args):
        raise click.UsageError("--model chooses another backend of the harness; run lm-eval for that.")
    options = load_options(flags) | {name: flags[name] for name in ("max_length", "batch_tokens")}
    vision = None if flags["vision"] else False
    options |= {"pretrained": source, "enable_thinking": flags["thinking"], "vision": vision}
    device = options.pop("device") or "auto"  # The harness would choose cuda:0, even where there is none.
    model_args = json.dumps({name: value for name, value in options.items() if value is not None})

    from lm_eval.__main__ import cli_evaluate

    importlib.import_module("zoo.harness")
    old_argv = sys.argv  # The harness takes its arguments from nowhere else.
    sys.argv = ["zoo eval", "run", "--model", "zoo", "--model_args", model_args, "--device", device, *lm_args]
    try:
        cli_evaluate()
    except ZooError:
        raise
    except ValueError as error:
        raise InputError(f"the harness stopped: {error}; `lm-eval run --help` describes its flags") from error
    finally:
        sys.argv = old_argv

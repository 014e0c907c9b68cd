"""`zoo batch`."""

import collections
import contextlib
import itertools
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from zoo.batch.job import BatchJob
from zoo.batch.results import Result, Results
from zoo.batch.rows import read_rows, require_some_rows
from zoo.choices import DEFAULT_MODEL
from zoo.cli.jobs import conclude, interruptible, model_digests, progress
from zoo.cli.settings import check_config, load_options, sampling_options, served_name
from zoo.loading.load import load
from zoo.parallel.team import Team

# A run that differs in one of these would give other replies. The device and the sizes of caches may change.
_SHAPING = (
    "system", "dtype", "cache_dtype", "quantize", "quantize_vision", "quantize_activations", "num_layers", "key_prefix",
    "max_pixels",
)  # fmt: skip


def run(words: tuple[str, ...], out: Path, **flags: Any) -> None:
    name, rows = _model_and_rows(words)
    options = {key: value for key, value in sampling_options(flags).items() if value is not None}
    require_some_rows(rows)
    results = Results(out.resolve())
    with Team.joined() as team, contextlib.nullcontext() if team.rank else results.claimed():
        loading = load_options(flags | {"device": team.device(flags["device"])})
        digests = model_digests(name, check_config(name, loading, lambda _: None), flags)
        shaping = {key: value for key, value in options.items() if key != "speculate"}
        shaping |= {key: flags[key] for key in _SHAPING if flags[key] is not None}
        settings = json.dumps([digests, shaping], sort_keys=True)
        done, total = team.agreed(settings, (b"", 0) if team.rank else results.resume(read_rows(rows, settings)))
        failed = 0
        if done.count(1) < total:
            job = BatchJob(load(name, **loading), served_name(name), rows.parent, options, flags["system"])
            logging.getLogger("zoo").setLevel(logging.WARNING)
            pending = (row for row in read_rows(rows, settings) if row.line < len(done) and not done[row.line])
            with (
                contextlib.closing(job.run(itertools.islice(pending, team.rank, None, team.size))) as own,
                interruptible(team.gather(own, lambda result: len(result.text))) as outcomes,
            ):
                if team.rank:
                    collections.deque(outcomes, maxlen=0)
                else:
                    failed = _store(outcomes, results, progress(rows, total, done.count(1)))
    if not team.rank:
        conclude(out, total, done.count(1), failed)


def _model_and_rows(words: tuple[str, ...]) -> tuple[str, Path]:
    if len(words) not in (1, 2):
        raise click.UsageError("Expected a model and one file of rows.")
    return words[0] if len(words) == 2 else DEFAULT_MODEL, Path(words[-1])


def _store(outcomes: Iterator[Result], results: Results, bar: contextlib.AbstractContextManager[Any]) -> int:
    """Returns how many rows failed."""
    failed = 0
    with bar as report, results.appending() as file:
        for result in outcomes:
            results.append(file, result)
            report(result.line, result.error)
            failed += result.error is not None
    results.put_in_order(with_failures=True)
    return failed

"""`zoo features`."""

import collections
import contextlib
import dataclasses
import os
import re
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import click
import torch
from tqdm import tqdm

from zoo.cli.commands import SOME_ROWS_FAILED
from zoo.cli.console import note, printable
from zoo.cli.settings import check_config, load_options, video_options
from zoo.devices import dtype_name
from zoo.extraction.digests import of_checkpoint, of_input_files, of_pipeline
from zoo.extraction.index import Index, glance_at
from zoo.extraction.job import Job, Outcome, store
from zoo.extraction.manifest import Entry, read_manifest
from zoo.extraction.recipe import STORED_NAMES, Recipe, remaining
from zoo.extraction.stored import StoredFeatures
from zoo.extraction.team import Team
from zoo.extraction.writer import Writer, claim
from zoo.gguf_format.files import is_gguf
from zoo.hub.locate import locate_config, open_gguf
from zoo.inputs.prompts import TemplateOptions
from zoo.inputs.selection import SELECTORS, Selection
from zoo.kernels.rounding import rounds_inputs
from zoo.loading.adapters import find_base
from zoo.loading.load import load
from zoo.loading.recipes import MIXED, PLAIN
from zoo.models.layers.weights import declared_weights, weight_of
from zoo.retrieval.embedding import EmbeddingOptions, EmbeddingPrompts, make_embedder
from zoo.sizes import parse_size
from zoo.tasks.features import Extractor
from zoo.tasks.layers import resolve_layers

_EMBEDDING_FLAGS = [field.name for field in dataclasses.fields(EmbeddingOptions)]
_HIDDEN_STATE_FLAGS = ["layers", "pool", "system", "thinking", "raw", "add_generation_prompt"]


def run(name: str, manifest: Path, out: Path, **flags: Any) -> None:
    _refuse_unused_flags(flags["embed"])
    if flags["raw"] and (flags["system"] or flags["thinking"] is not None):
        raise click.UsageError("--system and --thinking need the chat template, which --raw leaves out.")
    words = re.findall(r"[^\s,]+", " ".join(flags["layers"]).lower()) or ["final"]
    layers = [int(word) if re.fullmatch(r"-?\d+", word) else word for word in words]
    options = {**video_options(flags), "max_pixels": flags["max_pixels"]}
    shard_bytes = parse_size(flags["shard_size"], "--shard-size")
    begun = glance_at(out)
    entries = read_manifest(manifest, bool(begun and begun.is_of_first_release))
    if begun and begun.shards and flags["quantize"] == MIXED and begun.settings.get("quantize") == STORED_NAMES[PLAIN]:
        note(f"{out} was begun with the int4 that is now called {PLAIN}, and goes on with that.")
        flags["quantize"] = PLAIN
    if begun and begun.shards and "quantize_activations" not in begun.settings:
        flags["quantize_activations"] = bool(flags["quantize_activations"])  # Its rows were computed without rounding.
    if flags["raw"] and all(entry.sources for entry in entries):
        raise click.UsageError("Every row has an image or video, which needs the template that --raw omits.")
    if any(isinstance(entry.video, str) and not entry.options.keys() & {*SELECTORS, "nframes"} for entry in entries):
        Selection(*map(options.get, SELECTORS)).check_for_file()

    with Team.joined() as team:
        job = _job(name, manifest.parent, layers, options, flags | {"device": team.device(flags["device"])})
        workers = flags["workers"] or min(1 if job.reader.room.limited else 8, max(1, (os.cpu_count() or 1) // 2))
        if team.rank:
            with _running(job, team, (), workers) as outcomes:
                collections.deque(outcomes, maxlen=0)
            return
        with claim(out) as stored:
            index = stored if stored and stored.shards else Index({"model": name, **job.recipe.as_settings()})
            pending, index = remaining(entries, manifest.parent, job.recipe, index, out)
            if pending and index.is_of_first_release:
                with torch.no_grad():
                    job.check_against(StoredFeatures(out), entries)
            writer = Writer(out, index, [entry.id for entry in entries if entry.id], shard_bytes)
            done = len(entries) - len(pending)
            with _progress(manifest, len(entries), done) as report, _running(job, team, pending, workers) as outcomes:
                store(outcomes, writer, report)

    failed = len(writer.failed)
    resumed = f", {done:,} of them from before" if done else ""
    retry = f" {failed:,} failed; run again to retry them." if failed else ""
    note(f"{len(entries) - failed:,} rows are in {out}{resumed}.{retry}")
    if failed:
        sys.exit(SOME_ROWS_FAILED)


def _refuse_unused_flags(embeds: bool) -> None:
    context = click.get_current_context()
    for name in _HIDDEN_STATE_FLAGS if embeds else _EMBEDDING_FLAGS:
        if context.get_parameter_source(name) is not click.core.ParameterSource.DEFAULT:
            reason = (
                "cannot go with --embed, which uses the model's own prompts and pooling" if embeds else "needs --embed"
            )
            raise click.UsageError(f"--{name.replace('_', '-')} {reason}.")


def _job(name: str, source: Path, layers: list[Any], options: dict[str, Any], flags: dict[str, Any]) -> Job:
    loading = load_options(flags)
    path = check_config(name, loading, lambda config: resolve_layers(layers, config.num_hidden_layers))
    model = load(name, **loading)
    peft = find_base(name, None, flags["adapter"])[2]
    pool: Any = None if flags["pool"] == "none" else flags["pool"]
    reader = model._reader
    room = model._runtime.room
    prompts = embedding = None
    # "Hello" is prepared now, because what fails for it would fail every row.
    if flags["embed"]:
        keywords = {key: flags[key] for key in _EMBEDDING_FLAGS}
        prompts = EmbeddingPrompts(reader, model.config, EmbeddingOptions(**keywords))
        prompts.prepare("Hello")
        extractor: Extractor = make_embedder(
            model, model.network, room, prompts, flags["dimensions"], flags["batch_tokens"]
        )
        embedding = keywords | {"pipeline": of_pipeline(prompts.pipeline)}
        pool = "embedding"
    else:
        extractor = Extractor.of(model, model.network, room, layers, pool, flags["batch_tokens"])
        reader.prepare("Hello", TemplateOptions(flags["thinking"], raw=flags["raw"]))
    prompting = {key: flags[key] for key in ("system", "thinking", "raw", "add_generation_prompt")}
    dtype = dtype_name(model.dtype)
    files = path, flags["config"] and locate_config(flags["config"], inputs=True), peft.folder if peft else None
    gguf = open_gguf(path, vision=flags["vision"], mmproj=flags["mmproj"]).paths if is_gguf(path) else ()
    checkpoint, input_files = of_checkpoint(*files, gguf), of_input_files(*files)
    shaping = {key: flags[key] for key in ("quantize", "quantize_vision", "num_layers", "key_prefix")}
    weights = (weight_of(owner, attribute) for _, owner, attribute, _ in declared_weights(model.network))
    uses_cpu_kernels = flags["kernels"] in ("auto", "cpu") and (model.device.type == "cpu" or flags["experts_device"])
    if uses_cpu_kernels and any(rounds_inputs(weight, model.network.kernels.round_for_bits) for weight in weights):
        shaping["quantize_activations"] = flags["quantize_activations"] or "auto"
    recipe = Recipe(
        checkpoint,
        input_files,
        dtype,
        extractor.layers,
        pool,
        **prompting,
        **shaping,
        options=options,
        embedding=embedding,
    )
    return Job(recipe, source, reader, extractor, prompts)


@contextlib.contextmanager
def _progress(manifest: Path, total: int, done: int) -> Iterator[Callable[[Entry, str | None], None]]:
    interval = 0.1 if sys.stderr.isatty() else 60  # In a log, a line a minute is enough.
    with tqdm(total=total, initial=done, unit="row", smoothing=0, mininterval=interval) as bar:

        def report(entry: Entry, reason: str | None) -> None:
            if reason:
                row = f" (id {entry.id!r})" if entry.id else ""
                bar.write(printable(f"{manifest.name}, line {entry.line}: {reason}{row}"), file=sys.stderr)
            bar.update()

        yield report


@contextlib.contextmanager
def _running(job: Job, team: Team, pending: Sequence[Entry], workers: int) -> Iterator[Iterator[Outcome]]:
    """Runs the job and yields its outcomes. A scheduler's SIGTERM acts like Ctrl-C, so finished rows are saved."""
    stopped = False

    def stop(*_: object) -> None:
        nonlocal stopped
        stopped = True
        raise KeyboardInterrupt

    def until_stopped(outcomes: Iterator[Outcome]) -> Iterator[Outcome]:
        for outcome in outcomes:
            yield outcome
            if stopped:  # Python drops an exception that is raised in a finaliser, and the signal comes only once.
                raise KeyboardInterrupt

    old_handler = signal.signal(signal.SIGTERM, stop)
    try:
        with (
            torch.no_grad(),
            contextlib.closing(job.run(team.share_of(job.recipe, pending), workers)) as local_outcomes,
        ):
            yield until_stopped(team.gather(local_outcomes))
    finally:
        signal.signal(signal.SIGTERM, old_handler)

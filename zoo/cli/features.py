"""`zoo features`."""

import collections
import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click
import torch

from zoo.cli.console import note
from zoo.cli.jobs import conclude, interruptible, model_digests, progress
from zoo.cli.settings import check_config, load_options, video_options
from zoo.devices import dtype_name
from zoo.extraction.digests import of_pipeline
from zoo.extraction.index import Index, glance_at
from zoo.extraction.job import Job, Outcome, size_of, store
from zoo.extraction.manifest import Entry, read_manifest
from zoo.extraction.recipe import STORED_NAMES, Recipe, remaining
from zoo.extraction.stored import StoredFeatures
from zoo.extraction.writer import Writer, claim
from zoo.inputs.prompts import TemplateOptions
from zoo.inputs.selection import SELECTORS, Selection
from zoo.kernels.rounding import rounds_inputs
from zoo.loading.load import load
from zoo.loading.recipes import MIXED, PLAIN
from zoo.models.layers.weights import declared_weights, weight_of
from zoo.parallel.team import Team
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
            with progress(manifest, len(entries), done) as report, _running(job, team, pending, workers) as outcomes:
                store(outcomes, writer, report)

    conclude(out, len(entries), done, len(writer.failed))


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
    checkpoint, input_files = model_digests(name, path, flags)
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
def _running(job: Job, team: Team, pending: Sequence[Entry], workers: int) -> Iterator[Iterator[Outcome]]:
    """Runs this process's share of the rows that are `pending` on rank 0, and yields the outcomes of all there."""
    share = team.agreed(job.recipe, pending)[team.rank :: team.size]
    with (
        torch.no_grad(),
        contextlib.closing(job.run(share, workers)) as own,
        interruptible(team.gather(own, size_of)) as outcomes,
    ):
        yield outcomes

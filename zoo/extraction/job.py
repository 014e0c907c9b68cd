"""One run over a manifest: what is left to do, and doing it."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from zoo.errors import InputError, StorageError
from zoo.extraction.digests import Origin
from zoo.extraction.manifest import Entry
from zoo.extraction.prefetch import prefetch
from zoo.extraction.stored import Index
from zoo.extraction.writer import Writer
from zoo.inputs.prompts import Prepared, PromptReader, Rendering
from zoo.inputs.rows import Row
from zoo.tasks.features import Extractor, Pool
from zoo.tasks.layers import Layer

_Decoded = tuple[Entry, tuple[Origin, Prepared] | str]  # or the reason why not
Outcome = tuple[Entry, tuple[Origin, Mapping[Layer, Tensor]] | str]  # likewise

_NEW_FOLDER = "or give --out a new folder"


@dataclass(frozen=True)
class Recipe:
    """All that decides the features of a row, besides the row."""

    checkpoint: str
    dtype: str
    layers: Sequence[Layer]
    pool: Pool
    system: str | None
    thinking: bool | None
    raw: bool
    add_generation_prompt: bool
    quantize: str | None
    num_layers: int | None
    key_prefix: str | None
    options: Mapping[str, Any]  # for rows that have none of their own

    def as_settings(self) -> dict[str, Any]:
        values = json.loads(json.dumps(dataclasses.asdict(self)))
        return values.pop("options") | values


def remaining(entries: Sequence[Entry], source: Path, recipe: Recipe, index: Index, out: Path) -> list[Entry]:
    """The entries that have no features yet. Raises if those that have would now get others."""
    for name, value in recipe.as_settings().items():
        if (stored := index.settings.get(name)) != value:
            other = "another checkpoint" if name == "checkpoint" else f"{name}={stored!r}, and this run has {value!r}"
            raise StorageError(f"{out} was made with {other}; use the same settings, {_NEW_FOLDER}")
    origins = {row["id"]: Origin(*row["origin"]) for _, _, row in index.rows(out)}
    left = []
    for entry in entries:
        if (origin := origins.pop(entry.id, None)) is None:
            left.append(entry)
        elif change := origin.change(entry, source):
            raise StorageError(
                f"line {entry.line} (id {entry.id!r}) has changed in {change} since it went to {out}; "
                f"undo that, {_NEW_FOLDER}"
            )
    for name in origins:
        raise StorageError(f"{out} holds the id {name!r}, which the manifest no longer has; put it back, {_NEW_FOLDER}")
    return left


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    source: Path  # the folder that paths start from
    reader: PromptReader
    extractor: Extractor

    def run(self, entries: Sequence[Entry], workers: int) -> Generator[Outcome, None, None]:
        """One outcome for each entry."""
        yield from ((entry, entry.fault) for entry in entries if entry.fault)
        sound, failed = [entry for entry in entries if not entry.fault], list[Outcome]()
        decoded = prefetch(self._prepare, sound, _tokens, self.extractor.batch_tokens, workers)
        with contextlib.closing(decoded):
            for (entry, origin), features in self.extractor.run(self._rows(decoded, failed)):
                while failed:
                    yield failed.pop(0)
                if all(tensor.isfinite().all() for tensor in features.values()):
                    yield entry, (origin, {layer: tensor.to("cpu", copy=True) for layer, tensor in features.items()})
                else:
                    yield entry, "its features are NaN or infinite; in float16, try another --dtype"
        yield from failed

    def _prepare(self, entry: Entry) -> _Decoded:
        recipe = self.recipe
        prompt: Any = entry.text
        if not recipe.raw:
            prompt = [{"role": "system", "content": recipe.system}] if recipe.system else []
            prompt.append({"role": "user", "content": entry.content(self.source, recipe.options)})
        try:
            origin = Origin.of(entry, self.source)
            rendering = Rendering(recipe.thinking, None, recipe.raw, recipe.add_generation_prompt)
            return entry, (origin, self.reader.prepare(prompt, rendering))
        except InputError as error:
            return entry, str(error)

    def _rows(self, decoded: Iterator[_Decoded], failed: list[Outcome]) -> Iterator[tuple[tuple[Entry, Origin], Row]]:
        for entry, outcome in decoded:
            if isinstance(outcome, str):
                failed.append((entry, outcome))
            else:
                yield (entry, outcome[0]), self.reader.row(outcome[1])


def store(outcomes: Iterable[Outcome], writer: Writer, report: Callable[[Entry, str | None], None]) -> None:
    """`report` is called for each row, with the reason if it failed. Rows that are done are saved in any case."""
    try:
        for entry, outcome in outcomes:
            if isinstance(outcome, str):
                writer.fail(entry, outcome)
            else:
                writer.add(entry, *outcome)
            report(entry, outcome if isinstance(outcome, str) else None)
    except BaseException:
        with contextlib.suppress(StorageError):  # The first fault is the one to report.
            writer.save()
        raise
    writer.save(complete=True)


def _tokens(decoded: _Decoded) -> int:
    return 0 if isinstance(outcome := decoded[1], str) else len(outcome[1].ids)

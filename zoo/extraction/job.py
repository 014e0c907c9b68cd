"""One run over a manifest's rows, in which a row's fault costs only that row."""

import contextlib
import logging
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from zoo.cache.store import is_out_of_memory
from zoo.errors import InputError, NumericalError, StorageError, ZooError
from zoo.extraction.digests import Origin
from zoo.extraction.manifest import Entry
from zoo.extraction.prefetch import prefetch
from zoo.extraction.recipe import Recipe
from zoo.extraction.writer import Writer
from zoo.inputs.prompts import Prepared, PromptReader, TemplateOptions
from zoo.inputs.rows import Row
from zoo.retrieval.embedding import EmbeddingPrompts
from zoo.tasks.features import RAGGED, Extractor
from zoo.tasks.layers import Layer

# A string is the reason why the row failed.
_Decoded = tuple[Origin, Prepared] | str
_Result = tuple[Origin, Mapping[Layer, Tensor]] | str
Outcome = tuple[Entry, _Result]
_RELATIVE_TOLERANCE = 0.1  # Above the difference that bf16 makes on another device.


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    source: Path  # the folder that paths start from
    reader: PromptReader
    extractor: Extractor
    embedding: EmbeddingPrompts | None = None  # if the rows are embedded

    def run(self, entries: Sequence[Entry], workers: int) -> Generator[Outcome, None, None]:
        """Yields one outcome for each entry."""
        yield from ((entry, entry.fault) for entry in entries if entry.fault)
        valid = [entry for entry in entries if not entry.fault]
        start = 0
        while start < len(valid):
            start, unfinished = yield from self._run_batched(valid, start, workers)
            yield from ((entry, self._run_alone(entry)) for entry in unfinished)

    def check_against(self, stored: Mapping[str, Mapping[Layer, Tensor]], entries: Sequence[Entry]) -> None:
        """Compute a stored text, image and video row again, and raise if one comes out differently.

        This is for folders of the first release, which ignored some settings of tokenizers and processors.
        """
        samples = {(bool(entry.images), bool(entry.video)): entry for entry in entries if entry.id in stored}
        for entry in samples.values():
            if isinstance(result := self._run_alone(entry), str):
                continue  # Its files may have been removed since.
            for layer, vectors in stored[str(entry.id)].items():
                old, new = vectors.float().flatten(), result[1][layer].float().flatten()
                if old.shape != new.shape or torch.dist(old, new) > _RELATIVE_TOLERANCE * old.norm():
                    raise StorageError(
                        f"line {entry.line} (id {entry.id!r}) was stored by an earlier zoo, which read this model's "
                        "tokenizer or processor files differently; the folder can be read, but to add rows, "
                        "give --out a new folder"
                    )

    def _run_batched(
        self, entries: Sequence[Entry], start: int, workers: int
    ) -> Generator[Outcome, None, tuple[int, Iterable[Entry]]]:
        """Decode ahead and run in batches, up to the first fault that may not be its row's alone.

        Memory, for one, can run out because of a neighbour in the batch or in another thread. Returns where to go on,
        and the entries that were begun and have no outcome.
        """
        indices = range(start, len(entries))
        end = start
        in_flight, unreadable = deque[Entry](), deque[Outcome]()
        decoded = prefetch(
            lambda row: self._decode(entries[row]), indices, _token_count, self.extractor.batch_tokens, workers
        )

        def rows() -> Iterator[tuple[Origin, Row]]:
            nonlocal end
            with contextlib.suppress(
                Exception
            ):  # The row stays in `in_flight`, and its fault is reported if it recurs.
                for index in indices:
                    in_flight.append(entries[index])
                    end = index + 1
                    if isinstance(result := next(decoded), str):
                        unreadable.append((in_flight.pop(), result))
                    else:
                        yield result[0], self.reader.row(result[1])

        with contextlib.closing(decoded):
            try:
                for origin, features in self.extractor.run(rows()):
                    while unreadable:
                        yield unreadable.popleft()
                    result = self._finite_on_host(origin, features)
                    yield in_flight.popleft(), result
            except Exception as error:
                logging.getLogger("zoo").warning(f"a pass failed, so its rows run one at a time: {reason_for(error)}")
        yield from unreadable
        return end, in_flight

    def _run_alone(self, entry: Entry) -> _Result:
        """Runs one row. Raises only if the model cannot run even one token, which is no fault of the row's."""
        try:
            if isinstance(decoded := self._decode(entry), str):
                return decoded
            row = self.reader.row(decoded[1])
        except Exception as error:
            return reason_for(error)
        try:
            return self._finite_on_host(*next(self.extractor.run([(decoded[0], row)])))
        except Exception as error:
            reason = reason_for(error)
        del decoded, row  # Free their pixels, so that only the model itself can fail the one-token trial.
        length = 1 + (self.embedding.unpooled_tokens if self.embedding else 0)
        next(self.extractor.run([(None, Row(torch.zeros(length, dtype=torch.int64, device="cpu")))]))
        return reason

    def _decode(self, entry: Entry) -> _Decoded:
        recipe = self.recipe
        if self.embedding:
            try:
                origin = Origin.of(entry, self.source)
                return origin, self.embedding.prepare(entry.to_embed(self.source, recipe.options))
            except InputError as error:
                return str(error)
        prompt: Any = entry.text
        if not recipe.raw:
            system = entry.system or recipe.system
            prompt = [{"role": "system", "content": system}] if system else []
            prompt.append({"role": "user", "content": entry.content(self.source, recipe.options)})
        elif entry.sources or entry.system:
            return "an image, a video or a system message needs the chat template, which --raw leaves out"
        try:
            origin = Origin.of(entry, self.source)
            rendering = TemplateOptions(recipe.thinking, None, recipe.raw, recipe.add_generation_prompt)
            return origin, self.reader.prepare(prompt, rendering)
        except InputError as error:
            return str(error)

    def _finite_on_host(self, origin: Origin, features: Mapping[Layer, Tensor]) -> _Result:
        first_axis = 1 if self.extractor.pool in RAGGED else 0  # Several streams are stored side by side.
        features = {layer: tensor.flatten(first_axis).to("cpu", copy=True) for layer, tensor in features.items()}
        try:
            self.extractor.require_finite(features, "its features")
        except NumericalError as error:
            return str(error)
        return origin, features


def store(outcomes: Iterable[Outcome], writer: Writer, report: Callable[[int, str | None], None]) -> None:
    """Writes the outcomes, and reports each one's line, with the reason if it failed. No finished row is lost."""
    try:
        for entry, outcome in outcomes:
            if isinstance(outcome, str):
                writer.fail(entry, outcome)
            else:
                writer.add(entry, *outcome)
            which = f" (id {entry.id!r})" if entry.id else ""
            report(entry.line, outcome + which if isinstance(outcome, str) else None)
    except BaseException:
        with contextlib.suppress(StorageError):  # The first fault is the one to report.
            writer.save()
        raise
    writer.save(complete=True)


def size_of(outcome: Outcome) -> int:
    return 0 if isinstance(outcome[1], str) else sum(tensor.nbytes for tensor in outcome[1][1].values())


def reason_for(error: Exception) -> str:
    if isinstance(error, ZooError):
        return str(error)
    if is_out_of_memory(error):
        return "out of memory; use a shorter text, or a lower max_pixels or num_frames"
    return f"{type(error).__name__}: {error}"


def _token_count(decoded: _Decoded) -> int:
    return 0 if isinstance(decoded, str) else len(decoded[1].ids)

"""One pass of the model with its sampling. The host fills the buffers; the device's part never waits for the host."""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from zoo.cache.pool import CachedSequence, Pool, locate
from zoo.choices import MAX_RUNNING
from zoo.devices import kind_of
from zoo.engine.buffers import MAX_VERIFIED, Buffers, Download
from zoo.engine.cheap_head import CheapHead
from zoo.engine.prompt_scores import score_tokens
from zoo.engine.recordings import Recordings, Shape, Work
from zoo.kernels import Segments
from zoo.kernels.fusions.sampling import GENERATED, SEEN
from zoo.kernels.table import Kernels
from zoo.lora.routing import for_all_tokens, routed
from zoo.models.batch import Batch
from zoo.models.layers.lookup import Lookup, lookups_of
from zoo.models.network import Network
from zoo.models.positions import Cursor, Placement, visual_tokens
from zoo.sampling.sample import SampledToken, SamplerInput, SamplerMode, read_sampled, sample
from zoo.sampling.settings import SamplingParams

# The numbers of rows that steps are recorded for. An idle row is nearly free on a GPU, and is not on a CPU.
BUCKETS = {"cpu": (), "gpu": (1, 2, 4, 8, 16, 24, 32, 48, *range(64, 513, 32))}
_NARROWEST_TABLE = {"cpu": 8, "gpu": 512}  # A wider table is a new shape, and only the CPU kernels work for its width.
RUNS_AHEAD = {"gpu"}  # A CPU has done a step by the time that it is queued.
_IDLE = SamplerInput(SamplingParams())


@dataclass(frozen=True)
class Row:
    """What one sequence adds in a step. The pool has room for it."""

    sequence: CachedSequence | None  # None for a row that only fills a shape
    ids: list[int]
    placement: Placement
    sampler_inputs: list[SamplerInput]  # for its last tokens
    known_ids: Sequence[int] = ()  # all of the sequence's so far, those that it has yet to read included
    adapter: int = 0
    scored_ids: Sequence[int] = ()  # the id after each of its first tokens, if their log-probabilities are wanted


@dataclass(frozen=True)
class RunResult:
    """What one pass gives for each row. The device may still be at work, and the tensors last until the next pass."""

    download: Download
    places: Sequence[slice]  # of each row among all that was sampled
    tokens: Tensor | None  # all that were sampled, on the device, for `run_after`
    counts: Sequence[int] = ()  # of each row's tokens
    packed: Sequence[Tensor] = ()  # the embeddings and what a draft head reads, which begin with those tokens
    scores: Sequence[Sequence[SampledToken]] = ()  # of each row's `scored_ids`, if any row has some

    @functools.cached_property
    def embeddings(self) -> Sequence[Tensor]:
        return self.packed[0][: sum(self.counts)].split(list(self.counts))

    @functools.cached_property
    def hidden(self) -> Sequence[Tensor]:
        return self.packed[1][: sum(self.counts)].split(list(self.counts))

    def wait(self) -> list[list[SampledToken]]:
        """The tokens that were sampled, by row."""
        results = self.download.wait()
        sampled = read_sampled(results) if results else []
        return [sampled[place] for place in self.places]

    def of_rows(self, rows: list[int]) -> "RunResult":
        """Only the tokens of these rows, in this order."""
        if rows == list(range(len(self.places))):
            return self
        return RunResult(self.download, [self.places[row] for row in rows], None)


class ModelRunner:
    def __init__(
        self, network: Network, pool: Pool, vocab_size: int, record: bool, max_running: int = MAX_RUNNING
    ) -> None:
        """Only the first `vocab_size` ids can be sampled. The head may have more rows than the tokenizer has tokens."""
        self.network = network
        self.pool = pool
        self.vocab_size = vocab_size
        self.max_running = max_running
        self.buffers = Buffers(network, max_running)
        self.recordings = Recordings(network, record)
        self.cheap_head = CheapHead(network, vocab_size)
        self._kind = kind_of(network.device)
        self.narrowest_table = _NARROWEST_TABLE[self._kind]
        self.lookups: Sequence[Lookup] = [*lookups_of(network).values()]
        self._snapshots: list[Tensor] = []
        self.even_segments = functools.cache(functools.partial(_even_segments, network.device))

    @property
    def max_verified(self) -> int:
        """The most tokens in a step that checks drafts. More would slow a CPU, and each needs a snapshot of slots."""
        return 16 if self._kind == "cpu" or self.pool.has_slots else MAX_VERIFIED

    @property
    def buckets(self) -> Sequence[int]:
        sizes = BUCKETS[self._kind]
        return [*(size for size in sizes if size < self.max_running), self.max_running] if sizes else ()

    def bucket(self, rows: int, width: int) -> int:
        """The number of rows that a step is padded to, so that few recordings serve every size of batch."""
        sizes = self.buckets if self.recordings.active else ()
        return next(
            (size for size in sizes if size >= rows and (width == 1 or size * width <= self.max_verified)), rows
        )

    @property
    def can_run_ahead(self) -> bool:
        """Whether queueing a step takes the host little time, and the device then works by itself."""
        return self._kind in RUNS_AHEAD and self.recordings.active and not self.lookups

    def can_burst(self, rows: int) -> bool:
        """Whether a decode step of so many rows is a tape with no idle row, whose inputs nothing else is waiting on."""
        return self.recordings.tapes(rows) and self.bucket(rows, 1) == rows and not (self.can_run_ahead or self.lookups)

    def run(self, rows: Sequence[Row], decodes_only: bool) -> RunResult:
        """The rows of a step that `decodes_only` have one length, and sample after every token."""
        return self._run(rows, decodes_only, None)

    def run_after(self, rows: Sequence[Row], tokens: Tensor) -> RunResult:
        """Decode the same rows as the last pass. Their ids are its `tokens`, which the host has not seen yet."""
        result = self._run(rows, True, tokens)
        self.pool.last_queued = result.download.arrived
        return result

    def _run(self, rows: Sequence[Row], decodes_only: bool, tokens: Tensor | None) -> RunResult:
        live = len(rows)
        width = len(rows[0].ids)
        if decodes_only and self.bucket(live, width) > live:
            idle = Row(None, [0] * width, Placement(np.zeros((3, width), np.int64), [], Cursor()), [_IDLE] * width)
            rows = [*rows, *[idle] * (self.bucket(live, width) - live)]
        final_hidden: list[Tensor] = []
        is_scored = any(row.scored_ids for row in rows)
        shape, work = self.prepare(rows, decodes_only, tokens, final_hidden.append if is_scored else None)
        counts = [len(row.ids) for row in rows]
        hidden, *results = self.recordings.run(shape, sum(counts), work) if decodes_only else work()
        ends = itertools.accumulate(len(row.sampler_inputs) for row in rows[:live])
        return RunResult(
            Download(results),
            list(itertools.starmap(slice, itertools.pairwise([0, *ends]))),
            results[0] if results else None,
            counts[:live],
            (self.buffers.embeddings, hidden),
            list(map(self._score, rows, final_hidden[0].split(counts))) if is_scored else (),
        )

    def _score(self, row: Row, hidden: Tensor) -> list[SampledToken]:
        if not row.scored_ids:
            return []
        with routed(for_all_tokens(row.adapter, hidden.device)):
            return score_tokens(self.network, hidden[: len(row.scored_ids)], row.scored_ids, self.vocab_size)

    def prepare(
        self, rows: Sequence[Row], decodes_only: bool, tokens: Tensor | None = None,
        take_final_hidden: Callable[[Tensor], object] | None = None,
    ) -> tuple[Shape, Work]:  # fmt: skip
        """Upload the inputs. Returns the step's shape, and its work, which gives the hidden states and the tokens."""
        network, counts = self.network, [len(row.ids) for row in rows]
        sampler_inputs = [sampler_input for row in rows for sampler_input in row.sampler_inputs]
        mode = SamplerMode.of(sampler_inputs, self.vocab_size)
        placements = [row.placement for row in rows]
        is_routed = any(row.adapter for row in rows)
        ids, positions, numbers, marks, offset_ids, offsets, adapters, *indices = self.buffers.upload(
            [
                np.array([token for row in rows for token in row.ids], np.int64),
                np.concatenate([placement.positions for placement in placements], axis=1),
                *mode.arrays(sampler_inputs),
                *mode.offset_arrays(sampler_inputs),
                np.repeat(np.array([row.adapter for row in rows], np.int64), counts) if is_routed else None,
                *locate([row.sequence for row in rows], counts, self.narrowest_table),
                *(() if decodes_only else _packing(rows)),
                *(_look_up(lookup, rows) for lookup in self.lookups),
            ]
        )
        looked_up: dict[nn.Module, Tensor] = {lookup: indices.pop() for lookup in reversed(self.lookups)}
        if tokens is not None:
            torch.clamp(tokens, min=0, out=ids)  # A request whose logits were not finite ends, but needs a valid id.
            if marks is not None:
                marks.scatter_(1, ids[:, None], SEEN | GENERATED)
        picked = None
        if decodes_only:
            segments = self.even_segments(len(rows), counts[0])
        else:
            *indices, uploaded_starts, parents, picked = indices
            segments = replace(Segments.of(counts), starts=uploaded_starts, parents=parents)
        snapshots = self._room_for_snapshots(len(ids)) if decodes_only and counts[0] > 1 else ()
        stored = self.pool.describe(indices, snapshots)
        visual = visual_tokens(placements, network.device)
        is_taped = decodes_only and self._kind == "cpu" and self.recordings.active
        shortlist = self.cheap_head.shortlist_for(sampler_inputs) if is_taped and not is_routed else None
        buffers = self.buffers

        def work() -> list[Tensor]:
            batch = Batch(segments, positions, stored, visual, ids=ids, looked_up=looked_up)
            with routed(adapters):
                embeddings = buffers.embeddings[: len(ids)].copy_(network.embed(ids, visual))
                hidden, for_drafts = _run_blocks(network, embeddings, batch)
            if take_final_hidden:
                take_final_hidden(hidden)
            if not sampler_inputs:
                return [for_drafts]
            with routed(adapters if adapters is None or picked is None else adapters.index_select(0, picked)):
                if shortlist:
                    logits = shortlist.logits(hidden, numbers)
                else:
                    logits = network.logits(hidden if picked is None else hidden.index_select(0, picked))
            backend = _sampling_backend(network.kernels, logits)
            return [for_drafts, *sample(logits, numbers, marks, mode, offsets=(offset_ids, offsets), backend=backend)]

        moves = self.pool.pages.moves + self.pool.states.moves
        sizes = len(rows), counts[0], indices[1].shape[1], mode, shortlist is not None, is_routed
        return Shape("model", moves, sizes), work

    def roll_back(self, sequence: CachedSequence, token: int) -> None:
        """After a step that checked drafts, set a sequence's slot to its snapshot after this token of the step."""
        if self._snapshots:
            targets = [states[sequence.next_state] for states in self.pool.states.tensors]
            torch._foreach_copy_(targets, [snapshots[token] for snapshots in self._snapshots])

    @torch.inference_mode(False)
    def _room_for_snapshots(self, tokens: int) -> list[Tensor]:
        if not self._snapshots:
            self._snapshots = [
                slots.new_empty(self.max_verified, *slots.shape[1:]) for slots in self.pool.states.tensors
            ]
        return [snapshots[:tokens] for snapshots in self._snapshots]


def _run_blocks(network: Network, embeddings: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """The final hidden states, and what a draft head reads: the same, or several streams after the last block."""
    if embeddings.dim() == 2:
        return (hidden := network(embeddings, batch)), hidden
    last_two = deque[Tensor](maxlen=2)
    return network(embeddings, batch, lambda layer, hidden: last_two.append(hidden)), last_two[0]


def _look_up(lookup: Lookup, rows: Sequence[Row]) -> NDArray[np.float32]:
    """Read the rows of a table that this step needs, and have the disk begin on those of each prompt's next chunk."""
    windows, upcoming = [], []
    for row in rows:
        start, count = row.sequence.length if row.sequence else 0, len(row.ids)
        earlier = row.known_ids[max(0, start - lookup.reach) : start]
        both = lookup.windows([*row.ids, *row.known_ids[start + count : start + 2 * count]], earlier)
        windows.append(both[:count])
        upcoming.append(both[count:])
    values = lookup.read(np.concatenate(windows))
    lookup.read_ahead(np.concatenate(upcoming))
    return values


def _packing(rows: Sequence[Row]) -> list[NDArray[np.int32]]:
    """Where the rows start, their parents, and the tokens after which to sample."""
    starts = np.cumsum([0, *(len(row.ids) for row in rows)], dtype=np.int32)
    return [starts, np.full(len(rows), -1, np.int32), starts[1:][[bool(row.sampler_inputs) for row in rows]] - 1]


def _sampling_backend(kernels: Kernels, logits: Tensor) -> str:
    return "cpu" if kernels._runs_cpu_kernels(logits) else "triton" if kernels.can_fuse(logits) else "reference"


def _even_segments(device: torch.device, rows: int, width: int) -> Segments:
    return Segments.of([width] * rows, device=device)

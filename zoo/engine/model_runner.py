"""One pass of the model with its sampling. The host fills the buffers; the device's part never waits for the host."""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from zoo.cache.pool import CachedSequence, Pool, locate
from zoo.devices import kind_of
from zoo.engine.buffers import MAX_VERIFIED, Buffers
from zoo.engine.recordings import Recordings, Work
from zoo.kernels import Segments
from zoo.models.batch import Batch
from zoo.models.network import Network
from zoo.models.positions import Cursor, Placement, visual_tokens
from zoo.sampling.sample import SampledToken, SamplerInput, SamplerMode, read_sampled, sample
from zoo.sampling.settings import SamplingParams

# The numbers of rows that steps are recorded for. An idle row is nearly free on a GPU, and is not on a CPU.
BUCKETS = {"cpu": (), "gpu": (1, 2, 4, 8, 16, 24, 32)}
_NARROWEST_TABLE = {"cpu": 8, "gpu": 512}  # A wider table is a new shape, and only the CPU kernels work for its width.
_IDLE = SamplerInput(SamplingParams())


@dataclass(frozen=True)
class Row:
    """What one sequence adds in a step. The pool has room for it."""

    sequence: CachedSequence | None  # None for a row that only fills a shape
    ids: list[int]
    placement: Placement
    sampler_inputs: list[SamplerInput]  # for its last tokens


@dataclass(frozen=True)
class RunResult:
    """What one pass gave for each row. The tensors last until the next step."""

    sampled: list[list[SampledToken]]  # by row
    embeddings: Sequence[Tensor]
    hidden: Sequence[Tensor]


class ModelRunner:
    def __init__(self, network: Network, pool: Pool, vocab_size: int, record: bool) -> None:
        """Only the first `vocab_size` ids can be sampled. The head may have more rows than the tokenizer has tokens."""
        self.network = network
        self.pool = pool
        self.vocab_size = vocab_size
        self.buffers = Buffers(network)
        self.recordings = Recordings(network, record)
        self._kind = kind_of(network.device)
        self.narrowest_table = _NARROWEST_TABLE[self._kind]
        self._snapshots: list[Tensor] = []
        self.even_segments = functools.cache(functools.partial(_even_segments, network.device))

    @property
    def max_verified(self) -> int:
        """The most tokens in a step that checks drafts. More would slow a CPU, and each needs a snapshot of slots."""
        return 16 if self._kind == "cpu" or self.pool.has_slots else MAX_VERIFIED

    def bucket(self, rows: int, width: int) -> int:
        """The number of rows that a step is padded to, so that few recordings serve every size of batch."""
        sizes = BUCKETS[self._kind] if self.recordings.active else ()
        return next(
            (size for size in sizes if size >= rows and (width == 1 or size * width <= self.max_verified)), rows
        )

    def run(self, rows: Sequence[Row], decodes_only: bool) -> RunResult:
        """The rows of a step that `decodes_only` have one length, and sample after every token."""
        live = len(rows)
        if decodes_only:
            width = len(rows[0].ids)
            idle = Row(None, [0] * width, Placement(np.zeros((3, width), np.int64), [], Cursor()), [_IDLE] * width)
            rows = [*rows, *[idle] * (self.bucket(live, width) - live)]
        shape, work = self.prepare(rows, decodes_only)
        counts = [len(row.ids) for row in rows]
        hidden, *results = self.recordings.run(shape, sum(counts), work) if decodes_only else work()
        sampled = iter(read_sampled(results) if results else ())
        return RunResult(
            [[next(sampled) for _ in row.sampler_inputs] for row in rows[:live]],
            self.buffers.embeddings[: sum(counts)].split(counts)[:live],
            hidden.split(counts)[:live],
        )

    def prepare(self, rows: Sequence[Row], decodes_only: bool) -> tuple[Hashable, Work]:
        """Fill the buffers. Returns the step's shape, and its work, which gives the hidden states and the tokens."""
        network, buffers, counts = self.network, self.buffers, [len(row.ids) for row in rows]
        sampler_inputs = [sampler_input for row in rows for sampler_input in row.sampler_inputs]
        mode = SamplerMode.of(sampler_inputs, self.vocab_size)
        ids = buffers.by_token("ids", np.array([token for row in rows for token in row.ids], np.int64))
        placements, embeddings = [row.placement for row in rows], buffers.embeddings[: len(ids)]
        positions = buffers.by_token(
            "positions", np.concatenate([placement.positions for placement in placements], axis=1)
        )
        visual = visual_tokens(placements, network.device)
        indices = buffers.indices("model", locate([row.sequence for row in rows], counts, self.narrowest_table))
        stored = self.pool.describe(
            indices, self._room_for_snapshots(len(ids)) if decodes_only and counts[0] > 1 else ()
        )
        numbers = marks = picked = None
        if mode.draws or mode.marked:
            numbers = buffers.by_row(
                "numbers",
                np.array([sampler_input.numbers(self.vocab_size) for sampler_input in sampler_inputs], np.float64),
            )
        if mode.marked:
            blank = np.zeros(self.vocab_size, np.uint8)
            marks = buffers.by_row(
                "marks",
                np.stack(
                    [blank if sampler_input.marks is None else sampler_input.marks for sampler_input in sampler_inputs]
                ),
            )
        if decodes_only:
            segments = self.even_segments(len(rows), counts[0])
        else:
            segments, ends = Segments.of(counts, device=network.device), np.cumsum(counts) - 1
            picked = buffers.by_row("picked", ends[[bool(row.sampler_inputs) for row in rows]])

        def work() -> list[Tensor]:
            batch = Batch(segments, positions, stored, visual, ids=ids)
            hidden = network(embeddings.copy_(network.embed(ids, visual)), batch)
            if not sampler_inputs:
                return [hidden]
            logits = network.logits(hidden if picked is None else hidden.index_select(0, picked))
            return [hidden, *sample(logits, numbers, marks, mode)]

        memory = self.pool.pages.moves, self.pool.states.moves
        return (len(rows), counts[0], indices[1].shape[1], mode, *memory), work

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


def _even_segments(device: torch.device, rows: int, width: int) -> Segments:
    return Segments.of([width] * rows, device=device)

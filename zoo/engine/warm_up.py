"""Steps of every class that a real load will meet, on made-up tokens, so that no client waits for a compiler.

On a GPU they also tune the kernels, and record the decode steps for the usual sampling.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from zoo.cache.pool import CachedSequence, Pool
from zoo.devices import kind_of
from zoo.engine import limits
from zoo.engine.engine import Engine
from zoo.engine.model_runner import Row
from zoo.engine.step import ROW_WIDTHS
from zoo.errors import CacheFullError
from zoo.kernels import Segments
from zoo.models.batch import Batch
from zoo.models.positions import Cursor, Placement
from zoo.sampling.sampler import Sampler
from zoo.sampling.settings import SamplingParams

# The kernels choose their tiles by classes of size. These have one of each class, and mostly its largest.
_PROMPT_LENGTHS = {"cpu": (40,), "gpu": (2, 4, 8, 16, 32, 64, 256, 512, 1024)}
_PICTURE_SIDES = {"cpu": (8,), "gpu": (2, 4, 8, 10, 16, 32, 64, 96)}  # in patches


def steps(engine: Engine, usual: SamplingParams, speculates: bool) -> Sequence[Callable[[], None]]:
    """A warm-up, in parts to be counted. The largest decode steps come first, so the others reuse their memory."""
    network, kind = engine.network, kind_of(engine.network.device)
    run = functools.partial(functools.partial, _run, engine)
    lengths = [length for length in _PROMPT_LENGTHS[kind] if length <= network.config.context_length]
    batches = engine.runner.buckets[::-1] or (min(4, engine.runner.max_running), 1)
    work = [run([1] * (batches[0] - 1) + lengths[-1:], usual)]
    if kind == "gpu":
        work += [run([min(limits.prefill_chunk(network), network.config.context_length)], usual)]
        work += [run([length], usual) for length in lengths]
        work += [run([length] * count, usual) for length in lengths[:5] for count in (2, 5)]
    widths = ROW_WIDTHS if speculates else (1,)
    shapes = [(rows, width) for rows in batches for width in widths]
    fitting = [(rows, width) for rows, width in shapes if width == 1 or rows * width <= engine.runner.max_verified]
    work += [run([width] * rows, usual, decodes=True) for rows, width in fitting]
    if kind == "gpu":  # Each kind of sampling has kernels of its own.
        kinds = SamplingParams(), SamplingParams(temperature=1), SamplingParams(temperature=1, top_k=20)
        work += [run([1], replace(other, presence_penalty=penalty)) for other in kinds for penalty in (0, 1)]
    sides = _PICTURE_SIDES[kind] if network.tower else ()
    return work + [functools.partial(_look, engine, side) for side in sides]


@contextlib.contextmanager
def scratch_sequences(pool: Pool, count: int) -> Iterator[list[CachedSequence]]:
    """A step that does not fit the cache is left out, since no real load can meet it either."""
    sequences = [CachedSequence() for _ in range(count)]
    with pool.lock, torch.no_grad(), contextlib.suppress(CacheFullError):
        try:
            yield sequences
        finally:
            pool.release(sequences)


def made_up_row(
    engine: Engine, sequence: CachedSequence | None, ids: list[int], settings: SamplingParams, decodes: bool
) -> Row:
    sampler = Sampler(replace(settings, seed=0), [0], engine.runner.vocab_size, None)
    placement = Placement(np.zeros((3, len(ids)), np.int64), [], Cursor())
    return Row(sequence, ids, placement, sampler.sampler_inputs(ids[1:] if decodes else []))


def _run(engine: Engine, counts: Sequence[int], settings: SamplingParams, decodes: bool = False) -> None:
    """The rows are idle ones. States for a full batch would grow the pool for good, at the cost of its pages."""
    with scratch_sequences(engine.pool, 1) as (sequence,):
        engine.pool.reserve(sequence, 1)  # Idle rows read the first page, so there has to be one.
        engine.notice_changes()
        rows = [made_up_row(engine, None, [0] * count, settings, decodes) for count in counts]
        result = engine.runner.run(rows, decodes)
        if engine.drafter:
            _run_draft_head(engine, counts, torch.cat(list(result.embeddings)), torch.cat(list(result.hidden)))
        result.wait()


def _run_draft_head(engine: Engine, counts: Sequence[int], embeddings: torch.Tensor, hidden: torch.Tensor) -> None:
    assert engine.drafter
    pool, device = engine.drafter.pool, engine.network.device
    with scratch_sequences(pool, len(counts)) as sequences, pool.extending(sequences, counts) as stored:
        positions = torch.zeros(3, sum(counts), dtype=torch.int64, device=device)
        engine.drafter.head(embeddings, hidden, Batch(Segments.of(counts, device=device), positions, stored))


@torch.no_grad()
def _look(engine: Engine, side: int) -> None:
    network, tower = engine.network, engine.network.require_tower()
    side += -side % tower.config.spatial_merge_size
    patches = torch.zeros(side * side, tower.config.patch_values, device=network.device, dtype=network.dtype)
    tower(patches, [(1, side, side)])

"""The launches of a CPU's decode step at a model's published sizes, on weights of zeros that take no memory."""

import mmap
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch

from zoo.cache.pool import CachedSequence, Pool
from zoo.engine.model_runner import ModelRunner, Row
from zoo.kernels.cpu import machine_code, product
from zoo.kernels.cpu.tape import Tape
from zoo.kernels.quantized import allocate, map_parts
from zoo.kernels.table import Kernels
from zoo.loading.plan import with_fused_experts
from zoo.loading.recipes import format_for
from zoo.models import Config
from zoo.models.layers.state import declared_states
from zoo.models.layers.weights import declared_weights, set_weight
from zoo.models.network import build_on_meta
from zoo.models.positions import Cursor, Placement
from zoo.sampling.sample import SamplerInput
from zoo.sampling.settings import SamplingParams

BLOCKS, CONTEXT = 4, 4096


class Launch(NamedTuple):
    kernel: str
    programs: int
    waits: bool  # whether a barrier follows


def _zeros(like: torch.Tensor) -> torch.Tensor:
    memory = mmap.mmap(-1, like.nbytes + 1, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(memory, dtype=torch.uint8)[: like.nbytes].view(like.dtype).view(like.shape)


@torch.no_grad()
def decode_launches(folder: Path, format: str | None, threads: int) -> list[Launch]:
    """Of one token after CONTEXT, through the first BLOCKS blocks and the head. They are sized for so many threads."""
    config = with_fused_experts(Config.read(folder).first(BLOCKS))
    network = build_on_meta(config, Kernels.choose("cpu")._rounding(None))
    network.decoder.embed_tokens.activations = torch.empty(0)
    for _, owner, attribute, declaration in declared_weights(network):
        plain = getattr(owner, attribute).bfloat16()
        stored = allocate(plain.shape, format, "meta") if format and format_for(declaration, format) else plain
        set_weight(owner, attribute, map_parts(_zeros, stored))
    pool, sequence, tape = Pool(declared_states(network), network.device, torch.float16, None), CachedSequence(), Tape()
    pool.reserve(sequence, CONTEXT - 1)
    pool.advance(sequence, CONTEXT - 1)
    pool.reserve(sequence, 1)
    row = Row(sequence, [0], Placement(np.zeros((3, 1), np.int64), [], Cursor()), [SamplerInput(SamplingParams())])
    with mock.patch.object(product, "get_num_threads", lambda: threads):
        _, work = ModelRunner(network, pool, config.vocab_size, record=False).prepare([row], decodes_only=True)
        work()  # The first pass makes the rotation's tables.
        tape.record(work)
    names = {address: symbol.split("-")[0].rpartition("._")[2] for symbol, address in machine_code._addresses.items()}
    steps: list[Any] = tape.steps
    (series,) = steps
    return [Launch(names[address], programs, bool(waits)) for programs, waits, address, *_ in series.launches]


def stages(launches: list[Launch]) -> list[tuple[str, int]]:
    """The first kernel and all the programs between each two barriers."""
    found, begins = list[tuple[str, int]](), True
    for launch in launches:
        kernel, programs = (launch.kernel, 0) if begins else found.pop()
        found.append((kernel, programs + launch.programs))
        begins = launch.waits
    return found

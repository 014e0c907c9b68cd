"""`delta_rule` on a GPU: which segments go to which of the kernels in `gpu_kernels.py`, and with what tiles."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from zoo.devices import dtype_name
from zoo.errors import KernelError
from zoo.kernels.gpu.launch import card, launch
from zoo.kernels.gpu.tiles import MIN_DOT, Tile, padded, scalar_dots
from zoo.kernels.gpu.tuning import describe_size, run_fastest
from zoo.kernels.layout import Segments, States, block_slots, generation_launches, state_tensors, unit_stride
from zoo.kernels.ops.delta_rule.gpu_kernels import _prepare, _recur, _scan

_MAX_RECURRENT_TOKENS = 8  # Covers decoding and the verification of speculative drafts.
_MAX_DIM = 128  # The tiles of one chunk must fit in shared memory.
_TRITON_VERSION = tuple(map(int, triton.__version__.split(".")[:2]))


def sizes_of(q: Tensor, v: Tensor) -> dict[str, int]:
    """The constexpr sizes that every kernel takes."""
    return {"HEADS": v.shape[1], "K": q.shape[2], "V": v.shape[2], "K_BLOCK": padded(q.shape[2])}


def reading_of(q: Tensor, v: Tensor) -> dict[str, float]:
    """The further constexprs of the kernels that read raw q and k."""
    return {"GROUP": v.shape[1] // q.shape[1], "SCALE": 1 / math.sqrt(q.shape[2])}


def describe(q: Tensor, v: Tensor) -> str:
    return f"{v.shape[1]} x {q.shape[2]} x {v.shape[2]}, {dtype_name(q.dtype)}"


def chunk_tiles(q: Tensor, chunk: int) -> list[Tile]:
    """For the kernels that give each chunk a program."""
    return [Tile(chunk, chunk, 8, 1), *[Tile(chunk, chunk, 4, 1)] * (not scalar_dots(q))]


def scan_tiles(v: Tensor, chunk: int) -> list[Tile]:
    """Chunk x the state's columns. With V = 128, 32 columns make four programs a head, so 32 heads fill a GPU."""
    gpu = card(v.device)
    stages = 2 if gpu.shared_memory > 160_000 else 1  # A stage takes 60 kB.
    if gpu.capability >= 100 and _TRITON_VERSION < (3, 8):
        # There, this recurrence has been seen to give other results at each call with 4 or 8 warps:
        # https://github.com/triton-lang/triton/issues/10590
        return [Tile(chunk, 32, 2, stages), Tile(chunk, MIN_DOT, 2, stages)]
    if scalar_dots(v):
        return [Tile(chunk, 32 if gpu.matrix_units else MIN_DOT, 8, stages)]
    return [
        Tile(chunk, 32, 8, stages),
        Tile(chunk, 32, 4, stages),
        Tile(chunk, MIN_DOT, 4, stages),
        Tile(chunk, 64, 8, 1),
    ]


def _writing_nowhere(states: States | None) -> States | None:
    return states and replace(states, write=torch.full_like(states.write, -1))


def prepare(
    q: Tensor, k: Tensor, v: Tensor, gates: Sequence[Tensor | None], segments: Segments, chunk: int,
    inverses: Tensor | None = None, singles: int = 0,
) -> list[Tensor]:  # fmt: skip
    """Compute the terms that do not depend on the state, for all but the first `singles` segments, which are tokens.

    Returns d Q, D[last] K and W [T, heads, K], U [T, heads, V], lower(Q K^T * D) [T, heads, chunk] and d [T, heads].
    `inverses` [T, heads, chunk] is filled with A if it is given.
    """
    tokens, heads, value_dim = v.shape
    q_decayed, k_decayed, w = (q.new_empty(tokens, heads, q.shape[2]) for _ in range(3))
    u = q.new_empty(tokens, heads, value_dim)
    scores = q.new_empty(tokens, heads, chunk)
    decays = q.new_empty(tokens, heads, dtype=torch.float32)
    prepared = [q_decayed, k_decayed, w, u, scores, decays]
    first_slot = singles // chunk + singles

    def run(tile: Tile) -> None:
        launch(
            _prepare, (block_slots(segments, chunk) - first_slot, heads),
            q, k, v, *gates, q.stride(0), k.stride(0), v.stride(0), *prepared, inverses,
            segments.starts, len(segments), first_slot, **reading_of(q, v), **sizes_of(q, v),
            V_BLOCK=padded(value_dim), CHUNK=chunk, **tile.options(q.device),
            OPERAND=tl.float32 if q.dtype == torch.float32 else tl.float16,  # For the inverse, bf16 is too coarse.
        )  # fmt: skip

    shape = f"{describe(q, v)}, chunks of {chunk}, {describe_size(tokens, (256,), 'tokens')}"
    run_fastest("delta_rule, within chunks", shape, q.device, chunk_tiles(q, chunk), run)
    return prepared


def scan(
    prepared: Sequence[Tensor], out: Tensor, segments: Segments, states: States | None, parent_states: Tensor | None,
    chunk_states: Tensor | None = None, singles: int = 0,
) -> None:  # fmt: skip
    """Carry the state through the chunks, and write the output [T, heads, V].

    The backward pass gives `chunk_states`. It is filled with the state before each chunk, and `out` with V'.
    """
    q_decayed, _, _, _, scores, _ = prepared
    count, chunk = len(segments) - singles, scores.shape[2]

    def run(states: States | None, tile: Tile) -> None:
        for generation, (order, first, size) in enumerate(generation_launches(segments, singles, count)):
            launch(
                _scan, (size, out.shape[1], triton.cdiv(out.shape[2], tile.columns)), *prepared, out, chunk_states,
                segments.starts, segments.parents, order, first, *state_tensors(states), parent_states,
                **sizes_of(q_decayed, out), COLUMNS=tile.columns, CHUNK=chunk, CHILDREN=generation > 0,
                **tile.options(out.device),
            )  # fmt: skip

    shape = f"{describe(q_decayed, out)}, chunks of {chunk}, {describe_size(count, (1,), 'sequences')}"
    run_fastest(
        "delta_rule, across chunks", shape, out.device, scan_tiles(out, chunk), functools.partial(run, states),
        lambda: functools.partial(run, _writing_nowhere(states)),
    )  # fmt: skip


def _recurrent_tiles(v: Tensor) -> list[Tile]:
    """Programs narrow until one sequence fills the GPU, but not below 8 floats, which are one memory transaction."""
    columns = 32
    while columns > 8 and v.shape[1] * triton.cdiv(v.shape[2], columns) < card(v.device).multiprocessors:
        columns //= 2
    return list(dict.fromkeys([Tile(1, columns, 4, 1), Tile(1, 32, 4, 1), Tile(1, 64, 8, 1), Tile(1, 8, 1, 1)]))


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, segments: Segments,
    *, A_log: Tensor | None = None, dt_bias: Tensor | None = None,
    states: States | None = None, snapshots: Tensor | None = None,
) -> Tensor:  # fmt: skip
    _, heads, value_dim = v.shape
    key_dim = q.shape[2]
    if max(key_dim, value_dim) > _MAX_DIM:
        raise KernelError(f'the triton delta rule takes heads of up to {_MAX_DIM}; use kernels="reference"')
    q, k, v = (unit_stride(x, 2) for x in (q, k, v))
    gates = [None if x is None else x.contiguous() for x in (g, beta, A_log, dt_bias)]
    out = v.new_empty(v.shape)
    parent_states = None
    if segments.has_parents:
        parent_states = v.new_empty(len(segments), heads, key_dim, value_dim, dtype=torch.float32)
    recurrent = len(segments)  # The first so many segments take the recurrent form.
    if segments.longest > _MAX_RECURRENT_TOKENS and snapshots is None:
        recurrent = 0 if segments.has_parents else segments._leading_singles
        chunk = MIN_DOT if not card(q.device).matrix_units else 32 if scalar_dots(q) else 64
        prepared = prepare(q, k, v, gates, segments, chunk, singles=recurrent)
        scan(prepared, out, segments, states, parent_states, singles=recurrent)

    def run(states: States | None, tile: Tile) -> None:
        for generation, (order, first, size) in enumerate(generation_launches(segments, 0, recurrent)):
            launch(
                _recur, (size, heads, triton.cdiv(value_dim, tile.columns)),
                q, k, v, *gates, q.stride(0), k.stride(0), v.stride(0), snapshots, out,
                segments.starts, segments.parents, order, first, *state_tensors(states), parent_states,
                **reading_of(q, v), **sizes_of(q, v), COLUMNS=tile.columns, CHILDREN=generation > 0,
                **tile.options(q.device),
            )  # fmt: skip

    if recurrent:
        size = describe_size(recurrent, (4,), "sequences")
        run_fastest(
            "delta_rule, recurrent", f"{describe(q, v)}{', snapshots' * (snapshots is not None)}, {size}", q.device,
            _recurrent_tiles(v), functools.partial(run, states),
            lambda: functools.partial(run, _writing_nowhere(states)),
        )  # fmt: skip
    return out

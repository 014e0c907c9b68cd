"""Routed SwiGLU experts for x [T, H] and stacks of [E, out, in], with nothing read back to the host.

While few tokens share an expert, each reads its own, in `gpu_by_token.py`. With more, a first kernel sorts the (token,
slot) pairs by expert. They are the rows of two grouped products, the first with SwiGLU in its epilogue, and a last
kernel sums each token's rows, so there are no atomics.
"""

import functools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from zoo.devices import dtype_name
from zoo.kernels.gpu.groups import stack
from zoo.kernels.gpu.launch import launch
from zoo.kernels.gpu.matrix import layout, storage_name
from zoo.kernels.gpu.tiles import all_registers
from zoo.kernels.gpu.tuning import describe_size, run_fastest, size_class
from zoo.kernels.layout import ExpertWeights
from zoo.kernels.ops.experts.gpu_by_token import contract, expand
from zoo.kernels.ops.grouped_project.gpu import product
from zoo.kernels.ops.project.gpu import normalise, project
from zoo.kernels.ops.swiglu.gpu import sigmoid
from zoo.kernels.quantized import Matrix, contiguous, storage
from zoo.kernels.terms import Factors, Norm

TOKEN_CLASSES = (1, 2, 4, 8, 16)
_BY_TOKEN, _SORTED = "by token", "sorted by expert"
_SAVING_THAT_PAYS = 0.1  # of the reads of weights
_BLOCK = 1024


@triton.jit(do_not_specialize=["pairs"])
def _sort(chosen: tl.tensor, order: tl.tensor, counts: tl.tensor, pairs: tl.tensor, BLOCK: tl.constexpr) -> None:
    """One program owns one expert: it counts the pairs of the experts before it, then lists its own after them."""
    expert, first = tl.program_id(0), 0
    for start in range(0, pairs, BLOCK):
        pair = start + tl.arange(0, BLOCK)
        first += tl.sum((tl.load(chosen + pair, pair < pairs, expert) < expert).to(tl.int32))
    end = first
    for start in range(0, pairs, BLOCK):
        pair = start + tl.arange(0, BLOCK)
        is_routed_here = tl.load(chosen + pair, pair < pairs, -1) == expert
        tl.store(order + end + tl.cumsum(is_routed_here.to(tl.int32), 0) - 1, pair, is_routed_here)
        end += tl.sum(is_routed_here.to(tl.int32))
    tl.store(counts + expert, end - first)


@triton.jit
def _combine(
    results: tl.tensor, shares: tl.tensor, shared: tl.tensor,
    shared_gate: tl.tensor, residual: tl.tensor, out: tl.tensor,
    TOP_K: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, place, value = columns < WIDTH, token * WIDTH + columns, tl.zeros((BLOCK,), tl.float32)
    for slot in tl.static_range(TOP_K):
        pair = token * TOP_K + slot
        value += tl.load(shares + pair) * tl.load(results + pair * WIDTH + columns, inside, 0.0).to(tl.float32)
    if shared is not None:
        share = sigmoid(tl.load(shared_gate + token).to(tl.float32))
        value += share * tl.load(shared + place, inside, 0.0).to(tl.float32)
    if residual is not None:
        value += tl.load(residual + place, inside, 0.0).to(tl.float32)
    tl.store(out + place, value, inside)


def experts(
    x: Tensor, weights: ExpertWeights, shares: Tensor, chosen: Tensor,
    *, shared: Tensor | None = None, shared_gate: Tensor | None = None, residual: Tensor | None = None,
    norm: Norm | None = None, shared_expert: Sequence[Matrix] = (), factors: Sequence[Factors | None] = (None, None),
) -> Tensor:  # fmt: skip
    """The op. The last three keywords are those of `fusions.experts`."""
    gate, up, down = stack(weights.gate), stack(weights.up), stack(weights.down)
    (tokens, width), count, top_k = x.shape, gate.shape[0], chosen.shape[1]
    if not tokens:
        return x.clone()
    x, shares, shared_expert = x.contiguous(), shares.contiguous(), list(map(contiguous, shared_expert))
    shared, shared_gate, residual = (None if t is None else t.contiguous() for t in (shared, shared_gate, residual))

    def shared_output(x: Tensor, norm: Norm | None) -> Tensor | None:
        if not shared_expert:
            return shared
        (hidden,) = project(x, shared_expert[:2], activation="swiglu", norm=norm)
        return project(hidden, shared_expert[2:])[0]

    def run_by_token(chosen: Tensor) -> Tensor:
        is_a_slot = bool(shared_expert) and not any(factors) and all(map(_is_like, shared_expert, (gate, up, down)))
        slot = shared_expert if is_a_slot else []
        added = None if is_a_slot else shared_output(x, norm), shared_gate, residual
        hidden = expand(x, [gate, up], chosen, norm, slot[:2], factors[0])
        return contract(hidden, down, shares, chosen, added, slot[2:], factors[1])

    def run_sorted(chosen: Tensor) -> Tensor:
        inputs = normalise(x, norm) if norm else x
        order, counts, out = chosen.new_empty(chosen.numel()), chosen.new_empty(count), x.new_empty(tokens, width)
        launch(_sort, (count,), chosen, order, counts, chosen.numel(), BLOCK=_BLOCK)
        hidden = product(inputs, [gate, up], counts, order, factors[0])
        results = product(hidden, [down], counts, order, factors[1])
        launch(
            _combine, (tokens, triton.cdiv(width, _BLOCK)), results, shares, shared_output(inputs, None), shared_gate,
            residual, out, TOP_K=top_k, WIDTH=width, BLOCK=_BLOCK, **all_registers(x.device),
        )  # fmt: skip
        return out

    def run(chosen: Tensor, way: str) -> Tensor:
        return run_by_token(chosen) if way == _BY_TOKEN else run_sorted(chosen)

    def rehearsal() -> functools.partial[Tensor]:
        """With random routing, since the tokens of a warm-up may all have chosen alike."""
        noise = torch.rand(tokens, count, generator=torch.Generator().manual_seed(0), device="cpu")
        return functools.partial(run, noise.argsort(1)[:, :top_k].contiguous().to(x.device, torch.int32))

    sizes = f"{top_k} of {count} x {gate.shape[1]} x {width} {storage_name(gate)} by {dtype_name(x.dtype)}"
    shape = f"{sizes}{', LoRA' * any(factors)}, {describe_size(tokens, TOKEN_CLASSES, 'tokens')}"
    ways = _ways(size_class(tokens, TOKEN_CLASSES), count, top_k)
    return run_fastest("experts", shape, x.device, ways, functools.partial(run, chosen.contiguous()), rehearsal)


def _ways(tokens: float, count: int, top_k: int) -> Sequence[str]:
    """Sorting comes first once it saves a tenth of the reads, with the tokens routed evenly."""
    if tokens == 1 or tokens > TOKEN_CLASSES[-1]:
        return [_BY_TOKEN if tokens == 1 else _SORTED]
    distinct = count * (1 - (1 - top_k / count) ** tokens)
    return [_SORTED, _BY_TOKEN] if distinct <= (1 - _SAVING_THAT_PAYS) * tokens * top_k else [_BY_TOKEN, _SORTED]


def _is_like(matrix: Matrix, stack: Matrix) -> bool:
    """Whether a kernel that is compiled for the matrices of a stack can read this one too."""
    return matrix.shape == stack.shape[1:] and storage(matrix) == storage(stack) and layout(matrix) == layout(stack)

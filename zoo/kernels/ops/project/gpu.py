"""`project` on a GPU: which of the kernels in `gpu_kernels.py`, or the vendor's library, multiplies a call.

Neighbouring weights of one format share a launch. Up to 64 rows are bound by reading the weights, and the first guess
is zoo's kernel. Above that it is the library for plain weights, unless zoo's epilogue saves a pass over the output.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from zoo.errors import KernelError
from zoo.kernels.gpu import product_tiles
from zoo.kernels.gpu.launch import card, launch
from zoo.kernels.gpu.matrix import layout, tuples_of_pointers, widen
from zoo.kernels.gpu.product_tiles import Product
from zoo.kernels.gpu.tiles import Tile
from zoo.kernels.gpu.tuning import Library, describe_size, run_fastest, size_class
from zoo.kernels.ops.project.gpu_kernels import _project, _round_to_float8, _sum_splits
from zoo.kernels.ops.rms_norm.gpu import rms_norm
from zoo.kernels.ops.swiglu.gpu import swiglu
from zoo.kernels.quantized import Matrix, Quantized, contiguous, storage
from zoo.kernels.terms import Factors, Norm

LIBRARY = Library("hipBLAS" if torch.version.hip else "cuBLAS")
ROW_CLASSES = (1, 16, 32, 64, 256, 1024)
MOST_WIDENED = 1 << 27  # weights that may be copied to a plain matrix for the library


@dataclass(frozen=True)
class _Call:
    """Weights of one format, with all that is added to their products."""

    x: Tensor
    weights: Sequence[Matrix]
    biases: Sequence[Tensor] | None
    activation: str | None
    residual: Tensor | None
    norm: Norm | None
    factors: Sequence[Factors | None]
    narrows: Sequence[Tensor | None]  # x @ A.T for each of the factors
    x_scales: Tensor | None = None  # if x has been rounded to float8
    dtype: torch.dtype | None = None  # of the results, if x has been rounded

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(weight.shape[0] for weight in self.weights[: 1 if self.activation == "swiglu" else None])


def project(
    x: Tensor, weights: Sequence[Matrix], biases: Sequence[Tensor] | None = None,
    *, activation: str | None = None, residual: Tensor | None = None,
    norm: Norm | None = None, factors: Sequence[Factors | None] = (), float8_inputs: bool = False,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The op. The last three keywords, and the activation "gelu_tanh", are those of `fusions.project`."""
    if not x.shape[0]:
        return tuple(x.new_empty(0, weight.shape[0]) for weight in weights[: 1 if activation == "swiglu" else None])
    if norm and (x.shape[0] > 1 or float8_inputs):
        x, norm = normalise(x, norm), None
    x, factors = x.contiguous(), factors or [None] * len(weights)
    reductions = [term.A for term in factors if term]
    narrow = iter(project(x, reductions, norm=norm) if reductions else ())
    narrows = [next(narrow) if term else None for term in factors]

    def launch_key(i: int) -> object:
        return storage(weights[i]), biases[i].dtype if biases and not activation else None

    outs: list[Tensor] = []
    for _, group in itertools.groupby(range(len(weights)), launch_key):
        indices = list(group)
        members = slice(indices[0], indices[-1] + 1)
        call = _Call(
            x, list(map(contiguous, weights[members])),
            [bias.to(biases[indices[0]].dtype).contiguous() for bias in biases[members]] if biases else None,
            activation, None if residual is None else residual.contiguous(), norm, factors[members], narrows[members],
        )  # fmt: skip
        is_fp8 = isinstance(first := call.weights[0], Quantized) and first.format == "fp8"
        outs += _run_fastest(call, float8_inputs and is_fp8)
    return tuple(outs)


def _run_fastest(call: _Call, float8_inputs: bool) -> Sequence[Tensor]:
    rows = call.x.shape[0]
    product = Product.of(call.x, call.weights[0], sum(call.widths), call.activation == "swiglu")
    adapted = any(call.factors)
    saves_a_pass = call.activation == "gelu_tanh" or (bool(call.biases) and call.residual is not None)
    candidates = _candidates(product, size_class(rows, ROW_CLASSES), adapted, saves_a_pass, float8_inputs)
    extras = {
        "norm": call.norm, "bias": call.biases, "LoRA": adapted, "GELU": call.activation == "gelu_tanh",
        "residual": call.residual is not None, "float8 inputs": float8_inputs,
        f"{len(call.widths)} outputs": len(call.widths) > 1,
    }  # fmt: skip
    shape = ", ".join([str(product), *filter(extras.get, extras), describe_size(rows, ROW_CLASSES, "rows")])
    call = _rounded(call) if float8_inputs else call

    def run(candidate: Tile | str) -> Sequence[Tensor]:
        return _launch(call, candidate, product.run) if isinstance(candidate, Tile) else _call_library(call)

    return run_fastest("project", shape, call.x.device, candidates, run)


@functools.cache
def _candidates(
    product: Product, rows: float, adapted: bool, saves_a_pass: bool, float8_inputs: bool
) -> Sequence[Tile | str]:
    if float8_inputs:
        return product_tiles.for_float8_units(product, rows)
    if rows == 1:
        tiles = product_tiles.for_one_row(product)
    elif rows <= 64:
        tiles = product_tiles.for_few_rows(product, int(min(rows, 32) if product.scalar else rows))
    else:
        tiles = product_tiles.for_many_rows(product, rows)
    can_widen = rows > 64 and product.matrices * product.outputs * product.depth <= MOST_WIDENED
    if adapted or (product.quantized and not can_widen):
        return tiles
    prefers_library = rows > 64 and not product.quantized and (product.scalar or not saves_a_pass)
    return [LIBRARY, *tiles] if prefers_library else [*tiles, LIBRARY]


def _launch(call: _Call, tile: Tile, run: int) -> list[Tensor]:
    x, widths, norm = call.x, call.widths, call.norm
    count, depth = x.shape
    outs = [x.new_empty(count, width, dtype=call.dtype) for width in widths]
    programs = triton.cdiv(count, tile.rows) * sum(triton.cdiv(width, tile.columns) for width in widths)
    partials = None
    if tile.splits > 1:
        partials = x.new_empty(tile.splits, programs, 2, tile.columns, tile.rows, dtype=torch.float32)
    low_rank, ranks = _low_rank_arguments(call)
    ending = partials, count, tuple(outs), call.residual, tuple(call.biases) if call.biases else None, *low_rank
    constants = {
        "WIDTHS": widths, **ranks, "ACTIVATION": call.activation,
        "ROWS": tile.rows, "COLUMNS": tile.columns, "SPLITS": tile.splits,
    }  # fmt: skip
    launch(
        _project, (programs, tile.splits),
        x, call.x_scales, norm and norm.weight.contiguous(), norm and norm.eps, *tuples_of_pointers(call.weights),
        *ending, **constants, DEPTH=depth, **layout(call.weights[0]), STEP=tile.step, RUN=run, STAGES=tile.stages,
        OFFSET=float(bool(norm and norm.zero_centered)), **tile.options(x.device),
    )  # fmt: skip
    if partials is not None:
        launch(_sum_splits, (programs,), *ending, **constants, num_warps=4)
    return outs


def _low_rank_arguments(call: _Call) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A weight that has no adapter gets rank 0, and the tensors of one that has."""
    present = [(narrow, term.B.contiguous()) for narrow, term in zip(call.narrows, call.factors, strict=True) if term]
    if not present:
        return (None, None), {"RANKS": None, "ALPHAS": None, "MOST_RANK": 0}
    remaining = iter(present)
    tensors = [next(remaining) if term else present[0] for term in call.factors]
    ranks = tuple(term.B.shape[1] if term else 0 for term in call.factors)
    alphas = tuple(float(term.scale) if term else 0.0 for term in call.factors)
    return tuple(zip(*tensors, strict=True)), {"RANKS": ranks, "ALPHAS": alphas, "MOST_RANK": max(ranks)}


def _call_library(call: _Call) -> Sequence[Tensor]:
    x = normalise(call.x, call.norm) if call.norm else call.x
    weights = (widen(weight, x.dtype) for weight in call.weights)
    if call.residual is not None and not (call.biases or call.activation):
        return [torch.addmm(call.residual, x, next(weights).T)]
    biases = [bias.to(x.dtype) for bias in call.biases] if call.biases else itertools.repeat(None)
    outs = [F.linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=False)]
    if call.activation:
        outs = [swiglu(*outs) if call.activation == "swiglu" else F.gelu(outs[0], approximate="tanh")]
    return outs if call.residual is None else [outs[0].add_(call.residual)]


def normalise(x: Tensor, norm: Norm) -> Tensor:
    return rms_norm(x, norm.weight, norm.eps, zero_centered=norm.zero_centered)


def _rounded(call: _Call) -> _Call:
    """The call with its inputs in float8, and a scale for each 128 of a token."""
    x = call.x
    if not card(x.device).float8:
        raise KernelError(f"quantize_activations needs FP8 matrix units, which {card(x.device).name} does not have")
    count, depth = x.shape
    codes = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(count, triton.cdiv(depth, 128), dtype=torch.float32)
    launch(_round_to_float8, (count, triton.cdiv(depth, 8 * 128)), x, codes, scales, DEPTH=depth, BLOCKS=8)
    return replace(call, x=codes, x_scales=scales, dtype=x.dtype)

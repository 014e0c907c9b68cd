"""The calls that `zoo check` makes of the fusions, which only the Triton backend has."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from zoo.kernels.cases import run_experts
from zoo.kernels.compare import Case, Inputs
from zoo.kernels.terms import Factors, Norm


def _norm(make: Inputs, width: int) -> Norm:
    return Norm(make.weight(width), 1e-6, zero_centered=True)


def _factors(make: Inputs, rank: int, *shape: int) -> Factors | None:
    """In fp32, as adapters are."""
    *stack, outputs, inputs = shape
    A, B = (make.constants(*stack, *sides).float() for sides in ((rank, inputs), (outputs, rank)))
    return Factors(A / math.sqrt(inputs), B, 1 / rank) if rank else None


def run_project(
    fusion: Callable[..., Any], make: Inputs, rows: int, widths: Sequence[int], ranks: Sequence[int] = (),
    depth: int = 300, format: str | None = None, norm: bool = False, **options: Any,
) -> Sequence[Tensor]:  # fmt: skip
    return fusion(
        make.values(rows, depth) * (300 if norm else 1),
        [make.matrix(width, depth, format=format) for width in widths],
        [make.weight(width) for width in widths],
        norm=_norm(make, depth) if norm else None,
        factors=[_factors(make, rank, width, depth) for rank, width in zip(ranks, widths, strict=False)],
        **options,
    )


def run_fused_experts(
    fusion: Callable[..., Any], make: Inputs, tokens: int, shared_inner: int, ranks: Sequence[int] = (0, 0),
    format: str | None = None, count: int = 6, top_k: int = 2, width: int = 112, inner: int = 64,
) -> list[Tensor]:  # fmt: skip
    shapes = (shared_inner, width), (shared_inner, width), (width, shared_inner)
    call = partial(
        fusion,
        norm=_norm(make, width),
        shared_expert=[make.matrix(*shape, format=format) for shape in shapes],
        shared_gate=make.values(tokens, 1),
        residual=make.values(tokens, width) / 4,
        factors=[_factors(make, ranks[0], count, 2 * inner, width), _factors(make, ranks[1], count, width, inner)],
    )
    return run_experts(call, make, tokens, count, top_k, width, inner, format=format)


def run_layer_norm(fusion: Callable[..., Any], make: Inputs, rows: int, width: int) -> list[Tensor]:
    return [fusion(make.values(rows, width) * 100 + 50, make.weight(width), make.weight(width), 1e-6)]


def run_log_probabilities(fusion: Callable[..., Any], make: Inputs, count: int, size: int) -> list[Tensor]:
    logits = make.values(count, size + 16)[:, :size] * 4
    logits[0, : size // 2] = -math.inf
    rows, targets = make.order(count).long() // 2, size - 1 - make.order(count).long()
    slopes = logits.new_full((count, size), math.nan)
    return [fusion(logits, rows, targets, slopes), slopes]


def run_choose_tokens(
    fusion: Callable[..., Any], make: Inputs, size: int, settings: Sequence[Sequence[float]], ranked: int,
    marked: bool = False,
) -> list[Tensor]:  # fmt: skip
    """Each of `settings` is a row's temperature, top_k (0 for all), top_p and min_p. A wrong id is a large error."""
    rows = [[heat, top_k or size, top_p, min_p, 0.7, 1.3] for heat, top_k, top_p, min_p in settings]
    uniforms = (torch.arange(len(rows), dtype=torch.float64)[:, None] * 0.382 + 0.3) % 1
    numbers = torch.cat([torch.tensor(rows, dtype=torch.float64), uniforms], 1).to(make.device)
    marks = (make.order(len(rows) * size) % 8).to(torch.uint8).view(-1, size) if marked else None
    logits = (make.values(len(rows), size + 16) * 4)[:, :size]
    tokens = fusion(logits, numbers, marks, any(row[0] for row in rows), ranked)
    return [torch.nn.functional.one_hot(tokens, size).float()]


def fusion_cases(float8: bool) -> list[Case]:
    """`float8` says whether the card has FP8 matrix units."""
    return [*_product_cases(float8), *_other_cases()]


def _product_cases(float8: bool) -> Iterator[Case]:
    def project(label: str, **options: Any) -> Case:
        return Case("fused project", label, partial(run_project, **options))

    def experts(label: str, **options: Any) -> Case:
        return Case("fused experts", label, partial(run_fused_experts, **options))

    for rows in (1, 7):
        yield project(f"{rows} x norm, LoRA", rows=rows, widths=(130, 36, 36), ranks=(4, 0, 24), norm=True)
        gated: dict[str, Any] = {"widths": (70, 70), "ranks": (8, 8), "activation": "swiglu", "format": "int4"}
        yield project(f"{rows} x norm, LoRA, SwiGLU, int4", rows=rows, norm=True, **gated)
    yield project("150 x GELU", rows=150, widths=(100,), activation="gelu_tanh")
    if float8:
        rounded: dict[str, Any] = {"format": "fp8", "float8_inputs": True}
        yield project("3 x float8 inputs", rows=3, widths=(130, 36), **rounded)
        yield project("150 x float8 inputs, SwiGLU", rows=150, widths=(130, 130), activation="swiglu", **rounded)
    yield experts("1 x norm, shared expert", tokens=1, shared_inner=64)
    yield experts("1 x norm, shared expert, int4", tokens=1, shared_inner=64, format="int4")
    yield experts("2 x narrower shared expert", tokens=2, shared_inner=48)
    for tokens in (1, 20):
        yield experts(f"{tokens} x LoRA", tokens=tokens, shared_inner=64, ranks=(4, 20))


def _other_cases() -> Iterator[Case]:
    yield Case("layer_norm", "5 x 1152", partial(run_layer_norm, rows=5, width=1152))
    yield Case("log_probabilities", "4 x 20000", partial(run_log_probabilities, count=4, size=20_000))
    yield from sampling_cases()


def sampling_cases() -> Iterator[Case]:
    choose = partial(run_choose_tokens, size=4500)
    filtered = [(0.7, 20, 0.95, 0), (0, 0, 1, 0), (3, 0, 1, 0.05), (5, 64, 1, 0), (4, 0, 1, 0)]
    yield Case("choose_tokens", "greedy", partial(choose, settings=[(0, 0, 1, 0)] * 2, ranked=0))
    yield Case("choose_tokens", "top_k, penalties", partial(choose, settings=filtered, ranked=64, marked=True))
    yield Case("choose_tokens", "top_p alone", partial(choose, settings=[(3, 0, 0.8, 0), (3, 99, 1, 0)], ranked=4500))

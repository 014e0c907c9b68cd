"""Run each kernel beside its reference on seeded inputs: the body of `zoo check`."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from zoo.kernels.layout import Pages, PageTable, Segments
from zoo.kernels.table import OPS

# Relative RMS error. In 16 bits both sides round their result, so this is a few units in the last place.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """RMS of the difference over RMS of `expected`; infinite if the shapes differ or a value is not finite."""
    if actual.shape != expected.shape:
        return math.inf
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    error = float((actual - expected).norm() / expected.norm().clamp(min=1e-30))
    return math.inf if math.isnan(error) else error


@dataclass(frozen=True)
class Inputs:
    """Makes the same random tensors for each side of a comparison."""

    device: torch.device
    dtype: torch.dtype
    weight_dtype: torch.dtype
    generator: torch.Generator

    def values(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.device, self.dtype)

    def weight(self, *shape: int) -> Tensor:
        scaled = torch.randn(shape, generator=self.generator) / math.sqrt(math.prod(shape[1:]))
        return scaled.to(self.device, self.weight_dtype)

    def order(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self.generator).to(self.device, torch.int32)


@dataclass(frozen=True)
class Case:
    op: str
    label: str
    run: Callable[[Callable[..., Any], Inputs], Sequence[Tensor]]

    def error(self, backend: str, device: torch.device, dtype: torch.dtype, weight_dtype: torch.dtype) -> float:
        actual, expected = (
            self.run(OPS[self.op].using(side), Inputs(device, dtype, weight_dtype, torch.Generator().manual_seed(0)))
            for side in (backend, "reference")
        )
        pairs = zip(actual, expected, strict=True)
        return max(relative_error(a, b) if a.dtype == b.dtype else math.inf for a, b in pairs)


def run_patch_embed(op: Callable[..., Any], make: Inputs, count: int, width: int, patch: int) -> list[Tensor]:
    return [op(make.values(count, 6 * patch * patch), make.weight(width, 3, 2, patch, patch), make.weight(width))]


def run_rms_norm(op: Callable[..., Any], make: Inputs, rows: int, width: int) -> list[Tensor]:
    return [op((make.values(rows, width + 16) * 300)[:, :width], make.weight(width), 1e-6)]


def run_swiglu(op: Callable[..., Any], make: Inputs, rows: int, width: int) -> list[Tensor]:
    return [op(*(make.values(rows, 2 * width) * 4).chunk(2, dim=1))]


def run_project(
    op: Callable[..., Any], make: Inputs, rows: int, depth: int, widths: Sequence[int],
    bias: bool = False, activation: str | None = None, residual: bool = False,
) -> Sequence[Tensor]:  # fmt: skip
    return op(
        make.values(rows, depth),
        [make.weight(width, depth) for width in widths],
        [make.weight(width) for width in widths] if bias else None,
        activation=activation,
        residual=make.values(rows, widths[0]) if residual else None,
    )


def run_rotary(
    op: Callable[..., Any],
    make: Inputs,
    tokens: int,
    heads: int,
    kv_heads: int,
    dim: int,
    turned: int,
    norm: bool,
    store: bool,
) -> list[Tensor]:
    q, k, v = make.values(tokens, heads + 2 * kv_heads, dim).split([heads, kv_heads, kv_heads], dim=1)
    angles = make.values(tokens, turned // 2).float() * 3
    q_weight, k_weight = (make.weight(dim), make.weight(dim)) if norm else (None, None)
    if not store:
        return list(op(q, k, angles.cos(), angles.sin(), q_weight=q_weight, k_weight=k_weight))
    pages = Pages(*make.values(2, tokens // 16 + 2, kv_heads, 16, dim))
    slots = make.order(tokens + 16)[:tokens].clone()
    slots[3::7] = -1
    outs = op(q, k, angles.cos(), angles.sin(), q_weight=q_weight, k_weight=k_weight, v=v, pages=pages, slots=slots)
    return [*outs, pages.keys, pages.values]


def run_attention(
    op: Callable[..., Any], make: Inputs, lengths: Sequence[int], heads: int, kv_heads: int, dim: int,
    causal: bool = True, parents: Sequence[int | None] | None = None,
) -> list[Tensor]:  # fmt: skip
    q, k, v = make.values(sum(lengths), heads + 2 * kv_heads, dim).split([heads, kv_heads, kv_heads], dim=1)
    lse = q.new_full(q.shape[:2], math.nan, dtype=torch.float32)
    return [op(q, k, v, Segments.of(lengths, parents, make.device), causal=causal, lse=lse), lse]


def run_paged_attention(
    op: Callable[..., Any], make: Inputs, new: Sequence[int], stored: Sequence[int], heads: int, kv_heads: int, dim: int
) -> list[Tensor]:
    most = max(stored) // 16 + 1
    pages = Pages(*make.values(2, len(new) * most, kv_heads, 16, dim))
    table = PageTable(make.order(len(new) * most).view(-1, most), torch.tensor(stored).to(make.device, torch.int32))
    for own, length in zip(table.pages.tolist(), stored, strict=True):  # A reused page can hold anything.
        for tensor in (pages.keys, pages.values):
            tensor[own[length // 16], :, length % 16 :] = math.nan
            tensor[own[length // 16 + 1 :]] = math.nan
    return [op(make.values(sum(new), heads, dim), pages, table, Segments.of(new, device=make.device))]


def cases() -> Iterator[Case]:
    """The published head sizes, and sizes that are no multiple of any tile."""
    yield Case("patch_embed", "150 patches", partial(run_patch_embed, count=150, width=144, patch=16))
    yield Case("rms_norm", "19 x 2560", partial(run_rms_norm, rows=19, width=2560))
    yield Case("swiglu", "5 x 1100", partial(run_swiglu, rows=5, width=1100))
    for rows in (1, 7, 150):
        project = partial(run_project, rows=rows, depth=600)
        yield Case("project", f"{rows} x q, k, v + bias", partial(project, widths=(130, 36, 36), bias=True))
        yield Case("project", f"{rows} x SwiGLU", partial(project, widths=(100, 100), activation="swiglu"))
        yield Case("project", f"{rows} x residual", partial(project, widths=(100,), residual=True))
    rotary = partial(run_rotary, tokens=19, heads=12, kv_heads=3)
    yield Case("rotary", "norm, cache, D 128", partial(rotary, dim=128, turned=128, norm=True, store=True))
    yield Case("rotary", "partial, D 256", partial(rotary, dim=256, turned=64, norm=True, store=True))
    yield Case("rotary", "plain, D 72", partial(rotary, dim=72, turned=72, norm=False, store=False))
    for dim in (64, 128, 256):
        shape: dict[str, Any] = {"heads": 4, "kv_heads": 2, "dim": dim}
        yield Case("attention", f"causal, D {dim}", partial(run_attention, lengths=(1, 2, 63, 140), **shape))
        decode = partial(run_paged_attention, new=(1, 1, 1), stored=(1, 17, 300), **shape)
        yield Case("paged_attention", f"decode, D {dim}", decode)
    attention = partial(run_attention, lengths=(3, 70, 1, 66), heads=2, kv_heads=2)
    yield Case("attention", "parents, D 128", partial(attention, dim=128, parents=(1, None, 1, None)))
    yield Case("attention", "bidirectional, D 72", partial(attention, dim=72, causal=False))
    mixed = partial(run_paged_attention, new=(70, 1, 5), stored=(135, 48, 5), heads=3, kv_heads=1, dim=128)
    yield Case("paged_attention", "prefill with decode, D 128", mixed)

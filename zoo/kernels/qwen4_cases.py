"""The calls that `zoo check` makes of the ops for several residual streams and for attention with an indexer."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from zoo.kernels.compare import Case, Inputs
from zoo.kernels.int8_pages import to_rows
from zoo.kernels.layout import Pages, PageTable, Segments


def run_stream_norm(op: Callable[..., Any], make: Inputs, tokens: int, count: int, width: int) -> list[Tensor]:
    return [op(make.values(tokens, count, width) * 300, make.weight(count * width), 1e-6, scale=1 / count)]


def run_read_streams(op: Callable[..., Any], make: Inputs, tokens: int, count: int, width: int) -> list[Tensor]:
    return [op(make.values(tokens, count, width), make.values(tokens, count, width) * 4)]


def run_write_streams(op: Callable[..., Any], make: Inputs, tokens: int, count: int, width: int) -> list[Tensor]:
    return [op(make.values(tokens, count, width), make.values(tokens, width), make.values(tokens, count))]


OF_STREAMS = {"stream_norm": run_stream_norm, "read_streams": run_read_streams, "write_streams": run_write_streams}


def _shuffled_table(make: Inputs, stored: Sequence[int], page_size: int) -> PageTable:
    pages = make.order(len(stored) * math.ceil(max(stored) / page_size)).view(len(stored), -1)
    return PageTable(pages, torch.tensor(stored).to(make.device, torch.int32))


def run_pool_keys(
    op: Callable[..., Any], make: Inputs, new: Sequence[int], stored: Sequence[int], dim: int, turned: int,
    ratio: int = 4, page_size: int = 16,
) -> list[Tensor]:  # fmt: skip
    """The first segment only fills the batch, and has no slots."""
    table, tokens = _shuffled_table(make, stored, page_size), sum(new)
    raw = make.constants(table.pages.numel(), page_size, dim + turned)
    pooled = make.constants(len(raw), page_size // math.gcd(page_size, ratio), dim)
    every_slot = (table.pages[:, :, None] * page_size + torch.arange(page_size, device=make.device)).flatten(1)
    slots = torch.cat([row[end - count : end] for row, count, end in zip(every_slot, new, stored, strict=True)]).int()
    slots[: new[0]] = -1
    k, angles = make.constants(tokens, dim + 16)[:, :dim], make.constants(tokens, turned // 2).float() * 3
    segments = Segments.of(new, device=make.device)
    op(k, angles.cos(), angles.sin(), make.weight(dim), 1e-6, raw, pooled, slots, table, segments, ratio=ratio)
    return [raw, pooled]


def run_select_keys(
    op: Callable[..., Any], make: Inputs, new: Sequence[int], stored: Sequence[int], heads: int, dim: int, budget: int,
    ratio: int = 4, page_size: int = 16,
) -> list[Tensor]:  # fmt: skip
    """Whole numbers have exact sums in any order, and many ties. Each query's slots are a result of their own."""
    table = _shuffled_table(make, stored, page_size)
    pooled = make.constants(table.pages.numel(), page_size // math.gcd(page_size, ratio), dim).round()
    q, segments = make.constants(sum(new), heads, dim).round(), Segments.of(new, device=make.device)
    return list(op(q, pooled, table, segments, page_size=page_size, ratio=ratio, budget=budget))


def run_sparse_attention(
    op: Callable[..., Any], make: Inputs, tokens: int, heads: int, kv_heads: int, dim: int, width: int, stored: int,
    page_size: int = 16, int8: bool = False,
) -> list[Tensor]:  # fmt: skip
    """The first query lists one slot, and the last lists `width`. No query reads slot 0."""
    contents = make.constants(2, math.ceil((stored + 1) / page_size), kv_heads, page_size, dim)
    contents[:, 0, :, 0] = math.nan
    pages = Pages(*(to_rows(x, torch.int8) if int8 else make.leaf(x.clone()) for x in contents))
    slots = torch.stack([make.order(stored)[:width] + 1 for _ in range(tokens)])
    counts = torch.linspace(width, 1, tokens, device=make.device).flip(0)
    slots = slots.where(torch.arange(width, device=make.device) < counts[:, None], -1)
    return [op(make.values(tokens, heads, dim), pages, slots)]


def qwen4_cases() -> Iterator[Case]:
    for op, run in OF_STREAMS.items():
        yield Case(op, "4 x 2560", partial(run, tokens=2, count=4, width=2560))
        yield Case(op, "backward, 3 x 70", partial(run, tokens=34, count=3, width=70), backward=True)
    mixed: dict[str, Any] = {"new": (1, 1, 19, 2), "stored": (4, 300, 70, 2)}
    odd: dict[str, Any] = {"ratio": 3, "page_size": 1, "dim": 24}
    yield Case("pool_keys", "D 128", partial(run_pool_keys, dim=128, turned=64, **mixed))
    yield Case("pool_keys", "groups of 3, no cache", partial(run_pool_keys, turned=24, **mixed, **odd))
    late = partial(run_select_keys, new=(1, 5), stored=(4200, 70))
    yield Case("select_keys", "D 128", partial(late, heads=4, dim=128, budget=64))
    yield Case("select_keys", "groups of 3, no cache", partial(run_select_keys, heads=3, budget=15, **mixed, **odd))
    sparse = partial(run_sparse_attention, kv_heads=2)
    yield Case("sparse_attention", "D 256", partial(sparse, tokens=2, heads=24, dim=256, width=259, stored=300))
    yield Case("sparse_attention", "int8", partial(sparse, tokens=3, heads=2, dim=72, width=19, stored=40, int8=True))
    packed = partial(sparse, tokens=18, heads=6, dim=64, width=19, stored=40, page_size=1)
    yield Case("sparse_attention", "no cache", packed)
    yield Case("sparse_attention", "backward, no cache", packed, backward=True)

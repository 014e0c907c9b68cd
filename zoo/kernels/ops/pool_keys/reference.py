from collections.abc import Callable

import torch
from torch import Tensor

from zoo.errors import KernelError
from zoo.kernels.contract import expect, expect_packed, expect_pooled, expect_table
from zoo.kernels.layout import PageTable, Segments
from zoo.kernels.ops.rms_norm.reference import rms_norm
from zoo.kernels.ops.rotary.reference import rotary


def pool_keys(
    k: Tensor, cos: Tensor, sin: Tensor, weight: Tensor, eps: float,
    raw: Tensor, pooled: Tensor, slots: Tensor, table: PageTable, segments: Segments, *, ratio: int,
) -> None:  # fmt: skip
    """Store an indexer's keys, and one pooled key for each group of `ratio` tokens that they complete.

    k: [T, D]; cos, sin: fp32 [T, R / 2]; weight: [D]. Token t's key, cosines and sines go to slot `slots[t]` (int32
    [T]) of `raw` [pages, page_size, D + R], unless that is negative. A pooled key is the mean of its group's keys,
    RMS-normalised with 1 + weight, and rotated by the angles of the group's first token. It goes to the row of `pooled`
    [pages, rows, D] that covers the slot of the group's last token. Nothing here has a gradient.
    """

    def normalise(means: Tensor) -> Tensor:
        return rms_norm(means, weight, eps, zero_centered=True)

    pool_keys_with(normalise, k, cos, sin, raw, pooled, slots, table, segments, ratio=ratio)


@torch.no_grad()
def pool_keys_with(
    normalise: Callable[[Tensor], Tensor], k: Tensor, cos: Tensor, sin: Tensor,
    raw: Tensor, pooled: Tensor, slots: Tensor, table: PageTable, segments: Segments, *, ratio: int,
) -> None:  # fmt: skip
    """The same with any norm of the means [groups, D], such as one that is hooked."""
    kept, rows, page_size = slots >= 0, raw.flatten(0, 1), raw.shape[1]
    rows[slots[kept]] = torch.cat([k.float(), cos, sin], 1)[kept].to(raw.dtype)
    tokens = torch.arange(len(k), device=k.device)
    segment = torch.searchsorted(segments.starts, tokens, right=True) - 1
    counts = table.lengths[segment] - segments.starts[segment + 1] + tokens + 1  # of the tokens up to each
    ends = kept & (counts % ratio == 0)
    members = counts[ends, None] - ratio + torch.arange(ratio, device=k.device)
    groups = raw[table.pages[segment[ends, None], members // page_size], members % page_size].float()
    keys, first_cos, first_sin = groups.split([k.shape[1], cos.shape[1], cos.shape[1]], 2)
    normalised = normalise(keys.mean(1))[:, None]
    _, rotated = rotary(normalised, normalised, first_cos[:, 0], first_sin[:, 0])
    pooled.flatten(0, 1)[slots[ends] // (page_size // pooled.shape[1])] = rotated[:, 0].to(pooled.dtype)


def check(
    k: Tensor, cos: Tensor, sin: Tensor, weight: Tensor, eps: float,
    raw: Tensor, pooled: Tensor, slots: Tensor, table: PageTable, segments: Segments, *, ratio: int,
) -> None:  # fmt: skip
    expect_packed("k", k, segments, None)
    tokens, dim = k.shape
    expect("cos", cos, tokens, None, dtype=torch.float32)
    expect("sin", sin, *cos.shape, dtype=torch.float32)
    expect("weight", weight, dim)
    expect("slots", slots, tokens, dtype=torch.int32)
    expect("raw", raw, len(pooled), None, dim + 2 * cos.shape[1])
    expect_pooled(pooled, dim, raw.shape[1], ratio)
    expect_table(table, segments)
    if not 0 < 2 * cos.shape[1] <= dim:
        raise KernelError(f"{cos.shape[1]} rotary frequencies do not fit keys of {dim}")
    if not raw.is_contiguous():
        raise KernelError("raw must be contiguous")

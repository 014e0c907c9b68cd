"""An indexer's keys [T, D] go to `raw` with their angles, and each group that they complete goes to `pooled`.

A pooled key is rotate(rms_norm(the mean of the group's keys)). One program of either kernel owns one token. A group
is read back from `raw`, so its key is the same however its tokens were divided among passes.
"""

import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.gpu.launch import launch
from zoo.kernels.gpu.pages import slot_of
from zoo.kernels.gpu.ragged import locate_token
from zoo.kernels.layout import PageTable


@triton.jit
def _store(
    k: tl.tensor, cos: tl.tensor, sin: tl.tensor, raw: tl.tensor, slots: tl.tensor, stride: tl.tensor,
    DIM: tl.constexpr, HALF: tl.constexpr, DIM_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    if slot < 0:
        return
    d = tl.arange(0, DIM_BLOCK)
    row = raw + slot * (DIM + 2 * HALF) + d
    tl.store(row, tl.load(k + token * stride + d, d < DIM, 0.0).to(tl.float32), d < DIM)
    tl.store(row + DIM, tl.load(cos + token * HALF + d, d < HALF, 0.0), d < HALF)
    tl.store(row + DIM + HALF, tl.load(sin + token * HALF + d, d < HALF, 0.0), d < HALF)


@triton.jit(do_not_specialize=["segments", "table_stride"])
def _pool(
    raw: tl.tensor, pooled: tl.tensor, weight: tl.tensor, slots: tl.tensor,
    table: tl.tensor, lengths: tl.tensor, starts: tl.tensor, segments: tl.tensor, table_stride: tl.tensor,
    eps: tl.tensor, PAGE: tl.constexpr, TOKENS_PER_ROW: tl.constexpr, RATIO: tl.constexpr,
    DIM: tl.constexpr, HALF: tl.constexpr, DIM_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0)
    segment, position = locate_token(starts, lengths, segments, token)
    slot = tl.load(slots + token).to(tl.int64)
    if (slot < 0) | ((position + 1) % RATIO != 0):
        return
    pages, first = table + segment.to(tl.int64) * table_stride, position + 1 - RATIO
    d = tl.arange(0, DIM_BLOCK)
    turns = d < 2 * HALF
    partner = tl.where(d < HALF, d + HALF, d - HALF)  # the channel that this one turns with
    sums, partner_sums = tl.zeros((DIM_BLOCK,), tl.float32), tl.zeros((DIM_BLOCK,), tl.float32)
    for member in tl.static_range(RATIO):
        row = raw + slot_of(pages, first + member, PAGE) * (DIM + 2 * HALF)
        sums += tl.load(row + d, d < DIM, 0.0).to(tl.float32)
        partner_sums += tl.load(row + partner, turns, 0.0).to(tl.float32)
    factor = tl.rsqrt(tl.sum(sums * sums) / (RATIO * RATIO * DIM) + eps) / RATIO
    key = sums * factor * (tl.load(weight + d, d < DIM, 0.0).to(tl.float32) + 1)
    partner_key = partner_sums * factor * (tl.load(weight + partner, turns, 0.0).to(tl.float32) + 1)
    angles = raw + slot_of(pages, first, PAGE) * (DIM + 2 * HALF) + DIM + d % HALF
    cos, sin = tl.load(angles, turns, 1.0).to(tl.float32), tl.load(angles + HALF, turns, 0.0).to(tl.float32)
    key = key * cos + tl.where(d < HALF, -partner_key, partner_key) * sin
    tl.store(pooled + slot // TOKENS_PER_ROW * DIM + d, key, d < DIM)


def pool_keys(
    k: Tensor, cos: Tensor, sin: Tensor, weight: Tensor, eps: float,
    raw: Tensor, pooled: Tensor, slots: Tensor, table: PageTable, starts: Tensor, ratio: int,
) -> None:  # fmt: skip
    (tokens, dim), page_size = k.shape, raw.shape[1]
    sizes = {"DIM": dim, "HALF": cos.shape[1], "DIM_BLOCK": triton.next_power_of_2(dim), "num_warps": 1}
    launch(_store, (tokens,), k, cos, sin, raw, slots, k.stride(0), **sizes)
    launch(
        _pool, (tokens,), raw, pooled, weight, slots, table.pages, table.lengths, starts, len(table.lengths),
        table.pages.stride(0), eps, PAGE=page_size, TOKENS_PER_ROW=page_size // pooled.shape[1], RATIO=ratio, **sizes,
    )  # fmt: skip

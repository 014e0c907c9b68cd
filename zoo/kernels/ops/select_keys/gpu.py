"""For q [T, heads, D], the slots of the WANTED groups with the greatest sums over heads of relu(q . pooled key).

Queries are taken in runs whose scores fit a buffer of fixed size. One program of `_score` owns ROWS queries of one
segment and COLUMNS groups. One of `_choose` owns one query. No score is negative, so scores are ordered as their bits
are: it finds the least score that is wanted three bits at a time, and then lists the groups that reach it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.gpu.launch import launch
from zoo.kernels.gpu.pages import slot_of
from zoo.kernels.gpu.ragged import find_block, locate_token
from zoo.kernels.gpu.tiles import MIN_DOT, padded, scalar_dots
from zoo.kernels.layout import PageTable

_MOST_SCORES = 1 << 24
_ROWS, _COLUMNS, _SCANNED = MIN_DOT, 64, 1024


@triton.jit(do_not_specialize=["segments", "table_stride", "first_token", "end_token", "first_slot"])
def _score(
    q: tl.tensor, pooled: tl.tensor, scores: tl.tensor, table: tl.tensor, lengths: tl.tensor, starts: tl.tensor,
    segments: tl.tensor, table_stride: tl.tensor, first_token: tl.tensor, most_groups: tl.tensor,
    end_token: tl.tensor, first_slot: tl.tensor,
    PAGE: tl.constexpr, RATIO: tl.constexpr, WANTED: tl.constexpr, TOKENS_PER_ROW: tl.constexpr,
    HEADS: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    segment, first_row = find_block(starts, segments, first_slot + tl.program_id(1), ROWS)
    first, end = tl.load(starts + segment) + first_row, tl.load(starts + segment + 1)
    last = tl.minimum(tl.minimum(first + ROWS, end), end_token) - 1
    groups = (tl.load(lengths + segment) - end + last + 1) // RATIO  # that the last of these queries sees
    if (last < tl.maximum(first, first_token)) | (groups <= tl.maximum(WANTED, tl.program_id(0) * COLUMNS)):
        return
    token = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    is_live = (token >= first_token) & (token <= last)
    group = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    pages = table + segment.to(tl.int64) * table_stride
    pooled_row = slot_of(pages, (tl.minimum(group, groups - 1) + 1) * RATIO - 1, PAGE) // TOKENS_PER_ROW
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for head in range(HEADS):
        products = tl.zeros((ROWS, COLUMNS), tl.float32)
        for first_channel in range(0, DIM, STEP):
            d = first_channel + tl.arange(0, STEP)[None, :]
            queries = tl.load(q + (token * HEADS + head) * DIM + d, is_live & (d < DIM), 0.0)
            keys = tl.load(pooled + pooled_row[:, None] * DIM + d, d < DIM, 0.0).to(queries.dtype)
            products = tl.dot(queries, tl.trans(keys), products, input_precision="ieee")
        sums += tl.where(products > 0, products, 0.0)
    tl.store(scores + (token - first_token) * most_groups + group[None, :], sums, is_live & (group < groups)[None, :])


@triton.jit
def _count_from(bits: tl.tensor, groups: tl.tensor, least: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """How many scores reach each of `least`."""
    counts = tl.zeros((least.shape[0], BLOCK), tl.int32)
    for first in range(0, groups, BLOCK):
        group = first + tl.arange(0, BLOCK)
        score = tl.where(group < groups, tl.load(bits + group, group < (groups + 3) // 4 * 4), -1)  # 16-byte loads
        counts += (score[None, :] >= least[:, None]).to(tl.int32)
    return tl.sum(counts, 1)


@triton.jit(do_not_specialize=["segments", "table_stride", "first_token"])
def _choose(
    scores: tl.tensor, out: tl.tensor, table: tl.tensor, lengths: tl.tensor, starts: tl.tensor,
    segments: tl.tensor, table_stride: tl.tensor, first_token: tl.tensor, most_groups: tl.tensor,
    PAGE: tl.constexpr, RATIO: tl.constexpr, WANTED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    WIDTH: tl.constexpr = (WANTED + 1) * RATIO - 1
    token = first_token + tl.program_id(0)
    segment, position = locate_token(starts, lengths, segments, token)
    groups, pages = (position + 1) // RATIO, table + segment.to(tl.int64) * table_stride
    bits, slots = scores + tl.program_id(0).to(tl.int64) * most_groups, out + token.to(tl.int64) * WIDTH
    scored = tl.where(groups > WANTED, groups, 0)  # Otherwise all groups tie at 0.
    digits, least = tl.arange(0, 8), tl.zeros_like(groups)
    for turn in range(11):  # The first turn has one bit, and the others three.
        shift = 30 - 3 * turn
        trials = least + (tl.where(turn > 0, digits, digits % 2) << shift)
        least = tl.max(tl.where(_count_from(bits, scored, trials, BLOCK) >= WANTED, trials, least))
    ties_left = WANTED - tl.max(_count_from(bits, scored, least + 1 + tl.zeros((2,), tl.int32), BLOCK))
    filled = tl.zeros_like(groups)
    for first in range(0, groups, BLOCK):
        group = first + tl.arange(0, BLOCK)
        score = tl.load(bits + group, group < scored, 0)
        is_tied = (score == least) & (group < groups)
        is_chosen = (score > least) | (is_tied & (tl.cumsum(is_tied.to(tl.int32), 0) <= ties_left))
        place = filled + tl.cumsum(is_chosen.to(tl.int32), 0) - 1
        for member in tl.static_range(RATIO):
            slot = slot_of(pages, tl.where(is_chosen, group * RATIO + member, 0), PAGE)
            tl.store(slots + place * RATIO + member, slot, is_chosen)
        filled += tl.sum(is_chosen.to(tl.int32))
        ties_left -= tl.sum(is_tied.to(tl.int32))
    for first in range(filled * RATIO, WIDTH, BLOCK):
        place = first + tl.arange(0, BLOCK)
        in_tail = (groups - filled) * RATIO + place
        slot = slot_of(pages, tl.minimum(in_tail, position), PAGE)
        tl.store(slots + place, tl.where(in_tail <= position, slot, -1), place < WIDTH)


def select_keys(
    q: Tensor, pooled: Tensor, table: PageTable, starts: Tensor, out: Tensor, page_size: int, ratio: int, wanted: int
) -> None:
    (tokens, heads, dim), segments = q.shape, len(table.lengths)
    most_groups = triton.cdiv(table.pages.shape[1] * page_size, ratio * _COLUMNS) * _COLUMNS
    scores = q.new_empty(min(tokens, max(1, _MOST_SCORES // most_groups)), most_groups, dtype=torch.float32)
    layout = table.pages, table.lengths, starts, segments, table.pages.stride(0)
    sizes = {"PAGE": page_size, "RATIO": ratio, "WANTED": wanted}
    for first in range(0, tokens, len(scores)):
        end = min(tokens, first + len(scores))
        blocks = range(max(0, first // _ROWS - 1), end // _ROWS + segments)  # all that can hold these queries
        launch(
            _score, (most_groups // _COLUMNS, len(blocks)), q, pooled, scores, *layout, first, most_groups,
            end, blocks.start, **sizes, TOKENS_PER_ROW=page_size // pooled.shape[1], HEADS=heads, DIM=dim,
            ROWS=_ROWS, COLUMNS=_COLUMNS, STEP=MIN_DOT if scalar_dots(q) else min(64, padded(dim)), num_warps=4,
        )  # fmt: skip
        launch(
            _choose, (end - first,), scores.view(torch.int32), out, *layout, first, most_groups,
            **sizes, BLOCK=_SCANNED, num_warps=8,
        )  # fmt: skip

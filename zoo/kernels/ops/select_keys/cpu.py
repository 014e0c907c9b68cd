"""For q [T, heads, D], the slots of the `wanted` groups with the greatest sums over heads of relu(q . pooled key).

Queries are taken in runs whose scores fit a buffer of fixed size. One program of `_score` owns `_GROUPS` groups of one
query. One of `_choose` owns one query. No score is negative, so scores are ordered as their bits are: it finds the
least score that is wanted bit by bit, and then lists the groups that reach it.
"""

import math

from torch import Tensor

from zoo.kernels.contract import expect_table_within
from zoo.kernels.cpu.launch import fp32, kernel, real
from zoo.kernels.cpu.pages import locate_token, slot_of
from zoo.kernels.cpu.recording import temporary
from zoo.kernels.cpu.simd import LANES, Pointer, at, fill, if_less, inline, load, scratch, store, total
from zoo.kernels.cpu.tile import clear, copy
from zoo.kernels.layout import PageTable
from zoo.kernels.ops.attention.cpu import require_heads_that_fit
from zoo.kernels.ops.paged_attention.cpu import BLOCK_KEYS, BLOCK_SIZE, SCORES_SIZE, score_block

_GROUPS = 256
_MOST_SCORES = 1 << 20


@kernel
def _score(
    program: int, q: Pointer, pooled: Pointer, scores: Pointer, table: Pointer, lengths: Pointer, starts: Pointer,
    segments: int, table_stride: int, page_size: int, ratio: int, wanted: int, first_token: int, most_groups: int,
    tokens: int, tokens_per_row: int, heads: int, dim: int,
) -> None:  # fmt: skip
    block, row = divmod(program, tokens)  # Adjacent programs read the same keys.
    segment, position = locate_token(starts, lengths, segments, first_token + row)
    groups, pages = (position + 1) // ratio, at(table, segment * table_stride)
    if groups <= wanted:
        return
    keys, products = scratch(BLOCK_SIZE), scratch(SCORES_SIZE)
    for first in range(block * _GROUPS, min(groups, (block + 1) * _GROUPS), BLOCK_KEYS):
        count, sums = min(BLOCK_KEYS, groups - first), at(scores, row * most_groups + first)
        for i in range(count):
            pooled_row = slot_of(pages, (first + i + 1) * ratio - 1, page_size) // tokens_per_row
            copy(at(pooled, pooled_row * dim), at(keys, i * dim), dim)
        clear(sums, count)
        for head in range(0, heads, 2):
            query, pair = at(q, ((first_token + row) * heads + head) * dim), min(2, heads - head)
            score_block(query, at(query, (pair - 1) * dim), keys, 0, count, dim, 1.0, products)
            for member in range(pair):
                for i in range(0, count, LANES):
                    product = load(products, member * BLOCK_KEYS + i, count - i)
                    store(sums, i, load(sums, i, count - i) + if_less(0.0, product, product, 0.0), count - i)


@inline
def _count_from(scores: Pointer, groups: int, least_bits: int) -> int:
    """How many scores reach a positive one."""
    counts = fill(0.0)
    for i in range(0, groups, LANES):
        counts += if_less(load(scores, i, groups - i), real(least_bits), 0.0, 1.0)
    return int(total(counts))


@kernel
def _choose(
    row: int, scores: Pointer, out: Pointer, table: Pointer, lengths: Pointer, starts: Pointer,
    segments: int, table_stride: int, page_size: int, ratio: int, wanted: int, first_token: int, most_groups: int,
) -> None:  # fmt: skip
    segment, position = locate_token(starts, lengths, segments, first_token + row)
    groups, pages, width = (position + 1) // ratio, at(table, segment * table_stride), (wanted + 1) * ratio - 1
    own_scores, slots = at(scores, row * most_groups), at(out, (first_token + row) * width)
    least_bits = ties_left = filled = 0
    if groups > wanted:
        for bit in range(30, -1, -1):
            trial = least_bits | (1 << bit)
            if trial <= 0x7F800000 and _count_from(own_scores, groups, trial) >= wanted:
                least_bits = trial
        ties_left = wanted - (_count_from(own_scores, groups, least_bits + 1) if least_bits < 0x7F800000 else 0)
    for group in range(groups):
        is_chosen = groups <= wanted or own_scores[group] > real(least_bits)
        if not is_chosen and ties_left > 0 and own_scores[group] == real(least_bits):
            is_chosen, ties_left = True, ties_left - 1
        if is_chosen:
            for member in range(ratio):
                slots[filled + member] = slot_of(pages, group * ratio + member, page_size)
            filled += ratio
    for i in range(width - filled):
        in_tail = groups * ratio + i
        slots[filled + i] = slot_of(pages, in_tail, page_size) if in_tail <= position else -1


def select_keys(
    q: Tensor, pooled: Tensor, table: PageTable, starts: Tensor, out: Tensor, page_size: int, ratio: int, wanted: int
) -> None:
    tokens, heads, dim = q.shape
    require_heads_that_fit(dim)
    expect_table_within(table, starts, len(pooled), page_size)
    q, most_groups = fp32(q), max(1, table.pages.shape[1] * page_size // ratio)
    scores = temporary(q, min(tokens, max(1, _MOST_SCORES // most_groups)), most_groups)
    layout = table.pages, table.lengths, starts, len(table.lengths), table.pages.stride(0), page_size, ratio, wanted
    for first in range(0, tokens, len(scores)):
        count = min(len(scores), tokens - first)
        _score[count * math.ceil(most_groups / _GROUPS)](
            q, pooled, scores, *layout, first, most_groups, count, page_size // pooled.shape[1], heads, dim
        )
        _choose[count](scores, out, *layout, first, most_groups)

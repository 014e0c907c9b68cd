"""out = softmax(q k^T / sqrt(D)) v, causal, for q [T, heads, D] and k, v [pages, kv_heads, page_size, D].

The queries of a segment that share a KV head, token by token and head by head, are the rows of its tiles. So a decoded
token, or a few drafts, read each key once. One program of `_attend_pages` owns one such tile and one split of its keys.
If the segment has several splits, it leaves its unnormalised output in `partials`, with its maximum score and sum of
exponentials in `stats`, and one program of `_merge` combines them for some channels of one query.

The programs divide the work themselves, from the lengths on the device: `budget` splits go to the segments in
proportion to their keys. So the grid never depends on those lengths, and a CUDA graph stays valid as they grow.
In a step that mixes decoding with prompts, the single tokens at its front get a launch of their own, with small tiles.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from zoo.devices import dtype_name
from zoo.kernels.gpu.launch import card, launch
from zoo.kernels.gpu.pages import row_width
from zoo.kernels.gpu.tiles import Tile, padded
from zoo.kernels.gpu.tuning import describe_size, run_fastest
from zoo.kernels.layout import Pages, PageTable, Segments, unit_stride
from zoo.kernels.ops.attention.gpu import absorb, base_two_scale, store_sums, zero_sums
from zoo.kernels.ops.attention.gpu_tiles import forward_tiles, paged_tiles, parts_of_sums

_SEGMENTS = tl.constexpr(128)  # in one launch, since every program looks at all their lengths
_LOWEST = tl.constexpr(-1e30)  # Finite, so that a query that sees no key of a split gets a sum of 0 and not NaN.
_MOST_SPLITS = 256
_LEAST_KEYS_OF_A_PROMPTS_SPLIT = 512  # Fewer would not pay for the traffic of its partial outputs.
_TIMED_KEYS = 32_768


@triton.jit
def _divide(
    starts: tl.tensor, lengths: tl.tensor, first: tl.tensor, count: tl.tensor, budget: tl.tensor,
    GROUP: tl.constexpr, ROWS: tl.constexpr, LEAST_KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """For each of `count` segments from `first`: its tokens, its tiles of queries, and its splits of keys."""
    lane = tl.arange(0, _SEGMENTS)
    live = lane < count
    tokens = tl.load(starts + first + lane + 1, live, 0) - tl.load(starts + first + lane, live, 0)
    keys = tl.load(lengths + first + lane, live, 0)
    tiles = tl.cdiv(tokens * GROUP, ROWS)
    keys_of_a_split = tl.maximum(tl.cdiv(tl.sum(tiles.to(tl.int64) * keys), tl.maximum(budget, 1)), LEAST_KEYS)
    splits = ((keys + keys_of_a_split // 2) // keys_of_a_split).to(tl.int32)
    return tokens, tiles, tl.where((splits > 1) & (budget > 0), splits, 1)


@triton.jit
def _find(
    item: tl.tensor, items: tl.tensor, tokens: tl.tensor, splits: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """When each segment has `items`: the segment of this one, its place there, its splits, and its first partial."""
    before = tl.cumsum(items, 0) <= item
    segment = tl.sum(before.to(tl.int32))
    place = item - tl.sum(tl.where(before, items, 0))
    its_splits = tl.sum(tl.where(tl.arange(0, _SEGMENTS) == segment, splits, 0))
    return segment, place, its_splits, tl.sum(tl.where(before & (splits > 1), tokens * splits, 0))


@triton.jit(do_not_specialize=["table_stride", "first", "count", "budget"])
def _attend_pages(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, out: tl.tensor, partials: tl.tensor, stats: tl.tensor, table: tl.tensor,
    table_stride: tl.tensor, q_stride: tl.tensor, page_stride: tl.tensor,
    starts: tl.tensor, lengths: tl.tensor, first: tl.tensor, count: tl.tensor, budget: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, LEAST_KEYS: tl.constexpr,
    PAGE: tl.constexpr, SCALE: tl.constexpr, COLUMNS: tl.constexpr, DIM_BLOCK: tl.constexpr, PARTS: tl.constexpr,
    PROMPTS: tl.constexpr,
) -> None:  # fmt: skip
    all_tokens, all_tiles, all_splits = _divide(starts, lengths, first, count, budget, GROUP, ROWS, LEAST_KEYS)
    segment, place, splits, first_partial = _find(tl.program_id(0), all_tiles * all_splits, all_tokens, all_splits)
    if segment >= count:
        return
    segment += first
    kv_head = tl.program_id(1)
    start = tl.load(starts + segment)
    tokens = tl.load(starts + segment + 1) - start
    keys = tl.load(lengths + segment)
    split = place % splits
    first_row = (tl.cdiv(tokens * GROUP, ROWS) - 1 - place // splits) * ROWS  # Late queries see the most keys.
    row = first_row + tl.arange(0, ROWS)
    token, head = row // GROUP, kv_head * GROUP + row % GROUP
    d = tl.arange(0, DIM_BLOCK)[None, :]
    mask = (token < tokens)[:, None] & (d < DIM)
    queries = tl.load(q + ((start + token).to(tl.int64) * q_stride + head * DIM)[:, None] + d, mask, 0.0)
    acc = zero_sums(ROWS, DIM_BLOCK, PARTS)
    row_max = tl.full((ROWS,), _LOWEST, tl.float32)
    row_sum = tl.zeros((ROWS,), tl.float32)

    cached = keys - tokens
    visible = cached + tl.minimum((first_row + ROWS - 1) // GROUP + 1, tokens)
    share = tl.cdiv(visible, splits * COLUMNS) * COLUMNS
    begin, end = split * share, tl.minimum((split + 1) * share, visible)
    k += kv_head * PAGE * row_width(k, DIM)
    v += kv_head * PAGE * row_width(v, DIM)
    table += segment.to(tl.int64) * table_stride
    if PROMPTS:  # First the blocks that all the queries see in full, which need no mask on the scores.
        unmasked_end = tl.minimum(cached + first_row // GROUP + 1, end) // COLUMNS * COLUMNS
        acc, row_max, row_sum = absorb(
            queries, acc, row_max, row_sum, k, v, page_stride, page_stride, table,
            begin, unmasked_end, None, SCALE, DIM, PAGE, COLUMNS,
        )  # fmt: skip
        begin = tl.maximum(begin, unmasked_end)
    acc, row_max, row_sum = absorb(
        queries, acc, row_max, row_sum, k, v, page_stride, page_stride, table,
        begin, end, tl.minimum(cached + token, end - 1)[:, None], SCALE, DIM, PAGE, COLUMNS,
    )  # fmt: skip

    if splits == 1:
        store_sums(out + ((start + token).to(tl.int64) * HEADS + head) * DIM, acc, 1 / row_sum, token < tokens, DIM)
    else:
        partial = (first_partial + token * splits + split) * HEADS + head
        store_sums(partials + partial * DIM, acc, tl.full((ROWS,), 1, tl.float32), token < tokens, DIM)
        tl.store(stats + 2 * partial, row_max, token < tokens)
        tl.store(stats + 2 * partial + 1, row_sum, token < tokens)


@triton.jit(do_not_specialize=["first", "count", "budget"])
def _merge(
    out: tl.tensor, partials: tl.tensor, stats: tl.tensor,
    starts: tl.tensor, lengths: tl.tensor, first: tl.tensor, count: tl.tensor, budget: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, LEAST_KEYS: tl.constexpr,
    DIM_BLOCK: tl.constexpr, SPLIT_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    tokens, _, all_splits = _divide(starts, lengths, first, count, budget, GROUP, ROWS, LEAST_KEYS)
    segment, token, splits, first_partial = _find(
        tl.program_id(0), tl.where(all_splits > 1, tokens, 0), tokens, all_splits
    )
    if segment >= count:
        return
    head = tl.program_id(1)
    d = tl.program_id(2) * DIM_BLOCK + tl.arange(0, DIM_BLOCK)
    acc = tl.zeros((DIM_BLOCK,), tl.float32)
    row_max = tl.full((), _LOWEST, tl.float32)
    row_sum = tl.zeros_like(row_max)
    for first_split in range(0, splits, SPLIT_BLOCK):
        split = first_split + tl.arange(0, SPLIT_BLOCK)
        partial = (first_partial + token * splits + split) * HEADS + head
        split_max = tl.load(stats + 2 * partial, split < splits, _LOWEST)
        new_max = tl.maximum(row_max, tl.max(split_max))
        weights, rescale = tl.exp2(split_max - new_max), tl.exp2(row_max - new_max)
        accs = tl.load(
            partials + partial[:, None] * DIM + d[None, :], (split < splits)[:, None] & (d < DIM)[None, :], 0.0
        )
        acc = acc * rescale + tl.sum(accs * weights[:, None], 0)
        row_sum = row_sum * rescale + tl.sum(weights * tl.load(stats + 2 * partial + 1, split < splits, 0.0))
        row_max = new_max
    query = (tl.load(starts + first + segment) + token).to(tl.int64) * HEADS + head
    tl.store(out + query * DIM + d, acc / row_sum, d < DIM)


def _launch(
    q: Tensor, pages: Pages, table: PageTable, starts: Tensor, out: Tensor,
    members: range, tokens: int, longest: int, prompts: bool, tile: Tile,
) -> None:  # fmt: skip
    """For the segments in `members`, which have at most `tokens` together."""
    _, heads, dim = q.shape
    _, kv_heads, page_size, _ = pages.keys.shape
    group, cores = heads // kv_heads, card(q.device).multiprocessors
    tiles = min(len(members) * triton.cdiv(longest * group, tile.rows), tokens * group // tile.rows + len(members))
    budget = min(_MOST_SPLITS, triton.cdiv(tile.splits * cores, kv_heads))
    if prompts and tokens * heads >= tile.rows * cores:  # Their tiles fill the card as they are.
        budget = 0
    # A segment that is split has at least 1.5 shares of the budget for each of its tiles, and at most twice the splits.
    split_tokens = budget * min(longest, triton.cdiv(tile.rows, group))
    partials = q.new_empty(max(1, 2 * split_tokens), heads, dim, dtype=torch.float32)
    stats = partials.new_empty(partials.shape[0], heads, 2)
    division = starts, table.lengths, members.start, len(members), budget
    constants = {
        "HEADS": heads, "GROUP": group, "DIM": dim, "ROWS": tile.rows,
        "LEAST_KEYS": _LEAST_KEYS_OF_A_PROMPTS_SPLIT if prompts else tile.columns,
    }  # fmt: skip
    launch(
        _attend_pages, (tiles + budget, kv_heads), q, pages.keys, pages.values, out, partials, stats, table.pages,
        table.pages.stride(0), q.stride(0), pages.keys.stride(0), *division, **constants,
        PAGE=page_size, SCALE=base_two_scale(dim), COLUMNS=tile.columns, DIM_BLOCK=padded(dim), PROMPTS=prompts,
        PARTS=parts_of_sums(q, tile), **tile.options(q.device),
    )  # fmt: skip
    channels, splits = (padded(dim), 4) if prompts else (32, 64)  # Many queries with few splits, or the reverse.
    launch(
        _merge, (min(tokens, split_tokens), heads, triton.cdiv(dim, channels)), out, partials, stats, *division,
        **constants, DIM_BLOCK=channels, SPLIT_BLOCK=splits, num_warps=1 if prompts else 2,
    )  # fmt: skip


def _rehearsal(q: Tensor, pages: Pages, count: int, length: int, prompts: bool) -> functools.partial[None]:
    """`count` segments of `length` queries, with a long context in pages of their own: a graph is replayed at any."""
    page_size, device = pages.keys.shape[2], q.device
    each = triton.cdiv(length + _TIMED_KEYS // count // (8 if prompts else 1), page_size)
    scratch = Pages(*pages.keys.new_zeros(2, count * each, *pages.keys.shape[1:]))
    numbers = torch.arange(count * each, dtype=torch.int32, device=device).view(count, each)
    table = PageTable(numbers, numbers.new_full((count,), each * page_size))
    queries, out = q.new_zeros(2, count * length, *q.shape[1:])
    starts = torch.arange(count + 1, dtype=torch.int32, device=device) * length
    return functools.partial(
        _launch, queries, scratch, table, starts, out, range(count), count * length, length, prompts
    )


def _attend(
    q: Tensor, pages: Pages, table: PageTable, starts: Tensor, out: Tensor, members: range, tokens: int, longest: int
) -> None:
    heads, kv_heads, dim = q.shape[1], pages.keys.shape[1], q.shape[2]
    rows = padded(longest * heads // kv_heads)
    prompts = rows > min(64, forward_tiles(q, pages.keys)[0].rows)
    if prompts:
        size = describe_size(tokens, (256,), "tokens")
        rehearsal = functools.partial(_rehearsal, q, pages, 1, 128 if tokens <= 256 else 2048, prompts)
    else:
        size = f"{rows} rows, {describe_size(len(members), (4,), 'sequences')}"
        rehearsal = functools.partial(_rehearsal, q, pages, 1 if len(members) <= 4 else 16, longest, prompts)
    shape = f"{heads} on {kv_heads} x {dim}, {dtype_name(q.dtype)} on {dtype_name(pages.keys.dtype)}, {size}"
    run = functools.partial(_launch, q, pages, table, starts, out, members, tokens, longest, prompts)
    run_fastest(
        "paged_attention", shape, q.device, paged_tiles(q, pages.keys, None if prompts else rows), run, rehearsal
    )


def paged_attention(q: Tensor, pages: Pages, table: PageTable, segments: Segments) -> Tensor:
    q = unit_stride(q, 2)
    out = q.new_empty(q.shape)
    singles, count, most = segments._leading_singles, len(segments), _SEGMENTS.value
    for part, longest in ((range(singles), 1), (range(singles, count), segments.longest)):
        for first in part[::most]:
            members = range(first, min(first + most, part.stop))
            tokens = min(len(members) * longest, segments.tokens - count + len(members))
            _attend(q, pages, table, segments.starts, out, members, tokens, longest)
    return out

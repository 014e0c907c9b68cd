"""out = softmax(q k^T / sqrt(D)) v over each query's own slots, for q [T, heads, D] and pages of k and v.

One program of `_attend` owns one query, one KV head and one split of its slots. The heads of the group are the rows of
its tiles, so each chosen key is read once. Few queries get several splits, which `_merge` combines by their
log-sum-exps. SCALE includes log2(e), so that the softmax can use the hardware's exp2.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from zoo.devices import dtype_name
from zoo.kernels.gpu.launch import card, launch
from zoo.kernels.gpu.pages import load_rows, offset_of, row_width
from zoo.kernels.gpu.tiles import Tile, padded
from zoo.kernels.gpu.tuning import describe_size, run_fastest
from zoo.kernels.layout import Pages
from zoo.kernels.ops.attention.gpu import base_two_scale
from zoo.kernels.ops.attention.gpu_tiles import paged_tiles

_LOWEST = tl.constexpr(-1e30)  # Finite, so that a split with no key gets a sum of 0 and not NaN.
_LN_2 = tl.constexpr(0.6931471805599453)
_MOST_SPLITS, _LEAST_KEYS_OF_A_SPLIT = 16, 128


@triton.jit
def group_of_heads(
    token: tl.tensor, kv_head: tl.tensor, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The rows of q [T * heads, D] that share a KV head, and which of the ROWS exist."""
    return (token.to(tl.int64) * KV_HEADS + kv_head) * GROUP + tl.arange(0, ROWS), tl.arange(0, ROWS) < GROUP


@triton.jit(do_not_specialize=["splits"])
def _attend(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, slots: tl.tensor, out: tl.tensor, lse: tl.tensor, splits: tl.tensor,
    WIDTH: tl.constexpr, PAGE: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    SCALE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DIM_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    row, exists = group_of_heads(token, kv_head, KV_HEADS, GROUP, ROWS)
    d = tl.arange(0, DIM_BLOCK)[None, :]
    mask = exists[:, None] & (d < DIM)
    queries = tl.load(q + row[:, None] * DIM + d, mask, 0.0)
    acc = tl.zeros((ROWS, DIM_BLOCK), tl.float32)
    row_max, row_sum = tl.full((ROWS,), _LOWEST, tl.float32), tl.zeros((ROWS,), tl.float32)
    share = tl.cdiv(WIDTH, splits * COLUMNS) * COLUMNS
    for first in range(split * share, tl.minimum((split + 1) * share, WIDTH), COLUMNS):
        entry = first + tl.arange(0, COLUMNS)
        slot = tl.load(slots + token.to(tl.int64) * WIDTH + entry, entry < WIDTH, -1)
        offsets = (offset_of(slot, kv_head, KV_HEADS, PAGE) * row_width(k, DIM))[:, None]
        keys = load_rows(k + offsets, slot[:, None] >= 0, 0, DIM_BLOCK, DIM, queries.dtype)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * SCALE
        scores = tl.where(slot[None, :] >= 0, scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        p, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        values = load_rows(v + offsets, slot[:, None] >= 0, 0, DIM_BLOCK, DIM, queries.dtype)
        acc = tl.dot(p.to(queries.dtype), values, acc * rescale[:, None], input_precision="ieee")
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(p, 1)
    row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    tl.store(out + (row * splits + split)[:, None] * DIM + d, acc / row_sum[:, None], mask)
    tl.store(lse + row * splits + split, (row_max + tl.log2(row_sum)) * _LN_2, exists)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    out: tl.tensor, lse: tl.tensor, partials: tl.tensor, partial_lse: tl.tensor, splits: tl.tensor,
    DIM: tl.constexpr, DIM_BLOCK: tl.constexpr, SPLIT_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    split, d = tl.arange(0, SPLIT_BLOCK), tl.arange(0, DIM_BLOCK)
    logs = tl.load(partial_lse + row * splits + split, split < splits, _LOWEST)
    weights = tl.exp(logs - tl.max(logs))
    mask = (split < splits)[:, None] & (d < DIM)[None, :]
    outs = tl.load(partials + (row * splits + split)[:, None] * DIM + d[None, :], mask, 0.0)
    tl.store(out + row * DIM + d, tl.sum(outs * weights[:, None], 0) / tl.sum(weights), d < DIM)
    tl.store(lse + row, tl.max(logs) + tl.log(tl.sum(weights)))


def sizes_of(q: Tensor, k: Tensor, slots: Tensor) -> dict[str, int]:
    """The constants that the forward and the backward kernels share."""
    (_, heads, dim), (_, kv_heads, page_size, _) = q.shape, k.shape
    return {
        "WIDTH": slots.shape[1], "PAGE": page_size, "KV_HEADS": kv_heads, "GROUP": heads // kv_heads, "DIM": dim,
        "ROWS": padded(heads // kv_heads), "DIM_BLOCK": padded(dim),
    }  # fmt: skip


def _launch(q: Tensor, pages: Pages, slots: Tensor, out: Tensor, lse: Tensor, tile: Tile) -> None:
    (tokens, heads, dim), kv_heads = q.shape, pages.keys.shape[1]
    to_fill_the_card = triton.cdiv(tile.splits * card(q.device).multiprocessors, max(1, tokens) * kv_heads)
    splits = max(1, min(_MOST_SPLITS, to_fill_the_card, slots.shape[1] // _LEAST_KEYS_OF_A_SPLIT))
    partials, partial_lse = out, lse
    if splits > 1:
        partials, partial_lse = lse.new_empty(tokens, heads, splits, dim), lse.new_empty(tokens, heads, splits)
    launch(
        _attend, (tokens, kv_heads, splits), q, pages.keys, pages.values, slots, partials, partial_lse, splits,
        **sizes_of(q, pages.keys, slots), SCALE=base_two_scale(dim), COLUMNS=tile.columns, **tile.options(q.device),
    )  # fmt: skip
    if splits > 1:
        launch(
            _merge, (tokens * heads,), out, lse, partials, partial_lse, splits,
            DIM=dim, DIM_BLOCK=padded(dim), SPLIT_BLOCK=_MOST_SPLITS, num_warps=4,
        )  # fmt: skip


def _rehearsal(q: Tensor, pages: Pages, slots: Tensor, out: Tensor, lse: Tensor) -> functools.partial[None]:
    """Full lists of slots, in pages of their own: a graph is replayed at any length."""
    page_size, width = pages.keys.shape[2], slots.shape[1]
    scratch = Pages(*pages.keys.new_zeros(2, triton.cdiv(8 * width, page_size), *pages.keys.shape[1:]))
    entries = torch.arange(slots.numel(), device=q.device).view(slots.shape)
    return functools.partial(_launch, q, scratch, (entries % (8 * width)).int(), out, lse)


def sparse_attention(q: Tensor, pages: Pages, slots: Tensor, out: Tensor, lse: Tensor) -> None:
    (tokens, heads, dim), kv_heads, arguments = q.shape, pages.keys.shape[1], (q, pages, slots, out, lse)
    dtypes = f"{dtype_name(q.dtype)} on {dtype_name(pages.keys.dtype)}"
    shape = (
        f"{heads} on {kv_heads} x {dim}, {dtypes}, {slots.shape[1]} keys, {describe_size(tokens, (4, 64), 'tokens')}"
    )
    tiles = paged_tiles(q, pages.keys, padded(heads // kv_heads))
    run, rehearsal = functools.partial(_launch, *arguments), functools.partial(_rehearsal, *arguments)
    run_fastest("sparse_attention", shape, q.device, tiles, run, rehearsal)

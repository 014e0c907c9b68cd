"""Flash attention: out = softmax(q k^T / sqrt(D)) v, with an online softmax.

q and out are [T, heads, D], and k and v are [T, kv_heads, D].

One program owns ROWS queries of one segment and one head, and takes COLUMNS keys at a time. It begins with the keys of
the segment's ancestors. Then come the blocks that all the queries see in full, which need no mask on the scores, and
last the blocks on the diagonal. SCALE includes log2(e), so that the softmax can use the hardware's exp2.

PyTorch's fused attention is a candidate too, for segments of one length with no parents and no log-sum-exp.
"""

import math

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from zoo.devices import dtype_name
from zoo.kernels.gpu.launch import launch
from zoo.kernels.gpu.pages import load_rows, row_width
from zoo.kernels.gpu.ragged import find_block
from zoo.kernels.gpu.tiles import Tile, padded, scalar_dots
from zoo.kernels.gpu.tuning import Library, describe_size, run_fastest
from zoo.kernels.layout import Segments, block_slots, unit_stride
from zoo.kernels.ops.attention.gpu_tiles import forward_tiles, parts_of_sums

LIBRARY = Library("PyTorch's flash attention")
LENGTH_CLASSES = (256, 2048)


@triton.jit
def zero_sums(ROWS: tl.constexpr, DIM_BLOCK: tl.constexpr, PARTS: tl.constexpr) -> tl.tensor:
    """The sums of weighted values, as a tuple of PARTS tiles that lie side by side. See `gpu_tiles.parts_of_sums`."""
    return (tl.zeros((ROWS, DIM_BLOCK // PARTS), tl.float32),) * PARTS


@triton.jit
def store_sums(rows: tl.tensor, acc: tl.tensor, factors: tl.tensor, live: tl.tensor, DIM: tl.constexpr) -> None:
    """Store them, times each row's factor. `rows` points at the start of each."""
    WIDTH: tl.constexpr = acc[0].shape[1]
    for part in tl.static_range(len(acc)):
        d = part * WIDTH + tl.arange(0, WIDTH)[None, :]
        tl.store(rows[:, None] + d, acc[part] * factors[:, None], live[:, None] & (d < DIM))


@triton.jit
def _add_values(
    acc: tl.tensor, rescale: tl.tensor, p: tl.tensor, rows: tl.tensor, live: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    WIDTH: tl.constexpr = acc[0].shape[1]
    sums = ()
    for part in tl.static_range(len(acc)):
        values = load_rows(rows, live, part * WIDTH, WIDTH, DIM, p.dtype)
        sums += (tl.dot(p, values, acc[part] * rescale[:, None], input_precision="ieee"),)  # type: ignore[assignment]
    return sums


@triton.jit
def absorb(
    queries: tl.tensor, acc: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor,
    k: tl.tensor, v: tl.tensor, k_stride: tl.tensor, v_stride: tl.tensor, pages: tl.tensor,
    begin: tl.tensor, end: tl.tensor, last_visible: tl.tensor,
    SCALE: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The inner loop: update the online softmax's `acc`, `row_max` and `row_sum` with keys `begin` to `end`.

    `last_visible` is the last key that each query sees. If it is None the scores are not masked, so the range must be
    whole blocks. `k` and `v` point at one head. Their strides are between tokens or, if `pages` is a row of the page
    table, between pages.
    """
    for start in range(begin, end, COLUMNS):
        key = start + tl.arange(0, COLUMNS)
        if pages is None:
            token_or_page = key.to(tl.int64)[:, None]
            offsets = 0
        else:
            token_or_page = tl.load(pages + key // PAGE, key < end, 0).to(tl.int64)[:, None]
            offsets = (key % PAGE * row_width(k, DIM))[:, None]
        live = (key < end)[:, None]  # Slots past the end may hold NaN, and 0 * NaN is NaN.
        keys = load_rows(k + token_or_page * k_stride + offsets, live, 0, queries.shape[1], DIM, queries.dtype)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * SCALE
        if last_visible is not None:
            scores = tl.where(key[None, :] <= last_visible, scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        p = tl.exp2(scores - new_max[:, None])
        rescale = tl.exp2(row_max - new_max)
        acc = _add_values(acc, rescale, p.to(queries.dtype), v + token_or_page * v_stride + offsets, live, DIM)
        row_max = new_max
        row_sum = row_sum * rescale + tl.sum(p, 1)
    return acc, row_max, row_sum


@triton.jit
def _count_ancestors(parents: tl.tensor, segment: tl.tensor) -> tl.tensor:
    count = tl.zeros_like(segment)
    ancestor = tl.load(parents + segment)
    while ancestor >= 0:
        count += 1
        ancestor = tl.load(parents + ancestor)
    return count


@triton.jit(do_not_specialize=["segments"])
def _attend(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, out: tl.tensor, lse: tl.tensor,
    starts: tl.tensor, parents: tl.tensor, segments: tl.tensor,
    q_stride: tl.tensor, k_stride: tl.tensor, v_stride: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, SCALE: tl.constexpr,
    CAUSAL: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DIM_BLOCK: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    slot = tl.num_programs(0) - 1 - tl.program_id(0)  # Late queries see the most keys, so they start first.
    segment, first_row = find_block(starts, segments, slot, ROWS)
    head = tl.program_id(1)
    start = tl.load(starts + segment)
    length = tl.load(starts + segment + 1) - start
    if first_row >= length:
        return
    row = first_row + tl.arange(0, ROWS)
    d = tl.arange(0, DIM_BLOCK)[None, :]
    token = (start + row).to(tl.int64)
    mask = (row < length)[:, None] & (d < DIM)
    queries = tl.load(q + token[:, None] * q_stride + head * DIM + d, mask, 0.0)
    acc = zero_sums(ROWS, DIM_BLOCK, PARTS)
    row_sum = tl.zeros((ROWS,), tl.float32)
    row_max = tl.full((ROWS,), -float("inf"), tl.float32)
    k += head // GROUP * DIM
    v += head // GROUP * DIM

    if parents is not None:
        ancestor = segment
        # A `while` loop, or this one with its invariants hoisted, spills three times as much on sm_100.
        for _ in tl.range(_count_ancestors(parents, segment), disable_licm=True):
            ancestor = tl.load(parents + ancestor)
            ancestor_end = tl.load(starts + ancestor + 1)
            acc, row_max, row_sum = absorb(
                queries, acc, row_max, row_sum, k, v, k_stride, v_stride, None,
                tl.load(starts + ancestor), ancestor_end, ancestor_end - 1, SCALE, DIM, 1, COLUMNS,
            )  # fmt: skip
    k += start.to(tl.int64) * k_stride
    v += start.to(tl.int64) * v_stride
    if CAUSAL:
        unmasked_end = (first_row + 1) // COLUMNS * COLUMNS
        end = tl.minimum(first_row + ROWS, length)
        last_visible = tl.minimum(row, end - 1)[:, None]
    else:
        unmasked_end = length // COLUMNS * COLUMNS
        end = length
        last_visible = length - 1
    acc, row_max, row_sum = absorb(
        queries, acc, row_max, row_sum, k, v, k_stride, v_stride, None,
        0, unmasked_end, None, SCALE, DIM, 1, COLUMNS,
    )  # fmt: skip
    acc, row_max, row_sum = absorb(
        queries, acc, row_max, row_sum, k, v, k_stride, v_stride, None,
        unmasked_end, end, last_visible, SCALE, DIM, 1, COLUMNS,
    )  # fmt: skip

    store_sums(out + (token * HEADS + head) * DIM, acc, 1 / row_sum, row < length, DIM)
    if lse is not None:  # The factor is ln(2), which turns base 2 back into natural logarithms.
        tl.store(lse + token * HEADS + head, (row_max + tl.log2(row_sum)) * 0.6931471805599453, row < length)


def base_two_scale(dim: int) -> float:
    return math.log2(math.e) / math.sqrt(dim)


def _flash_attention(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    """Left to choose, PyTorch may take cuDNN, which plans anew on the host for each length. No timing would show it."""
    if q.is_cpu:
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)
    return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, is_causal=causal)[0]


def describe(q: Tensor, k: Tensor, segments: Segments, causal: bool) -> str:
    """The class of a call, for tuning."""
    kind = f"{'causal' if causal else 'bidirectional'}{', parents' * segments.has_parents}"
    lengths = describe_size(segments.longest, LENGTH_CLASSES, "tokens")
    return f"{q.shape[1]} on {k.shape[1]} x {q.shape[2]}, {dtype_name(q.dtype)}, {kind}, {lengths}"


def attention(
    q: Tensor, k: Tensor, v: Tensor, segments: Segments, *, causal: bool = True, lse: Tensor | None = None
) -> Tensor:
    q, k, v = (unit_stride(x, 2) for x in (q, k, v))
    tokens, heads, dim = q.shape
    is_a_batch = tokens == len(segments) * segments.longest and not segments.has_parents
    library_serves = is_a_batch and lse is None and not scalar_dots(q) and dim % 8 == 0 and len(segments) < 65_536

    def run(tile: Tile | str) -> Tensor:
        if not isinstance(tile, Tile):
            queries, keys, values = (x.unflatten(0, (len(segments), -1)).transpose(1, 2) for x in (q, k, v))
            return _flash_attention(queries, keys, values, causal).transpose(1, 2).flatten(0, 1).contiguous()
        out = q.new_empty(q.shape)
        launch(
            _attend, (block_slots(segments, tile.rows), heads), q, k, v, out, lse,
            segments.starts, segments.parents if segments.has_parents else None, len(segments),
            q.stride(0), k.stride(0), v.stride(0),
            HEADS=heads, GROUP=heads // k.shape[1], DIM=dim, SCALE=base_two_scale(dim),
            CAUSAL=causal, ROWS=tile.rows, COLUMNS=tile.columns, DIM_BLOCK=padded(dim), PARTS=parts_of_sums(q, tile),
            **tile.options(q.device),
        )  # fmt: skip
        return out

    shape = describe(q, k, segments, causal) + ", all alike" * library_serves
    candidates: list[Tile | str] = [*forward_tiles(q, k), *[LIBRARY] * library_serves]
    return run_fastest("attention", shape, q.device, candidates, run)

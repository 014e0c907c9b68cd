"""Finding, reading and writing rows of pages of keys or values, in floats or in the int8 of `int8_pages.py`."""

import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels import int8_pages
from zoo.kernels.gpu.launch import launch
from zoo.kernels.gpu.matrix import scale_runs
from zoo.kernels.layout import Pages

_GROUP, _LARGEST_CODE = tl.constexpr(int8_pages.GROUP), tl.constexpr(int8_pages.LARGEST_CODE)
_ROUNDER = tl.constexpr(1.5 * 2**23)  # Adding it rounds a float to an integer, held in its low bits.


@triton.jit
def row_width(pages: tl.tensor, DIM: tl.constexpr) -> tl.constexpr:
    return DIM + 2 * ((DIM + _GROUP - 1) // _GROUP) if pages.dtype.element_ty == tl.int8 else DIM


@triton.jit
def slot_of(pages: tl.tensor, position: tl.tensor, PAGE: tl.constexpr) -> tl.tensor:
    """`pages` is a segment's row of the page table."""
    return tl.load(pages + position // PAGE).to(tl.int64) * PAGE + position % PAGE


@triton.jit
def offset_of(slot: tl.tensor, kv_head: tl.tensor, KV_HEADS: tl.constexpr, PAGE: tl.constexpr) -> tl.tensor:
    """Where one head of a slot lies in the pages, counted in rows."""
    return ((slot // PAGE).to(tl.int64) * KV_HEADS + kv_head) * PAGE + slot % PAGE


@triton.jit
def load_rows(
    rows: tl.tensor, live: tl.tensor, FIRST: tl.constexpr, WIDTH: tl.constexpr, DIM: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """WIDTH channels from FIRST of the heads at `rows`, and 0 past DIM and where not `live`. Both are [keys, 1]."""
    d = FIRST + tl.arange(0, WIDTH)[None, :]
    tile = tl.load(rows + d, live & (d < DIM), 0.0)
    if rows.dtype.element_ty == tl.int8:
        group = FIRST // _GROUP + tl.arange(0, (WIDTH + _GROUP - 1) // _GROUP)[None, :]
        scales = tl.load((rows + DIM).to(tl.pointer_type(tl.float16)) + group, live & (group * _GROUP < DIM), 0.0)
        codes = (tile.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - _ROUNDER  # Converting is slow.
        tile = scale_runs(codes, scales.to(tl.float32))
    return tile.to(DTYPE)


@triton.jit
def _round_rows(
    k: tl.tensor, v: tl.tensor, k_cache: tl.tensor, v_cache: tl.tensor, slots: tl.tensor, v_stride: tl.tensor,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, GROUPS: tl.constexpr,
) -> None:  # fmt: skip
    """One program owns the key and the value of one head of one token."""
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    slot = tl.load(slots + token).to(tl.int64)
    if slot < 0:
        return
    offset = offset_of(slot, head, KV_HEADS, PAGE) * row_width(k_cache, DIM)
    _round_row(k + (token * KV_HEADS + head) * DIM, k_cache + offset, DIM, GROUPS)
    _round_row(v + token * v_stride + head * DIM, v_cache + offset, DIM, GROUPS)


@triton.jit
def _round_row(source: tl.tensor, row: tl.tensor, DIM: tl.constexpr, GROUPS: tl.constexpr) -> None:
    group = tl.arange(0, GROUPS)
    d = group[:, None] * _GROUP + tl.arange(0, _GROUP)[None, :]
    x = tl.load(source + d, d < DIM, 0.0).to(tl.float32)
    scales = ((tl.max(tl.abs(x), 1) + tl.sum(x * 0.0, 1)) * (1 / _LARGEST_CODE)).to(tl.float16)  # NaN stays NaN.
    divisors = tl.where(scales > 0, scales.to(tl.float32), 1.0)[:, None]
    codes = tl.minimum(tl.maximum(tl.div_rn(x, divisors), -_LARGEST_CODE), _LARGEST_CODE) + _ROUNDER
    tl.store(row + d, codes.to(tl.int32, bitcast=True).to(tl.int8), d < DIM)
    tl.store((row + DIM).to(tl.pointer_type(tl.float16)) + group, scales, group * _GROUP < DIM)


def store_rounded(k: Tensor, v: Tensor, pages: Pages, slots: Tensor) -> None:
    """Write k, which is contiguous, and v to pages of int8."""
    tokens, kv_heads, dim = k.shape
    launch(
        _round_rows, (tokens, kv_heads), k, v, pages.keys, pages.values, slots, v.stride(0), KV_HEADS=kv_heads, DIM=dim,
        PAGE=pages.keys.shape[2], GROUPS=triton.next_power_of_2(triton.cdiv(dim, int8_pages.GROUP)), num_warps=1,
    )  # fmt: skip

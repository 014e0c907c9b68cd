"""Fused QK norm, rotary embedding and KV cache write, for q [T, heads, D] and k, v [T, kv_heads, D].

Given weights, each head of q and k is RMS-normalised. Then, with cos and sin [T, half] and x1 and x2 its first two runs
of `half` channels, the head [x1, x2, rest] becomes [x1 cos - x2 sin, x2 cos + x1 sin, rest]. Given pages, the new k and
v of token t are written to slot `slots[t]`, unless that is negative.

One program owns one token, or in a small batch one KV head of it with its share of the query heads.
"""

from torch import Tensor

from zoo.kernels.contract import expect_slots
from zoo.kernels.cpu.launch import fp32_or_bfloat16, in_dtype, kernel, real
from zoo.kernels.cpu.pages import offset_of, row_width, write_row
from zoo.kernels.cpu.simd import LANES, Pointer, at, given, inline, load, store
from zoo.kernels.cpu.tile import copy
from zoo.kernels.layout import Pages, unit_stride
from zoo.kernels.ops.rms_norm.cpu import normalise


@inline
def norm_and_rotate(
    x: Pointer, weight: Pointer, out: Pointer, cos: Pointer, sin: Pointer, dim: int, half: int, eps: float, offset: int
) -> None:
    if given(weight):
        normalise(x, weight, out, dim, eps, offset)
    else:
        copy(x, out, dim)
    for i in range(0, half, LANES):
        remaining = half - i
        x1, x2 = load(out, i, remaining), load(out, half + i, remaining)
        c, s = load(cos, i, remaining), load(sin, i, remaining)
        store(out, i, x1 * c - x2 * s, remaining)
        store(out, half + i, x2 * c + x1 * s, remaining)


@kernel
def _rotary(
    program: int, q: Pointer, k: Pointer, v: Pointer, cos: Pointer, sin: Pointer, q_weight: Pointer, k_weight: Pointer,
    q_out: Pointer, k_out: Pointer, k_cache: Pointer, v_cache: Pointer, slots: Pointer,
    q_stride: int, q_head_stride: int, k_stride: int, v_stride: int, heads: int, kv_heads: int,
    dim: int, half: int, page_size: int, eps: int, offset: int, parts: int,
) -> None:  # fmt: skip
    token, part = divmod(program, parts)
    cos_row, sin_row = at(cos, token * half), at(sin, token * half)
    for head in range(heads * part // parts, heads * (part + 1) // parts):
        out = at(q_out, (token * heads + head) * dim)
        query = at(q, token * q_stride + head * q_head_stride)
        norm_and_rotate(query, q_weight, out, cos_row, sin_row, dim, half, real(eps), offset)
    slot = int(slots[token]) if given(slots) else -1
    for head in range(kv_heads * part // parts, kv_heads * (part + 1) // parts):
        out = at(k_out, (token * kv_heads + head) * dim)
        key = at(k, token * k_stride + head * dim)
        norm_and_rotate(key, k_weight, out, cos_row, sin_row, dim, half, real(eps), offset)
        if slot >= 0:
            cache_offset = offset_of(slot, head, kv_heads, page_size) * row_width(k_cache, dim)
            write_row(out, at(k_cache, cache_offset), dim)
            write_row(at(v, token * v_stride + head * dim), at(v_cache, cache_offset), dim)


def rotary(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-6,
    zero_centered: bool = False,
    v: Tensor | None = None,
    pages: Pages | None = None,
    slots: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    dtype = q.dtype
    q = unit_stride(fp32_or_bfloat16(q))
    k, v = (unit_stride(fp32_or_bfloat16(x), 2) for x in (k, k if v is None else v))  # Without pages, v is never read.
    tokens, heads, dim = q.shape
    q_out, k_out = q.new_empty(q.shape), k.new_empty(k.shape)
    q_weight, k_weight, slots = (None if x is None else x.contiguous() for x in (q_weight, k_weight, slots))
    k_cache, v_cache = (pages.keys, pages.values) if pages else (None, None)
    page_size = pages.keys.shape[2] if pages else 1
    if pages and slots is not None:
        expect_slots("slots", slots, pages.keys.shape[0] * page_size)
    parts = k.shape[1] if tokens < 32 else 1
    _rotary[tokens * parts](
        q, k, v, cos.contiguous(), sin.contiguous(), q_weight, k_weight, q_out, k_out, k_cache, v_cache, slots,
        q.stride(0), q.stride(1), k.stride(0), v.stride(0), heads, k.shape[1],
        dim, cos.shape[1], page_size, float(eps), bool(zero_centered), parts,
    )  # fmt: skip
    return in_dtype(q_out, dtype), in_dtype(k_out, dtype)

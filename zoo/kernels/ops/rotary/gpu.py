"""Fused QK norm, rotary embedding and KV cache write, for q [T, heads, D] and k, v [T, kv_heads, D].

Given weights, each head of q and k is RMS-normalised. Then, with cos and sin [T, HALF] and x1 and x2 its first two runs
of HALF channels, the head [x1, x2, rest] becomes [x1 cos - x2 sin, x2 cos + x1 sin, rest]. Given pages, the new k and v
of token t are written to slot `slots[t]`, unless that is negative.

One program owns `_HEADS` heads of one token: the first programs along axis 1 take q, and the others take k and v.
x1, x2 and the rest are loaded as separate tiles, so that the rotation moves no values between threads.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.gpu.masks import masked
from zoo.kernels.gpu.pages import store_rounded
from zoo.kernels.gpu.tuning import launch_with_best_warps
from zoo.kernels.layout import Pages, unit_stride

_HEADS = 8  # With heads of 128 and two warps, each thread loads 16 bytes of x1 and 16 of x2.


@triton.jit
def _norm_and_rotate(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, cache: tl.tensor, head_mask: tl.tensor, cache_mask: tl.tensor,
    cos: tl.tensor, sin: tl.tensor, eps: tl.tensor, OFFSET: tl.constexpr,
    DIM: tl.constexpr, HALF: tl.constexpr, HALF_BLOCK: tl.constexpr, REST_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Write the heads at `x`, normalised and rotated, to `out` and to `cache` unless that is None.

    Those pointers and both masks are [heads, 1].
    """
    i = tl.arange(0, HALF_BLOCK)[None, :]
    j = 2 * HALF + tl.arange(0, REST_BLOCK)[None, :]
    x1 = tl.load(x + i, head_mask & (i < HALF), 0.0).to(tl.float32)
    x2 = tl.load(x + HALF + i, head_mask & (i < HALF), 0.0).to(tl.float32)
    rest = tl.load(x + j, head_mask & (j < DIM), 0.0).to(tl.float32)
    if weight is not None:
        rstd = tl.rsqrt((tl.sum(x1 * x1 + x2 * x2, 1) + tl.sum(rest * rest, 1)) / DIM + eps)[:, None]
        x1 *= rstd * (tl.load(weight + i, i < HALF, 0.0).to(tl.float32) + OFFSET)
        x2 *= rstd * (tl.load(weight + HALF + i, i < HALF, 0.0).to(tl.float32) + OFFSET)
        rest *= rstd * (tl.load(weight + j, j < DIM, 0.0).to(tl.float32) + OFFSET)
    c, s = tl.load(cos + i, i < HALF, 0.0), tl.load(sin + i, i < HALF, 0.0)
    x1, x2 = x1 * c - x2 * s, x2 * c + x1 * s
    tl.store(out + i, x1, head_mask & (i < HALF))
    tl.store(out + HALF + i, x2, head_mask & (i < HALF))
    tl.store(out + j, rest, head_mask & (j < DIM))
    if cache is not None:
        tl.store(cache + i, x1, cache_mask & (i < HALF))
        tl.store(cache + HALF + i, x2, cache_mask & (i < HALF))
        tl.store(cache + j, rest, cache_mask & (j < DIM))


@triton.jit
def _rotary(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, cos: tl.tensor, sin: tl.tensor, q_weight: tl.tensor, k_weight: tl.tensor,
    q_out: tl.tensor, k_out: tl.tensor, k_cache: tl.tensor, v_cache: tl.tensor, slots: tl.tensor,
    q_stride: tl.tensor, q_head_stride: tl.tensor, k_stride: tl.tensor, v_stride: tl.tensor, eps: tl.tensor,
    OFFSET: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr, PAGE: tl.constexpr,
    HEAD_BLOCK: tl.constexpr, DIM_BLOCK: tl.constexpr, HALF_BLOCK: tl.constexpr, REST_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    q_blocks = (HEADS + HEAD_BLOCK - 1) // HEAD_BLOCK
    cos, sin = cos + token * HALF, sin + token * HALF
    if tl.program_id(1) < q_blocks:
        head = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
        x = q + token * q_stride + head.to(tl.int64) * q_head_stride
        out = q_out + (token * HEADS + head) * DIM
        _norm_and_rotate(
            x, q_weight, out, None, head < HEADS, None, cos, sin, eps, OFFSET, DIM, HALF, HALF_BLOCK, REST_BLOCK
        )
    else:
        head = (tl.program_id(1) - q_blocks) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
        x = k + token * k_stride + head * DIM
        out = k_out + (token * KV_HEADS + head) * DIM
        head_mask = head < KV_HEADS
        if slots is None:
            _norm_and_rotate(
                x, k_weight, out, None, head_mask, None, cos, sin, eps, OFFSET, DIM, HALF, HALF_BLOCK, REST_BLOCK
            )
        else:
            slot = tl.load(slots + token).to(tl.int64)
            cache_offsets = ((slot // PAGE * KV_HEADS + head) * PAGE + slot % PAGE) * DIM
            cache_mask = masked(head_mask, slot >= 0)
            cache = k_cache + cache_offsets
            _norm_and_rotate(
                x, k_weight, out, cache, head_mask, cache_mask, cos, sin, eps, OFFSET, DIM, HALF, HALF_BLOCK, REST_BLOCK
            )
            d = tl.arange(0, DIM_BLOCK)[None, :]
            value = tl.load(v + token * v_stride + head * DIM + d, cache_mask & (d < DIM))
            tl.store(v_cache + cache_offsets + d, value.to(tl.float32), cache_mask & (d < DIM))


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
    q = unit_stride(q)
    k, v = (unit_stride(x, 2) for x in (k, k if v is None else v))  # Without pages, v is never read.
    tokens, heads, dim = q.shape
    kv_heads = k.shape[1]
    half = cos.shape[1]
    q_weight, k_weight, slots = (None if x is None else x.contiguous() for x in (q_weight, k_weight, slots))
    if pages and slots is not None and pages.keys.dtype == torch.int8:  # A group's scale needs all of its channels.
        norms: dict[str, Any] = {"q_weight": q_weight, "k_weight": k_weight, "eps": eps, "zero_centered": zero_centered}
        q_out, k_out = rotary(q, k, cos, sin, **norms)
        store_rounded(k_out, v, pages, slots)
        return q_out, k_out
    q_out, k_out = q.new_empty(q.shape), k.new_empty(k.shape)
    k_cache, v_cache = (pages.keys, pages.values) if pages else (None, None)
    page_size = pages.keys.shape[2] if pages else 1
    launch_with_best_warps(
        _rotary, (tokens, triton.cdiv(heads, _HEADS) + triton.cdiv(kv_heads, _HEADS)), 2 if dim <= 128 else 8,
        q, k, v, cos.contiguous(), sin.contiguous(), q_weight, k_weight, q_out, k_out, k_cache, v_cache, slots,
        q.stride(0), q.stride(1), k.stride(0), v.stride(0), eps, OFFSET=float(zero_centered),
        HEADS=heads, KV_HEADS=kv_heads, DIM=dim, HALF=half, PAGE=page_size,
        HEAD_BLOCK=_HEADS, DIM_BLOCK=triton.next_power_of_2(dim), HALF_BLOCK=triton.next_power_of_2(half),
        REST_BLOCK=triton.next_power_of_2(max(1, dim - 2 * half)), write_slots=slots,
    )  # fmt: skip
    return q_out, k_out

"""Norm, rotation and cache write of q [T, heads, D] and k, v [T, kv_heads, D].

One program owns `_HEADS` heads of one token: the first programs along axis 1 take q, the others take k and v.
A head is loaded as three pieces (the two turning halves and the rest), so no values cross between threads.
"""

import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.gpu.launch import launch
from zoo.kernels.gpu.masks import masked
from zoo.kernels.layout import Pages, unit_stride

_HEADS = 8  # With two warps, each thread loads 16 bytes of a half of 64.


@triton.jit
def _turn(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, copy: tl.tensor, live: tl.tensor, copied: tl.tensor,
    cos: tl.tensor, sin: tl.tensor, eps: tl.tensor, OFFSET: tl.constexpr,
    DIM: tl.constexpr, HALF: tl.constexpr, HALF_BLOCK: tl.constexpr, REST_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """`x`, `out` and `copy` point at the start of each head, as a column. `live` and `copied` mask the heads."""
    i, j = tl.arange(0, HALF_BLOCK)[None, :], 2 * HALF + tl.arange(0, REST_BLOCK)[None, :]
    first = tl.load(x + i, live & (i < HALF), 0.0).to(tl.float32)
    second = tl.load(x + HALF + i, live & (i < HALF), 0.0).to(tl.float32)
    rest = tl.load(x + j, live & (j < DIM), 0.0).to(tl.float32)
    if weight is not None:
        scale = tl.rsqrt((tl.sum(first * first + second * second, 1) + tl.sum(rest * rest, 1)) / DIM + eps)[:, None]
        first *= scale * (tl.load(weight + i, i < HALF, 0.0).to(tl.float32) + OFFSET)
        second *= scale * (tl.load(weight + HALF + i, i < HALF, 0.0).to(tl.float32) + OFFSET)
        rest *= scale * (tl.load(weight + j, j < DIM, 0.0).to(tl.float32) + OFFSET)
    c, s = tl.load(cos + i, i < HALF, 0.0), tl.load(sin + i, i < HALF, 0.0)
    first, second = first * c - second * s, second * c + first * s
    tl.store(out + i, first, live & (i < HALF))
    tl.store(out + HALF + i, second, live & (i < HALF))
    tl.store(out + j, rest, live & (j < DIM))
    if copy is not None:
        tl.store(copy + i, first, copied & (i < HALF))
        tl.store(copy + HALF + i, second, copied & (i < HALF))
        tl.store(copy + j, rest, copied & (j < DIM))


@triton.jit
def _rotary(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, cos: tl.tensor, sin: tl.tensor, q_weight: tl.tensor, k_weight: tl.tensor,
    q_out: tl.tensor, k_out: tl.tensor, keys: tl.tensor, values: tl.tensor, slots: tl.tensor,
    q_stride: tl.tensor, q_head_stride: tl.tensor, k_stride: tl.tensor, v_stride: tl.tensor, eps: tl.tensor,
    OFFSET: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr, PAGE: tl.constexpr,
    HEAD_BLOCK: tl.constexpr, DIM_BLOCK: tl.constexpr, HALF_BLOCK: tl.constexpr, REST_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token, q_blocks = tl.program_id(0).to(tl.int64), (HEADS + HEAD_BLOCK - 1) // HEAD_BLOCK
    cos, sin = cos + token * HALF, sin + token * HALF
    if tl.program_id(1) < q_blocks:
        head = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
        source, out = q + token * q_stride + head.to(tl.int64) * q_head_stride, q_out + (token * HEADS + head) * DIM
        _turn(source, q_weight, out, None, head < HEADS, None, cos, sin, eps, OFFSET, DIM, HALF, HALF_BLOCK, REST_BLOCK)
    else:
        head = (tl.program_id(1) - q_blocks) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
        source, out, live = k + token * k_stride + head * DIM, k_out + (token * KV_HEADS + head) * DIM, head < KV_HEADS
        if slots is None:
            _turn(source, k_weight, out, None, live, None, cos, sin, eps, OFFSET, DIM, HALF, HALF_BLOCK, REST_BLOCK)
        else:
            slot = tl.load(slots + token).to(tl.int64)
            place = ((slot // PAGE * KV_HEADS + head) * PAGE + slot % PAGE) * DIM
            kept = masked(live, slot >= 0)
            copy = keys + place
            _turn(source, k_weight, out, copy, live, kept, cos, sin, eps, OFFSET, DIM, HALF, HALF_BLOCK, REST_BLOCK)
            d = tl.arange(0, DIM_BLOCK)[None, :]
            value = tl.load(v + token * v_stride + head * DIM + d, kept & (d < DIM))
            tl.store(values + place + d, value.to(tl.float32), kept & (d < DIM))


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
    q, (k, v) = unit_stride(q), (unit_stride(x, 2) for x in (k, k if v is None else v))
    (tokens, heads, dim), kv_heads, half = q.shape, k.shape[1], cos.shape[1]
    q_out, k_out = q.new_empty(q.shape), k.new_empty(k.shape)
    q_weight, k_weight, slots = (None if x is None else x.contiguous() for x in (q_weight, k_weight, slots))
    keys, values, page_size = (pages.keys, pages.values, pages.keys.shape[2]) if pages else (None, None, 1)
    launch(
        _rotary, (tokens, triton.cdiv(heads, _HEADS) + triton.cdiv(kv_heads, _HEADS)),
        q, k, v, cos.contiguous(), sin.contiguous(), q_weight, k_weight, q_out, k_out, keys, values, slots,
        q.stride(0), q.stride(1), k.stride(0), v.stride(0), eps, OFFSET=float(zero_centered),
        HEADS=heads, KV_HEADS=kv_heads, DIM=dim, HALF=half, PAGE=page_size,
        HEAD_BLOCK=_HEADS, DIM_BLOCK=triton.next_power_of_2(dim), HALF_BLOCK=triton.next_power_of_2(half),
        REST_BLOCK=triton.next_power_of_2(max(1, dim - 2 * half)), num_warps=2 if dim <= 128 else 8,
    )  # fmt: skip
    return q_out, k_out

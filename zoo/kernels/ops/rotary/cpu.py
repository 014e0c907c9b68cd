"""Norm, rotation and cache write of q [T, heads, D] and k, v [T, kv_heads, D]. One program owns one token."""

from torch import Tensor

from zoo.kernels.contract import expect_slots
from zoo.kernels.cpu.launch import fp32, kernel, real
from zoo.kernels.cpu.simd import LANES, Pointer, at, given, inline, load, store
from zoo.kernels.cpu.tile import copy
from zoo.kernels.layout import Pages, unit_stride
from zoo.kernels.ops.rms_norm.cpu import normalise


@inline
def _turn(
    x: Pointer, weight: Pointer, out: Pointer, cos: Pointer, sin: Pointer, dim: int, half: int, eps: float, offset: int
) -> None:
    if given(weight):
        normalise(x, weight, out, dim, eps, offset)
    else:
        copy(x, out, dim)
    for i in range(0, half, LANES):
        left = half - i
        first, second, c, s = load(out, i, left), load(out, half + i, left), load(cos, i, left), load(sin, i, left)
        store(out, i, first * c - second * s, left)
        store(out, half + i, second * c + first * s, left)


@kernel
def _rotary(
    token: int, q: Pointer, k: Pointer, v: Pointer, cos: Pointer, sin: Pointer, q_weight: Pointer, k_weight: Pointer,
    q_out: Pointer, k_out: Pointer, keys: Pointer, values: Pointer, slots: Pointer,
    q_stride: int, q_head_stride: int, k_stride: int, v_stride: int, heads: int, kv_heads: int,
    dim: int, half: int, page_size: int, eps: int, offset: int,
) -> None:  # fmt: skip
    c, s = at(cos, token * half), at(sin, token * half)
    for head in range(heads):
        out = at(q_out, (token * heads + head) * dim)
        _turn(at(q, token * q_stride + head * q_head_stride), q_weight, out, c, s, dim, half, real(eps), offset)
    slot = int(slots[token]) if given(slots) else -1
    for head in range(kv_heads):
        out = at(k_out, (token * kv_heads + head) * dim)
        _turn(at(k, token * k_stride + head * dim), k_weight, out, c, s, dim, half, real(eps), offset)
        if slot >= 0:
            place = ((slot // page_size * kv_heads + head) * page_size + slot % page_size) * dim
            copy(out, at(keys, place), dim)
            copy(at(v, token * v_stride + head * dim), at(values, place), dim)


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
    q, (k, v) = unit_stride(fp32(q)), (unit_stride(fp32(x), 2) for x in (k, k if v is None else v))
    tokens, heads, dim = q.shape
    q_out, k_out = q.new_empty(q.shape), k.new_empty(k.shape)
    q_weight, k_weight, slots = (None if x is None else x.contiguous() for x in (q_weight, k_weight, slots))
    keys, values, page_size = (pages.keys, pages.values, pages.keys.shape[2]) if pages else (None, None, 1)
    if pages and slots is not None:
        expect_slots("slots", slots, pages.keys.shape[0] * page_size)
    _rotary[tokens](
        q, k, v, cos.contiguous(), sin.contiguous(), q_weight, k_weight, q_out, k_out, keys, values, slots,
        q.stride(0), q.stride(1), k.stride(0), v.stride(0), heads, k.shape[1],
        dim, cos.shape[1], page_size, float(eps), bool(zero_centered),
    )  # fmt: skip
    return q_out.to(dtype), k_out.to(dtype)

import torch
from torch import Tensor

from zoo.errors import KernelError
from zoo.kernels.contract import expect, expect_pages
from zoo.kernels.int8_pages import to_rows
from zoo.kernels.layout import Pages
from zoo.kernels.ops.rms_norm.reference import rms_norm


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
    """RMS-normalise each head of q and k if given weights, rotate them, and store k and v if given pages.

    q: [T, heads, D]; k, v: [T, kv_heads, D]; q_weight, k_weight: [D]; cos, sin: fp32 [T, R / 2].
    Channel i turns with channel i + R / 2, and channels from R on are not turned. All of it is computed in fp32.
    Token t is stored in slot `slots[t]` (int32 [T]) of `pages`, unless that is negative. Returns the new q and k.
    """
    q, k = (_turn(x, weight, eps, zero_centered, cos, sin) for x, weight in ((q, q_weight), (k, k_weight)))
    if pages is not None and slots is not None and v is not None:
        kept, page_size = slots >= 0, pages.keys.shape[2]
        page, row = slots[kept] // page_size, slots[kept] % page_size
        pages.keys[page, :, row] = to_rows(k[kept], pages.keys.dtype)
        pages.values[page, :, row] = to_rows(v[kept], pages.values.dtype)
    return q, k


def _turn(x: Tensor, weight: Tensor | None, eps: float, zero_centered: bool, cos: Tensor, sin: Tensor) -> Tensor:
    wide = x.float() if weight is None else rms_norm(x.float(), weight, eps, zero_centered=zero_centered)
    half, cos, sin = cos.shape[1], cos[:, None], sin[:, None]
    first, second, rest = wide[..., :half], wide[..., half : 2 * half], wide[..., 2 * half :]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1).to(x.dtype)


def check(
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
) -> None:
    expect("q", q, None, None, None)
    tokens, _, dim = q.shape
    expect("k", k, tokens, None, dim, dtype=q.dtype)
    expect("v", v, *k.shape, dtype=q.dtype)
    expect("cos", cos, tokens, None, dtype=torch.float32)
    expect("sin", sin, *cos.shape, dtype=torch.float32)
    expect("slots", slots, tokens, dtype=torch.int32)
    if not 0 < 2 * cos.shape[1] <= dim:
        raise KernelError(f"{cos.shape[1]} rotary frequencies do not fit heads of {dim}")
    if (q_weight is None) != (k_weight is None) or not (pages is None) == (slots is None) == (v is None):
        raise KernelError("q_weight and k_weight go together, and so do v, pages and slots")
    if q_weight is not None:
        expect("q_weight", q_weight, dim)
        expect("k_weight", k_weight, dim, dtype=q_weight.dtype)
    if pages is not None:
        expect_pages(pages, k.shape[1], dim)

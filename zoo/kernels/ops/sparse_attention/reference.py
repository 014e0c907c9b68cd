import math

import torch
from torch import Tensor

from zoo.kernels.contract import expect, expect_groups, expect_pages
from zoo.kernels.int8_pages import from_rows
from zoo.kernels.layout import Pages

_KEYS_AT_ONCE = 1 << 14  # Bounds the gathered keys held at once.


def sparse_attention(q: Tensor, pages: Pages, slots: Tensor) -> Tensor:
    """softmax(q k^T / sqrt(D)) v, where each query sees only the keys in its own list of slots.

    q: [T, heads, D]; slots: int32 [T, K], as from `select_keys`. Negative ones are skipped. The others of a query must
    be distinct, and there must be one. Keys [T, kv_heads, D] that are not cached are pages of one row. Returns
    [T, heads, D].
    """
    (_, kv_heads, page_size, _), dim = pages.keys.shape, q.shape[2]
    outs, step = [], max(1, _KEYS_AT_ONCE // slots.shape[1])
    for queries, listed in zip(q.split(step), slots.split(step), strict=True):
        read = listed.where(listed >= 0, listed.amax(1, keepdim=True))  # Other slots may hold NaN.
        k, v = (from_rows(x[read // page_size, :, read % page_size], dim).float() for x in (pages.keys, pages.values))
        scores = torch.einsum("qhgd,qkhd->qhgk", queries.float().unflatten(1, (kv_heads, -1)), k) / math.sqrt(dim)
        weights = scores.masked_fill(listed[:, None, None] < 0, -math.inf).softmax(-1)
        outs.append(torch.einsum("qhgk,qkhd->qhgd", weights, v).flatten(1, 2))
    return torch.cat(outs).to(q.dtype)


def check(q: Tensor, pages: Pages, slots: Tensor) -> None:
    expect("q", q, None, None, None)
    expect_pages(pages, None, q.shape[2])
    expect_groups(q.shape[1], pages.keys.shape[1])
    expect("slots", slots, q.shape[0], None, dtype=torch.int32)

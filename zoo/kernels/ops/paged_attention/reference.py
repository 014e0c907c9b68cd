import math

import torch
from einops import rearrange
from torch import Tensor

from zoo.kernels.contract import expect_groups, expect_packed, expect_pages, expect_table
from zoo.kernels.int8_pages import from_rows
from zoo.kernels.layout import Pages, PageTable, Segments
from zoo.kernels.ops.attention.reference import attend


def paged_attention(q: Tensor, pages: Pages, table: PageTable, segments: Segments) -> Tensor:
    """Causal attention of each segment's queries over its stored keys and values, which already include its own.

    q: [T, heads, D]. A segment may hold one token (decoding) or many (prefill on a filled cache); its parent is not
    read, since the table says all that it sees. Returns [T, heads, D].
    """
    starts, page_size = segments.starts.tolist(), pages.keys.shape[2]
    outs = []
    for segment, length in enumerate(table.lengths.tolist()):
        used = table.pages[segment, : math.ceil(length / page_size)]
        k, v = (rearrange(x[used], "page head row d -> (page row) head d")[:length] for x in (pages.keys, pages.values))
        k, v = from_rows(k, q.shape[2]), from_rows(v, q.shape[2])
        outs += [out for out, _ in attend(q[starts[segment] : starts[segment + 1]], k, v, causal=True)]
    return torch.cat(outs)


def check(q: Tensor, pages: Pages, table: PageTable, segments: Segments) -> None:
    expect_packed("q", q, segments, None, None)
    expect_pages(pages, None, q.shape[2])
    expect_groups(q.shape[1], pages.keys.shape[1])
    expect_table(table, segments)

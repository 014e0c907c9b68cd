"""Keys and values in int8. A row of a page has one head's D codes, and then an fp16 scale for each GROUP of them."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

GROUP = 32
LARGEST_CODE = 127


def row_width(dim: int, dtype: torch.dtype) -> int:
    """The elements of a page's row for heads of `dim`, which is even."""
    return dim + 2 * math.ceil(dim / GROUP) if dtype == torch.int8 else dim


def to_rows(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Keys or values [..., D] as pages of this dtype hold them."""
    if dtype != torch.int8:
        return x.to(dtype)
    groups = F.pad(x.float(), (0, -x.shape[-1] % GROUP)).unflatten(-1, (-1, GROUP))
    scales = (groups.abs().amax(-1) * (1 / LARGEST_CODE)).half()
    codes = (groups / scales[..., None]).nan_to_num().round().clamp(-LARGEST_CODE, LARGEST_CODE)
    return torch.cat([codes.flatten(-2)[..., : x.shape[-1]].to(dtype), scales.view(dtype)], -1)


def from_rows(rows: Tensor, dim: int) -> Tensor:
    """The reverse, in fp32. Rows of floats are returned as they are."""
    if rows.dtype != torch.int8:
        return rows
    scales = rows[..., dim:].contiguous().view(torch.float16).float()
    return rows[..., :dim] * scales.repeat_interleave(GROUP, -1)[..., :dim]

"""Masks for the loads and stores of Triton kernels."""

import triton
import triton.language as tl


@triton.jit
def masked(mask: tl.tensor, condition: tl.tensor) -> tl.tensor:
    """`mask & condition` for a scalar condition. Triton 3.9's interpreter makes that an integer, and refuses it."""
    return tl.where(condition, mask, False)

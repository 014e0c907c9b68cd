"""How a program finds its block of tokens among segments of any lengths, on a grid that is sized by the tokens.

Block b of segment s has the slot starts[s] // SIZE + s + b, as in `layout.block_slots`. At most one slot of each
segment is empty, so at least half of the programs work.
"""

import triton
import triton.language as tl


@triton.jit
def find_block(
    starts: tl.tensor, segments: tl.tensor, slot: tl.tensor, SIZE: tl.constexpr, EXTRA: tl.constexpr = 0
) -> tuple[tl.tensor, tl.tensor]:
    """The segment of a slot, by bisection, and the offset of its block there, which may be past the segment's end.

    Each segment counts as EXTRA tokens longer than it is.
    """
    low = tl.zeros_like(slot)
    high = tl.minimum(slot + 1, segments)
    while high - low > 1:
        middle = (low + high) // 2
        is_at_or_before = (tl.load(starts + middle) + middle * EXTRA) // SIZE + middle <= slot
        low = tl.where(is_at_or_before, middle, low)
        high = tl.where(is_at_or_before, high, middle)
    return low, (slot - (tl.load(starts + low) + low * EXTRA) // SIZE - low) * SIZE


@triton.jit
def locate_token(
    starts: tl.tensor, lengths: tl.tensor, segments: tl.tensor, token: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A packed token's segment, by bisection, and its position among that segment's stored tokens."""
    low, high = tl.zeros_like(token), tl.minimum(token + 1, segments)
    while high - low > 1:
        middle = (low + high) // 2
        is_at_or_before = tl.load(starts + middle) <= token
        low, high = tl.where(is_at_or_before, middle, low), tl.where(is_at_or_before, high, middle)
    return low, tl.load(lengths + low) - tl.load(starts + low + 1) + token

"""How a program finds the tokens that its segment inherits from its parent, that one's parent, and so on."""

from zoo.kernels.cpu.simd import Pointer, inline


@inline
def count_inherited(starts: Pointer, parents: Pointer, segment: int) -> int:
    count = 0
    ancestor = int(parents[segment])
    while ancestor >= 0:
        count += starts[ancestor + 1] - starts[ancestor]
        ancestor = int(parents[ancestor])
    return count


@inline
def token_before(starts: Pointer, parents: Pointer, segment: int, row: int) -> tuple[int, int]:
    """The segment and the row of the token before this one in its sequence. There must be one."""
    if row > starts[segment]:
        return segment, row - 1
    parent = int(parents[segment])
    return parent, int(starts[parent + 1]) - 1

"""How a weight or a state is divided among the ranks of a mesh."""

from dataclasses import dataclass, replace
from typing import Self


@dataclass(frozen=True)
class Split:
    """How a weight or a state is divided among the ranks of a mesh. Make one with `by_outputs`, `by_inputs` or `whole`.

    It is divided along `axis`, between `count` units such as heads, which `noun` names in errors.
    """

    count: int
    noun: str
    axis: int = 0
    sections: tuple[int, ...] = (1,)
    repeated: bool = False
    gives_term: bool = False

    @classmethod
    def by_outputs(cls, count: int, noun: str, *, sections: tuple[int, ...] = (1,), repeated: bool = False) -> Self:
        """Each rank computes its share of `count` units.

        sections: the proportions of several things that lie end to end in the output. Each is divided by itself.
        repeated: whether ranks that outnumber the units may hold the same one, as with key and value heads.
        """
        return cls(count, noun, 0, sections, repeated)

    @classmethod
    def by_inputs(cls, count: int, noun: str) -> Self:
        """Each rank reads its share of `count` units, and gives a term of the output. The `Branch` sums the terms."""
        return cls(count, noun, 1, gives_term=True)

    @classmethod
    def whole(cls) -> Self:
        """Every rank has all of it."""
        return cls(1, "whole", repeated=True)

    def along(self, axis: int) -> Self:
        """The same units on another axis."""
        return replace(self, axis=axis)


WHOLE = Split.whole()

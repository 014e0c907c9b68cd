"""`load(mesh=)`: this rank's slices of the stored tensors."""

import functools
from collections.abc import Iterable
from dataclasses import replace

from zoo.checkpoint.assignment import Assignment, Source
from zoo.models.layers.weights import Role
from zoo.parallel.mesh import Ranks
from zoo.parallel.sharding import Cut, cut_of


def slices_for_rank(assignments: Iterable[Assignment], ranks: Ranks) -> list[Assignment]:
    sliced = []
    for assignment in assignments:
        cut = cut_of(assignment.owner, assignment.attribute, ranks.count)
        of_experts = assignment.declaration.role == Role.EXPERTS
        sources = [_slice(source, cut, ranks.rank, of_experts) for source in assignment.sources]
        sliced.append(replace(assignment, shape=cut.shape_of_part(assignment.shape), sources=sources))
    return sliced


def _slice(source: Source, cut: Cut, rank: int, of_experts: bool) -> Source:
    if cut.parts == 1:
        return source
    first_row = source.first_row
    if source.expert is not None:  # It is one section of one matrix of the stack that the cut describes.
        first_row //= cut.parts if cut.split.axis == 1 else 1
        cut = Cut(replace(cut.split, axis=cut.split.axis - 1, sections=(1,)), cut.ranks)
    return replace(source, first_row=first_row, cut=functools.partial(cut.take, rank=rank, whole_rows=of_experts))

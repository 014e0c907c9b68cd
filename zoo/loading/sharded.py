"""`load(mesh=)`: this rank's slices of the stored tensors."""

import dataclasses
from collections.abc import Iterable, Iterator

from zoo.checkpoint.assign import Assignment, Source
from zoo.kernels.quantized import parts
from zoo.memory.mapped import MappedFiles
from zoo.parallel.mesh import Ranks
from zoo.parallel.sharding import Cut, cut_of


def slices_for_rank(assignments: Iterable[Assignment], files: MappedFiles, ranks: Ranks) -> Iterator[Assignment]:
    """Each weight is read only when its assignment is taken."""
    for assignment in assignments:
        cut = cut_of(assignment.owner, assignment.attribute, ranks.count)
        sources = [_slice(source, cut, ranks.rank, files) for source in assignment.sources]
        yield dataclasses.replace(assignment, shape=cut.shape_of_part(assignment.shape), sources=sources)


def _slice(source: Source, cut: Cut, rank: int, files: MappedFiles) -> Source:
    first_row = source.first_row
    if source.expert is not None:  # It is one section of one matrix of the stack that the cut describes.
        first_row //= cut.parts if cut.split.axis == 1 else 1
        cut = Cut(dataclasses.replace(cut.split, axis=cut.split.axis - 1, sections=(1,)), cut.ranks)
    part = cut.take(source.matrix, rank)
    if not files.holding(parts(part)[0]):  # It was copied, so the pages that it came from are not needed again.
        files.release(parts(source.matrix)[0])
    return Source(part, source.expert, first_row)

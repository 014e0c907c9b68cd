"""`load(mesh=)`: this rank's blocks, and its slices of the stored tensors."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from zoo.checkpoint.assign import Slot
from zoo.kernels.quantized import Matrix, parts
from zoo.loading.options import Setup
from zoo.memory.mapped import MappedFiles
from zoo.models.layers.decoder import Network
from zoo.parallel.mesh import Ranks
from zoo.parallel.sharding import Cut, narrowed


def shard(network: Network, slots: Sequence[Slot], files: MappedFiles, setup: Setup, ranks: Ranks) -> Iterator[Slot]:
    """Narrow a network that is still on the meta device. Each slot's slices are read when it is taken."""
    paths = {module: path for path, module in network.decoder.layers.named_modules()}
    network.config = narrowed(network.config, ranks.count)
    layers = network.decoder.layers = setup.skeleton(network.config).decoder.layers
    ranks.connect(layers)

    def own(slot: Slot) -> Slot:
        owner: Any = layers.get_submodule(paths[slot.owner])
        cut, part = ranks.cut(f"{paths[slot.owner]}.{slot.attribute}")
        sources: list[tuple[tuple[int, slice] | None, Matrix]] = []
        for place, source in slot.sources:
            if place is None:
                sources.append((None, _take(source, cut, part, files)))
            else:  # One matrix of one expert, on its way into a stack.
                rows = slice(place[1].start // cut.parts, place[1].stop // cut.parts) if cut.axis == 1 else place[1]
                sources.append(((place[0], rows), _take(source, Cut(cut.parts, cut.axis - 1), part, files)))
        return Slot(owner, slot.attribute, tuple(getattr(owner, slot.attribute).shape), sources)

    return (own(slot) if slot.owner in paths else slot for slot in slots)


def _take(whole: Matrix, cut: Cut, part: int, files: MappedFiles) -> Matrix:
    if isinstance(whole, Tensor):
        taken: Matrix = cut.take(whole, part)
    else:
        values = cut.take(whole.values, part)
        taken = dataclasses.replace(whole, values=values, scales=cut.take(whole.scales, part), depth=values.shape[-1])
    if not files.holding(parts(taken)[0]):  # It was copied, so the pages that it came from are not needed again.
        files.release(parts(whole)[0])
    return taken

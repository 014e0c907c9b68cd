"""Match a network on the meta device with stored tensors. Every parameter has a source, and every tensor a use."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from zoo.checkpoint.experts import Piece, pieces
from zoo.checkpoint.selection import EMBEDDING, HEAD, bare
from zoo.checkpoint.tensors import StoredTensor
from zoo.errors import CheckpointError, UnsupportedError
from zoo.kernels.format import FORMATS
from zoo.kernels.quantized import Matrix, Quantized, parts
from zoo.models.layers.decoder import Network
from zoo.models.layers.experts import StackedExperts
from zoo.models.layers.weights import SCALES, Linear, WeightOwner


@dataclass(frozen=True)
class Slot:
    """One parameter, and the mapped tensors that fill it."""

    owner: WeightOwner
    attribute: str
    shape: tuple[int, ...]
    # All of it; or each of the matrices that make up a stack, with its expert and its rows there.
    sources: list[tuple[tuple[int, slice] | None, Matrix]]

    @property
    def stored_dtype(self) -> torch.dtype:
        return parts(self.sources[0][1])[0].dtype

    def gather(self, device: torch.device, dtype: torch.dtype) -> Matrix:
        """On a CPU, a whole tensor that keeps its dtype stays mapped. FP8 keeps its own in any case."""
        place, first = self.sources[0]
        if place is None:
            return first.to(device, dtype) if isinstance(first, Tensor) else first.to(device)
        if isinstance(first, Tensor):
            stack: Matrix = torch.empty(self.shape, device=device, dtype=dtype)
        else:
            shapes = zip(FORMATS["fp8"].shapes(self.shape), (first.values, first.scales), strict=True)
            values, scales = (torch.empty(shape, device=device, dtype=like.dtype) for shape, like in shapes)
            stack = Quantized(values, scales, self.shape[-1])
        for place, source in self.sources:
            assert place is not None
            target = stack[place[0]].narrow(-2, place[1].start, source.shape[0])
            for into, part in zip(parts(target), parts(source), strict=True):
                if into is not None and part is not None:
                    into.copy_(part)
        return stack


def match(network: Network, tensors: Mapping[str, StoredTensor], turned: bool = False) -> list[Slot]:
    """All names and shapes are checked, and no data moves. A head or embedding that is not stored is removed.

    `turned` says that the stacks of experts are stored transposed, and the network's are not.
    """
    if HEAD not in tensors:
        network.lm_head = None
    if EMBEDDING not in tensors:
        network.decoder.embed_tokens.register_parameter("weight", None)
    return match_module(network, tensors, turned)


def match_module(network: nn.Module, tensors: Mapping[str, StoredTensor], turned: bool = False) -> list[Slot]:
    slots: list[tuple[WeightOwner, str, tuple[int, ...], list[Piece]]] = []
    wanted: dict[str, tuple[int, ...]] = {}
    for path, owner in network.named_modules():
        for attribute, parameter in owner.named_parameters(recurse=False):
            assert isinstance(owner, WeightOwner)
            found = pieces(bare(f"{path}.{attribute}"), tuple(parameter.shape), tensors, turned)
            slots.append((owner, attribute, tuple(parameter.shape), found))
            wanted |= {piece.name: piece.shape for piece in found} | _scales(owner, found, tensors)
    _check(wanted, tensors)

    def mapped(piece: Piece) -> Matrix:
        matrix: Matrix = tensors[piece.name].map()
        if piece.name + SCALES in wanted:
            matrix = Quantized(parts(matrix)[0], tensors[piece.name + SCALES].map(), piece.shape[-1])
        return matrix.mT if piece.turned else matrix

    return [
        Slot(owner, attribute, shape, [(piece.place, mapped(piece)) for piece in found])
        for owner, attribute, shape, found in slots
    ]


def _scales(owner: WeightOwner, found: list[Piece], tensors: Mapping[str, StoredTensor]) -> dict[str, tuple[int, ...]]:
    """A tensor's own dtype says whether it has scales. The config's lists of modules are not needed."""
    stored = [piece for piece in found if piece.name in tensors]
    narrow = [piece for piece in stored if tensors[piece.name].dtype == torch.float8_e4m3fn]
    if not narrow:
        return {}
    name = tensors[narrow[0].name].name
    if not isinstance(owner, (Linear, StackedExperts)) or len(narrow[0].shape) < 2:
        raise UnsupportedError(f"{name} is stored in FP8, which zoo takes only for projections and experts")
    if len(narrow) < len(stored):
        raise UnsupportedError(f"{name} is stored in FP8 and other experts of its block are not; store them alike")
    if isinstance(owner, StackedExperts) and owner.inner % 128:
        raise UnsupportedError(
            f"{name} is one of a stack of FP8 experts, whose width must be a multiple of 128, not {owner.inner}"
        )
    return {piece.name + SCALES: FORMATS["fp8"].shapes(piece.shape)[1] for piece in narrow}


def _check(wanted: Mapping[str, tuple[int, ...]], tensors: Mapping[str, StoredTensor]) -> None:
    if missing := [name for name in wanted if name not in tensors]:
        raise CheckpointError(f"the checkpoint lacks {_some(missing)}; is it complete, and is config.json its own?")
    if surplus := sorted(tensors[name].name for name in tensors.keys() - wanted.keys()):
        raise CheckpointError(
            f"the model has no place for {_some(surplus)}; is config.json the checkpoint's own? "
            "To take a decoder from among other tensors, give its key_prefix="
        )
    for name, shape in wanted.items():
        if tensors[name].shape != shape:
            raise CheckpointError(
                f"{tensors[name].name} has shape {list(tensors[name].shape)}, and config.json makes it {list(shape)}; "
                "is that the checkpoint's own config?"
            )
        if name.endswith(SCALES) and tensors[name].dtype.itemsize == 1:
            raise UnsupportedError(f"{tensors[name].name} is stored in 8 bits; scales must have 16 or 32")


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")

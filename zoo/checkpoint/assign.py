"""Matching the weights of a network on the meta device with a checkpoint's tensors.

Every weight must be filled, and every tensor must be used.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from zoo.checkpoint.experts import Piece, pieces
from zoo.checkpoint.selection import EMBEDDING, HEAD, bare
from zoo.checkpoint.tensors import StoredTensor, format_in_checkpoint
from zoo.errors import CheckpointError, UnsupportedError
from zoo.kernels.format import Format
from zoo.kernels.quantized import Matrix, Quantized, allocate, parts
from zoo.models.layers.weights import Declaration, Role, WeightOwner, declared_weights
from zoo.models.network import Network


@dataclass(frozen=True)
class Source:
    """A mapped tensor that fills a whole weight, or some rows of one expert in a stack."""

    matrix: Matrix
    expert: int | None = None
    first_row: int = 0

    def place_in(self, weight: Matrix) -> Matrix:
        """Returns the view of `weight` that this source fills."""
        return weight if self.expert is None else weight[self.expert].narrow(-2, self.first_row, self.matrix.shape[0])


@dataclass(frozen=True)
class Assignment:
    """One weight of the network, and the mapped tensors that fill it."""

    owner: WeightOwner
    attribute: str
    declaration: Declaration
    shape: tuple[int, ...]
    sources: list[Source]

    @property
    def stored_dtype(self) -> torch.dtype:
        return parts(self.sources[0].matrix)[0].dtype

    def gather(self, device: torch.device, dtype: torch.dtype) -> Matrix:
        """Returns the weight on `device`, assembled from its sources.

        On a CPU, a whole tensor that keeps its dtype stays memory-mapped. Quantised values are never cast to `dtype`.
        """
        first = self.sources[0].matrix
        if self.sources[0].expert is None:
            return first.to(device, dtype) if isinstance(first, Tensor) else first.to(device)
        if isinstance(first, Tensor):
            stack: Matrix = torch.empty(self.shape, device=device, dtype=dtype)
        else:
            stack = allocate(self.shape, first.format, device, first.scales.dtype)
        for source in self.sources:
            for target, part in zip(parts(source.place_in(stack)), parts(source.matrix), strict=True):
                if target is not None and part is not None:
                    target.copy_(part)
        return stack


def match(network: Network, tensors: Mapping[str, StoredTensor], transposed: bool = False) -> list[Assignment]:
    """Returns an assignment for each weight, after checking all names and shapes. No weight is loaded yet.

    A head or embedding that the checkpoint lacks is removed from the network. `transposed` says that the stacks of
    experts are stored transposed, and the network's are not.
    """
    if HEAD not in tensors:
        network.lm_head = None
    if EMBEDDING not in tensors:
        network.decoder.embed_tokens.register_parameter("weight", None)
    return match_module(network, tensors, transposed)


def match_module(root: nn.Module, tensors: Mapping[str, StoredTensor], transposed: bool = False) -> list[Assignment]:
    unfilled: list[tuple[Assignment, list[Piece], Format | None]] = []
    expected_shapes: dict[str, tuple[int, ...]] = {}
    for name, owner, attribute, declaration in declared_weights(root):
        assignment = Assignment(owner, attribute, declaration, tuple(getattr(owner, attribute).shape), [])
        needed = pieces(bare(name), assignment.shape, tensors, transposed)
        format = _stored_format(assignment, needed, tensors)
        for piece in needed:
            expected_shapes[piece.name] = piece.shape
            if format:
                expected_shapes[piece.name], expected_shapes[f"{piece.name}{format.scales_suffix}"] = format.shapes(
                    piece.shape
                )
        unfilled.append((assignment, needed, format))
    _check(expected_shapes, tensors)
    for assignment, needed, format in unfilled:
        assignment.sources.extend(_map(piece, format, tensors) for piece in needed)
    return [assignment for assignment, _, _ in unfilled]


def _map(piece: Piece, format: Format | None, tensors: Mapping[str, StoredTensor]) -> Source:
    values = tensors[piece.name].map()
    matrix: Matrix = values
    if format:
        scales = tensors[f"{piece.name}{format.scales_suffix}"]
        if scales.dtype.itemsize == 1:
            raise UnsupportedError(f"{scales.name} is stored in 8 bits; scales must have 16 or 32")
        matrix = Quantized(values, scales.map(), piece.shape[-1], format.name)
    return Source(matrix.mT if piece.transposed else matrix, piece.expert, piece.first_row)


def _stored_format(assignment: Assignment, needed: list[Piece], tensors: Mapping[str, StoredTensor]) -> Format | None:
    """Returns the quantisation format in which a weight is stored, or None if it is not quantised.

    The format is read from the tensors themselves, so the config's lists of quantised modules are not needed.
    """
    formats = {piece.name: format_in_checkpoint(piece.name, tensors) for piece in needed if piece.name in tensors}
    name, format = next(((name, format) for name, format in formats.items() if format), ("", None))
    if format is None:
        return None
    stored_as = f"{tensors[name].name} is stored in {format.name.upper()}"
    role = assignment.declaration.role
    block_rows = format.block[0]
    if role is None or (role == Role.EMBEDDING and block_rows > 1):  # An embedding is read one row at a time.
        raise UnsupportedError(f"{stored_as}, which zoo takes only for projections and experts")
    if len(set(formats.values())) > 1:
        raise UnsupportedError(f"{stored_as} and other experts of its block are not; store them alike")
    split = assignment.declaration.split
    # In a fused stack, no quantisation block may span the boundary between the gate and up rows.
    if len(assignment.shape) == 3 and split and split.count % block_rows:
        raise UnsupportedError(
            f"{stored_as} for stacked experts, whose width must be a multiple of {block_rows}, not {split.count}"
        )
    return format


def _check(expected_shapes: Mapping[str, tuple[int, ...]], tensors: Mapping[str, StoredTensor]) -> None:
    if missing := [name for name in expected_shapes if name not in tensors]:
        raise CheckpointError(f"the checkpoint lacks {_some(missing)}; is it complete, and is config.json its own?")
    if surplus := sorted(tensors[name].name for name in tensors.keys() - expected_shapes.keys()):
        raise CheckpointError(
            f"the model has no place for {_some(surplus)}; is config.json the checkpoint's own? "
            "To take a decoder from among other tensors, give its key_prefix="
        )
    for name, shape in expected_shapes.items():
        if tensors[name].shape != shape:
            raise CheckpointError(
                f"{tensors[name].name} has shape {list(tensors[name].shape)}, and config.json makes it {list(shape)}; "
                "is that the checkpoint's own config?"
            )


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")

"""Matching the weights of a network on the meta device with a checkpoint's tensors.

Every weight must be filled, and every tensor must be used.
"""

import re
from collections.abc import Mapping

import torch
from torch import nn

from zoo.checkpoint.assignment import Assignment, Source
from zoo.checkpoint.experts import Piece, pieces
from zoo.checkpoint.host_tensors import attach_host_tensors
from zoo.checkpoint.readable import Readable
from zoo.checkpoint.selection import EMBEDDING, HEAD, bare
from zoo.checkpoint.tensors import StoredTensor
from zoo.errors import CheckpointError, UnsupportedError
from zoo.kernels.format import FORMATS
from zoo.models.layers.weights import Declaration, Role, declared_weights
from zoo.models.network import Network


def match(network: Network, tensors: Mapping[str, Readable], transposed: bool = False) -> list[Assignment]:
    """Returns an assignment for each weight, after checking all names and shapes. No weight is read yet.

    A head or embedding that the checkpoint lacks is removed from the network. `transposed` says that the stacks of
    experts are stored transposed, and the network's are not.
    """
    if HEAD not in tensors:
        network.lm_head = None
    if EMBEDDING not in tensors:
        network.decoder.embed_tokens.register_parameter("weight", None)
    return match_module(network, attach_host_tensors(network, tensors), transposed)


def match_module(root: nn.Module, tensors: Mapping[str, Readable], transposed: bool = False) -> list[Assignment]:
    assignments = []
    expected_shapes: dict[str, tuple[int, ...]] = {}
    for name, owner, attribute, declaration in declared_weights(root):
        shape = tuple(getattr(owner, attribute).shape)
        needed = pieces(bare(name), shape, tensors, transposed)
        expected_shapes |= {piece.name: piece.shape for piece in needed}
        present = [piece for piece in needed if piece.name in tensors]
        _check_formats(declaration, present, tensors)
        sources = [
            Source(tensors[piece.name], piece.shape[-1], piece.expert, piece.first_row, piece.transposed)
            for piece in present
        ]
        assignments.append(Assignment(name, owner, attribute, declaration, shape, sources))
    _check(
        expected_shapes,
        {name: x for name, x in tensors.items() if name in expected_shapes or not _is_filler(name, tensors)},
    )
    _check_separate_experts(tensors)
    return assignments


def _check_formats(declaration: Declaration, needed: list[Piece], tensors: Mapping[str, Readable]) -> None:
    """The format is read from the tensors themselves, so the config's lists of quantised modules are not needed."""
    for piece in needed:
        if isinstance(tensor := tensors[piece.name], StoredTensor) and tensor.raw_dtype == torch.float8_e4m3fn:
            if declaration.role is None:
                raise UnsupportedError(
                    f"{tensor.name} is stored in FP8, which zoo takes only for projections and experts"
                )
            raise CheckpointError(f"the checkpoint lacks {piece.name}_scale_inv, the scales of FP8; is it complete?")
    first = next((tensors[piece.name] for piece in needed if tensors[piece.name].quantization), None)
    if first is None or first.quantization is None:
        return
    stored_as = f"{first.name} is stored in {first.quantization.upper()}"
    role, format = declaration.role, FORMATS[first.quantization]
    block_rows = format.block[0]
    # An embedding is read one row at a time.
    if role is None or (
        role == Role.EMBEDDING and (block_rows > 1 or format.value_dtype.is_floating_point or first.reordered)
    ):
        raise UnsupportedError(f"{stored_as}, which zoo takes only for projections and experts")
    if len({(tensors[piece.name].quantization, tensors[piece.name].reordered) for piece in needed}) > 1:
        raise UnsupportedError(f"{stored_as} and other experts of its block are not; store them alike")
    # In a fused stack, no quantisation block may span the boundary between the gate and up rows.
    split, is_in_a_stack = declaration.split, len(first.shape) == 3 or needed[0].expert is not None
    if is_in_a_stack and split and split.count % block_rows:
        raise UnsupportedError(
            f"{stored_as} for stacked experts, whose width must be a multiple of {block_rows}, not {split.count}"
        )


def _is_filler(name: str, tensors: Mapping[str, Readable]) -> bool:
    """Older GPTQ tools store a bias of zeros for every quantised layer that has none."""
    tensor, weight = tensors[name], tensors.get(name.removesuffix(".bias") + ".weight")
    is_a_bias = name.endswith(".bias") and weight is not None and weight.quantization is not None
    return is_a_bias and isinstance(tensor, StoredTensor) and tensor.is_plain and not tensor.copy().any()


def _check_separate_experts(tensors: Mapping[str, Readable]) -> None:
    """One kernel runs the same projection of all experts of a block."""
    firsts: dict[tuple[str, ...], Readable] = {}
    for name, tensor in tensors.items():
        if expert := re.fullmatch(r"(.*\.experts)\.\d+\.(\w+)\.weight", name):
            first = firsts.setdefault(expert.groups(), tensor)
            if (first.quantization, first.reordered) != (tensor.quantization, tensor.reordered):
                raise UnsupportedError(
                    f"{first.name} and {tensor.name} are experts in different formats; store them alike"
                )


def _fits(tensor: Readable, shape: tuple[int, ...]) -> bool:
    """A format that comes from outside zoo need not say how much of its last block is padding."""
    format = FORMATS.get(tensor.quantization or "")
    if format and format.scales_suffix and not tensor.reordered:
        return format.shapes(tensor.shape) == format.shapes(shape)
    return tensor.shape == shape


def _check(expected_shapes: Mapping[str, tuple[int, ...]], tensors: Mapping[str, Readable]) -> None:
    if missing := [name for name in expected_shapes if name not in tensors]:
        raise CheckpointError(f"the checkpoint lacks {_some(missing)}; is it complete, and is config.json its own?")
    if surplus := sorted(tensors[name].name for name in tensors.keys() - expected_shapes.keys()):
        raise CheckpointError(
            f"the model has no place for {_some(surplus)}; is config.json the checkpoint's own? "
            "To take a decoder from among other tensors, give its key_prefix="
        )
    for name, shape in expected_shapes.items():
        if not _fits(tensors[name], shape):
            raise CheckpointError(
                f"{tensors[name].name} has shape {list(tensors[name].shape)}, and config.json makes it {list(shape)}; "
                "is that the checkpoint's own config?"
            )


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")

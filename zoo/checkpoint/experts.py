"""The layout of a checkpoint's experts (see `layers/experts.py`), and the tensors that make up a stack."""

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass

from zoo.checkpoint.readable import Readable
from zoo.errors import CheckpointError
from zoo.models.config import Config, ExpertLayout
from zoo.models.layers.experts import STACKS, stack_shapes

_STACK = re.compile(r"(.*\.experts)\.(gate_up_proj|gate_proj|up_proj|down_proj)")
_SEPARATE = re.compile(r".*\.experts\.\d+\.\w+\.weight")
_STACKED: tuple[ExpertLayout, ...] = ("fused", "transposed", "stacked")


def settle_layout(config: Config, tensors: Mapping[str, Readable]) -> Config:
    """Returns the config with the expert layout that the tensors' names and shapes show.

    Each tensor narrows down the possible layouts. A square stack fits both fused and transposed, so the block's other
    stack decides.
    """
    if config.moe is None:
        return config
    possible: set[ExpertLayout] = {"separate", *_STACKED}
    deciding_name = ""
    for name, tensor in tensors.items():
        fits: set[ExpertLayout]
        if stack := _STACK.fullmatch(name):
            shapes = {layout: stack_shapes(config, layout).get(stack[2]) for layout in _STACKED}
            if not (fits := {layout for layout, shape in shapes.items() if shape == tensor.shape}):
                wanted = str(list(shapes["fused"] or shapes["stacked"] or ()))
                wanted += f" or, transposed, {list(shapes['transposed'])}" if shapes["transposed"] else ""
                raise CheckpointError(
                    f"{tensor.name} has shape {list(tensor.shape)}, and config.json makes it {wanted}; "
                    "is that the checkpoint's own config?"
                )
        elif _SEPARATE.fullmatch(name):
            fits = {"separate"}
        else:
            continue
        if not fits & possible:
            raise CheckpointError(
                f"{deciding_name} and {tensor.name} store experts in different layouts; save the model again"
            )
        if possible - fits:
            possible = possible & fits
            deciding_name = tensor.name
    # More than one layout is left only when tensors are missing, which is reported by name when they are assigned.
    layout = config.moe.layout if config.moe.layout in possible else min(possible)
    return dataclasses.replace(config, moe=dataclasses.replace(config.moe, layout=layout))


def layout_for_one_launch(tensors: Mapping[str, Readable]) -> ExpertLayout:
    """How to stack separate experts. Gate and up share a stack, unless their formats or their columns differ."""
    for name, gate in tensors.items():
        if _SEPARATE.fullmatch(name) and name.endswith("gate_proj.weight"):
            up = tensors.get(name.removesuffix("gate_proj.weight") + "up_proj.weight", gate)
            if gate.reordered or gate.quantization != up.quantization:
                return "stacked"
    return "fused"


@dataclass(frozen=True)
class Piece:
    """A stored tensor that a parameter needs."""

    name: str
    shape: tuple[int, ...]
    expert: int | None = None  # for a matrix that goes into a stack: which expert it belongs to, and where it begins
    first_row: int = 0
    transposed: bool = False


def pieces(name: str, shape: tuple[int, ...], tensors: Mapping[str, Readable], transposed: bool) -> list[Piece]:
    """Returns the stored tensors that fill the parameter `name`.

    Usually that is the tensor of the same name. A fused stack can also be filled from separate experts, or from a
    transposed stack.
    """
    stack = _STACK.fullmatch(name)
    if stack and transposed:
        return [Piece(name, (shape[0], shape[2], shape[1]), transposed=True)]
    if not stack or name in tensors:
        return [Piece(name, shape)]
    if not any(f"{stack[1]}.{expert}.up_proj.weight" in tensors for expert in range(shape[0])):
        return [Piece(name, shape)]
    projections = STACKS.get(stack[2], (stack[2],))
    rows = shape[1] // len(projections)
    return [
        Piece(f"{stack[1]}.{expert}.{projection}.weight", (rows, shape[2]), expert, index * rows)
        for expert in range(shape[0])
        for index, projection in enumerate(projections)
    ]

"""The tensors that are stored beside a quantised weight's codes, such as its scales."""

from collections.abc import Mapping
from dataclasses import dataclass

from zoo.checkpoint.tensors import FLOATS, StoredTensor
from zoo.errors import CheckpointError, UnsupportedError


@dataclass(frozen=True)
class Companions:
    """The tensors of one layer, by the last part of their names."""

    tensors: Mapping[str, StoredTensor]
    layer: str

    def name(self, attribute: str) -> str:
        return f"{self.layer}.{attribute}".removeprefix(".")

    def __contains__(self, attribute: str) -> bool:
        return self.name(attribute) in self.tensors

    def require(self, attribute: str, formats: tuple[str, ...] = FLOATS, axes: int | None = None) -> StoredTensor:
        """The tensor, which must be there in one of these safetensors dtypes."""
        if (tensor := self.tensors.get(self.name(attribute))) is None:
            raise CheckpointError(f"the checkpoint lacks {self.name(attribute)}; is it complete?")
        if tensor.format not in formats:
            raise UnsupportedError(
                f"{tensor.name} is stored as {tensor.format}; zoo reads it as {' or '.join(formats)}"
            )
        if axes is not None and (len(tensor.shape) != axes or 0 in tensor.shape):
            raise CheckpointError(
                f"{tensor.name} has shape {list(tensor.shape)}, and must have {axes} axes, none empty"
            )
        return tensor


def expect_shape(tensor: StoredTensor, *shapes: tuple[int, ...]) -> None:
    if tensor.shape not in shapes:
        wanted = " or ".join(str(list(shape)) for shape in dict.fromkeys(shapes))
        raise CheckpointError(
            f"{tensor.name} has shape {list(tensor.shape)}, and the weight's other tensors make it {wanted}; "
            "the checkpoint is damaged"
        )


def stated_shape(tensor: StoredTensor, axes: int) -> tuple[int, ...]:
    """The contents of a tensor that holds a weight's shape."""
    expect_shape(tensor, (axes,))
    shape = tuple(tensor.copy().tolist())
    if min(shape) < 1:
        raise CheckpointError(
            f"{tensor.name} says {list(shape)}, which is not a valid shape; the checkpoint is damaged"
        )
    return shape

"""A quantised weight, and what kernels and loaders do with a weight that may or may not be one."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.errors import KernelError
from zoo.kernels.format import FORMATS, Format
from zoo.kernels.packing import Beside

_UNNAMED_FORMATS = {torch.float8_e4m3fn: "fp8", torch.int8: "int8", torch.uint8: "int4"}


@dataclass(frozen=True)
class Quantized:
    """A matrix [N, K], or a stack of them, as codes times scales. `project` and `experts` take it as a weight.

    | Format | `values` | `scales` |
    | --- | --- | --- |
    | fp8 | float8_e4m3fn [N, K] | one for each block of 128 x 128 |
    | int8 | int8 [N, K] | one for each 32 of a row |
    | int4 | uint8 [N, K / 2]: two signed codes a byte, the first in the low bits | the same |

    The rows of the integer formats are padded to whole groups; `depth` is the true K. `format_name` may be left out
    for these three formats. The manual's page on quantisation lists the others.

    `columns` is for a weight whose columns are stored in another order: int64 [1, stored columns], or [E, 1, stored
    columns] for a stack, with the true place of each. One that is placed at `depth` is left out.
    """

    values: Tensor
    scales: Tensor
    depth: int
    format_name: str | None = None
    columns: Tensor | None = None

    @property
    def format(self) -> str:
        """The name of its format, such as "int4"."""
        return self.format_name or _UNNAMED_FORMATS[self.values.dtype]

    @property
    def shape(self) -> torch.Size:
        """The shape of the weight that the codes stand for."""
        return self.values.shape[:-1] + (self.depth,)  # noqa: RUF005 - This is a `torch.Size`, and is made quickly.

    @property
    def block(self) -> tuple[int, int]:
        """The rows and columns that share a scale."""
        return FORMATS[self.format].block

    @property
    def mT(self) -> Self:
        """A view with each matrix transposed. Only fp8 has one."""
        if not FORMATS[self.format].transposable or self.columns is not None:
            raise KernelError(f"{self.format} weights cannot be transposed, since their blocks are not square")
        return replace(self, values=self.values.mT, scales=self.scales.mT, depth=self.values.shape[-2])

    def __len__(self) -> int:
        return self.values.shape[0]

    def __getitem__(self, index: int) -> Self:
        """One matrix of a stack."""
        columns = None if self.columns is None else self.columns[index]
        return type(self)(self.values[index], self.scales[index], self.depth, self.format_name, columns)

    def narrow(self, dim: int, start: int, length: int) -> Self:
        """A view of some rows (`dim` is -2) or columns (-1), from the start of a block."""
        if dim not in (-2, -1) or start % self.block[dim] or (dim == -1 and self.columns is not None):
            raise KernelError(f"{self.format} weights can only be cut between their blocks of {self.block}")
        first, blocks = start // self.block[dim], math.ceil(length / self.block[dim])
        if dim == -2:
            values, scales = self.values.narrow(dim, start, length), self.scales.narrow(dim, first, blocks)
            return type(self)(values, scales, self.depth, self.format_name, self.columns)
        format = FORMATS[self.format]
        values = self.values.narrow(dim, first * format.values_per_block, format.shapes((1, length))[0][-1])
        scales = self.scales.narrow(dim, first * format.scales_per_block, blocks * format.scales_per_block)
        return type(self)(values, scales, length, self.format_name)

    def to(self, device: torch.device | str) -> Self:
        """The same codes and scales on `device`."""
        columns = None if self.columns is None else self.columns.to(device)
        return replace(self, values=self.values.to(device), scales=self.scales.to(device), columns=columns)

    def dequantize(self) -> Tensor:
        """The weight that the codes stand for, in fp32."""
        stored = FORMATS[self.format].decode(self.values, self.scales)[..., : as_stored(self).shape[-1]]
        if self.columns is not None:
            stored = stored.new_zeros(*self.shape[:-1], self.depth + 1).scatter(
                -1, self.columns.expand_as(stored), stored
            )
        return stored[..., : self.depth].contiguous()

    def check(self) -> None:
        """Raise `KernelError` unless the values and scales fit the format. The ops call this."""
        format = FORMATS.get(self.format_name or _UNNAMED_FORMATS.get(self.values.dtype, ""))
        is_matrix = self.values.dim() >= 2 and self.scales.is_floating_point()
        if format is None or self.values.dtype != format.value_dtype or not is_matrix:
            known = ", ".join(f"{format.name} ({format.value_dtype})" for format in FORMATS.values())
            raise KernelError(f"quantised weights are matrices of {known} with float scales")
        if (
            format.packing
            and format.packing.beside == Beside.SCALE_WITH_ZERO_INSIDE
            and self.scales.dtype != torch.half
        ):
            raise KernelError(f"the scales of {self.format} weights must stay in float16, whose bits hold their zeros")
        if format.packing and (self.values.stride(-1) != 1 or self.scales.numel() > 1 < self.scales.stride(-1)):
            raise KernelError(f"the rows of {self.format} weights must be contiguous")
        if self.columns is not None and (
            self.columns.dtype != torch.int64 or self.columns.shape[:-1] != (*self.shape[:-2], 1)
        ):
            raise KernelError("columns must be int64 [1, stored columns], with the same leading axes as the weight")
        values, scales = format.shapes(as_stored(self).shape)
        if (self.values.shape, self.scales.shape) != (values, scales):
            raise KernelError(
                f"{self.format} weights of {list(self.shape)} need values of {list(values)} and scales of "
                f"{list(scales)}, not {list(self.values.shape)} and {list(self.scales.shape)}"
            )


Matrix: TypeAlias = Tensor | Quantized


def encodable_formats() -> list[str]:
    """The names of the formats that zoo can quantise to."""
    return sorted((name for name, format in FORMATS.items() if format.encode), reverse=True)


def quantize(weight: Tensor, format: str) -> Quantized:
    """A matrix or a stack in "int8" or "int4". The work is done on the CPU, so every device gets the same codes."""
    encode = FORMATS[format].encode if format in FORMATS else None
    if encode is None or weight.dim() < 2 or not weight.is_floating_point() or weight.itemsize == 1:
        names = " or ".join(f'"{name}"' for name in encodable_formats())
        raise KernelError(f"quantize takes a matrix or a stack of floats, and {names}")
    result = allocate(weight.shape, format)
    encode(result.values.flatten(0, -2), result.scales.flatten(0, -2), weight.detach().cpu().flatten(0, -2))
    return result.to(weight.device)


def allocate(
    shape: Sequence[int], format_name: str, device: torch.device | str = "cpu", scale_dtype: torch.dtype | None = None
) -> Quantized:
    """A weight whose values and scales are not initialised."""
    format = FORMATS[format_name]
    values_shape, scales_shape = format.shapes(shape)
    values = torch.empty(values_shape, dtype=format.value_dtype, device=device)
    scales = torch.empty(scales_shape, dtype=scale_dtype or format.scale_dtype, device=device)
    return Quantized(values, scales, shape[-1], format_name)


def format_of(weight: Matrix) -> Format | None:
    """None for a plain tensor."""
    return None if isinstance(weight, Tensor) else FORMATS[weight.format]


def parts(weight: Matrix) -> tuple[Tensor, Tensor | None]:
    """The values, and the scales if it has any."""
    return (weight, None) if isinstance(weight, Tensor) else (weight.values, weight.scales)


def map_parts(function: Callable[[Tensor], Tensor], weight: Matrix) -> Matrix:
    """Apply a function to the values, the scales and any columns. It must leave the last axis as it is."""
    if isinstance(weight, Tensor):
        return function(weight)
    columns = None if weight.columns is None else function(weight.columns)
    return Quantized(function(weight.values), function(weight.scales), weight.depth, weight.format_name, columns)


def tensors_of(weight: Matrix) -> list[Tensor]:
    """The values, and whichever it has of scales and columns."""
    return [tensor for tensor in (*parts(weight), columns_of(weight)) if tensor is not None]


def nbytes_of(weight: Matrix) -> int:
    return sum(tensor.nbytes for tensor in tensors_of(weight))


def columns_of(weight: Matrix) -> Tensor | None:
    return None if isinstance(weight, Tensor) else weight.columns


def as_stored(weight: Matrix) -> Matrix:
    """The weight with its columns in their stored order, which is how the kernels multiply it."""
    if isinstance(weight, Tensor) or weight.columns is None:
        return weight
    return Quantized(weight.values, weight.scales, weight.columns.shape[-1], weight.format_name)


def in_stored_order(x: Tensor, columns: Tensor) -> Tensor:
    """The inputs [T, K] for `as_stored`, given `columns` for each row or for all."""
    padded = x if columns.shape[1] == x.shape[1] else F.pad(x, (0, 1))
    return padded.gather(1, columns.expand(x.shape[0], -1))


def take_columns(weight: Matrix, start: int, length: int, *, whole_rows: bool = False) -> Matrix:
    """Any range of columns. A block that lies partly outside it is kept, and its other columns are left out.

    With `whole_rows`, a weight whose columns are reordered keeps all its blocks, so that all experts get one shape.
    """
    if isinstance(weight, Tensor) or (weight.columns is None and not start % weight.block[1]):
        return weight.narrow(-1, start, length)
    format, stack, size = FORMATS[weight.format], weight.shape[:-2], weight.block[1]
    columns = torch.arange(weight.depth).expand(*stack, 1, -1) if weight.columns is None else weight.columns
    columns = F.pad(columns, (0, -columns.shape[-1] % size), value=-1) - start
    is_wanted = (columns >= 0) & (columns < length)
    kept = is_wanted.view(-1, columns.shape[-1] // size, size).any(2).any(0)
    kept |= whole_rows and weight.columns is not None

    def blocks(part: Tensor, width: int) -> Tensor:
        padded = F.pad(part.view(torch.uint8), (0, len(kept) * width * part.itemsize - part.shape[-1] * part.itemsize))
        return padded.unflatten(-1, (len(kept), -1))[..., kept, :].flatten(-2).view(part.dtype)

    scales = blocks(weight.scales, format.scales_per_block) if weight.scales.numel() else weight.scales
    places = blocks(columns.where(is_wanted, length), size)
    return Quantized(blocks(weight.values, format.values_per_block), scales, length, weight.format_name, places)


def contiguous(weight: Matrix) -> Matrix:
    if isinstance(weight, Quantized) and weight.values.is_contiguous() and weight.scales.is_contiguous():
        return weight
    return map_parts(Tensor.contiguous, weight)


def as_stack(weight: Matrix) -> Matrix:
    """A contiguous stack that holds this one matrix."""
    return map_parts(lambda part: part.contiguous()[None], weight)


def concatenate(weights: Sequence[Matrix], dim: int) -> Matrix:
    """Join weights of one format along an axis. All but the last must end with a whole block.

    Those with reordered columns can be stacked, and their rows can be joined if they are reordered alike.
    """
    first = weights[0]
    values, scales = zip(*map(parts, weights), strict=True)
    if isinstance(first, Tensor):
        return torch.cat(values, dim)
    codes = torch.cat([part.view(torch.uint8) for part in values], dim).view(first.values.dtype)  # `cat` has no float8.
    depth = sum(weight.shape[-1] for weight in weights) if dim == -1 else first.depth
    columns = first.columns
    if columns is not None and dim == -3:
        columns = torch.cat([tensors_of(weight)[2] for weight in weights], dim)
    return Quantized(codes, torch.cat(scales, dim), depth, first.format_name, columns)


def storage(weight: Matrix) -> tuple[torch.dtype, str | None]:
    """All that a kernel is compiled for: the dtype of a plain weight, or that of the scales with the format."""
    return (weight.dtype, None) if isinstance(weight, Tensor) else (weight.scales.dtype, weight.format)

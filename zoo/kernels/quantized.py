"""A quantised weight, and what kernels and loaders do with a weight that may or may not be one."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeAlias

import torch
from torch import Tensor

from zoo.errors import KernelError
from zoo.kernels.format import FORMATS, Format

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
    for these three formats.
    """

    values: Tensor
    scales: Tensor
    depth: int
    format_name: str | None = None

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
        if not FORMATS[self.format].transposable:
            raise KernelError(f"{self.format} weights cannot be transposed, since their blocks are not square")
        return replace(self, values=self.values.mT, scales=self.scales.mT, depth=self.values.shape[-2])

    def __len__(self) -> int:
        return self.values.shape[0]

    def __getitem__(self, index: int) -> Self:
        """One matrix of a stack."""
        return type(self)(self.values[index], self.scales[index], self.depth, self.format_name)

    def narrow(self, dim: int, start: int, length: int) -> Self:
        """A view of some rows (`dim` is -2) or columns (-1), from the start of a block."""
        if dim not in (-2, -1) or start % self.block[dim]:
            raise KernelError(f"{self.format} weights can only be cut between their blocks of {self.block}")
        blocks = math.ceil(length / self.block[dim])
        scales = self.scales.narrow(dim, start // self.block[dim], blocks)
        if dim == -2:
            return type(self)(self.values.narrow(dim, start, length), scales, self.depth, self.format_name)
        format = FORMATS[self.format]
        values = self.values.narrow(dim, start // format.weights_per_value, format.shapes((1, length))[0][-1])
        return type(self)(values, scales, length, self.format_name)

    def to(self, device: torch.device | str) -> Self:
        """The same codes and scales on `device`."""
        return replace(self, values=self.values.to(device), scales=self.scales.to(device))

    def dequantize(self) -> Tensor:
        """The weight that the codes stand for, in fp32."""
        return FORMATS[self.format].decode(self.values, self.scales)[..., : self.depth].contiguous()

    def check(self) -> None:
        """Raise `KernelError` unless the values and scales fit the format. The ops call this."""
        format = FORMATS.get(self.format_name or _UNNAMED_FORMATS.get(self.values.dtype, ""))
        is_matrix = self.values.dim() >= 2 and self.scales.is_floating_point()
        if format is None or self.values.dtype != format.value_dtype or not is_matrix:
            known = ", ".join(f"{format.name} ({format.value_dtype})" for format in FORMATS.values())
            raise KernelError(f"quantised weights are matrices of {known} with float scales")
        values, scales = format.shapes(self.shape)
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
    """Apply a function to the values and to the scales. It must leave the last axis as it is."""
    if isinstance(weight, Tensor):
        return function(weight)
    return Quantized(function(weight.values), function(weight.scales), weight.depth, weight.format_name)


def contiguous(weight: Matrix) -> Matrix:
    if isinstance(weight, Quantized) and weight.values.is_contiguous() and weight.scales.is_contiguous():
        return weight
    return map_parts(Tensor.contiguous, weight)


def as_stack(weight: Matrix) -> Matrix:
    """A contiguous stack that holds this one matrix."""
    return map_parts(lambda part: part.contiguous()[None], weight)


def concatenate(weights: Sequence[Matrix], dim: int) -> Matrix:
    """Join weights of one format along an axis. All but the last must end with a whole block."""
    first = weights[0]
    values, scales = zip(*map(parts, weights), strict=True)
    if isinstance(first, Tensor):
        return torch.cat(values, dim)
    codes = torch.cat([part.view(torch.uint8) for part in values], dim).view(first.values.dtype)  # `cat` has no float8.
    depth = sum(weight.shape[-1] for weight in weights) if dim == -1 else first.depth
    return Quantized(codes, torch.cat(scales, dim), depth, first.format_name)


def storage(weight: Matrix) -> tuple[torch.dtype, str | None]:
    """All that a kernel is compiled for: the dtype of a plain weight, or that of the scales with the format."""
    return (weight.dtype, None) if isinstance(weight, Tensor) else (weight.scales.dtype, weight.format)

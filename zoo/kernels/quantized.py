"""Weights in 8 or 4 bits, with a scale for each block of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self, TypeAlias

import torch
from torch import Tensor

from zoo.errors import KernelError

FORMATS = {torch.float8_e4m3fn: "fp8", torch.int8: "int8", torch.uint8: "int4"}
BLOCK, GROUP = 128, 32


@dataclass(frozen=True)
class Quantized:
    """A matrix [N, K], or a stack of them, as codes times scales. `project` and `experts` take it as a weight.

    | Format | `values` | `scales` |
    | --- | --- | --- |
    | fp8 | float8_e4m3fn [N, K] | one for each block of 128 x 128 |
    | int8 | int8 [N, K] | one for each 32 of a row |
    | int4 | uint8 [N, K / 2]: two signed codes a byte, the first in the low bits | the same |

    The rows of the integer formats are padded to whole groups; `depth` is the true K.
    """

    values: Tensor
    scales: Tensor
    depth: int

    @property
    def format(self) -> str:
        """One of "fp8", "int8" and "int4"."""
        return FORMATS[self.values.dtype]

    @property
    def shape(self) -> torch.Size:
        """Of the weight that the codes stand for."""
        return torch.Size([*self.values.shape[:-1], self.depth])

    @property
    def block(self) -> tuple[int, int]:
        """The rows and columns that share a scale."""
        return (BLOCK, BLOCK) if self.values.dtype == torch.float8_e4m3fn else (1, GROUP)

    @property
    def mT(self) -> Self:
        """A view with each matrix transposed. Only fp8 has one."""
        if self.format != "fp8":
            raise KernelError("only fp8 weights, whose blocks are square, can be transposed")
        return type(self)(self.values.mT, self.scales.mT, self.values.shape[-2])

    def __len__(self) -> int:
        return self.values.shape[0]

    def __getitem__(self, index: int) -> Self:
        """One matrix of a stack."""
        return type(self)(self.values[index], self.scales[index], self.depth)

    def narrow(self, dim: int, start: int, length: int) -> Self:
        """Rows (`dim` is -2), from the start of a block."""
        rows = self.block[0]
        if dim != -2 or start % rows:
            raise KernelError(f"{self.format} weights can only be cut between rows, at a multiple of {rows}")
        scales = self.scales.narrow(dim, start // rows, math.ceil(length / rows))
        return type(self)(self.values.narrow(dim, start, length), scales, self.depth)

    def to(self, device: torch.device | str) -> Self:
        """The same codes and scales on `device`."""
        return type(self)(self.values.to(device), self.scales.to(device), self.depth)

    def dequantize(self) -> Tensor:
        """The weight that the codes stand for, in fp32."""
        codes, (rows, columns) = self.values, self.block
        if self.format == "int4":
            signed = codes.view(torch.int8)
            codes = torch.stack([signed << 4, signed], dim=-1).flatten(-2) >> 4
        scales = self.scales.float()[..., None, :, None].expand(*self.scales.shape[:-1], rows, -1, columns)
        return (
            codes[..., : self.depth].float() * scales.flatten(-2).flatten(-3, -2)[..., : codes.shape[-2], : self.depth]
        )

    def check(self) -> None:
        """Raise `KernelError` unless the values and scales fit one of the formats. The ops call this."""
        if self.values.dtype not in FORMATS or self.values.dim() < 2 or not self.scales.is_floating_point():
            raise KernelError(f"quantised weights are matrices of {', '.join(map(str, FORMATS))} with float scales")
        values, scales = stored_shapes(self.shape, self.format)
        if (self.values.shape, self.scales.shape) != (values, scales):
            raise KernelError(
                f"{self.format} weights of {list(self.shape)} need values of {list(values)} and scales of "
                f"{list(scales)}, not {list(self.values.shape)} and {list(self.scales.shape)}"
            )


Matrix: TypeAlias = Tensor | Quantized


def stored_shapes(shape: Sequence[int], format: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Of the values and of the scales."""
    *stack, rows, depth = shape
    if format == "fp8":
        return tuple(shape), (*stack, math.ceil(rows / BLOCK), math.ceil(depth / BLOCK))
    groups = math.ceil(depth / GROUP)
    return (*stack, rows, groups * GROUP // (2 if format == "int4" else 1)), (*stack, rows, groups)


def allocate(shape: Sequence[int], format: str, device: torch.device | str = "cpu") -> Quantized:
    """For one of the integer formats."""
    values, scales = stored_shapes(shape, format)
    codes = torch.empty(values, dtype=torch.int8 if format == "int8" else torch.uint8, device=device)
    return Quantized(codes, torch.empty(scales, dtype=torch.float16, device=device), shape[-1])


def quantize(weight: Tensor, format: str) -> Quantized:
    """A matrix or a stack in "int8" or "int4". The work is done on the CPU, so every device gets the same codes."""
    from zoo.kernels.cpu.quantize import quantize_into

    if format not in ("int8", "int4") or weight.dim() < 2 or not weight.is_floating_point() or weight.itemsize == 1:
        raise KernelError('quantize takes a matrix or a stack of floats, and "int8" or "int4"')
    result = allocate(weight.shape, format)
    flat = Quantized(result.values.flatten(0, -2), result.scales.flatten(0, -2), result.depth)
    quantize_into(flat, weight.detach().cpu().flatten(0, -2))
    return result.to(weight.device)


def parts(weight: Matrix) -> tuple[Tensor, Tensor | None]:
    """The values, and the scales if it has any."""
    return (weight, None) if isinstance(weight, Tensor) else (weight.values, weight.scales)


def dense_parts(weight: Matrix) -> tuple[Tensor, Tensor | None]:
    if isinstance(weight, Tensor):
        return weight.contiguous(), None
    return weight.values.contiguous(), weight.scales.contiguous()


def as_stack(weight: Matrix) -> Matrix:
    """A dense stack of one."""
    values, scales = dense_parts(weight)
    return values[None] if scales is None else Quantized(values[None], scales[None], weight.shape[-1])


def storage(weight: Matrix) -> tuple[torch.dtype, torch.dtype | None]:
    """What a kernel is compiled for."""
    return (weight.dtype, None) if isinstance(weight, Tensor) else (weight.values.dtype, weight.scales.dtype)

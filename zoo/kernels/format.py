"""What a format of quantised weights has to say about itself. Each one is a file in `formats/`."""

import importlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from zoo.fields import Fields
from zoo.kernels.packing import Packing


@dataclass(frozen=True)
class CpuDecoder:
    """Functions that are compiled into the numba kernels."""

    # (a row's values, its scales, column, columns left in the row) -> the vector of weights that starts at this column
    read: Callable[..., Any]
    # Optional: a faster product with one row of inputs, with the parameters of `cpu.matrix.multiply_scaled_rows`.
    multiply_rows: Callable[..., None] | None = None


@dataclass(frozen=True, eq=False)
class Format:
    """A matrix [N, K] is stored as two tensors, `values` and `scales`, in blocks. It can be cut between any two blocks.

    The decoders are made on demand, since importing numba or Triton takes time, and one of them may be missing.
    """

    name: str
    # Powers of two: at most 128 rows, and 16 columns or more. Each block has one element of `scales`, unless packed.
    block: tuple[int, int]
    value_dtype: torch.dtype
    scale_dtype: torch.dtype  # the usual one; the kernels take any float
    decode: Callable[[Tensor, Tensor], Tensor]  # the reference: values and scales to fp32 weights, padding included
    cpu_decoder: Callable[[], CpuDecoder]
    gpu_decoder: Callable[[], Any]  # gives a Triton function with the parameters of `gpu.matrix.load_tile`
    weights_per_value: int = 1
    # Whether blocks are squares of 64 or more, and a weight is its value times its scale. Rows are then not padded.
    transposable: bool = False
    encode: Callable[[Tensor, Tensor, Tensor], None] | None = None  # fills values and scales from a matrix on the CPU
    # For a format that checkpoints come in, under its name as their `quant_method`: what follows a weight's name for
    # its scales, and a function that says what is wrong with a `quantization_config`, if anything is.
    scales_suffix: str | None = None
    objection: Callable[[Fields], str | None] | None = None
    packing: Packing | None = None  # if it comes from `register_packing`
    # Optional: its blocks described, from which the CPU's products in integers follow.
    integer_packing: Packing | None = field(default=None, kw_only=True)
    gpu_constants: tuple[Any, ...] = ()  # for a Triton decoder that serves several formats; they follow its STRIDES

    @property
    def values_per_block(self) -> int:
        """In one row."""
        return self.packing.nbytes if self.packing else self.block[1] // self.weights_per_value

    @property
    def scales_per_block(self) -> int:
        return self.packing.scales_per_block if self.packing else 1

    @property
    def group(self) -> int:
        """The columns that share a scale."""
        return self.packing.group if self.packing else self.block[1]

    def shapes(self, shape: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The shapes of the values and of the scales, for a matrix or a stack of this shape."""
        *stack, rows, depth = shape
        block_rows, block_columns = self.block
        blocks = math.ceil(depth / block_columns)
        row_length = depth if self.transposable else blocks * self.values_per_block
        return (*stack, rows, row_length), (*stack, math.ceil(rows / block_rows), blocks * self.scales_per_block)

    def nbytes(self, shape: Sequence[int]) -> int:
        values, scales = map(math.prod, self.shapes(shape))
        return values * self.value_dtype.itemsize + scales * self.scale_dtype.itemsize


FORMATS: dict[str, Format] = {}


def register_format(format: Format) -> Format:
    FORMATS[format.name] = format
    return format


def register_packing(name: str, packing: Packing, scale_dtype: torch.dtype = torch.float16) -> Format:
    """Register a format whose three decoders all follow from its description."""

    def cpu_decoder() -> CpuDecoder:
        return importlib.import_module("zoo.kernels.cpu.packed").decoder(packing)

    def gpu_decoder() -> Any:
        return importlib.import_module("zoo.kernels.gpu.packed").read_packed

    decoders = packing.decode, cpu_decoder, gpu_decoder
    format = Format(
        name, (1, packing.size), torch.uint8, scale_dtype, *decoders, packing=packing,
        integer_packing=packing if packing.unpacks_to_bytes else None, gpu_constants=(packing,),
    )  # fmt: skip
    return register_format(format)


def apply_scales(codes: Tensor, scales: Tensor, block: tuple[int, int]) -> Tensor:
    """For reference decoders: codes [..., N, K] times the scales of their blocks, in fp32."""
    block_rows, block_columns = block
    by_weight = scales.float()[..., None, :, None].expand(*scales.shape[:-1], block_rows, -1, block_columns)
    return codes.float() * by_weight.flatten(-2).flatten(-3, -2)[..., : codes.shape[-2], : codes.shape[-1]]

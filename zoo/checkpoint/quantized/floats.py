"""FP8 and NVFP4, as compressed-tensors and NVIDIA's ModelOpt store them."""

import math

import torch
import torch.nn.functional as F

from zoo.checkpoint.quantized.companions import Companions, expect_shape
from zoo.checkpoint.readable import DerivedTensor, part_of
from zoo.checkpoint.tensors import StoredTensor
from zoo.kernels.formats import nvfp4
from zoo.kernels.formats.fp8 import BLOCK
from zoo.kernels.quantized import Matrix, Quantized, allocate


def read(values: StoredTensor, companions: Companions) -> DerivedTensor | None:
    if len(values.shape) != 2 or 0 in values.shape:
        return None
    if values.format == "F8_E4M3" and "weight_scale" in companions:
        return _float8(values, companions)
    if values.format == "U8" and (values.name.endswith("_packed") or "weight_scale" in companions):
        return _float4(values, companions)
    return None


def _float8(values: StoredTensor, companions: Companions) -> DerivedTensor:
    """With a scale for the matrix, for each row, for each 128 of a row, or for each square block."""
    count, depth = values.shape
    scales, blocks = companions.require("weight_scale"), math.ceil(depth / BLOCK[1])
    by_row = (), (1,), (1, 1), (count,), (count, 1), (count, blocks)
    expect_shape(scales, *by_row, (math.ceil(count / BLOCK[0]), blocks))
    format = "fp8_rows" if scales.shape in by_row else "fp8"

    def reader(rows: slice) -> Matrix:
        factors = scales.raw()
        if format == "fp8_rows":
            factors = factors.view(-1, 1) if factors.dim() < 2 else factors
            return Quantized(values.raw()[rows], factors.expand(count, blocks)[rows].contiguous(), depth, format)
        return part_of(Quantized(values.raw(), factors, depth, format), rows)

    return DerivedTensor(
        companions.name("weight"), values.shape, scales.dtype, [values, scales], reader, quantization=format
    )


def _float4(values: StoredTensor, companions: Companions) -> DerivedTensor:
    """ModelOpt's factor for the whole matrix multiplies, and that of compressed-tensors divides."""
    count, depth = values.shape[0], 2 * values.shape[1]
    divides = values.name.endswith("_packed")
    scales = companions.require("weight_scale", ("F8_E4M3",))
    factor = companions.require("weight_global_scale" if divides else "weight_scale_2")
    expect_shape(scales, (count, math.ceil(depth / nvfp4.PACKING.group)))
    expect_shape(factor, (), (1,))

    def reader(rows: slice) -> Matrix:
        pairs, group_scales = values.raw()[rows], scales.raw()[rows].view(torch.uint8)
        packing, result = nvfp4.PACKING, allocate((len(pairs), depth), "nvfp4")
        codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(1)
        packing.write_codes(result.values, F.pad(codes, (0, -depth % packing.size)))
        groups = packing.size // packing.group
        padded_scales = F.pad(group_scales, (0, -group_scales.shape[1] % groups))
        result.values.unflatten(1, (-1, packing.nbytes))[..., :groups] = padded_scales.unflatten(1, (-1, groups))
        number = float(factor.copy())
        ratio = [0.5, number] if divides else [0.5 * number, 1]  # The format's levels are doubled.
        result.scales.unflatten(1, (-1, 2))[:] = torch.tensor(ratio)
        return result

    sources = [values, scales, factor]
    return DerivedTensor(
        companions.name("weight"), (count, depth), torch.float32, sources, reader, quantization="nvfp4", converts=True
    )

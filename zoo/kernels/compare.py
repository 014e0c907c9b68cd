"""Run each kernel beside its reference on seeded inputs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from zoo.kernels.format import FORMATS
from zoo.kernels.fusions import FUSIONS
from zoo.kernels.packing import Float8, Packing
from zoo.kernels.quantized import Matrix, Quantized, quantize
from zoo.kernels.table import OPS

# Relative RMS error. In 16 bits both sides round their result, so this is a few units in the last place.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
REORDERED = ", reordered"


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """RMS of the difference over RMS of `expected`; infinite if the shapes differ or a value is not finite."""
    if actual.shape != expected.shape:
        return math.inf
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    error = float((actual - expected).norm() / expected.norm().clamp(min=1e-30))
    return math.inf if math.isnan(error) else error


@dataclass(frozen=True)
class Inputs:
    """Makes the same random tensors for each side of a comparison."""

    device: torch.device
    dtype: torch.dtype
    weight_dtype: torch.dtype
    generator: torch.Generator
    trained: bool = False
    leaves: list[Tensor] = field(default_factory=list)  # those that need gradients

    @property
    def _seeded(self) -> dict[str, Any]:
        return {"generator": self.generator, "device": self.generator.device}

    def constants(self, *shape: int) -> Tensor:
        return torch.randn(shape, **self._seeded).to(self.device, self.dtype)

    def values(self, *shape: int) -> Tensor:
        return self.leaf(self.constants(*shape))

    def leaf(self, tensor: Tensor) -> Tensor:
        if self.trained:
            self.leaves.append(tensor.requires_grad_())
        return tensor

    def weight(self, *shape: int) -> Tensor:
        scaled = torch.randn(shape, **self._seeded) / math.sqrt(math.prod(shape[1:]))
        weight = scaled.to(self.device, self.weight_dtype)
        return self.leaf(weight) if self.weight_dtype == self.dtype else weight  # Narrower weights stay frozen.

    def matrix(self, *shape: int, format: str | None) -> Matrix:
        """[..., N, K]. In a format that zoo cannot encode, it has random bytes and scales.

        A format's name may be followed by REORDERED, which gives each matrix its columns in a random order.
        """
        if format and format.endswith(REORDERED):
            stored: Any = self.matrix(*shape, format=format.removesuffix(REORDERED))
            columns = torch.rand(*shape[:-2], 1, shape[-1], **self._seeded).argsort()
            return replace(stored, columns=columns.to(self.device))
        weight = self.weight(math.prod(shape[:-1]), shape[-1]).view(shape)
        if format is None or FORMATS[format].encode:
            return weight if format is None else quantize(weight, format)
        values_shape, scales_shape = FORMATS[format].shapes(shape)
        if packing := FORMATS[format].packing:
            values = torch.randint(256, values_shape, dtype=torch.uint8, **self._seeded)
            return Quantized(values, self._tame(packing, values, shape[-1]), shape[-1], format).to(self.device)
        # Seven ones are left out, which in float8 mean NaN.
        signs, magnitudes = (torch.randint(top, values_shape, **self._seeded) for top in (2, 127))
        values = (signs * 128 + magnitudes).to(torch.uint8).view(FORMATS[format].value_dtype)
        scales = torch.rand(scales_shape, **self._seeded) / (50 * math.sqrt(shape[-1]))
        return Quantized(values, scales, shape[-1], format).to(self.device)

    def _tame(self, packing: Packing, values: Tensor, depth: int) -> Tensor:
        """Give blocks of random bytes factors that keep a product near 1. Returns the scales that lie beside them."""
        blocks = values.unflatten(-1, (-1, packing.nbytes))
        largest = max(packing.levels or [1 << packing.codes.width]) * (64 if packing.group_scales else 1)

        def noise() -> Tensor:
            return torch.rand(*blocks.shape[:-1], 1, **self._seeded)

        def factors() -> Tensor:
            return ((0.5 + noise()) * 2 / (largest * math.sqrt(depth))).half()

        for offset in (packing.factor_at, packing.minimum_at):
            if offset is not None and packing.factor_is_exponent:
                blocks[..., offset : offset + 1] = (factors().float().log2() + 128).to(torch.uint8)
            elif offset is not None:
                blocks[..., offset : offset + 2] = factors().view(torch.uint8)
        if isinstance(packing.group_scales, Float8):
            blocks[..., packing.group_scales.offset :][..., : packing.size // packing.group] &= 0x6F
        second = (noise() * (1 << packing.codes.width)).floor() if packing.has_zeros else 0.5 + noise()
        return torch.cat([factors(), second.half()], -1)[..., : packing.scales_per_block].flatten(-2).contiguous()

    def order(self, count: int) -> Tensor:
        return torch.randperm(count, **self._seeded).to(self.device, torch.int32)


@dataclass(frozen=True)
class Case:
    op: str
    label: str
    run: Callable[[Callable[..., Any], Inputs], Sequence[Tensor]]
    backward: bool = False
    seeded_on_device: bool = False  # Large inputs are made there, which is faster.

    def results(
        self, backend: str, device: torch.device, dtype: torch.dtype, weight_dtype: torch.dtype
    ) -> list[Tensor]:
        """The outputs or, of a `backward` case, the gradients of the inputs."""
        generator = torch.Generator(device if self.seeded_on_device else "cpu").manual_seed(0)
        make = Inputs(device, dtype, weight_dtype, generator, self.backward)
        with torch.set_grad_enabled(self.backward):
            outputs = list(self.run((OPS | FUSIONS)[self.op].using(backend), make))
        if not self.backward:
            return outputs
        outputs = [output for output in outputs if output.requires_grad]
        incoming = [make.constants(*output.shape).to(output.dtype) for output in outputs]
        return list(torch.autograd.grad(outputs, make.leaves, incoming, materialize_grads=True))

    def error(self, backend: str, device: torch.device, dtype: torch.dtype, weight_dtype: torch.dtype) -> float:
        actual, expected = (self.results(side, device, dtype, weight_dtype) for side in (backend, "reference"))
        pairs = zip(actual, expected, strict=True)
        return max(relative_error(a, b) if a.dtype == b.dtype else math.inf for a, b in pairs)

    def is_repeatable(
        self, backend: str, device: torch.device, dtype: torch.dtype, weight_dtype: torch.dtype, repeats: int
    ) -> bool:
        """Whether so many runs give the same bits."""
        if repeats < 2:
            return True
        first = self.results(backend, device, dtype, weight_dtype)
        later = (self.results(backend, device, dtype, weight_dtype) for _ in range(repeats - 1))
        return all(all(map(torch.equal, first, results)) for results in later)

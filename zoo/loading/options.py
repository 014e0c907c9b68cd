"""The options that `load` and `from_config` share, checked."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch

from zoo.devices import parse_device, parse_dtype
from zoo.errors import InputError, UnsupportedError
from zoo.hub.locate import Source, locate_config
from zoo.kernels.backends import has_float8_units, resolve_backend
from zoo.kernels.quantized import encodable_formats
from zoo.kernels.table import KernelChoice, Kernels
from zoo.model.runtime import CacheSettings
from zoo.models.config import Config
from zoo.parallel.mesh import check_mesh
from zoo.sizes import parse_size


def read_config(config: Config | Mapping[str, Any] | Source) -> tuple[Config, Path | None]:
    """The config, and the folder that it is in, if it is in one."""
    if isinstance(config, (str, os.PathLike)):
        path = locate_config(config, inputs=True)
        return Config.read(path), path.parent
    if not isinstance(config, (Config, Mapping)):
        raise InputError(f"config must be a mapping or a path, not {type(config).__name__}; try its to_dict()")
    return config if isinstance(config, Config) else Config.read(config), None


def _size_or_zero(size: Any, option: str) -> int:
    return 0 if size in (0, "0") else parse_size(size, option)


def _check_quantize_activations(wanted: Any, kernels: Kernels, device: torch.device, max_memory: Any) -> None:
    if wanted not in (True, False):
        raise InputError(f"quantize_activations must be True or False, not {wanted!r}")
    if wanted and max_memory is not None:
        raise InputError("quantize_activations and max_memory cannot be combined; streaming takes the time anyway")
    if wanted and not (kernels.runs_triton(torch.empty(0, device=device)) and has_float8_units(device)):
        raise UnsupportedError(
            "quantize_activations needs zoo's Triton kernels, on an NVIDIA GPU from Ada or Hopper on"
        )


@dataclass(frozen=True)
class LoadOptions:
    device: torch.device
    dtype: torch.dtype | None
    kernels: Kernels
    vision: bool
    num_layers: int | None
    max_pixels: int | None
    memory_limit: int | None
    cache: CacheSettings
    quantize: str | None
    mesh: Any

    @classmethod
    def parse(
        cls, *, device: Any, dtype: Any, kernels: KernelChoice, vision: bool, num_layers: int | None,
        max_pixels: int | None, cache_memory: Any, cache_dtype: Any, quantize: str | None,
        prefix_memory: Any, max_memory: Any = None, mesh: Any = None, quantize_activations: Any = False,
    ) -> Self:  # fmt: skip
        if vision not in (True, False):
            raise InputError(f"vision must be True or False, not {vision!r}")
        if quantize is not None and quantize not in encodable_formats():
            fp8 = "; for FP8, load one of Qwen's FP8 checkpoints" if str(quantize).lower() == "fp8" else ""
            names = " or ".join(f'"{name}"' for name in encodable_formats())
            raise InputError(f"quantize must be {names}, not {quantize!r}{fp8}")
        if quantize and max_memory is not None:
            raise InputError(
                "quantize and max_memory cannot be combined, since streamed weights are read as they are stored; "
                "use one of them, or max_memory with an FP8 checkpoint"
            )
        if mesh is not None:
            check_mesh(mesh)
            if max_memory is not None:
                raise InputError("mesh and max_memory cannot be combined; use more ranks, or quantize")
        chosen_device = parse_device(mesh.device_type if mesh is not None and device in (None, "auto") else device)
        if mesh is not None and chosen_device.type != mesh.device_type:
            raise InputError(f"the mesh is on {mesh.device_type}, and device is {chosen_device}; leave device out")
        if max_memory is not None and chosen_device.type not in ("cpu", "cuda"):
            raise InputError(f"max_memory works on a CPU or a GPU, not on {chosen_device}")
        if max_memory is not None and chosen_device.type == "cpu" and sys.platform != "linux":
            raise UnsupportedError('on a CPU, max_memory needs Linux; use quantize="int8" or "int4"')
        if quantize and chosen_device.type == "meta":
            raise InputError("quantize needs weights, and the meta device holds none")
        chosen_kernels = replace(Kernels.choose(kernels), quantize_activations=bool(quantize_activations))
        _check_quantize_activations(quantize_activations, chosen_kernels, chosen_device, max_memory)
        for choice in chosen_kernels.choices.values():
            if isinstance(choice, str) and chosen_device.type != "meta":
                resolve_backend(choice, chosen_device)
        cache = CacheSettings(
            parse_dtype(cache_dtype, "cache_dtype"),
            None if cache_memory is None else parse_size(cache_memory, "cache_memory"),
            None if prefix_memory is None else _size_or_zero(prefix_memory, "prefix_memory"),
        )
        if cache.prefix_memory and max_memory is not None:
            raise InputError("prefix_memory and max_memory cannot be combined; under a limit, no prefixes are kept")
        return cls(
            chosen_device, parse_dtype(dtype, "dtype"), chosen_kernels, vision, num_layers, max_pixels,
            None if max_memory is None else parse_size(max_memory, "max_memory"),
            cache, quantize, mesh,
        )  # fmt: skip

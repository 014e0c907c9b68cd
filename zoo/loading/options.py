"""The options that `load` and `from_config` share, checked."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from zoo.choices import MAX_RUNNING
from zoo.devices import dtype_name, parse_device, parse_dtype
from zoo.errors import InputError, UnsupportedError, require_count
from zoo.gguf_format.files import is_gguf
from zoo.hub.locate import Source, config_of, locate_config
from zoo.kernels.backends import has_float8_units, resolve_backend
from zoo.kernels.table import KernelChoice, Kernels
from zoo.loading.recipes import MIXED, recipe_names
from zoo.model.runtime import CacheSettings
from zoo.models.config import Config
from zoo.parallel.mesh import check_mesh
from zoo.sizes import parse_size

_MOST_RUNNING = 1024


def read_config(config: Config | Mapping[str, Any] | Source) -> tuple[Config, Path | None]:
    """The config, and the folder or the GGUF file that it is in, if it is in one."""
    if isinstance(config, (str, os.PathLike)):
        path = locate_config(config, inputs=True)
        return config_of(path), path if is_gguf(path) else path.parent
    if not isinstance(config, (Config, Mapping)):
        raise InputError(f"config must be a mapping or a path, not {type(config).__name__}; try its to_dict()")
    return config if isinstance(config, Config) else Config.read(config), None


def _size_or_zero(size: Any, option: str) -> int:
    return 0 if size in (0, "0") else parse_size(size, option)


def _check_quantize_activations(wanted: Any, kernels: Kernels, device: torch.device, max_memory: Any) -> None:
    if wanted not in (True, False, None):
        raise InputError(f"quantize_activations must be True, False or None, not {wanted!r}")
    if not wanted or (device.type == "cpu" and kernels.choices["project"] in ("auto", "cpu")):
        return
    if not (kernels.runs_triton(torch.empty(0, device=device)) and has_float8_units(device)):
        raise UnsupportedError(
            "quantize_activations needs zoo's CPU kernels, or its Triton kernels on an NVIDIA GPU from Ada or Hopper on"
        )
    if max_memory is not None:
        raise InputError("on a GPU, quantize_activations and max_memory cannot be combined; streaming takes the time")


def _check_recipe(name: Any, option: str) -> None:
    if name is not None and name not in recipe_names():
        fp8 = "; for FP8, load one of Qwen's FP8 checkpoints" if str(name).lower() == "fp8" else ""
        names = " or ".join(f'"{known}"' for known in recipe_names())
        raise InputError(f"{option} must be {names}, not {name!r}{fp8}")


def _check_calibration(text: Any, quantize: str | None, mesh: Any, max_memory: Any) -> None:
    if not isinstance(text, str):
        raise InputError(f"calibration must be a string with the text itself, not {type(text).__name__}")
    if quantize != MIXED:
        raise InputError(f'calibration goes with quantize="{MIXED}"')
    if mesh is not None or max_memory is not None:
        raise InputError("calibration cannot be combined with mesh or max_memory; run `zoo quantize` first")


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
    quantize_vision: str | None
    calibration: str | None
    experts_on_host: bool
    num_labels: int | None = None

    @classmethod
    def parse(
        cls, *, device: Any, dtype: Any, kernels: KernelChoice, vision: bool, num_layers: int | None,
        max_pixels: int | None, cache_memory: Any, cache_dtype: Any, quantize: str | None,
        prefix_memory: Any, max_memory: Any = None, mesh: Any = None, quantize_activations: Any = None,
        quantize_vision: Any = None, calibration: Any = None, experts_device: Any = None, num_labels: Any = None,
        max_num_seqs: Any = None,
    ) -> Self:  # fmt: skip
        if vision not in (True, False):
            raise InputError(f"vision must be True or False, not {vision!r}")
        require_count("num_labels", num_labels)
        require_count("max_num_seqs", max_num_seqs)
        if (max_num_seqs or 0) > _MOST_RUNNING:
            raise InputError(f"max_num_seqs must be at most {_MOST_RUNNING:,}, not {max_num_seqs:,}")
        _check_recipe(quantize, "quantize")
        _check_recipe(quantize_vision, "quantize_vision")
        if calibration is not None:
            _check_calibration(calibration, quantize, mesh, max_memory)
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
        if (quantize or quantize_vision) and chosen_device.type == "meta":
            raise InputError("quantize needs weights, and the meta device holds none")
        chosen_kernels = Kernels.choose(kernels)
        _check_quantize_activations(quantize_activations, chosen_kernels, chosen_device, max_memory)
        chosen_kernels = chosen_kernels._rounding(quantize_activations)
        for choice in chosen_kernels.choices.values():
            if isinstance(choice, str) and chosen_device.type != "meta":
                resolve_backend(choice, chosen_device)
        if experts_device is not None and str(experts_device) != "cpu":
            raise InputError(f'experts_device must be "cpu", not {experts_device!r}')
        if experts_device is not None and max_memory is not None:
            raise InputError("experts_device and max_memory cannot be combined; use one of them")
        is_all_on_host = chosen_device.type == "cpu" and chosen_kernels.choices["experts"] != "triton"
        is_int8 = dtype_name(cache_dtype).lower() == "int8"
        cache = CacheSettings(
            None if is_int8 else parse_dtype(cache_dtype, "cache_dtype", "int8"),
            None if cache_memory is None else parse_size(cache_memory, "cache_memory"),
            None if prefix_memory is None else _size_or_zero(prefix_memory, "prefix_memory"),
            is_int8,
            int(max_num_seqs or MAX_RUNNING),
        )
        if cache.prefix_memory and max_memory is not None:
            raise InputError("prefix_memory and max_memory cannot be combined; under a limit, no prefixes are kept")
        return cls(
            chosen_device, parse_dtype(dtype, "dtype"), chosen_kernels, vision, num_layers, max_pixels,
            None if max_memory is None else parse_size(max_memory, "max_memory"),
            cache, quantize, mesh, quantize_vision, calibration, experts_device is not None and not is_all_on_host,
            None if num_labels is None else int(num_labels),
        )  # fmt: skip

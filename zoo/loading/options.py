"""The options that `load` and `from_config` share, checked, and what follows from them."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch

from zoo.choices import QUANTIZATIONS
from zoo.devices import default_activations, parse_device, parse_dtype
from zoo.engine.admission import CacheSettings, Engine
from zoo.errors import InputError
from zoo.fields import Fields, Folder
from zoo.hub.locate import Source, locate_config
from zoo.inputs.prompts import PromptReader
from zoo.kernels.backends import resolve_backend
from zoo.kernels.table import KernelChoice, Kernels
from zoo.memory.room import UNLIMITED, Room
from zoo.models.config import Config
from zoo.models.config_keys import warn_of_unused
from zoo.models.families import FAMILIES
from zoo.models.layers.decoder import Network
from zoo.parallel.mesh import Ranks, check_mesh
from zoo.parallel.sharding import narrowed
from zoo.sampling.settings import Defaults
from zoo.sizes import parse_size


def read_config(config: Config | Mapping[str, Any] | Source) -> tuple[Config, Path | None]:
    """And the folder that it is in, if it is in one."""
    if isinstance(config, (str, os.PathLike)):
        path = locate_config(config, inputs=True)
        return Config.read(path), path.parent
    if not isinstance(config, (Config, Mapping)):
        raise InputError(f"config must be a mapping or a path, not {type(config).__name__}; try its to_dict()")
    return config if isinstance(config, Config) else Config.read(config), None


def _size_or_zero(size: Any, option: str) -> int:
    return 0 if size in (0, "0") else parse_size(size, option)


@dataclass(frozen=True)
class Setup:
    device: torch.device
    dtype: torch.dtype | None
    kernels: KernelChoice
    vision: bool
    num_layers: int | None
    max_pixels: int | None
    max_memory: int | None
    cache: CacheSettings
    quantize: str | None
    ranks: int | None  # of the mesh

    @classmethod
    def of(
        cls, device: Any, dtype: Any, kernels: KernelChoice, vision: bool, num_layers: int | None,
        max_pixels: int | None, max_memory: Any, cache_memory: Any, cache_dtype: Any, quantize: str | None,
        prefix_memory: Any, mesh: Any = None,
    ) -> Self:  # fmt: skip
        if vision not in (True, False):
            raise InputError(f"vision must be True or False, not {vision!r}")
        if quantize is not None and quantize not in QUANTIZATIONS:
            fp8 = "; for FP8, load one of Qwen's FP8 checkpoints" if str(quantize).lower() == "fp8" else ""
            raise InputError(f'quantize must be "int8" or "int4", not {quantize!r}{fp8}')
        if quantize and max_memory is not None:
            raise InputError(
                "quantize and max_memory cannot be combined, since streamed weights are read as they are stored; "
                "use one of them, or max_memory with an FP8 checkpoint"
            )
        if mesh is not None:
            check_mesh(mesh)
            if max_memory is not None:
                raise InputError("mesh and max_memory cannot be combined; use more ranks, or quantize")
        place = parse_device(mesh.device_type if mesh is not None and device in (None, "auto") else device)
        if mesh is not None and place.type != mesh.device_type:
            raise InputError(f"the mesh is on {mesh.device_type}, and device is {place}; leave device out")
        if max_memory is not None and place.type not in ("cpu", "cuda"):
            raise InputError(f"max_memory works on a CPU or a GPU, not on {place}")
        if quantize and place.type == "meta":
            raise InputError("quantize needs weights, and the meta device holds none")
        for choice in Kernels.choose(kernels).choices.values():
            if isinstance(choice, str) and place.type != "meta":
                resolve_backend(choice, place)
        cache = CacheSettings(
            parse_dtype(cache_dtype, "cache_dtype"),
            None if cache_memory is None else parse_size(cache_memory, "cache_memory"),
            None if prefix_memory is None else _size_or_zero(prefix_memory, "prefix_memory"),
        )
        if cache.prefix_memory and max_memory is not None:
            raise InputError("prefix_memory and max_memory cannot be combined; under a limit, no prefixes are kept")
        return cls(
            place, parse_dtype(dtype, "dtype"), kernels, vision, num_layers, max_pixels,
            None if max_memory is None else parse_size(max_memory, "max_memory"),
            cache, quantize, None if mesh is None else mesh.size(),
        )  # fmt: skip

    def trim(self, config: Config) -> Config:
        """Without the tower and the blocks that are not wanted."""
        config = config if self.vision else replace(config, vision=None)
        return config if self.num_layers is None else config.first(self.num_layers)

    def approve(self, config: Config) -> None:
        PromptReader(self.trim(config), None, self.max_pixels)
        if self.ranks:
            narrowed(self.trim(config), self.ranks)
        if self.quantize and config.fp8:
            raise InputError("quantize cannot be combined with an FP8 checkpoint; leave it out, or load the 16-bit one")

    def skeleton(self, config: Config) -> Network:
        on_gpu = self.device.type not in ("cpu", "meta") or Kernels.choose(self.kernels).choices["experts"] == "triton"
        # One launch needs one tensor, and groups of integer codes run along a row.
        if config.moe and (self.quantize or (config.moe.layout == "separate" and on_gpu and self.max_memory is None)):
            config = replace(config, moe=replace(config.moe, layout="fused"))
        with torch.device("meta"):
            return FAMILIES[config.model_type](config, self.kernels)

    def engine(
        self, network: Network, folder: Folder | None, activations: torch.dtype,
        room: Room = UNLIMITED, ranks: Ranks | None = None,
    ) -> Engine:  # fmt: skip
        warn_of_unused(Fields(json.loads(network.config._source), "the config"))
        network.decoder.embed_tokens.activations = torch.empty(0, device=self.device, dtype=activations)
        reader = PromptReader(network.config, folder, self.max_pixels, room)
        defaults = Defaults.read(folder) if folder else Defaults()
        return Engine(network, reader, defaults, self.cache, room, ranks)

    def activations(self, stored: torch.dtype) -> torch.dtype:
        return self.dtype or default_activations(self.device, stored)

    def weights(self, stored: torch.dtype, axes: int, activations: torch.dtype) -> torch.dtype:
        """A GPU multiplies in one dtype. The vectors that a checkpoint keeps in fp32, such as A_log, stay so."""
        as_stored = self.device.type == "cpu" or (axes == 1 and stored == torch.float32)
        return self.dtype or (stored if as_stored else activations)

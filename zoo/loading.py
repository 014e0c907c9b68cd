"""`load` and `from_config`. Whatever can be checked is checked before weights are fetched or touched."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from zoo.checkpoint.assign import EMBEDDING, assign, by_bare_name, settle_head, settle_tower
from zoo.checkpoint.experts import settle_layout
from zoo.checkpoint.locate import locate
from zoo.checkpoint.tensors import read_tensors
from zoo.devices import default_activations, parse_device, parse_dtype
from zoo.errors import InputError
from zoo.generation.engine import Engine
from zoo.generation.options import Defaults
from zoo.inputs.prompts import PromptReader
from zoo.kernels.op import resolve_backend
from zoo.kernels.table import KernelChoice, Kernels
from zoo.model import Model
from zoo.models.config import Config
from zoo.models.families import FAMILIES
from zoo.models.layers.decoder import Network
from zoo.models.layers.weights import Owner
from zoo.sizes import parse_size


def load(
    source: str | os.PathLike[str],
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
    kernels: KernelChoice = "auto",
    vision: bool = True,
    max_pixels: int | None = None,
    cache_memory: int | str | None = None,
    cache_dtype: torch.dtype | str | None = None,
    revision: str | None = None,
) -> Model:
    """Load a model by short name, hub id or folder, frozen and in eval mode.

    device: a GPU if there is one, else the CPU.
    dtype: sets weights and activations. By default a CPU maps the weights as stored and computes in fp32, and a GPU
        uses the checkpoint's dtype.
    kernels: "auto", "triton", "cpu", "reference", or a mapping from op name (and "default") to one of those or to
        your own function.
    vision: False leaves out the vision tower.
    max_pixels: images and video frames are scaled down to at most this many pixels.
    cache_memory, cache_dtype: the limit ("4GB") and dtype of stored keys and values.
    revision: a branch, tag or commit on the hub.
    """
    setup = _check(device, dtype, kernels, vision, max_pixels, cache_memory, cache_dtype)
    folder = locate(source, revision, setup.approve)
    tensors = by_bare_name(read_tensors(folder))
    config = settle_tower(settle_head(Config.read(folder), tensors), tensors, setup.vision)
    network = setup.skeleton(settle_layout(config, tensors))
    engine = setup.engine(network, folder)
    activations = setup.activations(tensors[EMBEDDING].dtype if EMBEDDING in tensors else torch.float32)
    assign(network, tensors, setup.device, lambda tensor: setup.weights(tensor.dtype, len(tensor.shape), activations))
    return setup.finish(engine, activations)


def from_config(
    config: Config | Mapping[str, Any] | str | os.PathLike[str],
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
    kernels: KernelChoice = "auto",
    vision: bool = True,
    max_pixels: int | None = None,
    cache_memory: int | str | None = None,
    cache_dtype: torch.dtype | str | None = None,
) -> Model:
    """A model with random weights, made on the device from PyTorch's generator. The keywords are those of `load`.

    `config` is a config.json as a mapping, a file or a folder, or another model's `config`. The tokenizer and template
    beside a file are used; without them the model takes token ids.
    """
    setup = _check(device, dtype, kernels, vision, max_pixels, cache_memory, cache_dtype)
    folder = None
    if isinstance(config, (str, os.PathLike)):
        config = Path(config).expanduser()
        folder = config if config.is_dir() else config.parent
    elif not isinstance(config, (Config, Mapping)):
        raise InputError(f"config must be a mapping or a path, not {type(config).__name__}; try its to_dict()")
    parsed = config if isinstance(config, Config) else Config.read(config)
    network = setup.skeleton(parsed)
    engine = setup.engine(network, folder)
    stored = parsed.dtype or torch.float32
    activations = setup.activations(stored)
    for module in network.modules():
        if isinstance(module, Owner):
            module.allocate(setup.device, setup.weights(stored, 2, activations), parsed.initializer_range)
    return setup.finish(engine, activations)


@dataclass(frozen=True)
class _Setup:
    """The options that `load` and `from_config` share, checked."""

    device: torch.device
    dtype: torch.dtype | None
    kernels: KernelChoice
    vision: bool
    max_pixels: int | None
    cache_memory: int | None
    cache_dtype: torch.dtype | None

    def approve(self, config: Config) -> None:
        PromptReader(config if self.vision else replace(config, vision=None), None, self.max_pixels)

    def skeleton(self, config: Config) -> Network:
        if not self.vision:
            config = replace(config, vision=None)
        on_gpu = self.device.type not in ("cpu", "meta") or Kernels.choose(self.kernels).choices["experts"] == "triton"
        if config.moe and config.moe.layout == "separate" and on_gpu:  # One launch needs one tensor.
            config = replace(config, moe=replace(config.moe, layout="fused"))
        with torch.device("meta"):
            return FAMILIES[config.model_type](config, self.kernels)

    def engine(self, network: Network, folder: Path | None) -> Engine:
        reader = PromptReader(network.config, folder, self.max_pixels)
        return Engine(
            network, reader, Defaults.read(folder) if folder else Defaults(), self.cache_dtype, self.cache_memory
        )

    def activations(self, stored: torch.dtype) -> torch.dtype:
        return self.dtype or default_activations(self.device, stored)

    def weights(self, stored: torch.dtype, axes: int, activations: torch.dtype) -> torch.dtype:
        """A GPU multiplies in one dtype. The vectors that a checkpoint keeps in fp32, such as A_log, stay so."""
        as_stored = self.device.type == "cpu" or (axes == 1 and stored == torch.float32)
        return self.dtype or (stored if as_stored else activations)

    def finish(self, engine: Engine, activations: torch.dtype) -> Model:
        engine.network.decoder.embed_tokens.activations = torch.empty(0, device=self.device, dtype=activations)
        return Model(engine).eval()


def _check(
    device: torch.device | str | None, dtype: torch.dtype | str | None, kernels: KernelChoice, vision: bool,
    max_pixels: int | None, cache_memory: int | str | None, cache_dtype: torch.dtype | str | None,
) -> _Setup:  # fmt: skip
    if vision not in (True, False):
        raise InputError(f"vision must be True or False, not {vision!r}")
    place = parse_device(device)
    for choice in Kernels.choose(kernels).choices.values():
        if isinstance(choice, str) and place.type != "meta":
            resolve_backend(choice, place)
    limit = None if cache_memory is None else parse_size(cache_memory, "cache_memory")
    return _Setup(
        place, parse_dtype(dtype, "dtype"), kernels, vision, max_pixels, limit, parse_dtype(cache_dtype, "cache_dtype")
    )

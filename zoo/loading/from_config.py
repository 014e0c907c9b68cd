"""`from_config`."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

import zoo.kernels
from zoo.checkpoint.input_files import read_files
from zoo.checkpoint.origin import Origin
from zoo.checkpoint.overlay import overlaid
from zoo.hub.locate import Source
from zoo.kernels.table import KernelChoice
from zoo.loading import quantization
from zoo.loading.options import Setup, read_config
from zoo.model import Model
from zoo.models.config import Config
from zoo.models.layers.weights import WeightOwner


def from_config(
    config: Config | Mapping[str, Any] | Source,
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
    kernels: KernelChoice = "auto",
    vision: bool = True,
    num_layers: int | None = None,
    max_pixels: int | None = None,
    cache_memory: int | str | None = None,
    cache_dtype: torch.dtype | str | None = None,
    prefix_memory: int | str | None = None,
    quantize: str | None = None,
) -> Model:
    """A model with random weights, made on the device from PyTorch's generator. The keywords are those of `load`.

    `config` is a config.json as a mapping, a file or a folder, a model's name, or another model's `config`. The
    tokenizer and template beside a file are used; without them the model takes token ids.
    """
    setup = Setup.of(
        device, dtype, kernels, vision, num_layers, max_pixels, None, cache_memory, cache_dtype, quantize, prefix_memory
    )
    parsed, folder = read_config(config)
    network, stored = setup.skeleton(replace(setup.trim(parsed), fp8=False)), parsed.dtype or torch.float32
    with overlaid(folder) if folder else contextlib.nullcontext() as inputs:
        engine = setup.engine(network, inputs, setup.activations(stored))
        origin = Origin(files=read_files(inputs.paths) if inputs else {})
    formats = quantization.formats(network, setup.quantize) if setup.quantize else {}
    for module in network.modules():
        if isinstance(module, WeightOwner):
            module.allocate(setup.device, setup.weights(stored, 2, network.dtype), parsed.initializer_range)
            for name, weight in list(module.named_parameters(recurse=False)):
                if format := formats.get((module, name)):
                    module.hold(name, zoo.kernels.quantize(weight, format))
    return Model(engine, origin).eval()

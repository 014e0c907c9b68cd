"""`from_config`."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from zoo.checkpoint.input_files import SENTENCE_TRANSFORMERS_FILES, read_files
from zoo.checkpoint.origin import Origin
from zoo.checkpoint.overlay import overlaid
from zoo.hub.locate import Source, input_folder_of
from zoo.kernels.table import KernelChoice
from zoo.loading.build import empty_network, read_inputs
from zoo.loading.options import LoadOptions, read_config
from zoo.loading.plan import (
    activation_dtype,
    require_weights_to_round_for,
    wanted_part,
    weight_dtype,
    with_layout_for_kernels,
)
from zoo.loading.quantization import encode
from zoo.loading.recipes import choose_formats
from zoo.memory.room import UNLIMITED
from zoo.model import Model
from zoo.model.runtime import Runtime
from zoo.models.config import Config
from zoo.models.layers.weights import declared_weights, set_weight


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
    quantize_activations: bool | None = None,
    num_labels: int | None = None,
) -> Model:
    """A model with random weights, made on the device from PyTorch's generator. The keywords are those of `load`.

    `config` is a config.json as a mapping, a file or a folder, a model's name, or another model's `config`. The
    tokenizer and template beside a file are used; without them the model takes token ids.
    """
    options = LoadOptions.parse(
        device=device, dtype=dtype, kernels=kernels, vision=vision, num_layers=num_layers, max_pixels=max_pixels,
        cache_memory=cache_memory, cache_dtype=cache_dtype, prefix_memory=prefix_memory, quantize=quantize,
        quantize_activations=quantize_activations, num_labels=num_labels,
    )  # fmt: skip
    if quantize_activations:
        require_weights_to_round_for(set(), options)
    original, folder = read_config(config)
    given = original.with_labels(options.num_labels) if options.num_labels else original
    left_out = () if given is original else SENTENCE_TRANSFORMERS_FILES
    built = with_layout_for_kernels(replace(wanted_part(given, options), fp8=False), options, {})
    stored_dtype = given.dtype or torch.float32
    network = empty_network(built, activation_dtype(stored_dtype, options), options)
    with contextlib.ExitStack() as stack:
        input_folder = stack.enter_context(input_folder_of(folder)) if folder else None
        inputs = stack.enter_context(overlaid(input_folder, left_out=left_out)) if input_folder else None
        admission = read_inputs(built, inputs, options, UNLIMITED, None)
        origin = Origin(files=read_files(inputs.paths) if inputs else {})
    values_dtype = weight_dtype(stored_dtype, 2, network.dtype, options)
    formats = choose_formats(network, options.quantize)
    for name, owner, attribute, _ in declared_weights(network):
        values = torch.empty(getattr(owner, attribute).shape, device=options.device, dtype=values_dtype)
        if not values.is_meta:
            owner.initialize(attribute, values, given.initializer_range)
        set_weight(owner, attribute, encode(values, formats[name]) if name in formats else values)
    runtime = Runtime(network, admission.reader, options.cache, UNLIMITED, None)
    return Model(network, admission, runtime, origin).eval()

"""From a config, the stored tensors and the options, to what will be built and in which dtypes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from zoo.checkpoint.experts import layout_for_one_launch, settle_layout
from zoo.checkpoint.readable import Readable
from zoo.checkpoint.selection import EMBEDDING, drop_later_blocks, settle_head, settle_tower
from zoo.checkpoint.tensors import StoredTensor
from zoo.devices import default_activations
from zoo.errors import InputError
from zoo.inputs.prompts import PromptReader
from zoo.kernels.format import FORMATS
from zoo.kernels.rounding import FOR_FEW_BITS
from zoo.loading.classifier import settle_classifier
from zoo.loading.options import LoadOptions
from zoo.models.config import Config
from zoo.models.config.quantization import OWN_METHOD, stored_method
from zoo.models.network import build_on_meta
from zoo.parallel.sharding import require_divisible
from zoo.peft_format.config import PeftConfig
from zoo.peft_format.tables import settle_tables


@dataclass(frozen=True)
class Plan:
    config: Config  # of the network to build
    tensors: Mapping[str, Readable]  # that fill it, by their bare names
    activations: torch.dtype
    transposes_experts: bool  # whether their stacks are stored transposed, and the network's are not
    base_is_tied: bool  # whether the head is the embedding, before an adapter brings its own
    adapter_tables: Mapping[str, StoredTensor]  # the embedding and head that an adapter brings


def approve(config: Config, options: LoadOptions) -> None:
    """Raise for whatever the config alone shows cannot work, so that no weights are downloaded for it."""
    config = wanted_part(config, options)
    PromptReader(config, None, options.max_pixels)
    if options.mesh is not None:
        require_divisible(build_on_meta(with_fused_experts(config), options.kernels), options.mesh.size())
    method = stored_method(config._fields)
    if options.quantize and method and method != OWN_METHOD:  # In zoo's own layout, it may be only the tower.
        raise _quantized_twice("quantize", method)


def make_plan(
    config: Config, selected: Mapping[str, Readable], options: LoadOptions,
    peft: PeftConfig | None, adapter_tensors: list[StoredTensor],
) -> Plan:  # fmt: skip
    """Keep what is both stored and wanted, and let the tensors decide what the config leaves open."""
    tensors = dict(selected)
    config = wanted_part(config, options)
    if options.num_layers is not None:
        drop_later_blocks(tensors, options.num_layers)
    config = settle_head(config, tensors)
    config = settle_classifier(config, tensors, options, peft, adapter_tensors)
    config = settle_tower(config, tensors, options.vision)
    config = settle_layout(config, tensors)
    formats = {name: tensor.quantization for name, tensor in tensors.items() if tensor.quantization}
    config = replace(config, fp8="fp8" in formats.values())
    approve(config, options)
    if options.kernels.quantize_activations:
        require_weights_to_round_for(set(formats.values()), options)
    for name, format in formats.items():
        option = "quantize_vision" if name.startswith("visual.") else "quantize"
        if getattr(options, option):
            raise _quantized_twice(option, format)
    if options.quantize_vision and config.vision is None:
        raise InputError("quantize_vision needs a vision tower, and this model has none")
    if options.experts_on_host and config.moe is None:
        raise InputError("experts_device is for a model with routed experts, and this one has none")

    stored_dtype = _usual_dtype(config, tensors)
    base_is_tied = config.tie_word_embeddings
    config, adapter_tables = settle_tables(peft, adapter_tensors, config, tensors) if peft else (config, {})
    built = with_layout_for_kernels(config, options, tensors)
    transposes_experts = bool(config.moe and config.moe.layout == "transposed" and built.moe != config.moe)
    return Plan(
        built, tensors, activation_dtype(stored_dtype, options), transposes_experts, base_is_tied, adapter_tables
    )


def require_weights_to_round_for(formats: set[str], options: LoadOptions) -> None:
    if options.kernels.runs_triton(torch.empty(0, device=options.device)):
        if "fp8" not in formats:
            raise InputError(
                "on a GPU, quantize_activations is for FP8, and this checkpoint has no FP8 weights in square blocks"
            )
    elif not (options.quantize or options.quantize_vision or formats - {"fp8", "fp8_rows"}):
        raise InputError('on a CPU, quantize_activations is for weights in integers; add quantize="int8"')


def with_harmless_rounding(options: LoadOptions, config: Config, tensors: Mapping[str, Readable]) -> LoadOptions:
    """By default, weights of 6 bits meet rounded inputs only in a checkpoint whose blocks mostly have fewer.

    Otherwise the rounding would add more than 5% to the small divergence that the weights cause. zoo's own mixture
    stays within that.
    """
    if stored_method(config._fields) == OWN_METHOD or options.kernels.round_for_bits != FOR_FEW_BITS:
        return options
    sizes = [
        (FORMATS[tensor.quantization].integer_packing, math.prod(tensor.shape))
        for name, tensor in tensors.items()
        if tensor.quantization and name.startswith("layers.")
    ]
    narrower = sum(size for packing, size in sizes if packing and packing.codes.width < FOR_FEW_BITS)
    if 2 * narrower >= sum(size for _, size in sizes):
        return options
    return replace(options, kernels=options.kernels._rounding(None, FOR_FEW_BITS - 1))


def wanted_part(config: Config, options: LoadOptions) -> Config:
    """The config without the tower and the blocks that are not wanted."""
    config = config if options.vision else replace(config, vision=None)
    return config if options.num_layers is None else config.first(options.num_layers)


def with_fused_experts(config: Config) -> Config:
    return replace(config, moe=config.moe and replace(config.moe, layout="fused"))


def with_layout_for_kernels(config: Config, options: LoadOptions, tensors: Mapping[str, Readable]) -> Config:
    """Experts are stacked for Triton, whose one launch needs one tensor, and fused to be quantised along their rows."""
    if config.moe is None or (options.quantize and config.moe.layout != "stacked"):
        return with_fused_experts(config)
    on_gpu = options.device.type not in ("cpu", "meta") or options.kernels.choices["experts"] == "triton"
    if config.moe.layout == "separate" and on_gpu and options.memory_limit is None and not options.experts_on_host:
        return replace(config, moe=replace(config.moe, layout=layout_for_one_launch(tensors)))
    return config


def _usual_dtype(config: Config, tensors: Mapping[str, Readable]) -> torch.dtype:
    """The dtype of the plain weights. If the embedding is quantised too, those that are left say little."""
    if EMBEDDING in tensors and tensors[EMBEDDING].quantization:
        return config.dtype or torch.bfloat16
    plain = [tensor for tensor in tensors.values() if not tensor.quantization]
    largest = tensors.get(EMBEDDING) or max(plain, key=lambda tensor: math.prod(tensor.shape), default=None)
    return largest.dtype if largest else torch.bfloat16


def activation_dtype(stored: torch.dtype, options: LoadOptions) -> torch.dtype:
    return options.dtype or default_activations(options.device, stored)


def weight_dtype(stored: torch.dtype, axes: int, activations: torch.dtype, options: LoadOptions) -> torch.dtype:
    """A GPU multiplies in one dtype. The vectors that a checkpoint keeps in fp32, such as A_log, stay so."""
    as_stored = options.device.type == "cpu" or (axes == 1 and stored == torch.float32)
    return options.dtype or (stored if as_stored else activations)


def _quantized_twice(option: str, format: str) -> InputError:
    return InputError(
        f"{option} cannot be combined with a checkpoint that is quantised already ({format.upper()}); "
        "load it as it is, or quantise the 16-bit one"
    )

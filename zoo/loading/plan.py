"""From a config, the stored tensors and the options, to what will be built and in which dtypes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from zoo.checkpoint.experts import settle_layout
from zoo.checkpoint.selection import EMBEDDING, drop_later_blocks, settle_head, settle_tower
from zoo.checkpoint.tensors import StoredTensor, format_in_checkpoint
from zoo.devices import default_activations
from zoo.errors import InputError
from zoo.inputs.prompts import PromptReader
from zoo.loading.options import LoadOptions
from zoo.models.config import Config
from zoo.models.network import build_on_meta
from zoo.parallel.sharding import require_divisible
from zoo.peft_format.config import PeftConfig
from zoo.peft_format.tables import settle_tables


@dataclass(frozen=True)
class Plan:
    config: Config  # of the network to build
    tensors: Mapping[str, StoredTensor]  # that fill it, by their bare names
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
    if options.quantize and config.fp8:
        raise _quantized_twice("fp8")


def make_plan(
    config: Config, selected: Mapping[str, StoredTensor], options: LoadOptions,
    peft: PeftConfig | None, adapter_tensors: list[StoredTensor],
) -> Plan:  # fmt: skip
    """Keep what is both stored and wanted, and let the tensors decide what the config leaves open."""
    tensors = dict(selected)
    config = wanted_part(config, options)
    if options.num_layers is not None:
        drop_later_blocks(tensors, options.num_layers)
    config = settle_head(config, tensors)
    config = settle_tower(config, tensors, options.vision)
    config = settle_layout(config, tensors)
    codes = [name for name, tensor in tensors.items() if tensor.holds_codes]
    formats = {name: format for name in codes if (format := format_in_checkpoint(name, tensors))}
    config = replace(config, fp8=any(format.name == "fp8" for format in formats.values()))
    approve(config, options)
    if options.kernels.quantize_activations and not config.fp8:
        raise InputError("quantize_activations is for FP8 checkpoints, and this one has no FP8 weights")
    if options.quantize and formats:
        raise _quantized_twice(next(iter(formats.values())).name)

    not_weights = {*codes, *(f"{name}{format.scales_suffix}" for name, format in formats.items())}
    plain = [tensor for name, tensor in tensors.items() if name not in not_weights]
    stored_dtype = (tensors.get(EMBEDDING) or max(plain, key=lambda tensor: tensor.size)).dtype
    base_is_tied = config.tie_word_embeddings
    config, adapter_tables = settle_tables(peft, adapter_tensors, config, tensors) if peft else (config, {})
    built = with_layout_for_kernels(config, options)
    transposes_experts = bool(config.moe and config.moe.layout == "transposed" and built.moe != config.moe)
    return Plan(
        built, tensors, activation_dtype(stored_dtype, options), transposes_experts, base_is_tied, adapter_tables
    )


def wanted_part(config: Config, options: LoadOptions) -> Config:
    """The config without the tower and the blocks that are not wanted."""
    config = config if options.vision else replace(config, vision=None)
    return config if options.num_layers is None else config.first(options.num_layers)


def with_fused_experts(config: Config) -> Config:
    return replace(config, moe=config.moe and replace(config.moe, layout="fused"))


def with_layout_for_kernels(config: Config, options: LoadOptions) -> Config:
    """Experts are fused for Triton, whose one launch needs one tensor, and to be quantised along their rows."""
    on_gpu = options.device.type not in ("cpu", "meta") or options.kernels.choices["experts"] == "triton"
    needs_stack = config.moe and config.moe.layout == "separate" and on_gpu and options.memory_limit is None
    return with_fused_experts(config) if options.quantize or needs_stack else config


def activation_dtype(stored: torch.dtype, options: LoadOptions) -> torch.dtype:
    return options.dtype or default_activations(options.device, stored)


def weight_dtype(stored: torch.dtype, axes: int, activations: torch.dtype, options: LoadOptions) -> torch.dtype:
    """A GPU multiplies in one dtype. The vectors that a checkpoint keeps in fp32, such as A_log, stay so."""
    as_stored = options.device.type == "cpu" or (axes == 1 and stored == torch.float32)
    return options.dtype or (stored if as_stored else activations)


def _quantized_twice(format: str) -> InputError:
    return InputError(
        f"quantize cannot be combined with an {format.upper()} checkpoint; leave it out, or load the 16-bit one"
    )

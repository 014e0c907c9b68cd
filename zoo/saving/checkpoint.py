"""Saving a network as a checkpoint, with the tensor names and layout that its family is published in."""

import contextlib
import dataclasses
import itertools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from zoo.checkpoint.file_names import ADAPTER_CONFIG, CONFIG
from zoo.checkpoint.input_files import input_files_in
from zoo.checkpoint.leftovers import SHARD_MARK, orphan_shards
from zoo.checkpoint.origin import Origin
from zoo.checkpoint.selection import EMBEDDING, HEAD, bare
from zoo.checkpoint.staging import staged
from zoo.checkpoint.tensors import INDEX, SINGLE, shard_names
from zoo.devices import dtype_name
from zoo.errors import CheckpointError, InputError, StorageError
from zoo.kernels.quantized import Matrix, Quantized, tensors_of
from zoo.lora.adapter import Adapter
from zoo.lora.terms import Term
from zoo.models.config import Config, ExpertLayout
from zoo.models.config.family import family_of
from zoo.models.layers.experts import STACKS
from zoo.models.layers.lookup import host_tensors_of
from zoo.models.layers.weights import declared_weights
from zoo.models.network import Network
from zoo.saving.quantized import Layout, quantized_weights

SHARD_BYTES = 2 * 10**9  # A shard that is merged, cast or on a GPU is held in memory while it is written.


def save(
    network: Network, adapter: Adapter | None, origin: Origin, target: Path, dtype: torch.dtype | None,
    shard_bytes: int | None = None, release: Callable[[Tensor], None] = lambda tensor: None,
) -> None:  # fmt: skip
    """`release` is given each tensor when it has been written."""
    if adapter:
        adapter.require_mergeable()
    if network.device.type == "meta":
        raise InputError("a model on the meta device has no weights to save")
    if (target / ADAPTER_CONFIG).exists():
        raise StorageError(f"{target} holds an adapter, which would be applied to the saved model; use another folder")
    if target == origin.folder and origin.is_other_copy:
        refuse_to_replace(target)
    if target == origin.folder and not origin.whole:
        raise StorageError(
            f"{target} has tensors that this model left out, and that saving would lose; use another folder"
        )
    base_weights = dict[str, Any](network.named_parameters()) | (adapter.originals if adapter else {})
    plain = [weight for weight in base_weights.values() if isinstance(weight, Tensor)]
    untouched = {name: kept.map() for name, kept in origin.untouched.items()}
    layout = Layout.choose(network, untouched)
    usual_dtype = max(plain, key=Tensor.numel).dtype
    if quantized_weights(network):  # The weights that are left say little.
        usual_dtype = network.config.dtype or torch.bfloat16
    settings = _settings(network.config, dtype or usual_dtype, layout)
    # Quantised experts stay as they lie, which is how they can be mapped again.
    moe = network.config.moe if layout.settings else Config.read(settings).moe
    published = _published(network, adapter, moe.layout if moe else None, dtype)
    tables = ((name, table.whole()) for name, table in host_tensors_of(network))  # They are too large to be cast.
    weights = itertools.chain(published, untouched.items(), tables)
    tensors = itertools.chain.from_iterable(itertools.starmap(layout.tensors, weights))
    with staged(target) as stage:
        with contextlib.suppress(CheckpointError):  # A damaged index names no shards.
            stage.obsolete += [SINGLE, INDEX, *shard_names(target)]
        stage.obsolete += orphan_shards(target)
        stage.obsolete += input_files_in(target) if origin.files.keys() & {"tokenizer.json", "vocab.json"} else []
        # New shards get names that no file in the folder has. So the old checkpoint stays complete until one rename,
        # of the index or of the single file, switches to the new one.
        suffixes = ("" if not count else f"-{count}" for count in itertools.count())
        suffix = next(suffix for suffix in suffixes if not any(target.glob(f"model{suffix}-{'[0-9]' * 5}.safetensors")))
        weight_map = dict[str, str]()
        total_size = 0
        only_shard = None
        for index, (shard, is_last) in enumerate(_shards(tensors, shard_bytes or SHARD_BYTES)):
            if is_last and not index:
                only_shard = shard
                break
            name = f"model{suffix}-{index + 1:05}.safetensors"
            stage.write(name, shard, {SHARD_MARK: name})
            weight_map |= dict.fromkeys(shard, name)
            total_size += sum(tensor.nbytes for tensor in shard.values())
            for tensor in shard.values():
                release(tensor)
            shard.clear()
        for name, contents in {**origin.files, CONFIG: _json(settings)}.items():
            stage.write(name, contents)
        if only_shard is None:
            stage.write(INDEX, _json({"metadata": {"total_size": total_size}, "weight_map": weight_map}))
        else:
            stage.write(SINGLE, only_shard)


def refuse_to_replace(source_folder: Path) -> None:
    """For a quantised copy that is about to be saved into the folder that it came from."""
    if any((source_folder / name).exists() for name in (SINGLE, INDEX)):
        raise StorageError(f"{source_folder} holds the original weights, which would be lost; use another folder")


def _json(value: Any) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"


def _settings(config: Config, dtype: torch.dtype, layout: Layout) -> dict[str, Any]:
    """Returns the config.json that the model came from, updated with what has changed since it was loaded."""
    settings = json.loads(config._source)
    text_settings = settings.get("text_config") or settings
    depth = config.num_hidden_layers
    text_settings["num_hidden_layers"] = depth
    if hasattr(whole := Config.read(json.loads(config._source)).settings, "first"):
        text_settings |= {key: value for key, value in vars(whole.first(depth)).items() if value != getattr(whole, key)}
    for section in (settings, text_settings):
        if "vocab_size" in section:  # An adapter may have resized it.
            section["vocab_size"] = config.vocab_size
    if text_settings.get("layer_types"):
        text_settings["layer_types"] = text_settings["layer_types"][:depth]
    for section in (settings, text_settings, settings.get("vision_config") or {}):
        for key in ("torch_dtype", "quantization_config", "quantization"):
            section.pop(key, None)
        section["dtype"] = dtype_name(dtype)
    if not config.classifier:  # It has no head to tie, so the key stays as it was.
        settings["tie_word_embeddings"] = text_settings["tie_word_embeddings"] = config.tie_word_embeddings
    settings["architectures"] = settings.get("architectures") or [family_of(config.model_type).architecture]

    reloaded = Config.read(settings)
    moe = config.moe and reloaded.moe and dataclasses.replace(config.moe, layout=reloaded.moe.layout)
    if (
        dataclasses.replace(config, dtype=dtype, fp8=False, moe=moe, vision=config.vision or reloaded.vision)
        != reloaded
    ):
        raise InputError("the model's Config was edited after it was read; give from_config the edited JSON to save it")
    return settings | ({"quantization_config": dict(layout.settings)} if layout.settings else {})


def _checked_state(network: Network) -> dict[str, Matrix]:
    """Returns the network's tensors without its adapter's, after checking that loading would accept them."""
    adapter_ids = {
        id(tensor) for module in network.modules() if isinstance(module, Term) for tensor in module.parameters()
    }
    quantized = quantized_weights(network)
    left_out = adapter_ids | {id(part) for weight in quantized.values() for part in tensors_of(weight)[1:]}
    by_values = {id(weight.values): weight for weight in quantized.values()}
    tensors = network.state_dict(keep_vars=True).items()
    state = {name: by_values.get(id(x), x.detach()) for name, x in tensors if id(x) not in left_out}
    with torch.device("meta"):
        expected = type(network)(network.config, "auto").state_dict()
    advice = "put back the module that was added, replaced or removed"
    for name, tensor in state.items():
        if name not in expected:
            raise InputError(f"{name} has no place in a checkpoint; {advice}")
        if tensor.shape != expected[name].shape:
            raise InputError(
                f"{name} is {list(tensor.shape)}, and the config says {list(expected[name].shape)}; {advice}"
            )
    optional = (EMBEDDING, HEAD)  # A checkpoint without them still gives hidden states.
    if missing := [name for name in expected if name not in state and bare(name) not in optional]:
        raise InputError(f"the model no longer has {missing[0]}, which a checkpoint needs; {advice}")
    return state


def _published(
    network: Network, adapter: Adapter | None, layout: ExpertLayout | None, dtype: torch.dtype | None
) -> Iterator[tuple[str, Matrix]]:
    """Yields the tensors to save, on the CPU, with the adapter merged in and the experts converted to `layout`."""
    state = _checked_state(network)
    precise = {name for name, _, _, declaration in declared_weights(network) if declaration.precise}

    def value(name: str) -> Any:
        if isinstance(weight := state[name], Quantized):
            return weight.to("cpu")
        merged = weight if adapter is None else adapter.merged(name, weight)
        keeps_dtype = weight.dim() == 1 and name in precise
        original = adapter.originals.get(name, weight) if adapter else weight
        present_dtype = original.dtype if isinstance(original, Tensor) else weight.dtype
        return merged.to("cpu", present_dtype if keeps_dtype else dtype or present_dtype)

    moe = network.config.moe
    for name in state:
        block, marker, rest = name.partition(".experts.")
        if not marker or not moe or moe.layout == layout:
            yield name, value(name)
        elif rest == "gate_proj":
            fused = torch.cat([value(block + marker + part) for part in STACKS["gate_up_proj"]], dim=1)
            yield from _stack_in_layout(block + marker, "gate_up_proj", fused, layout)
        elif rest in STACKS:
            yield from _stack_in_layout(
                block + marker, rest, value(name).mT if moe.layout == "transposed" else value(name), layout
            )
        elif rest in ("0.gate_proj.weight", "0.down_proj.weight"):
            stack = "down_proj" if "down" in rest else "gate_up_proj"
            by_expert = (
                [f"{block}{marker}{i}.{part}.weight" for part in STACKS[stack]] for i in range(moe.num_experts)
            )
            yield from _stack_in_layout(
                block + marker, stack, torch.stack([torch.cat([*map(value, names)]) for names in by_expert]), layout
            )


def _stack_in_layout(
    prefix: str, stack: str, fused: Tensor, layout: ExpertLayout | None
) -> Iterator[tuple[str, Tensor]]:
    if layout != "separate":
        yield prefix + stack, fused.mT if layout == "transposed" else fused
        return
    for index, expert in enumerate(fused):
        for part, rows in zip(STACKS[stack], expert.chunk(len(STACKS[stack])), strict=True):
            yield f"{prefix}{index}.{part}.weight", rows.clone()


def _shards(tensors: Iterator[tuple[str, Tensor]], most_bytes: int) -> Iterator[tuple[dict[str, Tensor], bool]]:
    """Yields the tensors in shards of up to `most_bytes`, each with whether it is the last.

    A tensor that shares memory with another in its shard is copied, because safetensors refuses shared tensors.
    """
    shard = dict[str, Tensor]()
    size = 0
    addresses = set[int]()
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > most_bytes:
            yield shard, False
            shard = {}
            size = 0
            addresses = set()
        shard[name] = (tensor.clone() if tensor.data_ptr() in addresses else tensor).contiguous()
        addresses.add(shard[name].data_ptr())
        size += tensor.nbytes
    yield shard, True

"""`load`. Whatever can be checked is checked before weights are fetched or touched."""

import importlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from zoo.checkpoint.assign import Slot, match
from zoo.checkpoint.experts import settle_layout
from zoo.checkpoint.input_files import read_files, sound_input_files
from zoo.checkpoint.origin import KeptTensor, Origin, set_aside
from zoo.checkpoint.overlay import overlaid
from zoo.checkpoint.selection import EMBEDDING, drop_later_blocks, select, settle_head, settle_tower
from zoo.checkpoint.tensors import StoredTensor, read_tensors
from zoo.engine.limits import require_a_short_exchange
from zoo.errors import InputError, UnsupportedError
from zoo.fields import has_tokenizer
from zoo.hub.locate import Source, folder_of, lasting_name, locate
from zoo.kernels.quantized import Quantized
from zoo.kernels.table import KernelChoice
from zoo.loading import adapters, quantization
from zoo.loading.draft_head import HeadLoader
from zoo.loading.options import Setup, read_config
from zoo.loading.sharded import shard
from zoo.memory.mapped import MappedFiles
from zoo.memory.room import UNLIMITED
from zoo.memory.streaming import Streamer, streams
from zoo.model import Model
from zoo.models.config import Config
from zoo.models.layers.decoder import Network
from zoo.models.layers.weights import SCALES
from zoo.parallel.mesh import Ranks
from zoo.peft_format.tables import settle_tables


@torch.inference_mode(False)
def load(
    source: Source,
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
    kernels: KernelChoice = "auto",
    vision: bool = True,
    num_layers: int | None = None,
    max_pixels: int | None = None,
    max_memory: int | str | None = None,
    cache_memory: int | str | None = None,
    cache_dtype: torch.dtype | str | None = None,
    prefix_memory: int | str | None = None,
    quantize: str | None = None,
    adapter: Source | None = None,
    config: Config | Mapping[str, Any] | Source | None = None,
    key_prefix: str | None = None,
    revision: str | None = None,
    mesh: DeviceMesh | None = None,
) -> Model:
    """Load a model by short name, hub id, folder or safetensors file, frozen and in eval mode.

    device: a GPU if there is one, else the CPU.
    dtype: sets weights and activations. By default a CPU maps the weights as stored and computes in fp32, and a GPU
        uses the checkpoint's dtype.
    kernels: "auto", "triton", "cpu", "reference", or a mapping from op name (and "default") to one of those or to
        your own function.
    vision: False leaves out the vision tower.
    num_layers: keeps the first blocks, and the final norm.
    max_pixels: images and video frames are scaled down to at most this many pixels.
    max_memory: the limit ("4GB") on the process's resident size, or on a GPU's memory. Weights stream from their files.
    cache_memory, cache_dtype: the limit and dtype of stored keys and values.
    prefix_memory: the limit on what generation keeps for later prompts that begin alike: 1GB, or 0 for none.
    quantize: "int8" or "int4" narrows the weights as they load.
    adapter: a LoRA in peft's format, as a folder or a hub id. One that is given as `source` finds its base.
    config: takes the place of the checkpoint's config.json; anything that `from_config` takes.
    key_prefix: what stands before `layers.0` in the names of the decoder to take, if the checkpoint has several.
    revision: a branch, tag or commit on the hub.
    mesh: a `DeviceMesh` of one dimension, among whose ranks the blocks are divided. They all make the same calls.
    """
    setup = Setup.of(
        device, dtype, kernels, vision, num_layers, max_pixels, max_memory, cache_memory, cache_dtype, quantize,
        prefix_memory, mesh,
    )  # fmt: skip
    if not isinstance(key_prefix, (str, type(None))):
        raise InputError(f'key_prefix must be a string such as "model.backbone.", not {key_prefix!r}')
    given, elsewhere = (None, None) if config is None else read_config(config)
    if given:
        setup.approve(given)
    base, revision, peft = adapters.find_base(source, revision, adapter)
    if peft and mesh is not None:
        raise InputError("mesh cannot be combined with an adapter; merge and save it first")
    adapter_tensors = peft.tensors() if peft else []
    with adapters.naming_the_base(source, base):
        path = locate(base, revision, None if given else setup.approve)
    folder = folder_of(path)
    every = read_tensors(path)
    declared = given or Config.read(folder)
    tensors = select(every, key_prefix, declared, foreign=given is not None)
    stored = _settle(declared, tensors, setup)
    activations, tied = setup.activations(_stored_dtype(tensors)), stored.tie_word_embeddings
    stored, tables = settle_tables(peft, adapter_tensors, stored, tensors) if peft else (stored, {})
    network = setup.skeleton(stored)
    turned = bool(stored.moe and stored.moe.layout == "transposed" and setup.quantize)
    every_slot, files = match(network, tensors, turned), MappedFiles(tensor.shard for tensor in tensors.values())
    ranks = None if mesh is None else Ranks(mesh.get_group(), setup.device, network.config)
    slots = shard(network, every_slot, files, setup, ranks) if ranks else every_slot

    streamer = None if setup.max_memory is None else _streamer(network, tensors, files, setup, activations)
    settings = elsewhere if elsewhere and not has_tokenizer(folder) else folder
    with overlaid(settings, peft.folder if peft else None) as inputs:
        engine = setup.engine(network, inputs, activations, streamer.budget if streamer else UNLIMITED, ranks)
        input_files = {} if streamer else read_files(inputs.paths)
    if streamer:
        _leave_in_files(slots, files, setup, activations)
        streamer.attach(network)
        require_a_short_exchange(network, engine.pool, streamer.budget)
    else:
        _fill(network, slots, files, setup, activations)
    as_published = num_layers is None and key_prefix is None and given is None
    origin = Origin(lasting_name(base) if as_published else None, revision, folder.resolve())
    if not streamer:  # A streamed model is never saved.
        untouched, whole = set_aside(every, tensors.values(), tower=not vision)
        origin = replace(origin, whole=whole, files=input_files, untouched=untouched)
        engine.load_head = HeadLoader.of(origin, ranks.config if ranks else network.config)
    if peft is None:
        return Model(engine, origin).eval()
    origin = replace(
        origin,
        adapter_files={} if peft.folder == folder else read_files(sound_input_files(peft.folder)),
        adapter_tables={name: KeptTensor.of(table) for name, table in tables.items()},
    )
    return Model(engine, origin, adapters.apply(peft, adapter_tensors, network, tied, setup)).eval()


def _settle(config: Config, tensors: dict[str, StoredTensor], setup: Setup) -> Config:
    """The config of what is both stored and wanted. Other tensors are dropped from `tensors`."""
    config = setup.trim(config)
    if setup.num_layers is not None:
        drop_later_blocks(tensors, setup.num_layers)
    config = settle_layout(settle_tower(settle_head(config, tensors), tensors, setup.vision), tensors)
    config = replace(config, fp8=any(tensor.format == "F8_E4M3" for tensor in tensors.values()))
    setup.approve(config)
    for tensor in tensors.values() if setup.max_memory is not None else ():
        if not tensor.aligned:
            raise UnsupportedError(
                f"{tensor.name} lies at an odd place in {tensor.shard.path.name}, so max_memory cannot use it there; "
                "save the file again with a current safetensors"
            )
    return config


def _stored_dtype(tensors: Mapping[str, StoredTensor]) -> torch.dtype:
    """Of the embedding, or else of the largest tensor that is neither codes nor scales."""
    plain = [tensor for name, tensor in tensors.items() if tensor.dtype.itemsize > 1 and not name.endswith(SCALES)]
    return (tensors.get(EMBEDDING) or max(plain, key=lambda tensor: tensor.size)).dtype


def _fill(network: Network, slots: Iterable[Slot], files: MappedFiles, setup: Setup, activations: torch.dtype) -> None:
    formats = quantization.formats(network, setup.quantize) if setup.quantize else {}
    for slot in slots:
        if format := formats.get((slot.owner, slot.attribute)):
            weight: Tensor | Quantized = quantization.narrow(
                slot.shape, slot.sources, format, setup.device, files.release
            )
        else:
            weight = slot.gather(setup.device, setup.weights(slot.stored_dtype, len(slot.shape), activations))
        slot.owner.hold(slot.attribute, weight)


def _streamer(
    network: Network, tensors: Mapping[str, StoredTensor], files: MappedFiles, setup: Setup, activations: torch.dtype
) -> Streamer:
    assert setup.max_memory is not None
    on_cpu = setup.device.type == "cpu"
    if on_cpu and {"auto", "cpu"} & set(network.kernels.choices.values()):
        importlib.import_module("zoo.kernels.cpu.launch")  # Now, so that the compiler is in what is measured.
    # The CPU kernels widen as they read, so only a narrower dtype needs a copy there.
    plain = {tensor.dtype for tensor in tensors.values() if len(tensor.shape) > 1 and tensor.dtype.itemsize > 1}
    as_stored = on_cpu and (activations == torch.float32 or plain == {activations})
    return Streamer(network, files, setup.max_memory, setup.device, None if as_stored else activations)


def _leave_in_files(slots: Iterable[Slot], files: MappedFiles, setup: Setup, activations: torch.dtype) -> None:
    """All but the small tensors, which are copied so that using them brings in none of their neighbours."""

    def copy(tensor: Tensor, dtype: torch.dtype) -> Tensor:
        result = tensor.to(setup.device, dtype, copy=True)
        files.release(tensor)
        return result

    for slot in slots:
        ((_, weight),) = slot.sources
        if isinstance(weight, Quantized):
            weight = replace(weight, scales=copy(weight.scales, weight.scales.dtype))
        elif not streams(slot.owner, slot.attribute):
            weight = copy(weight, setup.weights(weight.dtype, weight.dim(), activations))
        slot.owner.hold(slot.attribute, weight)

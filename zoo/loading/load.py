"""`load`: find, read, plan, build and fill. All that can be checked is checked before weights are fetched or read."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from zoo.checkpoint.assign import Assignment, match
from zoo.checkpoint.input_files import read_files, sound_input_files
from zoo.checkpoint.origin import KeptTensor, Origin, set_aside
from zoo.checkpoint.overlay import overlaid
from zoo.checkpoint.selection import select
from zoo.checkpoint.tensors import StoredTensor, read_tensors
from zoo.engine.limits import require_a_short_exchange
from zoo.errors import InputError
from zoo.fields import has_tokenizer
from zoo.hub.locate import Source, folder_of, lasting_name, locate
from zoo.kernels.gpu import tuning_switch
from zoo.kernels.table import KernelChoice
from zoo.loading import adapters
from zoo.loading.build import empty_network, read_inputs
from zoo.loading.draft_head import DraftHeadLoader
from zoo.loading.fill import fill_in_memory, leave_in_files, streamed_place
from zoo.loading.options import LoadOptions, read_config
from zoo.loading.plan import Plan, approve, make_plan
from zoo.loading.sharded import slices_for_rank
from zoo.memory.mapped import MappedFiles
from zoo.memory.room import UNLIMITED
from zoo.model import Model
from zoo.model.runtime import Runtime
from zoo.models.config import Config
from zoo.parallel.mesh import Ranks
from zoo.parallel.sharding import divide
from zoo.peft_format.config import PeftConfig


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
    quantize_activations: bool = False,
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
    quantize_activations: an FP8 checkpoint's projections round their inputs to float8, for a GPU's FP8 matrix units.
    """
    options = LoadOptions.parse(
        device=device, dtype=dtype, kernels=kernels, vision=vision, num_layers=num_layers, max_pixels=max_pixels,
        max_memory=max_memory, cache_memory=cache_memory, cache_dtype=cache_dtype, prefix_memory=prefix_memory,
        quantize=quantize, mesh=mesh, quantize_activations=quantize_activations,
    )  # fmt: skip
    if not isinstance(key_prefix, (str, type(None))):
        raise InputError(f'key_prefix must be a string such as "model.backbone.", not {key_prefix!r}')

    # Find the files, and download them if need be.
    found = _find(source, revision, adapter, config, options)

    # Read their headers.
    stored = read_tensors(found.path)
    selected = select(stored, key_prefix, found.config, foreign=config is not None)

    # Plan what to build.
    plan = make_plan(found.config, selected, options, found.peft, found.adapter_tensors)

    if options.device.type == "cuda" and (mesh is not None or options.memory_limit):
        tuning_switch.turn_off()  # Ranks must round alike to sample the same tokens, and timing takes memory.

    # Build the network, with no values yet, and everything around it.
    network = empty_network(plan.config, plan.activations, options)
    assignments: Iterable[Assignment] = match(network, plan.tensors, plan.transposes_experts)
    files = MappedFiles(tensor.shard for tensor in plan.tensors.values())
    ranks = None
    if mesh is not None:
        ranks = Ranks(mesh.get_group(), options.device)
        for branch in divide(network, ranks.count):
            branch.ranks = ranks
        assignments = slices_for_rank(assignments, files, ranks)
    streamed = streamed_place(network, files, plan, options)
    room = streamed.room if streamed else UNLIMITED
    with overlaid(found.input_folder, found.peft.folder if found.peft else None) as inputs:
        admission = read_inputs(plan.config, inputs, options, room, ranks)
        input_files = {} if streamed else read_files(inputs.paths)  # Only saving needs them.
    runtime = Runtime(network, admission.reader, options.cache, room, ranks)

    # Fill it.
    origin = _origin(found, plan, as_published=num_layers is None and key_prefix is None and config is None)
    if streamed:
        leave_in_files(network, assignments, streamed, plan, options)
        require_a_short_exchange(network, runtime.pool(network), room)
    else:
        fill_in_memory(assignments, files, plan, options)
        untouched, whole = set_aside(stored, plan.tensors.values(), tower=not vision)
        origin = replace(origin, whole=whole, files=input_files, untouched=untouched)
        runtime.load_draft_head = DraftHeadLoader.of(untouched, plan.config)
    lora = None
    if found.peft:
        lora = adapters.apply(found.peft, found.adapter_tensors, network, plan.base_is_tied, options, room)
    return Model(network, admission, runtime, origin, lora).eval()


@dataclass(frozen=True)
class _Found:
    base: Source  # the name of the model, also if the source was an adapter
    revision: str | None
    path: Path  # the checkpoint's folder, or its one file
    config: Config
    input_folder: Path  # with the tokenizer and its like
    peft: PeftConfig | None
    adapter_tensors: list[StoredTensor]


def _find(source: Source, revision: str | None, adapter: Source | None, config: Any, options: LoadOptions) -> _Found:
    given, config_folder = (None, None) if config is None else read_config(config)
    if given:
        approve(given, options)
    base, revision, peft = adapters.find_base(source, revision, adapter)
    if peft and options.mesh is not None:
        raise InputError("mesh cannot be combined with an adapter; merge and save it first")
    adapter_tensors = peft.tensors() if peft else []
    with adapters.naming_the_base(source, base):
        path = locate(base, revision, None if given else functools.partial(approve, options=options))
    folder = folder_of(path)
    input_folder = config_folder if config_folder and not has_tokenizer(folder) else folder
    return _Found(base, revision, path, given or Config.read(folder), input_folder, peft, adapter_tensors)


def _origin(found: _Found, plan: Plan, as_published: bool) -> Origin:
    folder = folder_of(found.path)
    adapter_folder = found.peft.folder if found.peft else folder
    return Origin(
        lasting_name(found.base) if as_published else None,
        found.revision,
        folder.resolve(),
        adapter_files={} if adapter_folder == folder else read_files(sound_input_files(adapter_folder)),
        adapter_tables={name: KeptTensor.of(table) for name, table in plan.adapter_tables.items()},
    )

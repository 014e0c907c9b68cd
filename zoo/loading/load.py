"""`load`: find, read, plan, build and fill. All that can be checked is checked before weights are fetched or read."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from zoo.checkpoint.assign import match
from zoo.checkpoint.input_files import read_files, sound_input_files
from zoo.checkpoint.origin import KeptTensor, Origin, set_aside
from zoo.checkpoint.scratch import Scratch, cache_folder
from zoo.checkpoint.selection import HEAD, select
from zoo.engine.limits import require_a_short_exchange
from zoo.errors import InputError
from zoo.hub.locate import Source, folder_of, lasting_name
from zoo.kernels.gpu import tuning_switch
from zoo.kernels.table import KernelChoice
from zoo.loading import adapters
from zoo.loading.build import empty_network, read_inputs
from zoo.loading.calibration import read_passages
from zoo.loading.classifier import is_only_a_decoder
from zoo.loading.draft_head import DraftHeadLoader
from zoo.loading.fill import fill, stream_from, streamed_place
from zoo.loading.find import Found, find
from zoo.loading.options import LoadOptions
from zoo.loading.plan import Plan, make_plan, with_harmless_rounding
from zoo.loading.recipes import choose_formats
from zoo.loading.sharded import slices_for_rank
from zoo.memory.mapped import MappedFiles
from zoo.memory.room import UNLIMITED
from zoo.model import Model
from zoo.model.runtime import Runtime
from zoo.models.config import Config
from zoo.parallel.mesh import Ranks
from zoo.parallel.sharding import divide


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
    quantize_activations: bool | None = None,
    quantize_vision: str | None = None,
    calibration: str | None = None,
    experts_device: torch.device | str | None = None,
    mmproj: Source | None = None,
    num_labels: int | None = None,
    max_num_seqs: int | None = None,
) -> Model:
    """Load a model by short name, hub id, folder, safetensors or GGUF file, frozen and in eval mode.

    A GGUF file on the hub is named by its variant: "owner/repo:Q4_K_M".

    device: a GPU if there is one, else the CPU.
    dtype: sets weights and activations. By default a CPU maps the weights as stored and computes in fp32, and a GPU
        uses the checkpoint's dtype.
    kernels: "auto", "triton", "cpu", "reference", or a mapping from op name (and "default") to one of those or to
        your own function.
    vision: False leaves out the vision tower.
    num_layers: keeps the first blocks, and the final norm.
    num_labels: makes it a sequence classifier, with a random head unless the checkpoint has one of this size.
    max_pixels: images and video frames are scaled down to at most this many pixels.
    max_memory: the limit ("4GB") on the process's resident size, or on a GPU's memory. Weights stream from their files.
    cache_memory, cache_dtype: the limit and dtype of stored keys and values. The dtype may be "int8".
    prefix_memory: the limit on what generation keeps for later prompts that begin alike: 1GB, or 0 for none.
    max_num_seqs: how many requests are generated at a time; 32 by default.
    quantize: "int8" or "int4" narrows the weights as they load. "int4_plain" is less exact, and has a single format.
    quantize_vision: the same for the vision tower.
    calibration: text like that which the model will meet, on which "int4" is made more exact.
    experts_device: "cpu" keeps routed experts in the host's memory, and runs them there.
    mmproj: the GGUF file with the vision tower, if it is not the one beside the model's.
    adapter: a LoRA in peft's format, as a folder or a hub id. One that is given as `source` finds its base.
    config: takes the place of the checkpoint's config.json; anything that `from_config` takes.
    key_prefix: what stands before `layers.0` in the names of the decoder to take, if the checkpoint has several.
    revision: a branch, tag or commit on the hub.
    mesh: a `DeviceMesh` of one dimension, among whose ranks the blocks are divided. They all make the same calls.
    quantize_activations: whether quantised weights meet inputs rounded to 8 bits, which is faster. By default a CPU
        does that for weights of up to 5 bits, and for those of 6 in a model that mostly has fewer. True adds all its
        integers, and FP8 on a GPU's FP8 matrix units.
    """
    options = LoadOptions.parse(
        device=device, dtype=dtype, kernels=kernels, vision=vision, num_layers=num_layers, max_pixels=max_pixels,
        max_memory=max_memory, cache_memory=cache_memory, cache_dtype=cache_dtype, prefix_memory=prefix_memory,
        quantize=quantize, mesh=mesh, quantize_activations=quantize_activations, quantize_vision=quantize_vision,
        calibration=calibration, experts_device=experts_device, num_labels=num_labels, max_num_seqs=max_num_seqs,
    )  # fmt: skip
    if not isinstance(key_prefix, (str, type(None))):
        raise InputError(f'key_prefix must be a string such as "model.backbone.", not {key_prefix!r}')

    # Find the files, and download them if need be.
    found = find(source, revision, adapter, config, mmproj, options)
    return load_found(found, options, key_prefix, Scratch(cache_folder()) if options.memory_limit else None)


@torch.inference_mode(False)
def load_found(found: Found, options: LoadOptions, key_prefix: str | None, scratch: Scratch | None) -> Model:
    """The rest of `load`. Weights that have to be converted go to `scratch`, if there is one."""
    # Read the files' headers.
    stored = found.tensors()
    selected = select(stored, key_prefix, found.config, foreign=found.has_foreign_config)
    wants_labels = options.num_labels or (found.peft and found.peft.classifies)
    if not wants_labels and is_only_a_decoder(found.config, selected, key_prefix):
        found = replace(found, config=found.config.without_labels())
        selected = select(stored, key_prefix, found.config, foreign=found.has_foreign_config)

    # Plan what to build.
    plan = make_plan(found.config, selected, options, found.peft, found.adapter_tensors)
    options = with_harmless_rounding(options, found.config, selected)

    if options.device.type == "cuda" and (options.mesh is not None or options.memory_limit):
        tuning_switch.turn_off()  # Ranks must round alike to sample the same tokens, and timing takes memory.

    # Build the network, with no values yet, and everything around it.
    network = empty_network(plan.config, plan.activations, options)
    assignments = match(network, plan.tensors, plan.transposes_experts)
    formats = choose_formats(network, options.quantize, options.quantize_vision)
    files = scratch.files if scratch else MappedFiles()
    files.add(file for tensor in plan.tensors.values() for file in tensor.files)
    ranks = None
    if options.mesh is not None:
        ranks = Ranks(options.mesh.get_group(), options.device)
        for branch in divide(network, ranks.count):
            branch.ranks = ranks
        assignments = slices_for_rank(assignments, ranks)
    streamed = streamed_place(network, files, plan, options)
    room = streamed.room if streamed else UNLIMITED
    with found.input_files(has_new_head=plan.config.classifier != found.config.classifier) as inputs:
        admission = read_inputs(plan.config, inputs, options, room, ranks)
        input_files = {} if streamed else read_files(inputs.paths)  # Only saving needs them.
    runtime = Runtime(network, admission.reader, options.cache, room, ranks)
    text = options.calibration
    passages = [] if text is None else read_passages(text, admission.reader.vocabulary, network)

    # Fill it.
    fill(network, assignments, formats, plan, options, scratch, passages)
    as_published = options.num_layers is None and key_prefix is None and not found.has_foreign_config
    origin = _origin(found, plan, as_published)
    if streamed:
        stream_from(streamed, network)
        require_a_short_exchange(network, runtime.pool(network), room)
    else:
        untouched, whole = set_aside(stored, plan.tensors.values(), tower=not options.vision)
        whole &= not (plan.config.classifier and HEAD in selected)
        origin = replace(
            origin, whole=whole, is_other_copy=bool(formats or found.gguf), files=input_files, untouched=untouched
        )
        runtime.load_draft_head = DraftHeadLoader.of(untouched, plan.config, options.experts_on_host)
    lora = None
    if found.peft:
        lora = adapters.apply(found.peft, found.adapter_tensors, network, plan.base_is_tied, options, room)
    return Model(network, admission, runtime, origin, lora).eval()


def _origin(found: Found, plan: Plan, as_published: bool) -> Origin:
    folder = folder_of(found.path)
    adapter_folder = found.peft.folder if found.peft else folder
    return Origin(
        lasting_name(found.base) if as_published else None,
        found.revision,
        folder.resolve(),
        adapter_files={} if adapter_folder == folder else read_files(sound_input_files(adapter_folder)),
        adapter_tables={name: KeptTensor.of(table) for name, table in plan.adapter_tables.items()},
    )

"""Giving each weight of a network its values, its format and its place."""

import importlib
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from zoo.checkpoint.assign import Assignment
from zoo.errors import UnsupportedError
from zoo.kernels.quantized import Matrix, Quantized
from zoo.loading.options import LoadOptions
from zoo.loading.plan import Plan, weight_dtype
from zoo.loading.quantization import format_for, quantize_in_chunks
from zoo.memory.mapped import MappedFiles
from zoo.memory.streaming import StreamedFiles
from zoo.models.layers.weights import Adaptable, set_weight
from zoo.models.network import Network


def fill_in_memory(assignments: Iterable[Assignment], files: MappedFiles, plan: Plan, options: LoadOptions) -> None:
    for assignment in assignments:
        weight: Matrix
        if format := format_for(assignment.declaration, options.quantize):
            weight = quantize_in_chunks(assignment, format, options.device, files.release)
        else:
            dtype = weight_dtype(assignment.stored_dtype, len(assignment.shape), plan.activations, options)
            weight = assignment.gather(options.device, dtype)
        set_weight(assignment.owner, assignment.attribute, weight)


def streamed_place(network: Network, files: MappedFiles, plan: Plan, options: LoadOptions) -> StreamedFiles | None:
    """The place of the large weights if there is a limit on memory, and otherwise None."""
    if options.memory_limit is None:
        return None
    for tensor in plan.tensors.values():
        if not tensor.aligned:
            raise UnsupportedError(
                f"{tensor.name} lies at an odd place in {tensor.shard.path.name}, so it cannot be streamed from there; "
                "save the file again with a current safetensors"
            )
    on_cpu = options.device.type == "cpu"
    if on_cpu and {"auto", "cpu"} & set(network.kernels.choices.values()):
        importlib.import_module("zoo.kernels.cpu.launch")  # Now, so that the compiler is in what is measured.
    # The CPU kernels widen as they read, so only a narrower dtype needs a copy there.
    dtypes = {tensor.dtype for tensor in plan.tensors.values() if len(tensor.shape) > 1 and not tensor.holds_codes}
    as_stored = on_cpu and (plan.activations == torch.float32 or dtypes == {plan.activations})
    cast_to = None if as_stored else plan.activations
    return StreamedFiles(files, options.memory_limit, network.kernels, options.device, cast_to)


def leave_in_files(
    network: Network, assignments: Iterable[Assignment], place: StreamedFiles, plan: Plan, options: LoadOptions
) -> None:
    """Matrices stay mapped. Scales and small weights are copied, so that using them brings in no neighbouring pages."""

    def copy(tensor: Tensor, dtype: torch.dtype) -> Tensor:
        result = tensor.to(options.device, dtype, copy=True)
        place.files.release(tensor)
        return result

    for assignment in assignments:
        weight = assignment.sources[0].matrix
        if isinstance(weight, Quantized):
            weight = replace(weight, scales=copy(weight.scales, weight.scales.dtype))
        elif assignment.declaration.role is None:
            weight = copy(weight, weight_dtype(weight.dtype, weight.dim(), plan.activations, options))
        set_weight(assignment.owner, assignment.attribute, weight)
    for module in network.modules():
        if isinstance(module, Adaptable):
            module.place = place
    place.read_ahead_through(network.decoder.layers)
    if network.tower:
        place.read_ahead_through(network.tower.blocks)

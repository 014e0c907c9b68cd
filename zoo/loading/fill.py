"""Giving each weight of a network its values, its format and its place."""

import importlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from zoo.checkpoint.assignment import Assignment, Destination
from zoo.checkpoint.scratch import Scratch
from zoo.checkpoint.tensors import StoredTensor
from zoo.errors import UnsupportedError
from zoo.kernels.quantized import Matrix, Quantized
from zoo.loading.calibration import calibrate
from zoo.loading.options import LoadOptions
from zoo.loading.plan import Plan, weight_dtype
from zoo.loading.quantization import Quantizer
from zoo.memory.mapped import MappedFiles, trim_heap
from zoo.memory.streaming import StreamedFiles
from zoo.models.layers.experts import Experts, OnHost
from zoo.models.layers.weights import Adaptable, Role, set_weight
from zoo.models.network import Network

_HOST = Destination(torch.device("cpu"))


def fill(
    network: Network, assignments: Sequence[Assignment], formats: Mapping[str, str], plan: Plan, options: LoadOptions,
    scratch: Scratch | None, passages: Sequence[Sequence[int]],
) -> None:  # fmt: skip
    """Weights that are named in `formats` are quantised, and calibrated if there are `passages`.

    With `scratch`, what has to be assembled goes there. Under a limit on memory, all matrices stay in files.
    """
    on_device = Destination(options.device)

    def destination_of(assignment: Assignment) -> Destination:
        is_on_host = options.experts_on_host and assignment.declaration.role == Role.EXPERTS
        return scratch or (_HOST if is_on_host else on_device)

    def read_plain(assignment: Assignment, destination: Destination) -> Matrix:
        on = replace(options, device=destination.device)
        return assignment.gather(
            destination, weight_dtype(assignment.stored_dtype, len(assignment.shape), plan.activations, on)
        )

    for assignment in assignments:
        if assignment.name in formats:
            continue
        if scratch and options.memory_limit:
            weight = _left_in_files(assignment, scratch, plan, options)
        else:
            weight = read_plain(assignment, destination_of(assignment))
        set_weight(assignment.owner, assignment.attribute, weight)
    if options.experts_on_host:
        place_experts_on_host(network)

    quantized = [assignment for assignment in assignments if assignment.name in formats]
    if quantized:
        quantizer, in_blocks = Quantizer(network, formats), set(network.decoder.layers.modules() if passages else ())
        for assignment in quantized:
            if assignment.owner not in in_blocks:
                weight = quantizer.quantize(assignment, destination_of(assignment))
                set_weight(assignment.owner, assignment.attribute, weight)
    if quantized and passages:
        with torch.no_grad():
            calibrate(
                network, passages, quantized, quantizer, destination_of,
                lambda assignment: read_plain(assignment, _HOST if scratch else destination_of(assignment)),
            )  # fmt: skip
    if quantized or any(assignment.is_assembled for assignment in assignments):
        trim_heap()


def place_experts_on_host(root: torch.nn.Module) -> None:
    for module in root.modules():
        if isinstance(module, Experts):
            module.place = OnHost()


def streamed_place(network: Network, files: MappedFiles, plan: Plan, options: LoadOptions) -> StreamedFiles | None:
    """The place of the large weights if there is a limit on memory, and otherwise None."""
    if options.memory_limit is None:
        return None
    for tensor in plan.tensors.values():
        if isinstance(tensor, StoredTensor) and not tensor.aligned:
            raise UnsupportedError(
                f"{tensor.name} lies at an odd place in {tensor.shard.path.name}, so it cannot be streamed from there; "
                "save the file again with a current safetensors"
            )
    on_cpu = options.device.type == "cpu"
    if on_cpu and {"auto", "cpu"} & set(network.kernels.choices.values()):
        importlib.import_module("zoo.kernels.cpu.launch")  # Now, so that the compiler is in what is measured.
    # The CPU kernels widen as they read, so only a narrower dtype needs a copy there.
    dtypes = {tensor.dtype for tensor in plan.tensors.values() if len(tensor.shape) > 1 and not tensor.quantization}
    as_stored = on_cpu and (plan.activations == torch.float32 or dtypes <= {plan.activations})
    cast_to = None if as_stored else plan.activations
    return StreamedFiles(files, options.memory_limit, network.kernels, options.device, cast_to)


def _left_in_files(assignment: Assignment, scratch: Scratch, plan: Plan, options: LoadOptions) -> Matrix:
    """Matrices stay mapped. Small tensors are copied, so that using them brings in no neighbouring pages."""

    def copy(tensor: Tensor, dtype: torch.dtype) -> Tensor:
        result = tensor.to(options.device, dtype, copy=True)
        scratch.files.release(tensor)
        return result

    weight = assignment.gather(scratch, assignment.stored_dtype)
    if isinstance(weight, Quantized):
        has_few_scales = weight.block[0] > 1
        scales = copy(weight.scales, weight.scales.dtype) if has_few_scales else scratch.keep(weight.scales)
        columns = None if weight.columns is None else copy(weight.columns, torch.int64)
        return replace(weight, values=scratch.keep(weight.values), scales=scales, columns=columns)
    if assignment.declaration.role is None:
        return copy(weight, weight_dtype(weight.dtype, weight.dim(), plan.activations, options))
    return scratch.keep(weight)


def stream_from(place: StreamedFiles, network: Network) -> None:
    for module in network.modules():
        if isinstance(module, Adaptable):
            module.place = place
    place.read_ahead_through(network.decoder.layers)
    if network.tower:
        place.read_ahead_through(network.tower.blocks)

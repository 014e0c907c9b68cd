"""Saving parameters that are sharded by a mesh or by FSDP2, by gathering them on rank 0."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from zoo.errors import StorageError
from zoo.models.network import Network
from zoo.parallel.mesh import Ranks
from zoo.parallel.sharding import Cut, cut_of
from zoo.saving.edits import refuse_attachments


def write_whole(
    root: nn.Module, network: Network, ranks: Ranks | None,
    wanted: Callable[[], Iterable[Tensor]], write: Callable[[], None],
) -> None:  # fmt: skip
    """Gathers the `wanted` parameters into rank 0's host memory, and runs `write` there. Every rank must call it."""
    # FSDP2's modules are recognised by their `reshard` method, because FSDP2 is slow to import.
    fsdp_modules = [module for module in root.modules() if hasattr(type(module), "reshard")]
    for module in fsdp_modules:
        module.reshard()  # type: ignore[operator]
    refuse_attachments(root, network)
    if not (ranks or fsdp_modules):
        return write()
    group = ranks.group if ranks else None
    wanted_ids = set(map(id, wanted()))
    is_rank_zero = dist.get_rank(group) == 0
    failure = list[Any]([None])
    with contextlib.ExitStack() as restoring, torch.no_grad():
        for module in network.modules():
            parameters: Any = module._parameters
            for name, parameter in list(parameters.items()):
                if id(parameter) not in wanted_ids:
                    continue
                whole = parameter.full_tensor() if hasattr(parameter, "full_tensor") else parameter
                if ranks:
                    whole = _joined(whole, cut_of(module, name, ranks.count), ranks)
                if is_rank_zero:
                    restoring.callback(parameters.__setitem__, name, parameter)
                    parameters[name] = nn.Parameter(whole.cpu(), requires_grad=False)
        try:
            if is_rank_zero:
                write()
        except Exception as error:
            failure[0] = str(error)
            raise
        finally:
            dist.broadcast_object_list(failure, group=group, group_src=0)
    if failure[0] is not None:
        raise StorageError(f"the first rank could not save: {failure[0]}")
    return None


def _joined(part: Tensor, cut: Cut, ranks: Ranks) -> Tensor:
    if cut.parts == 1:
        return part
    by_rank = [torch.empty_like(part) for _ in range(ranks.count)]
    dist.all_gather(by_rank, part.contiguous(), ranks.group)
    return cut.join(by_rank[:: ranks.count // cut.parts])

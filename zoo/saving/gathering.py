"""Saving parameters that are divided among processes, by a mesh or by FSDP2: one process gets them whole."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from zoo.errors import StorageError
from zoo.models.layers.decoder import Network
from zoo.parallel.mesh import Ranks
from zoo.saving.edits import refuse_attachments


def write_whole(
    root: nn.Module, network: Network, ranks: Ranks | None,
    wanted: Callable[[], Iterable[Tensor]], write: Callable[[], None],
) -> None:  # fmt: skip
    """Every process calls this. The first runs `write`, with the `wanted` parameters whole in its host memory."""
    wrapped = [module for module in root.modules() if hasattr(type(module), "reshard")]  # FSDP2 is slow to import.
    for module in wrapped:
        module.reshard()  # type: ignore[operator]
    refuse_attachments(root, network)
    if not (ranks or wrapped):
        return write()
    group, chosen = ranks.group if ranks else None, set(map(id, wanted()))
    first, failure = dist.get_rank(group) == 0, list[Any]([None])
    with contextlib.ExitStack() as restoring, torch.no_grad():
        blocks = set(network.decoder.layers.modules())
        for path, module in network.named_modules():
            held: Any = module._parameters
            for name, own in [(name, own) for name, own in held.items() if id(own) in chosen]:
                whole = own.full_tensor() if hasattr(own, "full_tensor") else own
                whole = _joined(whole, f"{path}.{name}", ranks) if ranks and module in blocks else whole
                if first:
                    restoring.callback(held.__setitem__, name, own)
                    held[name] = nn.Parameter(whole.cpu(), requires_grad=False)
        if ranks:
            restoring.callback(setattr, network, "config", network.config)
            network.config = ranks.config
        try:
            if first:
                write()
        except Exception as error:
            failure[0] = str(error)
            raise
        finally:
            dist.broadcast_object_list(failure, group=group, group_src=0)
    if failure[0] is not None:
        raise StorageError(f"the first rank could not save: {failure[0]}")
    return None


def _joined(part: Tensor, name: str, ranks: Ranks) -> Tensor:
    cut, _ = ranks.cut(name)
    if cut.parts == 1:
        return part
    every = [torch.empty_like(part) for _ in range(ranks.count)]
    dist.all_gather(every, part.contiguous(), ranks.group)
    return cut.join(every[:: ranks.count // cut.parts])

"""What the ranks of a mesh say to each other. All of them run the same calls, and get the same results.

A branch of a block (attention, the delta rule or the feed-forward half) reads the whole residual stream, and gives this
rank's term of its output. So the forward pass sums that output over the ranks, and the backward pass sums the gradients
of whatever more than one rank read: the input, and the parameters that were not divided.
"""

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from zoo.errors import InputError
from zoo.kernels.cpu.tape import on_host
from zoo.models.config import Config
from zoo.models.layers.decoder import Network
from zoo.parallel.sharding import Cut, cut_of

_BRANCHES = ("self_attn", "linear_attn", "mlp")


def check_mesh(mesh: Any) -> None:
    if not (dist.is_available() and isinstance(mesh, dist.DeviceMesh)):
        raise InputError(f'mesh must be a DeviceMesh, as from init_device_mesh("cuda", (ranks,)), not {mesh!r:.60}')
    if mesh.ndim != 1:
        raise InputError(f'mesh must have one dimension, not {mesh.ndim}; name the one to use, as in mesh["tp"]')
    if mesh.get_coordinate() is None:
        raise InputError(f"rank {dist.get_rank()} is not in the mesh; load the model only on the ranks that are")


def refuse_under_fsdp(network: Network, action: str, cure: str) -> None:
    """FSDP2 has the parameters whole only during a call of the model, and puts its own back at each."""
    if any(vars(module).get("_is_fsdp_managed_module") for module in (network, *network.decoder.layers)):
        raise InputError(f"{action} cannot be used under FSDP2; {cure}")


@dataclass(frozen=True)
class Ranks:
    group: Any
    device: torch.device
    config: Config  # of the whole model

    @property
    def count(self) -> int:
        return self.group.size()

    def cut(self, name: str) -> tuple[Cut, int]:
        """Of a block's parameter, with the part that this rank has."""
        cut = cut_of(name, self.config, self.count)
        return cut, cut.part_of(self.group.rank(), self.count)

    def connect(self, layers: nn.ModuleList) -> None:
        """Make narrowed blocks give the results of whole ones."""
        for layer in layers:
            for name in layer._modules.keys() & _BRANCHES:
                branch: Any = layer.get_submodule(name)
                branch.__class__, branch.ranks = _summed(branch.__class__), self

    def agree(self, *inputs: object) -> int:
        """Raises unless every rank was given the same. Returns a random number that they all share."""
        digest = int.from_bytes(hashlib.sha256(repr(_summary(inputs)).encode()).digest()[:7])
        own = torch.tensor([digest, int(torch.randint(2**56, (), device="cpu"))], device=self.device)
        every = [torch.empty_like(own) for _ in range(self.count)]
        dist.all_gather(every, own, self.group)
        digests, numbers = torch.stack(every).T.tolist()
        if len(set(digests)) > 1:
            raise InputError(
                "the ranks of a mesh must make the same calls with the same inputs and hooks; these differ"
            )
        return numbers[0]

    def __reduce__(self) -> Any:
        raise InputError("a model on a mesh cannot be copied or pickled; load it again, or save it")


def _summary(value: Any) -> object:
    """Integers in full. Of pixels and embeddings, the sum of each row's bytes, which is exact on any device."""
    if isinstance(value, Tensor) and value.numel() and (value.is_floating_point() or value.dtype == torch.uint8):
        rows = torch.atleast_1d(value.detach()).contiguous().view(torch.uint8)
        return value.shape, [part.sum(-1).tolist() for part in rows.reshape(-1, rows.shape[-1]).split(1024)]
    if isinstance(value, Tensor):
        return value.tolist()
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        value = list(value.items())
    if isinstance(value, (list, tuple)):
        return list(map(_summary, value))
    return value if isinstance(value, (int, float, str)) else None


@on_host
def _total(term: Tensor, group: Any) -> Tensor:
    total = term.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


class _SumOutput(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, term: Tensor, group: Any) -> Tensor:
        return _total(term, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad, None


class _SumGradient(torch.autograd.Function):
    """Over the ranks that hold the same one of `parts`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any, part: int, parts: int) -> Tensor:
        ctx.place = group, part, parts
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        group, part, parts = ctx.place
        every = grad.new_zeros(parts, *grad.shape)
        every[part] = grad
        dist.all_reduce(every, group=group)
        return every[part], None, None, None


class _Summed(nn.Module):
    """Stands before a branch's own class, so its parameters keep their names."""

    ranks: Ranks

    def forward(self, x: Tensor, *args: Any, residual: Tensor | None = None) -> Tensor:
        group = self.ranks.group
        if torch.is_grad_enabled():
            with self._summing_gradients():
                total = _SumOutput.apply(super().forward(_SumGradient.apply(x, group, 0, 1), *args), group)
        else:
            total = _total(super().forward(x, *args), group)
        return total if residual is None else residual + total

    @contextlib.contextmanager
    def _summing_gradients(self) -> Iterator[None]:
        """Only for uses within the branch: the balance loss reads the router too, and its gradient is whole."""
        with contextlib.ExitStack() as restoring:
            for name, parameter in [(name, own) for name, own in self.named_parameters() if own.requires_grad]:
                cut, part = self.ranks.cut(name)
                if cut.parts < self.ranks.count:
                    path, _, attribute = name.rpartition(".")
                    held: Any = self.get_submodule(path)._parameters
                    restoring.callback(held.__setitem__, attribute, parameter)
                    held[attribute] = _SumGradient.apply(parameter, self.ranks.group, part, cut.parts)
            yield


@functools.cache
def _summed(branch: type) -> type:
    return type(f"Summed{branch.__name__}", (_Summed, branch), {})

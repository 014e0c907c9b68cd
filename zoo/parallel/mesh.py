"""What the ranks of a mesh say to each other. All of them run the same calls, and get the same results.

A branch of a block (attention, the delta rule or the feed-forward half) reads the whole residual stream, and gives this
rank's term of its output. So the forward pass sums that output over the ranks, and the backward pass sums the gradients
of whatever more than one rank read: the input, and the parameters that were not divided.
"""

import contextlib
import dataclasses
import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from zoo.errors import InputError
from zoo.kernels.cpu.recording import on_host
from zoo.models.layers.branch import Branch
from zoo.models.network import Network
from zoo.models.revision import is_under_fsdp
from zoo.parallel.sharding import cut_of


def check_mesh(mesh: Any) -> None:
    if not (dist.is_available() and isinstance(mesh, dist.DeviceMesh)):
        raise InputError(f'mesh must be a DeviceMesh, as from init_device_mesh("cuda", (ranks,)), not {mesh!r:.60}')
    if mesh.ndim != 1:
        raise InputError(f'mesh must have one dimension, not {mesh.ndim}; name the one to use, as in mesh["tp"]')
    if mesh.get_coordinate() is None:
        raise InputError(f"rank {dist.get_rank()} is not in the mesh; load the model only on the ranks that are")


def refuse_under_fsdp(network: Network, action: str, cure: str) -> None:
    """Raise under FSDP2, which has the parameters whole only during a call, and puts its own back at each."""
    if any(map(is_under_fsdp, (network, *network.decoder.layers))):
        raise InputError(f"{action} cannot be used under FSDP2; {cure}")


@dataclass(frozen=True)
class Ranks:
    group: Any
    device: torch.device

    @property
    def count(self) -> int:
        return self.group.size()

    @property
    def rank(self) -> int:
        return self.group.rank()

    def sum_terms(self, branch: Branch, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """The whole output of a divided branch."""
        if not torch.is_grad_enabled():
            return _total(branch.compute(x, *args, **kwargs), self.group)
        with self._summing_gradients(branch):
            term = branch.compute(_SumGradient.apply(x, self.group, 0, 1), *args, **kwargs)
        return _SumOutput.apply(term, self.group)

    @contextlib.contextmanager
    def _summing_gradients(self, branch: Branch) -> Iterator[None]:
        """Within `with`, the branch reads each parameter that several ranks hold through a sum of their gradients.

        A hook on the parameter would not do: the balance loss reads the router too, and its gradient is whole already.
        """
        with contextlib.ExitStack() as restoring:
            for module in branch.modules():
                parameters: Any = module._parameters
                for name, parameter in list(module.named_parameters(recurse=False)):
                    cut = cut_of(module, name, self.count)
                    if parameter.requires_grad and cut.parts < self.count:
                        restoring.callback(parameters.__setitem__, name, parameter)
                        parameters[name] = _SumGradient.apply(parameter, self.group, cut.part_of(self.rank), cut.parts)
            yield

    def agree(self, *inputs: object) -> int:
        """Raises unless every rank was given the same. Returns a random number that they all share."""
        digest = int.from_bytes(hashlib.sha256(repr(_summary(inputs)).encode()).digest()[:7])
        local = torch.tensor([digest, int(torch.randint(2**56, (), device="cpu"))], device=self.device)
        by_rank = [torch.empty_like(local) for _ in range(self.count)]
        dist.all_gather(by_rank, local, self.group)
        digests, numbers = torch.stack(by_rank).T.tolist()
        if len(set(digests)) > 1:
            raise InputError(
                "the ranks of a mesh must make the same calls with the same inputs and hooks; these differ"
            )
        return numbers[0]

    def __reduce__(self) -> Any:
        raise InputError("a model on a mesh cannot be copied or pickled; load it again, or save it")


def _summary(value: Any) -> object:
    """A value to compare between ranks. Large tensors become sums of their bytes, which are exact on any device."""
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
    """Passes x on, and sums its gradient over the ranks that hold the same one of `parts`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any, part: int, parts: int) -> Tensor:
        ctx.place = group, part, parts
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        group, part, parts = ctx.place
        by_part = grad.new_zeros(parts, *grad.shape)
        by_part[part] = grad
        dist.all_reduce(by_part, group=group)
        return by_part[part], None, None, None

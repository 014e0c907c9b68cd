"""Run a network whose large weights stay in their files, by standing in front of the three ops that read them.

A projection is cut into slices of rows, and experts are taken in groups, so that no kernel reads more than WINDOW bytes
of weights. Embedding rows are read from the file one by one.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zoo.errors import InputError
from zoo.kernels import ExpertWeights
from zoo.kernels.backends import resolve_backend
from zoo.kernels.quantized import Matrix, Quantized, parts
from zoo.memory.budget import Budget
from zoo.memory.mapped import MappedFiles
from zoo.memory.meters import DeviceMeter, ProcessMeter
from zoo.memory.residency import Residency, Unit
from zoo.models.layers.decoder import Network
from zoo.models.layers.experts import SeparateExperts, StackedExperts
from zoo.models.layers.weights import Embedding, Linear, WeightOwner

Result = TypeVar("Result")

WINDOW = 64 << 20


def streams(owner: WeightOwner, attribute: str) -> bool:
    """Whether this weight stays in its file. The others are small, and are copied."""
    return isinstance(owner, StackedExperts) or (isinstance(owner, (Linear, Embedding)) and attribute == "weight")


class Streamer:
    def __init__(
        self, network: Network, files: MappedFiles, limit: int, device: torch.device, dtype: torch.dtype | None
    ) -> None:
        """`dtype` is what plain weights must be cast to as they are used, if anything."""
        self._files, self._kernels, self._residency = files, network.kernels, Residency(files, device, dtype)
        backends = {
            resolve_backend(how, device) if isinstance(how := network.kernels.choices[op], str) else None
            for op in ("project", "experts")
        }
        self._stacks = "triton" in backends
        # Beside the weights in use: the pages around them; a copy, a stack, and the copy before; or their fp32 forms.
        self._window = WINDOW if backends <= {"cpu", "triton"} else WINDOW // 8
        margin = 2 * WINDOW if backends == {"cpu"} and dtype is None else 3 * WINDOW
        meter = ProcessMeter() if device.type == "cpu" else DeviceMeter(device)
        self.budget = Budget(limit, meter, margin, self._residency.evict)
        self._following: dict[int, list[Matrix]] = {}

    def __reduce__(self) -> NoReturn:
        raise InputError("a model under max_memory cannot be copied or pickled; load it again")

    def attach(self, network: Network) -> None:
        kernels = dataclasses.replace(self._kernels, project=self.project, experts=self.experts)
        for module in network.modules():
            if "kernels" in vars(module):
                vars(module)["kernels"] = kernels
        network.decoder.embed_tokens.fetch = self.rows
        for blocks in (network.decoder.layers, *([network.tower.blocks] if network.tower else [])):
            each = [list(_dense_matrices(block)) for block in blocks]
            for own, following in zip(each, each[1:] + each[:1], strict=True):
                self._following[parts(own[0])[0].data_ptr()] = following

    def rows(self, ids: Tensor, table: Tensor) -> Tensor:
        if not self._in_file(table):
            return F.embedding(ids, table)
        file, size = self._files.holding(table), table[0].nbytes
        distinct, places = ids.cpu().unique(return_inverse=True)
        if not file or not len(distinct) or distinct[0] < 0 or distinct[-1] >= len(table):
            raise InputError(f"there must be token ids, each from 0 to {len(table) - 1}")
        data = bytearray().join(file.read(table.data_ptr() + token * size, size) for token in distinct.tolist())
        return torch.frombuffer(data, dtype=table.dtype).view(len(distinct), -1)[places]

    def project(
        self, x: Tensor, weights: Sequence[Matrix], biases: Sequence[Tensor] | None = None,
        *, activation: str | None = None, residual: Tensor | None = None,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        _refuse_gradients(x, residual, *(biases or ()))
        self._residency.read_ahead(self._following.get(parts(weights[0])[0].data_ptr(), ()))
        if sum(map(_size, weights)) <= self._window:
            return self._project(x, weights, biases, activation, residual)
        outs = []
        for group in [slice(0, 2)] if activation else [slice(i, i + 1) for i in range(len(weights))]:
            own, width = weights[group], weights[group][0].shape[0]
            step = max(1, self._window * width // sum(map(_size, own)) // 128) * 128
            out = x.new_empty(x.shape[0], width)
            for start in range(0, width, step):
                columns = slice(start, start + step)
                (out[:, columns],) = self._project(
                    x,
                    [weight.narrow(-2, start, min(step, width - start)) for weight in own],
                    [bias[columns] for bias in biases[group]] if biases else None,
                    activation,
                    None if residual is None else residual[:, columns],
                )
            outs.append(out)
        return tuple(outs)

    def _project(
        self, x: Tensor, weights: Sequence[Matrix], biases: Sequence[Tensor] | None,
        activation: str | None, residual: Tensor | None,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        return self._with(
            [[weight] for weight in weights],
            lambda ready: self._kernels.project(
                x, [own[0] for own in ready], biases, activation=activation, residual=residual
            ),
        )

    def experts(self, x: Tensor, weights: ExpertWeights, shares: Tensor, chosen: Tensor, **added: Any) -> Tensor:
        _refuse_gradients(x, shares, *added.values())
        used, local = chosen.unique(return_inverse=True)
        routed = [[weights.gate[index], weights.up[index], weights.down[index]] for index in used.tolist()]
        if not routed:
            return x.clone()
        step = max(1, self._window // sum(_size(matrix) + (2 << 20) for matrix in routed[0]))
        groups = [routed[start : start + step] for start in range(0, len(routed), step)]
        self._read_ahead(groups[0])
        if len(groups) == 1:
            return self._with(routed, functools.partial(self._experts, x, shares, local.int(), **added))

        out = torch.zeros_like(x, dtype=torch.float32)
        for index, group in enumerate(groups):
            self._read_ahead(groups[index + 1] if index + 1 < len(groups) else [])
            tokens, slots = (local // step == index).nonzero(as_tuple=True)
            pairs = x[tokens], shares[tokens, slots, None], (local[tokens, slots, None] % step).int()
            out.index_add_(0, tokens, self._with(group, functools.partial(self._experts, *pairs)).float())
        if added.get("shared") is not None:
            out += added["shared"] * added["shared_gate"].float().sigmoid()
        return (out if added.get("residual") is None else out + added["residual"]).to(x.dtype)

    def _experts(
        self, x: Tensor, shares: Tensor, chosen: Tensor, ready: list[Sequence[Matrix]], **added: Any
    ) -> Tensor:
        each = (_stack(matrices) if self._stacks else matrices for matrices in zip(*ready, strict=True))
        return self._kernels.experts(x, ExpertWeights(*each), shares, chosen, **added)

    def _read_ahead(self, experts: Sequence[Sequence[Matrix]]) -> None:
        self._residency.read_ahead([matrix for expert in experts for matrix in expert])

    def _with(self, stored: Sequence[Sequence[Matrix]], run: Callable[[list[Sequence[Matrix]]], Result]) -> Result:
        """`run` with each unit's matrices in memory. Those that the user put in a file's place are there already."""
        with self.budget.lock:
            units: dict[int, Unit] = {
                index: self._residency.unit(*matrices)
                for index, matrices in enumerate(stored)
                if all([self._in_file(parts(matrix)[0]) for matrix in matrices])  # noqa: C419  # Each is checked.
            }
            try:
                with self._residency.using(list(units.values())) as ready:
                    return run([ready.pop(0) if index in units else own for index, own in enumerate(stored)])
            finally:
                self.budget.make_room()
                self._residency.settle(list(units.values()))

    def _in_file(self, values: Tensor) -> bool:
        _refuse_gradients(values)
        if not self._files.holding(values):
            return False
        if values._version:
            raise InputError(
                "a weight was edited in place, which max_memory would undo when it reads the file again; "
                "assign a new parameter, or use a hook"
            )
        return True


def _refuse_gradients(*tensors: Tensor | None) -> None:
    if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors):
        raise InputError("max_memory cannot be combined with gradients; use torch.no_grad(), or load with quantize=")


def _size(matrix: Matrix) -> int:
    return parts(matrix)[0].nbytes


def _stack(matrices: Sequence[Any]) -> Matrix:
    if isinstance(matrices[0], Tensor):
        return torch.stack(list(matrices))
    codes = torch.stack([matrix.values.view(torch.uint8) for matrix in matrices]).view(matrices[0].values.dtype)
    return Quantized(codes, torch.stack([matrix.scales for matrix in matrices]), matrices[0].depth)


def _dense_matrices(module: nn.Module) -> Iterator[Matrix]:
    """Those that every token reads."""
    if isinstance(module, Linear):
        yield module.matrix()
    elif not isinstance(module, SeparateExperts):
        for child in module.children():
            yield from _dense_matrices(child)

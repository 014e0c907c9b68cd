"""The place of weights that stay in their files under `max_memory`, and are brought in as the ops need them.

A projection is cut into slices of rows, and experts are taken in groups, so that no kernel reads more than WINDOW bytes
of weights. Embedding rows are read from the file one by one.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn

from zoo.errors import InputError
from zoo.kernels import ExpertWeights
from zoo.kernels.backends import resolve_backend
from zoo.kernels.quantized import Matrix, concatenate, map_parts, nbytes_of, parts
from zoo.kernels.table import Kernels
from zoo.memory.budget import Budget
from zoo.memory.mapped import MappedFiles
from zoo.memory.meters import DeviceMeter, ProcessMeter
from zoo.memory.residency import Residency, Unit
from zoo.models.layers.weights import Place, Role, declared_weights, weight_of

Result = TypeVar("Result")

WINDOW = 64 << 20
_ROW_STEP = 128  # A slice begins at a multiple of this, which is between two blocks in every format.


class StreamedFiles(Place):
    def __init__(
        self, files: MappedFiles, limit: int, kernels: Kernels, device: torch.device, dtype: torch.dtype | None
    ) -> None:
        """`dtype` is what plain weights must be cast to as they are used, if anything."""
        self.files = files
        self._residency = Residency(files, device, dtype)
        choices = kernels.choices["project"], kernels.choices["experts"]
        backends = {resolve_backend(choice, device) if isinstance(choice, str) else None for choice in choices}
        self._stacks_experts = "triton" in backends
        # Other backends make fp32 copies of the weights that they are given.
        self._window = WINDOW if backends <= {"cpu", "triton"} else WINDOW // 8
        # The weights in use and the pages around them, and where they are copied, the copy before too.
        margin = 2 * WINDOW if backends == {"cpu"} and dtype is None else 3 * WINDOW
        meter = ProcessMeter() if device.type == "cpu" else DeviceMeter(device)
        self.room = Budget(limit, meter, margin, self._residency.evict)
        self._next_block: dict[int, list[Matrix]] = {}  # by the address of a block's first matrix

    def __reduce__(self) -> NoReturn:
        raise InputError("a model under max_memory cannot be copied or pickled; load it again")

    def read_ahead_through(self, blocks: nn.ModuleList) -> None:
        """Whenever one of these blocks begins, have the system read the matrices that every token needs in the next."""
        by_block = [matrices for block in blocks if (matrices := _dense_matrices(block))]
        for current, following in zip(by_block, by_block[1:] + by_block[:1], strict=True):
            self._next_block[parts(current[0])[0].data_ptr()] = following

    def rows(self, ids: Tensor, table: Tensor) -> Tensor:
        if not self._in_file(table):
            return super().rows(ids, table)
        file, size = self.files.holding(table), table[0].nbytes
        distinct, places = ids.cpu().unique(return_inverse=True)
        if not file or not len(distinct) or distinct[0] < 0 or distinct[-1] >= len(table):
            raise InputError(f"there must be token ids, each from 0 to {len(table) - 1}")
        data = bytearray().join(file.read(table.data_ptr() + token * size, size) for token in distinct.tolist())
        return torch.frombuffer(data, dtype=table.dtype).view(len(distinct), -1)[places]

    def project(
        self, kernels: Kernels, x: Tensor, weights: Sequence[Matrix], biases: Sequence[Tensor] | None, **epilogue: Any
    ) -> tuple[Tensor, ...]:  # fmt: skip
        activation, residual = epilogue.get("activation"), epilogue.get("residual")
        _refuse_gradients(x, residual, *(biases or ()))
        self._residency.read_ahead(self._next_block.get(parts(weights[0])[0].data_ptr(), ()))

        def multiply(stored: Sequence[Matrix], biases: Sequence[Tensor] | None, residual: Tensor | None) -> Any:
            return self._run_with(
                [[weight] for weight in stored],
                lambda ready: kernels.project(
                    x, [weight for (weight,) in ready], biases, activation=activation, residual=residual
                ),
            )

        if sum(map(nbytes_of, weights)) <= self._window:
            return multiply(weights, biases, residual)
        outs = []
        for group in [slice(0, 2)] if activation else [slice(i, i + 1) for i in range(len(weights))]:
            width = weights[group][0].shape[0]
            step = max(1, self._window * width // sum(map(nbytes_of, weights[group])) // _ROW_STEP) * _ROW_STEP
            out = x.new_empty(x.shape[0], width)
            for start in range(0, width, step):
                columns = slice(start, start + step)
                (out[:, columns],) = multiply(
                    [weight.narrow(-2, start, min(step, width - start)) for weight in weights[group]],
                    [bias[columns] for bias in biases[group]] if biases else None,
                    None if residual is None else residual[:, columns],
                )
            outs.append(out)
        return tuple(outs)

    def experts(
        self, kernels: Kernels, x: Tensor, weights: ExpertWeights, shares: Tensor, chosen: Tensor, **added: Any
    ) -> Tensor:
        _refuse_gradients(x, shares, *added.values())
        used, local = chosen.unique(return_inverse=True)
        routed = [[weights.gate[index], weights.up[index], weights.down[index]] for index in used.tolist()]
        if not routed:
            return x.clone()
        step = max(1, self._window // sum(nbytes_of(matrix) + (2 << 20) for matrix in routed[0]))
        groups = [routed[start : start + step] for start in range(0, len(routed), step)]
        self._read_ahead(groups[0])
        if len(groups) == 1:
            return self._run_with(routed, functools.partial(self._experts, kernels, x, shares, local.int(), **added))

        out = torch.zeros_like(x, dtype=torch.float32)
        for index, group in enumerate(groups):
            self._read_ahead(groups[index + 1] if index + 1 < len(groups) else [])
            tokens, slots = (local // step == index).nonzero(as_tuple=True)
            pairs = x[tokens], shares[tokens, slots, None], (local[tokens, slots, None] % step).int()
            out.index_add_(0, tokens, self._run_with(group, functools.partial(self._experts, kernels, *pairs)).float())
        if added.get("shared") is not None:
            out += added["shared"] * added["shared_gate"].float().sigmoid()
        return (out if added.get("residual") is None else out + added["residual"]).to(x.dtype)

    def _experts(
        self, kernels: Kernels, x: Tensor, shares: Tensor, chosen: Tensor, ready: list[Sequence[Matrix]], **added: Any
    ) -> Tensor:
        projections = (_stack(matrices) if self._stacks_experts else matrices for matrices in zip(*ready, strict=True))
        return kernels.experts(x, ExpertWeights(*projections), shares, chosen, **added)

    def _read_ahead(self, experts: Sequence[Sequence[Matrix]]) -> None:
        self._residency.read_ahead([matrix for expert in experts for matrix in expert])

    def _run_with(self, stored: Sequence[Sequence[Matrix]], run: Callable[[list[Sequence[Matrix]]], Result]) -> Result:
        """Call `run` with each unit's matrices in memory. A weight that the user has replaced is there already."""
        with self.room.lock:
            units: dict[int, Unit] = {
                index: self._residency.unit(*matrices)
                for index, matrices in enumerate(stored)
                if all([self._in_file(parts(matrix)[0]) for matrix in matrices])  # noqa: C419  # Each is checked.
            }
            try:
                with self._residency.using(list(units.values())) as ready:
                    return run([ready.pop(0) if index in units else unit for index, unit in enumerate(stored)])
            finally:
                self.room.make_room()
                self._residency.settle(list(units.values()))

    def _in_file(self, values: Tensor) -> bool:
        _refuse_gradients(values)
        if not self.files.holding(values):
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


def _stack(matrices: Sequence[Matrix]) -> Matrix:
    return concatenate([map_parts(lambda part: part[None], matrix) for matrix in matrices], -3)


def _dense_matrices(block: nn.Module) -> list[Matrix]:
    return [
        weight_of(owner, attribute)
        for _, owner, attribute, declaration in declared_weights(block)
        if declaration.role not in (None, Role.EXPERTS)
    ]

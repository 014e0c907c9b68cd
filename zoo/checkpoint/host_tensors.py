"""Tensors that stay in their files, and of which single rows are read. They are never mapped in to be used."""

import mmap
from collections.abc import Mapping
from typing import Any, Self

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from zoo.checkpoint.readable import Readable
from zoo.checkpoint.selection import bare
from zoo.checkpoint.tensors import StoredTensor
from zoo.errors import CheckpointError, UnsupportedError
from zoo.memory.mapped import MappedFile
from zoo.models.layers.lookup import Integers, lookups_of


class RowsInFile:
    """A `HostTensor`. Its file is held open, so the folder may be removed or saved over."""

    def __init__(self, tensor: StoredTensor) -> None:
        self._tensor, self.shape, self.dtype = tensor, tensor.shape, tensor.raw_dtype
        self._version = tensor.shard.version()
        self._row_bytes = tensor.size // max((1, *self.shape[:1]))

    def whole(self) -> Tensor:
        """In a mapping of its own, whose pages leave the process with the result."""
        start, size = self._tensor.start, self._tensor.size
        if size < mmap.PAGESIZE:
            return self._tensor.copy()
        raw = torch.frombuffer(self._tensor.shard.map_anew(), dtype=torch.uint8, count=size, offset=start)
        return (raw if self._tensor.aligned else raw.clone()).view(self.dtype).view(self.shape)

    def read(self, rows: Integers) -> NDArray[Any]:
        file, size = self._tensor.shard, self._row_bytes
        contents = bytearray().join([file.read_at(offset, size) for offset in self._offsets(rows)])
        if len(contents) < len(rows) * size:
            raise CheckpointError(f"{file.path} has been cut short since it was loaded; download it again")
        values = torch.frombuffer(contents, dtype=self.dtype).view(len(rows), *self.shape[1:])
        return (values.float() if values.is_floating_point() else values).numpy()

    def read_ahead(self, rows: Integers) -> None:
        self._tensor.shard.read_ahead_at(self._offsets(rows), self._row_bytes)

    def _offsets(self, rows: Integers) -> list[int]:
        return (self._tensor.start + rows * self._row_bytes).tolist()

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        """A pickle names the file, since a table may be far larger than the rest of its model."""
        tensor = self._tensor
        return {"path": tensor.shard.path.absolute(), "version": self._version, **vars(tensor), "shard": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        path, version = state.pop("path"), state.pop("version")
        if not path.is_file() or (file := MappedFile(path)).version() != version:
            raise CheckpointError(f"the pickled model reads {state['name']} from {path}, which is gone or has changed")
        state["shard"] = file
        RowsInFile.__init__(self, StoredTensor(**state))


def attach_host_tensors(network: nn.Module, tensors: Mapping[str, Readable]) -> dict[str, Readable]:
    """Give each lookup the tensors under its name. Returns all others."""
    others = dict(tensors)
    for path, lookup in lookups_of(network).items():
        prefix = f"{bare(path)}."
        names = [name for name in tensors if name.startswith(prefix)]
        lookup.attach({name.removeprefix(prefix): _in_file(others.pop(name)) for name in names}, prefix)
    return others


def _in_file(tensor: Readable) -> RowsInFile:
    if not (isinstance(tensor, StoredTensor) and (tensor.is_plain or tensor.format == "I64")):
        raise UnsupportedError(f"{tensor.name} is quantised, and zoo reads this table only in BF16, F16 or F32")
    return RowsInFile(tensor)

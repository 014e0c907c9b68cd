"""The tensors of a safetensors checkpoint, memory-mapped from their files.

The safetensors library is used only to validate a file. To give tensors to PyTorch it reserves memory for the whole
file, which fails for one larger than RAM.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import safetensors
import torch
from torch import Tensor

from zoo.checkpoint.file_names import INDEX, SINGLE
from zoo.checkpoint.other_formats import refuse_other_contents, refuse_other_formats
from zoo.checkpoint.readable import Readable
from zoo.errors import CheckpointError, UnsupportedError
from zoo.fields import OPENING_BYTES, Fields, refuse_dangling_link, refuse_stand_in
from zoo.memory.mapped import MappedFile
from zoo.sizes import format_size

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
FLOATS = tuple(_DTYPES)
# These are read only as parts of a quantised weight.
_CODE_DTYPES = {
    "F8_E4M3": torch.float8_e4m3fn, "I8": torch.int8, "U8": torch.uint8, "I32": torch.int32, "I64": torch.int64,
}  # fmt: skip
_LARGEST_HEADER = 100_000_000  # The format's own limit.


@dataclass(frozen=True)
class StoredTensor(Readable):
    name: str
    shard: MappedFile
    format: str
    shape: tuple[int, ...]
    start: int  # in the file
    size: int

    @property
    def is_plain(self) -> bool:
        return self.format in _DTYPES

    @property
    def dtype(self) -> torch.dtype:
        if not self.is_plain:
            raise UnsupportedError(
                f"{self.name} is stored as {self.format}, with no scales that zoo knows; "
                f"use a checkpoint in {', '.join(_DTYPES)}, or a quantised one that the manual lists"
            )
        return _DTYPES[self.format]

    @property
    def raw_dtype(self) -> torch.dtype:
        return _CODE_DTYPES.get(self.format) or self.dtype

    @property
    def aligned(self) -> bool:
        return not self.start % self.raw_dtype.itemsize

    @property
    def files(self) -> Sequence[MappedFile]:
        return [self.shard]

    def map(self) -> Tensor:
        return self.raw().to(self.dtype)  # No copy is made, and codes without scales raise.

    def raw(self) -> Tensor:
        """The mapped tensor, also if it holds codes."""
        if not self.size:
            return torch.empty(self.shape, dtype=self.raw_dtype)
        raw = torch.frombuffer(self.shard.memory, dtype=torch.uint8, count=self.size, offset=self.start)
        return (raw if self.aligned else raw.clone()).view(self.raw_dtype).view(self.shape)

    def copy(self) -> Tensor:
        """A small tensor, read from the file so that no page stays resident."""
        contents = bytearray(self.shard.read_at(self.start, self.size))
        return torch.frombuffer(contents, dtype=self.raw_dtype).view(self.shape) if contents else self.raw()

    def release(self) -> None:
        if self.size:
            start = self.shard.span[0] + self.start
            self.shard.release((start, start + self.size))

    def equals(self, other: Readable) -> bool:
        """The files are read, not mapped, so that no page stays resident."""
        if not isinstance(other, StoredTensor) or (self.format, self.shape) != (other.format, other.shape):
            return False
        with self.shard.path.open("rb") as ours, other.shard.path.open("rb") as theirs:
            ours.seek(self.start)
            theirs.seek(other.start)
            chunk_sizes = (min(1 << 18, self.size - done) for done in range(0, self.size, 1 << 18))
            return all(ours.read(chunk_size) == theirs.read(chunk_size) for chunk_size in chunk_sizes)


def shard_names(folder: Path) -> list[str]:
    """The weight files that the checkpoint in `folder` consists of, present or not."""
    if (folder / SINGLE).exists() or not (folder / INDEX).exists():
        return [SINGLE]
    index = Fields.read(folder / INDEX)
    names = index.section("weight_map").values.values()
    if not names or not all(isinstance(name, str) and name and Path(name).name == name for name in names):
        raise CheckpointError(f'"weight_map" in {index.where} must name a file in the same folder for every tensor')
    return sorted(set(names))


def weight_files(source: Path) -> list[Path]:
    """Returns the safetensors files of a checkpoint, which is a folder or a single file."""
    if not source.is_dir():
        return [source]
    for name in (SINGLE, INDEX):
        refuse_dangling_link(source / name)
    names = shard_names(source)
    if names == [SINGLE] and not (source / SINGLE).exists():
        present = sorted(path.name for path in source.iterdir())
        if others := [name for name in present if name.endswith(".safetensors")]:
            raise CheckpointError(
                f"{source} has neither {SINGLE} nor {INDEX}; if {others[0]} holds the whole model, name that file"
            )
        refuse_other_formats(present, source)
        raise CheckpointError(f"{source} has neither {SINGLE} nor {INDEX}; download the weights")
    return [source / name for name in names]


def read_tensors(source: Path) -> list[StoredTensor]:
    """Every tensor of the checkpoint, from the headers alone."""
    return [tensor for path in weight_files(source) for tensor in _read_header(path)]


def _read_header(path: Path) -> list[StoredTensor]:
    def truncated(expected: int) -> CheckpointError:
        have, want = format_size(file_size), format_size(expected)
        amount = f"after {have} of {want}" if have != want else f"{format_size(expected - file_size)} early"
        return CheckpointError(f"{path} ends {amount}; download it again")

    refuse_dangling_link(path)
    try:
        file_size = path.stat().st_size
        with path.open("rb") as file:
            refuse_stand_in(path, file.read(OPENING_BYTES))
            file.seek(0)
            prefix = file.read(8)
            refuse_other_contents(prefix, path)
            header_size = int.from_bytes(prefix, "little")
            if header_size > _LARGEST_HEADER:
                raise ValueError("its header is too long")
            if 8 + header_size > file_size:
                raise truncated(8 + header_size)
            header = json.loads(file.read(header_size))
        shard = MappedFile(path)
        tensors = []
        for name, entry in header.items():
            if name != "__metadata__":
                begin, end = map(int, entry["data_offsets"])
                if not 0 <= begin <= end:
                    raise ValueError(f"the offsets of {name} are out of order")
                shape = tuple(map(int, entry["shape"]))
                tensors.append(
                    StoredTensor(name, shard, str(entry["dtype"]), shape, 8 + header_size + begin, end - begin)
                )
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}; download it again") from error
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise CheckpointError(f"{path} is not a safetensors file ({error}); download it again") from error
    if (expected := max((tensor.start + tensor.size for tensor in tensors), default=0)) > file_size:
        raise truncated(expected)
    _check_layout(path, tensors, 8 + header_size, file_size)
    try:
        with safetensors.safe_open(path, "numpy"):  # For numpy the library maps the file read-only, at any size.
            return tensors
    except (safetensors.SafetensorError, OSError) as error:
        raise CheckpointError(f"{path} is not a safetensors file ({error}); download it again") from error


def _check_layout(path: Path, tensors: list[StoredTensor], start: int, file_size: int) -> None:
    """Checks that the tensors exactly fill the file from `start`. safetensors does too, but its errors lack sizes."""

    def damaged(how: str) -> CheckpointError:
        return CheckpointError(f"{path} is damaged: {how}; download it again")

    position = start
    for tensor in sorted(tensors, key=lambda tensor: (tensor.start, tensor.size)):
        if tensor.start != position:
            raise damaged(f"{tensor.name} {'follows a gap' if tensor.start > position else 'overlaps another tensor'}")
        dtype = _DTYPES.get(tensor.format) or _CODE_DTYPES.get(tensor.format)
        if dtype and tensor.size != math.prod(tensor.shape) * dtype.itemsize:
            raise damaged(f"{tensor.name} has {tensor.size} bytes, too few or many for its shape")
        position += tensor.size
    if position != file_size:
        raise damaged(f"it has {format_size(file_size - position)} after its last tensor")

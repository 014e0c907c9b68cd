"""One file's metadata and its table of tensors, through the `gguf` package's reader.

That reader trusts every count in a file, and makes numpy arrays for each token of a vocabulary, which takes seconds.
So it is given limits here, and a faster way through arrays.
"""

import itertools
import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import gguf
import numpy as np

from zoo.errors import CheckpointError, UnsupportedError
from zoo.fields import OPENING_BYTES, Fields, refuse_dangling_link, refuse_stand_in
from zoo.gguf_format.files import MAGIC
from zoo.memory.mapped import MappedFile
from zoo.sizes import format_size

# Real files stay far below all of these.
_MOST_KEYS, _MOST_TENSORS, _MOST_ELEMENTS, _MOST_AXES, _LARGEST_HEADER = 10_000, 100_000, 4_000_000, 4, 128 << 20
_OPENING, _ARRAY, _LENGTH = struct.Struct("<4sIQQ"), struct.Struct("<IQ"), struct.Struct("<Q")


@dataclass(frozen=True)
class Entry:
    """A tensor as the file lists it."""

    name: str
    file: MappedFile
    type_name: str
    shape: tuple[int, ...]  # in PyTorch's order, which is the reverse of the file's
    start: int
    size: int


@dataclass(frozen=True, repr=False)
class Texts:
    """An array of strings, which are decoded only if somebody needs them."""

    raw: bytes
    starts: list[int]  # of each one's length, and the end of the last

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __repr__(self) -> str:
        return f"a list of {len(self):,} strings"

    def decode(self) -> list[str]:
        spans = itertools.pairwise(self.starts)
        return [self.raw[start + _LENGTH.size : end].decode(errors="replace") for start, end in spans]


@dataclass(frozen=True)
class Header:
    path: Path
    metadata: Fields
    entries: list[Entry]

    @classmethod
    def read(cls, path: Path) -> Self:
        refuse_dangling_link(path)
        try:
            _check_opening(path)
            reader = _Reader(path)
            values = {name: reader.value_of(field) for name, field in reader.fields.items()}
        except OSError as error:
            raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
        except (ValueError, KeyError, IndexError, OverflowError, struct.error) as error:
            raise CheckpointError(f"{path} is damaged ({str(error)[:200]}); download it again") from error
        return cls(path, Fields(values, str(path)), reader.entries)


def as_written(value: Any) -> Any:
    """The number that was written, before it became a float32."""
    return float(f"{value:.7g}") if isinstance(value, float) else value


def _check_opening(path: Path) -> None:
    with path.open("rb") as file:
        opening = file.read(OPENING_BYTES)
    refuse_stand_in(path, opening)
    if len(opening) < _OPENING.size or not opening.startswith(MAGIC):
        raise CheckpointError(f"{path} is {'not a GGUF file' if opening else 'empty'}; download it again")
    _, version, tensors, keys = _OPENING.unpack_from(opening)
    if version not in (2, 3):
        kind = f"of version {version}" if version & 0xFFFF else "big-endian"
        raise UnsupportedError(f"{path} is GGUF {kind}; zoo reads versions 2 and 3, little-endian")
    _limit(tensors, _MOST_TENSORS, "tensors")
    _limit(keys, _MOST_KEYS, "keys")


def _limit(count: int, most: int, noun: str) -> None:
    if count > most:
        raise ValueError(f"its header counts {count:,} {noun}")


class _Reader(gguf.GGUFReader):
    def __init__(self, path: Path) -> None:
        self._path = path
        self._arrays: dict[int, Any] = {}  # by the identity of the part that stands for each
        self.entries: list[Entry] = []
        super().__init__(path)

    def value_of(self, field: Any) -> Any:
        return self._arrays[id(field.parts[-1])] if id(field.parts[-1]) in self._arrays else field.contents()

    def _require(self, end: int) -> None:
        _limit(end, _LARGEST_HEADER, "bytes")
        if end > len(self.data):
            raise CheckpointError(
                f"{self._path} ends within its header, after {format_size(len(self.data))}; download it again"
            )

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        self._require(int(offset) + np.dtype(dtype).itemsize * int(count))
        return super()._get(offset, dtype, count, override_order)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind, count = _ARRAY.unpack(self._get(orig_offs, np.uint8, _ARRAY.size))
        _limit(count, _MOST_ELEMENTS, "elements of an array")
        start = orig_offs + _ARRAY.size
        value: Any
        if kind == gguf.GGUFValueType.STRING:
            value = self._texts(start, count)
            size = len(value.raw)
        elif kind in self.gguf_scalar_to_np:
            numbers = self._get(start, self.gguf_scalar_to_np[kind], count)
            value, size = numbers.tolist(), numbers.nbytes
        else:
            raise ValueError(f"its header has an array of type {kind}")
        part = self.data[orig_offs : start + size]
        self._arrays[id(part)] = value
        return len(part), [part], [0], [gguf.GGUFValueType.ARRAY]

    def _texts(self, start: int, count: int) -> Texts:
        rest, starts = memoryview(self.data[start:_LARGEST_HEADER]), [0]
        for _ in range(count):
            end = starts[-1] + _LENGTH.size
            if end <= len(rest):
                end += _LENGTH.unpack_from(rest, starts[-1])[0]
            if end > len(rest):
                self._require(start + end)
            starts.append(end)
        return Texts(bytes(rest[: starts[-1]]), starts)

    def _build_tensors(self, start_offs: int, fields: list[Any]) -> None:
        file = MappedFile(self._path)
        self.entries = [self._entry(file, int(start_offs), field) for field in fields]
        in_order = sorted(self.entries, key=lambda entry: entry.start)
        for earlier, later in itertools.pairwise(in_order):
            if later.start < earlier.start + earlier.size:
                raise ValueError(f"{later.name} overlaps {earlier.name}")
            if later.start >= earlier.start + earlier.size + max(int(self.alignment), 1 << 16):
                raise ValueError(f"{later.name} follows a gap")
        if in_order and (end := in_order[-1].start + in_order[-1].size) > len(self.data):
            have, want = format_size(len(self.data)), format_size(end)
            amount = f"after {have} of {want}" if have != want else f"{format_size(end - len(self.data))} early"
            raise CheckpointError(f"{self._path} ends {amount}; download it again")

    def _entry(self, file: MappedFile, data_start: int, field: Any) -> Entry:
        *_, axes, (type_number,), (offset,) = field.parts
        _limit(len(axes), _MOST_AXES, f"axes of {field.name}")
        if type_number not in gguf.GGML_QUANT_SIZES:
            raise UnsupportedError(
                f"{field.name} in {self._path} has the type {type_number}, which the gguf package does not know; "
                "upgrade gguf, or use another variant of the model"
            )
        kind, shape = gguf.GGMLQuantizationType(type_number), tuple(reversed(axes.tolist()))
        weights, nbytes = gguf.GGML_QUANT_SIZES[kind]
        if not shape or 0 in shape or shape[-1] % weights or math.prod(shape) > 1 << 40:
            raise ValueError(f"{field.name} has the shape {list(shape)}, which {kind.name} cannot hold")
        if int(offset) % int(self.alignment):
            raise ValueError(f"{field.name} is not aligned")
        return Entry(field.name, file, kind.name, shape, data_start + int(offset), math.prod(shape) // weights * nbytes)

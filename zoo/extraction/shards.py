"""One shard of a folder of features: a safetensors file with a tensor for each layer, and its rows in the metadata.

The library parses all of a file's metadata whenever it opens one. So a shard is opened once, to learn where its
tensors lie, and vectors are then read from those places.
"""

import contextlib
import itertools
import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from zoo.errors import StorageError
from zoo.tasks.layers import Layer

PATTERN = "shard-[0-9]*.safetensors"
_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_LENGTH_BYTES = 8  # A safetensors file begins with the length of its header.


class DamagedShardError(StorageError):
    """The shard is gone, or its bytes are not those that were written."""


def shard_name(number: int) -> str:
    return f"shard-{number:05}.safetensors"


def encode(rows: Sequence[Mapping[str, Any]], vectors: Sequence[Mapping[Layer, Tensor]], settings: object) -> bytes:
    """Returns the shard file for these rows. It has the job's settings too, so that a lost index can be rebuilt."""
    tensors = {str(layer): torch.cat([row[layer] for row in vectors]) for layer in vectors[0]}
    counts = [row["vectors"] for row in rows]
    metadata = {
        "format": "pt",
        "rows": json.dumps(rows),
        "settings": json.dumps(settings),
        "checksums": json.dumps({layer: _checksums(tensor, counts) for layer, tensor in tensors.items()}),
    }
    return safetensors.torch.save(tensors, metadata | {"metadata_checksum": _metadata_checksum(metadata)})


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.flatten().view(torch.uint8).numpy().data


def _checksums(vectors: Tensor, counts: Sequence[int]) -> list[int]:
    """Returns the CRC-32 of each row's vectors."""
    data = _bytes_of(vectors)
    vector_bytes = vectors.shape[1] * vectors.itemsize
    spans = itertools.pairwise([0, *itertools.accumulate(counts)])
    return [zlib.crc32(data[start * vector_bytes : end * vector_bytes]) for start, end in spans]


def _metadata_checksum(metadata: Mapping[str, str]) -> str:
    return str(zlib.crc32((metadata["rows"] + metadata["settings"] + metadata["checksums"]).encode()))


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Turns errors into StorageErrors. A file that exists but cannot be read may be sound, so it is not "damaged"."""
    advice = "run `zoo features` again to redo its rows"
    try:
        yield
    except FileNotFoundError as error:
        raise DamagedShardError(f"{path} is missing; {advice}") from error
    except OSError as error:
        raise StorageError(
            f"cannot read {path} ({error.strerror or error}); mend that, or delete it and {advice}"
        ) from error
    except (SafetensorError, ValueError, LookupError, TypeError) as error:
        raise DamagedShardError(f"{path} is damaged ({error}); {advice}") from error


@dataclass(frozen=True, slots=True)
class _StoredLayer:
    offset: int  # in bytes from the start of the file
    dtype: torch.dtype
    width: int
    checksums: Sequence[int] | None  # for each row; the first release wrote none


@dataclass(frozen=True, eq=False)
class Shard:
    path: Path
    starts: Sequence[int]  # Row i has the vectors from starts[i] to starts[i + 1].
    layers: Mapping[str, _StoredLayer]
    settings: Mapping[str, Any] | None  # The first release wrote none.

    @classmethod
    def open(cls, path: Path, layers: Sequence[Layer] = ()) -> tuple[Self, list[dict[str, Any]]]:
        """Returns the shard, which must have these layers, and the description of each row. No vector is read."""
        with _reading(path), path.open("rb") as file:
            with safe_open(path, "pt") as checked:
                metadata = checked.metadata()
            length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
            header = json.loads(file.read(length))
            if metadata.keys() - {"format", "rows"} and metadata["metadata_checksum"] != _metadata_checksum(metadata):
                raise ValueError("its list of rows does not match its checksum")
            rows, checksums = json.loads(metadata["rows"]), json.loads(metadata.get("checksums", "{}"))
            starts = [0, *itertools.accumulate(row["vectors"] for row in rows)]
            stored = {}
            for layer in map(str, layers):
                count, width = header[layer]["shape"]
                offset = header[layer]["data_offsets"][0]
                if count != starts[-1]:
                    raise ValueError(f"it has {count} vectors of layer {layer}, and its rows need {starts[-1]}")
                dtype = _DTYPES[header[layer]["dtype"]]
                stored[layer] = _StoredLayer(_LENGTH_BYTES + length + offset, dtype, width, checksums.get(layer))
            return cls(path, starts, stored, json.loads(metadata.get("settings", "null"))), rows

    @property
    def counts(self) -> list[int]:
        """The number of vectors of each row."""
        return [end - start for start, end in itertools.pairwise(self.starts)]

    def read(self, layer: Layer, row: int | None = None) -> Tensor:
        """Returns the [vectors, H] of one row, or of all rows."""
        stored = self.layers[str(layer)]
        first, counts = (0, self.counts) if row is None else (row, [self.starts[row + 1] - self.starts[row]])
        vectors = torch.empty(sum(counts), stored.width, dtype=stored.dtype, device="cpu")
        with _reading(self.path), self.path.open("rb") as file:
            file.seek(stored.offset + self.starts[first] * stored.width * vectors.itemsize)
            if file.readinto(_bytes_of(vectors)) != vectors.nbytes:
                raise ValueError("it was cut short")
            if stored.checksums and _checksums(vectors, counts) != stored.checksums[first : first + len(counts)]:
                raise ValueError(f"the vectors of layer {layer} do not match their checksum")
        return vectors

    def verify(self) -> None:
        """Raises if any vector differs from what was written."""
        for layer, stored in self.layers.items():
            if stored.checksums:
                self.read(layer)

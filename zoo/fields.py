"""Reading a checkpoint's text files and JSON settings, with errors that name the file and the key."""

import json
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, Protocol, Self

from zoo.errors import CheckpointError

OPENING_BYTES = 512  # Every stand-in is recognised within this much of the file's start.

_AGAIN = "download it again"
# What a failed clone, copy or download leaves in place of a file.
_STAND_INS = {
    rb"version https://(git-lfs|hawser)\.": "a Git LFS pointer, not the file itself; run `git lfs pull`",
    rb"(\.\./)*(\.git)?/annex/objects/": "a git-annex pointer, not the file itself; run `git annex get`",
    rb"(\.\./)+blobs/[0-9a-f]+\s*\Z": "the text of a link into the hub's cache; copy the file that it points to",
    rb"(?i)(<!doctype html|<html[ >]|<\?xml )": f"a web page, not the file itself; {_AGAIN}, from its raw address",
    rb"((Entry|Repository|Revision) not found|Invalid (username|credentials)|Access to model \S+ is restricted"
    rb"|(Found|Temporary Redirect)\. Redirecting to |404: Not Found|\{\s*\"error\"\s*:\s*\")": (
        f"a server's error message, not the file itself; {_AGAIN}"
    ),
    rb"\0{16}": f"filled with zeros, as an unfinished download leaves it; {_AGAIN}",
}


class Folder(Protocol):
    """Where a checkpoint's small files are: a `Path`, or anything else that gives the path of a file by its name."""

    def __truediv__(self, name: str, /) -> Path: ...


def has_tokenizer(folder: Folder) -> bool:
    """Whether there is a tokenizer.json, or the vocab.json and merges.txt that older tokenizers save."""
    older_files = ("vocab.json", "merges.txt")
    return (folder / "tokenizer.json").exists() or all((folder / name).exists() for name in older_files)


def _is_whole(value: object) -> bool:
    """Whether `value` is an integer. Tools that keep every number as a float write 20 as 20.0."""
    return value.is_integer() if isinstance(value, float) else isinstance(value, int) and not isinstance(value, bool)


def refuse_stand_in(path: Path, opening: bytes) -> None:
    """Raise if the first bytes of a file show that it is not what its name says."""
    text = opening[:OPENING_BYTES].removeprefix(b"\xef\xbb\xbf").lstrip()
    for pattern, kind in _STAND_INS.items():
        if re.match(pattern, text):
            raise CheckpointError(f"{path} is {kind}")


def refuse_dangling_link(path: Path) -> None:
    """A link to nothing would otherwise pass for an optional file that the checkpoint does not have."""
    if os.path.islink(path) and not os.path.exists(path):  # noqa: PTH110, PTH114  # Path's raise for a long name.
        raise CheckpointError(
            f"{path} is a link to {path.readlink()}, which does not exist; "
            f"copy the folder with its links followed (`cp -L`), or {_AGAIN}"
        )


def read_text(path: Path) -> str:
    """Reads a text file as editors save it: UTF-8 with or without a byte order mark, or UTF-16."""
    refuse_dangling_link(path)
    try:
        raw = path.read_bytes()
        refuse_stand_in(path, raw)
        return raw.decode(json.detect_encoding(raw))
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8") from error


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}; mend it or download it again") from error


@dataclass(frozen=True)
class Fields:
    """One JSON object. A null counts as absent, and a getter without a default requires its key."""

    values: Mapping[str, Any]
    where: str

    @classmethod
    def read(cls, path: Path, *, optional: bool = False) -> Self:
        if optional and not os.path.lexists(path):
            return cls({}, str(path))
        values = read_json(path)
        if not isinstance(values, dict):
            raise CheckpointError(f"{path} must hold a JSON object")
        return cls(values, str(path))

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def refuse(self, key: str, wanted: str) -> NoReturn:
        state = f"is {self.values[key]!r}" if key in self else "is missing"
        raise CheckpointError(f'"{key}" in {self.where} {state}; it must be {wanted}')

    def _get(self, key: str, default: Any, kinds: tuple[type, ...], wanted: str) -> Any:
        value = self.values[key] if key in self else default
        if not isinstance(value, kinds) or (isinstance(value, bool) and bool not in kinds):
            self.refuse(key, wanted)
        return value

    def integer(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        wanted = f"an integer of at least {least}"
        value = self._get(key, default, (int, float), wanted)
        return int(value) if _is_whole(value) and value >= least else self.refuse(key, wanted)

    def number(self, key: str, default: float | None = None, *, zero: bool = False) -> float:
        wanted = "a number of at least 0" if zero else "a positive number"
        value = self._get(key, default, (int, float), wanted)
        in_range = value >= 0 if zero else value > 0
        return float(value) if math.isfinite(value) and in_range else self.refuse(key, wanted)

    def flag(self, key: str, default: bool) -> bool:
        return self._get(key, default, (bool,), "true or false")

    def text(self, key: str, default: str | None = None) -> str:
        return self._get(key, default, (str,), "a string")

    def integers(self, key: str, default: tuple[int, ...] = ()) -> tuple[int, ...]:
        """Returns a list of integers from 0, or a single one, as a tuple."""
        wanted = "an integer or a list of integers, none negative"
        value = self._get(key, default, (int, float, list, tuple), wanted)
        items = value if isinstance(value, (list, tuple)) else [value]
        if not all(_is_whole(item) and item >= 0 for item in items):
            self.refuse(key, wanted)
        return tuple(map(int, items))

    def section(self, key: str) -> "Fields":
        return Fields(self._get(key, {}, (Mapping,), "an object"), f"{self.where}, {key}")

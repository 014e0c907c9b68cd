"""A model in GGUF: all its parts, and the mmproj with its vision tower."""

import contextlib
import functools
import os
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from zoo.checkpoint.readable import Readable
from zoo.errors import CheckpointError, InputError, UnsupportedError, ZooError
from zoo.fields import Fields
from zoo.gguf_format import names, settings
from zoo.gguf_format.files import part_names, towers_among
from zoo.gguf_format.header import Entry, Header
from zoo.gguf_format.input_files import input_files, texts
from zoo.gguf_format.tensors import warn_of_conversion
from zoo.models.config import Config


@dataclass(frozen=True)
class GgufCheckpoint:
    parts: Sequence[Header]
    tower: Header | None

    @classmethod
    def open(cls, path: Path, *, vision: bool = True, mmproj: Any = None) -> Self:
        """Open the model that `path` is any part of. Without `mmproj`, the tower is looked for beside it."""
        parts = _read_parts(path)
        model = parts[0].metadata
        has_tower = settings.MODEL_TYPES[settings.architecture_of(model)][1] is not None
        if mmproj is None or not vision:
            return cls(parts, _find_tower(path, model) if vision and has_tower else None)
        if not isinstance(mmproj, (str, os.PathLike)):
            raise InputError(f"mmproj must be the path of a GGUF file, not {mmproj!r}")
        tower = Header.read(Path(os.path.expanduser(mmproj)))  # noqa: PTH111
        if objection := settings.tower_objection(tower.metadata, model):
            raise CheckpointError(f"{tower.path} is not the vision tower of {path}: {objection}")
        return cls(parts, tower)

    @property
    def paths(self) -> list[Path]:
        return [header.path for header in (*self.parts, self.tower) if header]

    @property
    def _metadata(self) -> Fields:
        return self.parts[0].metadata

    @functools.cached_property
    def _entries(self) -> dict[str, Entry]:
        return _by_name(self.parts)

    def config(self) -> Config:
        text = settings.text_settings(self._metadata, self._entries)
        without_tower, with_tower = settings.MODEL_TYPES[settings.architecture_of(self._metadata)]
        top: dict[str, Any] = {"model_type": without_tower, **text}
        if self.tower or without_tower == with_tower:
            top = {"model_type": with_tower, "tie_word_embeddings": text["tie_word_embeddings"], "text_config": text}
        if self.tower:
            tensor_names = _by_name([self.tower]).keys()
            top |= settings.vision_settings(self.tower.metadata, tensor_names, texts(self._metadata, "tokens"))
        with self._blamed_for("the config"):
            return Config.read(top)

    def tensors(self) -> list[Readable]:
        """Returns the tensors, under the names that the checkpoint had."""
        settings.text_settings(self._metadata, self._entries, warn=True)
        found: list[Readable] = [*names.decoder_tensors(self._entries, self.config())]
        if self.tower:
            found += names.tower_tensors(_by_name([self.tower]), settings.deepstack_blocks(self.tower.metadata))
        entries = (entry for header in (*self.parts, self.tower) if header for entry in header.entries)
        warn_of_conversion(entries, self.parts[0].path.name)
        return found

    @contextlib.contextmanager
    def input_folder(self) -> Iterator[Path]:
        """A temporary folder with the tokenizer, the template and the settings."""
        with tempfile.TemporaryDirectory() as folder, self._blamed_for(folder):
            for name, contents in input_files(self._metadata, self.tower.metadata if self.tower else None).items():
                Path(folder, name).parent.mkdir(exist_ok=True)
                Path(folder, name).write_bytes(contents)
            yield Path(folder)

    @contextlib.contextmanager
    def _blamed_for(self, stand_in: str) -> Iterator[None]:
        """Errors name the user's file in place of what was made from it."""
        try:
            yield
        except (CheckpointError, UnsupportedError) as error:
            raise type(error)(str(error).replace(stand_in, str(self.parts[0].path))) from error


def _by_name(headers: Sequence[Header]) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    for header in headers:
        for entry in header.entries:
            if entries.setdefault(entry.name, entry) is not entry:
                raise CheckpointError(f"{header.path} has {entry.name} a second time; download it again")
    return entries


def _read_parts(path: Path) -> list[Header]:
    paths = [path.with_name(name) for name in part_names(path.name)]
    if missing := next((part for part in paths if not os.path.lexists(part)), None):
        raise CheckpointError(f"{missing} is missing, and {path.name} is only one of {len(paths)} parts; download it")
    parts = list(map(Header.read, paths))
    for index, part in enumerate(parts):
        place, count = (part.metadata.integer(f"split.{key}", 0, least=0) for key in ("no", "count"))
        if (place, max(count, 1)) != (index, len(parts)):
            raise CheckpointError(
                f"{part.path} is part {place + 1} of {max(count, 1)}; "
                "the parts need their own names, which end as in -00001-of-00003.gguf"
            )
    tensors = sum(len(part.entries) for part in parts)
    if (expected := parts[0].metadata.integer("split.tensors.count", tensors, least=0)) != tensors:
        raise CheckpointError(f"the parts of {path} have {tensors} tensors of {expected}; are they all of one variant?")
    return parts


def _find_tower(path: Path, model: Fields) -> Header | None:
    """Beside the model or, if a split one has a folder to itself, one level up. A folder may hold many models."""
    folder, fitting = path.absolute().parent, []
    for place in (
        (folder, folder.parent) if len(part_names(path.name)) > 1 or "snapshots" in folder.parts[-3:-2] else (folder,)
    ):
        for name in towers_among(file.name for file in place.glob("*")):
            try:
                tower = Header.read(place / name)
                fitting += [] if settings.tower_objection(tower.metadata, model) else [tower]
            except ZooError as error:
                warnings.warn(f"this vision tower is left out: {error}", stacklevel=1)
        if fitting:
            break

    def name_of(metadata: Fields) -> str:
        return "".join(filter(str.isalnum, str(metadata.values.get("general.name", "")).lower()))

    if namesakes := [tower for tower in fitting if name_of(tower.metadata) == name_of(model)]:
        return namesakes[0]
    if len({name_of(tower.metadata) for tower in fitting}) > 1:
        files = " and ".join(tower.path.name for tower in fitting)
        raise CheckpointError(
            f"{files} could each be the tower of {path}; choose one with mmproj=, or give vision=False"
        )
    if fitting:
        warnings.warn(
            f"using {fitting[0].path.name} as the tower of {path.name}: it fits, but is from a model of another name; "
            "pass mmproj= to choose another",
            stacklevel=1,
        )
    return next(iter(fitting), None)

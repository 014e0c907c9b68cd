"""A manifest's rows as prompts. A row that cannot be one keeps its line and the reason."""

import ast
import difflib
import functools
import json
import logging
import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from zoo.errors import InputError
from zoo.extraction.records import Record, read_records
from zoo.inputs.frames import SELECTORS, Selection
from zoo.inputs.sources import is_url

OPTIONS = (*SELECTORS, "max_pixels", "total_pixels")
_CONTENT = ("text", "images", "video")
_COLUMNS = {name: name for name in ("id", *_CONTENT, *OPTIONS)} | {
    "prompt": "text",
    "image": "images",
    "videos": "video",
}
_logger = logging.getLogger("zoo")


@dataclass(frozen=True, slots=True)
class Entry:
    line: int
    id: str | None
    text: str = ""
    images: Sequence[str] = ()
    video: str | Sequence[str] | None = None  # a file, or its frames
    options: Mapping[str, Any] = field(default_factory=dict)
    fault: str | None = None

    @property
    def sources(self) -> list[str]:
        return [*self.images, *([self.video] if isinstance(self.video, str) else self.video or ())]

    def content(self, folder: Path, flags: Mapping[str, Any]) -> list[Any]:
        """The parts of its turn. A row's own option sets aside the flags that it could not be combined with."""
        rivals = [SELECTORS] if isinstance(self.video, str) else [("fps", "times"), ("num_frames", "indices")]
        replaced = {name for names in rivals if self.options.keys() & names for name in names}
        options = {name: value for name, value in flags.items() if name not in replaced} | dict(self.options)
        budget = options.get("max_pixels")
        parts = [{"type": "image", "image": find(image, folder), "max_pixels": budget} for image in self.images]
        if video := self.video:
            source = find(video, folder) if isinstance(video, str) else [find(frame, folder) for frame in video]
            parts.append({"type": "video", "video": source, **options})
        return [*parts, self.text]


def find(source: str, folder: Path) -> str | Path:
    """Windows writes backslashes, and macOS spells accents another way in file names."""
    if is_url(source):
        return source
    forms = (unicodedata.normalize(form, source.replace("\\", "/")) for form in ("NFC", "NFD"))
    paths = [folder / os.path.expanduser(spelling) for spelling in (source, *forms)]  # noqa: PTH111  # Path's can raise.
    return next(filter(os.path.exists, paths), paths[0])


def read_manifest(path: Path) -> list[Entry]:
    entries, lines, ignored = [], dict[str, int](), set[str]()
    for record in read_records(path, _is_header):
        fields = _named(record, path, ignored)
        name = fields.get("id")
        name = str(name).strip() if type(name) in (str, int) else None
        try:
            if record.fault:
                raise InputError(record.fault)
            if not name:
                raise InputError('"id" must be text or an integer, and not empty')
            if lines.setdefault(name, record.line) != record.line:
                raise InputError(f"line {lines[name]} has the same id")
            entries.append(_entry(record, name, fields))
        except InputError as error:
            entries.append(Entry(record.line, name, fault=str(error)))
    if not entries:
        raise InputError(f"{path} has no rows")
    if ignored:
        _logger.warning(f"{path.name}: not using {', '.join(map(repr, sorted(ignored)))}")
    return entries


@functools.lru_cache(maxsize=1024)
def _spelling(name: str) -> str:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\s-]+", "_", name.strip().lstrip("\ufeff")).lower()
    return re.sub(r"(?<=image|video)_?(path|file|url)s?$", "", words)


def _is_header(cells: Sequence[str]) -> bool:
    columns = {_COLUMNS.get(_spelling(cell)) for cell in cells}
    return "id" in columns and not columns.isdisjoint(_CONTENT)


def _named(record: Record, path: Path, ignored: set[str]) -> dict[str, Any]:
    """The values that are given. A mistake in the names would spoil every row, so it stops the job."""
    fields: dict[str, Any] = {}
    for name, value in record.fields:
        column = _COLUMNS.get(_spelling(name))
        if value is None or (isinstance(value, str) and not value.strip()):
            continue
        if column in fields:
            raise InputError(f"{path}, line {record.line}: two columns give {column}; keep one")
        if column:
            fields[column] = value
        elif name not in ignored:
            present = {_COLUMNS.get(_spelling(other)) for other, _ in record.fields}
            absent = [known for known, meaning in _COLUMNS.items() if meaning not in present]
            for near in difflib.get_close_matches(_spelling(name), absent, n=1, cutoff=0.8):
                raise InputError(
                    f"{path}, line {record.line}: there is no column {name!r}; write {near}, or something unlike it"
                )
            ignored.add(name)
    return fields


def _entry(record: Record, name: str, fields: Mapping[str, Any]) -> Entry:
    if not isinstance(text := fields.get("text", ""), str):
        raise InputError(f'"text" must be a string, not {text!r:.60}')
    images, frames = (_paths(column, fields.get(column, [])) for column in ("images", "video"))
    listed = len(frames) > 1 or isinstance(fields.get("video"), list)
    options = {key: parse_option(key, fields[key], record.delimiter) for key in OPTIONS if key in fields}
    Selection(*map(options.get, SELECTORS))
    if not (text or images or frames):
        raise InputError("there is no text, image or video")
    return Entry(record.line, name, text, images, (frames if listed else frames[0]) if frames else None, options)


def _paths(column: str, value: Any) -> list[str]:
    """A cell holds a list as JSON or pandas writes it, or paths parted by | or line breaks."""
    if isinstance(value, str) and re.match(r"""\s*\[\s*["'\]]""", value):
        try:
            value = json.loads(value) if '["' in value.replace(" ", "") else ast.literal_eval(value.strip())
        except (ValueError, SyntaxError) as error:
            raise InputError(f'"{column}" is not a valid list: {value!r:.60}') from error
    if isinstance(value, str):
        value = [part for part in re.split(r"[|\n]", value) if part.strip()]
    if not (isinstance(value, list) and all(isinstance(path, str) and path.strip() for path in value)):
        raise InputError(f'"{column}" must be a path or a list of paths, not {value!r:.60}')
    return [path.strip() for path in value]


def parse_option(name: str, value: Any, delimiter: str | None = None) -> Any:
    """A frame or pixel option, from JSON, a cell or a flag, in one form however it was written."""
    decimal_comma = delimiter not in (None, ",")
    if name not in ("indices", "times"):
        return _number(name, value, decimal_comma)
    if isinstance(value, str):
        if (
            name == "times"
            and (decimal_comma or re.search(r"\d[\s;|]+\d", value))
            and re.fullmatch(r"[^.\[]*\d,\d[^.]*", value)
        ):
            raise InputError(f"times is {value!r}, where a comma could be a decimal one; write as 0.5 1.5")
        value = re.findall(r"[^\s,;|\[\]]+", value)
    return [_number(name, item, False) for item in (value if isinstance(value, list) else [value])]


def _number(name: str, value: Any, decimal_comma: bool) -> int | float:
    whole = name not in ("fps", "times")
    try:
        if isinstance(value, str) and (whole and re.search(r"[.,]\d{3}\b", value)):
            raise ValueError  # 50.176 is fifty thousand in half the world.
        number = float(value.replace(",", ".") if isinstance(value, str) and decimal_comma else value)
        if isinstance(value, bool) or (whole and not number.is_integer()):
            raise ValueError
    except (TypeError, ValueError, OverflowError) as error:
        wanted = "whole numbers with no separators" if whole else "numbers such as 0.5"
        raise InputError(f"{name} takes {wanted}, not {value!r:.60}") from error
    return int(number) if whole else number

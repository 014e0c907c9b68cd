"""A manifest's rows as prompts. A row that cannot be one keeps its line and the reason."""

import ast
import json
import logging
import math
import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from zoo.errors import InputError
from zoo.extraction.columns import CLIP_LIMITS, IMAGE_OPTIONS, OPTIONS, is_header, read_columns
from zoo.extraction.records import Record, read_records
from zoo.inputs.selection import SELECTORS, Selection
from zoo.inputs.sources import VIDEO_FILE, is_url

_FRACTIONS = ("fps", "times", "sample_fps", "raw_fps", "video_start", "video_end")
# An item of a list as NumPy prints one, with the white space that parts it from the next in place of a comma.
_PRINTED_ITEM = re.compile(r"""("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|\})(\s+(?=["'{]))?""")
_logger = logging.getLogger("zoo")


@dataclass(frozen=True, slots=True)
class Entry:
    line: int
    id: str | None
    text: str = ""
    images: Sequence[str] = ()
    video: str | Sequence[str] | None = None  # a file, its frames, or several files
    options: Mapping[str, Any] = field(default_factory=dict)
    fault: str | None = None
    system: str | None = None

    @property
    def sources(self) -> list[str]:
        return [*self.images, *([self.video] if isinstance(self.video, str) else self.video or ())]

    def content(self, folder: Path, flags: Mapping[str, Any]) -> list[Any]:
        """Returns the parts of the row's turn. A row's option replaces any flags that conflict with it."""
        videos: Sequence[str | Sequence[str]] = [self.video] if self.video else []
        if self.video and not isinstance(self.video, str) and all(map(VIDEO_FILE.search, self.video)):
            videos = self.video
        replaced = _replaced_flags(self.options, flags, files=all(isinstance(video, str) for video in videos))
        options = {name: value for name, value in flags.items() if name not in replaced} | dict(self.options)
        sizing = {name: options[name] for name in IMAGE_OPTIONS if name in options}
        parts = [{"type": "image", "image": find(image, folder), **sizing} for image in self.images]
        for video in videos:
            source = find(video, folder) if isinstance(video, str) else [find(frame, folder) for frame in video]
            parts.append({"type": "video", "video": source, **options})
        return [*parts, self.text]

    def to_embed(self, folder: Path, flags: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the row as an input of `embed`. Its system message is its instruction."""
        *parts, text = self.content(folder, flags)
        media = {noun: [part for part in parts if part["type"] == noun] for noun in ("video", "image")}
        return {**media, "text": text or None, "instruction": self.system}


def _replaced_flags(options: Mapping[str, Any], flags: Mapping[str, Any], *, files: bool) -> set[str]:
    timing, counts = ("fps", "times", "sample_fps", "raw_fps"), ("num_frames", "nframes", "indices")
    exclusive_groups = [(*SELECTORS, "nframes")] if files else [timing, counts]
    replaced = {name for names in exclusive_groups if options.keys() & names for name in names}
    if options.keys() & CLIP_LIMITS:
        replaced |= {"indices", "times"} if files else {"indices"}
    if "min_pixels" in options and options["min_pixels"] > (flags.get("max_pixels") or math.inf):
        replaced.add("max_pixels")
    return replaced


def find(source: str, folder: Path) -> str | Path:
    """Resolves a manifest's path, also if it has Windows' backslashes or macOS's decomposed accents."""
    if is_url(source):
        return source
    forms = (unicodedata.normalize(form, source.replace("\\", "/")) for form in ("NFC", "NFD"))
    paths = [folder / os.path.expanduser(spelling) for spelling in (source, *forms)]  # noqa: PTH111  # Path's can raise.
    return next(filter(os.path.exists, paths), paths[0])


def read_manifest(path: Path, first_release: bool = False) -> list[Entry]:
    """Returns the entries. `first_release` ignores newer columns, so that a folder from that release can resume."""
    entries = []
    line_of_id: dict[str, int] = {}
    unused: set[str] = set()
    column_errors = []
    for record in read_records(path, is_header):
        fields, mistake = read_columns(record, unused, first_release)
        row_id = _id(fields.get("id"))
        if mistake:
            column_errors.append(f"{path}, line {record.line}: {mistake}")
        try:
            if fault := record.fault or mistake:
                raise InputError(fault)
            if not row_id:
                raise InputError('"id" must be text or an integer, and not empty')
            if row_id in line_of_id:
                raise InputError(f"line {line_of_id[row_id]} has the same id")
            line_of_id[row_id] = record.line
            entries.append(_entry(record, row_id, fields))
        except InputError as error:
            entries.append(Entry(record.line, row_id, fault=str(error)))
    if not entries:
        raise InputError(f"{path} has no rows")
    if len(column_errors) == len(entries):  # Report a mistake in every row once, before a model is loaded.
        raise InputError(column_errors[0])
    if unused:
        _logger.warning(f"{path.name}: not using {', '.join(map(repr, sorted(unused)))}")
    return entries


def _id(value: Any) -> str | None:
    """Returns an id as text. pandas turns integers into floats in a column with gaps; from 2^53 they lose digits."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        value = int(value)
    return str(value).strip() if type(value) in (str, int) else None


def _entry(record: Record, row_id: str, fields: Mapping[str, Any]) -> Entry:
    for column in ("text", "system"):
        if not isinstance(fields.get(column, ""), str):
            raise InputError(f'"{column}" must be a string, not {fields[column]!r:.60}')
    text = fields.get("text", "")
    images, frames = (_paths(column, fields.get(column, [])) for column in ("images", "video"))
    listed = len(frames) > 1 or isinstance(fields.get("video"), list)
    options = {key: parse_option(key, fields[key], record.delimiter) for key in OPTIONS if key in fields}
    Selection(*map(options.get, SELECTORS))  # Raises for invalid frame options.
    if not (text or images or frames):
        raise InputError("there is no text, image or video")
    video = (frames if listed else frames[0]) if frames else None
    return Entry(record.line, row_id, text, images, video, options, system=fields.get("system"))


def _paths(column: str, value: Any) -> list[str]:
    """Returns the paths in a cell: a list as JSON, pandas or NumPy writes it, or paths parted by | or line breaks."""
    if isinstance(value, str) and re.match(r"""\s*(\[\s*\]|[\[({]\s*\{?\s*["'])""", value):
        value = _parse_list(column, value.strip())
    if isinstance(value, str):
        value = [part for part in re.split(r"[|\n]", value) if part.strip()]
    paths = [_path_in(column, item) for item in (value if isinstance(value, (list, tuple)) else [value])]
    if not all(isinstance(path, str) and path.strip() for path in paths):
        raise InputError(f'"{column}" must be a path or a list of paths, not {value!r:.60}')
    return [path.strip() for path in paths]


def _parse_list(column: str, cell: str) -> Any:
    try:
        with_commas = _PRINTED_ITEM.sub(lambda item: item[1] + ("," if item[2] else ""), cell)
        is_json = re.match(r'[\[{\s]*"', cell) and not re.search(r"""["'],\s*'""", with_commas)
        return json.loads(with_commas) if is_json else ast.literal_eval(with_commas)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise InputError(f'"{column}" is not a valid list: {cell!r:.60}') from error


def _path_in(column: str, item: Any) -> Any:
    """Returns the path in a list's item. The datasets library writes media as an object with "bytes" and "path"."""
    if not isinstance(item, dict):
        return item
    keys = [key for key, value in item.items() if value is not None]
    if keys not in (["path"], ["url"]):
        raise InputError(
            f'an object in "{column}" must have just a "path" or a "url", and this one has {keys}; '
            "give options as columns, and bytes as a file"
        )
    return item[keys[0]]


def parse_option(name: str, value: Any, delimiter: str | None = None) -> Any:
    """Parses a frame or pixel option from JSON, a cell or a flag, into one form however it was written."""
    decimal_comma = delimiter not in (None, ",")
    if name == "detail":
        return str(value).strip().lower()
    if name not in ("indices", "times"):
        return _number(name, value, decimal_comma)
    if isinstance(value, str):
        if (
            name == "times"
            and (decimal_comma or re.search(r"\d[\s;|]+\d", value))
            and re.fullmatch(r"[^.\[]*\d,\d[^.]*", value)
        ):
            raise InputError(f"times is {value!r}, where a comma could be a decimal one; write as 0.5 1.5")
        value = re.findall(r"[^\s,;|\[\]()]+", value)
    return [_number(name, item, False) for item in (value if isinstance(value, list) else [value])]


def _number(name: str, value: Any, decimal_comma: bool) -> int | float:
    is_integer = name not in _FRACTIONS
    try:
        if isinstance(value, str) and (is_integer and re.search(r"[.,]\d{3}\b", value)):
            raise ValueError  # 50.176 is fifty thousand in half the world.
        number = float(value.replace(",", ".") if isinstance(value, str) and decimal_comma else value)
        if isinstance(value, bool) or (is_integer and not number.is_integer()):
            raise ValueError
    except (TypeError, ValueError, OverflowError) as error:
        expected = "whole numbers with no separators" if is_integer else "numbers such as 0.5"
        raise InputError(f"{name} takes {expected}, not {value!r:.60}") from error
    return int(number) if is_integer else number

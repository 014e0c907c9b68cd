"""A manifest's columns. Each is read, refused because it asks for what a row cannot have, or listed as unused."""

import difflib
import functools
import math
import re
from collections.abc import Sequence
from typing import Any

from zoo.extraction.records import Record
from zoo.inputs.selection import SELECTORS
from zoo.inputs.sizing import DETAILS

CLIP_LIMITS = ("min_frames", "max_frames", "video_start", "video_end")
IMAGE_OPTIONS = ("max_pixels", "min_pixels", "resized_height", "resized_width", "detail")
OPTIONS = (*SELECTORS, "nframes", *CLIP_LIMITS, "sample_fps", "raw_fps", "total_pixels", *IMAGE_OPTIONS)
_CONTENT = ("text", "images", "video")
_COLUMNS = {name: name for name in ("id", "system", *_CONTENT, *OPTIONS)} | {
    "prompt": "text",
    "system_prompt": "system",
    "image": "images",
    "videos": "video",
}
_FIRST_RELEASE_COLUMNS = ("id", *_CONTENT, *SELECTORS, "max_pixels", "total_pixels")
_TEXT_COLUMNS = ("id", "text", "system")
# How pandas, R and databases write a missing value. In a text, these are words.
_MISSING = frozenset({"nan", "NaN", "NA", "N/A", "n/a", "<NA>", "None", "null", "NULL", r"\N"})

# How similar an unknown name must be to a column to count as its misspelling. Data sets have many names, such as
# video_id, that resemble the rarer columns, so those need a closer match, and the shortest are never matched.
_SIMILARITY = dict.fromkeys((*CLIP_LIMITS, "min_pixels", "resized_height", "resized_width", "sample_fps"), 0.9)
_SIMILARITY |= dict.fromkeys(
    ("id", *_CONTENT, "prompt", "image", "videos", *SELECTORS, "max_pixels", "total_pixels"), 0.8
)

# Options that a manifest cannot apply: a pattern for the name, a pattern for the value, and what to do instead.
# With any other value, a column of that name is the data set's own note.
_NESTED, _BOOLEAN = r"[\[{].*", "true|false|yes|no|[01]"
_REFUSED = (
    ("messages|conversations?|input_ids", _NESTED, "a row is one turn; give text, images and video"),
    ("(enable_)?thinking|raw|add_generation_prompt", _BOOLEAN, "that is a flag of the whole job"),
    ("pool", "last|mean|frames", "that is a flag of the whole job"),
    ("layers", r"\[.*|final|-?\d+(,.*)?", "that is a flag of the whole job"),
    ("tools", _NESTED, "call model.features"),
    ("chat_template(_kwargs)?|reasoning_effort|continue_final_message|add_vision_id", ".*", "call model.features"),
    ("do_resize|do_sample_frames|video_metadata|frames_indices|mm_processor_kwargs", ".*", "call model.features"),
    (r"(image|video)(_?(path|file|url))?_?\d+", ".*", "list them all in one column, images or video"),
)


def is_header(cells: Sequence[str]) -> bool:
    columns = {_COLUMNS.get(_normalised(cell)) for cell in cells}
    return "id" in columns and not columns.isdisjoint(_CONTENT)


def read_columns(record: Record, unused: set[str], first_release: bool) -> tuple[dict[str, Any], str | None]:
    """Returns the row's values by column, and the first mistake in their names. Adds the other names to `unused`.

    With `first_release`, only the columns which that release read are read, and no other name is a mistake.
    """
    fields: dict[str, Any] = {}
    mistakes = []
    names = tuple(name for name, _ in record.fields)
    for name, value in record.fields:
        column = _COLUMNS.get(_normalised(name))
        if _is_missing(value, column):
            continue
        is_note = column == "detail" and str(value).strip().lower() not in DETAILS
        if is_note or (first_release and column not in _FIRST_RELEASE_COLUMNS):
            unused.add(name)
        elif column in fields:
            mistakes.append(f"two columns give {column}; keep one")
        elif column:
            fields[column] = value
        elif mistake := _inapplicable(name, value) or _misspelling(name, names):
            mistakes.append(mistake)
        elif name.strip():
            unused.add(name)
    return fields, next(iter(mistakes), None)


def _is_missing(value: Any, column: str | None) -> bool:
    if isinstance(value, str):
        return not value.strip() or (column not in _TEXT_COLUMNS and value.strip() in _MISSING)
    if isinstance(value, (list, dict)):  # The datasets library writes no image as {"bytes": null, "path": null}.
        return all(item is None for item in (value.values() if isinstance(value, dict) else value))
    return value is None or (isinstance(value, float) and math.isnan(value))


@functools.lru_cache(maxsize=1024)
def _normalised(name: str) -> str:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\s-]+", "_", name.strip().lstrip("\ufeff")).lower()
    return re.sub(r"(?<=image|video)_?(path|file|url)s?$", "", words)


@functools.lru_cache(maxsize=1024)
def _refusals_of(name: str) -> list[tuple[str, str]]:
    return [(values, advice) for names, values, advice in _REFUSED if re.fullmatch(names, _normalised(name))]


def _inapplicable(name: str, value: Any) -> str | None:
    for values, advice in _refusals_of(name):
        if re.fullmatch(values, str(value).strip().lower(), re.DOTALL):
            return f"a manifest cannot apply {name!r}: {advice}. If it is only a note, rename it"
    return None


@functools.lru_cache(maxsize=1024)
def _misspelling(name: str, row_names: tuple[str, ...]) -> str | None:
    """Returns an error message if `name` looks like a column that the row lacks."""
    normalised = _normalised(name)
    present = {_COLUMNS.get(_normalised(row_name)) for row_name in row_names}
    absent = [known for known in _SIMILARITY if _COLUMNS[known] not in present]
    for near in difflib.get_close_matches(normalised, absent, n=len(_SIMILARITY), cutoff=min(_SIMILARITY.values())):
        if difflib.SequenceMatcher(None, near, normalised).ratio() >= _SIMILARITY[near]:
            return f"there is no column {name!r}; write {near}, or something unlike it"
    return None

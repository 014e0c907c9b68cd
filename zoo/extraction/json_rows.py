"""The rows of a JSON manifest: on a line each, indented, in one array, or in one object as pandas writes a table."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zoo.errors import InputError

_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")  # Files that were joined have a byte order mark for each.


class JsonObject(dict[str, Any]):
    """A dict that also keeps its pairs, so that a key that is given twice can be reported."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs


@dataclass(frozen=True)
class Unreadable:
    reason: str


_DECODER = json.JSONDecoder(object_pairs_hook=JsonObject)


def json_rows(path: Path, text: str) -> list[tuple[int, Any]]:
    """Returns each row's value with the line on which it begins."""
    is_array = re.match(r"\s*\[\s*[{\]]", text)
    is_indented = re.match(r'\s*\{[ \t]*\n\s*"', text)
    rows = list(_multiline_rows(path, text) if is_array or is_indented else single_line_rows(text.split("\n")))
    if len(rows) == 1 and isinstance(rows[0][1], dict) and (table := _table_in(rows[0][1])):
        return [(rows[0][0], row) for row in table]
    return rows


def single_line_rows(lines: Iterable[str]) -> Iterator[tuple[int, Any]]:
    for line, content in enumerate(lines, start=1):
        if content := content.lstrip("\ufeff").rstrip().removesuffix(","):
            try:
                yield line, _DECODER.decode(content)
            except (ValueError, RecursionError) as error:
                yield line, Unreadable(f"{_invalid_json_message(error)}; each line must hold one whole object")


def _multiline_rows(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Yields consecutive objects, in arrays or not. A broken one raises, since nothing says where it ends."""
    line = 1
    counted = offset = 0  # Line breaks have been counted up to the first of these offsets.
    array_is_open = False
    while (offset := _BETWEEN_ROWS.match(text, offset).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", counted, offset)
        counted = offset
        if text[offset] == ("]" if array_is_open else "["):
            offset += 1
            array_is_open = not array_is_open
            continue
        try:
            value, offset = _DECODER.raw_decode(text, offset)
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{path}, line {getattr(error, 'lineno', line)}: {_invalid_json_message(error)}"
            ) from error
        yield line, value
    if array_is_open:
        raise InputError(f"{path}, line {line}: the array is not closed; was the file cut short?")


def _invalid_json_message(error: Exception) -> str:
    place = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
    return f"this is not valid JSON ({place})"


def _table_in(table: dict[str, Any]) -> list[Any] | None:
    """Returns the rows of an object that holds them all: under "data", by column, or under the keys of an index."""
    values = list(table.values())
    data, header = table.get("data"), table.get("columns")
    ids = next((value for name, value in table.items() if name.strip().lower() == "id"), None)
    if ids is None and isinstance(data, list):
        names = list(map(str, header)) if isinstance(header, list) else []
        return [
            JsonObject(list(zip(names, row, strict=True))) if isinstance(row, list) and len(row) == len(names) else row
            for row in data
        ]
    if all(isinstance(value, dict) for value in values):
        if ids is None:
            return values
        keys = dict.fromkeys(key for column in values for key in column)
        return [JsonObject([(name, column.get(key)) for name, column in table.items()]) for key in keys]
    if isinstance(ids, list) and all(isinstance(value, list) and len(value) == len(ids) for value in values):
        return [JsonObject(list(zip(table, row, strict=True))) for row in zip(*values, strict=True)]
    return None

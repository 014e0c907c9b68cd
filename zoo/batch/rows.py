"""The rows of the input, read one at a time so that memory does not depend on their number."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zoo.errors import InputError
from zoo.extraction.json_rows import JsonObject, Unreadable, single_line_rows

ECHOED_KEYS: tuple[str, ...] = ("id", "custom_id", "metadata")  # They go into the result, and not to the model.
_UNDECODED_BYTE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Row:
    line: int
    digest: int  # of its content and the job's settings, by which a stored result is recognised
    fields: dict[str, Any]
    fault: str | None = None

    @property
    def is_openai(self) -> bool:
        return bool(self.fields.keys() & {"body", "url"}) and not self.fields.keys() & {"prompt", "messages"}


def read_rows(path: Path, settings: str) -> Iterator[Row]:
    """Yields a row for each line that is not blank. A line that cannot be read is a row with a fault."""
    for line, value in single_line_rows(_lines(path)):
        if not isinstance(value, JsonObject):
            reason = value.reason if isinstance(value, Unreadable) else 'a row is an object, such as {"prompt": "Hi"}'
            yield Row(line, 0, {}, reason)
            continue
        text = json.dumps(value, ensure_ascii=False)
        digest = int.from_bytes(hashlib.sha256(f"{settings}\n{text}".encode(errors="replace")).digest()[:7])
        fields = json.loads(text, parse_constant=lambda _: None)  # A table's empty cells come as NaN.
        yield Row(line, digest, fields, _fault_in(value, text))


def _fault_in(value: JsonObject, text: str) -> str | None:
    if _UNDECODED_BYTE.search(text):
        return "this line has half of a character, such as a cut emoji, or bytes that are not UTF-8"
    if len(value.pairs) > len(value):
        return f"the key {Counter(key for key, _ in value.pairs).most_common(1)[0][0]!r:.60} is given twice"
    return None


def _lines(path: Path) -> Iterator[str]:
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a file; the rows are read more than once, so save them first")
    try:
        with path.open("rb") as file:
            encoding = json.detect_encoding(file.read(4))
        with path.open(encoding=encoding, errors="surrogateescape") as lines:
            yield from lines
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not valid {error.encoding}; save it as UTF-8") from error


def require_some_rows(path: Path) -> None:
    """Refuses, before a model is loaded, a file in which no row can be read, or whose objects span several lines."""
    first_line = next((line.strip() for line in _lines(path) if line.strip()), "")
    if first_line in ("[", "{", "[{"):
        raise InputError(f"{path} has JSON over several lines; write each row as one object on a line of its own")
    first_fault = None
    for row in read_rows(path, ""):
        if row.fault is None:
            return
        first_fault = first_fault or f"{path}, line {row.line}: {row.fault}"
    raise InputError(first_fault or f"{path} has no rows")

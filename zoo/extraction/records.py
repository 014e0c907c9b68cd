"""The records of a JSON or CSV file, as editors and spreadsheets save them, each with its line."""

import csv
import io
import json
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zoo.errors import InputError
from zoo.extraction.json_rows import JsonObject, Unreadable, json_rows

_DELIMITERS = ",;\t|"
_logger = logging.getLogger("zoo")


@dataclass(frozen=True)
class Record:
    line: int
    fields: Sequence[tuple[str, Any]]
    fault: str | None = None
    delimiter: str | None = None  # of a table, whose values are all text


def read_records(path: Path, is_header: Callable[[Sequence[str]], bool]) -> Iterator[Record]:
    """Yields the file's records. A table's header is the first row that `is_header` accepts; a title may precede it."""
    text = _read(path)
    if re.match(r"\s*(\{|\[\s*[{\]])", text) or path.suffix.lower() in (".jsonl", ".ndjson"):
        return (_from_json(line, value) for line, value in json_rows(path, text))
    return _read_table(path, text, is_header)


def _read(path: Path) -> str:
    try:
        raw = path.read_bytes()
        if raw.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1", b"\x1f\x8b")):
            raise InputError(f"{path} is a workbook, an archive or Parquet; save it as CSV or JSON Lines, in UTF-8")
        return re.sub("\r+\n|\r", "\n", raw.decode(json.detect_encoding(raw)))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f'{path}, line {line}: this is not UTF-8; save it as UTF-8 ("CSV UTF-8" in Excel)') from error


def _from_json(line: int, value: Any) -> Record:
    if isinstance(value, JsonObject):
        return Record(line, value.pairs)
    return Record(line, (), value.reason if isinstance(value, Unreadable) else "this is not a JSON object")


def _read_table(path: Path, text: str, is_header: Callable[[Sequence[str]], bool]) -> Iterator[Record]:
    lines = io.StringIO(text)
    headers = (
        (line, delimiter, cells)
        for line, content in enumerate(lines, start=1)
        for delimiter in _DELIMITERS
        if len(content) < 10_000
        and is_header(cells := next(csv.reader([content], delimiter=delimiter, skipinitialspace=True), []))
    )
    header_line, delimiter, header = next(headers, (0, "", []))
    if not header:
        first_line = text.strip().partition("\n")[0]
        raise InputError(
            f'{path}, line 1: there is no header with "id" and "text", "images" or "video"; found {first_line!r:.80}'
        )
    old_limit = csv.field_size_limit(max(len(text), csv.field_size_limit()))
    spaced = (
        f"{delimiter} " in text.split("\n", header_line)[header_line - 1]
    )  # Typed as `id, text`, and the rows likewise.
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    try:
        while True:
            line = header_line + rows.line_num + 1
            try:
                cells = next(rows)
            except StopIteration:
                return
            except csv.Error as error:
                fault = f'a quote is not closed ({error}); within quotes, write " as ""'
                if header_line + rows.line_num > line:  # It has swallowed other rows, and nothing says how many.
                    raise InputError(f"{path}, line {line}: {fault}") from error
                yield Record(line, (), fault, delimiter)
                continue
            if any(map(str.strip, cells)) and [cell.lstrip("\ufeff") for cell in cells] != header:
                cell_error = _cell_mismatch(cells, header, delimiter)
                inner_lines = (part for cell in cells for part in cell.split("\n")[1:-1])
                if not cell_error and any(part.count(delimiter) == len(header) - 1 > 1 for part in inner_lines):
                    _logger.warning(
                        f"{path.name}, line {line}: a cell holds lines that look like rows; is a quote astray?"
                    )
                yield Record(line, list(zip(header, cells, strict=False)), cell_error, delimiter)
    finally:
        csv.field_size_limit(old_limit)


def _cell_mismatch(cells: Sequence[str], header: Sequence[str], delimiter: str) -> str | None:
    """Returns why these cells cannot be matched with the header's, or None if they can."""
    if any(map(str.strip, cells[len(header) :])):
        return f"there are {len(cells)} cells under {len(header)} columns; quote text that holds {delimiter!r}"
    if any(map(str.strip, header[len(cells) :])):
        return f"there are {len(cells)} cells under {len(header)} columns; write the empty ones too"
    if any(re.fullmatch(r' +"[^"]*', cell) for cell in cells):
        return "a space stands before a quote, which then does not open a cell; remove the space"
    return None

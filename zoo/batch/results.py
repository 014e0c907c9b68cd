"""The file of results, which holds each row once however the process dies.

A result is appended as one line. It carries the number of its row's line and a digest of the row, so the file itself
says what is done. Only the last line can be incomplete, and the next run drops that, with the rows that failed.
"""

import array
import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import filelock

from zoo.batch.rows import ECHOED_KEYS, Row
from zoo.errors import StorageError
from zoo.extraction.writer import writing

_OPENAI_ID = re.compile(r"batch_req_(\d+)_([0-9a-f]+)")
_BEGINNINGS = (b'{"line": ', b'{"id": "batch_req_')


class Result(NamedTuple):
    line: int
    text: bytes  # one line of JSON
    error: str | None


def result_of(row: Row, fields: dict[str, Any], error: str | None) -> Result:
    """`fields` has an "error" that is not null exactly if the row failed."""
    if row.is_openai:
        record = {"id": f"batch_req_{row.line}_{row.digest:x}", "custom_id": row.fields.get("custom_id"), **fields}
    else:
        echoed = {key: row.fields[key] for key in ECHOED_KEYS if key in row.fields}
        record = {"line": row.line, **echoed, **fields, "digest": f"{row.digest:x}"}
    # Some readers take these three for the end of a line.
    text = re.sub("[\x85\u2028\u2029]", lambda x: f"\\u{ord(x[0]):04x}", json.dumps(record, ensure_ascii=False))
    return Result(row.line, f"{text}\n".encode(errors="replace"), error)


class _Stored(NamedTuple):
    line: int
    digest: int
    failed: bool
    offset: int


class Results:
    def __init__(self, path: Path) -> None:
        self._path = path

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        path = self._path
        if path.exists() and not path.is_file():
            raise StorageError(f"{path} is not a file; --out needs one, to resume from")
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                lock = filelock.FileLock(path.with_name(f".{path.name}.lock")).acquire(timeout=0)
            except filelock.Timeout as error:
                raise StorageError(f"another job is writing to {path}; wait for it, or use another file") from error
        with lock:
            yield

    def resume(self, rows: Iterable[Row]) -> tuple[bytes, int]:
        """Drops all but the good results. Returns a flag for each line that has one, and the number of rows."""
        digests, count = array.array("q"), 0
        for row in rows:
            digests.extend([-1] * (row.line - len(digests)) + [row.digest])
            count += 1
        done = bytearray(len(digests))
        for stored in self._stored():
            if stored.failed:
                continue
            if stored.line >= len(digests) or digests[stored.line] != stored.digest:
                raise StorageError(
                    f"{self._path} has a result for line {stored.line} that is of another row, model or settings; "
                    "give --out a new file. To resume, keep the finished rows on their lines"
                )
            done[stored.line] = 1
        self.put_in_order(with_failures=False)
        return bytes(done), count

    @contextlib.contextmanager
    def appending(self) -> Iterator[BinaryIO]:
        with writing(self._path):
            file = self._path.open("ab")
        try:
            yield file
        finally:
            with writing(self._path):
                file.close()

    def append(self, file: BinaryIO, result: Result) -> None:
        with writing(self._path):
            file.write(result.text)
            file.flush()

    def put_in_order(self, *, with_failures: bool) -> None:
        """Writes the results anew in the order of their rows, under another name until they are all there."""
        offsets = array.array("q")
        for stored in self._stored():
            if with_failures or not stored.failed:
                offsets.extend([-1] * (stored.line + 1 - len(offsets)))
                offsets[stored.line] = stored.offset
        partial = self._path.with_name(f".{self._path.name}.partial")
        with writing(self._path):
            self._path.touch()
            try:
                with self._path.open("rb") as old, partial.open("wb") as new:
                    for offset in offsets:
                        if offset >= 0:
                            old.seek(offset)
                            new.write(old.readline().rstrip(b"\r\n") + b"\n")
                    new.flush()
                    os.fsync(new.fileno())
                shutil.copymode(self._path, partial)
                partial.replace(self._path)
            finally:
                partial.unlink(missing_ok=True)

    def _stored(self) -> Iterator[_Stored]:
        if not self._path.exists():
            return
        with writing(self._path), self._path.open("rb") as file:
            offset = 0
            for number, text in enumerate(file, 1):
                if stored := _parse(text, offset):
                    yield stored
                elif text.strip() and not _was_cut_short(text):
                    raise StorageError(
                        f"line {number} of {self._path} is no result of zoo batch; give --out a new file"
                    )
                offset += len(text)


def _parse(text: bytes, offset: int) -> _Stored | None:
    try:
        record = json.loads(text)
        if "digest" in record:
            line, digest = record["line"], record["digest"]
        else:
            line, digest = _OPENAI_ID.findall(record["id"])[0]
        return _Stored(int(line), int(digest, 16), record["error"] is not None, offset) if int(line) > 0 else None
    except (ValueError, TypeError, LookupError, RecursionError):
        return None


def _was_cut_short(text: bytes) -> bool:
    """Whether this is the beginning of a result. A power cut can leave zeros in place of the rest."""
    written = text.rstrip(b"\0")
    return not text.endswith(b"\n") and any(written[: len(start)] == start[: len(written)] for start in _BEGINNINGS)

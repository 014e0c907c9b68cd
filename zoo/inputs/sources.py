"""Where the bytes of a picture or a video are: in a file, in memory, or behind a URL."""

import base64
import binascii
import contextlib
import os
import urllib.parse
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol, TypeAlias

from zoo.errors import InputError
from zoo.sizes import format_size

FileSource: TypeAlias = str | os.PathLike[str] | bytes

MAX_DOWNLOAD = 100_000_000
_TIMEOUT = 30


class Expect(Protocol):
    def __call__(self, count: int, given: int = 0, scaled: int = 0) -> None:
        """Is told how many bytes the next step of decoding can take, and how many pixels it reads or keeps."""


def unheeded(count: int, given: int = 0, scaled: int = 0) -> None:
    pass


def is_file_source(source: object) -> bool:
    return isinstance(source, (str, os.PathLike, bytes, bytearray, memoryview))


def is_url(text: str) -> bool:
    return text[:6].lower().startswith(("data:", "http:", "https:", "file:"))


def describe(source: object, noun: str) -> str:
    if isinstance(source, (str, os.PathLike)):
        text = os.fspath(source)
        return "the data URL" if text.startswith("data:") else text if len(text) < 200 else f"{text[:200]}..."
    return f"the {noun}"


@contextlib.contextmanager
def explained(name: str) -> Iterator[None]:
    """Decoders raise all kinds for a damaged file."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from error


def resolve(source: FileSource) -> bytes | Path:
    if not isinstance(source, (str, os.PathLike)):
        return bytes(source)
    text = os.fspath(source)
    scheme = text.partition(":")[0].lower() if is_url(text) else ""
    if scheme == "data":
        head, _, payload = text.partition(",")
        data = urllib.parse.unquote_to_bytes(payload)
        try:
            return base64.urlsafe_b64decode(data + b"==") if head.lower().endswith(";base64") else data
        except binascii.Error as error:
            raise InputError("the data URL is not valid base64") from error
    if scheme in ("http", "https"):
        url = urllib.parse.quote(text, safe="%/:?#[]@!$&'()*+,;=")
        request = urllib.request.Request(url, headers={"User-Agent": "qwen-zoo"})
        with urllib.request.urlopen(request, timeout=_TIMEOUT) as reply:
            data = reply.read(MAX_DOWNLOAD + 1)
        if len(data) > MAX_DOWNLOAD:
            raise InputError(f"{describe(source, 'file')} is over {format_size(MAX_DOWNLOAD)}; download it yourself")
        return data
    if scheme == "file":
        text = urllib.request.url2pathname(urllib.parse.urlsplit(text).path)
    return Path(os.path.expanduser(text))  # noqa: PTH111  # Path.expanduser raises for an unknown user.

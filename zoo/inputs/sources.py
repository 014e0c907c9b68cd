"""Where the bytes of a picture or a video are: in a file, in memory, or behind a URL."""

import base64
import binascii
import contextlib
import os
import re
import urllib.parse
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from zoo.errors import InputError, ZooError
from zoo.sizes import format_size

FileSource: TypeAlias = str | os.PathLike[str] | bytes

MAX_DOWNLOAD = 100_000_000
_TIMEOUT = 30
# How JPEG, PNG, GIF and WebP files begin, followed by more than any path without a dot is likely to have.
_BARE_BASE64 = re.compile(r"(/9j/|iVBORw0KGg|R0lGOD|UklGR)[A-Za-z0-9+/\s]{32,}={0,2}\s*")
_FRAMES_URL = re.compile(r"data:video/(jpeg|jpg|png|webp);base64,", re.IGNORECASE)


class SizeCheck(Protocol):
    def __call__(self, nbytes: int, source_pixels: int = 0, scaled_pixels: int = 0) -> None:
        """Raises if the next step of decoding, which allocates up to `nbytes`, would break a memory or pixel limit."""


def no_size_check(nbytes: int, source_pixels: int = 0, scaled_pixels: int = 0) -> None:
    pass


VIDEO_FILE = re.compile(r"\.(mp4|m4v|mov|mkv|webm|avi|mpe?g|wmv|flv|ogv|ts|3gp)(\?.*)?$", re.IGNORECASE)


def is_file_source(source: object) -> bool:
    return isinstance(source, (str, os.PathLike, bytes, bytearray, memoryview))


def is_url(text: str) -> bool:
    return text[:6].lower().startswith(("data:", "http:", "https:", "file:"))


def wrap_bare_base64(source: Any) -> Any:
    """Turns bare base64, which transformers takes in place of a path, into a data URL. Other sources pass through."""
    return as_data_url(source) if isinstance(source, str) and _BARE_BASE64.fullmatch(source) else source


def as_data_url(payload: str) -> str:
    return payload if payload[:5].lower() == "data:" else f"data:;base64,{payload}"


def split_frames_url(video: Any) -> Any:
    """Splits vLLM's `data:video/jpeg;base64,A,B,C` into a data URL for each frame. Other videos pass through."""
    if isinstance(video, str) and (head := _FRAMES_URL.match(video)):
        return [as_data_url(frame) for frame in video[head.end() :].split(",") if frame.strip()]
    return video


def describe(source: object, noun: str) -> str:
    if isinstance(source, (str, os.PathLike)):
        text = os.fspath(source)
        return "the data URL" if text.startswith("data:") else text if len(text) < 200 else f"{text[:200]}..."
    return f"the {noun}"


@contextlib.contextmanager
def explained(name: str) -> Iterator[None]:
    """Turns any decoder's exception into an InputError. A damaged length field can even raise MemoryError."""
    try:
        yield
    except ZooError:
        raise
    except MemoryError as error:
        raise InputError(f"cannot read {name}: it is damaged, or too large for the memory that is free") from error
    except Exception as error:
        raise InputError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from error


def resolve(source: FileSource) -> bytes | Path:
    if not isinstance(source, (str, os.PathLike)):
        return bytes(source)
    text = os.fspath(source)
    scheme = text.partition(":")[0].lower() if is_url(text) else ""
    if scheme == "data":
        return _from_data_url(text)
    if scheme in ("http", "https"):
        return _download(text)
    if scheme == "file":
        return _from_file_url(text)
    return Path(os.path.expanduser(text))  # noqa: PTH111  # Path.expanduser raises for an unknown user.


def _from_data_url(url: str) -> bytes:
    head, _, payload = url.partition(",")
    data = urllib.parse.unquote_to_bytes(payload)
    if not head.lower().endswith(";base64"):
        return data
    if b"," in data:  # The decoder would skip the commas, and all but the first file would be lost.
        raise InputError("the data URL holds several files; send frames as a video, in data:video/jpeg;base64,A,B")
    try:
        return base64.urlsafe_b64decode(data + b"==")
    except binascii.Error as error:
        raise InputError("the data URL is not valid base64") from error


def _download(url: str) -> bytes:
    name = describe(url, "file")
    quoted = urllib.parse.quote(url, safe="%/:?#[]@!$&'()*+,;=")
    request = urllib.request.Request(quoted, headers={"User-Agent": "qwen-zoo"})
    with urllib.request.urlopen(request, timeout=_TIMEOUT) as reply:
        data = reply.read(MAX_DOWNLOAD + 1)
        content_length = reply.headers.get("Content-Length", "")
    if len(data) > MAX_DOWNLOAD:
        raise InputError(f"{name} is over {format_size(MAX_DOWNLOAD)}; download it yourself")
    if content_length.isdecimal() and len(data) < int(content_length):
        raise InputError(
            f"the download of {name} ended after {len(data):,} of {int(content_length):,} bytes; try again"
        )
    return data


def _from_file_url(url: str) -> Path:
    """Returns the path. Qwen's examples do not escape it, so it may be relative or hold a bare `#`, `?` or `%`."""
    parts = urllib.parse.urlsplit(url)
    literal = Path(url[len("file:") :].removeprefix("//"))
    relative_start = "" if parts.netloc.lower() in ("", "localhost") else parts.netloc
    decoded = Path(os.path.expanduser(urllib.request.url2pathname(relative_start + parts.path)))  # noqa: PTH111
    return literal if os.path.isfile(literal) else decoded  # noqa: PTH113  # Path.is_file raises for a long name.

"""From anything that holds a picture to upright, opaque 8-bit RGB: the pixels that the user sees."""

import base64
import binascii
import contextlib
import io
import os
import struct
import urllib.parse
import urllib.request
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from PIL import ExifTags, Image

from zoo.errors import InputError
from zoo.sizes import format_size

ImageSource: TypeAlias = "str | os.PathLike[str] | bytes | Image.Image | np.ndarray[Any, Any] | torch.Tensor"

MAX_SOURCE_PIXELS = 160_000_000  # About 0.5 GB decoded. A small file can claim any size.
MAX_DOWNLOAD = 100_000_000
_TIMEOUT = 30
# Pillow's other formats include ones that start outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000", "ICO", "HEIF")
_TURNS = ("FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90")
_UPRIGHT = {orientation: Image.Transpose[name] for orientation, name in enumerate(_TURNS, start=2)}


def describe(source: ImageSource) -> str:
    if isinstance(source, (str, os.PathLike)):
        text = os.fspath(source)
        return "the data URL" if text.startswith("data:") else text if len(text) < 200 else f"{text[:200]}..."
    return "the image"


def read_image(source: ImageSource) -> Image.Image:
    if isinstance(source, (np.ndarray, torch.Tensor)):
        source = _from_array(source)
    with _explained(source), warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        if isinstance(source, Image.Image):
            return _as_seen(source)
        Image.init()
        with Image.open(_file(source), formats=[name for name in _FORMATS if name in Image.OPEN]) as image:
            return _as_seen(image)


@contextlib.contextmanager
def _explained(source: ImageSource) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise InputError(f"{describe(source)} has over {MAX_SOURCE_PIXELS:,} pixels; scale it down") from error
    except Image.UnidentifiedImageError as error:
        raise InputError(f"{describe(source)} is not a picture that zoo reads; use JPEG, PNG or WebP") from error
    except Exception as error:  # Decoders raise all kinds for a damaged file.
        raise InputError(f"cannot read {describe(source)}: {getattr(error, 'strerror', None) or error}") from error


def _file(source: ImageSource) -> io.BytesIO | Path:
    if isinstance(source, (bytes, bytearray, memoryview)):
        return io.BytesIO(source)
    if not isinstance(source, (str, os.PathLike)):
        raise InputError(f"an image is a path, URL, bytes, PIL image or array, not {type(source).__name__}")
    text = os.fspath(source)
    scheme = text.partition(":")[0].lower() if ":" in text else ""
    if scheme == "data":
        head, _, payload = text.partition(",")
        data = urllib.parse.unquote_to_bytes(payload)
        try:
            return io.BytesIO(base64.urlsafe_b64decode(data + b"==") if head.lower().endswith(";base64") else data)
        except binascii.Error as error:
            raise InputError("the data URL is not valid base64") from error
    if scheme in ("http", "https"):
        url = urllib.parse.quote(text, safe="%/:?#[]@!$&'()*+,;=")
        with urllib.request.urlopen(
            urllib.request.Request(url, headers={"User-Agent": "qwen-zoo"}), timeout=_TIMEOUT
        ) as reply:
            data = reply.read(MAX_DOWNLOAD + 1)
        if len(data) > MAX_DOWNLOAD:
            raise InputError(f"{describe(source)} is over {format_size(MAX_DOWNLOAD)}; download it and scale it down")
        return io.BytesIO(data)
    if scheme == "file":
        text = urllib.request.url2pathname(urllib.parse.urlsplit(text).path)
    return Path(os.path.expanduser(text))  # noqa: PTH111  # Path.expanduser raises for an unknown user.


def _from_array(source: "np.ndarray[Any, Any] | torch.Tensor") -> Image.Image:
    if isinstance(source, torch.Tensor):
        array = (source.float() if source.is_floating_point() else source).numpy(force=True)
    else:
        array = source
    shape = list(array.shape)
    if array.ndim == 3 and shape[0] in (1, 3, 4) and (shape[2] not in (1, 3, 4) or isinstance(source, torch.Tensor)):
        array = np.moveaxis(array, 0, 2)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))):
        raise InputError(f"an image array is [H, W], [H, W, C] or [C, H, W] with 1, 3 or 4 channels, not {shape}")
    top = 1 if array.dtype.kind in "fb" else 65535 if array.dtype == np.uint16 else 255
    if array.dtype.kind not in "fbiu" or not (array.min() >= 0 and array.max() <= top):
        raise InputError(
            f"an image array holds integers from 0 to 255 or floats from 0 to 1; this {array.dtype} one does not"
        )
    return Image.fromarray((array if top == 255 else np.rint(array * (255 / top))).astype(np.uint8))


def _orientation(image: Image.Image) -> int:
    """Read alone, because Pillow's `exif_transpose` rewrites every tag and fails if any is damaged."""
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, TypeError, ValueError, struct.error):
        return 1


def _as_seen(image: Image.Image) -> Image.Image:
    if image.width * image.height > MAX_SOURCE_PIXELS:
        raise Image.DecompressionBombError
    if not image.width or not image.height:
        raise InputError("the image has no pixels")
    image.load()
    if (turn := _UPRIGHT.get(_orientation(image))) is not None:
        image = image.transpose(turn)
    if image.mode.startswith("I;16"):  # Pillow would clip these, not scale them.
        image = _from_array(np.asarray(image).astype(np.uint16))
    elif image.mode in ("I", "F"):
        image = _from_array(np.asarray(image))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info.clear()  # Or reading the result again would turn it again.
    return image

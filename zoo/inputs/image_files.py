"""From anything that holds a picture to upright, opaque 8-bit RGB: the pixels that the user sees."""

import io
import os
import struct
from typing import Any, TypeAlias

import numpy as np
import torch
from PIL import ExifTags, Image

from zoo.errors import InputError
from zoo.inputs.sources import SizeCheck, describe, explained, is_file_source, no_size_check, resolve

ImageSource: TypeAlias = "str | os.PathLike[str] | bytes | Image.Image | np.ndarray[Any, Any] | torch.Tensor"

MAX_SOURCE_PIXELS = 160_000_000  # About 0.5 GB decoded. A small file can claim any size.
_WORKING_BYTES = 24  # For each pixel: six copies, on the way from the file to the model's size.
# Pillow's other formats include ones that start outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000", "ICO", "HEIF")
_TRANSPOSES = ("FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90")
_EXIF_TRANSPOSE = {orientation: Image.Transpose[name] for orientation, name in enumerate(_TRANSPOSES, start=2)}


def read_image(
    source: ImageSource, check_size: SizeCheck = no_size_check, *, float_levels: bool = False
) -> Image.Image:
    """Decodes `source` to upright RGB. With `float_levels`, whole floats run to 255 even if none is above 1."""
    name = describe(source, "image")
    with explained(name):
        if isinstance(source, (np.ndarray, torch.Tensor)):
            check_size(source.nbytes * 3)
            source = _from_array(source, holds_float_levels(source, dark=float_levels))
        try:
            return (
                _upright_rgb(source, check_size) if isinstance(source, Image.Image) else _from_file(source, check_size)
            )
        except Image.DecompressionBombError as error:
            raise InputError(f"{name} has over {MAX_SOURCE_PIXELS:,} pixels; scale it down") from error
        except Image.UnidentifiedImageError as error:
            raise InputError(f"{name} is not a picture that zoo reads; use JPEG, PNG or WebP") from error


def holds_float_levels(source: Any, *, dark: bool = False) -> bool:
    """Whether this is an array of 8-bit levels that were cast to floats, as qwen-vl-utils returns frames.

    Zeros and ones alone are black and white, unless the picture is known to be `dark`.
    """
    if isinstance(source, torch.Tensor):
        floating = source.is_floating_point()
    else:
        floating = isinstance(source, np.ndarray) and source.dtype.kind == "f"
    return floating and (dark or bool((source > 1).any())) and bool((source == source.round()).all())


def _from_file(source: Any, check_size: SizeCheck) -> Image.Image:
    if not is_file_source(source):
        raise InputError(f"an image is a path, URL, bytes, PIL image or array, not {type(source).__name__}")
    Image.init()
    file = resolve(source)
    formats = [name for name in _FORMATS if name in Image.OPEN]
    with Image.open(io.BytesIO(file) if isinstance(file, bytes) else file, formats=formats) as image:
        return _upright_rgb(image, check_size)


def _from_array(source: "np.ndarray[Any, Any] | torch.Tensor", float_levels: bool = False) -> Image.Image:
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
    if array.dtype.kind == "b" or (array.dtype.kind == "f" and not float_levels):
        white = 1
    else:
        white = 65535 if array.dtype.kind == "u" and array.itemsize == 2 else 255
    if array.dtype.kind not in "fbiu" or not (array.min() >= 0 and array.max() <= white):
        raise InputError(
            f"an image array holds whole numbers from 0 to 255 or floats from 0 to 1; this {array.dtype} one does not"
        )
    levels = array if white == 255 and array.dtype.kind != "f" else np.rint(array * (255 / white))
    return Image.fromarray(levels.astype(np.uint8))


def on_white(image: Image.Image) -> Image.Image:
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def _orientation(image: Image.Image) -> int:
    """Returns the EXIF orientation. Pillow's `exif_transpose` rewrites every tag, and fails if any is damaged."""
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, TypeError, ValueError, struct.error):
        return 1


def _upright_rgb(image: Image.Image, check_size: SizeCheck) -> Image.Image:
    if image.width * image.height > MAX_SOURCE_PIXELS:
        raise Image.DecompressionBombError
    if not image.width or not image.height:
        raise InputError("the image has no pixels")
    check_size(_WORKING_BYTES * image.width * image.height, source_pixels=image.width * image.height)
    image.load()
    # Pillow opens a 16-bit PGM as 32-bit integers.
    sixteen_bits = image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM")
    if (transpose := _EXIF_TRANSPOSE.get(_orientation(image))) is not None:
        image = image.transpose(transpose)
    if sixteen_bits:  # Pillow would clip these, not scale them.
        image = _from_array(np.asarray(image).astype(np.uint16))
    elif image.mode in ("I", "F"):
        image = _from_array(array := np.asarray(image), holds_float_levels(array))
    image = on_white(image) if image.has_transparency_data else image.convert("RGB")
    image.info.clear()  # Drop the EXIF orientation, so that reading the result again does not rotate it twice.
    return image

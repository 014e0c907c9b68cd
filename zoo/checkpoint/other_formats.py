"""Files of weights that zoo does not read, and what to use in their place."""

from collections.abc import Iterable
from pathlib import PurePath

from zoo.errors import UnsupportedError

_GGUF = 'GGUF; name the file itself, or on the hub its variant, as in "owner/repo:Q4_K_M"'
_PICKLE = (
    "a pickle, which can run code when it is opened; zoo reads only safetensors, "
    "so convert it with safetensors.torch.save_file if you trust it"
)
_BY_SUFFIX = {".gguf": _GGUF, **dict.fromkeys([".bin", ".pt", ".pth", ".ckpt", ".pkl"], _PICKLE)}


def refuse_other_formats(names: Iterable[str], place: object) -> None:
    """Raises if `names`, which has no safetensors, has GGUF or pickles. Names with "model" are reported first."""
    for name in sorted(names, key=lambda name: ("model" not in name.lower(), name)):
        if kind := _BY_SUFFIX.get(PurePath(name).suffix.lower()):
            raise UnsupportedError(f"{name} in {place} is {kind}")


def refuse_other_contents(opening: bytes, path: PurePath) -> None:
    """Raises if a file's first eight bytes are GGUF's or a pickle's. In safetensors they are a length below 2^32."""
    if any(opening[4:]) and opening.startswith((b"GGUF", b"PK\x03\x04", b"\x80\x02", b"\x80\x04", b"\x80\x05")):
        raise UnsupportedError(f"{path} is {_GGUF if opening.startswith(b'GGUF') else _PICKLE}")

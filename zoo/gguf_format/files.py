"""The names of GGUF files: which of them make up one model, and which variant of it they are."""

import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from zoo.errors import ModelNotFoundError

MAGIC = b"GGUF"
_SUFFIX = re.compile(r"(?:-(\d{5})-of-(\d{5}))?\.gguf$", re.IGNORECASE)
_VARIANT = re.compile(
    r"(?<![a-z\d])(?:UD-)?(?:[IT]?Q\d\w*?|B?F16|F32|(?:MX|NV)FP4\w*)(?=(?:[-._]imat(?:rix)?)?$)", re.IGNORECASE
)
_NOT_A_MODEL = re.compile(r"mmproj|^mtp-|^\._", re.IGNORECASE)


def is_gguf(path: Path) -> bool:
    """By its name or, for one that has none of its own, as in Ollama's store, by its first bytes."""
    if not os.path.isfile(path):  # noqa: PTH113  # Path's raises for a long name.
        return False
    if path.suffix or not os.access(path, os.R_OK):
        return path.suffix.lower() == ".gguf"
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def part_names(name: str) -> list[str]:
    """The names of all parts of the model that this file is one of, in their order."""
    suffix = _SUFFIX.search(name)
    if not suffix or not suffix[1] or not int(suffix[2]):
        return [name]
    return [f"{name[: suffix.start(1)]}{part:05}{name[suffix.end(1) :]}" for part in range(1, int(suffix[2]) + 1)]


def models_among(names: Iterable[str]) -> list[str]:
    """The first part of each model."""
    files = (name for name in names if _SUFFIX.search(name) and not _NOT_A_MODEL.search(PurePosixPath(name).name))
    # An importance matrix is stored as GGUF too, and has no variant.
    models = (name for name in files if "imatrix" not in _stem(name).lower() or _VARIANT.search(_stem(name)))
    return sorted({part_names(name)[0] for name in models})


def towers_among(names: Iterable[str]) -> list[str]:
    """The mmproj files. Those in 16 bits come first, since they lose nothing and are half the size of the others."""

    def rank(name: str) -> tuple[int, str]:
        order = ("BF16", "F16", "F32")
        return next((index for index, kind in enumerate(order) if kind in name.upper()), len(order)), name

    files = (name for name in names if _SUFFIX.search(name) and not PurePosixPath(name).name.startswith("._"))
    return sorted((name for name in files if "mmproj" in PurePosixPath(name).name.lower()), key=rank)


def _stem(name: str) -> str:
    return _SUFFIX.sub("", PurePosixPath(name).name)


def variant_of(name: str) -> str:
    """Such as "Q4_K_M", or the file's name if that does not end in one."""
    return match[0] if (match := _VARIANT.search(_stem(name))) else _stem(name)


def with_variant(models: Iterable[str], variant: str) -> list[str]:
    """Those that have this variant or this whole name, in any letter case."""
    wanted = variant.lower().removesuffix(".gguf")

    def names_of(name: str) -> set[str]:
        return {
            label.lower() for label in (variant_of(name), _stem(name), PurePosixPath(name).stem, _SUFFIX.sub("", name))
        }

    return [name for name in models if wanted in names_of(name)]


def choose_variant(names: Iterable[str], variant: str, place: str) -> str:
    """The first part of the one model of this variant."""
    models = models_among(names)
    # Mixtures such as UD-Q4_K_XL are often named without their first letters.
    found = with_variant(models, variant) or with_variant(models, f"UD-{variant}")
    if len(found) > 1:
        raise ModelNotFoundError(f'{place} has {" and ".join(found)}; put one of these after the ":"')
    if not found:
        known = f"it has {', '.join(dict.fromkeys(map(variant_of, models)))}" if models else "it has no GGUF files"
        raise ModelNotFoundError(f'{place} has no variant "{variant}"; {known}')
    return found[0]

"""From what the user typed to a folder: a path, then the local weights folder, then the hub."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from zoo.checkpoint.file_names import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG
from zoo.checkpoint.other_formats import refuse_other_formats
from zoo.errors import (
    CheckpointError,
    HubRefusedError,
    HubUnreachableError,
    InputError,
    ModelNotFoundError,
    UnsupportedError,
    suggestion,
)
from zoo.fields import refuse_dangling_link
from zoo.gguf_format.files import is_gguf, models_among, part_names
from zoo.hub import download as hub
from zoo.hub.names import hub_id_of, short_names, unlisted_hub_id
from zoo.models.config import Config

if TYPE_CHECKING:
    from zoo.gguf_format.checkpoint import GgufCheckpoint

Source = str | os.PathLike[str]


def weights_folders() -> list[Path]:
    """Returns `ZOO_WEIGHTS` if it is set; otherwise `weights/` in the working folder and in a checkout of zoo."""
    if chosen := os.environ.get("ZOO_WEIGHTS"):
        return [Path(chosen).expanduser()]
    return list(dict.fromkeys([Path.cwd() / "weights", Path(__file__).resolve().parents[2] / "weights"]))


def local_models() -> dict[str, Path]:
    """Returns the checkpoints in the weights folders, by "name" or "owner/name". The first folder wins."""
    models: dict[str, Path] = {}
    for root in weights_folders():
        for config in sorted([*root.glob("*/config.json"), *root.glob("*/*/config.json")]):
            models.setdefault(config.parent.relative_to(root).as_posix(), config.parent)
    return models


def find_local(name: str) -> Path | None:
    """Returns the local folder of exactly this name, or else one under another name of the same listed model."""
    models = local_models()
    exact = [folder for local, folder in models.items() if local.lower() == name.lower()]
    alike = [folder for local, folder in models.items() if hub_id_of(local) and hub_id_of(local) == hub_id_of(name)]
    return next(iter(exact + alike), None)


def is_checkpoint(path: str | Path) -> bool:
    return bool(path) and os.path.isfile(Path(path, "config.json"))  # noqa: PTH113  # Path's raises for a long name.


def locate(
    source: Source, revision: str | None, approve: Callable[[Config], object] | None, *, vision: bool = True
) -> Path:
    """Returns the checkpoint's folder, or its one file, and downloads it if need be.

    `approve` sees its config first, and can raise before any weights are downloaded. None says that it needs no config.
    A GGUF file has its config inside, so it is left to the caller. With `vision`, its mmproj is downloaded too.
    """
    location = _resolve(source, revision, needs_config=approve is not None)
    if isinstance(location, str):
        with _hint_at_mistyped_path(location, source):
            if ":" in location:
                return hub.fetch_gguf(location, revision, vision=vision)
            return hub.fetch(location, revision, approve)
    if is_gguf(location):
        return location
    if location.is_file() and location.suffix != ".safetensors":
        refuse_other_formats([location.name], location.parent)
        raise UnsupportedError(f"{location} is a file; name a folder with config.json and safetensors weights")
    if approve:
        if not is_checkpoint(folder_of(location)):
            raise CheckpointError(f"there is no config.json beside {location}; give one with config=")
        approve(Config.read(folder_of(location)))
    return location


def locate_config(source: Source, revision: str | None = None, *, inputs: bool) -> Path:
    """Returns the config file, from its path or any name of a model. With `inputs`, fetches the tokenizer too."""
    location = _resolve(source, revision, needs_config=True)
    if isinstance(location, str):
        with _hint_at_mistyped_path(location, source):
            if ":" in location:
                return hub.fetch_gguf(location, revision, vision=True)
            location = hub.fetch_settings(location, revision, inputs=inputs)
    if is_gguf(location):
        return location
    if location.is_file() and location.suffix != ".safetensors":
        refuse_other_formats([location.name], location.parent)
        return location
    return folder_of(location) / CONFIG


def open_gguf(path: Path, *, vision: bool = True, mmproj: object = None) -> "GgufCheckpoint":
    from zoo.gguf_format.checkpoint import GgufCheckpoint  # The gguf package takes a tenth of a second to import.

    return GgufCheckpoint.open(path, vision=vision, mmproj=mmproj)


def config_of(path: Path) -> Config:
    """Reads the config from the file that `locate_config` returns."""
    return open_gguf(path).config() if is_gguf(path) else Config.read(path)


def input_folder_of(path: Path) -> contextlib.AbstractContextManager[Path]:
    """Gives the folder with the tokenizer and its like: `path` itself, or a temporary one for a GGUF file."""
    return open_gguf(path).input_folder() if is_gguf(path) else contextlib.nullcontext(path)


def local_adapter(source: object) -> Path | None:
    """Returns the folder of this name, here or in a weights folder, if it holds an adapter."""
    if not isinstance(source, (str, os.PathLike)) or not (name := os.fspath(source).strip()):
        return None
    paths = [_path_of(name), *(root / name for root in weights_folders())]
    folders = (path.parent if path.name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS) else path for path in paths)
    return next((folder for folder in folders if os.path.lexists(folder / ADAPTER_CONFIG)), None)


def adapter_named(source: Source, revision: str | None, *, config_only: bool) -> tuple[Path | None, str | None]:
    """Returns the folder if `source` names an adapter, and the revision unless it was used up in finding that."""
    if folder := local_adapter(source):
        return folder, revision
    if isinstance(source, str) and hub_id_of(source.strip()):
        return None, revision
    location = _resolve(source, revision, needs_config=False)
    if isinstance(location, str) and ":" not in location:
        with _hint_at_mistyped_path(location, source):
            if hub.holds_adapter(location, revision, config_only=config_only):
                return hub.fetch_adapter(location, revision, config_only=config_only), None
    return None, revision


def locate_adapter(source: object) -> Path:
    if folder := local_adapter(source):
        return folder
    if not isinstance(source, (str, os.PathLike)):
        raise InputError(f"adapter must be a folder or a hub id, not {source!r}")
    if os.path.exists(source):  # noqa: PTH110
        hint = _nested_model_hint(Path(source))
        raise CheckpointError(f"{source} has no {ADAPTER_CONFIG}; name the folder that holds the adapter's files{hint}")
    if _is_hub_id(source):
        with _hint_at_mistyped_path(hub_id := str(source).strip(), source):
            return hub.fetch_adapter(hub_id)
    raise ModelNotFoundError(f'no adapter or folder is called "{source}"')


def lasting_name(source: Source) -> str:
    """Returns a name that finds the same model from any working folder."""
    location = _resolve(source, None, needs_config=True)
    if isinstance(location, str):
        return location
    is_the_path_given = location == _path_of(os.fspath(source).strip())
    return str(location.absolute()) if is_the_path_given else hub_id_of(str(source).strip()) or str(location.absolute())


def _path_of(name: str) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111  # Path.expanduser raises for an unknown user.


def _is_hub_id(source: Source) -> bool:
    return isinstance(source, str) and bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source.strip()))


@contextlib.contextmanager
def _hint_at_mistyped_path(hub_id: str, typed: Source) -> Iterator[None]:
    """Extends the hub's error if a path may be meant: for a bare name, or for "out/name" if "out" is a folder."""
    try:
        yield
    except (ModelNotFoundError, HubUnreachableError, HubRefusedError) as error:
        if "/" not in str(typed) and not hub_id_of(hub_id):
            raise ModelNotFoundError(f'no listed model or folder is called "{typed}", and {error}') from error
        path = Path(hub_id.partition(":")[0])
        if isinstance(error, HubRefusedError) or hub_id_of(hub_id) or not os.path.isdir(path.parent):  # noqa: PTH112
            raise
        nearest = suggestion(path.name, (entry.name for entry in path.parent.glob("*")))
        raise ModelNotFoundError(f'no model or folder is called "{hub_id}"{nearest}, and {error}') from error


def _nested_model_hint(folder: Path) -> str:
    """Returns a clause naming a model further inside: a trainer's latest checkpoint, or a cached snapshot."""
    patterns = (f"*/{CONFIG}", f"*/{ADAPTER_CONFIG}", f"snapshots/*/{CONFIG}")
    inside = [file.parent for pattern in patterns for file in folder.glob(pattern)]
    return f", such as {max(inside, key=lambda path: (len(path.name), path.name))}" if inside else ""


def folder_of(path: Path) -> Path:
    return path if path.is_dir() else path.parent


def _only_gguf(folder: Path) -> Path | None:
    """Returns the GGUF model of a folder that has no safetensors. Raises if there are several."""
    names = [file.name for file in folder.glob("*")]
    if any(name.endswith(".safetensors") for name in names) or not (models := models_among(names)):
        return None
    if len(models) > 1:
        raise CheckpointError(f"{folder} has several GGUF models; name one of {', '.join(models[:8])}")
    return folder / next(name for name in part_names(models[0]) if name in names)


def _resolve(source: Source, revision: str | None, *, needs_config: bool) -> Path | str:
    """Returns a path that exists, or a hub id, which for a GGUF file ends in ":" and its variant."""
    if not isinstance(source, (str, os.PathLike)) or not os.fspath(source).strip():
        raise InputError(f'a model is a name such as "Qwen3-0.6B", a hub id or a folder, not {source!r}')
    name = os.fspath(source).strip()
    path = _path_of(name)
    is_folder = os.path.isdir(path)  # noqa: PTH112
    if is_folder and not hub_id_of(name) and (gguf := _only_gguf(path)):
        path, is_folder = gguf, False
    if is_checkpoint(path) or (is_folder and not needs_config) or (os.path.isfile(path) and not hub_id_of(name)):  # noqa: PTH113
        if revision is not None:
            kind = "folder" if is_folder else "file"
            raise InputError(f"revision= chooses a version on the hub, and {path} is a {kind}")
        return path
    if location := (revision is None and find_local(name)) or hub_id_of(name):
        return location
    if is_folder:
        refuse_dangling_link(path / CONFIG)
        if (path / ADAPTER_CONFIG).exists():
            raise CheckpointError(f"{path} holds an adapter, and a whole model is needed here; name its base")
        if any(path.glob("*.safetensors")):
            raise CheckpointError(f"{path} has no config.json; put it there, or give it with config=")
        refuse_other_formats((file.name for file in path.iterdir()), path)
        hint = _nested_model_hint(path)
        raise CheckpointError(f"{path} has no config.json; name the folder that holds the checkpoint's files{hint}")
    hub_id, _, variant = name.removeprefix("hf.co/").partition(":")
    if isinstance(source, str) and variant and _is_hub_id(hub_id):
        return f"{hub_id}:{variant}"
    if _is_hub_id(source) and not (name.lower().endswith(".gguf") and os.path.isdir(path.parent)):  # noqa: PTH112
        return name
    refuse_dangling_link(path)
    if (
        isinstance(source, str)
        and not name.lower().endswith((".gguf", ".safetensors"))
        and (qwens := unlisted_hub_id(hub_id))
    ):
        return f"{qwens}:{variant}" if variant else (revision is None and find_local(qwens)) or qwens
    if page := re.match(r"(?:https?://)?(?:huggingface|hf)\.co/([^/]+/[^/?#]+)", name):
        raise ModelNotFoundError(f'{name} is the address of a web page; give the model\'s id, "{page[1]}"')
    nearest = suggestion(path.name, [*short_names(), *local_models()])
    raise ModelNotFoundError(f'no model or folder is called "{name}"{nearest}; `zoo list` shows the names')

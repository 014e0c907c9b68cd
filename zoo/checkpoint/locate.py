"""From what the user typed to a folder: a path, then the local weights folder, then the hub."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from zoo.checkpoint import hub
from zoo.checkpoint.names import MODELS, hub_id_of
from zoo.errors import CheckpointError, InputError, ModelNotFoundError, UnsupportedError, suggestion
from zoo.models.config import Config


def weights_folders() -> list[Path]:
    """`ZOO_WEIGHTS` if it is set; otherwise `weights/` in the working folder and in a checkout of zoo."""
    if chosen := os.environ.get("ZOO_WEIGHTS"):
        return [Path(chosen).expanduser()]
    return list(dict.fromkeys([Path.cwd() / "weights", Path(__file__).resolve().parents[2] / "weights"]))


def local_models() -> dict[str, Path]:
    """The checkpoints in the weights folders, by "name" or "owner/name". The first folder wins."""
    found: dict[str, Path] = {}
    for root in weights_folders():
        for config in sorted([*root.glob("*/config.json"), *root.glob("*/*/config.json")]):
            found.setdefault(config.parent.relative_to(root).as_posix(), config.parent)
    return found


def find_local(name: str) -> Path | None:
    """A folder of exactly this name, or else one under any other name of the same listed model."""
    models = local_models()
    exact = [folder for local, folder in models.items() if local.lower() == name.lower()]
    alike = [folder for local, folder in models.items() if hub_id_of(local) and hub_id_of(local) == hub_id_of(name)]
    return next(iter(exact + alike), None)


def is_checkpoint(path: str | Path) -> bool:
    return bool(path) and os.path.isfile(Path(path, "config.json"))  # noqa: PTH113  # Path's raises for a long name.


def locate(source: str | os.PathLike[str], revision: str | None, approve: Callable[[Config], object]) -> Path:
    """The checkpoint's folder. `approve` sees its config first, and can raise before any weights are downloaded."""
    if not isinstance(source, (str, os.PathLike)) or not str(source).strip():
        raise InputError(f'a model is a name such as "Qwen3-0.6B", a hub id or a folder, not {source!r}')
    name = os.fspath(source).strip()
    path = Path(os.path.expanduser(name))  # noqa: PTH111  # Path.expanduser raises for an unknown user.
    if is_checkpoint(path):
        if revision is not None:
            raise InputError(f"revision= chooses a version on the hub, and {path} is a folder")
        folder: Path | None = path
    else:
        folder = find_local(name) if revision is None else None
    if folder is not None:
        approve(Config.read(folder))
        return folder

    if hub_id := hub_id_of(name):
        return hub.fetch(hub_id, revision, approve)
    if os.path.isdir(path):  # noqa: PTH112
        raise CheckpointError(f"{path} has no config.json; name the folder that holds the checkpoint's files")
    if os.path.exists(path):  # noqa: PTH110
        raise UnsupportedError(f"{path} is a file; name a folder with config.json and safetensors weights")
    if isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not path.parent.is_dir():
        return hub.fetch(name, revision, approve)
    nearest = suggestion(path.name, [*MODELS, *local_models()])
    raise ModelNotFoundError(f'no model or folder is called "{name}"{nearest}; `zoo list` shows the names')

"""Checkpoints on the Hugging Face hub, and in its local cache."""

import contextlib
import errno
from collections.abc import Callable, Iterator
from pathlib import Path

import huggingface_hub
import huggingface_hub.constants
import huggingface_hub.errors

from zoo.checkpoint.names import MODELS
from zoo.checkpoint.tensors import INDEX, SINGLE, shard_names
from zoo.errors import (
    CheckpointError,
    HubRefusedError,
    HubUnreachableError,
    ModelNotFoundError,
    UnsupportedError,
    ZooError,
    suggestion,
)
from zoo.models.config import Config

SMALL_FILES = [
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
    INDEX,
]


def cached(hub_id: str, revision: str | None = None) -> Path | None:
    """The cached snapshot, if it has the config and all the weights."""
    config = huggingface_hub.try_to_load_from_cache(hub_id, "config.json", revision=revision)
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    return folder if all((folder / name).exists() for name in shard_names(folder)) else None


def fetch(hub_id: str, revision: str | None, approve: Callable[[Config], object]) -> Path:
    """A complete cached copy is used without asking the hub, unless `revision` asks for what a branch holds now."""
    with _explained(hub_id):
        folder = cached(hub_id, revision)
    if folder is None or revision is not None or not _has_inputs(folder):
        try:
            return _download(hub_id, revision, approve)
        except (HubUnreachableError, HubRefusedError):
            if folder is None:
                raise
    approve(Config.read(folder))
    return folder


def _has_inputs(folder: Path) -> bool:
    """Another library may have cached only the weights."""
    pictures = Config.read(folder).vision is None or any(folder.glob("*processor_config.json"))
    return pictures and (folder / "tokenizer.json").exists()


def _download(hub_id: str, revision: str | None, approve: Callable[[Config], object]) -> Path:
    with _explained(hub_id):
        folder = Path(huggingface_hub.hf_hub_download(hub_id, "config.json", revision=revision)).parent
    approve(Config.read(folder))
    commit = folder.name  # Every file comes from the commit that gave the config, even if the branch moves meanwhile.

    def get(names: list[str]) -> None:
        for name in names:
            huggingface_hub.hf_hub_download(hub_id, name, revision=commit)

    with _explained(hub_id):
        present = {file.rfilename for file in huggingface_hub.model_info(hub_id, revision=revision).siblings or ()}
        if not present & {SINGLE, INDEX}:
            raise UnsupportedError(f"{hub_id} has no {SINGLE} and no {INDEX}; zoo reads only safetensors")
        get([name for name in SMALL_FILES if name in present])
        get([SINGLE] if SINGLE in present else shard_names(folder))  # Last, so that whole weights mean a whole copy.
    return folder


@contextlib.contextmanager
def _explained(hub_id: str) -> Iterator[None]:
    """Says whether the hub refused or never answered, which its client reports with the same exception."""
    try:
        yield
    except ZooError:
        raise
    except Exception as error:
        raise _explain(error, hub_id) from error


def _explain(error: Exception, hub_id: str) -> ZooError:
    errors = huggingface_hub.errors
    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error
    status = getattr(getattr(cause, "response", None), "status_code", None)
    by_hand = f"put its files in weights/{hub_id}"
    if isinstance(cause, errors.RevisionNotFoundError):
        return ModelNotFoundError(f"{hub_id} has no such revision on the hub")
    if isinstance(cause, errors.RemoteEntryNotFoundError):
        return CheckpointError(f"{hub_id} on the hub lacks {str(cause.response.url).rpartition('/')[2]}")
    unknown = isinstance(cause, (errors.RepositoryNotFoundError, errors.HFValidationError)) or status == 404
    nearest = "" if hub_id in MODELS.values() else suggestion(hub_id, MODELS.values())
    if unknown and not isinstance(cause, errors.GatedRepoError):
        return ModelNotFoundError(f"the hub has no model {hub_id}{nearest}; if it is private, run `hf auth login`")
    if status is not None and status < 500:
        return HubRefusedError(
            f"the hub refused {hub_id} with HTTP {status}{nearest}; run `hf auth login` for access, or {by_hand}"
        )
    if isinstance(cause, OSError) and (cause.filename or cause.errno == errno.ENOSPC):
        return CheckpointError(f"cannot store {hub_id}: {cause}; free some space, or set HF_HOME to another folder")
    reason = "HF_HUB_OFFLINE is set" if huggingface_hub.constants.HF_HUB_OFFLINE else str(cause).partition("\n")[0]
    return HubUnreachableError(
        f"the hub is unreachable ({reason or type(cause).__name__}) and {hub_id} is not cached; "
        f"check the connection, or {by_hand}"
    )

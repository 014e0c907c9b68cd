"""Checkpoints on the Hugging Face hub, and in its local cache."""

import contextlib
import errno
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import huggingface_hub
import huggingface_hub.constants
import huggingface_hub.errors

from zoo.checkpoint.formats import refuse_other_formats
from zoo.checkpoint.input_files import needed_among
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
from zoo.fields import has_tokenizer
from zoo.models.config import Config

CONFIG = "config.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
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


def _snapshot(hub_id: str, revision: str | None, names: Sequence[str]) -> Path | None:
    """The cached folder, if it has any of these files."""
    found = (huggingface_hub.try_to_load_from_cache(hub_id, name, revision=revision) for name in names)
    return next((Path(path).parent for path in found if isinstance(path, str)), None)


def cached(hub_id: str, revision: str | None = None, *, own_config: bool = True) -> Path | None:
    """The cached snapshot, if it has the config and all the weights."""
    folder = _snapshot(hub_id, revision, [CONFIG] if own_config else [SINGLE, INDEX])
    return folder if folder and all((folder / name).exists() for name in shard_names(folder)) else None


def fetch(hub_id: str, revision: str | None, approve: Callable[[Config], object] | None) -> Path:
    """The whole checkpoint. `approve` sees its config first; None says that the config is not needed."""
    with _explained(hub_id):
        folder = cached(hub_id, revision, own_config=approve is not None)
    whole = folder is not None and (approve is None or _has_inputs(folder))
    folder = _prefer_cache(folder, whole and revision is None, lambda: _download(hub_id, revision, approve, True))
    if approve:
        approve(Config.read(folder))
    return folder


def fetch_settings(hub_id: str, revision: str | None, *, inputs: bool) -> Path:
    """The config alone, or with `inputs` everything but the weights."""
    with _explained(hub_id):
        folder = _snapshot(hub_id, revision, [CONFIG])
    whole = folder is not None and (not inputs or _has_inputs(folder))
    return _prefer_cache(
        folder,
        whole and revision is None,
        lambda: _download(hub_id, revision, lambda config: None, False) if inputs else _get_config(hub_id, revision),
    )


def fetch_adapter(hub_id: str) -> Path:
    def download() -> Path:
        with _explained(hub_id):
            folder = Path(huggingface_hub.hf_hub_download(hub_id, ADAPTER_CONFIG)).parent
            if ADAPTER_WEIGHTS not in (present := _listing(hub_id, None)):
                refuse_other_formats(present, hub_id)
            return Path(huggingface_hub.hf_hub_download(hub_id, ADAPTER_WEIGHTS, revision=folder.name)).parent

    with _explained(hub_id):
        folder = _snapshot(hub_id, None, [ADAPTER_WEIGHTS])
    return _prefer_cache(folder, folder is not None and (folder / ADAPTER_CONFIG).exists(), download)


def _prefer_cache(folder: Path | None, enough: bool, download: Callable[[], Path]) -> Path:
    """A copy that is `enough` is used without asking the hub, and any copy if the hub will not answer."""
    if folder and enough:
        return folder
    try:
        return download()
    except (HubUnreachableError, HubRefusedError):
        if folder is None:
            raise
        return folder


def _has_inputs(folder: Path) -> bool:
    """Another library may have cached only the weights."""
    pictures = Config.read(folder).vision is None or any(folder.glob("*processor_config.json"))
    return pictures and has_tokenizer(folder)


def _listing(hub_id: str, revision: str | None) -> set[str]:
    return {file.rfilename for file in huggingface_hub.model_info(hub_id, revision=revision).siblings or ()}


def _get_config(hub_id: str, revision: str | None) -> Path:
    with _explained(hub_id):
        try:
            return Path(huggingface_hub.hf_hub_download(hub_id, CONFIG, revision=revision)).parent
        except huggingface_hub.errors.RemoteEntryNotFoundError:
            if not (present := _listing(hub_id, revision)) & {SINGLE, INDEX}:
                refuse_other_formats(present, hub_id)
            raise


def _download(hub_id: str, revision: str | None, approve: Callable[[Config], object] | None, weights: bool) -> Path:
    folder = None
    if approve:
        folder = _get_config(hub_id, revision)
        approve(Config.read(folder))

    def get(name: str) -> Path:
        # Every file comes from the commit that gave the first, even if the branch moves meanwhile.
        path = huggingface_hub.hf_hub_download(hub_id, name, revision=folder.name if folder else revision)
        return Path(path).parents[name.count("/")]

    with _explained(hub_id):
        present = _listing(hub_id, revision)
        if weights and not present & {SINGLE, INDEX}:
            refuse_other_formats(present, hub_id)
            raise UnsupportedError(f"{hub_id} has no {SINGLE} and no {INDEX}; zoo reads only safetensors")
        for name in (*needed_among(present), INDEX):
            if name in present:
                folder = get(name)
        if weights:  # Last, so that whole weights mean a whole copy.
            for name in shard_names(folder) if folder and SINGLE not in present else [SINGLE]:
                folder = get(name)
    assert folder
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

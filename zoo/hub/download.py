"""Checkpoints and adapters on the Hugging Face hub. A whole copy in its local cache is used without asking it."""

import contextlib
import glob
import warnings
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from pathlib import Path

import huggingface_hub
import huggingface_hub.constants

from zoo.checkpoint.file_names import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, INDEX, SINGLE
from zoo.checkpoint.input_files import needed_among
from zoo.checkpoint.other_formats import refuse_other_formats
from zoo.checkpoint.tensors import shard_names
from zoo.errors import CheckpointError, HubRefusedError, HubUnreachableError, UnsupportedError, ZooError
from zoo.gguf_format.files import choose_variant, models_among, part_names, towers_among, variant_of, with_variant
from zoo.hub.cache import (
    ANY_TOWER,
    cached,
    cached_gguf,
    has_no_weights,
    may_lack_tower,
    missing_inputs,
    record_absence,
    record_absences,
    snapshot_with,
    variant_mark,
)
from zoo.hub.errors import Result, call_hub
from zoo.models.config import Config


class _Repository:
    """One revision on the hub. Every file comes from the commit that gave the first, even if the branch moves."""

    def __init__(self, hub_id: str, revision: str | None, retry: bool = True) -> None:
        """Without `retry`, a busy hub is not waited for, as suits a caller who has a cached copy."""
        self.hub_id, self._revision = hub_id, revision
        self._retry = retry

    def _call_hub(self, call: Callable[[], Result]) -> Result:
        return call_hub(self.hub_id, call, self._retry)

    @cached_property
    def files(self) -> set[str]:
        timeout = huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT
        info = self._call_hub(lambda: huggingface_hub.model_info(self.hub_id, revision=self._revision, timeout=timeout))
        return {file.rfilename for file in info.siblings or ()}

    @property
    def has_weights(self) -> bool:
        return bool(self.files & {SINGLE, INDEX})

    def get(self, name: str) -> Path:
        """Download one file. Returns the snapshot's folder."""
        self._require([name])
        path = self._call_hub(lambda: huggingface_hub.hf_hub_download(self.hub_id, name, revision=self._revision))
        snapshot = Path(path).parents[name.count("/")]
        self._revision = snapshot.name
        return snapshot

    def complete(self, snapshot: Path, names: Iterable[str] = ()) -> Path:
        """Download into the snapshot, in parallel, these files and all input files that it lacks."""
        missing = [name for name in (*needed_among(self.files), *names) if not (snapshot / name).exists()]
        self._require(missing)
        if missing:
            patterns = [glob.escape(name) for name in missing]
            download = partial(huggingface_hub.snapshot_download, revision=snapshot.name, allow_patterns=patterns)
            self._call_hub(lambda: download(self.hub_id))
        # If its request for the list of files fails, snapshot_download returns the folder as it is, and says nothing.
        for name in missing:
            if not (snapshot / name).exists():
                self.get(name)
        record_absences(snapshot, self.files)
        return snapshot

    def refuse_other_formats(self) -> None:
        if variants := list(dict.fromkeys(map(variant_of, models_among(self.files)))):
            example = f"{self.hub_id}:{'Q4_K_M' if 'Q4_K_M' in variants else variants[0]}"
            raise UnsupportedError(f'{self.hub_id} has GGUF files ({", ".join(variants)}); name one, as in "{example}"')
        refuse_other_formats(self.files, self.hub_id)

    def _require(self, names: Iterable[str]) -> None:
        if absent := [name for name in names if name not in self.files]:
            if not self.has_weights and ADAPTER_WEIGHTS not in self.files:
                self.refuse_other_formats()
            if absent[0] == CONFIG and ADAPTER_CONFIG in self.files:
                raise CheckpointError(
                    f"{self.hub_id} holds an adapter, and a whole model is needed here; name its base"
                )
            raise CheckpointError(f"{self.hub_id} on the hub lacks {absent[0]}")


def fetch(hub_id: str, revision: str | None, approve: Callable[[Config], object] | None) -> Path:
    """Fetches the whole checkpoint. `approve` sees its config first; None says that the config is not needed."""

    def download(repository: _Repository) -> Path:
        if approve:
            approve(Config.read(repository.get(CONFIG)))
        if not repository.has_weights:
            repository.refuse_other_formats()
            raise UnsupportedError(f"{hub_id} has no {SINGLE} and no {INDEX}; zoo reads only safetensors")
        if ADAPTER_WEIGHTS in repository.files:
            warnings.warn(
                f'{hub_id} holds an adapter too, which is not applied; unless it is merged, give adapter="{hub_id}"',
                stacklevel=1,
            )
        if SINGLE in repository.files:
            return repository.complete(repository.get(CONFIG if CONFIG in repository.files else SINGLE), [SINGLE])
        snapshot = repository.get(INDEX)
        return repository.complete(snapshot, shard_names(snapshot))

    snapshot = _prefer_cache(hub_id, revision, cached(hub_id, revision, needs_config=approve is not None), download)
    if approve:
        approve(Config.read(snapshot))
    return snapshot


def fetch_gguf(name: str, revision: str | None, *, vision: bool) -> Path:
    """Fetches the parts of "owner/repo:variant", and with `vision` any mmproj. Returns the first part."""
    hub_id, _, variant = name.partition(":")

    def download(repository: _Repository) -> Path:
        parts = part_names(choose_variant(repository.files, variant, hub_id))
        towers = towers_among(repository.files)
        for file in (*parts, *towers[:vision]):
            snapshot = repository.get(file)
        if not towers:
            record_absence(snapshot, ANY_TOWER)
        if not with_variant(parts, variant):
            record_absence(snapshot, variant_mark(variant))
        return snapshot / parts[0]

    path = cached_gguf(hub_id, revision, variant)
    if path and revision is None and not (vision and may_lack_tower(hub_id, path)):
        return path
    try:
        return download(_Repository(hub_id, revision, retry=path is None))
    except (HubUnreachableError, HubRefusedError):
        if path is None:
            raise
        return path


def fetch_settings(hub_id: str, revision: str | None, *, inputs: bool) -> Path:
    """Fetches the config alone, or with `inputs` everything but the weights."""

    def download(repository: _Repository) -> Path:
        snapshot = repository.get(CONFIG)
        return repository.complete(snapshot) if inputs else snapshot

    return _prefer_cache(hub_id, revision, snapshot_with(hub_id, revision, [CONFIG]), download, inputs=inputs)


def fetch_adapter(hub_id: str, revision: str | None = None, *, config_only: bool = False) -> Path:
    """Fetches an adapter with the input files beside it."""

    def download(repository: _Repository) -> Path:
        snapshot = repository.get(ADAPTER_CONFIG)
        return snapshot if config_only else repository.complete(snapshot, [ADAPTER_WEIGHTS])

    snapshot = snapshot_with(hub_id, revision, [ADAPTER_CONFIG])
    usable = snapshot and (config_only or (snapshot / ADAPTER_WEIGHTS).exists())
    return _prefer_cache(hub_id, revision, snapshot if usable else None, download, inputs=not config_only)


def holds_adapter(hub_id: str, revision: str | None, *, config_only: bool) -> bool:
    """Whether the repository has an adapter and no model. Some trainers save a config.json beside an adapter."""
    if snapshot_with(hub_id, revision, [SINGLE, INDEX]):
        return False
    if snapshot := snapshot_with(hub_id, revision, [ADAPTER_CONFIG]):
        if not has_no_weights(snapshot):
            repository = _Repository(hub_id, snapshot.name, retry=False)
            with contextlib.suppress(ZooError):  # The cached adapter is then all that can be loaded.
                record_absences(snapshot, repository.files)
                return not repository.has_weights
        return True
    if config_only and snapshot_with(hub_id, revision, [CONFIG]):
        return False
    repository = _Repository(hub_id, revision)
    return ADAPTER_CONFIG in repository.files and not repository.has_weights


def _prefer_cache(
    hub_id: str, revision: str | None, snapshot: Path | None, download: Callable[[_Repository], Path],
    *, inputs: bool = True,
) -> Path:  # fmt: skip
    """Use a cached `snapshot`, unless a revision is named and the hub answers. With `inputs`, fetch those it lacks."""
    if snapshot is None:
        return download(_Repository(hub_id, revision))
    missing = missing_inputs(hub_id, snapshot) if inputs else []
    # A cached copy of a private repository must load for someone who is not logged in, to whom the hub denies it.
    tolerated = ZooError if revision is None else (HubUnreachableError, HubRefusedError)
    try:
        if revision is not None:
            return download(_Repository(hub_id, revision))
        if missing:
            _Repository(hub_id, snapshot.name, retry=False).complete(snapshot)
    except tolerated as error:
        if missing:
            warnings.warn(
                f"the cached copy of {hub_id} lacks {', '.join(missing)}; if the repository has any of them, sampling "
                f"and prompts may differ from its own until they can be fetched ({str(error).partition(';')[0]})",
                stacklevel=1,
            )
    return snapshot

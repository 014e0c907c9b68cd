"""What the hub's local cache holds of a repository, and whether that is all that zoo needs. Nothing here asks the hub.

Every library caches only the files that it reads, so a file that is not in a snapshot may still be on the hub.
"""

import contextlib
import re
import urllib.parse
from collections.abc import Collection, Sequence
from pathlib import Path

import huggingface_hub
import huggingface_hub.constants
import huggingface_hub.errors

from zoo.checkpoint.file_names import CONFIG, INDEX, SINGLE
from zoo.checkpoint.input_files import INPUT_FILES, PROCESSOR_FILES, TEMPLATE_FILES, VOCABULARY_FILES, needed_among
from zoo.checkpoint.tensors import shard_names
from zoo.fields import Fields
from zoo.gguf_format.files import models_among, part_names, towers_among, with_variant

ANY_TOWER = "mmproj-of-any-kind"  # the name under which it is noted that a repository has none


def snapshot_with(hub_id: str, revision: str | None, names: Sequence[str]) -> Path | None:
    """Returns the cached folder of this revision, if it has any of these files."""
    try:
        paths = [huggingface_hub.try_to_load_from_cache(hub_id, name, revision=revision) for name in names]
    except huggingface_hub.errors.HFValidationError:  # No repository can have this id, as asking the hub will say.
        return None
    return next((Path(path).parent for path in paths if isinstance(path, str)), None)


def cached(hub_id: str, revision: str | None = None, *, needs_config: bool = True) -> Path | None:
    """Returns the cached snapshot, if it has the config and all the weights."""
    folder = snapshot_with(hub_id, revision, [CONFIG] if needs_config else [SINGLE, INDEX])
    return folder if folder and all((folder / name).exists() for name in shard_names(folder)) else None


def missing_inputs(hub_id: str, snapshot: Path) -> list[str]:
    """Returns the input files that the snapshot lacks, and that the repository has or is likely to have."""
    listing = _cached_listing(hub_id, snapshot)
    wanted = _usual_files(snapshot) if listing is None else needed_among(listing)
    return [name for name in wanted if not (snapshot / name).exists() and not _absence_mark(snapshot, name).exists()]


def record_absences(snapshot: Path, listing: Collection[str]) -> None:
    """Note in the cache, as the hub's client does, which input and weight files the repository does not have."""
    for name in {*INPUT_FILES, SINGLE, INDEX}.difference(listing):
        record_absence(snapshot, name)


def record_absence(snapshot: Path, name: str) -> None:
    with contextlib.suppress(OSError):  # With a cache that cannot be written, the next start asks the hub again.
        _absence_mark(snapshot, name).parent.mkdir(parents=True, exist_ok=True)
        _absence_mark(snapshot, name).touch()


def _repository_folder(hub_id: str) -> Path:
    return Path(huggingface_hub.constants.HF_HUB_CACHE, "--".join(["models", *hub_id.split("/")]))


def _files_in(snapshot: Path) -> list[str]:
    return [file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*") if file.is_file()]


def variant_mark(variant: str) -> str:
    """The name under which it is noted that a repository has no variant of exactly this name."""
    return f"variant-{urllib.parse.quote(variant.lower(), safe='')}"


def cached_gguf(hub_id: str, revision: str | None, variant: str) -> Path | None:
    """Returns the first part of this variant, if the cache has all its parts.

    Fetching another variant later may have moved the branch on, so without a `revision` older snapshots count too.
    """
    folder = _repository_folder(hub_id)
    reference = folder / "refs" / (revision or "main")
    current = folder / "snapshots" / (reference.read_text().strip() if reference.is_file() else revision or "main")
    older = sorted(folder.glob("snapshots/*"), key=lambda path: -path.stat().st_mtime) if revision is None else []
    for snapshot in (current, *older):
        names = _files_in(snapshot)
        found = with_variant(models_among(names), variant)
        if _absence_mark(snapshot, variant_mark(variant)).exists():
            found = with_variant(models_among(names), f"UD-{variant}")
        if len(found) == 1 and set(part_names(found[0])) <= set(names):
            return snapshot / found[0]
    return None


def may_lack_tower(hub_id: str, path: Path) -> bool:
    """Whether the snapshot of this GGUF file has no mmproj, and the repository is not known to have none."""
    snapshots = _repository_folder(hub_id) / "snapshots"
    snapshot = snapshots / path.relative_to(snapshots).parts[0]
    return not towers_among(_files_in(snapshot)) and not _absence_mark(snapshot, ANY_TOWER).exists()


def has_no_weights(snapshot: Path) -> bool:
    """Whether the repository itself, and not only this copy of it, is known to have no weights."""
    return all(_absence_mark(snapshot, name).exists() for name in (SINGLE, INDEX))


def _absence_mark(snapshot: Path, name: str) -> Path:
    return snapshot.parents[1] / ".no_exist" / snapshot.name / name


def _cached_listing(hub_id: str, snapshot: Path) -> set[str] | None:
    """Returns the commit's list of files, which newer clients cache whenever they download a snapshot."""
    if read_listing := getattr(huggingface_hub, "get_cached_repo_tree", None):
        with contextlib.suppress(huggingface_hub.errors.CachedRepoTreeNotFoundError):
            return {file.path for file in read_listing(hub_id, revision=snapshot.name)}
    return None


def _usual_files(snapshot: Path) -> list[str]:
    """Returns the files that usually hold each kind of setting which no file in the snapshot gives."""
    present = {name for name in INPUT_FILES if (snapshot / name).exists()}
    usual = ["generation_config.json", "tokenizer_config.json"]
    if "tokenizer.json" not in present:
        usual += [*VOCABULARY_FILES, "added_tokens.json", "special_tokens_map.json"]
    tokenizer_settings = Fields.read(snapshot / "tokenizer_config.json", optional=True)
    if present.isdisjoint(TEMPLATE_FILES) and "chat_template" not in tokenizer_settings:
        usual += TEMPLATE_FILES
    config = Fields.read(snapshot / CONFIG, optional=True)
    # sentence-transformers saves a decoder without its head, and other models that have its files say so by name.
    classes = config.values.get("architectures")
    is_headless = isinstance(classes, list) and any(str(name).endswith("Model") for name in classes)
    if is_headless or re.search("embed|rerank", snapshot.parents[1].name, re.IGNORECASE):
        usual.append("modules.json")
    if "vision_config" in config:
        combined = Fields.read(snapshot / "processor_config.json", optional=True)
        if lacking := [name for key, name in PROCESSOR_FILES.items() if key not in combined and name not in present]:
            usual += [*lacking, "processor_config.json"]
    return usual

"""Finding the files that a killed save left behind, so that the next save can remove them.

A file is reported only if a save is known to have written it, or to have been about to remove it.
"""

import contextlib
import hashlib
import json
import uuid
from collections.abc import Iterable
from pathlib import Path

import safetensors

SHARD_MARK = "zoo_shard"  # The metadata key under which a shard records the file name that it was saved as.
_JOURNAL = "obsolete.json"
_SCRATCH = ".saving-" + "[0-9a-f]" * 8


def _suffix_for(target: Path) -> str:
    return "-" + hashlib.sha256(bytes(Path(target.name))).hexdigest()[:8]


def new_scratch(target: Path) -> Path:
    """Returns a path for a save's working folder: inside the target if that exists, and otherwise beside it."""
    name = f".saving-{uuid.uuid4().hex[:8]}"
    return target / name if target.exists() else target.parent / (name + _suffix_for(target))


def old_scratches(target: Path) -> list[Path]:
    candidates = [*target.glob(_SCRATCH), *target.parent.glob(_SCRATCH + _suffix_for(target))]
    return [path for path in candidates if path.is_dir() and not path.is_symlink()]


def _identity(path: Path) -> list[int] | None:
    with contextlib.suppress(OSError):
        status = path.lstat()
        return [status.st_size, status.st_mtime_ns]
    return None


def write_journal(scratch: Path, target: Path, obsolete: Iterable[str]) -> None:
    """Records the files that a save removes. Once the index is replaced, nothing else names the old shards."""
    (scratch / _JOURNAL).write_text(json.dumps({name: _identity(target / name) for name in obsolete}))


def orphan_shards(target: Path) -> list[str]:
    """Returns the shards that an earlier save moved into the folder or was about to remove. Some may be in use."""
    shards = list(target.glob("*.safetensors"))
    orphans = [path.name for path in shards if _saved_as(path) == path.name]
    for scratch in old_scratches(target):
        with contextlib.suppress(OSError, ValueError):  # A save that was killed before this point had changed nothing.
            journal = json.loads((scratch / _JOURNAL).read_text())
            orphans += [path.name for path in shards if path.name in journal and journal[path.name] == _identity(path)]
    return orphans


def _saved_as(path: Path) -> str | None:
    with contextlib.suppress(OSError, safetensors.SafetensorError), safetensors.safe_open(path, "numpy") as file:
        return (file.metadata() or {}).get(SHARD_MARK)
    return None

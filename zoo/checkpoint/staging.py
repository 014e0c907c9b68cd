"""Writing a set of files so that a failure leaves the folder as it was.

Files are written to a working folder and then renamed into place, so a memory-mapped file is never overwritten.
"""

import contextlib
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import safetensors
import safetensors.torch
from torch import Tensor

from zoo.checkpoint.leftovers import new_scratch, old_scratches, write_journal
from zoo.errors import InputError, StorageError


class _NotUndone(Exception):
    """A save failed, and so did putting the earlier files back."""


def folder_to_write(folder: object) -> Path:
    if not isinstance(folder, (str, os.PathLike)) or not os.fspath(folder).strip():
        raise InputError(f"give the path of a folder to save into, not {folder!r}")
    return Path(os.path.realpath(os.path.expanduser(folder)))  # noqa: PTH111  # Path's raises for an unknown user.


def refuse_a_file(target: Path) -> None:
    if target.exists() and not target.is_dir():
        raise StorageError(f"{target} is a file; name a folder to save into")


@dataclass
class Stage:
    """The files of one save. They move into place in the order written, and then those in `obsolete` are removed."""

    folder: Path
    written: list[str] = field(default_factory=list)
    obsolete: list[str] = field(default_factory=list)

    def write(self, name: str, contents: bytes | Mapping[str, Tensor], metadata: Mapping[str, str] = {}) -> None:
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        if isinstance(contents, bytes):
            path.write_bytes(contents)
        else:
            safetensors.torch.save_file(dict(contents), path, {"format": "pt", **metadata})
            path.chmod(self.folder.stat().st_mode & 0o666)  # safetensors makes it readable only by its owner.
        with path.open("r+b") as file:
            os.fsync(file.fileno())
        self.written.append(name)


@contextlib.contextmanager
def staged(target: Path) -> Iterator[Stage]:
    """Yields a stage to write files to, and moves them into `target` if the `with` block succeeds.

    A new folder appears in one rename. An existing folder changes only after every file has been written.
    """
    scratch = None
    lock = contextlib.ExitStack()
    try:
        locked = lock.enter_context(_lock_folder(target.parent))
        refuse_a_file(target)
        exists = target.exists()
        # Without the lock, another working folder may belong to a save that is still running.
        abandoned = old_scratches(target) if locked else []
        for folder in abandoned:  # Their space may be needed now. Their backups stay until this save has succeeded.
            shutil.rmtree(folder / "new", ignore_errors=True)
        scratch = new_scratch(target)
        (scratch / "new").mkdir(parents=True)
        stage = Stage(scratch / "new")
        yield stage
        if exists:
            _commit(stage, target, scratch)
        else:
            stage.folder.rename(target)
        for folder in abandoned:
            shutil.rmtree(folder, ignore_errors=True)
    except _NotUndone as error:
        backups, scratch = scratch, None  # They are the only copies of some files, so they stay.
        raise StorageError(
            f"cannot save into {target}, nor put back what was there: {error}; the earlier files are in {backups}"
        ) from error
    except (OSError, safetensors.SafetensorError) as error:
        reason = getattr(error, "strerror", None) or error
        raise StorageError(f"cannot save into {target}: {reason}; it is as it was") from error
    finally:
        if scratch:
            shutil.rmtree(scratch, ignore_errors=True)
        lock.close()


@contextlib.contextmanager
def _lock_folder(folder: Path) -> Iterator[bool]:
    """Locks the folder where the system can, so that ranks that save at once take turns. Yields whether it could."""
    locked = False
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError, ImportError):
            import fcntl

            folder.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(folder, os.O_RDONLY)
            held.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            locked = True
        yield locked


def _commit(stage: Stage, target: Path, backups: Path) -> None:
    """Moves the staged files into `target` and removes the obsolete ones. Any failure restores the backups."""
    stale = [name for name in dict.fromkeys(stage.obsolete) if name not in stage.written]
    present = {name for name in (*stage.written, *stale) if os.path.lexists(target / name)}
    touched: list[str] = []
    write_journal(backups, target, stale)
    try:
        for name in (*stage.written, *stale):
            if (target / name).is_dir():
                raise StorageError(f"{target / name} is a folder; move it away")
            touched.append(name)
            for folder in (target, backups):
                (folder / name).parent.mkdir(exist_ok=True)
            if name in present:
                _back_up(target / name, backups / name)
            if name in stale:
                (target / name).unlink(missing_ok=True)
            else:
                (stage.folder / name).replace(target / name)
    except BaseException:
        try:
            _undo(touched, present, target, backups)
        except OSError as error:
            raise _NotUndone(error.strerror or error) from error
        raise


def _back_up(path: Path, backup: Path) -> None:
    try:
        os.link(path, backup, follow_symlinks=False)
    except (OSError, NotImplementedError):  # Without hard links, the file is missing until it is replaced.
        path.rename(backup)


def _undo(names: Sequence[str], present: set[str], target: Path, backups: Path) -> None:
    for name in reversed(names):
        if os.path.lexists(backups / name):
            os.rename(backups / name, target / name)  # noqa: PTH104
        elif name not in present:
            (target / name).unlink(missing_ok=True)

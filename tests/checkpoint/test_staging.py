import errno
import os

import pytest

import zoo
from zoo.checkpoint.staging import staged


def test_the_earlier_files_are_kept_if_they_cannot_be_put_back(tmp_path, monkeypatch):
    def fail(*args, **options):
        raise OSError(errno.EIO, "Input/output error")

    (target := tmp_path / "model").mkdir()
    (target / "first").write_bytes(b"earlier")
    (target / "second").mkdir()  # So the save fails after it has replaced the first file.
    monkeypatch.setattr(os, "rename", fail)
    with pytest.raises(zoo.StorageError, match="the earlier files are in") as caught, staged(target) as stage:
        stage.write("first", b"later")
        stage.write("second", b"later")
    backups = tmp_path / str(caught.value).rpartition(" are in ")[2]
    assert (backups / "first").read_bytes() == b"earlier"

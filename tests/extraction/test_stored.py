"""Folders that earlier releases wrote. Never write `version_1` again: it stands for what users have."""

import json
import shutil
from pathlib import Path

import pytest

import zoo

VERSION_1 = Path(__file__).parent / "version_1"


def test_version_1_opens_whole():
    stored = zoo.read_features(VERSION_1)
    assert {name: {layer: vectors.tolist() for layer, vectors in row.items()} for name, row in stored.items()} == {
        "été": {-1: [[0, 1], [2, 3]], "final": [[0, -1], [-2, -3]]},
        "none": {-1: [], "final": []},
        "007": {-1: [[4, 5]], "final": [[-4, -5]]},
    }
    assert list(stored) == ["été", "none", "007"]
    assert (stored.failed, stored.complete) == ([{"id": "bad", "line": 4, "reason": "the video has no frames"}], True)
    with pytest.raises(zoo.StorageError, match=r"layer 3 was not stored; there are \[-1, 'final'\]"):
        stored.layer(3)


def test_a_later_version_is_refused(tmp_path):
    index = shutil.copytree(VERSION_1, tmp_path / "later") / "index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"version": 2}))
    with pytest.raises(zoo.StorageError, match="format 2, and this zoo reads 1; upgrade"):
        zoo.read_features(index.parent)

"""Folders that earlier releases wrote. Never write `version_1` again: it stands for what users have."""

import json
import shutil
from pathlib import Path

import pytest

import zoo
from zoo.extraction.digests import Origin, of_checkpoint
from zoo.extraction.manifest import read_manifest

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


def test_the_digests_are_those_that_stored_folders_hold(tmp_path):
    """The values are the first release's. If one changes, no folder resumes."""
    names = """config.json generation_config.json model.safetensors tokenizer.json tokenizer_config.json vocab.json
        merges.txt added_tokens.json special_tokens_map.json chat_template.jinja chat_template.json
        preprocessor_config.json video_preprocessor_config.json processor_config.json adapter_config.json
        adapter_model.safetensors"""
    for name in names.split():
        (tmp_path / name).write_text(name)
    assert of_checkpoint(tmp_path) == "1df46d7c28333e17"
    assert of_checkpoint(tmp_path, tmp_path / "config.json", tmp_path) == "3896e75c18ed14c6"
    (tmp_path / "rows.csv").write_text("id,text,images,video,fps,max_pixels\n1,é,a.png|b.png,c.mp4,2,4096\n", "utf-8")
    assert Origin.of(read_manifest(tmp_path / "rows.csv")[0], tmp_path).row == "aa0ca3f8368ad3ba"

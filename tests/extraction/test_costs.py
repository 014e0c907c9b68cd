"""Work that must grow no faster than the job, held by counting it."""

import random
from pathlib import Path

import pytest
import torch

import zoo
from zoo.extraction import digests, shards
from zoo.extraction.digests import Origin
from zoo.extraction.index import Index
from zoo.extraction.manifest import Entry
from zoo.extraction.writer import Writer
from zoo.tasks.media import first_equals


def calls_to(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or original(*args))
    return calls


def fill(folder, vectors, shard_bytes, pool="last"):
    """The rows are written in another order than the manifest's."""
    writer = Writer(folder, Index({"layers": [0], "pool": pool}), list(map(str, range(len(vectors)))), shard_bytes)
    for number in random.Random(0).sample(range(len(vectors)), len(vectors)):
        writer.add(Entry(number, str(number)), Origin("", []), {0: vectors[number]})
    writer.save(complete=True)


@pytest.mark.parametrize("pool", ["last", None])
def test_a_reader_parses_each_shard_once_and_reads_each_once_for_a_layer(tmp_path, monkeypatch, pool):
    vectors = torch.randn(300, 8).bfloat16() if pool else torch.randn(300, 2, 4).half()
    fill(tmp_path, vectors, 100 * 16, pool)
    parsed = calls_to(monkeypatch, shards, "safe_open")
    stored = zoo.read_features(tmp_path)
    opened = calls_to(monkeypatch, Path, "open")
    assert torch.equal(torch.stack(list(stored.layer(0))), vectors)
    assert len(opened) == 3
    assert torch.equal(torch.stack([row[0] for row in stored.values()]), vectors)
    assert len(parsed) == 3


def test_the_index_costs_no_more_than_the_shards(tmp_path, monkeypatch):
    written = {"index": 0, "shard": 0, "rows.": 0}
    monkeypatch.setattr(
        Writer, "_write", lambda _, name, data: written.update({name[:5]: written[name[:5]] + len(data)})
    )
    monkeypatch.setattr("zoo.extraction.writer.trim_heap", lambda: None)
    fill(tmp_path, torch.zeros(2000, 64), 1)
    assert written["index"] < 2 * written["shard"]


def test_a_file_that_many_rows_name_is_hashed_once_until_it_changes(tmp_path, monkeypatch):
    hashed, entry = calls_to(monkeypatch, digests, "_file_digest"), Entry(1, "a", video="long.mp4")
    origins = []
    for contents in (b"one", b"other"):
        (tmp_path / "long.mp4").write_bytes(contents)
        origins += [Origin.of(entry, tmp_path).files[0][1] for _ in range(50)]
    assert (len(hashed), len(set(origins))) == (2, 2)


def test_equal_pictures_are_found_without_comparing_every_pair(monkeypatch):
    patches, compared = torch.randn(50 * 4, 6).repeat(2, 1), calls_to(monkeypatch, torch, "equal")
    assert first_equals(patches, [(1, 2, 2)] * 100) == [*range(50)] * 2
    assert len(compared) == 50

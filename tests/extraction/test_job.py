import contextlib
import errno
import itertools
import json
import math
import os
import pickle
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

import zoo
from tests import clips
from tests.clips import video
from tests.tiny import assert_equal, picture, turn
from zoo.cli import main
from zoo.extraction.writer import Writer, claim

ROWS = [
    {"id": "clip", "text": "What moves?", "video": "media/été 1.mp4"},
    {"id": "text", "text": "Only text <|im_end|>"},
    {"id": "both", "images": ["media/a.png"], "video": "media/été 1.mp4", "indices": [0, -1], "max_pixels": 256},
    {"id": "frames", "video": ["media/a.png"] * 3, "times": [0, 1, 5]},
]
FLAGS = ["--layers=0,final", "--num-frames=4", "--shard-size=1", "--batch-tokens=150"]


class Data:
    def __init__(self, folder, model):
        self.media, self.manifest, self.out, self.model = folder / "media", folder / "rows.jsonl", folder / "out", model
        self.media.mkdir()
        picture(16, 24).save(self.media / "a.png")
        clips.write(self.media / "été 1.mp4", size=(16, 24))
        self.write(ROWS)

    def write(self, rows):
        self.manifest.write_text("".join(json.dumps(row) + "\n" for row in rows))

    def arguments(self, *flags):
        return list(map(str, ["features", self.model, self.manifest, "--out", self.out, *FLAGS, *flags]))

    def run(self, *flags, status=0):
        result = CliRunner().invoke(main, self.arguments(*flags), catch_exceptions=False)
        assert result.exit_code == status, result.stderr
        return result.stderr

    def files(self):
        return {path.name: path.read_bytes() for path in self.out.iterdir() if path.name != ".lock"}

    def assert_holds(self, expected):
        stored = zoo.read_features(self.out)
        index = json.loads((self.out / "index.json").read_text())
        assert (list(stored), stored.complete) == (list(expected), True)
        assert_equal(stored.layer("final"), torch.stack([row["final"] for row in expected.values()]))
        assert sorted(self.files()) == sorted(["index.json", "rows.json", *index["shards"]])
        assert len(index["shards"]) == len(expected)  # One row a shard, so none is there twice.

    def clean_result(self):
        self.run()
        expected = dict(zoo.read_features(self.out))
        shutil.rmtree(self.out)
        return expected


@pytest.fixture
def data(tmp_path, checkpoint):
    return Data(tmp_path, checkpoint("qwen3_vl"))


@pytest.mark.parametrize("pool", ["last", "mean", "frames", None])
@pytest.mark.parametrize("shard_size", ["1", "1MB"])
def test_stored_features_equal_the_models(data, vision_model, pool, shard_size):
    log = data.run(f"--pool={pool}", f"--shard-size={shard_size}", "--system=Look.")
    assert "4/4 [" in log
    clip, image = data.media / "été 1.mp4", data.media / "a.png"
    turns = [
        turn(video(clip, num_frames=4), "What moves?"),
        turn(ROWS[1]["text"]),
        turn({"type": "image", "image": image, "max_pixels": 256}, video(clip, indices=[0, 29], max_pixels=256)),
        turn(video([image] * 3, times=[0, 1, 5], num_frames=4)),
    ]
    expected = vision_model.features(
        [[turn("Look.", role="system"), own] for own in turns], layers=[0, "final"], pool=pool
    )
    stored = pickle.loads(pickle.dumps(zoo.read_features(data.out)))
    assert (list(stored), stored.failed, stored.settings["pool"]) == ([row["id"] for row in ROWS], [], pool)
    for layer, rows in expected.items():
        assert type(stored.layer(layer)) is type(rows)
        for name, ours, theirs in zip(stored, stored.layer(layer), rows, strict=True):
            assert torch.equal(stored[name][layer], ours)
            torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


def test_bad_rows_are_recorded_the_rest_finish_and_mended_ones_are_retried(data):
    expected = data.clean_result()
    (data.media / "a.png").rename(data.media / "away.png")
    data.write([*ROWS, {"id": "long", "text": "x" * 2000}, {"text": "no id"}, {"id": "name", "video": "x" * 300}])
    assert "rows.jsonl, line 3: cannot read" in data.run(status=3)
    stored = zoo.read_features(data.out)
    assert list(stored) == ["clip", "text"]
    assert [(row["id"], row["line"]) for row in stored.failed] == [
        ("both", 3),
        ("frames", 4),
        ("long", 5),
        (None, 6),
        ("name", 7),
    ]
    assert "context holds 1,024" in stored.failed[2]["reason"]
    (data.media / "away.png").rename(data.media / "a.png")
    data.write(ROWS[::-1])
    assert "2 of them from before" in data.run()
    data.assert_holds(dict(reversed(expected.items())))
    assert zoo.read_features(data.out).failed == []


def test_features_that_are_not_finite_are_not_stored(data, copy_of):
    copy = copy_of("qwen3_vl")
    tensors = copy.tensors()
    tensors["model.visual.pos_embed.weight"][:] = math.nan
    data.model = copy.store(tensors).folder
    assert "NaN or infinite" in data.run(status=3)
    assert list(zoo.read_features(data.out)) == ["text"]


def test_a_finished_job_runs_nothing_again_even_when_all_has_moved(data, tmp_path, monkeypatch):
    data.run()
    before = data.files()
    data.model = shutil.copytree(data.model, tmp_path / "moved")
    os.utime(data.media / "a.png", (0, 0))
    monkeypatch.setattr(zoo.Model, "forward", None)
    data.run("--batch-tokens=7", "--workers=2", "--kernels=reference")
    assert data.files() == before


def remove_one_file_and_change_another(data):
    data.write([ROWS[2], *ROWS[:2], ROWS[3]])
    (data.media / "a.png").unlink()
    clips.write(data.media / "été 1.mp4", seed=1)


def retrain(data):
    data.model = shutil.copytree(data.model, data.out.with_name("tuned"))
    weights = bytearray((data.model / "model.safetensors").read_bytes())
    weights[-4] ^= 1
    (data.model / "model.safetensors").write_bytes(weights)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("--pool=mean", "pool='last', and this run has 'mean'"),
        ("--layers=1", "layers=[0, 'final']"),
        ("--num-frames=2", "num_frames=4"),
        ("--max-pixels=100", "max_pixels=None"),
        ("--dtype=bf16", "dtype='float32'"),
        ("--no-add-generation-prompt", "add_generation_prompt=True"),
        (remove_one_file_and_change_another, "(id 'both') has changed in the contents of été 1.mp4"),
        (retrain, "another checkpoint"),
        (
            lambda data: data.write([ROWS[0] | {"text": "Why?"}, *ROWS[1:]]),
            "line 1 (id 'clip') has changed in its text",
        ),
        (lambda data: picture(16, 24, 1).save(data.media / "a.png"), "line 3 (id 'both') has changed in the contents"),
        (lambda data: data.write(ROWS[1:]), "the id 'clip', which the manifest no longer has"),
    ],
)
def test_results_are_never_mixed(data, change, message):
    data.run()
    before = data.files()
    flags = [change] if isinstance(change, str) else change(data) or []
    assert message in data.run(*flags, status=1)
    assert data.files() == before


@pytest.mark.parametrize(
    "fault", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()], ids=["full disk", "interrupt"]
)
@pytest.mark.parametrize("lasting", [True, False])
def test_a_job_that_fails_at_any_write_resumes_to_the_same_rows(data, monkeypatch, fault, lasting):
    expected, replace = data.clean_result(), os.replace
    for failing in range(2 + 2 * len(ROWS) + 1):
        calls = itertools.count()

        def rename(*paths, failing=failing, calls=calls):
            if (call := next(calls)) == failing or (lasting and call > failing):
                raise fault
            replace(*paths)

        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", rename)
            assert ("No space left" if isinstance(fault, OSError) else "Aborted") in data.run(status=1)
        data.run()
        data.assert_holds(expected)
        shutil.rmtree(data.out)


def test_a_sigterm_whose_exception_is_dropped_still_stops_the_job(data, monkeypatch):
    add = Writer.add

    def add_and_miss_a_signal(*arguments):
        add(*arguments)
        with contextlib.suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(Writer, "add", add_and_miss_a_signal)
    assert "Aborted" in data.run(status=1)
    assert list(zoo.read_features(data.out)) == ["clip"]


def start(data, *flags):
    return subprocess.Popen([sys.executable, "-m", "zoo", *data.arguments(*flags)], stderr=subprocess.PIPE, text=True)


@pytest.mark.slow
def test_a_job_killed_at_random_moments_loses_and_repeats_nothing(data):
    data.write([ROWS[i % 4] | {"id": i, "text": f"row {i}"} for i in range(240)])
    expected, rng = data.clean_result(), random.Random(0)
    for kind in [signal.SIGKILL] * 5 + [signal.SIGTERM]:
        wanted = len(list(data.out.glob("shard*"))) + rng.randint(1, 15)
        with start(data) as process:
            while len(list(data.out.glob("shard*"))) < wanted and process.poll() is None:
                time.sleep(rng.random() / 100)
            process.send_signal(kind)
            try:
                errors = process.communicate(timeout=120)[1]
            finally:
                process.kill()
        assert process.returncode == (-kind if kind == signal.SIGKILL else 1), errors
        assert not zoo.read_features(data.out).complete
    data.run()
    data.assert_holds(expected)


def peak_memory(data, *flags):
    program = (
        "import atexit, tests.process_memory as m, zoo.cli; "
        "atexit.register(lambda: print(m.peak_memory())); zoo.cli.main()"
    )
    shutil.rmtree(data.out, ignore_errors=True)
    return float(
        subprocess.check_output([sys.executable, "-c", program, *data.arguments(*flags)], cwd=Path(__file__).parents[2])
    )


@pytest.mark.slow
def test_memory_is_flat_in_the_rows_and_in_the_length_of_a_clip(data):
    """A thousand rows make 130 MB of features from 400 MB of patches, and the long clip decodes to 500 MB."""
    for seconds in (10, 600):
        clips.write(data.media / f"{seconds}.mp4", 30 * seconds, size=(80, 112), options={"preset": "ultrafast"})
    peaks, flags = [], ["--pool=none", "--layers=embed,1", "--shard-size=4MB", "--num-frames=4"]
    for rows, seconds in ((1, 10), (100, 10), (1000, 10), (10, 10), (10, 600)):  # The first compiles the kernels.
        data.write([{"id": i, "video": f"media/{seconds}.mp4"} for i in range(rows)])
        peaks.append(peak_memory(data, *flags))
    assert max(peaks[2] - peaks[1], peaks[4] - peaks[3]) < 20e6, peaks


def test_a_folder_that_is_in_use_or_someone_elses_is_left_alone(data):
    with claim(data.out):
        assert "another job is writing" in data.run(status=1)
    (data.out / "notes.txt").write_text("mine")
    assert "holds other files" in data.run(status=1)
    (data.out / "index.json").write_text("{}")
    assert "not written by `zoo features`" in data.run(status=1)
    assert data.files() == {"notes.txt": b"mine", "index.json": b"{}"}


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--layers=9", "no layer 9"),
        ("--fps=1", "fps and num_frames cannot"),
        ("--fps=-1", "fps must be"),
        ("--indices=a", "whole numbers"),
        ("--max-pixels=1", "at least 64"),
    ],
)
def test_a_bad_flag_stops_the_job_before_it_writes(data, flag, message):
    assert message in data.run(flag, status=1)
    assert not data.out.exists()


def test_a_folder_without_features_is_named(data):
    with pytest.raises(zoo.StorageError, match=r"has no index\.json"):
        zoo.read_features(data.media)

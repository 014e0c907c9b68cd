"""One bad row or one bad file costs only itself."""

import json
import shutil

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import zoo
from tests.extraction.test_job import Data
from tests.tiny import assert_equal, picture
from zoo.inputs.prompts import PromptReader
from zoo.memory.meters import ProcessMeter

ROWS = [{"id": str(index), "text": f"row {index}"} for index in range(10)]
POISON = 200  # the number of tokens from which a prompt sets off a fault


@pytest.fixture
def data(tmp_path, checkpoint):
    data = Data(tmp_path, checkpoint("qwen3_vl"))
    data.write(ROWS)
    return data


def with_row_3(**changes):
    return [row | changes if row["id"] == "3" else row for row in ROWS]


def assert_only_row_3_fails(data, expected, reason, *flags):
    assert "(id '3')" in data.run("--batch-tokens=1000", *flags, status=3)
    data.assert_holds({name: row for name, row in expected.items() if name != "3"})
    (failure,) = zoo.read_features(data.out).failed
    assert (failure["id"], failure["line"]) == ("3", 4)
    assert reason in failure["reason"]


def fail_in(monkeypatch, owner, method, is_bad, error):
    original = getattr(owner, method)

    def failing(self, *args, **kwargs):
        if is_bad(*args, **kwargs):
            raise error
        return original(self, *args, **kwargs)

    monkeypatch.setattr(owner, method, failing)


STAGES = {
    "decoding": (PromptReader, "prepare", lambda prompt, *_: len(str(prompt)) > POISON),
    "patches": (PromptReader, "row", lambda prepared: len(prepared.ids) > POISON),
    "pass": (zoo.Model, "forward", lambda input_ids, **_: input_ids.shape[1] > POISON),
}


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(
    ("error", "reason"),
    [(MemoryError(), "out of memory"), (torch.OutOfMemoryError("CUDA"), "out of memory"), (KeyError(1), "KeyError: 1")],
    ids=["host", "device", "other"],
)
def test_any_fault_of_one_row_fails_that_row(data, monkeypatch, stage, error, reason):
    expected = data.clean_result()
    data.write(with_row_3(text="x" * POISON))
    fail_in(monkeypatch, *STAGES[stage], error)
    assert_only_row_3_fails(data, expected, reason)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"images": ["nul\0.png"]}, "cannot read"),
        ({"vidoe": "a.mp4"}, "write video"),
        ({"prompt": "twice"}, "two columns give text"),
        ({"messages": [{"role": "user", "content": "Hi"}]}, "cannot apply 'messages'"),
    ],
)
def test_a_row_that_is_written_wrongly_fails_alone(data, changes, reason):
    expected = data.clean_result()
    data.write(with_row_3(**changes))
    assert_only_row_3_fails(data, expected, reason)


def test_a_picture_among_raw_texts_fails_alone(data):
    data.write(with_row_3(image="media/a.png"))
    assert "--raw leaves out (id '3')" in data.run("--raw", status=3)
    assert len(zoo.read_features(data.out)) == 9


def test_a_photo_beyond_the_memory_limit_fails_alone(data, monkeypatch):
    expected = data.clean_result()
    picture(1, 1).resize((8000, 6000)).convert("1").save(data.media / "photo.png")
    data.write(with_row_3(image="media/photo.png"))
    monkeypatch.setattr(ProcessMeter, "_read", lambda self: (0, 0))  # What other tests left is not the job's memory.
    assert_only_row_3_fails(data, expected, "needs max_memory=", "--max-memory=600MB")


def test_rows_that_only_fail_together_all_succeed(data, monkeypatch):
    expected = data.clean_result()
    fail_in(monkeypatch, zoo.Model, "forward", lambda input_ids, **_: len(input_ids) > 1, MemoryError())
    assert "run one at a time" in data.run()
    data.assert_holds(expected)


def test_a_model_that_can_run_nothing_stops_the_job(data, monkeypatch):
    fail_in(monkeypatch, zoo.Model, "forward", lambda **_: True, zoo.KernelError("the device is gone"))
    assert "Error: the device is gone" in data.run(status=1)
    assert zoo.read_features(data.out).failed == []


def edit(change):
    return lambda path: path.write_bytes(change(path.read_bytes()))


DAMAGE = {
    "deleted": lambda path: path.unlink(),
    "empty": edit(lambda raw: b""),
    "cut short": edit(lambda raw: raw[:-9]),
    "lengthened": edit(lambda raw: raw + bytes(8)),
    "another id": edit(lambda raw: raw.replace(rb"\"id\": \"3\"", rb"\"id\": \"x\"")),
    "a flipped bit": edit(lambda raw: raw[:-1] + bytes([raw[-1] ^ 1])),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_shard_costs_only_its_rows(data, damage, caplog):
    data.run()
    expected, before = dict(zoo.read_features(data.out)), data.files()
    DAMAGE[damage](shard := data.out / "shard-00003.safetensors")
    stored = zoo.read_features(data.out)
    if damage == "a flipped bit":  # Opening a folder reads no vectors.
        for read in (lambda: stored["3"], lambda: stored.layer("final")):
            with pytest.raises(zoo.StorageError, match=f"{shard.name} is damaged .*again"):
                read()
    else:
        assert (len(stored), [row["id"] for row in stored.failed], stored.complete) == (9, ["3"], False)
        assert shard.name in caplog.text
    assert all(torch.equal(stored[name]["final"], expected[name]["final"]) for name in expected if name != "3")
    assert "9 of them from before" in data.run()
    data.assert_holds(expected)
    assert {name for name, raw in data.files().items() if raw != before[name]} <= {shard.name, "index.json"}


def test_a_shard_that_cannot_be_read_for_another_reason_is_not_given_up(data):
    data.run()
    (shard := data.out / "shard-00003.safetensors").unlink()
    shard.mkdir()
    assert f"cannot read {shard}" in data.run(status=1)


@pytest.mark.parametrize("name", ["index.json", "rows.json"])
@pytest.mark.parametrize("damage", ["deleted", "cut short"])
def test_a_lost_index_costs_no_rows(data, name, damage):
    data.run()
    expected = dict(zoo.read_features(data.out))
    DAMAGE[damage](data.out / name)
    stored = zoo.read_features(data.out)
    assert (list(stored), stored.complete) == (list(expected), False)
    assert "pool='last'" in data.run("--pool=mean", status=1)
    assert "10 of them from before" in data.run()
    data.assert_holds(expected)


def test_a_folder_of_the_first_release_resumes_and_is_mended(data):
    data.run()
    expected = dict(zoo.read_features(data.out))
    as_first_release(data)
    before = data.files()
    assert "10 of them from before" in data.run()
    assert data.files() == before
    DAMAGE["cut short"](data.out / "shard-00000.safetensors")
    assert "9 of them from before" in data.run()
    data.assert_holds(expected)


def test_a_new_token_file_is_another_recipe(data, tmp_path):
    data.run()
    data.model = shutil.copytree(data.model, tmp_path / "tuned")
    (data.model / "special_tokens_map.json").write_text("{}")
    assert "other tokenizer, template or processor files" in data.run(status=1)


def test_a_rows_system_message_replaces_the_flag(data, vision_model):
    data.write([ROWS[0] | {"system": "Be brief."}, ROWS[1]])
    data.run("--system=Look.")
    turns = [("Be brief.", "row 0"), ("Look.", "row 1")]
    chats = [[{"role": "system", "content": system}, {"role": "user", "content": text}] for system, text in turns]
    assert_equal(zoo.read_features(data.out).layer("final"), vision_model.features(chats)["final"])
    data.write(ROWS[:2])
    assert "line 1 (id '0') has changed" in data.run("--system=Look.", status=1)


def as_first_release(data):
    index = json.loads((data.out / "index.json").read_text())
    del index["settings"]["input_files"]
    (data.out / "index.json").write_text(json.dumps(index, indent=1))
    for path in data.out.glob("shard-*"):
        with safe_open(path, "pt") as shard:
            metadata = {key: shard.metadata()[key] for key in ("format", "rows")}
        save_file({layer: vectors.clone() for layer, vectors in load_file(path).items()}, path, metadata)


def test_a_folder_of_the_first_release_goes_on_with_its_columns(data, vision_model):
    data.write(ROWS[:5])
    data.run()
    as_first_release(data)
    data.write([row | {"system": "gpt-4", "video_start": 1, "messages": [{"role": "user"}]} for row in ROWS])
    assert "5 of them from before" in data.run()
    expected = vision_model.features([row["text"] for row in ROWS])["final"]
    assert_equal(zoo.read_features(data.out).layer("final"), expected)


def test_rows_are_not_added_to_features_that_this_release_computes_differently(data):
    data.write(ROWS[:1])
    data.run()
    as_first_release(data)
    with safe_open(path := data.out / "shard-00000.safetensors", "pt") as shard:
        metadata = shard.metadata()
    save_file({layer: vectors.flip(1) for layer, vectors in load_file(path).items()}, path, metadata)
    before = data.files()
    data.write(ROWS)
    assert "was stored by an earlier zoo" in data.run(status=1)
    assert data.files() == before


def test_a_shard_of_another_job_counts_as_damaged(data, tmp_path):
    data.run("--pool=mean")
    other = shutil.move(data.out, tmp_path / "other")
    data.run()
    expected = dict(zoo.read_features(data.out))
    shutil.copy(other / "shard-00000.safetensors", data.out)
    assert not zoo.read_features(data.out).complete
    data.run()
    data.assert_holds(expected)


@pytest.mark.parametrize(
    "notes",
    [
        {"conversation": 17, "audio": "a.wav", "raw": "<p>", "detail": "a red car", "pool": "train"},
        {"image": {"bytes": None, "path": None}, "videos": [None]},
    ],
)
def test_a_column_that_cannot_be_an_option_changes_nothing(data, vision_model, notes):
    data.write([ROWS[0] | notes])
    data.run()
    assert_equal(zoo.read_features(data.out).layer("final"), vision_model.features(["row 0"])["final"])


def test_a_rows_least_size_sets_aside_a_lower_flag(data, tmp_path):
    picture(32, 48).save(tmp_path / "small.png")
    data.write([ROWS[0] | {"image": str(tmp_path / "small.png"), "min_pixels": 2048}])
    data.run("--max-pixels=1024")
    assert list(zoo.read_features(data.out)) == ["0"]

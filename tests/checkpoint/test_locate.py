import shutil

import huggingface_hub
import pytest

import zoo
from tests.hub_server import COMMIT

NEEDED = {"config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"}


@pytest.fixture
def weights(monkeypatch, tmp_path):
    monkeypatch.setenv("ZOO_WEIGHTS", str(tmp_path / "my weights"))
    return tmp_path / "my weights"


@pytest.mark.parametrize("folder", ["Qwen3-VL-4B", "qwen3-vl-4b-instruct", "Qwen/Qwen3-VL-4B-Instruct"])
@pytest.mark.parametrize("name", ["Qwen3-VL-4B", "QWEN3-vl-4b", "Qwen3-VL-4B-Instruct", "Qwen/Qwen3-VL-4B-Instruct"])
def test_the_weights_folder_comes_before_the_hub(hub, weights, checkpoint, folder, name):
    shutil.copytree(checkpoint("qwen3_vl"), weights / folder)
    assert zoo.load(name).config.model_type == "qwen3_vl"
    assert hub.requests == []


def test_weights_in_the_working_folder_are_found_by_any_name(hub, monkeypatch, tmp_path, checkpoint):
    monkeypatch.delenv("ZOO_WEIGHTS")
    monkeypatch.chdir(tmp_path)
    shutil.copytree(checkpoint("llama"), tmp_path / "weights/My Tuné")
    assert zoo.load("my tuné").config.model_type == "llama"


def test_another_owners_model_is_not_taken_for_the_local_one(hub, weights, checkpoint):
    shutil.copytree(checkpoint("qwen3"), weights / "Qwen3-0.6B")
    hub.repositories["someone/Qwen3-0.6B"] = checkpoint("llama")
    assert zoo.load("someone/Qwen3-0.6B").config.model_type == "llama"


def test_only_the_needed_files_are_downloaded_and_then_the_hub_is_not_asked(hub, copy_of):
    folder = hub.repositories["HuggingFaceTB/SmolLM2-135M-Instruct"] = copy_of("llama").folder
    for name in ("pytorch_model.bin", "consolidated.safetensors", "trainer_state.json", "README.md"):
        (folder / name).write_text("unwanted")
    first = zoo.load("smollm2-135m").generate("Hi", max_tokens=3)
    assert sorted(hub.downloads) == sorted(NEEDED)
    hub.requests.clear()
    assert zoo.load("SmolLM2-135M").generate("Hi", max_tokens=3) == first
    assert hub.requests == []


def test_every_file_of_a_tokenizer_is_downloaded_and_saved(hub, copy_of, tmp_path):
    folder = hub.repositories["a/b"] = copy_of("qwen3").folder
    extra = {"added_tokens.json": "{}", "special_tokens_map.json": "{ }", "additional_chat_templates/rag.jinja": "Hi"}
    (folder / "additional_chat_templates").mkdir()
    for name, text in {**extra, "vocab.json": "{}", "merges.txt": ""}.items():
        (folder / name).write_text(text)
    model = zoo.load("a/b")
    assert set(hub.downloads) == NEEDED | extra.keys()
    for _ in range(2):
        model.save(tmp_path / "out")
        assert {name: (tmp_path / "out" / name).read_text() for name in extra} == extra


def test_a_cached_model_loads_offline_even_by_revision(hub, checkpoint, monkeypatch):
    hub.repositories["a/b"] = checkpoint("qwen3")
    zoo.load("a/b")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    for revision in (None, "main", COMMIT):
        assert zoo.load("a/b", revision=revision).config.model_type == "qwen3"
    with pytest.raises(zoo.HubUnreachableError, match=r"HF_HUB_OFFLINE is set.*Qwen/Qwen3-4B is not cached"):
        zoo.load("Qwen3-4B")


def test_shards_are_downloaded_and_an_interrupted_download_goes_on(hub, oracle, tmp_path):
    folder = hub.repositories["a/b"] = tmp_path / "sharded"
    oracle("qwen3").save_pretrained(folder, max_shard_size="100KB")
    *_, last = shards = sorted(folder.glob("*.safetensors"))
    hidden = last.rename(tmp_path / "hidden")
    with pytest.raises(zoo.CheckpointError, match=f"lacks {last.name}"):
        zoo.load("a/b")
    hidden.rename(last)
    zoo.load("a/b")
    assert sorted(name for name in hub.downloads if name.endswith(".safetensors")) == [path.name for path in shards]


@pytest.mark.parametrize(
    ("changes", "options", "error"),
    [({"model_type": "gpt2"}, {}, zoo.UnsupportedError), ({}, {"max_pixels": 9999}, zoo.InputError)],
)
def test_no_weights_are_downloaded_for_a_load_that_will_fail(hub, copy_of, changes, options, error):
    hub.repositories["a/b"] = copy_of("qwen3").edit(**changes).folder
    with pytest.raises(error):
        zoo.load("a/b", **options)
    assert hub.downloads == ["config.json"]


def test_a_refusing_hub_is_told_from_an_unreachable_one(hub):
    hub.repositories["Qwen/Qwen3-4B"] = 403
    with pytest.raises(zoo.HubRefusedError, match=r"refused Qwen/Qwen3-4B with HTTP 403.*weights/Qwen/Qwen3-4B"):
        zoo.load("Qwen3-4B")
    hub.shutdown()
    hub.server_close()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(zoo.HubUnreachableError, match="unreachable"):
        patch.setattr("time.sleep", lambda seconds: None)  # The client's pauses between retries.
        zoo.load("Qwen3-4B")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Qwen3-VL4B", r"did you mean Qwen3-VL-4B\?"),
        ("qwen3-06b", r"did you mean Qwen3-0.6B\?"),
        ("Qwen/Qwen3-06B", r"the hub has no model.*did you mean Qwen3-0.6B\?"),
        ("Qwen3-4B-int4", "no listed model or folder is called .*, and the hub has no model Qwen/Qwen3-4B-int4"),
        ("./no/such/folder", "no model or folder"),
        ("x" * 5000, "no model or folder"),
    ],
    ids=lambda text: text[:20],
)
def test_an_unknown_name_suggests_the_nearest(hub, name, message):
    with pytest.raises(zoo.ModelNotFoundError, match=message):
        zoo.load(name)


def test_any_model_of_qwens_loads_by_its_bare_name(hub, checkpoint, tmp_path, monkeypatch):
    for name in ("Qwen2-0.5B-Instruct", "Qwen3Guard-Gen-0.6B", "QwQ-32B"):
        hub.repositories[f"Qwen/{name}"] = checkpoint("qwen2")
        assert zoo.load(name).config.model_type == "qwen2"
    shutil.copytree(checkpoint("qwen3"), tmp_path / "weights" / "Qwen" / "Qwen9-1B")
    monkeypatch.setenv("ZOO_WEIGHTS", str(tmp_path / "weights"))
    hub.requests.clear()
    assert (zoo.load("Qwen9-1B").config.model_type, hub.requests) == ("qwen3", [])


def test_an_unknown_revision_a_file_and_a_folder_without_a_config(hub, checkpoint, tmp_path):
    hub.repositories["a/b"] = checkpoint("qwen3")
    with pytest.raises(zoo.ModelNotFoundError, match="no such revision"):
        zoo.load("a/b", revision="v9")
    with pytest.raises(zoo.UnsupportedError, match="is a file"):
        zoo.load(checkpoint("qwen3") / "tokenizer.json")
    with pytest.raises(zoo.CheckpointError, match=r"has no config\.json"):
        zoo.load(tmp_path)


def test_a_folder_whose_name_begins_with_a_tilde_loads(checkpoint, tmp_path, monkeypatch):
    shutil.copytree(checkpoint("qwen3"), tmp_path / "~model")
    monkeypatch.chdir(tmp_path)
    assert zoo.load("~model").config.model_type == "qwen3"

"""Downloads, caches that other libraries filled, and the hub's refusals."""

import shutil
import threading
import time

import huggingface_hub
import pytest
from click.testing import CliRunner

import zoo
from tests import tiny
from tests.adapters import shake
from tests.hub_server import COMMIT
from tests.retrieval.folders import add_published_pipeline
from zoo.cli import main

pytestmark = pytest.mark.filterwarnings("error::UserWarning:zoo")

IDS = tiny.random_ids(1, 5)


@pytest.fixture
def pauses(monkeypatch):
    monkeypatch.setattr(time, "sleep", (taken := []).append)
    return taken


@pytest.fixture
def published(hub, copy_of):
    """A vision model "a/b" with a file for each kind of setting."""
    copy = copy_of("qwen3_vl").edit("generation_config.json", do_sample=True, temperature=0.5)
    (copy.folder / "chat_template.jinja").write_text(tiny.TEMPLATE)
    hub.repositories["a/b"] = copy.edit("tokenizer_config.json", chat_template=None).folder
    return copy.folder


def cache_by_hand(folder, but=()):
    for path in folder.iterdir():
        if path.name not in but:
            huggingface_hub.hf_hub_download("a/b", path.name)


@pytest.mark.parametrize(
    "name",
    [
        "generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja",
        "preprocessor_config.json", "video_preprocessor_config.json",
    ],
)  # fmt: skip
def test_a_file_that_the_cache_lacks_is_warned_of_offline_and_else_fetched_once(hub, published, name):
    cache_by_hand(published, but=[name])
    with pytest.MonkeyPatch.context() as patch, pytest.warns(UserWarning, match=f"a/b lacks {name}.*HF_HUB_OFFLINE"):
        patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        zoo.load("a/b")
    hub.downloads.clear()
    hub.requests.clear()
    assert zoo.load("a/b")._admission.defaults.sampling.temperature == 0.5
    assert hub.downloads == [name]
    assert all(COMMIT in path for path in hub.requests)  # A branch that has moved must not bring other weights.
    hub.requests.clear()
    zoo.load("a/b")
    assert hub.requests == []


@pytest.mark.parametrize(("name", "architecture"), [("a/b-Embedding", "Qwen3ForCausalLM"), ("a/b", "Qwen3Model")])
def test_an_embedding_model_that_another_library_cached_gets_its_pooling(hub, copy_of, name, architecture):
    hub.repositories[name] = folder = copy_of("qwen3").edit(architectures=[architecture]).folder
    for path in folder.iterdir():
        huggingface_hub.hf_hub_download(name, path.name)
    add_published_pipeline(folder, pooling_mode_mean_tokens=True, pooling_mode_lasttoken=False)
    assert zoo.load(name).embed("Rivers").equal(zoo.load(folder).embed("Rivers"))


def test_a_whole_cache_starts_without_the_hub_whoever_filled_it(hub, published):
    cache_by_hand(published)
    hub.requests.clear()
    zoo.load("a/b")
    assert hub.requests == []


def test_the_hub_is_asked_only_once_for_a_file_that_it_does_not_have(hub, published):
    (published / "generation_config.json").unlink()
    cache_by_hand(published)
    zoo.load("a/b")
    hub.requests.clear()
    zoo.load("a/b")
    assert hub.requests == []


def test_a_partly_cached_private_model_loads_when_logged_out(hub, published):
    cache_by_hand(published, but=["generation_config.json"])
    del hub.repositories["a/b"]
    with pytest.warns(UserWarning, match=r"lacks generation_config\.json"):
        zoo.load("a/b")


def test_shards_are_downloaded_at_the_same_time(hub, copy_of):
    hub.repositories["a/b"] = copy_of("qwen3").shard(lambda name: "mlp" in name).folder
    both = threading.Barrier(2, timeout=30)

    def wait_for_the_other_shard(path):
        if path.endswith(".safetensors"):
            both.wait()

    hub.intercept = wait_for_the_other_shard
    zoo.load("a/b")
    assert not both.broken


GATED = "Access to model a/b is restricted and you are not in the authorized list."


@pytest.mark.parametrize(
    ("status", "headers", "error", "message"),
    [
        (403, {"X_Error_Code": "GatedRepo", "X_Error_Message": GATED}, zoo.HubRefusedError, f"{GATED}.*is gated"),
        (401, {"X_Error_Message": 'Access Token "ci" is expired'}, zoo.HubRefusedError, '"ci" is expired.*HF_TOKEN'),
        (401, {"X_Error_Message": "Invalid credentials in Authorization header"}, zoo.HubRefusedError, "HF_TOKEN"),
        (401, {"X_Error_Message": "Invalid username or password."}, zoo.ModelNotFoundError, "if it is private"),
        (429, {"X_Error_Message": "Slow down", "Retry_After": 900}, zoo.HubRefusedError, "Slow down.*again in 900 s"),
        (503, {"X_Error_Message": "Maintenance"}, zoo.HubUnreachableError, "HTTP 503.*Maintenance"),
    ],
    ids=["gated", "expired", "wrong token", "private", "too many", "down"],
)  # fmt: skip
@pytest.mark.parametrize("where", ["/", ".safetensors"], ids=["at once", "at the weights"])
def test_a_refusal_gives_the_hubs_own_reason(hub, published, pauses, where, status, headers, error, message):
    hub.intercept = lambda path: (status, headers) if where in path else None
    with pytest.raises(error, match=message):
        zoo.load("a/b")
    assert status in (429, 503) or not pauses


@pytest.mark.parametrize("status", [429, 502])
def test_every_request_is_tried_again_while_the_hub_is_busy(hub, published, pauses, status):
    hub.intercept = lambda path: (status, {"Retry_After": 3}) if hub.requests.count(path) == 1 else None
    assert zoo.load("a/b", device="cpu")(IDS).logits.equal(zoo.load(published, device="cpu")(IDS).logits)
    assert pauses[0] == 3


def test_a_mirror_that_lists_no_trees_still_serves_every_file(hub, published):
    hub.intercept = lambda path: (404, {}) if "/tree/" in path else None
    zoo.load("a/b")
    assert sorted(hub.downloads) == sorted(path.name for path in published.iterdir())


def test_a_folder_named_like_the_owner_does_not_hide_a_hub_id(hub, checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "me/tuned").mkdir(parents=True)
    hub.repositories["me/ok"] = checkpoint("qwen3")
    assert zoo.load("me/ok").config.model_type == "qwen3"
    with pytest.raises(zoo.ModelNotFoundError, match=r'called "me/tunde" \(did you mean tuned\?\), and the hub has no'):
        zoo.load("me/tunde")


@pytest.fixture
def adapted(hub, checkpoint, tmp_path):
    """The model whose adapter is "me/lora" on the hub, with sampling settings beside it."""
    hub.repositories["a/b"] = checkpoint("qwen3")
    model = shake(zoo.load("a/b", device="cpu").add_lora(4))
    model.save_adapter(tmp_path / "made")
    adapter = tiny.Copy(tmp_path / "made", tmp_path / "lora")
    hub.repositories["me/lora"] = adapter.edit("generation_config.json", do_sample=True, temperature=0.3).folder
    hub.downloads.clear()
    return model


@pytest.mark.parametrize("has_config", [False, True], ids=["alone", "with a config.json"])
def test_an_adapter_on_the_hub_finds_its_base(hub, adapted, has_config):
    if has_config:
        (hub.repositories["me/lora"] / "config.json").write_bytes(
            (hub.repositories["a/b"] / "config.json").read_bytes()
        )
    for source, options in (("me/lora", {"revision": "main"}), ("me/lora", {}), ("a/b", {"adapter": "me/lora"})):
        hub.requests.clear()
        model = zoo.load(source, device="cpu", **options)
        tiny.assert_equal(model(IDS).logits, adapted(IDS).logits)
        assert model._admission.defaults.sampling.temperature == 0.3
        assert bool(hub.requests) == ("revision" in options)


def test_info_describes_an_adapter_and_its_base_without_their_weights(hub, adapted):
    of_base = CliRunner().invoke(main, ["info", "a/b"]).stdout
    for name in ("me/lora", str(hub.repositories["me/lora"])):
        adapter, base, rest = CliRunner().invoke(main, ["info", name]).stdout.split("\n", 2)
        assert (adapter.split(maxsplit=1)[1], base.split()[1], rest) == ("LoRA of rank 4 and alpha 8", "a/b", of_base)
    assert hub.downloads == ["adapter_config.json"]


def test_a_base_that_cannot_run_is_named_as_the_adapters(hub, adapted, copy_of, tmp_path):
    hub.repositories["u/4bit"] = copy_of("qwen3").edit(quantization_config={"quant_method": "bitsandbytes"}).folder
    adapter = tiny.Copy(tmp_path / "lora", tmp_path / "qlora")
    with pytest.raises(zoo.UnsupportedError, match=r"adapter's base, u/4bit: .*bitsandbytes.*adapter="):
        zoo.load(adapter.edit("adapter_config.json", base_model_name_or_path="u/4bit").folder)


def test_a_trainers_folder_and_a_web_address_point_to_the_model(hub, checkpoint, tmp_path):
    for step in (900, 1000):
        tiny.Copy(checkpoint("qwen3"), tmp_path / f"run/checkpoint-{step}")
    with pytest.raises(zoo.CheckpointError, match=r"such as .*checkpoint-1000"):
        zoo.load(tmp_path / "run")
    with pytest.raises(zoo.ModelNotFoundError, match='give the model\'s id, "a/b"'):
        zoo.load("https://huggingface.co/a/b/tree/main")


def test_an_empty_folder_named_like_a_listed_model_changes_nothing(hub, checkpoint, tmp_path, monkeypatch):
    hub.repositories["Qwen/Qwen3-0.6B"] = checkpoint("qwen3")
    (tmp_path / "Qwen3-0.6B").mkdir()
    monkeypatch.chdir(tmp_path)
    zoo.load("Qwen3-0.6B", revision="main").add_lora().save_adapter("lora")
    assert '"base_model_name_or_path": "Qwen/Qwen3-0.6B"' in (tmp_path / "lora/adapter_config.json").read_text()


def test_a_repository_with_weights_and_an_adapter_is_a_model_whatever_is_cached(hub, adapted, checkpoint):
    shutil.copytree(checkpoint("qwen3"), hub.repositories["me/lora"], dirs_exist_ok=True)
    zoo.load("a/b", adapter="me/lora")
    with pytest.warns(UserWarning, match="holds an adapter too"):
        model = zoo.load("me/lora", device="cpu")
    assert model(IDS).logits.equal(zoo.load("a/b", device="cpu")(IDS).logits)


def test_a_usable_cached_copy_does_not_wait_for_a_busy_hub(hub, published, pauses):
    cache_by_hand(published, but=["generation_config.json"])
    hub.intercept = lambda path: (503, {})
    with pytest.warns(UserWarning, match="lacks generation_config.json"):
        zoo.load("a/b")
    assert not pauses

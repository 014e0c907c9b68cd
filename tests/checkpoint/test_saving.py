import copy as copying
import errno
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import zoo
from tests import tiny
from tests.adapters import inputs_for, shake
from tests.tiny import assert_equal, random_ids
from zoo.saving import checkpoint as saving

IDS = random_ids(1, 9)


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def stored(folder):
    return {name: x for path in Path(folder).glob("*.safetensors") for name, x in load_file(path).items()}


@pytest.mark.parametrize("family", [*tiny.FAMILIES, "qwen3_5_text", "qwen3_yarn"])
def test_transformers_loads_a_trained_model_with_its_processor(checkpoint, tmp_path, family):
    import transformers

    model = shake(zoo.load(checkpoint(family), device="cpu").requires_grad_())
    model.save(tmp_path / "out")
    inputs = inputs_for(model)
    for again in (tiny.load_oracle(tmp_path / "out"), zoo.load(tmp_path / "out", device="cpu")):
        assert_equal(again(**inputs).logits, model(**inputs).logits)
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "out")
    assert (processor.tokenizer if model.config.vision else processor).chat_template == tiny.TEMPLATE


@pytest.mark.parametrize("layout", ["separate", "fused", "transposed"])
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_vl_moe", "qwen3_5_moe"])
def test_experts_and_their_adapter_are_saved_in_the_familys_layout(copy_of, tmp_path, family, layout):
    copy = copy_of(family)
    model = zoo.load(copy.store(tiny.experts_as(copy.tensors(), layout, 48)), device="cpu")
    expected = shake(model.add_lora(targets="experts"))(IDS).logits
    model.save(tmp_path / "out")
    assert_equal(tiny.load_oracle(tmp_path / "out")(IDS).logits, expected)
    assert zoo.load(tmp_path / "out").config.moe.layout == zoo.models.Config.read(copy).moe.layout
    assert_equal(model.merge_adapter()(IDS).logits, expected)


def test_what_was_not_loaded_is_saved_untouched_even_if_the_source_is_gone(copy_of, tmp_path):
    copy = copy_of("qwen3_5")
    tensors = copy.tensors() | {"mtp.fc.weight": torch.randn(4, 8).bfloat16()}
    model = zoo.load(copy.store(tensors), device="cpu", vision=False)
    for path in copy.folder.iterdir():
        path.unlink()
    model.save(tmp_path / "out")
    torch.testing.assert_close(stored(tmp_path / "out"), tensors, rtol=0, atol=0)
    assert zoo.load(tmp_path / "out").processor.encode("a")


def test_fresh_models_first_layers_and_other_dtypes(checkpoint, tmp_path):
    model = zoo.from_config(zoo.load(checkpoint("qwen3_5_moe")).config, device="cpu", num_layers=2)
    model.save(tmp_path / "wide")
    assert_equal(tiny.load_oracle(tmp_path / "wide")(IDS).logits, model(IDS).logits)
    model.save(tmp_path / "narrow", dtype="bf16")
    assert (
        stored(tmp_path / "narrow")["lm_head.weight"].dtype
        == zoo.load(tmp_path / "narrow").config.dtype
        == torch.bfloat16
    )


@pytest.mark.filterwarnings("ignore:.*now includes the adapter")
def test_saving_onto_the_mapped_folder_again_and_again(copy_of, monkeypatch):
    copy = copy_of("qwen3")
    (copy.folder / "notes.txt").write_text("mine")
    for limit in (50_000, 50_000, 80_000, 10**9, 10**9):
        monkeypatch.setattr(saving, "SHARD_BYTES", limit)
        model = shake(zoo.load(copy, device="cpu").add_lora())
        expected = model(IDS).logits
        model.save(copy)
        assert model(IDS).logits.equal(expected)
        assert_equal(tiny.load_oracle(copy.folder)(IDS).logits, expected)
        index = copy.folder / "model.safetensors.index.json"
        named = set(json.loads(index.read_text())["weight_map"].values()) if index.exists() else {"model.safetensors"}
        assert {path.name for path in copy.folder.glob("*.safetensors")} == named
        assert (len(named) > 1) == (limit < 10**9)
    assert contents(copy)["notes.txt"] == b"mine"
    assert len({path.stat().st_mode for path in copy.folder.iterdir()}) == 1


@pytest.mark.parametrize("limit", [80_000, 10**9], ids=["sharded", "single"])
@pytest.mark.filterwarnings("ignore:.*now includes the adapter")
def test_a_failure_at_any_step_leaves_the_folder_as_it_was_and_loadable_throughout(copy_of, monkeypatch, limit):
    copy = copy_of("qwen3").shard(lambda name: "mlp" in name)
    model, before = zoo.load(copy, device="cpu"), contents(copy)
    versions = [model(IDS).logits, shake(model.add_lora())(IDS).logits]
    monkeypatch.setattr(saving, "SHARD_BYTES", limit)
    steps = 0

    def failing(real):
        def call(*args, **kwargs):
            nonlocal steps
            logits = zoo.load(copy, device="cpu")(IDS).logits  # What a process that was killed now would leave.
            assert any(torch.allclose(logits, version, atol=1e-4) for version in versions)
            if not (steps := steps - 1):
                raise OSError(errno.ENOSPC, "No space left on device")
            return real(*args, **kwargs)

        return call

    monkeypatch.setattr(os, "fsync", failing(os.fsync))
    for name in ("replace", "unlink"):
        monkeypatch.setattr(Path, name, failing(getattr(Path, name)))
    for count in range(1, 99):
        steps = count
        try:
            model.save(copy)
            break
        except zoo.StorageError:
            assert contents(copy) == before
    assert count > 8
    assert_equal(zoo.load(copy, device="cpu")(IDS).logits, versions[1])


def test_folders_that_would_be_spoilt_are_refused(copy_of, tmp_path):
    copy = copy_of("qwen3")
    model = zoo.load(copy, device="cpu").add_lora()
    model.save_adapter(tmp_path / "lora")
    for save, folder in (
        (model.save, tmp_path / "lora"),
        (model.save_adapter, copy),
        (model.save, copy.folder / "config.json"),
    ):
        with pytest.raises(zoo.StorageError):
            save(folder)


def test_a_folder_with_tensors_that_were_left_out_is_not_saved_over(copy_of, checkpoint):
    copy = copy_of("qwen3")
    with pytest.raises(zoo.StorageError, match="would lose"):
        zoo.load(copy, num_layers=2).save(copy)
    copy.store({f"policy.{name}": x for name, x in copy.tensors().items()} | {"policy.action.weight": torch.ones(2)})
    with pytest.raises(zoo.StorageError, match="would lose"):
        zoo.load(copy, config=checkpoint("qwen3")).save(copy)


def test_an_adapter_names_only_a_base_that_it_fits(copy_of, tmp_path):
    def base_of(model):
        model.save_adapter(tmp_path / "lora")
        return json.loads((tmp_path / "lora/adapter_config.json").read_text())["base_model_name_or_path"]

    copy = copy_of("qwen3")
    assert base_of(zoo.load(copy, num_layers=2).add_lora()) is None
    model = shake(zoo.load(copy).requires_grad_())
    model.save(tmp_path / "stage")
    assert base_of(shake(model.add_lora(modules_to_save=["lm_head"]))) == str(tmp_path / "stage")
    model.network.decoder.norm.weight.mul_(2)
    with pytest.warns(UserWarning, match="norm.weight has changed"):
        assert base_of(model) is None
    model = zoo.load(copy).add_lora()
    with pytest.warns(UserWarning, match="now includes the adapter"):
        model.save(copy)
    assert base_of(model) is None


def test_weights_that_an_adapter_replaces_are_saved_in_their_own_dtype(copy_of, tmp_path):
    copy = copy_of("llama")
    copy.store({name: x.bfloat16() for name, x in copy.tensors().items()})
    zoo.load(copy, device="cpu").add_lora(modules_to_save=["embed_tokens"]).save(tmp_path / "out")
    assert (
        {x.dtype for x in stored(tmp_path / "out").values()}
        == {zoo.load(tmp_path / "out").config.dtype}
        == {torch.bfloat16}
    )


def replace_twice(model):
    for _ in range(2):  # The second parameter may get the address that the original had.
        model.network.decoder.norm.weight = nn.Parameter(torch.ones(48))


SURGERIES = {
    "head.weight": lambda model: setattr(model, "head", nn.Linear(48, 2)),
    "model.temperature": lambda model: setattr(model, "temperature", nn.Parameter(torch.ones(1))),
    "probe.weight": lambda model: setattr(model.network, "probe", nn.Linear(48, 2)),
    "layers.0.adapter.weight": lambda model: setattr(model.layers[0], "adapter", nn.Linear(48, 48)),
    "lm_head.weight": lambda model: setattr(model.network, "lm_head", nn.Linear(48, 2, bias=False)),
}


@pytest.mark.parametrize("method", ["save", "save_adapter"])
@pytest.mark.parametrize("name", SURGERIES)
def test_a_parameter_that_would_be_lost_is_refused_by_name(text_model, tmp_path, name, method):
    SURGERIES[name](text_model)
    with pytest.raises(zoo.InputError, match=name):
        getattr(text_model.add_lora(), method)(tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_replaced_parameter_is_saved_with_the_model_and_refused_with_an_adapter(text_model, tmp_path):
    model = copying.deepcopy(text_model.add_lora())
    model.decoder = model.network.decoder  # A second name for a module adds nothing.
    model.save_adapter(tmp_path / "lora")
    replace_twice(model)
    model.network.lm_head = nn.Linear(48, tiny.VOCABULARY, bias=False)
    model.save(tmp_path / "out")
    assert_equal(zoo.load(tmp_path / "out", device="cpu")(IDS).logits, model(IDS).logits)
    model.network.lm_head = None
    with pytest.raises(zoo.InputError, match=r"norm\.weight was replaced"):
        model.save_adapter(tmp_path / "lora")


def test_a_model_that_lost_a_module_is_not_saved(text_model, tmp_path):
    del text_model.layers[2]
    with pytest.raises(zoo.InputError, match=r"no longer has model\.layers\.2"):
        text_model.save(tmp_path / "out")


@pytest.mark.parametrize("exists", [True, False])
def test_a_save_after_one_that_was_killed_at_any_step_leaves_only_the_model(copy_of, tmp_path, monkeypatch, exists):
    source = copy_of("qwen3").shard(lambda name: "mlp" in name).folder
    model, target = zoo.load(source, device="cpu"), tmp_path / "live/out"
    target.parent.mkdir()
    users_files = {"notes.txt", "model-01000.safetensors", "model-7-00001.safetensors"} if exists else set()
    if exists:
        shutil.copytree(source, target)
        for name in users_files:
            shutil.copy(source / "model-00001.safetensors", target / name)
    monkeypatch.setattr(saving, "SHARD_BYTES", 150_000)
    killed = []

    def photographed(real):
        def call(*args, **kwargs):  # What a process that was killed now would leave.
            killed.append(shutil.copytree(target.parent, tmp_path / f"killed {len(killed)}"))
            return real(*args, **kwargs)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "unlink", "rename"):
            patch.setattr(Path, name, photographed(getattr(Path, name)))
        model.save(target)
    assert len(killed) > 8 if exists else killed
    for parent in killed:
        model.save(parent / "out")
        shards = json.loads((parent / "out/model.safetensors.index.json").read_text())["weight_map"].values()
        assert {path.name for path in (parent / "out").iterdir() if path.suffix != ".json"} == {*shards, *users_files}
        assert [path.name for path in parent.iterdir()] == ["out"]


def fused_step(model):
    weight = model.network.lm_head.weight.requires_grad_()
    model(IDS, labels=IDS).loss.backward()
    torch.optim.AdamW([weight], lr=0.05, fused=True).step()
    weight.requires_grad_(False)


def swap_mlps(model):
    model.layers[0].mlp, model.layers[1].mlp = model.layers[1].mlp, model.layers[0].mlp


@pytest.mark.parametrize(
    "edit",
    [
        fused_step,
        swap_mlps,
        lambda model: model.network.decoder.norm.weight.data.mul_(2),
        lambda model: setattr(model.network.decoder.norm, "eps", 1.0),
        lambda model: setattr(model.layers[0], "input_layernorm", nn.Identity()),
    ],
)
def test_an_edit_of_the_base_that_pytorch_does_not_count_is_warned_of(checkpoint, tmp_path, edit):
    model = zoo.load(checkpoint("qwen3"), device="cpu").add_lora(2, targets=["q_proj"])
    with torch.enable_grad():
        edit(model)
    with pytest.warns(UserWarning, match="no part of the adapter"):
        model.save_adapter(tmp_path)
    assert json.loads((tmp_path / "adapter_config.json").read_text())["base_model_name_or_path"] is None


def test_a_setting_that_was_changed_on_a_layer_is_not_lost_in_saving(text_model, tmp_path):
    text_model.network.decoder.norm.eps = 1.0
    with pytest.raises(zoo.InputError, match=r"norm\.eps was changed"):
        text_model.save(tmp_path / "out")


def test_an_added_buffer_does_not_stop_a_save(text_model, tmp_path):
    text_model.loss = nn.CrossEntropyLoss(torch.ones(3))
    with pytest.warns(UserWarning, match=r"model\.loss\.weight is not saved"):
        text_model.save(tmp_path / "out")
    assert_equal(zoo.load(tmp_path / "out", device="cpu")(IDS).logits, text_model(IDS).logits)


def test_the_template_of_an_earlier_adapter_in_the_folder_is_warned_of(text_model, tmp_path):
    text_model.add_lora().save_adapter(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("Other")
    with pytest.warns(UserWarning, match=r"keeps chat_template\.jinja"):
        text_model.save_adapter(tmp_path)

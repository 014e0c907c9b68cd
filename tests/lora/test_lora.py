import copy
import json
import pickle

import pytest
import torch

import zoo
from tests.adapters import inputs_for, shake
from tests.tiny import assert_equal, random_ids

IDS = random_ids(1, 12)


def trainable(model):
    return {name: own for name, own in model.named_parameters() if own.requires_grad}


def test_experts_routers_the_tower_and_the_head_are_left_out_unless_asked_for(checkpoint):
    model = zoo.load(checkpoint("qwen3_5_moe"), device="cpu").requires_grad_().add_lora()
    assert {name.split(".")[-3] for name in trainable(model)} == {
        *(f"{part}_proj" for part in ("q", "k", "v", "o", "gate", "up", "down", "out")),
        *(f"in_proj_{part}" for part in ("qkv", "z", "a", "b")),
    }
    assert not [name for name in trainable(model) if ".experts." in name or "visual" in name or "lora_" not in name]


def test_factors_stay_fp32_and_copies_are_independent(text_model):
    expected = shake(text_model.add_lora(modules_to_save=["lm_head"]))(IDS).logits
    for twin in (copy.deepcopy(text_model), pickle.loads(pickle.dumps(text_model))):
        with twin.disable_adapter():
            assert_equal(text_model(IDS).logits, expected)
        assert_equal(twin(IDS).logits, expected)
    text_model.to(torch.bfloat16)(IDS, labels=IDS).loss.backward()
    assert {(own.dtype, own.grad.dtype) for name, own in trainable(text_model).items() if "lora_" in name} == {
        (torch.float32,) * 2
    }


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe"])
def test_generation_follows_the_adapter_also_when_it_is_switched_within_a_stream(checkpoint, family):
    model = shake(zoo.load(checkpoint(family), device="cpu").add_lora(targets=["attention", "experts"], alpha=200))
    base = zoo.load(checkpoint(family), device="cpu")

    def replies(model):
        stream, first = model.stream(IDS[0], max_tokens=12, ignore_eos=True), []
        first += (next(stream) for _ in range(4))
        with model.disable_adapter():
            return [*first, *stream][-1].reply.tokens, model.generate(IDS[0], max_tokens=12, ignore_eos=True).tokens

    switched, disabled = replies(model)
    assert disabled == replies(base)[0] != switched
    with model.layers[0].register_forward_hook(lambda *_: None):  # Nothing is replayed.
        assert replies(model)[0] == switched


def test_disabling_nests_and_survives_an_error(text_model):
    before = text_model(IDS).logits
    after = shake(text_model.add_lora(modules_to_save=["norm"]))(IDS).logits
    parameters = list(trainable(text_model).values())
    with pytest.raises(zoo.InputError, match="within disable_adapter"), text_model.disable_adapter():
        with text_model.disable_adapter():
            pass
        assert_equal(text_model(IDS).logits, before)
        text_model.merge_adapter()
    assert_equal(text_model(IDS).logits, after)
    assert all(a is b for a, b in zip(parameters, trainable(text_model).values(), strict=True))


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_an_adapter_trains_on_quantised_weights_and_is_not_merged_into_them(checkpoint, tmp_path, quantize):
    model = zoo.load(checkpoint("qwen3_5_moe"), device="cpu", quantize=quantize)
    before = model(IDS, labels=IDS).loss
    model.add_lora(targets=["delta_rule", "experts"], modules_to_save=["lm_head"])
    optimizer = torch.optim.Adam(trainable(model).values(), 1e-2)
    for _ in range(10):
        optimizer.zero_grad()
        model(IDS, labels=IDS).loss.backward()
        optimizer.step()
    after = model(IDS, labels=IDS).loss
    assert after < before / 4
    with model.disable_adapter():
        torch.testing.assert_close(model(IDS, labels=IDS).loss, before)
    for refused in (model.merge_adapter, lambda: model.save(tmp_path / "whole")):
        with pytest.raises(zoo.InputError, match="quanti"):
            refused()
    model.save_adapter(tmp_path / "lora")
    torch.testing.assert_close(
        zoo.load(tmp_path / "lora", device="cpu", quantize=quantize)(IDS, labels=IDS).loss, after
    )


def test_an_adapter_applies_under_max_memory_and_is_not_trained_there(checkpoint, tmp_path):
    model = shake(zoo.load(checkpoint("qwen3_5"), device="cpu").add_lora(targets=["attention", "vision", "lm_head"]))
    model.save_adapter(tmp_path)
    streamed = zoo.load(tmp_path, device="cpu", max_memory="100GB")
    assert_equal(streamed(**inputs_for(model)).logits, model(**inputs_for(model)).logits)
    for refused in (
        streamed.add_lora,
        streamed.unfreeze_adapter,
        streamed.merge_adapter,
        lambda: streamed.save(tmp_path / "x"),
    ):
        with pytest.raises(zoo.InputError, match="max_memory"):
            refused()
    streamed.save_adapter(tmp_path / "again")
    assert zoo.load(tmp_path / "again", device="cpu").config == streamed.config


def test_an_adapter_finds_its_base_from_any_folder_or_says_what_to_do(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(checkpoint("qwen3").parent)
    model = shake(zoo.load(checkpoint("qwen3").name, device="cpu").add_lora())
    monkeypatch.chdir(tmp_path)
    model.save_adapter("lora")
    assert_equal(zoo.load("lora", device="cpu")(IDS).logits, model(IDS).logits)
    path = tmp_path / "lora/adapter_config.json"
    for base, error in (("/gone/model", zoo.ModelNotFoundError), (None, zoo.CheckpointError)):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": base}))
        with pytest.raises(error, match=r"zoo.load\(base, adapter="):
            zoo.load("lora")
    with pytest.raises(zoo.CheckpointError, match="made for this model"):
        zoo.load(checkpoint("qwen3_5"), adapter="lora")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 0}, "rank"), ({"rank": 2.5}, "rank"), ({"alpha": -1}, "alpha"), ({"dropout": 1}, "dropout"),
        ({"targets": ["qproj"]}, "did you mean q_proj"), ({"targets": "experts"}, "no 'experts'"),
            ({"targets": []}, "no layer"),
        ({"rank_pattern": {"nothing": 2}}, "matches none"), ({"rank_pattern": {"(": 2}}, "regular expression"),
        ({"modules_to_save": ["score"]}, "score"),
    ],
)  # fmt: skip
def test_bad_options_leave_the_model_as_it_was(text_model, options, message):
    with pytest.raises(zoo.InputError, match=message):
        text_model.requires_grad_().add_lora(**options)
    assert trainable(text_model).keys() == text_model.state_dict().keys()

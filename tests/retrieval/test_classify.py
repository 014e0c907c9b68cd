"""Sequence classifiers against transformers' own, and SEQ_CLS adapters against peft."""

import functools
import json

import peft
import pytest
import torch
import transformers
from click.testing import CliRunner
from safetensors.torch import load_file, save_file

import zoo
from tests import tiny
from tests.retrieval.folders import (
    END,
    TEXTS,
    add_published_pipeline,
    edit_tokenizer,
    load_classifier,
    write_classifier,
)
from tests.tiny import assert_equal, assert_same_gradients, gradients, picture, random_ids, turn
from zoo.cli import main
from zoo.memory.meters import ProcessMeter

PROMPTS = [text for text in TEXTS if text]
IDS = random_ids(1, 9)


@pytest.fixture(scope="module")
def classifier(checkpoint, tmp_path_factory):
    return functools.cache(
        lambda family, labels=3: write_classifier(checkpoint(family), tmp_path_factory.mktemp(family), labels)
    )


def tokenize(folder, texts, side="right"):
    return transformers.AutoTokenizer.from_pretrained(folder)(
        texts, padding=True, padding_side=side, return_tensors="pt"
    )


@pytest.mark.parametrize(
    "family", ["qwen3", "llama", "qwen3_moe", "qwen3_5", "qwen3_5_text", "qwen2", "qwen3_next", "qwen4"]
)
def test_a_classifier_loads_and_saves_in_transformers_format(classifier, family, tmp_path):
    folder = classifier(family)
    model = zoo.load(folder, device="cpu")
    expected = load_classifier(folder)(**tokenize(folder, PROMPTS)).logits
    assert_equal(model.classify(PROMPTS, batch_tokens=60), expected)
    assert_equal(model(**tokenize(folder, PROMPTS, "left")).logits, expected)
    model.save(tmp_path)
    assert torch.equal(load_classifier(tmp_path)(**tokenize(folder, PROMPTS)).logits, expected)
    before, after = (json.loads((each / "config.json").read_text()) for each in (folder, tmp_path))
    assert {key: after[key] for key in before} == before
    assert (
        zoo.models.Config.read(tiny.CONFIGS[family]).with_labels(3)._fields.values["architectures"]
        == before["architectures"]
    )


def test_messages_and_images_pass_through_the_template_with_no_open_turn(classifier):
    model, peer = zoo.load(folder := classifier("qwen3_5"), device="cpu"), load_classifier(folder)
    chat = [turn("Look", picture(16, 24)), turn("Yes.", role="assistant")]
    processor = transformers.AutoProcessor.from_pretrained(folder, chat_template=tiny.TEMPLATE)
    inputs = processor.apply_chat_template(chat, tokenize=True, return_dict=True, return_tensors="pt")
    assert_equal(model.classify(chat), peer(**inputs).logits)
    assert torch.equal(model.classify("Hi", raw=False), model.classify([turn("Hi")]))


def test_a_pad_token_that_the_tokenizer_appends_is_passed_over(classifier, tmp_path):
    folder = edit_tokenizer(tiny.Copy(classifier("qwen3"), tmp_path / "copy"), appends_end=True).folder
    inputs = tokenize(folder, TEXTS)
    assert inputs.input_ids[2, -1] == tiny.ID[END]
    assert_equal(
        zoo.load(folder, device="cpu").classify(PROMPTS), load_classifier(folder)(**tokenize(folder, PROMPTS)).logits
    )


@pytest.mark.parametrize("labels", [torch.tensor([2, 0, -100, 1]), torch.tensor([0.5, -1, 2, 0]), torch.eye(4, 3)])
def test_each_kind_of_label_gives_transformers_loss_and_gradients(classifier, labels):
    folder = classifier("qwen3", 1 if labels.is_floating_point() and labels.dim() == 1 else 3)
    model, peer = zoo.load(folder, device="cpu").requires_grad_(), load_classifier(folder)
    ours, theirs = (each(**tokenize(folder, PROMPTS), labels=labels).loss for each in (model, peer))
    assert_equal(ours[None], theirs[None])
    assert_same_gradients(gradients(model.network, ours), gradients(peer, theirs))


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_text"])
def test_a_new_head_is_saved_as_a_classifier(copy_of, family, tmp_path):
    folder = add_published_pipeline(copy_of(family).folder)
    model = zoo.load(folder, device="cpu", num_labels=4)
    model.save(saved := tmp_path / "saved")
    assert_equal(model.classify(IDS), load_classifier(saved)(IDS).logits)
    assert torch.equal(zoo.load(saved, device="cpu", num_labels=4).classify(IDS), model.classify(IDS))
    assert not (saved / "modules.json").exists()
    with pytest.warns(UserWarning, match="no head of 2 labels"):
        resized = zoo.load(saved, device="cpu", num_labels=2)
    with pytest.raises(zoo.StorageError, match="saving would lose"):
        resized.save(saved)


def test_a_classifier_is_not_saved_over_the_head_that_it_dropped(copy_of):
    copy = copy_of("qwen3")
    with pytest.raises(zoo.StorageError, match="saving would lose"):
        zoo.load(copy, device="cpu", num_labels=2).save(copy)


@pytest.mark.parametrize("family", ["qwen3_yarn", "qwen3_5"])
def test_an_adapter_goes_from_peft_through_training_and_back(checkpoint, family, tmp_path):
    base = checkpoint(family)
    settings = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    peer = peft.get_peft_model(load_classifier(base, num_labels=3), settings).eval()
    peer.save_pretrained(tmp_path / "theirs")
    model = zoo.load(tmp_path / "theirs", device="cpu").unfreeze_adapter()
    assert_equal(model.classify(IDS), peer(IDS).logits)
    for each in (model, peer):
        each(IDS, labels=torch.tensor([1])).loss.backward()
        torch.optim.SGD(each.parameters(), lr=0.01).step()
    expected = peer(IDS).logits
    assert_equal(model.classify(IDS), expected)
    model.save_adapter(tmp_path / "ours")
    assert_equal(
        peft.AutoPeftModelForSequenceClassification.from_pretrained(tmp_path / "ours", num_labels=3)(IDS).logits,
        expected,
    )
    model.save(tmp_path / "merged")
    assert_equal(load_classifier(tmp_path / "merged")(IDS).logits, expected)


def test_add_lora_trains_and_saves_a_new_head(checkpoint, tmp_path):
    model = zoo.load(checkpoint("qwen3"), device="cpu", num_labels=2).add_lora(rank=2)
    head = model.network.score.weight.detach().clone()
    model.classify(PROMPTS).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.01).step()
    assert not torch.equal(model.network.score.weight, head)
    model.save_adapter(tmp_path)
    assert_equal(peft.AutoPeftModelForSequenceClassification.from_pretrained(tmp_path)(IDS).logits, model.classify(IDS))
    assert_equal(zoo.load(tmp_path, device="cpu").classify(IDS), model.classify(IDS))
    assert "sequence classification" in CliRunner().invoke(main, ["info", str(tmp_path)]).output
    with pytest.raises(zoo.InputError, match="the adapter has 2"):
        zoo.load(tmp_path, num_labels=3)
    tensors = load_file(path := tmp_path / "adapter_model.safetensors")
    save_file({name: tensor.clone() for name, tensor in tensors.items() if "score" not in name}, path)
    with pytest.raises(zoo.CheckpointError, match=r"lacks score\.weight"):
        zoo.load(tmp_path)


def test_a_new_head_beside_a_language_models_adapter_is_saved_with_it(checkpoint, text_model, tmp_path):
    text_model.add_lora(rank=2).save_adapter(tmp_path / "first")
    model = zoo.load(tmp_path / "first", device="cpu", num_labels=2)
    model.save_adapter(tmp_path / "second")
    assert torch.equal(zoo.load(tmp_path / "second", device="cpu").classify(IDS), model.classify(IDS))


def test_loading_options_apply_to_a_classifier(classifier, checkpoint, tmp_path, monkeypatch):
    folder = classifier("qwen3")
    expected = zoo.load(folder, device="cpu").classify(PROMPTS)
    monkeypatch.setattr(ProcessMeter, "_read", lambda self: (0, 0))
    for options in ({"max_memory": "2GB"}, {"key_prefix": "model"}):
        assert_equal(zoo.load(folder, device="cpu", **options).classify(PROMPTS), expected)
    assert zoo.load(checkpoint("qwen3"), device="cpu", max_memory="2GB", num_labels=2).classify(IDS).shape == (1, 2)
    assert zoo.from_config(tiny.CONFIGS["qwen3"], device="cpu", num_labels=5).classify([]).shape == (0, 5)
    quantised = zoo.load(folder, device="cpu", quantize="int8")
    quantised.save(tmp_path)
    assert torch.equal(quantised.network.score.weight, load_classifier(folder).score.weight)
    assert torch.equal(zoo.load(tmp_path, device="cpu").classify(IDS), quantised.classify(IDS))


def test_what_does_not_fit_a_classifier_is_explained(classifier, text_model):
    model = zoo.load(folder := classifier("qwen3"), device="cpu")
    for call, message in (
        (lambda: text_model.classify("A"), "num_labels="),
        (lambda: zoo.load(folder, num_labels=0), "positive integer"),
        (lambda: model.generate("A"), "use classify"),
        (lambda: model.score("A", ["B"]), "use classify"),
        (lambda: model.classify(["A", ""]), "prompt 1: the prompt is empty"),
        (lambda: model(IDS, labels=IDS), r"labels must have shape \[1\]"),
        (lambda: model(IDS, labels=[3]), "from 0 to 2"),
        (lambda: model(IDS, labels=[0.5]), r"shape \[1, 3\]"),
        (lambda: model(IDS, logits_to_keep=1), "leave out logits_to_keep"),
    ):
        with pytest.raises(zoo.InputError, match=message):
            call()
    assert "3 labels: LABEL_0, LABEL_1, LABEL_2" in CliRunner().invoke(main, ["info", str(folder)]).output
    assert "a sequence classifier has none" in CliRunner().invoke(main, ["parity", str(folder)]).output


@pytest.mark.parametrize("head", ["classifier.weight", "score.0.weight", "score.bias"])
def test_key_prefix_takes_the_decoder_from_under_a_head_of_another_design(classifier, head, tmp_path):
    copy = tiny.Copy(folder := classifier("qwen3"), tmp_path / "copy")
    tensors = copy.tensors()
    tensors[head] = torch.ones(3) if head == "score.bias" else tensors.pop("score.weight")
    copy.store(tensors)
    with pytest.raises(zoo.CheckpointError, match=f"no place for {head}.*key_prefix="):
        zoo.load(copy.folder, device="cpu")
    model = zoo.load(copy.folder, device="cpu", key_prefix="model")
    assert_equal(model(IDS, logits=False).hidden, zoo.load(folder, device="cpu")(IDS).hidden)


@pytest.mark.parametrize("family", ["qwen3", "llama"])
def test_a_language_model_whose_config_names_a_classifier_keeps_its_head(checkpoint, copy_of, family, tmp_path):
    folder = copy_of(family).edit(architectures=["Qwen3ForSequenceClassification"]).folder
    zoo.load(folder, device="cpu").save(saved := tmp_path / "saved")
    assert_equal(zoo.load(saved, device="cpu")(IDS).logits, zoo.load(checkpoint(family), device="cpu")(IDS).logits)

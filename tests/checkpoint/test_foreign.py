import json
import shutil

import pytest
import torch

import zoo
from tests import tiny
from tests.tiny import CONFIGS, assert_equal, picture, random_ids

IDS = random_ids(1, 7)
NESTED = "model.backbone.lm."
UNRELATED = {
    "action_head.layers.0.weight": torch.ones(3),
    "model.backbone.norm.weight": torch.ones(5),
    "model.backbone.lm.steps": torch.ones(1, dtype=torch.int64),
    "lm_head.weight": torch.ones(2, 2),
}


@pytest.fixture
def nested(copy_of):
    def make(family, prefix=NESTED, without=()):
        copy = copy_of(family)
        own = {prefix + name: t for name, t in copy.tensors().items() if not any(word in name for word in without)}
        return copy.store(UNRELATED | own)

    return make


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("options", [{}, {"key_prefix": "model.backbone"}, {"max_memory": "1TB"}], ids=str)
def test_a_nested_decoder_is_found_with_its_head_and_tower(nested, checkpoint, family, options):
    ours, plain = zoo.load(nested(family), device="cpu", **options), zoo.load(checkpoint(family), device="cpu")
    inputs = plain.processor("Hi", images=[picture(16, 16)] if plain.config.vision else None)
    assert torch.equal(ours(**inputs).logits, plain(**inputs).logits)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_text"])
@pytest.mark.parametrize("options", [{}, {"max_memory": "1TB"}], ids=str)
def test_one_file_with_only_blocks_takes_embeddings_and_a_cache(nested, oracle, tmp_path, family, options):
    path = shutil.move(
        nested(family, without=["embed_tokens", "lm_head"]).folder / "model.safetensors",
        tmp_path / "policy.safetensors",
    )
    with pytest.raises(zoo.CheckpointError, match="give one with config="):
        zoo.load(path)
    model, embeds = zoo.load(path, config=CONFIGS[family], device="cpu", **options), torch.randn(1, 9, 48)
    cache = model.new_cache()
    hidden = torch.cat(
        [model(inputs_embeds=part, cache=cache, logits=False).hidden for part in embeds.split([8, 1], 1)], 1
    )
    assert_equal(hidden, oracle(family)(inputs_embeds=embeds, output_hidden_states=True).hidden_states[-1])
    with pytest.raises(zoo.InputError, match="no token embedding"):
        model(IDS, logits=False)
    with pytest.raises(zoo.CheckpointError, match="no lm_head"):
        model.generate([1])


@pytest.mark.parametrize("form", ["file", "folder", "mapping", "parsed", "hub"])
def test_a_config_kept_elsewhere_replaces_the_checkpoints_own(nested, checkpoint, text_model, hub, form):
    home, folder = checkpoint("qwen3"), nested("qwen3").edit(model_type="robot").folder
    hub.repositories["a/b"] = home
    (folder / "tokenizer.json").unlink()
    config = {
        "file": home / "config.json",
        "folder": home,
        "mapping": json.loads((home / "config.json").read_text()),
        "parsed": text_model.config,
        "hub": "a/b",
    }[form]
    model = zoo.load(folder, config=config, device="cpu")
    assert torch.equal(model(IDS).logits, text_model(IDS).logits)
    assert "model.safetensors" not in hub.downloads
    if form in ("file", "folder", "hub"):
        assert model.generate("Hi", max_tokens=3) == text_model.generate("Hi", max_tokens=3)


@pytest.mark.parametrize("has_config", [True, False])
def test_a_foreign_checkpoint_comes_from_the_hub_once(nested, text_model, hub, has_config):
    folder = hub.repositories["a/b"] = nested("qwen3").edit(model_type="robot").folder
    if not has_config:
        (folder / "config.json").unlink()
    for _ in range(2):
        hub.requests.clear()
        assert torch.equal(zoo.load("a/b", config=text_model.config, device="cpu")(IDS).logits, text_model(IDS).logits)
    assert hub.requests == []


def test_of_two_decoders_one_must_be_named(copy_of, text_model):
    copy = copy_of("qwen3")
    tensors = copy.tensors()
    copy.store(
        {f"{who}.{name}": t * scale for who, scale in (("student", 1), ("student2", 2)) for name, t in tensors.items()}
    )
    with pytest.raises(
        zoo.CheckpointError, match=r'"student\.model\." and "student2\.model\."; name one with key_prefix='
    ):
        zoo.load(copy)
    with pytest.raises(zoo.CheckpointError, match=r'key_prefix="teacher" leads to no .* has "student\.model\."'):
        zoo.load(copy, key_prefix="teacher")
    for prefix in ("student", "student.", "student.model."):
        assert torch.equal(zoo.load(copy, key_prefix=prefix, device="cpu")(IDS).logits, text_model(IDS).logits)


def test_a_published_layout_ignores_other_tensors_only_when_asked(copy_of, text_model):
    copy = copy_of("qwen3")
    copy.store(copy.tensors() | {"score.weight": torch.ones(2, 48)})
    with pytest.raises(zoo.CheckpointError, match=r"no place for score\.weight.*key_prefix="):
        zoo.load(copy)
    assert torch.equal(zoo.load(copy, key_prefix="model", device="cpu")(IDS).logits, text_model(IDS).logits)


def test_a_surplus_tensor_within_a_nested_decoder_is_still_refused(nested):
    copy = nested("qwen3")
    with pytest.raises(zoo.CheckpointError, match="no place for"):
        zoo.load(copy.store(copy.tensors() | {f"{NESTED}model.layers.1.adapter.weight": torch.ones(1)}))


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("count", [1, 2])
def test_num_layers_keeps_the_first_blocks_and_the_final_norm(checkpoint, family, count):
    whole, cut = (zoo.load(checkpoint(family), device="cpu", num_layers=n) for n in (None, count))
    expected = whole.network.decoder.norm(whole(IDS, capture=count - 1).captured[count - 1][0])
    cache = cut.new_cache()
    assert_equal(torch.cat([cut(part, cache=cache).hidden[0] for part in IDS.split([6, 1], 1)]), expected)
    assert cut.config.num_hidden_layers == len(cut.layers) == count
    assert len(cut.generate("Hi", max_tokens=3, ignore_eos=True).tokens) == 3


def test_num_layers_opens_a_checkpoint_that_lacks_its_last_blocks(nested):
    copy = nested("qwen3", without=["layers.2."])
    assert len(zoo.load(copy, num_layers=2).layers) == 2
    with pytest.raises(zoo.CheckpointError, match=r"lacks layers\.2\."):
        zoo.load(copy)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("pytorch_model.bin", "is a pickle.*safetensors"),
        ("last.ckpt", "is a pickle"),
    ],
)
@pytest.mark.parametrize("has_config", [True, False])
def test_other_formats_are_named_in_a_file_a_folder_and_the_hub(copy_of, hub, name, message, has_config):
    folder = hub.repositories["a/b"] = copy_of("qwen3").folder
    (folder / "model.safetensors").rename(folder / name)
    if not has_config:
        (folder / "config.json").unlink()
    for source in (folder, folder / name, "a/b"):
        with pytest.raises(zoo.UnsupportedError, match=f"{name} in .* {message}"):
            zoo.load(source)


def test_other_formats_are_known_by_their_contents(copy_of):
    path = copy_of("qwen3").folder / "model.safetensors"
    torch.save({}, path)
    with pytest.raises(zoo.UnsupportedError, match="is a pickle"):
        zoo.load(path.parent)
    path.write_bytes(b"GGUF\x03\0\0\0" + bytes(40))
    with pytest.raises(zoo.UnsupportedError, match="is GGUF"):
        zoo.load(path.parent)


@pytest.mark.parametrize(("method", "name"), [("hqq", "hqq"), ("bitsandbytes", "bitsandbytes")])
def test_other_quantisations_are_named(copy_of, method, name):
    with pytest.raises(zoo.UnsupportedError, match=f'quantised with {name}.*quantize="int4"'):
        zoo.load(copy_of("qwen3").edit(quantization_config={"quant_method": method}))


@pytest.mark.parametrize("family", ["qwen3", "llama"], ids=["untied", "tied"])
def test_the_outer_models_own_head_and_encoder_are_not_the_decoders(copy_of, checkpoint, family):
    copy, ids = copy_of(family), torch.arange(5)[None]
    others = {"lm_head.weight": torch.randn(288, 48), "visual.conv1.weight": torch.ones(2)}
    copy.store({f"language_model.{name}": x for name, x in copy.tensors().items()} | others)
    assert zoo.load(copy, key_prefix="language_model.")(ids).logits.equal(zoo.load(checkpoint(family))(ids).logits)

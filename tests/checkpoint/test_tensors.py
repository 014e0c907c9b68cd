import json

import pytest
import torch

import zoo
from tests.tiny import assert_equal, picture, random_ids

IDS = random_ids(1, 6)
NORM = "model.norm.weight"


def logits(source):
    return zoo.load(source, device="cpu")(IDS).logits


def test_a_sharded_checkpoint_equals_the_single_file_and_a_missing_shard_is_named(checkpoint, oracle, tmp_path):
    oracle("qwen3_vl").save_pretrained(tmp_path, max_shard_size="100KB")
    shards = sorted(tmp_path.glob("*.safetensors"))
    assert len(shards) > 2
    assert torch.equal(logits(tmp_path), logits(checkpoint("qwen3_vl")))
    shards[1].unlink()
    with pytest.raises(zoo.CheckpointError, match=f"{shards[1].name}: No such file"):
        zoo.load(tmp_path)


def test_weights_are_mapped_and_editing_them_leaves_the_file_alone(copy_of):
    copy = copy_of("qwen3")
    path = copy.folder / "model.safetensors"
    before = path.read_bytes()
    model = zoo.load(copy, device="cpu")
    starts = [parameter.data_ptr() for parameter in model.parameters()]
    assert max(starts) - min(starts) < len(before)
    model.network.lm_head.weight.zero_()
    assert not model(IDS).logits.any()
    assert path.read_bytes() == before


def test_tensors_at_odd_offsets_load(copy_of, checkpoint):
    path = copy_of("qwen3").folder / "model.safetensors"
    data = path.read_bytes()
    size = int.from_bytes(data[:8], "little")
    path.write_bytes((size + 1).to_bytes(8, "little") + data[8 : 8 + size] + b" " + data[8 + size :])
    assert torch.equal(logits(path.parent), logits(checkpoint("qwen3")))


@pytest.mark.parametrize("prefix", ["", "model.", "language_model.model.", "model." + "language_model." * 3])
def test_odd_key_prefixes_give_equal_logits(copy_of, checkpoint, prefix):
    copy = copy_of("qwen3_vl")
    copy.store({name.replace("model.language_model.", prefix): tensor for name, tensor in copy.tensors().items()})
    assert torch.equal(logits(copy), logits(checkpoint("qwen3_vl")))


@pytest.mark.parametrize("section", [None, "text_config"])
def test_the_head_is_tied_by_a_flag_at_either_level(copy_of, section):
    copy = copy_of("qwen3_vl").edit(tie_word_embeddings=False).edit(section=section, tie_word_embeddings=True)
    tensors = copy.tensors()
    del tensors["lm_head.weight"]
    out = zoo.load(copy.store(tensors), device="cpu")(IDS)
    assert_equal(out.logits, out.hidden @ tensors["model.language_model.embed_tokens.weight"].T)


def test_a_tied_checkpoint_drops_a_copied_head_and_keeps_a_different_one(copy_of):
    copy = copy_of("qwen3_yarn")
    tensors, tied = copy.tensors(), logits(copy)
    head = tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    assert zoo.load(copy.store(tensors)).network.lm_head is None
    head[-1] *= 2
    assert_equal(logits(copy.store(tensors))[..., -1], 2 * tied[..., -1])


def test_an_untied_checkpoint_without_a_head_gives_hidden_states_only(copy_of, text_model):
    copy = copy_of("qwen3")
    model = zoo.load(
        copy.store({name: t for name, t in copy.tensors().items() if name != "lm_head.weight"}), device="cpu"
    )
    assert torch.equal(model(IDS, logits=False).hidden, text_model(IDS).hidden)
    for call in (lambda: model(IDS), lambda: model.stream("Hi")):
        with pytest.raises(zoo.CheckpointError, match=r"no lm_head\.weight"):
            call()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({NORM: None}, "lacks norm.weight"),
        ({NORM: torch.ones(47)}, rf"{NORM} has shape \[47\], and config.json makes it \[48\]"),
        ({NORM: torch.ones(48, dtype=torch.int8)}, "stored as I8"),
        ({"norm.weight": torch.ones(48)}, "are the same parameter"),
        ({"model.layers.3.mlp.up_proj.weight": torch.ones(1)}, "no place for model.layers.3.mlp.up_proj.weight"),
    ],
)
def test_a_wrong_tensor_is_named(copy_of, changes, message):
    copy = copy_of("qwen3")
    copy.store({name: tensor for name, tensor in (copy.tensors() | changes).items() if tensor is not None})
    with pytest.raises(zoo.ZooError, match=message):
        zoo.load(copy)


def test_saved_rotary_frequencies_are_ignored(copy_of, checkpoint):
    copy = copy_of("llama")
    copy.store(copy.tensors() | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)})
    assert torch.equal(logits(copy), logits(checkpoint("llama")))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:100_000], r"model.safetensors ends after 100.0 kB of \d+\.\d kB; download it again"),
        (lambda data: data[:-1], "ends 1 bytes early"),
        (lambda data: data[:50], "ends after 50 bytes"),
        (lambda data: b"", "ends after 0 bytes"),
        (lambda data: b"<html>Not found</html>", "is a web page"),
        (lambda data: b"Some other text", "not a safetensors file"),
        (lambda data: data[: len(data) // 2] + data, r"has \d+\.\d kB after its last tensor"),
        (lambda data: data[:8] + b"[" + data[9:], "not a safetensors file"),
        (lambda data: data.replace(b'"F32"', b'"F16"', 1), "too few or many"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_damaged_file_says_how(copy_of, damage, message):
    path = copy_of("qwen3").folder / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(zoo.CheckpointError, match=message):
        zoo.load(path.parent)


def test_pickles_are_not_read_and_an_index_cannot_leave_its_folder(copy_of):
    folder = copy_of("qwen3").folder
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(zoo.UnsupportedError, match=r"pytorch_model\.bin.*only safetensors"):
        zoo.load(folder)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {NORM: "../other.safetensors"}}))
    with pytest.raises(zoo.CheckpointError, match="in the same folder"):
        zoo.load(folder)


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5_moe"])
@pytest.mark.parametrize("how", ["asked for", "stored", "not configured"])
def test_without_its_tower_a_model_reads_text_alike_and_refuses_images(copy_of, checkpoint, family, how):
    copy = copy_of(family)
    if how == "not configured":
        copy.edit(vision_config=None)
    if how != "asked for":
        copy.store({name: tensor for name, tensor in copy.tensors().items() if "visual" not in name})
    model = zoo.load(copy, device="cpu", vision=how != "asked for")
    assert not [name for name in model.state_dict() if "visual" in name]
    assert torch.equal(model(IDS).logits, logits(checkpoint(family)))
    with pytest.raises(zoo.InputError, match="reads only text"):
        model.generate("Hi", images=[picture(8, 8)])


def test_the_draft_head_of_qwen3_5_is_left_in_the_file(copy_of, checkpoint):
    copy = copy_of("qwen3_5_moe")
    drafts = {"mtp.fc.weight": torch.ones(48, 96), "mtp.layers.0.mlp.experts.0.up_proj.weight": torch.ones(20, 48)}
    assert torch.equal(logits(copy.store(copy.tensors() | drafts)), logits(checkpoint("qwen3_5_moe")))

import ast
import functools
import json
import pickle
import re

import pytest
import torch

import zoo
from tests import fp8, tiny
from tests.tiny import assert_equal, random_ids

IDS = random_ids(1, 20)
PUBLISHED = [
    ("qwen3", None),
    ("qwen3_moe", "separate"),
    ("qwen3_vl_moe", "transposed"),
    ("qwen3_5", None),
    ("qwen3_5_moe", "separate"),
]
SCALE = "model.layers.0.mlp.up_proj.weight_scale_inv"


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    def write(family, layout):
        return fp8.write(
            family, tmp_path_factory.mktemp("fp8"), layout, torch.bfloat16 if "3_5" in family else torch.float32
        )

    return functools.cache(write)


@pytest.fixture
def dense(pair, tmp_path):
    return tiny.Copy(pair("qwen3", None)[0].folder, tmp_path / "dense")


@pytest.mark.parametrize(("family", "layout"), [*PUBLISHED, ("qwen3_5_moe", "fused")])
@pytest.mark.slow_interpreted
def test_fp8_equals_the_dequantised_model(pair, backend, device, family, layout):
    narrow, plain = pair(family, layout)
    model = zoo.load(narrow, kernels=backend, device=device, dtype="fp32")
    cache = model.new_cache()
    logits = torch.cat([model(chunk, cache=cache).logits for chunk in IDS.split([19, 1], dim=1)], dim=1)
    assert_equal(logits, zoo.load(plain, kernels="reference", device="cpu")(IDS).logits)


@pytest.mark.parametrize(("family", "layout"), PUBLISHED)
def test_codes_stay_in_eight_bits_under_their_own_names_and_can_stream(pair, family, layout):
    narrow, _ = pair(family, layout)
    model = zoo.load(narrow, device="cpu")
    assert model.config.fp8
    kinds = [{name: t.dtype for name, t in own.items()} for own in (model.network.state_dict(), narrow.tensors())]
    assert kinds[0] == kinds[1]
    assert torch.equal(zoo.load(narrow, device="cpu", max_memory="1TB")(IDS).logits, model(IDS).logits)
    assert torch.float8_e4m3fn in {tensor.dtype for tensor in model.bfloat16().buffers()}


def test_scales_may_be_in_another_shard_and_a_skipped_gate_is_not_gate_proj(dense, pair):
    dense.edit(quantization_config=fp8.SETTINGS | {"modules_to_not_convert": ["model.layers.0.mlp.gate"]})
    assert len(dense.tensors()[SCALE].unique()) == 6
    model = zoo.load(dense.shard(lambda name: int("scale" in name)), device="cpu")
    assert_equal(model(IDS).logits, tiny.load_oracle(pair("qwen3", None)[1].folder)(IDS).logits)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({SCALE: None}, "lacks layers.0.mlp.up_proj.weight_scale_inv"),
        ({SCALE: torch.ones(2, 3)}, r"has shape \[2, 3\], and the weight's other tensors make it \[3, 2\]"),
        ({"lm_head.weight_scale_inv": torch.ones(3, 2)}, "no place for lm_head.weight_scale_inv"),
        ({"model.norm.weight": torch.ones(144).to(torch.float8_e4m3fn)}, "only for projections and experts"),
    ],
)
def test_a_missing_misshapen_or_unused_scale_is_named(dense, changes, message):
    dense.store({name: tensor for name, tensor in (dense.tensors() | changes).items() if tensor is not None})
    with pytest.raises(zoo.ZooError, match=message):
        zoo.load(dense)


@pytest.mark.parametrize("configured", [True, False])
def test_fp8_is_not_quantised_again(dense, configured):
    with pytest.raises(zoo.InputError, match=r"quantize cannot be combined with .* quantised already .FP8"):
        zoo.load(dense if configured else dense.edit(quantization_config=None), quantize="int4")


@pytest.mark.parametrize("changes", [{"weight_block_size": None}, {"weight_block_size": [64, 64]}, {"fmt": "e5m2"}])
def test_other_kinds_of_fp8_are_refused(dense, changes):
    with pytest.raises(zoo.UnsupportedError, match="weight_block_size"):
        zoo.load(dense.edit(quantization_config=fp8.SETTINGS | changes))


@pytest.mark.parametrize(
    "name", ["Qwen3-32B", "Qwen3-30B-A3B", "Qwen3-VL-30B-A3B-Thinking", "Qwen3.5-27B", "Qwen3.5-35B-A3B"]
)
def test_published_fp8_configs_are_read(metadata, name):
    narrow, plain = (zoo.models.Config.read(metadata(name + suffix)) for suffix in ("-FP8", ""))
    assert (narrow.fp8, plain.fp8) == (True, False)
    assert (narrow.hidden_size, narrow.moe, narrow.delta) == (plain.hidden_size, plain.moe, plain.delta)


def test_every_tensor_of_a_published_fp8_checkpoint_finds_its_place(metadata, tmp_path):
    folder = metadata("Qwen3-VL-30B-A3B-Thinking-FP8")
    if not (folder / "tensor_dump.txt").exists():
        pytest.skip("the table is not on the hub; set ZOO_QWEN_METADATA")
    formats, header, end = {"bfloat16": ("BF16", 2), "float32": ("F32", 4), "float8_e4m3fn": ("F8_E4M3", 1)}, {}, 0
    for name, text, dtype in re.findall(
        r"^(\S+) +(\(.*\)) +torch\.(\w+)", (folder / "tensor_dump.txt").read_text(), re.M
    ):
        shape, (format, size) = torch.Size(ast.literal_eval(text)), formats[dtype]
        header[name] = {"dtype": format, "shape": shape, "data_offsets": [end, end := end + shape.numel() * size]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (tmp_path / "model.safetensors").open("wb") as file:  # All of it a hole, which takes no disk.
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
    network = zoo.load(tmp_path, config=folder / "config.json", device="cpu").network
    assert {name: tensor.shape for name, tensor in network.state_dict().items()} == {
        name: entry["shape"] for name, entry in header.items()
    }


def test_an_fp8_model_is_saved_as_it_is_published(dense, tmp_path):
    zoo.load(dense, device="cpu").save(tmp_path / "saved")
    torch.testing.assert_close(
        tiny.Copy(tmp_path / "saved", tmp_path / "copy").tensors(), dense.tensors(), rtol=0, atol=0
    )
    assert json.loads((tmp_path / "saved/config.json").read_text())["quantization_config"] == fp8.SETTINGS


def test_an_fp8_model_can_be_pickled(dense):
    model = zoo.load(dense, device="cpu")
    assert pickle.loads(pickle.dumps(model))(IDS).logits.equal(model(IDS).logits)

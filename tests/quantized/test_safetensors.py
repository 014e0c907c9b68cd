"""AWQ, GPTQ, compressed-tensors and ModelOpt, on tensors that their own libraries packed."""

import functools
import random

import pytest
import torch
from safetensors.torch import load_file

import zoo
from tests import tiny
from tests.quantized import common, tools
from zoo.checkpoint.selection import bare
from zoo.saving.quantized import quantized_weights

FORMATS = {
    "W4A16": "uint4_g128", "W4A16, groups of 32": "int4", "W4A16 with zeros": "uint4_g64", "W8A16": "uint8_g128",
    "W8A8": "int8", "FP8 by channel": "fp8_rows", "FP8 by tensor": "fp8_rows", "FP8 by block": "fp8", "NVFP4": "nvfp4",
    "AWQ": "uint4_g128", "GPTQ": "uint4_g128", "GPTQ v2": "uint4_g32", "GPTQ with act-order": "uint4_g64",
    "GPTQ, 8 bits by row": "uint8_g128", "ModelOpt": "nvfp4",
}  # fmt: skip


def schemes(*names):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name in tools.OTHER_SCHEMES)) for name in names]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """`written(scheme)` is a Qwen3.5 with experts and an MTP head."""
    source = common.write_wide("qwen3_5_moe", tmp_path_factory.mktemp("wide"))
    folder = tmp_path_factory.mktemp("quantised")
    write_others = functools.cache(lambda: tools.write_with_other_tools(source, folder))

    @functools.cache
    def write(scheme):
        if scheme in tools.OTHER_SCHEMES:
            write_others()
            return folder / scheme / "model"
        return tools.write_compressed_tensors(source, folder / scheme, scheme)

    return write


@pytest.mark.parametrize("scheme", schemes(*FORMATS))
def test_weights_equal_the_tools_and_logits_equal_transformers(written, tmp_path, monkeypatch, scheme):
    monkeypatch.setattr("zoo.checkpoint.assignment.CHUNK", 1)
    model = zoo.load(written(scheme), device="cpu", quantize_activations=False)
    ours = {bare(name): weight for name, weight in quantized_weights(model.network).items()}
    theirs = {
        bare(name): x for name, x in load_file(written(scheme).parent / tools.DECODED).items() if "mtp." not in name
    }
    assert ours.keys() == theirs.keys()
    assert {weight.format for weight in ours.values()} == {FORMATS[scheme]}
    for name, weight in theirs.items():  # The tools round their results to 16 bits, and zoo does not.
        assert torch.equal(ours[name].dequantize().to(weight.dtype), weight), name
    common.assert_logits_equal_transformers(model, tmp_path)


@pytest.mark.parametrize("scheme", schemes("W4A16", "FP8 by channel", "NVFP4", "AWQ", "GPTQ with act-order"))
def test_every_option_works(written, tmp_path, scheme):
    common.assert_every_option_works(written(scheme), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["W4A16 with zeros", "GPTQ with act-order"])
def test_triton_stacks_the_experts(written, scheme):
    common.assert_triton_agrees(written(scheme))


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["W4A16", "FP8 by channel", "NVFP4", "AWQ", "GPTQ with act-order"])
def test_a_mesh_divides_it(written, pair, scheme):
    assert pair.run(common.agrees_on_a_mesh, written(scheme)) == [0, 1]


def test_a_bias_of_zeros_is_left_out_and_experts_in_two_formats_are_refused(written, tmp_path):
    copy = tiny.Copy(written("W4A16"), tmp_path / "copy")
    tensors, layer = copy.tensors(), "model.language_model.layers.1"
    model = zoo.load(copy.store(tensors | {f"{layer}.self_attn.o_proj.bias": torch.zeros(256)}), device="cpu")
    assert torch.equal(model(common.IDS).logits, zoo.load(written("W4A16"), device="cpu")(common.IDS).logits)
    with pytest.raises(zoo.CheckpointError, match=r"no place for .*o_proj\.bias"):
        zoo.load(copy.store(tensors | {f"{layer}.self_attn.o_proj.bias": torch.ones(256)}))
    expert = f"{layer}.mlp.experts.1.down_proj"
    others = {name: tensor for name, tensor in tensors.items() if expert not in name}
    with pytest.raises(zoo.UnsupportedError, match=r"experts\.1\.down_proj.* in different formats"):
        zoo.load(copy.store(others | {f"{expert}.weight": torch.ones(256, 256)}), device="cpu")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "awq", "version": "GEMV"}, '"GEMV" layout'),
        ({"quant_method": "gptq", "bits": 3}, "GPTQ with 3 bits"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, '"marlin" layout'),
        ({"quant_method": "compressed-tensors", "transform_config": {"a": 1}}, "transform_config"),
        ({"quant_method": "compressed-tensors", "sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        ({"quant_method": "compressed-tensors", "config_groups": {"a": {"format": "mxfp4-pack-quantized"}}}, "mxfp4"),
        ({"quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "zoo", "version": 2}, "upgrade zoo"),
    ],
)
def test_what_zoo_cannot_read_is_named_from_the_config_alone(settings, message):
    with pytest.raises(zoo.UnsupportedError, match=message):
        zoo.models.Config.read(tiny.CONFIGS["qwen3"] | {"quantization_config": settings})


@pytest.mark.parametrize("scheme", schemes("W4A16 with zeros", "NVFP4", "AWQ", "GPTQ with act-order"))
def test_any_damage_to_a_weights_tensors_is_named(written, tmp_path, scheme):
    copy, rng = tiny.Copy(written(scheme), tmp_path / "copy"), random.Random(0)
    tensors = copy.tensors()
    names = [name for name in tensors if "layers.1.self_attn.o_proj" in name and "input_" not in name]
    changes = [
        lambda x: None, lambda x: x.flatten()[:0], lambda x: torch.cat([x.flatten()] * 2), lambda x: x.double(),
        lambda x: torch.stack([x, x]), lambda x: torch.atleast_1d(x)[:-1], lambda x: torch.atleast_2d(x)[:, 1:],
    ]  # fmt: skip
    damage = [(name, change) for name in names for change in rng.sample(changes, 5)]
    damage += [(name, lambda x: x * 1000 + 7) for name in names if name.endswith(("g_idx", "shape"))]
    for name, change in damage:
        changed = change(tensors[name])
        if changed is None and name.endswith(("g_idx", "zero_point")):  # A checkpoint may lack these.
            continue
        copy.store({key: x.contiguous() for key, x in (tensors | {name: changed}).items() if x is not None})
        with pytest.raises(zoo.ZooError, match=r"layers\.1\.self_attn\.o_proj"):
            zoo.load(copy, device="cpu")

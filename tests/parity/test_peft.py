import json
import shutil

import pytest
import torch
from einops import rearrange
from safetensors.torch import load_file, save_file

import zoo
from tests import tiny
from tests.adapters import from_peft, in_peft, inputs_for, shake
from tests.tiny import assert_equal, assert_same_gradients, gradients

EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
PATTERNS = {"rank_pattern": {"q_proj": 2, r"layers\.1\..*v_proj": 7}, "alpha_pattern": {"v_proj": 20}}
THEIRS = {
    "all linear": ("qwen3", {"target_modules": "all-linear"}),
    "rslora and patterns": ("llama", {"target_modules": ["q_proj", "v_proj", "down_proj"], "use_rslora": True,
        **PATTERNS}),
    "hybrid with tower": ("qwen3_5", {"target_modules": "all-linear"}),
    "patches": ("qwen3_vl", {"target_modules": ["proj", "qkv", "linear_fc1"]}),
    "experts": ("qwen3_5_moe", {"target_modules": ["in_proj_z"], "target_parameters": EXPERTS}),
    "separate experts": ("qwen3_moe", {"target_modules": [], "target_parameters": EXPERTS,
        "rank_pattern": {"experts.down_proj": 3}}),
    "one stack": ("qwen3_vl_moe", {"target_modules": ["q_proj"], "target_parameters": EXPERTS[1:]}),
    "names that peft converts": ("qwen3_moe_renormalised",
        {"target_modules": ["q_proj", "gate", "gate_proj", "up_proj", "down_proj"]}),
    "whole head and norms": ("qwen3_yarn", {"target_modules": ["q_proj"],
        "modules_to_save": ["lm_head", "q_norm", "input_layernorm"]}),
    "whole tied embedding": ("llama", {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]}),
    "whole merger and mixer": ("qwen3_5", {"target_modules": ["q_proj"], "modules_to_save": ["merger", "linear_attn"]}),
    "low-rank ends": ("qwen3_yarn", {"target_modules": ["embed_tokens", "lm_head"]}),
    "mica": ("qwen3", {"target_modules": ["q_proj"], "init_lora_weights": "mica"}),
    "nora": ("qwen3", {"target_modules": ["q_proj"], "init_lora_weights": "nora"}),
}  # fmt: skip
EVERYTHING = ["attention", "delta_rule", "feed_forward", "experts", "vision"]
OURS = {
    "default": ("qwen3", {}),
    "rslora and patterns": ("llama", {"use_rslora": True, "dropout": 0.1, **PATTERNS}),
    "everything": ("qwen3_5_moe", {"targets": [*EVERYTHING, "mlp.gate", "patch_embed.proj"], "dropout": 0.1}),
    "default beside experts": ("qwen3_moe", {}),
    "separate experts": ("qwen3_moe", {"targets": ["experts", "feed_forward"], "rank_pattern": {"gate_up_proj": 3}}),
    "one stack": ("qwen3_vl_moe", {"targets": ["experts.gate_up_proj"]}),
    "whole modules": ("qwen3_5_text", {"modules_to_save": ["lm_head", "layers.0.linear_attn", "k_norm", "model.norm"]}),
    "low-rank ends": ("llama", {"targets": ["embed_tokens", "lm_head"]}),
}


@pytest.mark.parametrize(("family", "options"), THEIRS.values(), ids=THEIRS)
def test_pefts_adapters_give_its_logits(checkpoint, oracle, tmp_path, family, options):
    theirs = from_peft(checkpoint(family), tmp_path / "theirs", **options)
    model = zoo.load(tmp_path / "theirs", device="cpu")
    inputs = inputs_for(model)
    expected = theirs(**inputs).logits
    assert (expected - oracle(family)(**inputs).logits).abs().max() > 0.01
    assert not any(parameter.requires_grad for parameter in model.parameters())
    assert_equal(model(**inputs).logits, expected)
    with model.disable_adapter():
        assert_equal(model(**inputs).logits, oracle(family)(**inputs).logits)
    model.save_adapter(tmp_path / "again")
    assert_equal(in_peft(checkpoint(family), tmp_path / "again")(**inputs).logits, expected)
    model.save(tmp_path / "merged")
    assert_equal(tiny.load_oracle(tmp_path / "merged")(**inputs).logits, expected)
    assert_equal(model.merge_adapter()(**inputs).logits, expected)


@pytest.mark.parametrize(("family", "options"), OURS.values(), ids=OURS)
def test_our_adapters_give_our_logits_in_peft_and_after_loading(checkpoint, tmp_path, family, options):
    model = zoo.load(checkpoint(family), device="cpu")
    inputs = inputs_for(model)
    before = model(**inputs).logits
    assert_equal(model.add_lora(4, **options)(**inputs).logits, before)
    expected = shake(model)(**inputs).logits
    assert (expected - before).abs().max() > 0.01
    model.save_adapter(tmp_path / "ours")
    assert_equal(in_peft(checkpoint(family), tmp_path / "ours")(**inputs).logits, expected)
    assert_equal(zoo.load(checkpoint(family), adapter=tmp_path / "ours", device="cpu")(**inputs).logits, expected)


@pytest.mark.slow_interpreted
def test_the_factors_gradients_equal_pefts(checkpoint, tmp_path, backend, device):
    theirs = from_peft(
        checkpoint("qwen3_5_moe"), tmp_path, target_modules=["in_proj_qkv", "o_proj", "qkv"], target_parameters=EXPERTS
    )
    model = zoo.load(tmp_path, kernels=backend, device=device, dtype="float32").unfreeze_adapter()
    batch = model.processor([tiny.conversation(tiny.picture(8, 16))], labels=True)
    ours, expected = (
        dict(enumerate(sorted(own.norm() for own in gradients(side, side(**batch).loss).values())))
        for side in (model, theirs)
    )
    assert_same_gradients(ours, expected)


def rewrite(folder, change=lambda tensors: tensors, **settings):
    path = folder / "adapter_model.safetensors"
    tensors = change({name: tensor.clone() for name, tensor in load_file(path).items()})
    path.unlink()
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path)
    config = folder / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))


def test_keys_of_the_text_class_apply_too_and_a_stray_one_raises(checkpoint, tmp_path):
    ids = tiny.random_ids(1, 5)
    expected = from_peft(checkpoint("qwen3_5"), tmp_path, target_modules=["q_proj", "out_proj"])(ids).logits
    rewrite(tmp_path, lambda own: {name.replace("language_model.", ""): x for name, x in own.items()})
    assert_equal(zoo.load(tmp_path, device="cpu")(ids).logits, expected)
    assert len(zoo.load(tmp_path, device="cpu", num_layers=1, vision=False).layers) == 1
    rewrite(tmp_path, lambda own: {name.replace("layers.2", "layers.3"): x for name, x in own.items()})
    with pytest.raises(zoo.CheckpointError, match=r"no place for the adapter's .*layers\.3"):
        zoo.load(tmp_path, device="cpu")


def turned(tensors):
    """As peft wrote experts' factors before 0.19."""
    result = {}
    for name in (name for name in tensors if "lora_A" in name):
        other = name.replace("lora_A", "lora_B")
        result[name], result[other] = (
            rearrange(tensors[other], "o (r e) -> (e r) o", e=6),
            rearrange(tensors[name], "(e r) i -> i (r e)", e=6),
        )
    return result


@pytest.mark.parametrize("inner", [20, 24], ids=["oblong", "one square"])
def test_the_older_layout_of_experts_factors(tmp_path, inner):
    base, ids = tiny.write("qwen3_5_moe_text", tmp_path / "base", moe_intermediate_size=inner), tiny.random_ids(1, 9)
    expected = from_peft(base, tmp_path / "lora", target_modules=[], target_parameters=EXPERTS)(ids).logits
    rewrite(tmp_path / "lora", turned, peft_version="0.18.1")
    assert_equal(zoo.load(tmp_path / "lora", device="cpu")(ids).logits, expected)
    if inner == 24:
        rewrite(tmp_path / "lora", lambda own: {name: x for name, x in own.items() if "base_layer" in name})
        with pytest.raises(zoo.UnsupportedError, match="either way round"):
            zoo.load(tmp_path / "lora", device="cpu")


def test_factors_of_single_experts(copy_of, tmp_path):
    copy, factors, ids = copy_of("qwen3_moe"), {}, tiny.random_ids(1, 30)
    tensors = tiny.experts_as(copy.tensors(), "separate", 48)
    model = zoo.load(copy.store(tensors), device="cpu").add_lora(2, 6)
    model.save_adapter(tmp_path / "lora")
    for name in [name for name in tensors if ".experts." in name and ".3." not in name]:
        A, B = torch.randn(2, tensors[name].shape[1]) / 9, torch.randn(len(tensors[name]), 2) / 9
        factors |= {f"base_model.model.{name[:-6]}lora_{side}.weight": x for side, x in (("A", A), ("B", B))}
        tensors[name] += 3 * B @ A
    rewrite(tmp_path / "lora", lambda _: factors)
    ours = zoo.load(tmp_path / "lora", device="cpu")(ids).logits
    assert_equal(ours, tiny.load_oracle(copy.store(tensors).folder)(ids).logits)


@pytest.mark.parametrize(
    "settings",
    [
        {"use_dora": True}, {"bias": "all"}, {"lora_bias": True}, {"fan_in_fan_out": True}, {"peft_type": "IA3"},
        {"layer_replication": [[0, 2]]}, {"trainable_token_indices": [1]}, {"alora_invocation_tokens": [1]},
        {"init_lora_weights": "pissa"}, {"task_type": "TOKEN_CLS"}, {"an_option_from_the_future": 1},
    ],
    ids=lambda settings: next(iter(settings)),
)  # fmt: skip
def test_an_unsupported_option_is_refused_by_name(text_model, tmp_path, settings):
    text_model.add_lora().save_adapter(tmp_path)
    rewrite(tmp_path, **settings)
    with pytest.raises(zoo.UnsupportedError, match=next(iter(settings))):
        zoo.load(tmp_path)


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q_proj"]}, {"target_modules": r".*\.1\..*[qv]_proj"}, {"exclude_modules": ["v_proj"]},
        {"layers_to_transform": [0, 2]},
    ],
    ids=str,
)  # fmt: skip
def test_factors_that_the_config_leaves_out_are_not_applied(checkpoint, tmp_path, settings):
    ids = tiny.random_ids(1, 5)
    from_peft(checkpoint("qwen3"), tmp_path, target_modules=["q_proj", "v_proj"])
    rewrite(tmp_path, **settings)
    with pytest.warns(UserWarning, match=f"{next(iter(settings))} in .* leaves out"):
        model = zoo.load(tmp_path, device="cpu")
    assert_equal(model(ids).logits, in_peft(checkpoint("qwen3"), tmp_path)(ids).logits)


def test_settings_that_only_concern_training_are_accepted(checkpoint, tmp_path):
    ids = tiny.random_ids(1, 5)
    expected = from_peft(checkpoint("qwen3"), tmp_path, target_modules=["q_proj"])(ids).logits
    rewrite(tmp_path, lorap_emb_lr=1e-6, lora_dtype="float32", loftq_config={"loftq_bits": 4}, r=4.0)
    assert_equal(zoo.load(tmp_path, device="cpu")(ids).logits, expected)


@pytest.mark.parametrize("name", ["third-party-lora-on-Qwen3-0.6B", "third-party-lora-on-Qwen3-VL-32B"])
def test_published_adapter_configs_are_accepted(metadata, tmp_path, name):
    from zoo.peft_format.config import PeftConfig

    source = metadata("Qwen3-0.6B").parent / name / "adapter_config.json"
    if not source.exists():
        pytest.skip(f"{name} is not among the metadata")
    shutil.copy(source, tmp_path)
    assert "qwen3" in PeftConfig.read(tmp_path).base.lower()


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
def test_pefts_automatic_loader_finds_the_class(checkpoint, tmp_path, family):
    import peft

    model, ids = shake(zoo.load(checkpoint(family), device="cpu").add_lora()), tiny.random_ids(1, 5)
    model.save_adapter(tmp_path)
    kind = peft.AutoPeftModel if model.config.vision else peft.AutoPeftModelForCausalLM
    assert_equal(kind.from_pretrained(tmp_path)(ids).logits, model(ids).logits)

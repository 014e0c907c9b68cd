import json

import pytest

import zoo
from tests.tiny import CONFIGS, MROPE, ROPE, TEXT, YARN, assert_equal, load_oracle, random_ids, with_vision
from zoo.models import Config


def test_every_spelling_of_the_rope_settings_agrees():
    older = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 256}
    spellings = [
        {"rope_parameters": {**MROPE, **YARN}},
        {"rope_theta": 100, "rope_scaling": {"mrope_section": [4, 2, 2], **older}},
        {"rope_parameters": MROPE, "rope_scaling": older},
    ]
    (rope,) = {Config.read(with_vision("qwen3_vl", {**TEXT, **spelling})).rope for spelling in spellings}
    assert (rope.theta, rope.sections, rope.yarn.factor) == (100, (4, 2, 2), 4)


def test_whole_floats_are_integers():
    floats = {"eos_token_id": 256.0, "hidden_size": 48.0, "mlp_only_layers": [1.0]}
    config = Config.read(CONFIGS["qwen3_moe"] | floats)
    assert config == Config.read(CONFIGS["qwen3_moe"])
    assert type(config.eos_token_ids[0]) is type(config.hidden_size) is int
    with pytest.raises(zoo.CheckpointError, match="eos_token_id"):
        Config.read(CONFIGS["qwen3"] | {"eos_token_id": [256.5]})


def test_yarn_extends_the_context():
    assert Config.read({**CONFIGS["qwen3"], "rope_parameters": {**ROPE, **YARN, "factor": 16}}).context_length == 4096


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_by_a_windows_editor_reads_the_same(tmp_path, encoding):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["qwen3"], indent=2), encoding, newline="\r\n")
    assert Config.read(tmp_path) == Config.read(CONFIGS["qwen3"])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"model_type": "gpt2"}, zoo.UnsupportedError, '"gpt2"; zoo runs llama, qwen2, qwen3'),
        ({"quantization_config": {"quant_method": "hqq"}}, zoo.UnsupportedError, "quantised with hqq.*quantize="),
        ({"rope_scaling": {"rope_type": "longrope"}}, zoo.UnsupportedError, '"longrope"'),
        ({"use_sliding_window": True}, zoo.UnsupportedError, "sliding-window"),
        ({"hidden_act": "gelu"}, zoo.UnsupportedError, '"gelu"'),
        ({"is_causal": False}, zoo.UnsupportedError, "is_causal"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 1.0}}}, zoo.UnsupportedError, "per_layer_config"),
        ({"transformers_weights": "ema.safetensors"}, zoo.UnsupportedError, "transformers_weights"),
        ({"layer_types": ["chunked_attention"] * 3}, zoo.UnsupportedError, "layer_types"),
        ({"rope_parameters": {"full_attention": YARN}}, zoo.UnsupportedError, "rope_parameters for each type of layer"),
        ({"hidden_size": None}, zoo.CheckpointError, '"hidden_size" in the config is missing'),
        ({"hidden_size": "48"}, zoo.CheckpointError, "is '48'; it must be an integer"),
        ({"num_hidden_layers": 0}, zoo.CheckpointError, "at least 1"),
        ({"num_key_value_heads": 3}, zoo.CheckpointError, "a divisor of the 4"),
        ({"rms_norm_eps": float("nan")}, zoo.CheckpointError, "a positive number"),
        ({"rope_scaling": {"rope_type": "yarn"}}, zoo.CheckpointError, '"factor" .* is missing'),
    ],
)
def test_a_config_that_cannot_run_says_why(changes, error, message):
    with pytest.raises(error, match=message):
        Config.read(CONFIGS["qwen3"] | changes)


def test_rope_settings_where_they_would_do_nothing_are_refused():
    with pytest.raises(zoo.UnsupportedError, match=r"rope_scaling has no effect.*move it into text_config"):
        Config.read(CONFIGS["qwen3_vl"] | {"rope_scaling": YARN})
    assert Config.read(CONFIGS["qwen3_vl_yarn"] | {"rope_scaling": YARN}) == Config.read(CONFIGS["qwen3_vl_yarn"])
    with pytest.raises(zoo.UnsupportedError, match="the tower's positions"):
        Config.read(with_vision("qwen3_vl", TEXT, rope_parameters=YARN))


def test_the_original_length_at_the_top_comes_before_yarns_as_in_transformers(copy_of):
    copy, ids = copy_of("qwen3_yarn").edit(original_max_position_embeddings=32), random_ids(1, 20)
    assert_equal(zoo.load(copy, device="cpu")(ids).logits, load_oracle(copy.folder)(ids).logits)


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"attention_dropout": 0.1}, "attention_dropout"),
        ({"output_router_logits": True}, "output_router_logits"),
        ({"dual_chunk_attention_config": {"chunk_size": 64}}, "dual_chunk_attention_config"),
        ({"auto_map": {"AutoModel": "modeling.Bidirectional"}}, "auto_map"),
        ({"rope_scaling": {**YARN, "attn_factor": 0.9}}, "attn_factor"),
        ({"rope_scaling": {"factor": 4}}, "factor"),
    ],
)
def test_a_key_that_is_not_applied_is_warned_of(changes, key):
    with pytest.warns(UserWarning, match=f"^{key} in the model's config is not applied"):
        zoo.from_config(CONFIGS["qwen3_moe"] | changes, device="meta")


def test_sampling_in_config_json_applies_without_a_generation_config(copy_of):
    copy = copy_of("qwen3").edit(do_sample=True, temperature=0.5)
    assert zoo.load(copy)._admission.defaults.sampling.temperature == 0
    (copy.folder / "generation_config.json").unlink()
    assert zoo.load(copy)._admission.defaults.sampling.temperature == 0.5


def test_broken_json_names_the_line(tmp_path):
    (tmp_path / "config.json").write_text('{\n"a": 1,\n}')
    with pytest.raises(zoo.CheckpointError, match=r"config\.json is not valid JSON.*line"):
        Config.read(tmp_path)

"""peft's adapters act on a patched model as on a plain one, or are refused."""

import peft
import pytest
import torch

import zoo
from tests.integrations.pairs import assert_same_step, load, padded_batch, zoo_ops
from zoo.integrations.transformers import patch, unpatch

FAMILY = "qwen3_5_moe"
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
ADAPTERS = {
    "projections": {"target_modules": ["in_proj_qkv", "in_proj_a", "out_proj", "q_proj"]},
    "experts": {"target_modules": [], "target_parameters": STACKS},
    "routers": {"target_modules": [], "target_parameters": ["mlp.gate.weight"]},
    "patch embedding": {"target_modules": ["patch_embed.proj"]},
    "copies": {
        "target_modules": ["q_proj"],
        "modules_to_save": ["conv1d", "input_layernorm", "patch_embed", "mlp.gate"],
    },
}


def adapt(model, **options):
    """Every trained value is moved, so that an adapter which was skipped would show."""
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, **options))
    generator = torch.Generator().manual_seed(2)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            parameter.data = 0.1 * torch.randn(parameter.shape, generator=generator) + (
                0 if "lora_" in name else parameter.data
            )
    return model


@pytest.mark.parametrize("patch_first", [True, False], ids=["before", "after"])
@pytest.mark.parametrize("target", ADAPTERS)
def test_an_adapter_acts_and_learns(checkpoint, target, patch_first):
    model, options = load(checkpoint(FAMILY)), ADAPTERS[target]
    patched = adapt(patch(model), **options) if patch_first else patch(adapt(model, **options))
    gradients = assert_same_step(patched, adapt(load(checkpoint(FAMILY)), **options))
    assert all(gradient.any() for gradient in gradients.values())
    assert zoo_ops(patched) >= {"patch_embed", "route", "causal_conv", "delta_rule", "rms_norm"}
    assert zoo_ops(unpatch(patched)) == set()


def test_adapted_experts_keep_no_copy_of_their_weights_for_the_backward_pass(checkpoint):
    model = adapt(patch(load(checkpoint(FAMILY))), **ADAPTERS["experts"])
    inputs = padded_batch(model)
    nodes, pending = set(), [model(**inputs).logits.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes.add(node)
            pending += [following for following, _ in node.next_functions]
    names = " ".join(node.name() for node in nodes)
    assert "grouped_project" in names
    assert "Baddbmm" not in names


def test_adapted_experts_can_be_switched_off_combined_and_merged(checkpoint):
    patched, plain = (adapt(load(checkpoint(FAMILY)), **ADAPTERS["experts"]) for _ in range(2))
    patch(patched)
    inputs = padded_batch(plain)

    def assert_same_logits():
        with torch.no_grad():
            torch.testing.assert_close(patched(**inputs).logits[1], plain(**inputs).logits[1], atol=1e-4, rtol=1e-4)

    assert_same_logits()
    with patched.disable_adapter(), plain.disable_adapter():
        assert_same_logits()
    for model in (patched, plain):
        torch.manual_seed(0)
        model.add_adapter("second", peft.LoraConfig(r=2, init_lora_weights=False, **ADAPTERS["experts"]))
        model.base_model.set_adapter(["default", "second"])
    assert_same_logits()
    patched = patched.merge_and_unload()
    assert_same_logits()
    assert "experts" in zoo_ops(patched)


def test_a_lora_on_the_convolution_is_refused_in_either_order(checkpoint):
    def with_lora(model):  # peft wants a rank that the number of channels divides.
        channels = model.model.layers[0].linear_attn.conv_dim
        return peft.get_peft_model(model, peft.LoraConfig(r=channels, target_modules=["conv1d"]))

    message = r"layers\.0\.linear_attn\.conv1d is a peft"
    with pytest.raises(zoo.UnsupportedError, match=message):
        patch(with_lora(load(checkpoint("qwen3_5_text"))))
    model = with_lora(patch(load(checkpoint("qwen3_5_text"))))
    with pytest.raises(zoo.UnsupportedError, match=message):
        model(**padded_batch(model))

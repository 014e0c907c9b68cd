import contextlib
import dataclasses

import pytest
import torch

import zoo
from tests.tiny import FAMILIES, assert_equal, picture, random_ids
from zoo.kernels.table import OPS

IDS = random_ids(1, 7)


def test_a_block_hook_steers_the_stream_as_in_transformers(text_model, oracle):
    push = torch.randn(48)
    text_model.layers[1].register_forward_hook(lambda module, args, hidden: hidden + push)
    with oracle("qwen3").model.layers[1].register_forward_hook(lambda module, args, hidden: hidden + push):
        expected = oracle("qwen3")(IDS).logits
    assert_equal(text_model(IDS).logits, expected)
    assert text_model.generate(IDS[0], max_tokens=1).tokens == [expected[0, -1, :265].argmax()]


def test_a_block_is_called_with_packed_hidden_states_and_a_batch(text_model):
    captured = text_model(IDS, capture=[0, 1]).captured
    assert_equal(text_model.layers[1](captured[0][0], zoo.models.Batch.pack([7])), captured[1][0])


@pytest.mark.parametrize(
    "name",
    ["self_attn", "self_attn.k_proj", "self_attn.q_norm", "self_attn.o_proj", "mlp", "mlp.gate_proj", "mlp.down_proj"],
)
def test_a_hook_inside_a_block_sees_what_it_would_in_transformers(text_model, oracle, name):
    seen, unhooked = [], text_model(IDS).logits
    for model, layer in ((text_model, text_model.layers[1]), (oracle("qwen3"), oracle("qwen3").model.layers[1])):
        with layer.get_submodule(name).register_forward_hook(lambda module, args, out: seen.append(out)):
            assert_equal(model(IDS).logits, unhooked)
    ours, theirs = (out[0] if isinstance(out, tuple) else out for out in seen)
    assert_equal(ours.reshape(7, -1), theirs.reshape(7, -1))


def test_a_hook_that_returns_the_wrong_shape_is_named(text_model):
    text_model.layers[1].register_forward_hook(lambda module, args, hidden: (hidden,))
    with pytest.raises(zoo.InputError, match=r"hook on block 1 must return one tensor of shape \[7, 48\]"):
        text_model(IDS)


@pytest.mark.parametrize("op", OPS)
def test_each_op_can_be_replaced_in_one_model_alone(checkpoint, op):
    calls = []

    def mine(*args, **kwargs):
        calls.append(op)
        return OPS[op].using("reference")(*args, **kwargs)

    folder = checkpoint("qwen3_5_moe" if op == "paged_attention" else "qwen4_exp")
    changed, plain = (
        zoo.load(folder, device="cpu", kernels=choice) for choice in ({op: mine, "default": "cpu"}, "auto")
    )
    if op == "grouped_project":
        changed.add_lora(targets="experts")
    expected = plain.generate("Hi", images=[picture(8, 8)], max_tokens=2)
    assert not calls
    assert changed.generate("Hi", images=[picture(8, 8)], max_tokens=2) == expected
    assert calls


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_is_a_plain_module_that_takes_transformers_state_dict(checkpoint, oracle, family):
    config = zoo.load(checkpoint(family)).config
    if config.moe:  # As transformers holds them in memory.
        config = dataclasses.replace(config, moe=dataclasses.replace(config.moe, layout="fused"))
    network = type(zoo.from_config(config, device="meta").network)(config)
    state = oracle(family).state_dict()
    if config.tie_word_embeddings:
        del state["lm_head.weight"]
    network.load_state_dict(state)
    assert type(network).__name__ in zoo.models.__all__
    assert_equal(network.logits(network(IDS[0], zoo.models.Batch.pack([7]))), oracle(family)(IDS).logits[0])


class Doubled(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return 2 * self.inner(x)


@pytest.mark.parametrize(
    "name", ["self_attn.v_proj", "self_attn.q_norm", "self_attn.o_proj", "mlp", "mlp.up_proj", "mlp.down_proj"]
)
@pytest.mark.parametrize("how", ["replaced", "patched", "global hook"])
def test_a_changed_module_is_called_however_it_was_changed(text_model, oracle, name, how):
    with oracle("qwen3").model.layers[1].get_submodule(name).register_forward_hook(lambda module, args, out: 2 * out):
        expected = oracle("qwen3")(IDS).logits
    target = text_model.layers[1].get_submodule(name)
    with contextlib.ExitStack() as stack:
        if how == "replaced":
            text_model.layers[1].set_submodule(name, Doubled(target))
        elif how == "patched":
            target.forward = lambda x: 2 * type(target).forward(target, x)
        else:
            register = torch.nn.modules.module.register_module_forward_hook
            stack.enter_context(register(lambda module, args, out: 2 * out if module is target else None))
        assert_equal(text_model(IDS).logits, expected)


def test_fp32_steering_keeps_a_16_bit_model_narrow(checkpoint):
    model = zoo.load(checkpoint("qwen3_vl"), device="cpu", kernels="reference")
    inputs = model.processor("Hi", images=[picture(8, 8)])
    model.half().layers[0].register_forward_hook(lambda module, args, hidden: hidden + torch.zeros(48))
    assert model(**inputs).logits.dtype == torch.float16


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "qwen3_5_moe"])
def test_a_hook_on_the_experts_acts_as_in_transformers(checkpoint, oracle, family):
    model, theirs = zoo.load(checkpoint(family), device="cpu"), oracle(family)
    model.layers[0].mlp.experts.register_forward_hook(lambda module, args, out: -out)
    with theirs.model.language_model.layers[0].mlp.experts.register_forward_hook(lambda module, args, out: -out):
        assert_equal(model(IDS).logits, theirs(IDS).logits)


def test_a_hook_on_a_single_expert_is_refused(checkpoint):
    model = zoo.load(checkpoint("qwen3_moe"), device="cpu")
    for expert in model.layers[0].mlp.experts:
        expert.down_proj.register_forward_hook(lambda module, args, out: -out)
    with pytest.raises(zoo.InputError, match="cannot be hooked or replaced"):
        model(IDS)

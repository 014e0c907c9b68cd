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

    folder = checkpoint("qwen3_vl")
    changed, plain = (
        zoo.load(folder, device="cpu", kernels=choice) for choice in ({op: mine, "default": "cpu"}, "auto")
    )
    expected = plain.generate("Hi", images=[picture(8, 8)], max_tokens=2)
    assert not calls
    assert changed.generate("Hi", images=[picture(8, 8)], max_tokens=2) == expected
    assert calls


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_is_a_plain_module_that_takes_transformers_state_dict(checkpoint, oracle, family):
    config = zoo.models.Config.read(checkpoint(family))
    network = type(zoo.from_config(config, device="meta").network)(config)
    state = oracle(family).state_dict()
    if config.tie_word_embeddings:
        del state["lm_head.weight"]
    network.load_state_dict(state)
    assert type(network).__name__ in zoo.models.__all__
    assert_equal(network.logits(network(IDS[0], zoo.models.Batch.pack([7]))), oracle(family)(IDS).logits[0])

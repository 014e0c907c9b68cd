"""Gradients with respect to the hidden states that a pass returns."""

import pytest
import torch

import zoo
from tests import tiny
from tests.tiny import assert_equal, assert_same_gradients, conversation, gradients, picture, random_ids

LAYERS = ["embed", 0, 1, "final"]


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5_moe"])
@pytest.mark.parametrize("checkpointing", [False, True], ids=["kept", "checkpointed"])
@pytest.mark.parametrize("share", [False, True], ids=["apart", "shared"])
def test_gradients_of_returned_layers_equal_transformers(checkpoint, family, checkpointing, share):
    model = zoo.load(checkpoint(family), device="cpu").requires_grad_()
    if checkpointing:
        model.gradient_checkpointing_enable()
    batch = model.processor([conversation(picture(16, 24), text) for text in ("What is it?", "So")], labels=True)
    theirs = tiny.load_oracle(checkpoint(family)).requires_grad_()(**batch, output_hidden_states=True)
    expected = dict(zip(LAYERS, torch.autograd.grad(theirs.loss, theirs.hidden_states), strict=True))
    for layers in (LAYERS, [1], []):
        out, hooked = model(**batch, capture=layers, share_prefix=share), []
        assert_equal(torch.autograd.grad(out.loss, out.hidden, retain_graph=True)[0], expected["final"], 1e-3)
        for hidden in out.captured.values():
            hidden.retain_grad()
            hidden.register_hook(hooked.append)
        out.loss.backward()
        for layer, seen in zip(layers, reversed(hooked), strict=True):
            assert_equal(out.captured[layer].grad, expected[layer], 1e-3)
            assert torch.equal(seen, out.captured[layer].grad)


def test_a_gradient_that_a_hook_replaces_reaches_the_blocks_below(text_model):
    out = text_model.requires_grad_()(random_ids(1, 5), capture=1)
    out.captured[1].register_hook(torch.zeros_like)
    out.logits.sum().backward()
    assert [bool(block.mlp.up_proj.weight.grad.any()) for block in text_model.layers] == [False, False, True]


def test_a_prefix_is_shared_up_to_the_first_layer_that_records_a_gradient(text_model):
    ids, counts = torch.tensor([[1, 2, 3, 4], [1, 2, 3, 5]]), []
    for block in text_model.layers:
        block.register_forward_hook(lambda block, args, hidden: counts.append(len(hidden)))
    text_model(ids, capture=1, share_prefix=True)
    text_model.requires_grad_()(ids, capture=1, share_prefix=True)
    text_model.features(ids, layers=[0, 2], share_prefix=True)
    assert counts == [5, 5, 5, 5, 5, 8, 5, 5, 5]


@pytest.mark.parametrize("layers", [[], [0]])
def test_the_balance_loss_counts_every_row_wherever_sharing_ends(checkpoint, layers):
    model, ids = zoo.load(checkpoint("qwen3_moe"), device="cpu").requires_grad_(), random_ids(3, 8)
    ids[:, :5] = ids[0, :5]
    model.gradient_checkpointing_enable()
    losses = [model(ids, labels=ids, balance_loss=1, capture=layers, share_prefix=on).loss for on in (True, False)]
    torch.testing.assert_close(*losses)
    assert_same_gradients(*(gradients(model, loss) for loss in losses))

import pytest
import torch

import zoo
from tests import tiny
from tests.tiny import FAMILIES, VISION_FAMILIES, assert_equal, assert_same_gradients, gradients, random_ids


def with_fused_experts(tensors):
    return tiny.experts_as(tensors, "fused", 48)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow_interpreted
def test_the_loss_and_every_gradient_equal_transformers(load, checkpoint, family):
    model, theirs = load(family).requires_grad_(), tiny.load_oracle(checkpoint(family)).requires_grad_()
    first = ["What?", tiny.picture(16, 24)] if family in VISION_FAMILIES else ["What is it?"]
    batch = model.processor([tiny.conversation(*first), tiny.conversation("So")], labels=True)
    batch["labels"][0, 2:6] = batch["input_ids"][0, 2:6]
    pixels = [batch[name].requires_grad_() for name in batch.keys() & {"pixel_values"}]
    results = []
    for module, names in ((model, model.network), (theirs, theirs)):
        loss = module(**batch).loss
        results.append(
            (loss.item(), with_fused_experts(gradients(names, loss)) | dict(enumerate(x.grad for x in pixels)))
        )
        for x in pixels:
            x.grad = None
    assert results[0][0] == pytest.approx(results[1][0], rel=1e-5)
    assert_same_gradients(results[0][1], results[1][1])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow_interpreted
def test_input_gradients_equal_transformers_and_stay_in_their_sequence(load, oracle, family):
    lengths = [1, 2, 3, 20]
    packed = torch.randn(1, sum(lengths), 48, requires_grad=True)
    solo = packed.detach()[:, 6:].clone().requires_grad_()
    positions = torch.cat([torch.arange(n) for n in lengths])[None]
    load(family)(inputs_embeds=packed, position_ids=positions).logits[:, 6:].square().sum().backward()
    oracle(family)(inputs_embeds=solo).logits.square().sum().backward()
    assert_equal(packed.grad[:, 6:], solo.grad, 1e-3)
    assert not packed.grad[:, :6].any()


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe_text"])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_balance_loss_and_its_gradients_equal_transformers(checkpoint, family, checkpointing):
    model = zoo.load(checkpoint(family), device="cpu").requires_grad_()
    theirs = tiny.load_oracle(checkpoint(family)).requires_grad_()
    if checkpointing:
        model.gradient_checkpointing_enable()
    ids, mask = random_ids(2, 12), (torch.arange(12) < torch.tensor([[12], [7]])).long()
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    ours, expected = model(**batch, balance_loss=True), theirs(**batch, output_router_logits=True)
    torch.testing.assert_close((ours.loss, ours.balance_loss), (expected.loss, expected.aux_loss))
    actual = with_fused_experts(gradients(model.network, ours.balance_loss))
    wanted = gradients(theirs, expected.aux_loss)
    assert_same_gradients({name: actual[name] for name in wanted}, wanted)


@pytest.mark.parametrize("quantize", [None, "int4"])
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_vl_moe", "qwen3_5_moe"])
def test_gradients_pass_through_narrow_weights_as_in_the_reference(copy_of, family, quantize):
    copy = copy_of(family)
    copy.store({name: tensor.bfloat16() for name, tensor in copy.tensors().items()})
    embeds, results = torch.randn(1, 40, 48, requires_grad=True), []
    for kernels in ("cpu", "reference"):
        model = zoo.load(copy, device="cpu", quantize=quantize, kernels=kernels, quantize_activations=False)
        results += torch.autograd.grad(model(inputs_embeds=embeds, labels=random_ids(1, 40)).loss, embeds)
    assert_equal(results[0][:, :-1], results[1][:, :-1])

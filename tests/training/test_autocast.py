import pytest
import torch

import zoo
from tests import tiny
from zoo.kernels.compare import relative_error


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "qwen3_vl", "qwen3_5_moe", "qwen4_exp"])
def test_products_are_those_of_a_16_bit_model_and_gradients_reach_the_fp32_weights(checkpoint, family):
    wide = zoo.load(checkpoint(family), device="cpu", dtype="float16").float().requires_grad_()
    narrow = zoo.load(checkpoint(family), device="cpu", dtype="float16").requires_grad_()
    batch = wide.processor([tiny.conversation("Hi", *[tiny.picture(16, 24)] * bool(wide.config.vision))], labels=True)
    wide.gradient_checkpointing_enable()
    with torch.autocast("cpu", torch.float16):
        out = wide(**batch, logits=True)
    expected = narrow(**batch, logits=True)
    assert out.logits.dtype == torch.float16
    assert relative_error(out.logits, expected.logits) < 1e-2
    actual, wanted = tiny.gradients(wide, out.loss), tiny.gradients(narrow, expected.loss)
    assert {gradient.dtype for gradient in actual.values()} == {torch.float32}
    assert (
        relative_error(*(torch.cat([x.flatten().float() for x in each.values()]) for each in (actual, wanted))) < 2e-2
    )


@pytest.mark.slow_interpreted
def test_weights_are_rounded_for_the_products_of_every_backend(load, device):
    model, ids = load("qwen3").add_lora(2), tiny.random_ids(1, 5)
    expected = model(ids, labels=ids).loss
    with torch.autocast(device.type, torch.float16):
        loss = model(ids, labels=ids).loss
        with torch.no_grad():
            assert model(ids, labels=ids).loss.item() == pytest.approx(loss.item(), abs=1e-2)
    loss.backward()
    assert 0 < abs(loss - expected) < 1e-2


def test_generation_is_left_alone(text_model):
    expected = text_model.generate("Hi", max_tokens=8, logprobs=True)
    text_model.clear_prefix_cache()
    with torch.autocast("cpu"):
        assert text_model.generate("Hi", max_tokens=8, logprobs=True).logprobs == expected.logprobs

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


@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen3_vl"])
def test_a_16_bit_model_keeps_its_dtype_under_autocast_to_the_other(checkpoint, family):
    model = zoo.load(checkpoint(family), device="cpu", dtype=torch.bfloat16).add_lora(2)
    batch = model.processor([tiny.conversation("Look", tiny.picture(16, 16)), tiny.conversation("Hi")], labels=True)

    def results():
        out = model(**batch, logits=True, share_prefix=True, entropy=True, capture="all")
        scores, features = model.score("Hi", ["a", "bc"]), model.features(["Hi", "Hello"], pool="mean")
        frames = model.features("Hi", images=[tiny.picture(16, 16)], pool="frames")
        return out.logits, out.logprobs, scores, features, frames, model.embed(["Hi", "Hello"])

    expected = results()
    with torch.autocast("cpu", torch.float16):
        torch.testing.assert_close(results(), expected)


def test_captured_attention_stays_fp32(text_model):
    with torch.autocast("cpu"):
        captured = text_model(tiny.random_ids(1, 5), capture=iter(["attention.0"])).captured
    assert captured["attention.0"].dtype == torch.float32

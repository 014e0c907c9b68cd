"""Every layer at once, routers' choices, attention weights and a logit lens."""

import pytest
import torch

import zoo
from tests import tiny

IDS = tiny.random_ids(2, 9)


@pytest.mark.parametrize("family", ["qwen3", "llama"])
def test_a_logit_lens_over_all_layers_equals_transformers(checkpoint, oracle, family):
    model, theirs = zoo.load(checkpoint(family), device="cpu"), oracle(family)
    out = model(IDS, capture="all")
    assert list(out.captured) == list(model.features([[1]], layers="all")) == ["embed", 0, 1, 2, "final"]
    expected = theirs(IDS, output_hidden_states=True).hidden_states[2]
    lens = model.network.logits(model.network.decoder.norm(out.captured[1]))
    tiny.assert_equal(lens, theirs.lm_head(theirs.model.norm(expected)))
    tiny.assert_equal(model.network.logits(out.hidden[0, -1]), out.logits[0, -1])


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe"])
@pytest.mark.parametrize("share_prefix", [False, True])
def test_routers_choices_equal_transformers(checkpoint, oracle, family, share_prefix):
    model, routed = zoo.load(checkpoint(family), device="cpu"), []
    batch = model.processor(["A longer one", "A"], padding_side="left")
    real = batch["attention_mask"].bool()
    gate = next(module for name, module in oracle(family).named_modules() if name.endswith("layers.2.mlp.gate"))
    with gate.register_forward_hook(lambda module, args, out: routed.extend(out[1:])):
        oracle(family)(**batch)
    shares, chosen = (tensor.view(*real.shape, 2)[real] for tensor in routed)
    out = model(
        **batch, capture=["experts", "expert_weights.-1"], share_prefix=share_prefix, logits=False, hidden=False
    )
    assert list(out.captured) == [
        *(f"experts.{index}" for index in sorted(model.config.moe.layers)),
        "expert_weights.-1",
    ]
    assert torch.equal(out.captured["experts.2"][real], chosen)
    assert (out.captured["experts.2"][~real] == -1).all()
    tiny.assert_equal(out.captured["expert_weights.-1"][real], shares)


def test_attention_weights_of_packed_and_padded_rows_under_checkpointing(text_model):
    alone = [
        text_model(ids[None], capture="attention.1").captured["attention.1"][0] for ids in (IDS[0, 2:5], IDS[0, 5:])
    ]
    text_model.requires_grad_().gradient_checkpointing_enable()
    mask, sequences = (torch.arange(9) >= 2)[None], (torch.arange(9) >= 5)[None]
    out = text_model(IDS[:1], attention_mask=mask, seq_idx=sequences, capture=["attention.1", 0])
    expected = torch.stack([torch.block_diag(torch.zeros(2, 2), *head) for head in zip(*alone, strict=True)])
    torch.testing.assert_close(out.captured["attention.1"][0], expected)
    out.captured["attention.1"][0, :, -1, -1].sum().backward()
    assert text_model.layers[1].self_attn.q_proj.weight.grad.any()


@pytest.mark.parametrize("name", ["attention.0", "attention.3", "experts"])
def test_what_a_block_lacks_is_refused(checkpoint, name):
    with pytest.raises(zoo.InputError, match=r"the blocks with \w+ are \[1?\]"):
        zoo.load(checkpoint("qwen3_5"), device="cpu")(IDS, capture=name)

"""The advice for transformers' keywords. Code is taken from the error's own text, and run."""

import re

import pytest
import torch

import zoo
from tests import tiny
from tests.tiny import assert_equal, picture, random_ids, turn

IDS = random_ids(2, 6)


def advice(model, keyword):
    """The pieces of code in the error."""
    with pytest.raises(zoo.InputError, match=f"does not take {keyword}; ") as error:
        model(IDS, **{keyword: True})
    return re.findall("`(.*?)`", str(error.value))


@pytest.mark.parametrize("family", ["qwen3_yarn", "llama", "qwen3_vl", "qwen3_5"])
def test_the_advice_for_attentions_gives_transformers_weights(checkpoint, family):
    model, theirs = zoo.load(checkpoint(family), device="cpu"), tiny.load_oracle(checkpoint(family))
    theirs.set_attn_implementation("eager")
    batch = model.processor([[turn("See", picture(16, 24))] if model.config.vision else "A longer one", "Hi"])
    keyword, result = advice(model, "output_attentions")
    out, real = eval(f"model(**batch, {keyword})", {"model": model, "batch": batch}), batch["attention_mask"]
    attentions = theirs(**batch, output_attentions=True).attentions
    for ours, expected in zip(eval(result, {"out": out}), attentions, strict=True):
        torch.testing.assert_close(ours, expected * real[:, None, :, None], atol=1e-5, rtol=1e-4)
    with pytest.raises(zoo.InputError, match="no cache and no share_prefix"):
        model(**batch, capture="attention", cache=model.new_cache())


def test_the_advice_for_hidden_states_gives_transformers_tuple(text_model, oracle):
    keyword, result = advice(text_model, "output_hidden_states")
    out = eval(f"model(ids, {keyword})", {"model": text_model, "ids": IDS})
    expected = oracle("qwen3")(IDS, output_hidden_states=True).hidden_states
    assert_equal(torch.stack(eval(result, {"out": out})), torch.stack(expected))


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe_text"])
def test_the_advice_for_router_logits_gives_transformers_logits(checkpoint, oracle, family):
    model = zoo.load(checkpoint(family), device="cpu")
    names = {"model": model, "i": 0}
    for code in advice(model, "output_router_logits"):
        exec(code, names)
    model(IDS)
    assert_equal(*names["routed"], oracle(family)(IDS, output_router_logits=True).router_logits[0])


def test_the_advice_for_shifted_labels_gives_transformers_loss(text_model, oracle):
    shifted = torch.nn.functional.pad(IDS[:, 1:], (0, 1), value=-100)
    labels = eval(*advice(text_model, "shift_labels"), {"shift_labels": shifted})
    expected = oracle("qwen3")(IDS, labels=IDS, shift_labels=shifted).loss
    torch.testing.assert_close(text_model(IDS, labels=labels).loss, expected)


def test_keywords_that_ask_for_nothing_are_taken(text_model):
    neutral = {"use_cache": False, "past_key_values": None, "output_attentions": False, "return_dict": True}
    assert torch.equal(text_model(IDS, **neutral).logits, text_model(IDS).logits)


@pytest.mark.parametrize(
    "keyword",
    [{"is_causal": False}, {"return_dict": False}, {"lables": None}, {"logits": "no"}, {"hidden": [1]}],
    ids=str,
)
def test_a_keyword_that_is_not_applied_is_named(text_model, keyword):
    with pytest.raises(zoo.InputError, match=next(iter(keyword))):
        text_model(IDS, **keyword)


def test_logits_to_keep_may_be_a_mask(text_model, oracle):
    keep = torch.tensor([False, False, True, False, True, True])
    assert_equal(text_model(IDS, logits_to_keep=keep).logits, oracle("qwen3")(IDS, logits_to_keep=keep).logits)

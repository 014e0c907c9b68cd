"""Penalties, biases, lengths, budgets and the scores of a prompt."""

import collections

import pytest
import torch

import zoo
from tests import tiny
from tests.tiny import ID, assert_nothing_held, saying

PROMPT = tiny.random_ids(20).tolist()
END = ID["<|im_end|>"]


def test_frequency_penalty_and_logit_bias_shift_transformers_logits(text_model, oracle):
    bias, expected = {7: 1.5, 9: -100.0}, []
    for _ in range(12):
        logits = oracle("qwen3")(torch.tensor([PROMPT + expected])).logits[0, -1, : tiny.TOKENS].clone()
        for token, count in collections.Counter(expected).items():
            logits[token] -= 0.4 * count
        for token, value in bias.items():
            logits[token] += value
        expected.append(int(logits.argmax()))
    options = {"max_tokens": 12, "ignore_eos": True, "logit_bias": bias}
    assert text_model.generate(PROMPT, frequency_penalty=0.4, **options).tokens == expected
    assert text_model.generate(PROMPT, **options).tokens != expected


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
def test_batches_drafts_and_streams_give_the_same_tokens(checkpoint, family):
    model = zoo.load(checkpoint(family), device="cpu")
    options = {"max_tokens": 150, "ignore_eos": True, "seed": 1, "temperature": 0.5}
    for own in ({"frequency_penalty": 0.02, "logit_bias": {"5": 8, "6": 8}}, {"logit_bias": {5: 4}}, {"min_tokens": 9}):
        expected = model.generate(PROMPT, **options, **own)
        assert list(model.stream(PROMPT, **options, **own))[-1].reply == expected
        assert model.generate(PROMPT, speculate="ngram", **options, **own) == expected
        assert dict(model.generate_each([{"prompt": PROMPT, **own}, "other"], **options))[0] == expected


def test_stop_token_ids_end_a_reply_and_stay_out_of_its_text(text_model):
    (comma,) = text_model.processor.encode(",")
    reply = saying(text_model, "ab,cd").generate("Hi", stop_token_ids=[comma], ignore_eos=True)
    assert (reply.text, reply.finish_reason, reply.stop_reason, reply.tokens[-1]) == ("ab", "stop", comma, comma)


@pytest.mark.parametrize("ending", [{"logit_bias": {END: 100}}, {"logit_bias": {9: 100}, "stop_token_ids": [9]}])
def test_min_tokens_holds_off_every_end(text_model, ending):
    assert len(text_model.generate("Hi", **ending).tokens) == 1
    assert len(text_model.generate("Hi", min_tokens=7, **ending).tokens) == 8


def test_min_tokens_holds_off_stop_strings(text_model):
    assert saying(text_model, "a.b.c.d").generate("Hi", stop=".", min_tokens=3).text == "a.b"


@pytest.mark.parametrize("budget", [0, 6])
@pytest.mark.parametrize("speculate", [None, "ngram"])
def test_a_budget_closes_the_thinking_and_the_answer_follows(text_model, budget, speculate):
    (letter,) = text_model.processor.encode("a")
    reply = text_model.generate(
        "Hi", thinking=True, thinking_token_budget=budget, logit_bias={letter: 100}, max_tokens=20, speculate=speculate
    )
    assert (reply.reasoning, reply.text) == ("a" * budget, "a" * (18 - budget))
    assert reply.reasoning_tokens == budget + 2


def test_a_budget_holds_for_thinking_that_the_model_opens_and_is_idle_without_any(checkpoint):
    def say(text):
        reply = saying(zoo.load(checkpoint("qwen3")), text).generate("Hi", thinking_token_budget=3)
        return reply.reasoning, reply.text

    assert say("<think>abc..Yes<|im_end|>") == ("abc", "Yes")
    assert say("<think>a</think>Yes, so<|im_end|>") == ("a", "Yes, so")
    assert say("No thinking<|im_end|>") == ("", "No thinking")


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
def test_prompt_logprobs_equal_transformers_also_over_chunks_and_after_a_cached_call(checkpoint, oracle, family):
    model, ids = zoo.load(checkpoint(family), device="cpu"), tiny.random_ids(600)
    expected = oracle(family)(input_ids=ids[None]).logits[0, :-1, : tiny.TOKENS].log_softmax(1)
    for _ in range(2):
        reply = model.generate(ids.tolist(), prompt_logprobs=2, max_tokens=0)
        assert (reply.tokens, reply.finish_reason, reply.prompt_token_ids) == ([], "length", ids.tolist())
        assert reply.prompt_logprobs[0] is reply.prompt_top_logprobs[0] is None
        assert reply.prompt_logprobs[1:] == pytest.approx(expected.gather(1, ids[1:, None])[:, 0].tolist(), abs=1e-3)
        assert [list(top) for top in reply.prompt_top_logprobs[1:]] == expected.topk(2).indices.tolist()
    assert_nothing_held(model)


def test_prompt_logprobs_survive_preemption(checkpoint, text_model):
    prompts = tiny.random_ids(4, 200).tolist()
    options = {"prompt_logprobs": True, "max_tokens": 100, "ignore_eos": True}
    tight = zoo.load(checkpoint("qwen3"), device="cpu", cache_memory=500 * 3 * 2 * 2 * 16 * 4)
    for ours, alone in zip(tight.generate_batch(prompts, **options), prompts, strict=True):
        assert ours.prompt_logprobs[1:] == pytest.approx(
            text_model.generate(alone, **options).prompt_logprobs[1:], 1e-3
        )


def test_echo_begins_the_text_with_the_prompt(text_model):
    plain = text_model.generate("Hé", raw=True, max_tokens=5)
    assert text_model.generate("Hé", raw=True, max_tokens=5, echo=True).text == "Hé" + plain.text
    assert text_model.generate("Hé", raw=True, max_tokens=0, echo=True).text == "Hé"


def test_top_p_of_zero_is_greedy(text_model):
    assert text_model.generate("Hi", top_p=0, max_tokens=9) == text_model.generate("Hi", temperature=0, max_tokens=9)


@pytest.mark.parametrize(
    "options",
    [
        {"frequency_penalty": 3}, {"logit_bias": {1: 101}}, {"logit_bias": {"a": 1}}, {"logit_bias": {9999: 1}},
        {"logit_bias": [1]}, {"logit_bias": {1: float("nan")}}, {"stop_token_ids": [-1]}, {"stop_token_ids": "12"},
        {"stop_token_ids": [9999]}, {"min_tokens": 9, "max_tokens": 8}, {"thinking_token_budget": -1},
        {"prompt_logprobs": 21}, {"echo": "yes"}, {"max_tokens": 0},
    ],
    ids=str,
)  # fmt: skip
def test_a_bad_value_is_refused_by_name(text_model, options):
    with pytest.raises(zoo.InputError, match=next(iter(options))):
        text_model.stream("Hi", **options)

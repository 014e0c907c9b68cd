"""From `generate_batch(n=)` to a labelled batch, and back to the log-probabilities that were sampled with."""

import dataclasses
import json
import pickle

import pytest
import torch

import zoo
from tests import tiny
from tests.tiny import ID, assert_nothing_held, picture, turn

# Random weights would also sample the control tokens.
SAMPLING = {"temperature": 1, "max_tokens": 6, "logprobs": True, "logit_bias": dict.fromkeys(ID.values(), -100)}


def count_tokens(model, monkeypatch):
    runner, counts = model._driver.engine.runner, []
    run = runner.run
    monkeypatch.setattr(runner, "run", lambda rows, *rest: counts.extend(len(x.ids) for x in rows) or run(rows, *rest))
    return counts


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5", "qwen4_exp"])
@pytest.mark.parametrize("prefix_memory", [0, None])
def test_rollouts_have_their_own_seeds_and_read_their_prompt_once(checkpoint, monkeypatch, family, prefix_memory):
    model = zoo.load(checkpoint(family), device="cpu", prefix_memory=prefix_memory)
    prompts = [[turn(picture(16, 24), "What is this?")], [5, 6, 7], tiny.random_ids(33).tolist(), [9]]
    expected = [model.generate(prompt, seed=7 + index, **SAMPLING) for prompt in prompts for index in range(3)]
    replies = model.generate_batch(prompts, n=3, seed=7, **SAMPLING)
    assert replies == expected
    assert len({tuple(reply.tokens) for reply in replies}) == 12
    model.clear_prefix_cache()
    counts = count_tokens(model, monkeypatch)
    model.generate_batch(prompts, n=3, **SAMPLING | {"max_tokens": 1})
    assert sum(counts) == sum(reply.prompt_tokens - 1 + 3 for reply in replies[::3])
    assert_nothing_held(model)


@pytest.mark.parametrize("limits", [{"max_num_seqs": 3}, {"cache_memory": 7 * 16 * 3 * 2 * 2 * 16 * 4}])
def test_rollouts_that_cannot_all_run_at_once_are_the_same(checkpoint, text_model, limits):
    model, options = zoo.load(checkpoint("qwen3"), device="cpu", **limits), SAMPLING | {"max_tokens": 30, "seed": 0}
    prompts = tiny.random_ids(2, 40).tolist()
    assert model.generate_batch(prompts, n=5, **options) == text_model.generate_batch(prompts, n=5, **options)
    assert_nothing_held(model)


def test_a_bad_count_is_refused_and_an_error_names_its_prompt(text_model):
    with pytest.raises(zoo.InputError, match="n must be a positive integer"):
        text_model.generate_batch(["Hi"], n=0)
    with pytest.raises(zoo.InputError, match="prompt 1: "):
        text_model.generate_batch(["Hi", "x" * 2000], n=4)


@pytest.fixture(scope="module")
def vision_model(tmp_path_factory):
    """Its head has no rows beyond the tokenizer's. Sampling leaves those out, and random ones have some probability."""
    text = tiny.CONFIGS["qwen3_vl"]["text_config"] | {"vocab_size": tiny.TOKENS}
    return zoo.load(tiny.write("qwen3_vl", tmp_path_factory.mktemp("exact"), text_config=text), device="cpu")


def labelled_logprobs(model, episodes, **options):
    batch = model.processor(episodes, labels=True, **options)
    logprobs = model(**batch, share_prefix=True).logprobs
    return [row[labels != -100].tolist() for row, labels in zip(logprobs, batch["labels"], strict=True)]


@pytest.mark.parametrize("side", ["right", "left"])
def test_replies_with_pictures_become_a_batch_with_the_sampled_logprobs(vision_model, side):
    clip = {"type": "video", "video": [picture(16, 16, seed) for seed in range(4)], "sample_fps": 1}
    replies = vision_model.generate_batch([[turn(picture(16, 24), clip, "Hi")], "Text"], n=2, **SAMPLING)
    replies = pickle.loads(pickle.dumps(replies))
    for actual, reply in zip(labelled_logprobs(vision_model, replies, padding_side=side), replies, strict=True):
        assert actual == pytest.approx(reply.logprobs, abs=1e-4)
    assert json.loads(json.dumps(dataclasses.asdict(replies[0])))["tokens"] == replies[0].tokens


def test_an_episode_is_one_row_whether_or_not_its_turns_continue_each_other(vision_model):
    seen, talk = picture(16, 24), [turn(picture(16, 24), "Hi")]
    first = vision_model.generate(talk, **SAMPLING)
    continuing = vision_model.generate([*first.prompt_token_ids, *first.tokens, 1, 2], images=[seen], **SAMPLING)
    rendered_anew = vision_model.generate([*talk, turn("Other", role="assistant"), turn(picture(8, 8))], **SAMPLING)
    swapped = vision_model.generate(list(continuing.prompt_token_ids), images=[picture(16, 24, 1)], **SAMPLING)
    episodes = [[first, continuing], [first, rendered_anew], [first, swapped], [first]]
    for actual, episode in zip(labelled_logprobs(vision_model, episodes), episodes, strict=True):
        assert actual == pytest.approx([value for reply in episode for value in reply.logprobs], abs=1e-4)
    merged = vision_model.processor([episodes[0]], labels=True)
    assert merged["input_ids"].tolist() == [[*continuing.prompt_token_ids, *continuing.tokens]]
    assert len(merged["image_grid_thw"]) == 1


def test_one_model_samples_from_the_weights_that_it_has_just_trained(text_model):
    model = text_model.add_lora(4, targets=["attention", "feed_forward", "lm_head"])
    optimizer, means = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 2e-2), []
    for _ in range(15):
        replies = model.generate_batch(["A prompt of more than a page"], n=16, **SAMPLING)
        rewards = torch.tensor([sum(token < 64 for token in reply.tokens) / 6 for reply in replies])
        logprobs = model(**model.processor(replies, labels=True), share_prefix=True).logprobs
        optimizer.zero_grad()
        (-(rewards - rewards.mean()) @ logprobs.sum(1)).backward()
        optimizer.step()
        means.append(rewards.mean())
    assert means[0] < 0.4 < 0.8 < means[-1]


@pytest.mark.slow_interpreted
@pytest.mark.parametrize("entropy", [False, True])
def test_logprobs_at_a_temperature_and_entropy_equal_those_of_whole_logits(load, entropy):
    model, ids = load("qwen3").add_lora(2), tiny.random_ids(2, 40)
    labels = ids.masked_fill(torch.arange(40) < 3, -100)
    out = model(ids, labels=labels, temperature=0.7, entropy=entropy)
    distribution = torch.distributions.Categorical(logits=model(ids).logits[:, 2:-1].cpu() / 0.7)
    actual, expected = out.logprobs.cpu(), distribution.log_prob(ids[:, 3:])
    assert out.loss.item() == pytest.approx(-expected.mean().item(), abs=1e-5)
    if entropy:
        actual, expected = actual + 3 * out.entropy.cpu(), expected + 3 * distribution.entropy()
    tiny.assert_equal(actual[:, 3:], expected)
    assert not actual[:, :3].any()
    tiny.assert_same_gradients(tiny.gradients(model, actual.sum()), tiny.gradients(model, expected.sum()))


@pytest.mark.parametrize(
    "options", [{"temperature": 0}, {"temperature": "1"}, {"entropy": 1}, {"entropy": True, "labels": None}]
)
def test_a_bad_temperature_or_entropy_is_refused(text_model, options):
    with pytest.raises(zoo.InputError, match=next(iter(options))):
        text_model(ids := tiny.random_ids(1, 4), **{"labels": ids} | options)

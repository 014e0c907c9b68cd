import pytest
import torch
import torch.nn.functional as F

import zoo
from tests import drafting
from tests.tiny import FAMILIES, ID, assert_nothing_held, picture, random_ids, turn
from zoo.engine import limits, mtp, ngram, step

PROMPTS = ["Say something.", [turn("See", picture(24, 32), "this.")]]
SAMPLED = {"temperature": 0.8, "top_k": 9, "seed": 3, "repetition_penalty": 1.3, "presence_penalty": 0.4}


def wordy(checkpoint):
    """Its head never chooses an image token, which the oracle would take for a picture."""
    tensors = checkpoint.tensors()
    tensors["lm_head.weight"][[ID["<|image_pad|>"], ID["<|video_pad|>"]]] = 0
    return checkpoint.store(tensors)


def script_drafts(monkeypatch, prompt, expected, right):
    """Every draft has four tokens, of which the first `right` are."""

    def draft(self, tokens):
        coming = (expected.tokens + [0] * 4)[len(tokens) - len(prompt) :][:4]
        return [token if i < right else (token + 1) % 256 for i, token in enumerate(coming)]

    monkeypatch.setattr(ngram.NgramDrafter, "draft", draft)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("options", [{}, SAMPLED], ids=["greedy", "seeded"])
def test_whatever_share_of_drafts_stands_the_reply_and_what_follows_it_are_the_same(
    checkpoint, monkeypatch, family, options
):
    model, prompt = zoo.load(checkpoint(family)), random_ids(13).tolist()
    options = {**options, "max_tokens": 21, "ignore_eos": True, "logprobs": True}
    expected = model.generate(prompt, **options)
    for right in range(5):
        script_drafts(monkeypatch, prompt, expected, right)
        reply = model.generate(prompt, speculate="ngram", **options)
        assert reply == expected
        assert reply.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
        assert reply.accepted_tokens == 20 - -(-20 // (right + 1)) <= reply.drafted_tokens
    assert_nothing_held(model)


@pytest.mark.slow_interpreted
def test_states_roll_back_on_every_backend(load, monkeypatch):
    model, prompt = load("qwen3_5"), random_ids(5).tolist()
    expected = model.generate(prompt, max_tokens=7, ignore_eos=True, logprobs=True)
    script_drafts(monkeypatch, prompt, expected, 2)
    reply = model.generate(prompt, max_tokens=7, ignore_eos=True, logprobs=True, speculate="ngram")
    assert (reply, reply.accepted_tokens) == (expected, 4)
    assert reply.logprobs == pytest.approx(expected.logprobs, abs=1e-4)


def test_a_reply_that_ends_among_its_drafts_leaves_the_right_state(checkpoint, monkeypatch):
    model, prompt = zoo.load(checkpoint("qwen3_5_text")), random_ids(20).tolist()
    whole = model.generate(prompt, max_tokens=9, logprobs=True)
    script_drafts(monkeypatch, prompt, whole, 4)
    model.clear_prefix_cache()
    monkeypatch.setattr(model._reader, "eos_ids", (whole.tokens[2],))
    assert model.generate(prompt, speculate="ngram").tokens == whole.tokens[:3]
    rest = model.generate(prompt + whole.tokens[:3], max_tokens=6, ignore_eos=True, logprobs=True)
    assert rest.cached_tokens == 22
    assert rest.logprobs == pytest.approx(whole.logprobs[3:], abs=1e-4)


def test_ngram_drafts_continue_the_last_match_and_back_off_after_misses():
    text, drafter = list(range(30)), ngram.NgramDrafter()
    assert drafter.draft(text) == drafter.draft([*text, 99, 3, 4, 5]) == []
    assert drafter.draft([*text, 99, 3, 4, 5, 6]) == [7, 8, 9]
    drafter.learn(3, 0), drafter.learn(3, 0)
    assert drafter.draft([*text, 99, 3, 4, 5, 6, 7]) == []
    assert drafter.draft([*text, 99, *range(3, 12)]) == list(range(12, 19))
    assert ngram.NgramDrafter().draft([1, 2] * 8) == [1, 2, 1, 2, 1, 2, 1]


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe", "qwen4_exp"])
@pytest.mark.parametrize("chunk", [5, 512])
def test_the_heads_drafts_equal_the_oracles_cold_warm_and_after_an_image(copy_of, monkeypatch, family, chunk):
    oracle, seen, draft = drafting.add_head(folder := wordy(copy_of(family))), [], mtp.MtpDrafter.draft
    model = zoo.load(folder, device="cpu")

    def spy(self, requests, depth):
        """Two of the drafts are replaced by the right tokens in turn, so that the head falls behind by each amount."""
        (request,), (own,) = requests, draft(self, requests, 3)
        seen.append((len(request.writer.tokens), own))
        request.draft_depth, right = 3, len(seen) % 4
        return [(expected.tokens[len(request.writer.tokens) :][:right] + own[right:])[:3]]

    monkeypatch.setattr(mtp.MtpDrafter, "draft", spy)
    monkeypatch.setattr(step, "adapt_depth", lambda *_: None)
    monkeypatch.setattr(limits, "PREFILL_CHUNK", {"cpu": chunk})
    for prompt in PROMPTS:
        expected = model.generate(prompt, max_tokens=16, ignore_eos=True)
        for warm in (False, True):
            seen.clear()
            reply = model.generate(prompt, max_tokens=16, ignore_eos=True, speculate="mtp")
            assert (reply, bool(reply.cached_tokens)) == (expected, warm)
            assert len(seen) > 3
            for count, own in seen:
                assert own == oracle.drafts(*oracle.read(model.processor([prompt]), reply.tokens[:count]), 3)
    assert_nothing_held(model)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
@pytest.mark.slow_interpreted
def test_the_layer_equals_the_oracle(copy_of, backend, device, family):
    oracle = drafting.add_head(folder := copy_of(family))
    model = zoo.load(folder, kernels=backend, device=device, dtype="float32")
    embeddings, hidden = torch.randn(2, 1, 9, 48)
    head = model._runtime.load_draft_head(model.network)
    ours = head(embeddings[0].to(device), hidden[0].to(device), zoo.models.Batch.pack([9], device=device))
    torch.testing.assert_close(
        ours.cpu(), oracle(embeddings, hidden, torch.arange(9).expand(3, 1, -1))[0], rtol=1e-4, atol=1e-4
    )


def test_the_head_of_qwen3_next_equals_the_oracle(copy_of):
    oracle, (embeddings, hidden) = drafting.add_head(folder := copy_of("qwen3_next")), torch.randn(2, 9, 48)
    model = zoo.load(folder, device="cpu")
    ours = model._runtime.load_draft_head(model.network)(embeddings, hidden, zoo.models.Batch.pack([9]))
    torch.testing.assert_close(
        ours, oracle(embeddings[None], hidden[None], torch.arange(9)[None])[0], rtol=1e-4, atol=1e-4
    )


def test_most_drafts_of_a_head_trained_through_the_oracle_are_accepted_also_after_an_image(copy_of):
    oracle = drafting.Oracle((folder := wordy(copy_of("qwen3_5"))).folder)
    model, examples = zoo.load(folder, device="cpu"), []
    replies = [model.generate(prompt, max_tokens=40, ignore_eos=True).tokens for prompt in PROMPTS]
    for prompt, tokens in zip(PROMPTS, replies, strict=True):
        examples.append((*oracle.read(model.processor([prompt]), tokens), torch.tensor(tokens)))

    def rates():
        oracle.store(folder)
        again = zoo.load(folder, device="cpu")
        for prompt, tokens in zip(PROMPTS, replies, strict=True):
            reply = again.generate(prompt, max_tokens=len(tokens), ignore_eos=True, speculate="mtp")
            assert reply.tokens == tokens
            yield reply.accepted_tokens / reply.drafted_tokens

    assert max(rates()) < 0.2
    optimizer = torch.optim.Adam(oracle.head.parameters(), 5e-3)
    for _ in range(150):
        optimizer.zero_grad()
        for embeddings, hidden, positions, tokens in examples:
            states = oracle(embeddings[:, 1:-1], hidden[:, :-2], positions[..., :-2])
            F.cross_entropy(oracle.model.lm_head(states[0, -len(tokens) :]), tokens).backward()
        optimizer.step()
    assert min(rates()) > 0.7


@pytest.mark.parametrize("options", [{}, SAMPLED], ids=["greedy", "seeded"])
@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen4_exp"])
def test_a_batch_with_the_head_equals_plain_decoding(copy_of, family, options):
    drafting.add_head(folder := copy_of(family))
    model = zoo.load(folder)
    for prompts in (PROMPTS, PROMPTS * 5):
        expected = model.generate_batch(prompts, max_tokens=12, **options)
        assert model.generate_batch(prompts, max_tokens=12, speculate="mtp", **options) == expected


def test_what_cannot_draft_says_so(text_model, checkpoint):
    for model, kind, message in (
        (text_model, "mtp", r"mtp\.\* tensors"),
        (text_model, "eagle", "speculate must be"),
        (zoo.load(checkpoint("qwen3_5"), max_memory="100GB"), "ngram", "max_memory"),
    ):
        with pytest.raises(zoo.InputError, match=message):
            model.stream("Hi", speculate=kind)

"""A GPU's next step is queued before the host has seen this one's tokens. Here the CPU is made to do the same."""

from unittest import mock

import pytest
import torch

import zoo
from tests.generation.test_scheduler import drain, submit
from tests.tiny import assert_nothing_held, picture, random_ids, turn
from zoo.engine import model_runner

PROMPT = random_ids(9).tolist()


@pytest.fixture
def events(monkeypatch):
    """Each pass that is begun, and each wait for one's tokens."""
    seen = []

    def note(owner, name):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: seen.append(name) or method(*args))

    monkeypatch.setattr(model_runner, "RUNS_AHEAD", {"cpu"})
    note(model_runner.ModelRunner, "run")
    note(model_runner.ModelRunner, "run_after")
    note(model_runner.RunResult, "wait")
    return seen


def both_ways(checkpoint, generate):
    """What `generate(model)` gives with and without running ahead."""
    ahead = generate(model := zoo.load(checkpoint, device="cpu"))
    assert_nothing_held(model)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model_runner, "RUNS_AHEAD", ())
        return ahead, generate(zoo.load(checkpoint, device="cpu"))


def test_the_next_step_is_queued_before_the_host_waits_and_none_is_wasted(text_model, events):
    text_model.generate(PROMPT, max_tokens=5, ignore_eos=True)
    assert events == ["run", "wait", "run", *["run_after", "wait"] * 3, "wait"]


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5_moe"])
@pytest.mark.parametrize(
    "options",
    [{}, {"temperature": 1, "top_k": 20, "seed": 1}, {"presence_penalty": 2, "repetition_penalty": 1.5}],
    ids=["greedy", "sampled", "penalties"],
)
def test_replies_are_the_same_across_pages_and_as_rows_leave(checkpoint, events, family, options):
    def generate(model):
        prompts = [PROMPT, [turn(picture(16, 24), "What?")], PROMPT[:2]]
        stop = model.generate(PROMPT, max_tokens=9, ignore_eos=True, **options).text[-2:]
        replies = model.generate_batch(prompts, max_tokens=40, ignore_eos=True, stop=stop, logprobs=True, **options)
        longer = [*PROMPT[:2], *(token % 256 for token in replies[2].tokens), 5]
        follow_up = model.generate(longer, max_tokens=3, ignore_eos=True, **options)
        return [(reply.tokens, reply.cached_tokens) for reply in (*replies, follow_up)], replies[1].logprobs

    (ahead, ahead_logprobs), (in_turn, logprobs) = both_ways(checkpoint(family), generate)
    assert ahead == in_turn
    assert ahead_logprobs == pytest.approx(logprobs, abs=1e-4)
    assert len({len(tokens) for tokens, _ in ahead[:3]}) > 1
    assert events.count("run_after") > 30


CHANGES = {
    "hook": lambda model: model.layers[1].mlp.register_forward_hook(lambda module, args, out: -out),
    "edited weight": lambda model: model.layers[1].mlp.up_proj.weight.neg_(),
    "a grown cache": lambda model: model(random_ids(1, 500), cache=model.new_cache()),
    "another reply": lambda model: model.generate([1, 2], max_tokens=4, ignore_eos=True),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_two_pieces_acts_at_once(checkpoint, events, change):
    def generate(model):
        pieces = []
        for piece in model.stream(PROMPT, max_tokens=8, ignore_eos=True, logprobs=True):
            if len(pieces := [*pieces, piece]) == 4:
                CHANGES[change](model)
        return pieces[-1].reply.logprobs

    ahead, in_turn = both_ways(checkpoint("qwen3_5"), generate)
    assert ahead == pytest.approx(in_turn, abs=1e-4)
    assert "run_after" in events


def test_a_newcomer_waits_one_step_at_most(text_model, events):
    submit(text_model, PROMPT, max_tokens=30, ignore_eos=True)
    for _ in range(4):
        text_model._driver.step()
    newcomer = submit(text_model, [1, 2, 3], max_tokens=2, ignore_eos=True)
    for _ in range(2):
        text_model._driver.step()
    assert len(newcomer.events) == 1
    drain(text_model)


@pytest.mark.parametrize("options", [{"json_schema": {"type": "integer"}}, {"speculate": "ngram"}])
def test_a_step_that_depends_on_the_host_is_not_run_ahead(text_model, events, options):
    text_model.generate("Count", max_tokens=6, **options)
    assert "run_after" not in events


def test_logits_that_are_not_finite_end_a_reply_with_the_usual_error(text_model, events):
    stream = text_model.stream(PROMPT, max_tokens=9, ignore_eos=True)
    for _ in range(3):
        next(stream)
    text_model.layers[0].mlp.up_proj.weight.fill_(torch.nan)
    with pytest.raises(zoo.NumericalError):
        list(stream)
    assert_nothing_held(text_model)


@pytest.mark.parametrize(("family", "runs_ahead"), [("qwen3", True), ("qwen3_5", False)])
def test_a_large_batch_takes_no_third_recurrent_state(checkpoint, events, family, runs_ahead):
    zoo.load(checkpoint(family), device="cpu").generate_batch([[i] for i in range(9)], max_tokens=4, ignore_eos=True)
    assert ("run_after" in events) == runs_ahead


def test_whatever_uses_the_cache_next_waits_for_the_queued_step_on_its_own_stream(text_model, events, monkeypatch):
    download, stream = model_runner.Download, mock.Mock()

    def with_an_event(tensors):
        (result := download(tensors)).arrived = mock.Mock()
        return result

    monkeypatch.setattr(model_runner, "Download", with_an_event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    pieces = text_model.stream(PROMPT, max_tokens=9, ignore_eos=True)
    for _ in range(3):
        next(pieces)
    stream.reset_mock()
    text_model(random_ids(1, 3), cache=text_model.new_cache())
    stream.wait_event.assert_called_with(text_model._driver.engine.ahead.result.download.arrived)

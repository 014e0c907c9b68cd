"""Decode steps that are replayed must equal those that run in Python."""

import functools

import pytest
import torch

import zoo
from tests.tiny import FAMILIES, random_ids
from zoo.generation import step
from zoo.generation.sampler import Sampler
from zoo.kernels.cpu.tape import Tape, on_host

PROMPT = random_ids(9).tolist()


@pytest.fixture
def replays(monkeypatch):
    calls, replay = [], Tape.replay
    monkeypatch.setattr(Tape, "replay", lambda tape: calls.append(replay(tape)))
    return calls


def logits_of(generate, *, replayed):
    seen, choose = [], Sampler.choose
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Sampler, "choose", lambda self, row, roll: (seen.append(row.clone()), choose(self, row, roll))[1])
        if not replayed:
            patch.setattr(step, "_MOST_REPLAYED", 0)
        generate()
    return torch.stack(seen)


@pytest.mark.parametrize("family", [*FAMILIES, "qwen3_yarn"])
@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_replays_are_exact_while_the_cache_grows_and_rows_leave(checkpoint, replays, family, dtype):
    def generate():
        model = zoo.load(checkpoint(family), device="cpu", dtype=dtype)
        model.generate_batch([PROMPT, random_ids(1000).tolist(), PROMPT * 12], max_tokens=40, ignore_eos=True)

    assert torch.equal(logits_of(generate, replayed=True), logits_of(generate, replayed=False))
    assert len(replays) > 30


def new_weight(model):
    model.layers[1].mlp.up_proj.weight.data = model.layers[1].mlp.up_proj.weight * 2


CHANGES = {
    "hook": lambda model: model.layers[1].mlp.register_forward_hook(lambda module, args, out: -out),
    "edited weight": lambda model: model.layers[1].mlp.up_proj.weight.neg_(),
    "new weight": new_weight,
    "fewer blocks": lambda model: model.layers.pop(2),
    "a grown cache": lambda model: model(random_ids(1, 500), cache=model.new_cache()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_two_pieces_acts_at_once(checkpoint, replays, change):
    def generate():
        model = zoo.load(checkpoint("qwen3_5"), device="cpu")
        for index, _ in enumerate(model.stream(PROMPT, max_tokens=7, ignore_eos=True)):
            if index == 3:
                CHANGES[change](model)

    assert torch.equal(logits_of(generate, replayed=True), logits_of(generate, replayed=False))
    assert replays


def test_replaced_experts_act_at_once(checkpoint, replays):
    def generate():
        model = zoo.load(checkpoint("qwen3_moe"), device="cpu")
        for index, _ in enumerate(model.stream(PROMPT, max_tokens=7, ignore_eos=True)):
            if index == 3:
                model.layers[0].mlp.experts = model.layers[2].mlp.experts

    assert torch.equal(logits_of(generate, replayed=True), logits_of(generate, replayed=False))
    assert replays


def test_a_patched_class_runs_at_every_step(text_model, monkeypatch):
    kind, calls = type(text_model.layers[0]), []
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", functools.wraps(forward)(lambda *args: (calls.append(1), forward(*args))[1]))
    text_model.generate(PROMPT, max_tokens=5, ignore_eos=True)
    assert len(calls) == 5 * 3


def test_a_tape_repeats_copies_that_look_like_views_edits_and_host_code():
    x, tape = torch.ones(2, 3), Tape()
    scale = on_host(lambda values: values * float(values.sum()))

    def function():
        return scale(x.T.reshape(-1).to(torch.float64).add_(1))

    out = tape.record(function)
    x.copy_(torch.arange(6.0).view(2, 3))
    tape.replay()
    assert torch.equal(out, function())

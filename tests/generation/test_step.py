"""Decode steps that are replayed must equal those that run in Python."""

import contextlib
import dataclasses
import functools
from unittest import mock

import pytest
import torch

import zoo
from tests.tiny import FAMILIES, picture, random_ids, turn
from zoo.engine import model_runner, recordings
from zoo.kernels.cpu.recording import on_host
from zoo.kernels.cpu.tape import Tape
from zoo.models.config.family import FAMILIES as REGISTERED

PROMPT = random_ids(9).tolist()


@pytest.fixture
def replays(monkeypatch):
    calls, replay = [], Tape.replay
    monkeypatch.setattr(Tape, "replay", lambda tape: calls.append(replay(tape)))
    return calls


def logits_of(generate, *, replayed):
    """The chosen tokens, and the final hidden states that they were chosen from."""
    seen, run = [], model_runner.ModelRunner.run

    def spy(*args):
        result = run(*args)
        seen.extend(own[-1:].flatten().float().clone() for own in result.hidden)
        seen.extend(torch.tensor([sampled.token for sampled in row]) for row in result.wait())
        return result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model_runner.ModelRunner, "run", spy)
        patch.setattr(model_runner.ModelRunner, "can_burst", lambda *args: False)  # It would pass the spy by.
        if not replayed:
            patch.setattr(recordings, "_MAX_TAPED_TOKENS", 0)
        generate()
    return torch.cat(seen)


@pytest.mark.parametrize("family", [*FAMILIES, "qwen3_yarn"])
@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_replays_are_exact_while_the_cache_grows_and_rows_leave(checkpoint, replays, family, dtype):
    def generate():
        model = zoo.load(checkpoint(family), device="cpu", dtype=dtype)
        model.generate_batch([PROMPT, random_ids(1000).tolist(), PROMPT * 12], max_tokens=40, ignore_eos=True)

    assert torch.equal(logits_of(generate, replayed=True), logits_of(generate, replayed=False))
    assert len(replays) > 30


def test_recordings_for_memory_that_has_moved_are_dropped(text_model):
    text_model.generate(PROMPT, max_tokens=200, ignore_eos=True)
    engine = text_model._driver.engine
    assert engine.pool.pages.moves > 3
    assert {shape.moves for shape in engine.runner.recordings._kept} == {engine.pool.pages.moves}


def test_a_pool_that_starts_large_as_on_a_gpu_never_moves_under_a_long_reply(checkpoint):
    model = zoo.load(checkpoint("qwen3_5"), device="cpu")
    (pool := model._driver.engine.pool).start_large()
    moves = {(pool.pages.moves, pool.states.moves) for _ in model.stream(PROMPT, max_tokens=300, ignore_eos=True)}
    assert len(moves) == 1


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


@pytest.mark.parametrize(("setting", "value"), [("eps", 0.5), ("zero_centered", True), ("num_experts_per_tok", 1)])
@pytest.mark.parametrize("prefix_memory", [None, 0])
def test_after_clearing_the_cache_a_changed_setting_acts_as_in_a_fresh_model(checkpoint, setting, value, prefix_memory):
    used, fresh = (zoo.load(checkpoint("qwen3_moe"), prefix_memory=prefix_memory) for _ in range(2))
    options = {"max_tokens": 6, "ignore_eos": True, "logprobs": True}
    before = [used.generate(PROMPT * 2, **options) for _ in range(2)][-1]  # The second finds the pool grown.
    for module in (*used.modules(), *fresh.modules()):
        if hasattr(module, setting):
            setattr(module, setting, value)
        elif hasattr(getattr(module, "moe", None), setting):
            module.moe = dataclasses.replace(module.moe, **{setting: value})
    used.clear_prefix_cache()
    after, expected = (model.generate(PROMPT * 2, **options).logprobs for model in (used, fresh))
    assert after == expected != pytest.approx(before.logprobs, abs=1e-3)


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


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe"])
@pytest.mark.parametrize("speculate", [None, "ngram"])
@pytest.mark.sampled_interpreted("family")
@pytest.mark.slow_interpreted
def test_three_rows_in_a_bucket_of_four_after_warm_ups_equal_plain_decoding(load, monkeypatch, family, speculate):
    prompts, options = [PROMPT * 2, PROMPT[:2], PROMPT[3:]], {"max_tokens": 5, "ignore_eos": True}
    expected, shapes = load(family).generate_batch(prompts, **options), []

    def warmed(self, key, tokens, work):
        shapes.append(key.sizes[0])
        return (work(), work())[1]

    monkeypatch.setattr(model_runner, "BUCKETS", {"cpu": (4,), "gpu": (4,)})
    monkeypatch.setattr(recordings.Recordings, "active", True)
    monkeypatch.setattr(recordings.Recordings, "run", warmed)
    assert load(family).generate_batch(prompts, speculate=speculate, **options) == expected
    assert set(shapes) == {4}


def test_graphs_are_warmed_up_captured_once_for_a_shape_and_then_only_replayed(checkpoint, monkeypatch):
    """CUDA's graph is played by a tape. Every run of a step's Python is noted, with where it ran."""
    events, scopes, prepare = [], [], model_runner.ModelRunner.prepare

    @contextlib.contextmanager
    def within(name):
        scopes.append(name)
        yield
        scopes.pop()

    @contextlib.contextmanager
    def capture(graph, **options):
        with within("capture"), graph.listening():
            yield

    class Graph(Tape):
        def replay(self):
            events.append("replay")
            super().replay()

    def prepare_and_note(*args):
        key, work = prepare(*args)
        return key, lambda: events.append(scopes[-1] if scopes else "eager") or work()

    def generate(rows):
        events.clear()
        return model.generate_batch([PROMPT] * rows, max_tokens=6, temperature=1, seed=0, ignore_eos=True)

    model = zoo.load(checkpoint("qwen3_5"), device="cpu", prefix_memory=0)
    expected = {rows: generate(rows) for rows in (2, 1)}  # The pool has now grown, and will not move.
    model.clear_prefix_cache()
    for name in ("device", "Stream", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
    monkeypatch.setattr(torch.cuda, "stream", lambda _: within("warm-up on a side stream"))
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", capture)
    monkeypatch.setattr(recordings.Recordings, "_blank", lambda _: recordings.Graph("cpu", None, torch.cuda.Stream()))
    monkeypatch.setattr(model_runner.ModelRunner, "prepare", prepare_and_note)
    recording = ["warm-up on a side stream", "capture"]
    for rows, first_steps in [(1, recording), (1, []), (2, recording), (2, []), (1, [])]:
        assert generate(rows) == expected[rows]
        # The prompt is read in Python. A capture computes nothing on a GPU, so the first decode step is a replay too.
        assert events == ["eager", *first_steps, *["replay"] * 5]


def spread(states):
    """[T, 48] to three streams that differ, with the states themselves in the last."""
    return torch.stack([states.flip(1), -2 * states, states], dim=1)


def last_stream(streams):
    """Fails unless each stream arrived in its own place."""
    assert torch.equal(streams, spread(streams[:, 2]))
    return streams[:, 2].contiguous()


class Streams(zoo.models.Qwen3VL):
    """Three residual streams a token, of which the blocks read the last."""

    embedding_shape = (3, 48)

    def embed(self, ids, visual=None):
        return spread(super().embed(ids, visual))

    def forward(self, tokens, batch, observe):
        return super().forward(last_stream(tokens), batch, lambda layer, hidden: observe(layer, spread(hidden)))


class Echo(torch.nn.Module):
    """A draft head. Where the network has streams, it is given them for both its inputs, and returns them."""

    from_streams = staticmethod(last_stream)

    def forward(self, embeddings, hidden, batch):
        if embeddings.dim() == 2:
            return hidden + embeddings
        return spread(last_stream(hidden) + last_stream(embeddings))


@pytest.mark.parametrize(("kind", "shape"), [(zoo.models.Qwen3VL, (48,)), (Streams, (3, 48))])
def test_embeddings_keep_their_streams_and_their_address_over_text_image_and_draft_steps(
    checkpoint, vision_model, monkeypatch, kind, shape
):
    prompts = ["Hi", [turn(picture(16, 16), "Hi")]]
    expected, seen = [vision_model.generate(prompt, max_tokens=8) for prompt in prompts], {}
    monkeypatch.setitem(REGISTERED, "qwen3_vl", dataclasses.replace(REGISTERED["qwen3_vl"], network=kind))
    model = zoo.load(checkpoint("qwen3_vl"), device="cpu")
    head = Echo()
    model._runtime.load_draft_head = lambda network: head

    def note(module, args):
        step = "draft" if module is head else "image" if args[1].visual else "text"
        seen.setdefault(step, set()).add((args[0].data_ptr(), args[0].shape[1:]))

    for module in (model.network, head):
        module.register_forward_pre_hook(note)
    assert [model.generate(prompt, max_tokens=8, speculate="mtp") for prompt in prompts] == expected
    ((_, found),) = seen["text"]
    assert seen["text"] == seen["image"] == seen["draft"]
    assert found == shape

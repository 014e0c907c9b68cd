"""Several decode steps between two commits give what single steps give."""

import pytest

import zoo
from tests import tiny
from zoo.engine import step
from zoo.kernels.cpu.tape import Tape

PROMPT = list(range(1, 21))
GREEDY = {"max_tokens": 40, "temperature": 0, "ignore_eos": True, "logprobs": True}
SAMPLED = GREEDY | {"temperature": 1.5, "top_k": 20, "seed": 3}


@pytest.fixture(params=["qwen3", "qwen3_5"])
def load(request, checkpoint):
    return lambda **options: zoo.load(checkpoint(request.param), device="cpu", **options)


@pytest.fixture
def commits(monkeypatch):
    """The number of tokens that each step has given to its first request, unless that is none."""
    counts, commit = [], step.commit

    def note(engine, plan, output):
        counts.extend(filter(None, [len(output.sampled[0])]))
        return commit(engine, plan, output)

    monkeypatch.setattr(step, "commit", note)
    return counts


def streamed(model, prompt, **options):
    return [*model.stream(prompt, **options)][-1].reply


@pytest.mark.parametrize("options", [GREEDY, SAMPLED, SAMPLED | {"presence_penalty": 2, "repetition_penalty": 1.3}])
def test_a_reply_has_the_bits_of_a_streamed_one(load, commits, options):
    reply = load().generate(PROMPT, **options)
    assert commits == [1, 12, 16, 11]  # The prompt, and then to the end of each page.
    expected = streamed(load(), PROMPT, **options)
    assert (reply, reply.logprobs, commits[4:]) == (expected, expected.logprobs, [1] * 40)


def test_requests_at_different_places_share_a_burst(load, commits):
    prompts = [PROMPT, PROMPT[:3], PROMPT[5:]]
    model = load(prefix_memory=0)
    model.generate_batch([[1]] * 8, max_tokens=2, stop="\0")  # The pool now has slots to spare.
    replies = model.generate_batch(prompts, **SAMPLED)
    assert max(commits) > 1
    assert replies == [streamed(load(), prompt, **SAMPLED) for prompt in prompts]


@pytest.mark.parametrize("ending", ["token", "stop string"])
@pytest.mark.parametrize("length", [5, 6])
def test_the_cache_of_a_reply_that_ends_within_a_page_serves_the_next_turn(load, monkeypatch, ending, length):
    model, never_repeating = load(), SAMPLED | {"repetition_penalty": 100}
    options = never_repeating | {"ignore_eos": False}
    monkeypatch.setattr(model._admission.reader.vocabulary, "decode", lambda ids, **_: "".join(f"<{x}>" for x in ids))
    tokens = model.generate(PROMPT, **never_repeating).tokens[:length]
    model.clear_prefix_cache()
    if ending == "token":
        monkeypatch.setattr(model._admission.reader, "eos_ids", {tokens[-1]})
    else:
        options["stop"] = f"<{tokens[-1]}>"
    assert model.generate(PROMPT, **options).tokens == tokens
    reply, fresh = (side.generate([*PROMPT, *tokens, 7], **GREEDY | {"max_tokens": 2}) for side in (model, load()))
    assert reply.cached_tokens == len(PROMPT) + length - 1
    assert reply.logprobs == pytest.approx(fresh.logprobs, abs=1e-4)
    tiny.assert_nothing_held(model)


@pytest.mark.parametrize("failing_replay", [3, 4])
def test_a_burst_that_runs_out_of_memory_is_made_again(load, monkeypatch, failing_replay):
    expected, replays, replay = load().generate(PROMPT, **SAMPLED), [], Tape.replay

    def fail_once(tape):
        replays.append(replay(tape))
        if len(replays) == failing_replay:
            raise MemoryError

    monkeypatch.setattr(Tape, "replay", fail_once)
    assert load().generate(PROMPT, **SAMPLED).logprobs == expected.logprobs


def test_another_threads_call_ends_a_burst(load, commits, monkeypatch):
    model, replay = load(), Tape.replay
    driver, settings = model._driver, model._admission.defaults.sampling
    other = model._admission.job(driver.engine, [], settings)
    monkeypatch.setattr(Tape, "replay", lambda tape: (replay(tape), driver.submit(other)))
    model.generate(PROMPT, **GREEDY | {"max_tokens": 6})
    assert commits == [1, 2, 1, 1, 1]

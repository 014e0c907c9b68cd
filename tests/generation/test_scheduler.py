import math
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import zoo
from tests import drafting
from tests.tiny import assert_nothing_held, picture, random_ids, turn
from zoo.engine import limits, model_runner, step
from zoo.inputs.prompts import TemplateOptions
from zoo.sampling.settings import SamplingParams


@pytest.fixture
def rows(monkeypatch):
    """For each step, the tokens that each request read."""
    plans, run = [], step.run
    monkeypatch.setattr(
        step, "run", lambda engine, plan: plans.append([*plan.token_counts.values()]) or run(engine, plan)
    )
    return plans


def job_for(model, prompt, **settings):
    prepared = model._reader.prepare(prompt, TemplateOptions())
    return model._admission.job(model._driver.engine, [prepared], SamplingParams(**settings))


def submit(model, prompt, **settings):
    model._driver.submit(job := job_for(model, prompt, **settings))
    return job


def drain(model):
    for _ in range(3000):
        if model._driver.idle:
            return
        model._driver.step()
    pytest.fail("the scheduler makes no progress")


@pytest.mark.parametrize(("family", "memory"), [("qwen3_vl", "100kB"), ("qwen3_5_moe", "330kB"), ("qwen3_5", "70kB")])
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("runs_ahead", [(), ("cpu",)], ids=["in turn", "running ahead"])
def test_random_arrivals_and_cancellations_in_a_tiny_cache_change_no_reply_and_leak_nothing(
    copy_of, monkeypatch, family, memory, seed, runs_ahead
):
    folder, rng, jobs = copy_of(family), random.Random(seed), []
    kinds = [None, "ngram", *(["mtp"] if "3_5" in family and drafting.add_head(folder) else [])]
    model, plain = zoo.load(folder, cache_memory=memory), zoo.load(folder, prefix_memory=0)
    stems = ["", "All of these begin alike. ", "So do these, for a while."]
    with monkeypatch.context() as patch:
        patch.setattr(limits, "PREFILL_CHUNK", dict.fromkeys(["cpu", "gpu"], rng.choice([7, 24, 512])))
        patch.setattr(model_runner, "RUNS_AHEAD", runs_ahead)
        for _ in range(150):
            if rng.random() < 0.2:
                parts = [picture(8, 16, rng.randrange(2))] * (rng.random() < 0.3)
                prompt = [turn(*parts, rng.choice(stems) + "ab" * rng.randint(1, 6))]
                settings = {"max_tokens": rng.randint(1, 30), "temperature": rng.choice([0, 0, 1]), "seed": len(jobs)}
                settings["presence_penalty"] = rng.choice([0, 0, 0.5])
                jobs.append((submit(model, prompt, speculate=rng.choice(kinds), **settings), prompt, settings))
            if jobs and rng.random() < 0.04:
                model._driver.cancel(rng.choice(jobs)[0])
            model._driver.step()
        drain(model)
    for job, prompt, settings in jobs:
        tokens, expected = [piece.token for _, piece in job.events], plain.generate(prompt, **settings).tokens
        assert tokens == (expected[: len(tokens)] if job.cancelled else expected)
    assert_nothing_held(model)


def test_a_newcomers_chunks_run_beside_decoding(text_model, rows, monkeypatch):
    monkeypatch.setattr(limits, "PREFILL_CHUNK", {"cpu": 10})
    submit(text_model, [1, 2], max_tokens=6, ignore_eos=True)
    text_model._driver.step()
    submit(text_model, random_ids(25), max_tokens=2, ignore_eos=True)
    drain(text_model)
    assert rows == [[2], [1, 10], [1, 10], [1, 5], [1, 1], [1]]


def test_the_youngest_is_read_again_when_the_cache_fills(checkpoint, text_model, rows):
    small, prompts = zoo.load(checkpoint("qwen3"), cache_memory="75kB", prefix_memory=0), list(random_ids(2, 10))
    replies = small.generate_batch(prompts, max_tokens=60, ignore_eos=True)
    assert [1, 1] in rows
    assert max(map(max, rows)) > 40
    assert replies == text_model.generate_batch(prompts, max_tokens=60, ignore_eos=True)


def test_a_paused_stream_is_left_alone_by_its_own_thread_and_gives_way(checkpoint):
    model, options = zoo.load(checkpoint("qwen3"), cache_memory="50kB"), {"max_tokens": 20, "ignore_eos": True}
    expected = model.generate(random_ids(40), **options)
    stream = model.stream(random_ids(40), **options)
    next(stream)
    with model.layers[0].register_forward_hook(lambda block, args, hidden: -hidden):
        assert model.generate(random_ids(40), **options) != expected
    assert list(stream)[-1].reply == expected


def test_calls_from_several_threads_share_steps(text_model, rows):
    start = threading.Barrier(4)

    def call(seed):
        start.wait()
        return text_model.generate(random_ids(5, seed=seed), max_tokens=200, ignore_eos=True)

    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(call, range(4)))
    assert len(rows) < 400
    assert replies == text_model.generate_batch(
        [random_ids(5, seed=seed) for seed in range(4)], max_tokens=200, ignore_eos=True
    )


@pytest.mark.parametrize("fault", ["raises", "gives NaN"])
def test_one_bad_request_harms_no_other(text_model, fault):
    expected = text_model.generate([1, 2, 3], max_tokens=5)

    def spoil(module, args, rows):
        if fault == "raises" and (args[0] == 287).any():
            raise RuntimeError("no")
        return rows.masked_fill(args[0][:, None] == 287, math.nan)

    text_model.get_input_embeddings().register_forward_hook(spoil)
    first, bad, last = (submit(text_model, [1, token, 3], max_tokens=5) for token in (2, 287, 2))
    drain(text_model)
    assert [type(event) for event in bad.events] == [RuntimeError if fault == "raises" else zoo.NumericalError]
    assert first.events[-1][1].reply == last.events[-1][1].reply == expected
    assert_nothing_held(text_model)


def test_a_failure_in_reading_one_reply_harms_no_other_in_its_step(text_model):
    first, bad, last = (submit(text_model, [1, 2, 3], max_tokens=5) for _ in range(3))
    bad.requests[0].writer.add = lambda chosen: 1 / 0
    drain(text_model)
    assert [type(event) for event in bad.events] == [ZeroDivisionError]
    assert first.events[-1][1].reply == last.events[-1][1].reply == text_model.generate([1, 2, 3], max_tokens=5)
    assert_nothing_held(text_model)


def test_an_interrupt_frees_everything_and_a_hook_cannot_generate(text_model):
    def interrupt(*_):
        raise KeyboardInterrupt

    for hook, error in ((interrupt, KeyboardInterrupt), (lambda *_: text_model.generate("Hi"), zoo.InputError)):
        with text_model.layers[1].register_forward_hook(hook), pytest.raises(error):
            text_model.generate("Hi")
        assert_nothing_held(text_model)
    with torch.inference_mode():
        first = text_model.generate("Hi", max_tokens=3)
    assert text_model.generate("Hi", max_tokens=3) == first

"""The engine with no driver and no threads, one step at a time; and which network it runs."""

import copy

import pytest
import torch

import zoo
from tests.adapters import shake
from tests.generation.test_scheduler import job_for
from tests.tiny import assert_equal, random_ids
from zoo.engine.scheduler import plan
from zoo.engine.step import commit, run

GREEDY = {"max_tokens": 3, "ignore_eos": True}


def test_plan_run_and_commit_take_two_requests_to_their_replies(text_model):
    prompts = random_ids(5).tolist(), random_ids(12, seed=1).tolist()
    short, long = waiting = [job_for(text_model, prompt, **GREEDY).requests[0] for prompt in prompts]
    engine, planned, replies = text_model._driver.engine, [], {}
    while waiting:
        step = plan(engine, waiting, token_budget=8, preemptible=waiting)
        planned.append(step.token_counts)
        before = [(request.cached_length, len(request.tokens)) for request in waiting]
        output = run(engine, step)
        assert [(request.cached_length, len(request.tokens)) for request in waiting] == before
        for request, pieces in commit(engine, step, output):
            if pieces and pieces[-1].reply:
                replies[request] = pieces[-1].reply
                waiting.remove(request)
    assert planned == [{short: 5, long: 3}, {short: 1, long: 8}, {short: 1, long: 1}, {long: 1}, {long: 1}]
    assert engine.pool.pages.in_use == 0
    assert [replies[short], replies[long]] == text_model.generate_batch(prompts, **GREEDY)


def test_a_plan_names_the_request_that_can_never_have_room(checkpoint):
    model = zoo.load(checkpoint("qwen3"), cache_memory="50kB")
    requests = job_for(model, random_ids(40), **GREEDY).requests
    model(random_ids(1, 40), cache=(held := model.new_cache()))
    step = plan(model._driver.engine, requests, 100, requests)
    assert (step.token_counts, held.lengths) == ({}, [40])
    assert isinstance(step.failures[requests[0]], zoo.CacheFullError)


def test_every_call_goes_through_a_replaced_network(checkpoint, text_model, tmp_path):
    other, ids = zoo.load(checkpoint("qwen3_5_text"), device="cpu"), random_ids(1, 20)
    assert text_model.generate(ids[0], **GREEDY) != other.generate(ids[0], **GREEDY)
    text_model.add_lora()
    text_model.network = other.network
    assert text_model.generate(ids[0], **GREEDY) == other.generate(ids[0], **GREEDY)
    assert_equal(text_model(ids, cache=text_model.new_cache()).logits, other(ids).logits)
    text_model.save(tmp_path / "saved")
    assert_equal(zoo.load(tmp_path / "saved", device="cpu")(ids).logits, other(ids).logits)

    shake(other.add_lora())
    with pytest.raises(zoo.InputError, match="another model's adapter"):
        text_model.save(tmp_path / "saved")


def test_a_copied_block_finds_its_cache_and_a_compiled_network_is_still_saved(text_model, tmp_path):
    expected = text_model.generate("Hi", **GREEDY)
    text_model.layers[1] = copy.deepcopy(text_model.layers[1])
    text_model.network = torch.compile(text_model.network, disable=False, backend="eager")
    with torch.compiler.set_stance("force_eager"):
        assert text_model.generate("Hi", **GREEDY) == expected
    text_model.save(tmp_path)
    assert zoo.load(tmp_path, device="cpu").generate("Hi", **GREEDY) == expected

import copy
import math
import random

import pytest
import torch

import zoo
from tests.tiny import FAMILIES, assert_equal, random_ids
from zoo.models.layers.state import PAGE_SIZE


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("length", [PAGE_SIZE - 1, PAGE_SIZE, PAGE_SIZE + 1])
@pytest.mark.slow_interpreted
@pytest.mark.sampled_interpreted("family")
def test_forks_at_the_edge_of_a_page_diverge_without_harm(load, oracle, family, length):
    model, prefix, endings = load(family), random_ids(1, length), random_ids(3, 1, 3, seed=1)
    trunk = model.new_cache()
    model(prefix, cache=trunk)
    caches = [trunk, trunk.fork(), copy.deepcopy(trunk)]
    for cache, ending in zip(caches, endings, strict=True):
        model(ending[:, :2], cache=cache)
    for cache, ending in zip(caches, endings, strict=True):
        assert_equal(
            model(ending[:, 2:], cache=cache).logits, oracle(family)(torch.cat([prefix, ending], 1)).logits[:, -1:]
        )


@pytest.mark.parametrize("family", FAMILIES)
def test_random_forks_extensions_and_drops_stay_right_and_leak_nothing(checkpoint, family):
    model, rng = zoo.load(checkpoint(family), device="cpu"), random.Random(0)
    live = [(model.new_cache(), random_ids(2, 0))]
    for seed in range(80):
        index, action = rng.randrange(len(live)), rng.random()
        if action < 0.25:
            live.append((live[index][0].fork(), live[index][1]))
        elif action < 0.45 and len(live) > 1:
            del live[index]
        else:
            new = random_ids(2, rng.choice([1, 1, 2, 15, 17]), seed=seed)
            live[index] = live[index][0], torch.cat([live[index][1], new], dim=1)
            assert_equal(model(new, cache=live[index][0]).logits, model(live[index][1]).logits[:, -new.shape[1] :])
    live.clear()
    assert model._driver.engine.pool.pages.in_use == model._driver.engine.pool.states.in_use == 0


def test_a_fork_shares_its_pages(text_model):
    cache = text_model.new_cache()
    text_model(random_ids(1, 4 * PAGE_SIZE), cache=cache)
    forks = [cache.fork() for _ in range(10)]
    assert (text_model._driver.engine.pool.pages.in_use, forks[9].lengths) == (4, [4 * PAGE_SIZE])


@pytest.mark.parametrize("family", FAMILIES)
def test_memory_freed_full_of_nan_is_safe_to_reuse(load, oracle, family):
    model, ids = load(family), random_ids(1, 4)
    model(inputs_embeds=torch.full((1, 40, 48), math.nan), cache=model.new_cache())
    cache = model.new_cache()
    assert_equal(
        torch.cat([model(part, cache=cache).logits for part in ids.split(3, 1)], 1), oracle(family)(ids).logits
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_a_pass_that_fails_leaves_the_cache_as_it_was(checkpoint, family):
    model, ids = zoo.load(checkpoint(family), device="cpu"), random_ids(1, 12)
    cache = model.new_cache()
    model(ids[:, :9], cache=cache)
    with model.layers[-1].register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        model(random_ids(1, 30, seed=1), cache=cache)
    assert cache.lengths == [9]
    assert_equal(model(ids[:, 9:], cache=cache).logits, model(ids).logits[:, 9:])


def test_cache_memory_is_a_limit_and_what_is_dropped_is_reused(checkpoint):
    token_bytes = 2 * 3 * 2 * 16 * 4
    model = zoo.load(checkpoint("qwen3"), device="cpu", cache_memory=48 * token_bytes)
    cache = model.new_cache()
    model(random_ids(1, 48), cache=cache)
    with pytest.raises(zoo.CacheFullError, match=r"64 tokens need 49\.2 kB"):
        model(random_ids(1, 1), cache=cache)
    del cache
    assert len(model.generate(random_ids(40), max_tokens=8, ignore_eos=True).tokens) == 8


def test_a_16_bit_cache_is_close(checkpoint, backend, device, text_model):
    model = zoo.load(checkpoint("qwen3"), kernels=backend, device=device, dtype="fp32", cache_dtype="fp16")
    cache, ids = model.new_cache(), random_ids(1, 9)
    logits = torch.cat([model(part, cache=cache).logits for part in ids.split(8, 1)], 1).cpu()
    assert_equal(logits, text_model(ids).logits, tolerance=5e-3)
    assert (logits - text_model(ids).logits).abs().max() > 1e-4


def test_a_cache_goes_on_outside_inference_mode(checkpoint):
    model, ids = zoo.load(checkpoint("qwen3"), kernels="reference", device="cpu"), random_ids(1, 5)
    cache = model.new_cache()
    with torch.inference_mode():
        model(ids[:, :4], cache=cache)
    assert_equal(model(ids[:, 4:], cache=cache).logits, model(ids).logits[:, 4:])


def test_a_cache_is_refused_where_it_does_not_belong(text_model, vision_model):
    cache = text_model.new_cache()
    text_model(random_ids(2, 3), cache=cache)
    with pytest.raises(zoo.InputError, match="holds 2 rows and the input has 1"):
        text_model(random_ids(1, 3), cache=cache)
    with pytest.raises(zoo.InputError, match="another model's"):
        vision_model(random_ids(2, 3), cache=cache)
    with pytest.raises(zoo.InputError, match="gradients cannot flow"):
        text_model.requires_grad_()(random_ids(2, 3), cache=cache)
    with pytest.raises(zoo.InputError, match="before the model was moved"):
        text_model.requires_grad_(False).half()(random_ids(2, 3), cache=cache)


def test_a_hybrid_keeps_states_and_pages_within_cache_memory(checkpoint):
    state_bytes = 2 * 4 * (3 * 80 + 2 * 16 * 24)
    model = zoo.load(checkpoint("qwen3_5"), device="cpu", cache_memory=16 * state_bytes)
    prompts = [random_ids(5 + i, seed=i).tolist() for i in range(5)]
    unlimited = zoo.load(checkpoint("qwen3_5"), device="cpu").generate_batch(prompts, max_tokens=4)
    assert model.generate_batch(prompts, max_tokens=4) == unlimited
    pool = model._driver.engine.pool
    assert sum(tensor.nbytes for tensor in (*pool.pages.tensors, *pool.states.tensors)) <= 16 * state_bytes
    refused, held = model.new_cache(), model.new_cache()
    with pytest.raises(zoo.CacheFullError, match=r"5 recurrent states.*cache_memory of 161\.3 kB"):
        model(random_ids(5, 3), cache=refused)
    assert pool.states.in_use == pool.pages.in_use == 0
    model(random_ids(1, 3), cache=held)
    assert model.generate_batch(prompts, max_tokens=4) == unlimited


def test_the_recurrent_state_of_a_16_bit_model_is_fp32(checkpoint):
    model = zoo.load(checkpoint("qwen3_5"), device="cpu").bfloat16()
    model.generate([1, 2, 3], max_tokens=2)
    pool = model._driver.engine.pool
    assert {tensor.dtype for tensor in pool.pages.tensors} == {torch.bfloat16}
    assert {tensor.dtype for tensor in pool.states.tensors} == {torch.float32}

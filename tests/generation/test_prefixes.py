import pytest
import torch
from PIL import Image

import zoo
from tests import tiny
from tests.adapters import shake
from tests.tiny import FAMILIES, VISION_FAMILIES, random_ids, turn

OPTIONS = {"max_tokens": 6, "ignore_eos": True, "logprobs": True}
PROMPT = random_ids(50).tolist()


def assert_as_cold(model, prompt, **options):
    """Returns the tokens that were reused, and leaves only this prompt remembered."""
    warm = model.generate(prompt, **OPTIONS, **options)
    model.clear_prefix_cache()
    cold = model.generate(prompt, **OPTIONS, **options)
    assert (warm, cold.cached_tokens) == (cold, 0)
    assert warm.logprobs == pytest.approx(cold.logprobs, abs=1e-4)
    return warm.cached_tokens


@pytest.mark.parametrize("family", FAMILIES)
def test_a_repeated_or_continued_prompt_is_not_read_again(checkpoint, family):
    model = zoo.load(checkpoint(family))
    first = model.generate(PROMPT, **OPTIONS)
    assert assert_as_cold(model, PROMPT) == 49
    assert assert_as_cold(model, [*PROMPT, *(token % 256 for token in first.tokens), 7]) >= 49


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5_moe"])
def test_turn_two_reaches_the_last_shared_message_though_the_thinking_is_gone(checkpoint, family):
    model, talk = zoo.load(checkpoint(family)), [turn(tiny.picture(16, 16), "A question of some length?")]
    model.generate(talk, thinking=True, **OPTIONS)
    shared = model.processor([talk], add_generation_prompt=False)["input_ids"].shape[1]
    talk += {"role": "assistant", "content": "Yes."}, turn("And?")
    assert assert_as_cold(model, talk, thinking=True) > shared


def test_a_hybrid_learns_where_prompts_part(checkpoint):
    model = zoo.load(checkpoint("qwen3_5"))
    assert [model.generate(PROMPT + [token] * 9, **OPTIONS).cached_tokens for token in (1, 2)] == [0, 0]
    assert assert_as_cold(model, PROMPT + [3] * 9) == 50


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_pixels_are_part_of_the_key_and_a_known_picture_is_not_looked_at(checkpoint, family, monkeypatch):
    model, looks = zoo.load(checkpoint(family)), []
    red, blue = ([turn("Before the picture.", Image.new("RGB", (24, 16), name), "Colour?")] for name in ("red", "blue"))
    before = model.processor([red])["mm_token_type_ids"][0].argmax()
    model.generate(red, **OPTIONS)
    assert assert_as_cold(model, blue) <= before
    monkeypatch.setattr(model._reader.pictures, "patches", looks.append)
    assert model.generate(blue, **OPTIONS).cached_tokens > before
    assert not looks


def in_place(name):
    return lambda model: model.network.get_parameter(name)[1, 1].add_(9)


def train(model):
    model.requires_grad_()(random_ids(1, 5), labels=random_ids(1, 5)).loss.backward()
    torch.optim.AdamW(model.parameters(), 0.1, fused=True).step()


CHANGES = {
    "one value": in_place("model.language_model.layers.0.mlp.gate.weight"),
    "the tower": in_place("model.visual.merger.linear_fc1.weight"),
    "through data": lambda model: model.layers[0].input_layernorm.weight.data.mul_(2),
    "an optimiser": train,
    "a state dict": lambda model: model.load_state_dict({name: x / 2 for name, x in model.state_dict().items()}),
    "an adapter": lambda model: shake(model.add_lora()),
    "a hook": lambda model: model.layers[0].register_forward_hook(lambda block, args, hidden: -hidden),
    "a hook on the tower": lambda model: model.network.tower.register_forward_hook(lambda *_: None),
    "the dtype": lambda model: model.to(torch.bfloat16),
}


@pytest.mark.parametrize("change", CHANGES)
def test_nothing_is_reused_after_a_change(checkpoint, change):
    model = zoo.load(checkpoint("qwen3_vl_moe"))
    model.generate(PROMPT, **OPTIONS)
    CHANGES[change](model)
    assert assert_as_cold(model, PROMPT) == 0


def test_nothing_is_kept_from_a_disabled_adapter_a_hook_or_a_change_in_midstream(text_model):
    shake(text_model.add_lora())
    for scope in (text_model.disable_adapter, lambda: text_model.layers[0].register_forward_hook(lambda *_: None)):
        with scope():
            text_model.generate(PROMPT, **OPTIONS)
        assert assert_as_cold(text_model, PROMPT) == 0
    text_model.clear_prefix_cache()
    for index, _ in enumerate(text_model.stream(PROMPT, **OPTIONS)):
        if index == 2:
            shake(text_model)
    assert assert_as_cold(text_model, PROMPT) == 0


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
def test_memory_is_bounded_and_yields_to_a_users_cache(checkpoint, family):
    model = zoo.load(checkpoint(family), prefix_memory="150kB", cache_memory="400kB")
    pool = model._driver.engine.pool
    for seed in range(12):
        model.generate(random_ids(50, seed=seed), **OPTIONS)
        assert 0 < sum(store.in_use * store.row_bytes for store in (pool.pages, pool.states)) <= 150_000
    assert model.generate(random_ids(50, seed=11), **OPTIONS).cached_tokens == 49
    model(random_ids(1, int(pool.max_tokens)), cache=model.new_cache())
    off = zoo.load(checkpoint(family), prefix_memory=0)
    assert [off.generate(PROMPT, **OPTIONS).cached_tokens for _ in range(2)] == [0, 0]


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
def test_a_prompt_past_the_limit_is_kept_in_part_or_leaves_the_others_alone(checkpoint, family):
    pool, long = zoo.load(checkpoint(family))._driver.engine.pool, random_ids(400, seed=1).tolist()
    model = zoo.load(checkpoint(family), prefix_memory=20 * pool.pages.row_bytes + 3 * pool.states.row_bytes // 2)
    if pool.states.tensors:
        model.generate(PROMPT, max_tokens=1)
        kept = model.generate([*PROMPT, 1], max_tokens=1).cached_tokens
    model.generate(long, **OPTIONS)
    if pool.states.tensors:
        assert kept == 50
        assert assert_as_cold(model, [*PROMPT, 1, 2]) == 51
    else:
        assert assert_as_cold(model, long) == 320

"""Each key of generation_config.json is applied as transformers applies it, or named in a warning."""

import json
import warnings

import pytest
import torch
import transformers

import zoo
from tests.tiny import TOKENS, load_oracle, saying
from zoo.sampling.settings import GenerationConfig

PROMPT = [5, 6, 7, 8] * 3
FILE = "generation_config.json"


@pytest.mark.parametrize(
    "settings_for",
    [
        lambda usual: {"suppress_tokens": [usual[0], usual[2], 10**6]},
        lambda usual: {"begin_suppress_tokens": usual[:3]},
        lambda usual: {"bad_words_ids": [usual[2:4], [PROMPT[-1], usual[0]], [usual[5]]]},
        lambda usual: {"no_repeat_ngram_size": 1},
        lambda usual: {"no_repeat_ngram_size": 2},
        lambda usual: {"eos_token_id": usual[1], "min_new_tokens": 2},
        lambda usual: {"eos_token_id": usual[1], "min_length": len(PROMPT) + 2},
        lambda usual: {"max_new_tokens": 3},
        lambda usual: {"max_new_tokens": None, "max_length": len(PROMPT) + 3},
    ],
)
def test_replies_are_those_of_transformers(copy_of, settings_for):
    def theirs():
        extra = [lambda ids, scores: scores - 1e9 * (torch.arange(288) >= TOKENS)]  # zoo never chooses these.
        return load_oracle(copy.folder).generate(torch.tensor([PROMPT]), logits_processor=extra)[0, 12:].tolist()

    copy = copy_of("qwen3").edit(FILE, max_new_tokens=60)
    usual = zoo.load(copy).generate(PROMPT).tokens
    model = zoo.load(copy.edit(FILE, **settings_for(usual)))
    assert model.generate(PROMPT).tokens == model.generate(PROMPT, speculate="ngram").tokens == theirs() != usual


def test_bans_see_the_drafts_before_them(copy_of):
    model = zoo.load(copy_of("qwen3").edit(FILE, no_repeat_ngram_size=14, max_new_tokens=30))
    model.network.lm_head.register_forward_hook(lambda _, args, logits: logits + 99 * (torch.arange(288) == 5))
    drafted = model.generate([5] * 8, speculate="ngram")
    assert drafted.accepted_tokens
    assert drafted == model.generate([5] * 8)
    assert drafted.tokens[5] == 5 != drafted.tokens[6]


def test_a_ban_gives_way_to_a_schema_that_allows_nothing_else(copy_of):
    model = zoo.load(copy_of("qwen3").edit(FILE, min_new_tokens=50, no_repeat_ngram_size=1))
    assert model.generate("Hi", json_schema={"const": "aaa"}).text == '"aaa"'


def test_the_callers_limit_and_stop_strings_beat_the_checkpoints(copy_of):
    copy = copy_of("qwen3").edit(FILE, max_new_tokens=6.0, stop_strings="END")
    for options, text in [({}, "a "), ({"stop": []}, "a END "), ({"stop": "c", "max_tokens": 20}, "a END b")]:
        assert saying(zoo.load(copy), "a END bc").generate("Hi", **options).text == text


def test_whole_floats_are_read_as_integers(copy_of):
    model = zoo.load(copy_of("qwen3").edit(FILE, do_sample=True, top_k=20.0))
    assert model.generate("Hi", max_tokens=5.0, seed=3.0, logprobs=2.0) == model.generate(
        "Hi", max_tokens=5, seed=3, top_k=20
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"num_beams": 4}, {"length_penalty": 2.0, "num_beams": 2}, {"typical_p": 0.5, "do_sample": True},
        {"sequence_bias": [[[5], -1.0]]}, {"forced_eos_token_id": 0}, {"penalty_alpha": 0.6},
        {"temprature": 0.5}, {"stop_strings": ["with no tokenizer"]},
    ],
    ids=str,
)  # fmt: skip
def test_a_key_that_is_not_applied_is_named(tmp_path, settings):
    (tmp_path / FILE).write_text(json.dumps(settings))
    with pytest.warns(UserWarning, match=f"{FILE} sets .*{next(iter(settings))}="):
        GenerationConfig.read(tmp_path)


def test_values_that_change_nothing_are_quiet(tmp_path, metadata):
    every_default = (
        transformers.GenerationConfig().to_dict() | transformers.GenerationConfig._get_default_generation_params()
    )
    harmless = {"typical_p": 0.5, "length_penalty": 2, "cache_implementation": "static", "frequency_penalty": 0.0}
    (tmp_path / FILE).write_text(json.dumps(every_default | harmless))
    with warnings.catch_warnings(action="error"):
        defaults = GenerationConfig.read(tmp_path)
        GenerationConfig.read(metadata("Qwen3-VL-4B-Instruct"))
    assert defaults == GenerationConfig(defaults.sampling)


def test_a_max_length_that_the_prompt_has_passed_is_named(copy_of):
    model = zoo.load(copy_of("qwen3").edit(FILE, max_length=5))
    with pytest.warns(UserWarning, match="max_length of 5"):
        assert saying(model, "ab<|im_end|>").generate(PROMPT).text == "ab"


@pytest.mark.parametrize(
    "settings", [{"max_new_tokens": 0}, {"stop_strings": [1]}, {"bad_words_ids": [1]}, {"suppress_tokens": ["a"]}]
)
def test_a_malformed_value_is_named_and_the_model_still_loads(tmp_path, settings):
    (tmp_path / FILE).write_text(json.dumps(settings))
    with pytest.warns(UserWarning, match=next(iter(settings))):
        assert GenerationConfig.read(tmp_path) == GenerationConfig()


def test_without_the_file_the_keys_come_from_the_models_config(copy_of):
    copy = copy_of("qwen3").edit(do_sample=True, temperature=0.5)
    assert GenerationConfig.read(copy.folder).sampling.temperature == 0
    (copy.folder / FILE).unlink()
    assert (
        GenerationConfig.read(copy.folder).sampling.temperature
        == load_oracle(copy.folder).generation_config.temperature
        == 0.5
    )

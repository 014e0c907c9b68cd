import collections
import math

import numpy as np
import pytest
import torch
import transformers

import zoo
from zoo.kernels.fusions.sampling import NOT_FINITE
from zoo.sampling.options import parse_options
from zoo.sampling.sample import SamplerInput, SamplerMode, sample
from zoo.sampling.sampler import Sampler
from zoo.sampling.settings import GenerationConfig, SamplingParams

LOGITS = torch.tensor([0.5, 2.0, -1.0, 1.5, 0.0, 1.0, -0.5, -math.inf])


def sample_each(logits, choices):
    size = logits.shape[1]
    numbers = torch.tensor([choice.numbers(size) for choice in choices], dtype=torch.float64)
    mode = SamplerMode.of(choices, size)
    marks = torch.from_numpy(np.stack([choice.marks for choice in choices])) if mode.marked else None
    return sample(logits.expand(len(choices), -1), numbers, marks, mode)[0].tolist()


def test_a_rows_token_does_not_depend_on_what_its_neighbours_need():
    logits = (torch.randn(1, 500) * 2).round() / 2  # With many ties.
    neighbours = [SamplingParams(), SamplingParams(temperature=1, top_k=5), SamplingParams(temperature=1, top_p=0.5)]
    for settings in (
        SamplingParams(),
        SamplingParams(temperature=1),
        SamplingParams(temperature=0.7, top_k=40, top_p=0.9, min_p=0.01),
    ):
        inputs = [SamplerInput(settings, roll / 200) for roll in range(1, 201)]
        for other in neighbours:
            assert sample_each(logits, [*inputs, SamplerInput(other)])[:-1] == sample_each(logits, inputs)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 3},
        {"top_p": 0.7},
        {"min_p": 0.3},
        {"temperature": 2.0, "top_k": 5, "top_p": 0.8, "min_p": 0.5},
    ],
    ids=str,
)
def test_draws_follow_the_distribution_that_transformers_filters_give(settings):
    sampling = SamplingParams(**{"temperature": 1.0, "seed": 0} | settings)
    scores = LOGITS[None] / sampling.temperature
    filters = [transformers.TopKLogitsWarper(sampling.top_k or 8), transformers.TopPLogitsWarper(sampling.top_p)]
    for warp in [*filters, transformers.MinPLogitsWarper(sampling.min_p)]:
        scores = warp(None, scores)
    draws = 3000
    counts = collections.Counter(
        sample_each(LOGITS[None], Sampler(sampling, [], 8, None).sampler_inputs([0] * (draws - 1)))
    )
    for token, p in enumerate(scores[0].softmax(0).tolist()):
        assert abs(counts[token] - draws * p) <= 4 * math.sqrt(draws * p * (1 - p))


def chosen(count, prompt, logits=LOGITS, **settings):
    sampler, tokens = Sampler(SamplingParams(**settings), prompt, len(logits), None), []
    for _ in range(count):
        tokens += sample_each(logits[None], sampler.sampler_inputs([]))
        sampler.accept(tokens[-1])
    return tokens


def test_the_presence_penalty_counts_generated_tokens_only_and_each_once():
    assert chosen(5, [1, 3], presence_penalty=1.2) == [1, 3, 5, 1, 1]


def test_the_repetition_penalty_counts_the_prompt_too_and_lowers_negative_logits():
    assert chosen(3, [1], repetition_penalty=3) == [3, 5, 1]
    assert chosen(1, [0], torch.tensor([-1.0, -1.5]), repetition_penalty=2) == [1]


def test_a_tiny_temperature_is_greedy():
    assert chosen(9, [], LOGITS * 1e4, temperature=1e-300) == [1] * 9


@pytest.mark.parametrize("settings", [{}, {"temperature": 1, "top_k": 2, "top_p": 0.5, "presence_penalty": 1}])
@pytest.mark.parametrize("bad", [[0, math.nan, 1], [0, math.inf, 1], [-math.inf] * 3])
def test_logits_that_are_not_finite_give_no_token(settings, bad):
    assert chosen(1, [], torch.tensor(bad), **settings) == [NOT_FINITE]


def test_unset_options_come_from_the_checkpoint_and_zero_beats_it(copy_of):
    copy = copy_of("qwen3").edit("generation_config.json", do_sample=True, temperature=0.6, top_k=20)
    defaults = GenerationConfig.read(copy.folder).sampling
    assert parse_options({"top_p": 0.5, "top_k": None}, defaults)[0] == SamplingParams(
        temperature=0.6, top_k=20, top_p=0.5
    )
    assert parse_options({"temperature": 0, "top_k": 0}, defaults)[0] == SamplingParams()
    assert GenerationConfig.read(copy.edit("generation_config.json", do_sample=False).folder).sampling.temperature == 0
    assert parse_options({"top_p": 0.5}, SamplingParams())[0].temperature == 1
    with pytest.raises(zoo.CheckpointError, match=r"generation_config\.json, top_p must be"):
        zoo.load(copy.edit("generation_config.json", top_p=7))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_tokens", 0), ("max_tokens", 2.5), ("max_tokens", True), ("temperature", -1), ("temperature", math.nan),
        ("temperature", "hot"), ("top_k", -2), ("top_p", -0.1), ("top_p", 1.1), ("min_p", 2), ("presence_penalty", 3),
        ("repetition_penalty", 0), ("seed", "x"), ("stop", ""), ("stop", [1]), ("ignore_eos", "no"), ("thinking", "no"),
    ],
)  # fmt: skip
def test_an_option_out_of_range_is_named(name, value):
    with pytest.raises(zoo.InputError, match=f"{name} must be"):
        parse_options({name: value}, SamplingParams())


@pytest.mark.parametrize(
    ("name", "message"), [("max_new_tokens", "use max_tokens"), ("temprature", "did you mean temperature")]
)
def test_an_unknown_option_points_to_the_right_one(name, message):
    with pytest.raises(zoo.InputError, match=message):
        parse_options({name: 1}, SamplingParams())

"""A CPU's recorded decode step: one series of kernels, with sampling in it, and a shortlist for the head."""

import pytest
import torch

import zoo
from tests.kernels.test_packed import random_matrix
from zoo.engine import cheap_head
from zoo.kernels.cpu import glue
from zoo.kernels.format import FORMATS
from zoo.kernels.fusions import sampling, sampling_cpu
from zoo.kernels.fusions.shortlist_cpu import Shortlist

CONFIG = {
    "model_type": "qwen3", "vocab_size": 5000, "hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 1,
    "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64, "tie_word_embeddings": False,
    "initializer_range": 0.2, "max_position_embeddings": 1024,
}  # fmt: skip
GREEDY = {"max_tokens": 40, "temperature": 0, "ignore_eos": True}
SAMPLED = GREEDY | {"temperature": 2, "top_k": 20, "top_p": 0.95, "seed": 0}


@pytest.fixture
def early_shortlist(monkeypatch):
    monkeypatch.setattr(cheap_head, "SMALLEST_HEAD", 0)
    monkeypatch.setattr(cheap_head, "STEPS_BEFORE_COPYING", 2)


def shortlist_of(model):
    return model._driver.engine.runner.cheap_head._shortlist


@pytest.mark.parametrize(
    ("family", "options"),
    [("qwen3", {}), ("qwen3_5", {}), ("qwen3_5", {"dtype": torch.bfloat16}), ("qwen3_5_moe", {"quantize": "int4"})],
)
def test_a_step_replays_with_no_python_in_it(checkpoint, family, options):
    model = zoo.load(checkpoint(family), device="cpu", **options)
    model.generate([1, 2, 3], **SAMPLED | {"max_tokens": 3, "presence_penalty": 1})
    ((tape, _, _),) = model._driver.engine.runner.recordings._kept.values()
    assert [type(step).__name__ for step in tape.steps] == ["Series"]


@pytest.mark.parametrize("format", ["q4_k", "q6_k", "q4_1", "affine5", "int8", "int4"])
def test_a_recorded_embedding_has_the_bits_of_the_reference(format):
    table, ids = random_matrix(9, FORMATS[format].block[1] * 3, format=format), torch.tensor([8, 0, 3, 9, -1])
    rows = glue.embed(ids, table, torch.float32)
    assert torch.equal(rows[:3], table.dequantize()[ids[:3]])
    assert rows[3:].isnan().all()


@pytest.mark.parametrize("seed", range(24))
def test_sampling_chooses_as_its_definition_does_among_ties_infinities_and_penalties(seed):
    rows, size, generator = 16, [5, 64, 129, 300, 256, 2000][seed % 6], torch.Generator().manual_seed(seed)

    def any_of(*values):
        return torch.tensor(values, dtype=torch.float64)[torch.randint(len(values), (rows,), generator=generator)]

    logits = (torch.randn(rows, size, generator=generator) * 2).round(decimals=seed % 4) - 8 * (seed % 3)
    logits[torch.rand(rows, size, generator=generator) < any_of(0, 0.5, 0.97)[:, None]] = -torch.inf
    logits[0, seed % size] = [torch.nan, torch.inf][seed % 2]
    top_k = any_of(1, 2, 20, 64, size).clamp(max=size)
    top_p = torch.where((top_k == size) & (size > 64), 1, any_of(1e-30, 0.37, 0.93, 1))
    uniform = 1 - torch.rand(rows, generator=generator, dtype=torch.float64) * any_of(0, 1, 1, 1) - 1e-6
    settings = any_of(0, 0.3, 1, 1e30), top_k, top_p, any_of(0, 0.1), any_of(0, 1.5), any_of(1, 1.3), uniform
    marks = torch.randint(5, (rows, size), generator=generator).to(torch.uint8) if seed % 5 < 2 else None
    arguments = logits, torch.stack(settings, 1), marks, True, min(size, 64)
    assert sampling_cpu.choose_tokens(*arguments).tolist() == sampling.choose_tokens(*arguments).tolist()


HEADS = {
    "normal": lambda w: w,
    "outliers": lambda w: w**5,
    "a common row": lambda w: w + 30 * w[0],
    "nearly equal rows": lambda w: w[:1] + w * 1e-4,
    "few values": lambda w: w.sign(),
    "one peak in each row": lambda w: (w * 0 + 0.06).index_fill(1, torch.tensor([0]), 1) * w[:, :1],
}


@pytest.mark.parametrize("kind", HEADS)
@pytest.mark.parametrize("format", [None, "int8"])
@pytest.mark.parametrize("round_for_bits", [6, 8])
def test_the_shortlist_has_the_greatest_logits_bit_for_bit(kind, format, round_for_bits):
    plain = HEADS[kind](torch.randn(4500, 256)).bfloat16()
    head = zoo.kernels.quantize(plain, format) if format else plain
    x = torch.stack([torch.randn(256), torch.randn(256) ** 5, torch.ones(256), plain[7].float(), torch.zeros(256)])
    exact = torch.cat([zoo.kernels.project(row[None], [head], round_for_bits=round_for_bits)[0] for row in x])[:, :4400]
    shortlist = Shortlist(head, 4400, round_for_bits)
    assert (shortlist.estimate(x)[1] >= exact).all()
    numbers = torch.tensor([[1, 20, 1, 0, 0, 1, 1]] * len(x), dtype=torch.float64)
    for logits, count in ((shortlist.logits(x, None), 1), (shortlist.logits(x, numbers), 20)):
        wanted = exact >= exact.topk(count).values[:, -1:]
        assert torch.equal(logits[wanted], exact[wanted])
        assert kind != "normal" or logits[0].isfinite().float().mean() < (0.05 if count == 1 else 0.3)


@pytest.mark.parametrize("options", [{}, {"quantize": "int4"}, {"quantize": "int8"}, {"dtype": torch.bfloat16}])
def test_replies_are_the_same_with_the_shortlist(early_shortlist, options):
    model = zoo.from_config(CONFIG, device="cpu", prefix_memory=0, **options)
    for settings in (GREEDY, SAMPLED, GREEDY | {"speculate": "ngram"}):
        whole = model.generate([1, 2, 3] * 4, **settings, logprobs=True).tokens
        assert model.generate([1, 2, 3] * 4, **settings).tokens == whole
    assert shortlist_of(model) is not None


@pytest.mark.parametrize("through_data", [False, True])
def test_an_edit_of_one_row_of_the_head_is_noticed(early_shortlist, through_data):
    model = zoo.from_config(CONFIG, device="cpu", prefix_memory=0)
    before = model.generate([1, 2, 3], **GREEDY).tokens
    weight = model.network.lm_head.weight
    (weight.data if through_data else weight)[4321] = 2 * weight[before[5]]
    after = model.generate([1, 2, 3], **GREEDY).tokens
    assert 4321 in after[1:]
    assert after == model.generate([1, 2, 3], **GREEDY, logprobs=True).tokens


@pytest.mark.parametrize("place", ["head", "norm"])
def test_logits_that_are_not_finite_are_still_reported(early_shortlist, place):
    model = zoo.from_config(CONFIG, device="cpu", prefix_memory=0)
    head, x = model.network.lm_head.weight, torch.randn(1, 128)
    (head[4321] if place == "head" else x[0])[5] = torch.nan
    logits = Shortlist(head, 5000, 6).logits(x, None)
    assert sampling_cpu.choose_tokens(logits, None, None, False, 0).tolist() == [sampling.NOT_FINITE]


@pytest.mark.parametrize("why", ["hook", "penalty", "no top_k", "small head"])
def test_no_copy_is_made_where_it_would_not_serve(early_shortlist, monkeypatch, why):
    model = zoo.from_config(CONFIG, device="cpu")
    if why == "hook":
        model.network.lm_head.register_forward_hook(lambda *arguments: None)
    if why == "small head":
        monkeypatch.setattr(cheap_head, "SMALLEST_HEAD", 16 << 20)
    changes = {"penalty": {"presence_penalty": 1}, "no top_k": {"top_k": 0}}
    model.generate([1, 2, 3], **SAMPLED | {"max_tokens": 6} | changes.get(why, {}))
    assert shortlist_of(model) is None


def test_with_rounded_inputs_a_reply_has_the_same_bits_in_a_batch_and_with_drafts():
    model = zoo.from_config(CONFIG, device="cpu", quantize="int4_plain", quantize_activations=True, prefix_memory=0)
    prompts, settings = [[1, 2, 3] * count for count in (60, 1, 4)], GREEDY | {"logprobs": True}
    alone = [model.generate(prompt, **settings).logprobs for prompt in prompts]
    assert [reply.logprobs for reply in model.generate_batch(prompts, **settings)] == alone
    drafted = model.generate(prompts[0], **settings, speculate="ngram")
    assert drafted.drafted_tokens and drafted.logprobs == alone[0]


def test_the_head_is_compared_once_for_a_call_whose_prompts_wait_for_room(early_shortlist, monkeypatch):
    model, calls = zoo.from_config(CONFIG, device="cpu", cache_memory="100KB"), []
    model.generate([1, 2, 3], **GREEDY)
    monkeypatch.setattr(Shortlist, "is_current", lambda shortlist: calls.append(shortlist) or True)
    model.generate_batch([[index] * 70 for index in range(6)], **GREEDY)
    assert calls == [shortlist_of(model)]


def test_logits_that_are_patched_after_the_copy_was_made_are_used(early_shortlist):
    model = zoo.from_config(CONFIG, device="cpu")
    model.generate([1, 2, 3], **GREEDY)
    model.network.logits = lambda hidden: torch.zeros(len(hidden), 5000).index_fill(1, torch.tensor([7]), 99).double()
    assert set(model.generate([1, 2, 3], **SAMPLED).tokens) == {7}

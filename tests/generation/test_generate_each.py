import itertools

import pytest

import zoo
from tests import tiny
from tests.tiny import assert_nothing_held


def test_each_prompt_gets_its_own_options_and_its_own_error(vision_model):
    picture = tiny.picture(16, 24)
    requests = [
        "One",
        {"prompt": "Two", "max_tokens": 3},
        {"prompt": "Three", "temperature": -1},
        {"prompt": "Four", "images": [picture]},
        {"messages": [tiny.turn("x" * 2000)]},
        {"max_tokens": 1},
        [1, 2, 3],
    ]
    outcomes = dict(vision_model.generate_each(requests, max_tokens=8))
    assert outcomes[0] == vision_model.generate("One", max_tokens=8)
    assert outcomes[1] == vision_model.generate("Two", max_tokens=3)
    assert outcomes[3] == vision_model.generate("Four", images=[picture], max_tokens=8)
    assert outcomes[6] == vision_model.generate([1, 2, 3], max_tokens=8)
    for index, word in ((2, "temperature"), (4, "context"), (5, '"prompt"')):
        assert isinstance(outcomes[index], zoo.InputError)
        assert word in str(outcomes[index])
    assert_nothing_held(vision_model)


def test_prompts_are_read_as_their_turn_comes_and_run_together(checkpoint):
    model, taken, rows = zoo.load(checkpoint("qwen3"), device="cpu", max_num_seqs=5), itertools.count(), []
    model.network.lm_head.register_forward_hook(lambda module, args, logits: rows.append(len(logits)))
    outcomes = model.generate_each((f"Prompt {next(taken)}" for _ in itertools.count()), max_tokens=4, ignore_eos=True)
    assert next(taken) == 0
    assert len(list(itertools.islice(outcomes, 12))) == 12
    assert next(taken) <= 1 + 12 + 5
    assert max(rows) == 5
    outcomes.close()
    assert_nothing_held(model)


def test_more_than_32_requests_can_run_at_a_time(checkpoint, text_model):
    model, rows = zoo.load(checkpoint("qwen3"), device="cpu", max_num_seqs=70), []
    prompts, options = [[index, 1] for index in range(80)], {"max_tokens": 5, "ignore_eos": True}
    assert model.generate_batch(prompts, **options) == text_model.generate_batch(prompts, **options)
    model.network.lm_head.register_forward_hook(lambda module, args, logits: rows.append(len(logits)))
    model.generate_batch(prompts, **options)
    assert max(rows) == 70


def test_a_step_that_fails_costs_only_the_prompt_that_causes_it(text_model):
    def refuse_nines(module, args):
        if (args[0] == 9).sum() >= 3:
            raise ValueError("nines")

    text_model.network.decoder.embed_tokens.register_forward_pre_hook(refuse_nines)
    outcomes = dict(text_model.generate_each([[1, 2], [9, 9, 9], [3, 4]], max_tokens=2))
    assert [type(outcomes[index]) for index in range(3)] == [zoo.Reply, ValueError, zoo.Reply]


def test_what_is_wrong_with_the_call_itself_raises_at_once(text_model):
    with pytest.raises(zoo.InputError, match="max_tokens"):
        text_model.generate_each(["Hi"], max_new_tokens=3)
    with pytest.raises(zoo.InputError, match="use generate"):
        text_model.generate_each("Hi")

"""What a call holds and computes is in proportion to the requests that run, and to what differs among them."""

import math
import weakref

import pytest
import torch

import zoo
from tests.server import running
from tests.tiny import assert_nothing_held, picture, random_ids, turn
from zoo.engine import admission, model_runner
from zoo.engine.layout import PromptLayout
from zoo.inputs.pictures import PictureReader
from zoo.model import runtime
from zoo.sampling.sampler import Sampler


@pytest.fixture
def four_at_a_time(monkeypatch):
    monkeypatch.setattr(runtime, "ModelRunner", lambda *arguments: model_runner.ModelRunner(*arguments[:-1], 4))


def before_each_step(monkeypatch, note):
    run = model_runner.ModelRunner.run
    monkeypatch.setattr(
        model_runner.ModelRunner, "run", lambda stepper, rows, fixed: note(rows) or run(stepper, rows, fixed)
    )


@pytest.mark.parametrize("options", [{"repetition_penalty": 1.2}, {"json_schema": {"type": "boolean"}}])
def test_pictures_penalties_and_grammars_are_held_only_for_requests_that_run(
    vision_model, monkeypatch, four_at_a_time, options
):
    pixels, choosers, held, read = weakref.WeakValueDictionary(), weakref.WeakSet(), [], PictureReader.read

    def read_and_note(*args, **keywords):
        found = read(*args, **keywords)
        pixels[id(found.pixels)] = found.pixels
        held.append(len(pixels) - 1)  # One more may be in the middle of its check.
        return found

    def new_chooser(*args):
        choosers.add(chooser := Sampler(*args))
        return chooser

    monkeypatch.setattr(PictureReader, "read", read_and_note)
    monkeypatch.setattr(admission, "Sampler", new_chooser)
    before_each_step(monkeypatch, lambda rows: held.extend([len(pixels), len(choosers)]))
    prompts = [[turn(picture(8, 8, seed))] for seed in range(14)]
    assert len(vision_model.generate_batch(prompts, max_tokens=3, **options)) == 14
    assert max(held) in (4, 5)
    assert_nothing_held(vision_model)


def test_unseeded_prompts_draw_their_seeds_in_order_before_any_runs(text_model, four_at_a_time):
    prompts, options = list(random_ids(9, 5)), {"max_tokens": 4, "temperature": 1}
    torch.manual_seed(1)
    one_by_one = [text_model.generate(prompt, **options) for prompt in prompts]
    text_model.layers[0].register_forward_hook(lambda *_: torch.rand(1).zero_().item() or None)
    torch.manual_seed(1)
    assert text_model.generate_batch(prompts, **options) == one_by_one


@pytest.mark.parametrize(("bad", "error"), [("", zoo.InputError), ([1] * 100, zoo.CacheFullError)])
def test_a_bad_prompt_late_in_a_batch_is_named_before_any_work(checkpoint, monkeypatch, four_at_a_time, bad, error):
    before_each_step(monkeypatch, lambda rows: pytest.fail("a step ran"))
    with pytest.raises(error, match=r"^prompt 9: (the prompt|keys)"):
        zoo.load(checkpoint("qwen3"), cache_memory="40kB").generate_batch(["Hi"] * 9 + [bad])


def test_a_prompt_that_fails_while_it_runs_is_named(text_model, four_at_a_time):
    text_model.get_input_embeddings().register_forward_hook(
        lambda _, args, rows: rows.masked_fill(args[0][:, None] == 287, math.nan)
    )
    with pytest.raises(zoo.NumericalError, match=r"^prompt 6: the model's logits"):
        text_model.generate_batch([[1, 2]] * 6 + [[287], [1, 2]], max_tokens=2)
    assert_nothing_held(text_model)


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5"])
@pytest.mark.parametrize("prefix_memory", [None, 0])
def test_sixteen_choices_run_the_tower_once_and_share_the_prompt(checkpoint, monkeypatch, family, prefix_memory):
    model, looks, tokens_read = zoo.load(checkpoint(family), prefix_memory=prefix_memory), [], []
    encode, image = PromptLayout._encode, picture(64, 64)
    monkeypatch.setattr(PromptLayout, "_encode", lambda layout, index: looks.append(index) or encode(layout, index))
    before_each_step(monkeypatch, lambda rows: tokens_read.extend(len(row.ids) for row in rows))
    messages, options = running.asking(running.image_part(running.data_url(image))), {"max_tokens": 3, "temperature": 1}
    with running.thread(model) as url:
        answer = running.client(url).chat.completions.create(model="tiny", messages=messages, n=16, seed=0, **options)
    assert looks == [0]
    if prefix_memory is None:  # Each reads again no more than the assistant's opening.
        assert sum(tokens_read) <= answer.usage.prompt_tokens + 16 * (len("assistant\n") + 3)
    for choice in answer.choices[::5]:
        assert choice.message.content == model.generate(messages, seed=choice.index, **options).text


def test_questions_about_one_picture_share_its_features_and_let_go_of_them(vision_model, monkeypatch):
    features, held_while_decoding = [], []
    vision_model.network.tower.register_forward_hook(lambda _, args, out: features.append(weakref.ref(out)))
    before_each_step(monkeypatch, lambda rows: held_while_decoding.append(any(ref() is not None for ref in features)))
    prompts = [[turn(question, picture(16, 16, seed))] for question in "abc" for seed in (0, 1)]
    replies = vision_model.generate_batch(prompts, max_tokens=3, ignore_eos=True)
    assert (len(features), held_while_decoding) == (2, [True, False])  # The prompts, and then a burst.
    assert replies == [vision_model.generate(prompt, max_tokens=3, ignore_eos=True) for prompt in prompts]

import pytest
import torch
import transformers

from tests.tiny import ID, TOKENS, VISION_FAMILIES, assert_equal, picture, turn
from zoo.engine import limits

pytestmark = pytest.mark.parametrize("family", VISION_FAMILIES)

WIDE, TALL = picture(16, 40, seed=1), picture(27, 14, seed=2)  # 2 x 5 and 3 x 2 tokens
TWO_IMAGES = [turn("a", WIDE, "b", TALL, "c")]


def test_logits_and_layers_with_two_images_equal_transformers(load, oracle, family):
    model = load(family)
    inputs = model.processor(TWO_IMAGES)
    last = len(model.layers) - 1
    expected, out = oracle(family)(**inputs, output_hidden_states=True), model(**inputs, capture=range(last))
    assert_equal(out.logits, expected.logits)
    for layer in range(last):  # Before the deepstack addition, on both sides.
        assert_equal(out.captured[layer], expected.hidden_states[layer + 1])


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.sampled_interpreted("family")
def test_the_model_takes_what_transformers_processor_returns(load, oracle, checkpoint, family, side):
    processor = transformers.AutoProcessor.from_pretrained(checkpoint(family))
    chats = [TWO_IMAGES, [turn("no picture")], [turn(TALL, "and this?")]]
    texts = [
        processor.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True) for chat in chats
    ]
    inputs = processor(text=texts, images=[WIDE, TALL, TALL], padding=True, padding_side=side, return_tensors="pt")
    real = inputs["attention_mask"].bool()
    assert_equal(load(family)(**inputs).logits.cpu()[real], oracle(family)(**inputs).logits[real])


@pytest.mark.parametrize("size", [1, 5])
@pytest.mark.slow_interpreted
@pytest.mark.sampled_interpreted("family")
def test_chunks_that_cut_through_images_equal_one_pass(load, oracle, family, size):
    model = load(family)
    inputs = model.processor(TWO_IMAGES, add_generation_prompt=False)
    ids, grids = inputs["input_ids"], inputs["image_grid_thw"]
    firsts = (ids[0] == ID["<|vision_start|>"]).nonzero()[:, 0] + 1
    pixels = inputs["pixel_values"].split(grids.prod(1).tolist())
    cache, logits = model.new_cache(), []
    for start in range(0, ids.shape[1], size):
        images = {}
        for index, first in enumerate(firsts):  # An image goes with the chunk that holds its first token.
            if start <= first < start + size:
                images = {"pixel_values": pixels[index], "image_grid_thw": grids[index : index + 1]}
        logits.append(model(ids[:, start : start + size], cache=cache, **images).logits)
    assert_equal(torch.cat(logits, dim=1), oracle(family)(**inputs).logits)


@pytest.mark.slow_interpreted
def test_generation_prefilled_in_chunks_of_five_equals_transformers(load, oracle, monkeypatch, family):
    monkeypatch.setattr(limits, "PREFILL_CHUNK", {"cpu": 5, "gpu": 5})
    model, seen, sizes = load(family), [], []
    model.network.lm_head.register_forward_hook(lambda module, args, out: seen.append(out))
    model.layers[0].register_forward_hook(lambda module, args, out: sizes.append(len(out)))
    tokens = model.generate(TWO_IMAGES, max_tokens=3, ignore_eos=True).tokens
    theirs = oracle(family).generate(
        **model.processor(TWO_IMAGES), max_new_tokens=3, eos_token_id=[],
        pad_token_id=0,
        output_logits=True, return_dict_in_generate=True,
        suppress_tokens=list(range(TOKENS, model.config.vocab_size)),
    )  # fmt: skip
    assert max(sizes) == 5
    assert tokens == theirs.sequences[0, -3:].tolist()
    assert_equal(torch.cat(seen), torch.cat(theirs.logits))


@pytest.mark.slow_interpreted
def test_a_second_image_on_the_same_cache_equals_one_pass(load, oracle, family):
    model = load(family)
    first, second = model.processor([turn(WIDE, "a")]), model.processor([turn("b", TALL)])
    decoded = [{"input_ids": torch.tensor([[token]]), "mm_token_type_ids": torch.tensor([[0]])} for token in (5, 6, 7)]
    calls, cache = [first, *decoded, second], model.new_cache()
    logits = torch.cat([model(**call, cache=cache).logits for call in calls], dim=1)
    whole = {key: torch.cat([call[key] for call in calls], dim=1) for key in ("input_ids", "mm_token_type_ids")}
    whole |= {key: torch.cat([first[key], second[key]]) for key in ("pixel_values", "image_grid_thw")}
    assert_equal(logits, oracle(family)(**whole).logits)


@pytest.mark.parametrize("axes", [3, 4])
@pytest.mark.slow_interpreted
@pytest.mark.sampled_interpreted("family")
def test_transformers_position_ids_give_the_same_logits(load, oracle, family, axes):
    model = load(family)
    inputs = model.processor(TWO_IMAGES)
    positions, _ = oracle(family).model.get_rope_index(
        inputs["input_ids"], inputs["mm_token_type_ids"], inputs["image_grid_thw"]
    )
    positions = positions * 2  # Not what zoo would have worked out by itself.
    if axes == 4:
        positions = torch.cat([torch.arange(positions.shape[2]).view(1, 1, -1), positions])
    assert_equal(
        model(**inputs, position_ids=positions).logits, oracle(family)(**inputs, position_ids=positions).logits
    )

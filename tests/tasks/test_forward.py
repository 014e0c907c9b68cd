import pytest
import torch

import zoo
from tests.tiny import ID, assert_equal, picture, random_ids, turn

IDS = random_ids(2, 6)
MASK = torch.tensor([[1] * 6, [1] * 4 + [0] * 2])


def test_capture_takes_negative_indices_and_names(text_model):
    out = text_model(IDS, capture=[-1, 2, "final", "embed"], logits=False)
    assert out.logits is None
    assert torch.equal(out.captured[-1], out.captured[2])
    assert torch.equal(out.captured["final"], out.hidden)
    assert torch.equal(out.captured["embed"], text_model.get_input_embeddings()(IDS))
    assert_equal(text_model.network.decoder.norm(out.captured[-1][0]), out.hidden[0])


@pytest.mark.parametrize(("keep", "columns"), [(3, [3, 4, 5]), (99, range(6)), (torch.tensor([4, 0, -1]), [4, 0, 5])])
def test_logits_to_keep_chooses_columns(text_model, keep, columns):
    whole = text_model(IDS, attention_mask=MASK).logits
    assert_equal(text_model(IDS, attention_mask=MASK, logits_to_keep=keep).logits, whole[:, list(columns)])


def test_embeddings_stand_for_ids_and_the_ids_give_the_layout(vision_model):
    inputs = vision_model.processor([turn(picture(16, 24), "Hi")])
    expected, embeds = vision_model(**inputs).logits, vision_model.get_input_embeddings()(inputs["input_ids"])
    assert_equal(vision_model(**inputs, inputs_embeds=embeds).logits, expected)
    assert_equal(vision_model(**inputs | {"input_ids": None}, inputs_embeds=embeds).logits, expected)
    assert not torch.allclose(vision_model(**inputs, inputs_embeds=embeds * 2).logits, expected)


def test_a_mask_may_cover_the_past_and_a_row_may_wait(text_model):
    cache, new = text_model.new_cache(), torch.tensor([[7], [8]])
    text_model(IDS, attention_mask=MASK, cache=cache)
    both = text_model(new, attention_mask=torch.cat([MASK, torch.ones(2, 1)], 1), cache=cache.fork()).logits
    assert_equal(text_model(new, attention_mask=torch.tensor([[0], [1]]), cache=cache).logits[1], both[1])
    assert cache.lengths == [6, 5]
    with pytest.raises(zoo.InputError, match=r"the cache's \[6, 5\]"):
        text_model(new, attention_mask=torch.ones(2, 7), cache=cache)


def test_positions_may_skip_and_a_cache_goes_on_from_them(text_model, oracle):
    positions, cache = torch.tensor([[3, 4, 9, 20, 21, 22]]), text_model.new_cache()
    text_model(IDS[:, :5], position_ids=positions[:, :5], cache=cache)
    expected = oracle("qwen3")(IDS, position_ids=positions.expand(2, -1), attention_mask=torch.ones_like(IDS)).logits
    assert_equal(text_model(IDS[:, 5:], cache=cache).logits, expected[:, 5:])


def test_ids_under_the_padding_are_not_read(text_model):
    assert torch.equal(
        *(text_model(ids, attention_mask=MASK).logits for ids in (IDS, IDS.masked_fill(MASK == 0, -100)))
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_ids": None}, "needs input_ids or inputs_embeds"),
        ({"input_ids": "Hello"}, "model.processor"),
        ({"input_ids": IDS[0]}, r"shape \[any, any\], not \[6\]"),
        ({"input_ids": IDS[:, :0]}, "empty"),
        ({"input_ids": IDS.float()}, "must hold integers"),
        ({"input_ids": [[1, 2], [3]]}, "rows of one length"),
        ({"input_ids": [[1, 288]]}, "token id 288 is out of range"),
        ({"input_ids": [[-1]]}, "token id -1 is out of range"),
        ({"input_ids": random_ids(1, 1025)}, "1,025 tokens.*holds 1,024"),
        ({"inputs_embeds": torch.ones(2, 6, 5)}, r"\[B, T, 48\]"),
        ({"attention_mask": MASK[:, :5]}, "attention_mask must have shape"),
        ({"attention_mask": MASK * 2}, "only 0 and 1"),
        ({"attention_mask": MASK * torch.tensor([[1], [0]])}, "a row is empty"),
        ({"position_ids": torch.zeros(2, 2, 6).long()}, "position_ids must have shape"),
        ({"capture": [3]}, "no layer 3; the layers are -3 to 2"),
        ({"capture": ["last"]}, "no layer 'last'"),
        ({"logits_to_keep": -1}, "logits_to_keep must be"),
        ({"past_key_values": object()}, r"cache=model.new_cache\(\)"),
        ({"output_hidden_states": True}, "capture="),
        ({"cache": []}, "must come from"),
        ({"pixel_values": torch.ones(4, 96)}, "no vision tower"),
    ],
)
def test_bad_arguments_are_named(text_model, arguments, message):
    with pytest.raises(zoo.InputError, match=message):
        text_model(**{"input_ids": IDS} | arguments)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {"pixel_values": None, "image_grid_thw": None}, "more image tokens than the images fill"),
        (lambda x: {"image_grid_thw": None}, "go together"),
        (lambda x: {"pixel_values": x["pixel_values"][1:]}, r"shape \[24, 96\]"),
        (lambda x: {"image_grid_thw": torch.tensor([[1, 3, 8]])}, "multiples of 2"),
        (lambda x: {"input_ids": x["input_ids"].clamp(max=ID["<|vision_end|>"])}, "more images than"),
        (lambda x: {"input_ids": x["input_ids"].index_fill(1, torch.tensor([9]), 0)}, "needs 6 image tokens in a row"),
        (lambda x: {key: x[key][:, :9] for key in ("input_ids", "attention_mask", "mm_token_type_ids")}, "truncated"),
    ],
)
def test_pixels_that_do_not_match_the_tokens_are_refused(vision_model, change, message):
    inputs = vision_model.processor([turn(picture(16, 24))])
    with pytest.raises(zoo.InputError, match=message):
        vision_model(**inputs | change(inputs))

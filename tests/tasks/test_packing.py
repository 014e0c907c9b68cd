"""Several samples in one row, as transformers' collator lays them out."""

import pytest
import torch
from transformers import DataCollatorWithFlattening

import zoo
from tests.clips import video
from tests.tiny import assert_equal, picture, random_ids, turn

PIXELS = ("pixel_values", "image_grid_thw", "pixel_values_videos", "video_grid_thw")
PROMPTS = [
    [7],
    [turn("One", picture(16, 24), "image")],
    [8],
    [9],
    [turn(video([picture(16, 16, seed) for seed in range(4)], fps=2), picture(32, 8), "More")],
    "Only text",
]


def flattened(samples, **options):
    batch = DataCollatorWithFlattening(**options)([{"input_ids": sample["input_ids"][0]} for sample in samples])
    pixels = {name: [sample[name] for sample in samples if name in sample] for name in PIXELS}
    return batch | {name: torch.cat(parts) for name, parts in pixels.items() if parts}


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5"])
@pytest.mark.parametrize("options", [{}, {"position_ids_start": 2}], ids=str)
@pytest.mark.parametrize("chosen", [slice(None), slice(1, 2)], ids=["all", "one"])
def test_flattened_samples_equal_transformers_on_each_alone(checkpoint, oracle, family, options, chosen):
    model = zoo.load(checkpoint(family), device="cpu")
    samples = [model.processor([prompt]) for prompt in PROMPTS[chosen]]
    expected = torch.cat([oracle(family)(**sample).logits for sample in samples], 1)
    assert_equal(model(**flattened(samples, **options), logits=True).logits, expected)


@pytest.mark.parametrize("axes", [3, 4])
def test_each_samples_own_axes_can_be_joined(vision_model, oracle, axes):
    samples = [vision_model.processor([PROMPTS[index]]) for index in (1, 4)]
    rope_index = oracle("qwen3_vl").model.get_rope_index
    grids = [{name: sample.get(name) for name in PIXELS[1::2]} for sample in samples]
    parts = [
        rope_index(x["input_ids"], x["mm_token_type_ids"], **grid)[0] for x, grid in zip(samples, grids, strict=True)
    ]
    batch = flattened(samples)
    batch["position_ids"] = torch.cat([batch["position_ids"][None], torch.cat(parts, 2)])[-axes:]
    assert_equal(vision_model(**batch).hidden, torch.cat([vision_model(**sample).hidden for sample in samples], 1))


@pytest.mark.parametrize("cut", [9, 15], ids=["within the image", "after it"])
def test_positions_that_count_tokens_go_on_over_a_cached_image(vision_model, cut):
    inputs, cache = vision_model.processor([turn(picture(16, 24), "Tell me")]), vision_model.new_cache()
    ids, pixels = inputs["input_ids"], {name: inputs[name] for name in PIXELS[:2]}
    positions = torch.arange(ids.shape[1])[None]
    vision_model(ids[:, :cut], position_ids=positions[:, :cut], cache=cache, **pixels)
    rest = vision_model(ids[:, cut:], position_ids=positions[:, cut:], cache=cache)
    assert_equal(rest.logits, vision_model(**inputs).logits[:, cut:])


def test_a_layout_that_contradicts_the_image_is_refused(vision_model):
    inputs = vision_model.processor([turn(picture(16, 24))])
    with pytest.raises(zoo.InputError, match="must rise by 1 within an image"):
        vision_model(**inputs, position_ids=2 * torch.arange(inputs["input_ids"].shape[1])[None])
    with pytest.raises(zoo.InputError, match="mm_token_type_ids must mark exactly"):
        vision_model(**inputs | {"mm_token_type_ids": inputs["mm_token_type_ids"].roll(1)})


def test_a_mask_with_four_axes_is_refused_with_the_way_to_pack(text_model):
    with pytest.raises(zoo.InputError, match="restart position_ids"):
        text_model(random_ids(1, 4), attention_mask=torch.zeros(1, 1, 4, 4))

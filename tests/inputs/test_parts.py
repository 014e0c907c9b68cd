import base64
import io

import pytest
import torch

import zoo
from tests.clips import video
from tests.tiny import picture, turn

PICTURE = picture(120, 160)


def encoded(image):
    image.save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


BASE64 = encoded(PICTURE)
URL = f"data:image/png;base64,{BASE64}"


@pytest.fixture(scope="module")
def processor(checkpoint):
    return zoo.from_config(checkpoint("qwen3_vl"), device="meta").processor


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    assert all(torch.equal(actual[key], expected[key]) for key in expected)


def tokens(processor, part):
    return int(processor([turn(part)])["image_grid_thw"].prod()) // 4


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image_pil", "image_pil": PICTURE, "uuid": "sku-1"},
        {"image_pil": PICTURE},
        {"image_url": URL},
        {"type": "input_image", "image_url": URL, "detail": "high"},
        {"type": "image", "base64": BASE64, "mime_type": "image/png"},
        {"type": "image", "base64": URL},
        {"type": "image", "image": BASE64},
        {"type": "image", "image": {"bytes": base64.b64decode(BASE64), "path": "gone.png"}},
        {"type": "image_url", "image_url": {"url": URL, "format": "image/png"}, "cache_control": {"type": "ephemeral"}},
        {"type": "image", "image": PICTURE, "text": "", "image_url": {"url": None}, "max_pixels": float("nan")},
    ],
    ids=lambda part: "+".join(part),
)
def test_every_way_to_write_an_image_gives_the_same_inputs(processor, part):
    assert_same(processor([turn(part)]), processor([turn(PICTURE)]))


def test_keys_that_change_nothing_are_allowed_on_text(processor):
    part = {"type": "output_text", "text": "Hi", "annotations": [{"type": "url"}], "cache_control": {}, "image": None}
    assert_same(processor([turn(part, {"text": ""})]), processor("Hi"))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 300),
        ({"max_pixels": 4096}, 54),
        ({"detail": "low"}, 70),
        ({"detail": "low", "max_pixels": 4096}, 54),
        ({"detail": "low", "max_pixels": 10**6}, 70),
        ({"min_pixels": 160 * 240}, 22 * 29),
        ({"resized_height": 16, "resized_width": 64}, 16),
    ],
)
def test_an_option_acts_alike_inside_image_url_and_beside_it(processor, options, expected):
    assert tokens(processor, {"type": "image_url", "image_url": {"url": URL, **options}}) == expected
    assert tokens(processor, {"type": "image_url", "image_url": {"url": URL}, **options}) == expected


def test_a_part_can_keep_its_size_or_pass_the_models_limit(checkpoint):
    processor = zoo.from_config(checkpoint("qwen3_vl"), device="meta", max_pixels=640).processor
    assert tokens(processor, {"image": PICTURE}) == tokens(processor, {"image": PICTURE, "detail": "low"}) == 6
    assert tokens(processor, {"image": PICTURE, "do_resize": False}) == 300
    assert tokens(processor, {"image": PICTURE, "min_pixels": 120 * 160}) == 300


def test_a_data_url_of_several_frames_equals_their_list(processor):
    frames = [picture(16, 24, seed) for seed in range(4)]
    url = "data:video/jpeg;base64," + ",".join(map(encoded, frames))
    expected = processor([turn(video(frames, fps=1, max_pixels=128))])
    for part in (
        {"type": "video_url", "video_url": {"url": url, "fps": 1, "max_pixels": 128}},
        video(list(map(encoded, frames)), fps=1, max_pixels=128),
    ):
        assert_same(processor([turn(part)]), expected)


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"type": "text", "text": "Hi", "loss": False}, "text part of message 0 has the unknown option 'loss'"),
        ({"type": "text", "text": "Hi", "image": PICTURE}, "unknown option 'image'"),
        ({"text": "Hi", "image": PICTURE}, "unknown option 'text'"),
        ({"image_url": {"url": URL, "max_pixel": 64}}, r"'max_pixel' \(did you mean max_pixels"),
        ({"image_url": {"url": URL, "fps": 1}}, "unknown option 'fps'"),
        ({"image_url": {"url": URL, "max_pixels": 64}, "max_pixels": 128}, "max_pixels twice, as 128 and 64"),
        ({"image_url": {"url": URL, "detail": "tiny"}}, "detail must be one of"),
        ({"image_url": {"detail": "low"}}, "needs exactly one of"),
        ({"type": "image_embeds", "image_embeds": "AAAA"}, "type 'image_embeds'"),
        ({"image": PICTURE, "resized_height": 64}, "resized_height and resized_width go together"),
        ({"image": PICTURE, "min_pixels": 900, "max_pixels": 800}, "min_pixels .* is above max_pixels"),
        ({"image": PICTURE, "min_pixels": "900"}, "min_pixels must be a positive number"),
        ({"image": PICTURE, "min_pixels": 10**400}, "min_pixels must be a positive number"),
        ({"image": PICTURE, "min_pixels": 10**12}, "ask for fewer pixels"),
        ({"image": PICTURE, "do_resize": False, "max_pixels": 64}, "do_resize=False keeps the size"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_key_that_cannot_be_applied_is_named(processor, part, message):
    with pytest.raises(zoo.InputError, match=message):
        processor([turn(part)])

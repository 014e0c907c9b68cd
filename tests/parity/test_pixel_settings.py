"""Every setting that transformers' image and video processors save, in each of the places where they save it."""

import json

import pytest
import torch
import transformers
from transformers.video_utils import VideoMetadata

import zoo
from tests import clips
from tests.tiny import picture

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

IMAGES = [picture(24, 40), picture(64, 48), picture(8, 320)]
SHARED = [
    {"do_resize": False}, {"do_rescale": False}, {"do_normalize": False}, {"do_rescale": False, "do_normalize": False},
    {"rescale_factor": 1 / 127.5}, {"resample": 0, "size": {"shortest_edge": 64, "longest_edge": 900}},
    {"resample": 2, "size": {"shortest_edge": 64, "longest_edge": 900}}, {"image_mean": 0, "image_std": 0.25},
    {"image_mean": [0.48, 0.45, 0.4], "image_std": [0.26, 0.27, 0.28]},
    {"size": {"shortest_edge": 2000, "longest_edge": 2000}},
    {"size": {"shortest_edge": 12_000, "longest_edge": 12_000}},
    {"do_convert_rgb": False, "do_center_crop": True, "crop_size": {"height": 8, "width": 8}},
]  # fmt: skip
OF_VIDEO = [
    {"cap_pixels_per_frame": True, "max_video_tokens": 6}, {"cap_pixels_per_frame": False, "max_video_tokens": 6},
    {"cap_pixels_per_frame": True, "max_video_tokens": 2, "size": {"shortest_edge": 500, "longest_edge": 9000}},
    {"cap_pixels_per_frame": True, "fps": 3, "size": {"shortest_edge": 64, "longest_edge": 4000}},
    {"fps": 5}, {"fps": None}, {"fps": None, "num_frames": 7}, {"min_frames": 9}, {"max_frames": 2},
    {"do_sample_frames": False},
]  # fmt: skip


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return clips.write(tmp_path_factory.mktemp("clip") / "a.mp4", 25, rate=10)


def assert_same_pixels(folder, clip):
    ours, theirs = zoo.from_config(folder, device="meta").processor, transformers.AutoProcessor.from_pretrained(folder)
    actual = ours("Hi", images=IMAGES, videos=[clip])
    text = "<|vision_start|><|image_pad|><|vision_end|>" * len(IMAGES) + "<|vision_start|><|video_pad|><|vision_end|>"
    expected = theirs(
        text=f"<|im_start|>user\n{text}Hi<|im_end|>\n<|im_start|>assistant\n", images=IMAGES,
        videos=[clips.decode(clip)], video_metadata=[VideoMetadata(25, fps=10, frames_indices=list(range(25)))],
        return_tensors="pt",
    )  # fmt: skip
    for key, tensor in actual.items():
        assert torch.equal(tensor, expected[key].to(tensor.dtype)), key


def saved_with(checkpoint, folder, settings):
    """A folder with the processor as transformers saves it, once these attributes have been set."""
    processor = transformers.AutoProcessor.from_pretrained(checkpoint("qwen3_vl"))
    for key, value in settings.items():
        setattr(processor.video_processor, key, value)
        if settings in SHARED:
            setattr(processor.image_processor, key, value)
    processor.save_pretrained(folder)
    (folder / "config.json").write_bytes((checkpoint("qwen3_vl") / "config.json").read_bytes())
    return folder


@pytest.mark.filterwarnings("error:.*zoo does not know")
@pytest.mark.parametrize("settings", SHARED + OF_VIDEO, ids=json.dumps)
def test_a_saved_setting_gives_transformers_pixels(checkpoint, tmp_path, clip, settings):
    assert_same_pixels(saved_with(checkpoint, tmp_path, settings), clip)


def test_video_takes_the_settings_of_images_if_it_has_none(copy_of, clip):
    copy = copy_of("qwen3_vl").edit("preprocessor_config.json", size={"shortest_edge": 64, "longest_edge": 900})
    (copy.folder / "video_preprocessor_config.json").unlink()
    # Without a name here, transformers picks Qwen2-VL's video processor, which cannot feed this model.
    copy.edit("preprocessor_config.json", video_processor_type="Qwen3VLVideoProcessor")
    assert_same_pixels(copy.folder, clip)


def test_settings_saved_with_the_tokenizer_come_first(copy_of, clip):
    copy = copy_of("qwen3_vl").edit("tokenizer_config.json", min_pixels=64, max_pixels=500, fps=4)
    assert_same_pixels(copy.folder, clip)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"resample": 1}, zoo.UnsupportedError, '"resample" in .* is 1'),
        ({"image_std": [1, 0, 1]}, zoo.CheckpointError, "image_std"),
        ({"size": {"height": 32, "width": 32}}, zoo.UnsupportedError, 'size has "height"'),
        ({"image_processor_type": "SiglipImageProcessor"}, zoo.UnsupportedError, "image_processor_type.*Siglip"),
        ({"do_resize": False}, zoo.InputError, "do_resize is off.*multiples of 8.*20 x 12"),
    ],
)
def test_a_setting_that_cannot_be_applied_is_named(copy_of, settings, error, message):
    copy = copy_of("qwen3_vl").edit("preprocessor_config.json", **settings)
    with pytest.raises(error, match=message):
        zoo.from_config(copy, device="meta").processor("Hi", images=[picture(12, 20)])


def test_a_class_name_from_a_fine_tuning_tool_is_taken(copy_of, vision_model):
    copy = copy_of("qwen3_vl").edit("preprocessor_config.json", image_processor_type="Qwen2_5_VLImageProcessor")
    pixels = zoo.from_config(copy, device="meta").processor("Hi", images=IMAGES)["pixel_values"]
    assert torch.equal(pixels, vision_model.processor("Hi", images=IMAGES)["pixel_values"])


def test_an_unknown_setting_is_named_in_a_warning(copy_of):
    with pytest.warns(UserWarning, match="preprocessor_config.json has settings .*: do_sharpen"):
        zoo.from_config(copy_of("qwen3_vl").edit("preprocessor_config.json", do_sharpen=True), device="meta")

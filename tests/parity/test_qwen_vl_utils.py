"""Messages written for qwen-vl-utils, and what it returns, against its own code followed by transformers' processor."""

import random
from fractions import Fraction

import pytest
import torch
import transformers
from qwen_vl_utils import fetch_video, process_vision_info

import zoo
from tests import clips, published
from tests.clips import video
from tests.decord import serve_decord
from tests.tiny import picture, turn


@pytest.fixture(autouse=True)
def decord(monkeypatch):
    serve_decord(monkeypatch)


@pytest.fixture(scope="module")
def folder(metadata, tmp_path_factory):
    published.copy_metadata(metadata("Qwen3-VL-4B-Instruct"), folder := tmp_path_factory.mktemp("published"))
    return folder


@pytest.fixture(scope="module")
def ours(folder):
    return zoo.from_config(folder, device="meta").processor


@pytest.fixture(scope="module")
def theirs(folder):
    """The steps that Qwen's README gives."""
    processor = transformers.AutoProcessor.from_pretrained(folder)

    def run(chat):
        images, pairs = process_vision_info(chat, image_patch_size=16, return_video_metadata=True)
        videos, metadata = map(list, zip(*pairs, strict=True)) if pairs else (None, None)
        text = processor.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        return processor(
            text=text, images=images, videos=videos, video_metadata=metadata,
            do_resize=False, do_sample_frames=False, cap_pixels_per_frame=False, return_tensors="pt",
        )  # fmt: skip

    return run


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return str(clips.write(tmp_path_factory.mktemp("clip") / "a.mp4", 107, Fraction(30000, 1001), size=(64, 96)))


def assert_same(actual, expected, pixels=True):
    """The ids hold the timestamps. Pixels are compared only where both sides were spared from scaling them."""
    for key, tensor in actual.items():
        assert torch.equal(tensor, expected[key]) or (key.startswith("pixel") and not pixels), key


@pytest.mark.parametrize(
    ("size", "options", "grid"),
    [
        ((64, 96), {"min_pixels": 4096}, [4, 6]),
        ((64, 96), {"resized_height": 256, "resized_width": 320}, [16, 20]),
        ((64, 96), {"resized_height": 280, "resized_width": 420}, [18, 26]),
        ((64, 96), {"resized_height": 20, "resized_width": 20}, [4, 4]),
        ((64, 96), {"min_pixels": 50176, "max_pixels": 50176}, [12, 18]),
        ((480, 640), {"min_pixels": 50176, "max_pixels": 50176}, [12, 16]),
        ((10, 300), {"min_pixels": 4096, "max_pixels": 1e6}, [2, 18]),
    ],
)
def test_an_image_gets_its_size(ours, theirs, size, options, grid):
    chat = [turn({"type": "image", "image": picture(*size), **options}, "Hi")]
    assert ours(chat)["image_grid_thw"].tolist() == [[1, *grid]]
    assert_same(ours(chat), theirs(chat), pixels=False)


@pytest.mark.filterwarnings("ignore:min_frames and max_frames")
def test_a_file_gives_its_frames_and_timestamps(ours, theirs, clip):
    rng = random.Random(0)
    choices = {
        "min_frames": [1, 5, 8], "max_frames": [3, 7, 2048], "video_start": [-1, 0.33, 1], "video_end": [1.5, 2.2, 99],
    }  # fmt: skip
    for _ in range(30):
        options = rng.choice([{}, {"fps": rng.choice([0.5, 3, 7.5])}, {"nframes": rng.randint(2, 11)}])
        options |= {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.5}
        chat = [turn(video(clip, min_pixels=4096, **options), "Hi")]
        assert_same(ours(chat), theirs(chat))


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"min_pixels": 20_000},
        {"min_pixels": 1024, "max_pixels": 9000},
        {"min_pixels": 1024, "total_pixels": 8000.5},
        {"max_pixels": 360 * 420},
        {"resized_height": 100, "resized_width": 70},
    ],
)
def test_a_video_gets_its_size(ours, theirs, clip, listed, options):
    source = [picture(90, 160, seed) for seed in range(4)] if listed else clip
    chat = [turn(video(source, sample_fps=2, max_frames=4, **options), "Hi")]
    assert_same(ours(chat), theirs(chat), pixels=False)


@pytest.mark.filterwarnings("ignore:a video's frames have no timing")
@pytest.mark.parametrize("timing", [{}, {"sample_fps": 0.5}, {"sample_fps": 1, "raw_fps": 5}])
@pytest.mark.parametrize("count", [1, 4, 5])
def test_a_list_of_frames_gets_its_timestamps(ours, theirs, count, timing):
    chat = [turn(video([picture(64, 128, seed) for seed in range(count)], min_pixels=4096, **timing), "Hi")]
    assert_same(ours(chat), theirs(chat))


def test_frames_of_several_sizes_can_be_scaled_to_one(ours, theirs):
    chat = [turn(video([picture(64, 128), picture(90, 70)], resized_height=64, resized_width=96, sample_fps=1), "Hi")]
    assert_same(ours(chat), theirs(chat), pixels=False)


def test_what_it_returns_is_taken_as_it_is(ours, theirs, clip):
    small = {"min_pixels": 1024, "max_pixels": 1800}  # Below the checkpoint's least size, which must not be applied.
    chat = [turn(picture(300, 200).resize((320, 256)), video(clip, nframes=2, video_start=1, **small), "Hi")]
    images, videos = process_vision_info(chat, image_patch_size=16, return_video_metadata=True)
    assert_same(ours("Hi", images=images, videos=videos), theirs(chat))

    frames, metadata = videos[0]
    for form in (
        video(frames, video_metadata=transformers.video_utils.VideoMetadata(**metadata)),
        video(frames, fps=metadata["fps"], indices=metadata["frames_indices"]),
        video(fetch_video(chat[0]["content"][1], 16, return_video_sample_fps=True, return_video_metadata=True)),
    ):
        assert_same(ours("Hi", images=images, videos=[form]), theirs(chat))
    assert_same(ours("Hi", videos=[(frames, 0.5)]), ours("Hi", videos=[video(frames, fps=0.5)]))


@pytest.mark.parametrize(
    "options", [{"video_start": 10, "video_end": 13}, {"video_start": 1}, {"nframes": 8}, {"max_frames": 4}, {"fps": 2}]
)
def test_options_for_a_file_leave_a_list_whole_and_warn(ours, theirs, options):
    frames = [picture(64, 128, seed) for seed in range(6)]
    chat = [turn(video(frames, min_pixels=4096, sample_fps=1, **options), "Hi")]
    with pytest.warns(UserWarning, match=next(iter(options))):
        assert_same(ours(chat), theirs(chat))


def test_one_pair_and_a_list_of_one_rate_are_taken(ours, clip):
    frames, metadata = fetch_video(video(clip, nframes=4, min_pixels=4096), 16, return_video_metadata=True)
    assert_same(ours("Hi", videos=(frames, metadata)), ours("Hi", videos=[(frames, metadata)]))
    assert_same(ours([turn(video(frames, fps=[2.0]))]), ours([turn(video(frames, fps=2))]))


@pytest.mark.parametrize(
    ("part", "note"),
    [
        (lambda image: {"type": "image", "image": image, "total_pixels": 5000}, "total_pixels"),
        (lambda image: {"type": "image_url", "image_url": {"url": image, "alt": "A cat", "detail": "HIGH"}}, "alt"),
        (lambda image: {"type": "image", "image": {"url": image, "path": "old.png", "width": 96}}, "width"),
    ],
)
def test_a_key_that_cannot_change_a_picture_only_warns(ours, part, note):
    with pytest.warns(UserWarning, match=note):
        assert_same(ours([turn(part(picture(64, 96)), "Hi")]), ours("Hi", images=[picture(64, 96)]))

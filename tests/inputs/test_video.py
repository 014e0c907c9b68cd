import base64
import random
import re
import time
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from PIL import Image

import zoo
from tests import clips
from tests.clips import video
from tests.tiny import picture, turn
from zoo.inputs.video_files import VideoFile


@pytest.fixture(scope="module")
def processor(checkpoint):
    return zoo.load(checkpoint("qwen3_vl"), device="cpu").processor


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return clips.write(tmp_path_factory.mktemp("clip") / "été à 11:00.mp4", 331)


@pytest.fixture
def see(processor):
    """The timestamps, grid and pixels that the model gets."""

    def run(source, **options):
        inputs = processor([turn(video(source, **options))])
        stamps = re.findall(r"<([\d.]+) seconds>", processor.decode(inputs["input_ids"][0]))
        return (
            list(map(float, stamps)),
            inputs["video_grid_thw"][0].tolist(),
            inputs["pixel_values_videos"].numpy().tobytes(),
        )

    return run


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("a.mp4", {}),
        ("open groups.mp4", {"options": {"x264-params": "b-adapt=0:open-gop=1"}}),
        ("intra refresh.mp4", {"size": (96, 224), "options": {"x264-params": "intra-refresh=1:keyint=12", "bf": "0"}}),
        ("fragments.mp4", {"movflags": "frag_keyframe+empty_moov"}),
        ("ntsc.mov", {"rate": Fraction(30000, 1001)}),
        ("a.mkv", {}),
        ("a.ts", {}),
        ("a.flv", {}),
        ("a.avi", {}),
        ("a.h264", {}),
        ("mpeg4.avi", {"codec": "mpeg4"}),
        ("mjpeg.avi", {"codec": "mjpeg"}),
        ("a.webm", {"codec": "libvpx-vp9"}),
        ("a.gif", {"codec": "gif", "rate": 25}),
    ],
)
def test_any_choice_of_frames_equals_decoding_the_whole_file(tmp_path, name, settings):
    path, rng = clips.write(tmp_path / name, 60, **settings), random.Random(0)
    every, file = clips.decode(path), VideoFile(path)
    assert file.times.tolist() == pytest.approx([index / float(settings.get("rate", 30)) for index in range(60)])
    for indices in ([0, 59], range(60), *(sorted(rng.sample(range(60), count)) for count in (1, 2, 3, 5, 8, 20))):
        assert np.array_equal(np.stack(list(file.frames(indices))), every[list(indices)]), indices


@pytest.mark.parametrize("colour_space", clips.COLOUR_SPACES)
@pytest.mark.parametrize("full_range", [False, True])
def test_colours_follow_the_colour_space_of_the_file(tmp_path, colour_space, full_range):
    path = clips.write_flat(tmp_path / "a.mp4", (200, 30, 40), colour_space, full_range)
    assert np.abs(next(VideoFile(path).frames([0])).astype(int) - (200, 30, 40)).max() <= 3


def test_frames_that_an_edit_trimmed_are_not_counted(clip, tmp_path):
    with av.open(f"file:{clip}") as source, av.open(str(tmp_path / "cut.mp4"), "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in source.demux():
            if packet.size:
                packet.pts, packet.dts = packet.pts - 5 * packet.duration, packet.dts - 5 * packet.duration
                packet.stream = stream
                target.mux(packet)
    file = VideoFile(tmp_path / "cut.mp4")
    assert len(file.times) == 326
    assert np.array_equal(next(file.frames([0])), clips.decode(clip)[5])


def test_only_the_way_from_a_keyframe_to_each_frame_is_decoded(clip, monkeypatch):
    decoded, decode = [], VideoFile._decode
    monkeypatch.setattr(VideoFile, "_decode", lambda *args: (decoded.append(1) or frame for frame in decode(*args)))
    assert len(list(VideoFile(clip).frames([0, 100, 330]))) == 3
    assert len(decoded) <= 1 + 12 + 12


def test_every_way_to_name_four_frames_gives_their_true_times_and_the_same_pixels(see, clip):
    every, chosen = clips.decode(clip), [0, 12, 300, 330]
    expected = see(clip, indices=chosen)
    assert expected[:2] == ([0.2, 10.5], [2, 8, 12])
    url = "data:video/mp4;base64," + base64.b64encode(clip.read_bytes()).decode()
    for source in (str(clip), clip.as_uri(), clip.read_bytes(), url):
        assert see(source, indices=[0, 12, -31, -1]) == expected
    assert see(clip, times=[0, 0.4, 10.02, 11]) == expected
    assert see(every, indices=np.array(chosen), fps=30) == expected
    assert see(torch.from_numpy(every[chosen]).permute(0, 3, 1, 2), times=[0, 0.4, 10, 11]) == expected
    assert see(list(every[chosen]), indices=chosen, fps=30) == expected


def test_frames_are_spread_evenly_by_rate_or_count(see, clip):
    clips.write(clip.with_name("short.mp4"), 9)
    assert see(clip) == see(clip, fps=2) == see(clip, num_frames=22)
    assert see(clip, fps=0.01) == see(clip, indices=[0, 110, 220, 330])
    assert see(clip.with_name("short.mp4"), fps=1000) == see(clip.with_name("short.mp4"), indices=range(9))


def test_a_variable_frame_rate_is_sampled_in_time_and_stamped_truly(see, tmp_path):
    times = [index / 50 for index in range(50)] + [1, 2, 3, 4, 5, 6]
    for name in ("a.mp4", "a.mkv"):
        path = clips.write(tmp_path / name, times=times)
        assert see(path, indices=[0, 10, 52, 55])[0] == [0.1, 4.5]
        assert see(path, num_frames=4) == see(path, times=[0, 2.9, 4, 6]) == see(path, indices=[0, 51, 53, 55])


@pytest.mark.parametrize("b_frames", ["0", "2"])
def test_an_avi_with_dropped_frames_keeps_its_times(see, tmp_path, b_frames):
    path = clips.write(
        tmp_path / "a.avi", times=[index / 10 + 5 * (index >= 30) for index in range(50)], options={"bf": b_frames}
    )
    assert see(path, indices=[0, 2, 47, 49])[0] == [0.1, 9.8]


@pytest.mark.parametrize(("name", "muxing"), [("a.mp4", {"movflags": "faststart"}), ("a.mkv", {}), ("a.avi", {})])
def test_a_file_cut_between_two_late_frames_is_refused(see, tmp_path, name, muxing):
    path = clips.write(tmp_path / name, 150, **muxing)
    with av.open(str(path)) as container:
        end = [packet.pos for packet in container.demux() if packet.size][143]
    with pytest.raises(zoo.InputError, match=r"cut short|ends after"):
        see(path.read_bytes()[: end - 8 * (name == "a.avi")])


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("mirrored", [False, True])
def test_frames_come_out_upright(see, tmp_path, degrees, mirrored):
    path = clips.write(tmp_path / "a.mp4", 4, turn=(degrees, mirrored))
    upright = np.rot90(clips.decode(path), degrees // 90, (1, 2))[:, :, :: -1 if mirrored else 1]
    assert see(path) == see(upright, fps=30)


@pytest.mark.parametrize(("count", "groups"), [(1, 1), (3, 2), (32, 16)])
def test_given_frames_are_all_used(see, count, groups):
    assert see([picture(16, 16, seed) for seed in range(count)], fps=1)[1] == [groups, 4, 4]


def test_options_that_choose_frames_act_alike_on_a_file_and_on_its_frames(see, clip):
    every = clips.decode(clip)
    assert see(clip, nframes=5) == see(every, fps=30, nframes=5) == see(clip, indices=[0, 110, 220, 330])
    assert see(clip, max_frames=2) == see(every, sample_fps="30", max_frames=2) == see(clip, indices=[0, 330])
    stretch = {"video_start": 10, "video_end": 10.1}
    assert see(clip, **stretch, do_sample_frames=False) == see(every, fps=30, **stretch)
    assert see(clip, **stretch) == see(clip, indices=range(300, 304))
    assert see((every, {"fps": 30, "frames_indices": range(331), "do_sample_frames": True})) == see(clip)


def test_a_stretch_of_a_variable_frame_rate_goes_by_the_true_times(see, tmp_path):
    path = clips.write(tmp_path / "a.mp4", times=[index / 50 for index in range(50)] + [1, 2, 3, 4, 5, 6])
    assert see(path, video_start=2, video_end=5.5) == see(path, indices=[51, 52, 53, 54])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample_fps": 1}, "do nothing to a video file"),
        ({"nframes": 8, "max_frames": 4}, "do nothing beside nframes"),
        ({"resized_height": 32, "resized_width": 32, "max_pixels": 64}, "whatever the part's limits"),
    ],
)
def test_an_option_that_qwen_vl_utils_passes_over_warns(see, clip, options, message):
    with pytest.warns(UserWarning, match=message):
        see(clip, **options)


def test_a_dark_frame_among_floats_to_255_stays_dark(see):
    frames = torch.stack([torch.ones(3, 8, 8), torch.full((3, 8, 8), 200.0)])
    assert see(frames, fps=1) == see(list(frames), fps=1) == see(frames.byte(), fps=1)


def test_transparency_is_blended_on_white(see, tmp_path):
    frames = [Image.new("RGBA", (16, 16), (200, 0, 0, alpha)) for alpha in (0, 128)]
    frames[0].save(tmp_path / "a.apng", save_all=True, append_images=frames[1:], duration=500)
    assert see(tmp_path / "a.apng") == see(frames, fps=2)


def test_frames_with_no_timing_warn(see):
    with pytest.warns(UserWarning, match="no timing"):
        assert see([picture(8, 8)] * 26)[0][-1] == 1.0


@pytest.mark.parametrize("budget", [{"max_pixels": 400}, {"total_pixels": 1600}])
def test_a_budget_acts_alike_on_a_file_and_on_frames(see, clip, budget):
    expected = see(clip, num_frames=4, **budget)
    assert expected[1] == [2, 4, 6]
    assert see(list(clips.decode(clip)), num_frames=4, fps=30, **budget) == expected


def test_the_shorthand_takes_a_source_or_a_part_and_the_model_has_a_budget(checkpoint, processor, clip):
    small = zoo.load(checkpoint("qwen3_vl"), max_pixels=400).processor
    expected = processor([turn(picture(8, 8), video(clip, max_pixels=400), "Hi")])
    for inputs in (
        small("Hi", images=[picture(8, 8)], videos=[clip]),
        processor("Hi", images=[picture(8, 8)], videos=[{"video": clip, "max_pixels": 400}]),
    ):
        assert all(torch.equal(inputs[key], expected[key]) for key in expected)


def test_text_that_looks_like_a_video_stays_text(processor, clip):
    inputs = processor([turn("<|vision_start|><|video_pad|><|vision_end|>", video(clip, num_frames=2))])
    assert (inputs["mm_token_type_ids"] == 2).sum() == 4 * 6


@pytest.mark.parametrize(
    ("name", "muxing"), [("a.mp4", {}), ("a.mp4", {"movflags": "faststart"}), ("a.mkv", {}), ("a.avi", {})]
)
@pytest.mark.parametrize("share", [0, 0.1, 0.5, 0.8])
def test_a_truncated_file_is_refused_at_once(see, tmp_path, name, muxing, share):
    data = clips.write(tmp_path / name, 200, **muxing).read_bytes()
    start = time.process_time()
    with pytest.raises(zoo.InputError, match=r"cut short|ends after|no frames"):
        see(data[: int(len(data) * share)])
    assert time.process_time() - start < 5


def test_a_frame_that_claims_a_huge_length_is_refused_by_name(see, tmp_path):
    path = clips.write(tmp_path / "flipped.mp4")
    data = bytearray(path.read_bytes())
    data[data.index(b"stsz") + 16 + 4 * 5] ^= 0x20  # In the table of lengths, frame 5 gains 512 MB.
    path.write_bytes(data)
    with pytest.raises(zoo.InputError, match=r"flipped\.mp4") as caught:
        see(path)
    assert isinstance(caught.value.__cause__, MemoryError)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.ts"])
def test_a_file_with_a_flipped_bit_is_read_or_refused_and_never_crashes(see, tmp_path, name):
    sound, rng, outcomes = clips.write(tmp_path / name, 6, size=(16, 16)).read_bytes(), random.Random(0), set()
    for _ in range(150):
        data = bytearray(sound)
        data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        try:
            outcomes.add(len(see(bytes(data))[1]))
        except zoo.InputError:
            outcomes.add("refused")
    assert outcomes == {3, "refused"}


def test_a_playlist_does_not_open_other_files(see, tmp_path):
    clips.write(tmp_path / "a.mp4")
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile a.mp4\n")
    with pytest.raises(zoo.InputError, match="not a video that zoo reads"):
        see(tmp_path / "list.mp4")


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (None, {"num_frame": 4}, r"unknown option 'num_frame' \(did you mean num_frames"),
        (None, {"nframes": 400}, "nframes=400 rounds to 400, which must be from 2 to the 331 frames"),
        (None, {"nframes": 4, "fps": 1}, "fps and nframes cannot be used together"),
        (None, {"video_start": 12}, "no frame lies between video_start and video_end"),
        (None, {"video_start": 3, "video_end": 2}, "no frame lies between"),
        (None, {"video_end": "0:05"}, "video_end must be a number of seconds"),
        (None, {"video_end": 5, "times": [1]}, "times and video_end cannot"),
        (None, {"max_frames": 4, "indices": [1]}, "indices and max_frames cannot"),
        (None, {"do_sample_frames": False, "fps": 1}, "so fps cannot apply"),
        (None, {"video_metadata": {"fps": 1}}, "a video file has its own timing"),
        (None, {"min_pixels": 10**12}, "ask for fewer pixels or frames"),
        (([picture(8, 8)] * 2, {"fps": 1}), {"fps": 2}, "fps cannot be used with a video's metadata"),
        (([picture(8, 8)] * 2, {"fps": 1, "frame_indices": [0]}), {}, "unknown key 'frame_indices'"),
        (([picture(8, 8)] * 2, {"fps": 1, "frames_indices": [0]}), {}, "each of the 2 frames"),
        (([picture(8, 8)] * 2, {"frames_indices": [0, 5]}), {}, "needs fps"),
        (None, {"fps": 0}, "fps must be a positive number"),
        (None, {"num_frames": 2.5}, "num_frames must be an integer"),
        (None, {"fps": 1, "num_frames": 4}, "fps and num_frames cannot be used together"),
        (None, {"indices": []}, "indices must be a list"),
        (None, {"indices": [0, 331]}, "no frame 331: .* has 331"),
        (None, {"times": [-1]}, "seconds from 0"),
        (None, {"times": [2, 1]}, "rising order"),
        (None, {"times": [12]}, "times reach 12 s, and .* lasts 11.03"),
        (None, {"total_pixels": 3}, "total_pixels must be an integer of at least 64"),
        ("missing.mp4", {}, "missing.mp4: No such file"),
        (".", {}, "is not a file"),
        ([], {}, "no frames"),
        (np.zeros((8, 8, 3)), {}, r"a video is a path.*not \[8, 8, 3\]"),
        ([picture(8, 8)] * 3, {"times": [0, 1]}, "each of the 3 frames"),
        ([picture(8, 8), picture(8, 16)], {"fps": 1}, "frame 1 is 16 x 8"),
    ],
)
def test_a_bad_video_or_option_is_named(see, clip, source, options, message):
    with pytest.raises(zoo.InputError, match=message):
        see(clip if source is None else source, **options)


def test_a_text_model_refuses_video(text_model, clip):
    with pytest.raises(zoo.InputError, match="reads only text; for videos"):
        text_model.generate("Hi", videos=[clip])

import pytest
import torch
import transformers
from transformers.video_utils import load_video

from tests import clips, published
from tests.clips import video
from tests.tiny import ID, TOKENS, VISION_FAMILIES, assert_equal, picture, turn
from zoo import from_config
from zoo.engine import limits
from zoo.models.layers import vision

every_family = pytest.mark.parametrize("family", VISION_FAMILIES)


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    """Grids of (3, 4, 4) and (2, 4, 6), before and after pictures."""
    folder = tmp_path_factory.mktemp("clips")
    square, wide = clips.write(folder / "a.mp4", 90, size=(16, 16)), clips.write(folder / "b.mp4", 20, size=(18, 26))
    return [[turn("a", video(square), picture(16, 24), "b")], [turn("text")], [turn(picture(8, 8), video(wide), "c")]]


def their_inputs(processor, chats, sampling=None, **options):
    """transformers decodes and samples the files itself."""
    parts = [part for chat in chats for part in chat[0]["content"]]

    def sample(metadata, **_):
        return processor.video_processor.sample_frames(metadata, **sampling or {})

    files = (str(part["video"]) for part in parts if "video" in part)
    videos, metadata = zip(*(load_video(file, backend="pyav", sample_indices_fn=sample) for file in files), strict=True)
    template = processor.chat_template or processor.tokenizer.chat_template
    text = processor.tokenizer.apply_chat_template(
        chats, chat_template=template, tokenize=False, add_generation_prompt=True
    )
    images = [part["image"] for part in parts if "image" in part] or None
    return processor(
        text=text, images=images, videos=list(videos), video_metadata=list(metadata),
        do_sample_frames=False, cap_pixels_per_frame=False, padding=True, return_tensors="pt", **options,
    )  # fmt: skip


def assert_same_inputs(ours, theirs):
    assert ours.keys() == theirs.keys() - {"video_metadata"}
    for key, tensor in ours.items():
        assert torch.equal(tensor, theirs[key]), key


@every_family
@pytest.mark.slow_interpreted
def test_a_batch_of_videos_and_images_equals_transformers(load, oracle, checkpoint, chats, family, monkeypatch):
    monkeypatch.setattr(vision, "_PASS_PATCHES", {"cpu": 60, "gpu": 60})
    model, processor = load(family), transformers.AutoProcessor.from_pretrained(checkpoint(family))
    inputs = model.processor(chats)
    assert inputs["video_grid_thw"].tolist() == [[3, 4, 4], [2, 4, 6]]
    assert_same_inputs(inputs, their_inputs(processor, chats, padding_side="right"))
    inputs = their_inputs(processor, chats, padding_side="left")
    real, expected = inputs["attention_mask"].bool(), oracle(family)(**inputs, output_hidden_states=True)
    out = model(**inputs, capture=["embed", 0, 1, "final"])
    for ours, theirs in zip(
        [out.logits, *out.captured.values()], [expected.logits, *expected.hidden_states], strict=True
    ):
        assert_equal(ours.cpu()[real], theirs[real])


@every_family
@pytest.mark.slow_interpreted
def test_a_video_goes_on_across_chunks_on_a_cache(load, oracle, chats, family):
    model = load(family)
    inputs = model.processor([turn(chats[0][0]["content"][1])])
    ids, pixels = inputs["input_ids"], {key: inputs[key] for key in ("pixel_values_videos", "video_grid_thw")}
    first = ids[0].tolist().index(ID["<|video_pad|>"])
    cache, chunks = model.new_cache(), ids.tensor_split([first - 2, first + 1, first + 7, first + 21], dim=1)
    logits = [model(chunk, cache=cache, **(pixels if index == 1 else {})).logits for index, chunk in enumerate(chunks)]
    assert_equal(torch.cat(logits, dim=1), oracle(family)(**inputs).logits)


@every_family
@pytest.mark.slow_interpreted
def test_generation_about_a_video_equals_transformers(load, oracle, chats, monkeypatch, family):
    monkeypatch.setattr(limits, "PREFILL_CHUNK", {"cpu": 23, "gpu": 23})
    model, seen = load(family), []
    model.network.lm_head.register_forward_hook(lambda module, args, out: seen.append(out))
    model.generate(chats[0], max_tokens=3, ignore_eos=True)
    theirs = oracle(family).generate(
        **model.processor(chats[0]), max_new_tokens=3, eos_token_id=[], pad_token_id=0, output_logits=True,
        return_dict_in_generate=True, suppress_tokens=list(range(TOKENS, model.config.vocab_size)),
    )  # fmt: skip
    assert_equal(torch.cat(seen), torch.cat(theirs.logits))


@pytest.fixture(scope="module", params=["Qwen3-VL-4B-Instruct", "Qwen3.5-35B-A3B"])
def processors(request, metadata, tmp_path_factory):
    published.copy_metadata(metadata(request.param), folder := tmp_path_factory.mktemp("published"))
    return from_config(folder, device="meta").processor, transformers.AutoProcessor.from_pretrained(folder)


@pytest.mark.parametrize(
    ("count", "size", "sampling", "total"),
    [
        (100, (240, 320), {}, None),
        (47, (90, 160), {"fps": 5}, None),
        (31, (240, 320), {"num_frames": 5}, 100_000),
        (10, (18, 50), {"num_frames": 2}, None),
        (3, (64, 64), {}, None),
    ],
)
def test_published_processors_give_exactly_the_same_inputs(processors, tmp_path, count, size, sampling, total):
    path = clips.write(tmp_path / "a.mp4", count, size=size)
    chats = [[turn("What is this?", video(path, **sampling, total_pixels=total), "> Why?")]]
    budget = {"size": {"shortest_edge": 4096, "longest_edge": total}} if total else {}
    assert_same_inputs(processors[0](chats), their_inputs(processors[1], chats, sampling, **budget))

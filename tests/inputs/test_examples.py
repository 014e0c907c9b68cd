"""The rows of data sets, truncation, left padding, and ids with pictures."""

import json

import pytest
import torch

import zoo
from tests import tiny
from tests.tiny import ID, picture, turn

TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
YES = {"role": "assistant", "content": "Yes."}
FIRST, SECOND = picture(16, 24), picture(8, 8, 1)


@pytest.fixture
def processor(vision_model):
    return vision_model.processor


def trained(processor, batch, row=0):
    return processor.decode(batch["labels"][row][batch["labels"][row] != -100])


@pytest.mark.parametrize(
    "question",
    [turn({"type": "image"}, {"type": "image"}, "Hi"), {"role": "user", "content": "<image><image>Hi"}, turn("Hi"),
     {"role": "user", "content": "Hi"}],
)  # fmt: skip
def test_a_rows_images_go_to_their_places(processor, question):
    row = {"messages": [question, YES], "images": [FIRST, SECOND], "tools": json.dumps(TOOLS)}
    expected = processor([[turn(FIRST, SECOND, "Hi"), YES]], tools=TOOLS, labels=True)
    for given in (row, [row], iter([row])):
        torch.testing.assert_close(processor(given, labels=True), expected)


def test_rows_that_the_datasets_library_stored_give_the_same_batch(processor, tmp_path):
    import datasets

    answer = turn("Yes.", role="assistant")
    rows = [
        {"messages": [turn("See", {"type": "image"}), answer], "images": [FIRST], "tools": json.dumps(TOOLS)},
        {"messages": [turn("Hi"), answer], "images": [], "tools": None},
    ]
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "rows.parquet")
    stored = datasets.Dataset.from_parquet(str(tmp_path / "rows.parquet"), cache_dir=str(tmp_path))
    expected = processor(rows, labels=True)
    for given in (stored, [stored[0], stored[1]], stored.to_pandas().to_dict("records")):
        torch.testing.assert_close(processor(given, labels=True), expected)
    assert "look" in processor.decode(expected["input_ids"][0])
    assert "look" not in processor.decode(expected["input_ids"][1])


def test_only_the_completion_is_trained(processor):
    talk = {"prompt": [turn("Hi"), {"role": "assistant", "content": "Hello."}, turn("Well?")], "completion": [YES]}
    batch = processor([talk, {"prompt": "Hi", "completion": "Yes."}, {"text": "Plain"}], labels=True)
    assert [trained(processor, batch, row) for row in range(3)] == ["Yes.<|im_end|>", "Yes.<|im_end|>", "Plain"]
    raw = processor([{"prompt": "1 + 1 =", "completion": " 2"}], labels=True, raw=True)
    assert (processor.decode(raw["input_ids"][0]), trained(processor, raw)) == ("1 + 1 = 2<|im_end|>", " 2<|im_end|>")


def test_a_tokenised_row_keeps_its_labels_and_loses_its_padding(processor):
    padded = {"input_ids": [5, 6, 7, 0], "labels": [-100, 6, 7, -100], "attention_mask": [1, 1, 1, 0]}
    masked = {"input_ids": torch.tensor([5, 6, 7]), "completion_mask": torch.tensor([0, 1, 1])}
    assert processor([padded, masked], labels=True)["labels"].tolist() == [[-100, 6, 7]] * 2


def test_ids_go_with_their_pictures(vision_model, processor):
    expected = processor([[turn(FIRST, SECOND, "Hi")]])
    whole = expected["input_ids"][0].tolist()
    short = [
        token
        for before, token in zip([None, *whole], whole, strict=False)
        if token != before or token != ID["<|image_pad|>"]
    ]
    for ids in (whole, short):
        torch.testing.assert_close(processor(ids, images=[FIRST, SECOND]), expected)
        torch.testing.assert_close(processor([{"input_ids": ids, "images": [FIRST, SECOND]}]), expected)
    reply = vision_model.generate(short, images=[FIRST, SECOND], max_tokens=4)
    assert reply == vision_model.generate("Hi", images=[FIRST, SECOND], max_tokens=4)
    with pytest.raises(zoo.InputError, match=r"the ids have 7 image and video tokens, and the pictures need \[6\]"):
        processor(whole, images=[FIRST])


@pytest.mark.filterwarnings("ignore:max_length leaves")
def test_truncation_at_every_length_cuts_no_picture(vision_model, processor):
    clip = {"type": "video", "video": [picture(8, 16, seed) for seed in range(4)], "sample_fps": 1}
    talk = [turn(FIRST, "and"), YES, turn(clip, SECOND), YES]
    whole, lengths = processor([talk], labels=True), set()
    expected, total = vision_model(**whole).logprobs, whole["input_ids"].shape[1]
    for most in range(1, total + 2):
        batch = processor([talk], labels=True, max_length=most)
        lengths.add(length := batch["input_ids"].shape[1])
        assert length <= most
        assert torch.equal(batch["labels"], whole["labels"][:, :length])
        assert batch["input_ids"][0, -1] != ID["<|vision_start|>"]
        torch.testing.assert_close(vision_model(**batch).logprobs, expected[:, :length], atol=1e-4, rtol=1e-4)
    assert total - 40 < len(lengths) < total
    assert max(lengths) == total


def test_a_row_that_is_longer_than_the_context_is_cut_to_fit(processor):
    talk = [turn("Hi"), YES, turn(picture(320, 320), SECOND, "x" * 2000), YES]
    batch = processor([talk], labels=True, max_length=100)
    assert (trained(processor, batch), "pixel_values" in batch) == ("Yes.<|im_end|>", False)
    with pytest.warns(UserWarning, match="no token to train on"):
        processor([talk], labels=True, max_length=5)


def test_left_padding_gives_the_last_tokens_logits_in_the_last_column(vision_model, processor):
    prompts = [[turn(FIRST, "Hi")], "Hi"]
    logits = vision_model(**processor(prompts, padding_side="left"), logits_to_keep=1).logits
    tiny.assert_equal(logits, torch.cat([vision_model(**processor([x]), logits_to_keep=1).logits for x in prompts]))


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"messages": [turn({"type": "image"})], "images": [FIRST, SECOND]}, {}, "2 images.*places for 1"),
        ({"messages": [turn("Hi")], "tools": "look"}, {}, "not JSON"), ({"messages": 3}, {}, "a text or"),
        ({"input_ids": [1, 2], "labels": [1]}, {}, '"labels" must'),
        ({"text": "Hi", "images": [FIRST]}, {}, "pictures"),
        ({"prompt": None}, {}, "only nulls"), ({"prompt": "Hi"}, {"max_length": 0}, "max_length"),
        ({"prompt": "Hi", "completion": None}, {"labels": True}, "completion is null"),
        ({}, {}, "remove_unused_columns=False"), ({"instruction": "Hi"}, {}, "keys.*instruction.*messages, prompt"),
        ({"prompt": "Hi"}, {"padding_side": "both"}, "padding_side"),
        ({"prompt": "Hi"}, {"images": [FIRST]}, "images="),
    ],
)  # fmt: skip
def test_a_bad_row_is_refused_with_its_cause(processor, row, options, message):
    with pytest.raises(zoo.InputError, match=message):
        processor([row], **options)


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"prompt": "Hi", "chosen": "Yes", "id": 1}, "chosen, id"),
        ({"prompt": "Hi", "role": "teacher"}, "role"),
        ({"messages": [turn("Hi")], "completion": "Yes", "completion_mask": [1]}, "completion, completion_mask"),
        ({"text": "Hi", "labels": [-100, 5], "tools": TOOLS}, "labels, tools"),
    ],
)
def test_a_column_that_is_not_read_is_named(processor, row, columns):
    with pytest.warns(UserWarning, match=f"columns {columns}$"):
        processor([row])


@pytest.mark.parametrize("format", ["torch", "numpy"])
def test_a_data_set_may_give_its_pictures_as_one_array(processor, format):
    import datasets

    rows = [{"prompt": "Hi", "images": [FIRST, picture(16, 24, 1)]}, {"prompt": "Hi", "images": []}]
    stored = datasets.Dataset.from_list(rows).with_format(format)
    torch.testing.assert_close(processor([stored[0], stored[1]]), processor(rows))


def test_an_empty_column_of_images_does_not_hide_the_image(processor):
    row = {"prompt": "Hi", "images": [], "image": FIRST}
    torch.testing.assert_close(processor([row]), processor("Hi", images=[FIRST]))

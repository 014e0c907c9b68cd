"""Input files that were saved beside an adapter."""

import json
import shutil

import pytest

import zoo
from tests import tiny
from tests.adapters import from_peft

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def adapt(tmp_path):
    def adapt(base):
        zoo.load(base, device="cpu").add_lora().save_adapter(tmp_path / "made")
        return tiny.Copy(tmp_path / "made", tmp_path / "lora")

    return adapt


def with_its_saved_forms(adapter, tmp_path):
    model = zoo.load(adapter, device="cpu")
    model.save(tmp_path / "merged")
    model.save_adapter(tmp_path / "again")
    return [model, *(zoo.load(tmp_path / name, device="cpu") for name in ("merged", "again"))]


def prompt_of(model):
    return model.processor([HI])["input_ids"][0].tolist()


def test_the_tokens_that_a_fine_tune_adds_are_one_id_each(checkpoint, tmp_path):
    import transformers

    from_peft(checkpoint("qwen3"), tmp_path / "lora", target_modules=["q_proj"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint("qwen3"))
    tokenizer.add_tokens(["<cite>", "</cite>"])
    tokenizer.save_pretrained(tmp_path / "lora")
    expected = tokenizer.encode("<cite>7</cite>")
    assert len(expected) == 3
    for model in with_its_saved_forms(tmp_path / "lora", tmp_path):
        assert model.processor.encode("<cite>7</cite>") == expected


def test_a_template_in_the_adapters_tokenizer_config_beats_the_bases_own_file(copy_of, adapt, tmp_path):
    base = copy_of("qwen3")
    (base.folder / "chat_template.jinja").write_text("base: {{ messages[0].content }}")
    adapter = adapt(base).edit("tokenizer_config.json", chat_template="tuned: {{ messages[0].content }}")
    for model in with_its_saved_forms(adapter, tmp_path):
        assert prompt_of(model) == model.processor.encode("tuned: Hi")


def test_an_adapters_tokenizer_without_a_template_keeps_the_bases(checkpoint, text_model, adapt, tmp_path):
    adapter = adapt(checkpoint("qwen3")).edit("tokenizer_config.json", eos_token="<|endoftext|>")
    for model in with_its_saved_forms(adapter, tmp_path):
        assert prompt_of(model) == prompt_of(text_model)
        assert model._reader.eos_ids == (tiny.ID["<|endoftext|>"],)


def test_the_adapters_sampling_comes_first(copy_of, adapt, tmp_path):
    base = copy_of("qwen3").edit("generation_config.json", do_sample=True, temperature=0.9)
    adapter = adapt(base).edit("generation_config.json", do_sample=True, temperature=0.3)
    for model in with_its_saved_forms(adapter, tmp_path):
        assert model._admission.defaults.sampling.temperature == 0.3


def test_the_adapters_image_settings_beat_the_bases_combined_file_and_its_video_settings_stay(copy_of, adapt, tmp_path):
    base = copy_of("qwen3_vl")
    images, videos = (base.folder / name for name in ("preprocessor_config.json", "video_preprocessor_config.json"))
    settings, small = json.loads(images.read_text()), {"shortest_edge": 64, "longest_edge": 256}
    base.edit("processor_config.json", image_processor=settings, video_processor=settings | {"image_mean": [0.1] * 3})
    images.unlink()
    videos.unlink()
    frames = {"type": "video", "video": [tiny.picture(8, 8)] * 2, "fps": 2}
    turns = [[tiny.turn(tiny.picture(32, 32), frames)]]
    before = zoo.load(base, device="cpu").processor(turns)
    adapter = adapt(base).edit("preprocessor_config.json", **settings | {"size": small})
    for model in with_its_saved_forms(adapter, tmp_path):
        inputs = model.processor(turns)
        assert inputs["image_grid_thw"].tolist() == [[1, 4, 4]] != before["image_grid_thw"].tolist()
        assert inputs["pixel_values_videos"].equal(before["pixel_values_videos"])


def test_saving_an_adapter_keeps_the_users_tokenizer_and_removes_files_that_would_beat_its_own(
    checkpoint, text_model, adapt, tmp_path
):
    (tmp_path / "out").mkdir()
    shutil.copy(checkpoint("qwen3") / "tokenizer.json", tmp_path / "out")
    (tmp_path / "out/chat_template.jinja").write_text("older: {{ messages[0].content }}")
    text_model.add_lora().save_adapter(tmp_path / "out")
    assert prompt_of(zoo.load(tmp_path / "out")) == text_model.processor.encode("older: Hi")
    adapter = adapt(checkpoint("qwen3")).edit("tokenizer_config.json", chat_template="new: {{ messages[0].content }}")
    zoo.load(adapter).save_adapter(tmp_path / "out")
    assert prompt_of(zoo.load(tmp_path / "out")) == text_model.processor.encode("new: Hi")
    assert (tmp_path / "out/tokenizer.json").exists()

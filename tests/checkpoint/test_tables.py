"""Tables of n-grams stay in their files, and only the rows that tokens ask for are read."""

import copy
import json
import pickle
import shutil
import subprocess
import sys

import pytest
import torch

import zoo
from tests import tiny
from tests.published import config_of
from tests.synthetic import synthesize
from tests.tiny import assert_equal, random_ids
from zoo.engine import limits
from zoo.memory.mapped import MappedFile

IDS = random_ids(1, 20)
TABLE = "model.language_model.layers.2.ple.ple_embedding."
SHARD = TABLE + "ngram_embedding.shard_{}.weight"


@pytest.fixture
def folder(copy_of):
    return copy_of("qwen4_exp")


def logits(source, **options):
    return zoo.load(source, device="cpu", **options)(IDS).logits


def test_only_the_rows_of_a_step_are_read_and_a_prompts_next_chunk_is_fetched_ahead(folder, monkeypatch):
    model, events = zoo.load(folder, device="cpu"), []
    read_at = MappedFile.read_at
    monkeypatch.setattr(limits, "PREFILL_CHUNK", {"cpu": 10})
    monkeypatch.setattr(MappedFile, "read_ahead_at", lambda _, offsets, size: events.extend(map(str, offsets)))
    monkeypatch.setattr(MappedFile, "read_at", lambda *given: events.append(given[1:]) or read_at(*given))
    model.layers[0].register_forward_pre_hook(lambda *_: events.append(None))
    model.generate(IDS[0], max_tokens=1)
    first_step, later = events[: events.index(None)], events[events.index(None) :]
    reads, later_reads = ([event for event in part if isinstance(event, tuple)] for part in (first_step, later))
    assert 20 < len(reads) <= 10 * 4 and {size for _, size in reads + later_reads} == {8 * 4}
    assert len(later_reads) > 20 and {str(offset) for offset, _ in later_reads} <= set(first_step)
    assert not any("ngram" in name for name in model.state_dict())


def test_a_table_in_one_tensor_loads(folder):
    expected, tensors = logits(folder), folder.tensors()
    whole = torch.cat([tensors.pop(SHARD.format(index)) for index in range(12)])
    assert torch.equal(logits(folder.store(tensors | {TABLE + "ngram_embedding.weight": whole})), expected)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (SHARD.format(10), None, r"lacks ngram_embedding\.shard_10\.weight"),
        (SHARD.format(3), lambda x: x[:, :4], r"shard_3\.weight must have rows of 8 floats"),
        (SHARD.format(3), lambda x: x.repeat(2, 1), "rows, and config.json makes it 512"),
        (SHARD.format(3), lambda x: x.to(torch.float8_e4m3fn), "shard_3.weight.*(quantised|FP8|F8)"),
        (TABLE + "layer_multipliers", None, "layer_multipliers as 3 integers"),
        (TABLE + "layer_multipliers", torch.Tensor.bfloat16, "was it cast to floats"),
        (TABLE + "ngram_heads_offsets", lambda x: x + 100, "reach outside the table"),
        (TABLE + "ngram_heads_vocab_sizes", torch.zeros_like, "reach outside the table"),
        (SHARD.format(13), lambda x: torch.ones(1, 8), r"no place for .*shard_13"),
    ],
)
def test_a_damaged_table_is_named(folder, name, change, message):
    tensors = folder.tensors()
    old = tensors.pop(name, None)
    with pytest.raises(zoo.ZooError, match=message):
        logits(folder.store(tensors | ({name: change(old).contiguous()} if change else {})))


def test_saving_in_another_dtype_copies_the_table_as_it_is(folder, tmp_path):
    original = folder.tensors()
    zoo.load(folder, device="cpu").save(tmp_path / "saved", dtype=torch.bfloat16)
    saved = tiny.load_file(tmp_path / "saved" / "model.safetensors")
    for name in (name for name in original if name.startswith(TABLE)):
        assert torch.equal(saved[name], original[name])


def test_a_model_outlives_its_folder_and_a_pickle_says_when_that_is_gone(folder, tmp_path):
    model = zoo.load(folder, device="cpu")
    expected, pickled = model(IDS).logits, pickle.dumps(model)
    assert torch.equal(pickle.loads(pickled)(IDS).logits, expected)
    model.save(folder.folder)
    assert torch.equal(logits(folder), expected)
    shutil.rmtree(folder)
    assert torch.equal(copy.deepcopy(model)(IDS).logits, expected)
    model.save(tmp_path / "again")
    assert torch.equal(logits(tmp_path / "again"), expected)
    with pytest.raises(zoo.CheckpointError, match="gone or has changed"):
        pickle.loads(pickled)


def test_a_model_with_random_weights_saves_a_table_that_transformers_reads(tmp_path):
    model = zoo.from_config(tiny.CONFIGS["qwen4_exp_text"] | {"initializer_range": 0.2}, device="cpu")
    model.save(tmp_path)
    assert_equal(model(IDS).logits, tiny.load_oracle(tmp_path)(IDS).logits)


def test_a_model_that_is_cut_before_its_table_saves_without_it(folder, tmp_path):
    model = zoo.load(folder, device="cpu", num_layers=2)
    model.save(tmp_path / "saved")
    assert_equal(model(IDS).logits, tiny.load_oracle(tmp_path / "saved")(IDS).logits)


def test_a_quantised_copy_keeps_its_table(folder, tmp_path):
    model = zoo.load(folder, device="cpu", quantize="int4")
    model.save(tmp_path / "saved")
    assert torch.equal(logits(tmp_path / "saved"), model(IDS).logits)


def test_an_adapter_that_holds_a_table_is_refused(checkpoint, tmp_path):
    import peft

    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["ple"])
    peft.get_peft_model(tiny.load_oracle(checkpoint("qwen4_exp_text")), config).save_pretrained(tmp_path)
    with pytest.raises(zoo.UnsupportedError, match="holds a table"):
        zoo.load(checkpoint("qwen4_exp_text"), adapter=tmp_path)


def test_embeddings_without_their_ids_are_refused(folder):
    model = zoo.load(folder, device="cpu")
    with pytest.raises(zoo.InputError, match="needs input_ids"):
        model(inputs_embeds=model.get_input_embeddings()(IDS))


MEASURE = """
import json, sys, torch, zoo
from tests.process_memory import peak_memory
model = zoo.load(sys.argv[1], device="cpu")
model.generate(torch.randint(256, (3000,)), max_tokens=4, ignore_eos=True)
print(json.dumps(peak_memory()))
"""


@pytest.mark.slow
def test_memory_does_not_depend_on_a_table_of_102_gigabytes(metadata, tmp_path):
    published = config_of(metadata("Qwen3.8-Flash-Next"))["text_config"]
    of_table = {key: value for key, value in published.items() if "ngram" in key or key == "ple_embed_dim"}
    config = tiny.CONFIGS["qwen4_exp_text"] | of_table | {"ple_layer_ids": [1], "max_position_embeddings": 4096}
    (tmp_path / "source").mkdir()
    (tmp_path / "source" / "config.json").write_text(json.dumps(config))
    synthesize(tmp_path / "source", tmp_path / "published")
    synthesize(tmp_path / "source", tmp_path / "small", ngram_vocab_size_base=1000)
    peaks = []
    for name in ("small", "published", "small"):  # The first run compiles the kernels.
        run = subprocess.run([sys.executable, "-c", MEASURE, tmp_path / name], capture_output=True, text=True)
        assert run.returncode == 0, run.stderr[-2000:]
        peaks.append(json.loads(run.stdout))
    assert sum(file.stat().st_size for file in (tmp_path / "published").iterdir()) > 102e9
    shutil.rmtree(tmp_path)
    assert abs(peaks[1] - peaks[2]) < 30e6

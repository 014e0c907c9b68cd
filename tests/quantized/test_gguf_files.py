"""Finding GGUF files, and refusing damaged ones. These are written with the gguf package's writer."""

import json
import random
import struct
import time
import warnings
from unittest import mock

import gguf
import numpy as np
import pytest
import torch
from click.testing import CliRunner

import zoo
from tests import tiny
from tests.kernels.test_packed import random_matrix
from tests.quantized.common import IDS
from zoo.cli import main
from zoo.gguf_format import files
from zoo.inputs.byte_pairs import BYTE_OF_CHARACTER
from zoo.loading.options import LoadOptions
from zoo.loading.plan import with_harmless_rounding

SIZES = {
    "block_count": 1, "context_length": 512, "embedding_length": 32, "feed_forward_length": 64,
    "attention.head_count": 2, "attention.head_count_kv": 1, "attention.layer_norm_rms_epsilon": 1e-6,
}  # fmt: skip
SHAPES = {
    "token_embd": (288, 32), "output_norm": (32,), "blk.0.attn_norm": (32,), "blk.0.ffn_norm": (32,),
    "blk.0.attn_q": (32, 32), "blk.0.attn_k": (16, 32), "blk.0.attn_v": (16, 32), "blk.0.attn_output": (32, 32),
    "blk.0.attn_q_norm": (16,), "blk.0.attn_k_norm": (16,),
    "blk.0.ffn_gate": (64, 32), "blk.0.ffn_up": (64, 32), "blk.0.ffn_down": (32, 64),
}  # fmt: skip
TOKENS = [*sorted(BYTE_OF_CHARACTER), *tiny.ID, "zq"]


def write(path, architecture="qwen3", keys=None, shapes=None, seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    writer, rng = gguf.GGUFWriter(path, architecture), np.random.default_rng(seed)
    metadata = {f"{architecture}.{key}": value for key, value in SIZES.items()} | {
        "tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "qwen2", "tokenizer.ggml.merges": ["z q"],
        "tokenizer.ggml.tokens": TOKENS + [f"[PAD{index}]" for index in range(len(TOKENS), 288)],
        "tokenizer.ggml.token_type": [1] * 256 + [3] * 7 + [4, 4, 1] + [5] * (288 - len(TOKENS)),
        "tokenizer.ggml.eos_token_id": tiny.ID["<|im_end|>"], "tokenizer.chat_template": tiny.TEMPLATE,
    }  # fmt: skip
    for key, value in (metadata | (keys or {})).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, shape in (SHAPES | (shapes or {})).items():
        kind = gguf.GGMLQuantizationType.Q8_0 if len(shape) > 1 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(
            f"{name}.weight", gguf.quantize(rng.normal(size=shape).astype(np.float32), kind), raw_dtype=kind
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "folder" / "model-Q8_0.gguf")


def test_embeddings_take_the_files_pooling_and_end_token(tmp_path):
    def load(pooling):
        keys = {"qwen3.pooling_type": int(pooling), "tokenizer.ggml.add_eos_token": True}
        return zoo.load(write(tmp_path / f"{int(pooling)}.gguf", keys=keys), device="cpu")

    for pooling, pool in ((gguf.PoolingType.LAST, "last"), (gguf.PoolingType.MEAN, "mean")):
        model = load(pooling)
        states = model.features([*model.processor.encode("Hi"), tiny.ID["<|im_end|>"]], pool=pool)["final"]
        tiny.assert_equal(model.embed("Hi"), torch.nn.functional.normalize(states))
    with pytest.raises(zoo.UnsupportedError, match="pooling_type 4"):
        load(gguf.PoolingType.RANK).embed("Hi")


def test_the_file_gives_the_tokenizer_the_template_and_the_sampling(tmp_path):
    model = zoo.load(write(tmp_path / "a.gguf", keys={"general.sampling.temp": 0.6, "general.sampling.top_k": 20}))
    assert model.processor.encode("<think>zq") == [tiny.ID["<think>"], len(TOKENS) - 1]
    assert model._reader.vocabulary.size == len(TOKENS)
    model.save(tmp_path / "saved")
    assert json.loads((tmp_path / "saved/generation_config.json").read_text()) == {
        "temperature": 0.6, "top_k": 20, "do_sample": True, "eos_token_id": [tiny.ID["<|im_end|>"], 256],
    }  # fmt: skip
    replies = (own.generate("Hi", seed=1, max_tokens=4).tokens for own in (model, zoo.load(tmp_path / "saved")))
    assert next(replies) == next(replies)


def test_without_sampling_settings_a_qwen_model_samples_as_the_published_ones_do(path):
    model = zoo.load(path)
    assert len({tuple(model.generate("Hi", seed=seed, max_tokens=30, ignore_eos=True).tokens) for seed in range(5)}) > 1
    assert json.loads(model._saver._origin.files["generation_config.json"])["temperature"] == 0.6


@pytest.mark.parametrize(
    ("block_kinds", "rounds_six_bits"), [(["Q6_K", "Q4_K", "Q4_K"], True), (["Q4_K", "Q6_K", "Q8_0"], False)]
)
def test_six_bits_meet_rounded_inputs_only_if_the_blocks_mostly_have_fewer(block_kinds, rounds_six_bits):
    def stored(kind, rows):
        return mock.Mock(quantization=kind.lower(), shape=(rows, 256))

    tensors = {f"layers.{index}.weight": stored(kind, 10) for index, kind in enumerate(block_kinds)}
    tensors["embed_tokens.weight"] = stored("Q6_K" if rounds_six_bits else "Q4_K", 1000)
    unset = dict.fromkeys(["dtype", "num_layers", "max_pixels", "cache_memory", "cache_dtype", "prefix_memory"])
    options = LoadOptions.parse(device="cpu", kernels="auto", vision=True, quantize=None, **unset)
    kernels = with_harmless_rounding(options, zoo.models.Config.read(tiny.CONFIGS["qwen3"]), tensors).kernels
    x = torch.randn(3, 256)
    for format, is_rounded in (("q6_k", rounds_six_bits), ("q5_k", True)):
        weights = [random_matrix(4, 256, format=format)]
        assert torch.equal(kernels.project(x, weights)[0], zoo.kernels.project(x, weights)[0]) != is_rounded


def test_it_is_found_by_its_folder_and_by_its_contents(path):
    expected = zoo.load(path)(IDS).logits
    assert torch.equal(zoo.load(path.parent)(IDS).logits, expected)
    assert torch.equal(zoo.load(write(path.with_name("sha256-0123")))(IDS).logits, expected)
    assert torch.equal(zoo.load(path.parent, config=path)(IDS).logits, expected)
    assert zoo.from_config(path).processor.encode("zq") == [len(TOKENS) - 1]
    write(path.with_name("model-Q4_0.GGUF"))
    with pytest.raises(zoo.CheckpointError, match=r"name one of model-Q4_0\.GGUF, model-Q8_0\.gguf"):
        zoo.load(path.parent)
    with pytest.raises(zoo.ModelNotFoundError, match="no model or folder"):
        zoo.load(path.with_name("absent.gguf"))


def test_only_the_named_variant_is_downloaded_and_then_needs_no_hub(hub, tmp_path):
    for seed, variant in enumerate(("Q8_0", "Q4_K_M", "UD-Q4_K_M")):
        write(tmp_path / "repository" / f"model-{variant}.gguf", seed=seed)
    hub.repositories["some/model-GGUF"] = tmp_path / "repository"
    logits = zoo.load("some/model-GGUF:q4_k_m")(IDS).logits
    assert hub.downloads == ["model-Q4_K_M.gguf"]
    assert torch.equal(logits, zoo.load(tmp_path / "repository/model-Q4_K_M.gguf")(IDS).logits)
    with pytest.raises(zoo.ModelNotFoundError, match='no variant "Q3_K_M"; it has Q4_K_M, Q8_0, UD-Q4_K_M'):
        zoo.load("some/model-GGUF:Q3_K_M")
    with pytest.raises(zoo.UnsupportedError, match='name one, as in "some/model-GGUF:Q4_K_M"'):
        zoo.load("some/model-GGUF")
    hub.requests.clear()
    assert torch.equal(zoo.load("hf.co/some/model-GGUF:Q4_K_M")(IDS).logits, logits)
    assert hub.requests == []


@pytest.mark.parametrize(
    ("variant", "chosen"),
    [
        ("Q4_K_M", "Qwen3-4B-Q4_K_M.gguf"),
        ("f16", "qwen3-4b.f16.gguf"),
        ("BF16", "BF16/Qwen3-4B-BF16-00001-of-00002.gguf"),
        ("UD-Q4_K_XL", "Qwen3-4B-UD-Q4_K_XL.gguf"),
        ("Q4_K_XL", "Qwen3-4B-UD-Q4_K_XL.gguf"),
        ("Q5_K_M", "Qwen3-NEO-Imatrix-Q5_K_M.gguf"),
        ("Q6_K", "qwen3-q6_k-imat.gguf"),
        ("IQ4_XS", "Qwen3-4B.i1-IQ4_XS.gguf"),
        ("qwen3-4b.f16.gguf", "qwen3-4b.f16.gguf"),
    ],
)
def test_variants_are_told_apart_in_the_names_that_publishers_use(variant, chosen):
    names = [
        "Qwen3-4B-Q4_K_M.gguf", "qwen3-4b.f16.gguf", "mmproj-F16.gguf", "mmproj-BF16.gguf", "imatrix.gguf",
        "BF16/Qwen3-4B-BF16-00002-of-00002.gguf", "BF16/Qwen3-4B-BF16-00001-of-00002.gguf",
        "Qwen3-4B-UD-Q4_K_XL.gguf", "Qwen3-4B.i1-IQ4_XS.gguf", "mtp-Qwen3-4B-Q4_K_M.gguf",
        "Qwen3-NEO-Imatrix-Q5_K_M.gguf", "qwen3-q6_k-imat.gguf",
    ]  # fmt: skip
    assert files.choose_variant(names, variant, "here") == chosen


def test_the_commands_take_it(path, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"id": "a", "text": "Hello"}\n')
    features = ["features", str(path), str(tmp_path / "rows.jsonl"), "--out", str(tmp_path / "out")]
    assert "GGUF, " in CliRunner().invoke(main, ["info", str(path)]).stdout
    for arguments in (["generate", str(path), "Hi", "--max-tokens=2"], features, features):
        result = CliRunner().invoke(main, arguments)
        assert result.exit_code == 0, result.output
    write(path.with_name("other.gguf"), seed=1).replace(path)
    assert "another checkpoint" in CliRunner().invoke(main, features).stderr


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architecture": "gemma3"}, 'architecture "gemma3"'),
        ({"keys": {"qwen3.block_count": 2**31 - 1}}, "qwen3.block_count"),
        ({"keys": {"qwen3.block_count": 2}}, "lacks layers.1"),
        ({"keys": {"qwen3.embedding_length": "wide"}}, "qwen3.embedding_length"),
        ({"keys": {"qwen3.attention.head_count_kv": 3}}, r"num_key_value_heads.* in .*a\.gguf"),
        ({"keys": {"qwen3.attention.head_count_kv": [1]}}, "Ollama's own layout"),
        ({"shapes": {"cls.output": (2, 32)}}, "reranker"),
        ({"keys": {"qwen3.attention.causal": False}}, "qwen3.attention.causal"),
        ({"keys": {"qwen3.rope.scaling.type": "linear"}}, "linear"),
        ({"keys": {"tokenizer.ggml.pre": "tekken"}}, "tekken"),
        ({"keys": {"tokenizer.ggml.merges": ["no pe"]}}, r"a\.gguf/tokenizer.json is not a tokenizer"),
        ({"keys": {"tokenizer.ggml.token_type": [1]}}, "token_type"),
        ({"shapes": {"blk.0.attn_sinks": (2,)}}, "blk.0.attn_sinks.weight, for which zoo knows no place"),
        ({"shapes": {"blk.0.ffn_up": (32, 32)}}, r"up_proj.weight has shape \[32, 32\]"),
    ],
)
def test_an_inconsistent_file_is_named(tmp_path, changes, message):
    with pytest.raises(zoo.ZooError, match=message):
        zoo.load(write(tmp_path / "a.gguf", **changes))


def test_an_unknown_setting_is_warned_of(tmp_path):
    with pytest.warns(UserWarning, match="qwen3.logit_scale"):
        zoo.load(write(tmp_path / "a.gguf", keys={"qwen3.logit_scale": 2.0}))


def after(contents, text, skip=0):
    return contents.index(text.encode()) + len(text) + skip


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (lambda data: 4, struct.pack("<I", 1), "version 1"),
        (lambda data: 4, struct.pack(">I", 3), "big-endian"),
        (lambda data: 8, struct.pack("<Q", 2**60), "counts .* tensors"),
        (lambda data: 16, struct.pack("<Q", 2**60), "counts .* keys"),
        (lambda data: 24, struct.pack("<Q", 2**60), "counts .* bytes"),
        (lambda data: after(data, "ggml.tokens", 8), struct.pack("<Q", 2**40), "counts .* elements"),
        (lambda data: after(data, "ffn_up.weight"), struct.pack("<I", 2**31), "counts"),
        (lambda data: after(data, "ffn_up.weight", 4), struct.pack("<Q", 2**62), "ffn_up.weight has the shape"),
        (lambda data: after(data, "ffn_up.weight", 20), struct.pack("<I", 99), "ffn_up.weight .* the type 99"),
        (lambda data: after(data, "ffn_up.weight", 20), struct.pack("<I", 24), "ffn_up.weight .* I8, which"),
        (lambda data: after(data, "ffn_up.weight", 24), struct.pack("<Q", 0), "overlaps"),
        (lambda data: 0, b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_a_damaged_header_is_named(path, place, value, message):
    data = bytearray(path.read_bytes())
    start = place(data)
    data[start : start + len(value)] = value
    path.write_bytes(data)
    with pytest.raises(zoo.ZooError, match=message):
        zoo.load(path)


def test_a_file_that_is_cut_anywhere_says_so(path):
    data = path.read_bytes()
    for length in (0, 3, 30, *random.Random(0).sample(range(31, len(data)), 30), len(data) - 1):
        path.write_bytes(data[:length])
        with pytest.raises(
            zoo.CheckpointError, match=r"model-Q8_0\.gguf (ends|is empty|is not a GGUF).*download it again"
        ):
            zoo.load(path)


def test_random_damage_to_the_header_gives_a_model_or_zoos_error(path):
    data, rng, outcomes = path.read_bytes(), random.Random(0), set()
    table, vocabulary = data.index(b"token_embd.weight"), data.index(b"tokenizer.ggml.tokens")
    places = [*range(vocabulary + 60), *range(table - 10, after(data, "ffn_down.weight", 32))]
    for index in range(400):
        damaged, start = bytearray(data), rng.choice(places)
        change = rng.choice([bytes([rng.randrange(256)]), bytes([data[start] ^ 1]), b"\xff" * 4, b"\0" * 4])
        damaged[start : start + len(change)] = change
        (file := path.with_name(f"{index}.gguf")).write_bytes(damaged)
        began = time.process_time()
        try:
            with warnings.catch_warnings(action="ignore"):
                outcomes.add(type(zoo.load(file, device="cpu")))
        except zoo.ZooError as error:
            outcomes.add(type(error))
        assert time.process_time() - began < 30, start  # No count is followed for as long as it says.
    assert outcomes >= {zoo.Model, zoo.CheckpointError, zoo.UnsupportedError}

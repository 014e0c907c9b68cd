"""GGUF files that llama.cpp's converter and its programs wrote."""

import functools
import re
import unicodedata
import warnings

import numpy as np
import pytest
import torch

import zoo
from tests import llama_cpp, tiny
from tests.parity.test_trained import PROMPTS, served
from tests.quantized import common, tools
from tests.quantized.common import GREEDY, IDS, inputs_for, weights_of
from tests.tiny import assert_equal
from zoo.gguf_format.header import Header
from zoo.gguf_format.input_files import input_files
from zoo.inputs.vocabulary import Vocabulary
from zoo.kernels.compare import relative_error
from zoo.kernels.formats.gguf import PACKINGS
from zoo.saving.quantized import quantized_weights

pytestmark = pytest.mark.slow

FAMILIES = ["llama", "qwen3", "qwen3_moe", *tiny.VISION_FAMILIES]
OTHER_LAYOUTS = {  # by their names: the family, and the converter's flags
    "qwen3_5 merged": ("qwen3_5", "--outtype=f32"),
    "qwen3_5 merged Q8_0": ("qwen3_5", "--outtype=q8_0"),
    "qwen3_5_moe fused": ("qwen3_5_moe", "--outtype=f32", "--fuse-qkv", "--fuse-gate-up-exps"),
    "llama fused": ("llama", "--outtype=f32", "--fuse-qkv"),
    "qwen3 F16": ("qwen3", "--outtype=f16"),
    "qwen3_5 BF16": ("qwen3_5", "--outtype=bf16"),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Each family's folder has its `source`, its F32.gguf and any mmproj, and its other layouts."""
    root, jobs = tmp_path_factory.mktemp("gguf"), []
    for family in (*FAMILIES, "qwen2"):
        (root / family).mkdir()
        source = root / family / "source"
        source.symlink_to(common.write_wide(family, root / f"wide-{family}"))
        jobs.append([source, "--outtype=f32", "--unmerged", f"--outfile={root / family}/F32.gguf"])
        if family in tiny.VISION_FAMILIES:
            jobs.append([source, "--outtype=f32", "--mmproj", f"--outfile={root / family}/mmproj-F32.gguf"])
    jobs += [
        [root / family / "source", *flags, f"--outfile={root / family / name}.gguf"]
        for name, (family, *flags) in OTHER_LAYOUTS.items()
    ]
    jobs.append([root / "qwen3_vl/source", "--outtype=q8_0", "--mmproj", f"--outfile={root}/mmproj-Q8_0.gguf"])
    nvfp4 = tools.write_compressed_tensors(root / "qwen3_moe/source", root / "nvfp4", "NVFP4")
    jobs.append([nvfp4, "--outtype=f32", f"--outfile={root}/NVFP4.gguf"])
    llama_cpp.convert(*jobs)
    return root


@pytest.fixture(scope="module")
def quantised(root):
    @functools.cache
    def write(family, kind, *flags):
        path = root / family / f"{kind}-{len(flags)}.gguf"
        llama_cpp.program("llama-quantize", *flags, root / family / "F32.gguf", path, kind, 1)
        return path

    return write


def as_llama_cpp_decodes(path):
    llama_cpp.program(
        "llama-quantize", "--allow-requantize", path, plain := path.with_name(f"decoded-{path.name}"), "F32", 1
    )
    model = zoo.load(plain, device="cpu")
    assert not quantized_weights(model.network)
    return weights_of(model)


@pytest.mark.parametrize("name", [*FAMILIES, "qwen2", "qwen3_5 merged", "qwen3_5_moe fused", "llama fused"])
def test_a_converted_model_equals_its_source_in_transformers(root, name):
    folder = root / name.split()[0]
    with warnings.catch_warnings(action="error"):
        model = zoo.load(folder / f"{name if name in OTHER_LAYOUTS else 'F32'}.gguf", device="cpu")
    source, inputs = zoo.load(folder / "source", device="cpu"), inputs_for(model)
    assert bool(model.config.vision) == (folder.name in tiny.VISION_FAMILIES)
    torch.testing.assert_close(dict(inputs), dict(inputs_for(source)))
    expected = tiny.load_oracle(folder / "source")(**inputs, logits_to_keep=8).logits
    assert_equal(model(**inputs, logits_to_keep=8).logits, expected)
    if "3_5" in name:
        heads = [own._runtime.load_draft_head(own.network).state_dict() for own in (model, source)]
        torch.testing.assert_close(*heads)


@pytest.mark.parametrize("name", ["qwen3 F16", "qwen3_5 BF16", "qwen3_5 merged Q8_0"])
def test_the_converters_narrower_types_are_close_to_the_source(root, tmp_path, name):
    folder = root / name.split()[0]
    model = zoo.load(folder / f"{name}.gguf", device="cpu")
    assert 0 < relative_error(model(IDS).logits, zoo.load(folder / "source", device="cpu")(IDS).logits) < 0.05
    common.assert_logits_equal_transformers(model, tmp_path)


def test_every_type_decodes_to_the_bits_of_llama_cpp_and_they_mix(quantised, tmp_path):
    places = [
        f"blk.{block}.{name}"
        for block in (0, 1)
        for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    ]
    flags = [
        word
        for place, kind in zip(places, PACKINGS, strict=False)
        for word in ("--tensor-type", f"{place}.weight={kind}")
    ]
    path = quantised("qwen3", "Q4_K_M", *flags)
    model = zoo.load(path, device="cpu", **common.UNROUNDED)
    assert {weight.format for weight in quantized_weights(model.network).values()} == PACKINGS.keys()
    torch.testing.assert_close(weights_of(model), as_llama_cpp_decodes(path), rtol=0, atol=0)
    common.assert_mapped(model, path)
    common.assert_logits_equal_transformers(model, tmp_path)


@pytest.mark.parametrize("family", ["llama", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"])
def test_q4_k_m_is_exact_and_takes_every_option(quantised, pair, tmp_path, monkeypatch, family):
    monkeypatch.setattr("zoo.checkpoint.assignment.CHUNK", 1)
    model = zoo.load(path := quantised(family, "Q4_K_M"), device="cpu", **common.UNROUNDED)
    torch.testing.assert_close(weights_of(model), as_llama_cpp_decodes(path), rtol=0, atol=0)
    common.assert_logits_equal_transformers(model, tmp_path / "decoded")
    common.assert_every_option_works(path, tmp_path)
    assert pair.run(common.agrees_on_a_mesh, path) == [0, 1]


def test_triton_multiplies_the_blocks(quantised):
    common.assert_triton_agrees(quantised("qwen3_5_moe", "Q4_K_M"))


def test_other_types_become_int8_with_a_notice(quantised):
    path = quantised("qwen3_5_moe", "IQ3_S")
    with pytest.warns(UserWarning, match=r"do not read IQ3_S.*int8.*take [\d.]+ MB in place of"):
        model = zoo.load(path, device="cpu")
    ours, theirs = weights_of(model), as_llama_cpp_decodes(path)
    converted = [name for name, weight in quantized_weights(model.network).items() if weight.format == "int8"]
    assert any(".experts." in name for name in converted)
    theirs |= {name: zoo.kernels.quantize(theirs[name], "int8").dequantize() for name in converted}
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_nvfp4_is_converted_with_its_factors(root):
    with pytest.warns(UserWarning, match="do not read NVFP4"):
        ours = weights_of(zoo.load(root / "NVFP4.gguf", device="cpu"))
    theirs = weights_of(zoo.load(root / "nvfp4/model", device="cpu"))
    for name, weight in theirs.items():
        expert = re.fullmatch(r"(.*\.experts)\.(\d+)\.(\w+)\.weight", name)  # GGUF stacks the experts.
        converted = ours[f"{expert[1]}.{expert[3]}"][int(expert[2])] if expert else ours[name]
        assert (converted - weight).abs().max() <= weight.abs().max() / 127, name  # That is one step of int8.


def test_the_tower_can_be_named_and_can_be_quantised(root, tmp_path):
    model = zoo.load(root / "qwen3_vl/F32.gguf", device="cpu", mmproj=root / "mmproj-Q8_0.gguf")
    assert {name.split(".")[1] for name in quantized_weights(model.network)} == {"visual"}
    common.assert_logits_equal_transformers(model, tmp_path)
    with pytest.raises(zoo.CheckpointError, match=r"not the vision tower of .* deepstack"):
        zoo.load(root / "qwen3_5/F32.gguf", mmproj=root / "mmproj-Q8_0.gguf")
    with pytest.raises(zoo.CheckpointError, match="holds a vision tower"):
        zoo.load(root / "mmproj-Q8_0.gguf")


def test_a_split_model_loads_from_any_part_and_from_the_hub_with_its_tower(root, quantised, hub, tmp_path):
    repository, whole = tmp_path / "repository", quantised("qwen3_5", "Q4_K_M")
    (repository / "Q4_K_M").mkdir(parents=True)
    llama_cpp.program("llama-gguf-split", "--split-max-tensors", 20, whole, repository / "Q4_K_M/model-Q4_K_M")
    (repository / "mmproj-F32.gguf").write_bytes((root / "qwen3_5/mmproj-F32.gguf").read_bytes())
    parts, hub.repositories["some/model-GGUF"] = sorted(repository.glob("Q4_K_M/*")), repository
    expected = zoo.load(whole, device="cpu")
    assert zoo.load("some/model-GGUF:Q4_K_M", vision=False).config.vision is None
    assert len(hub.downloads) == len(parts) > 1
    for source in (parts[-1], parts[0].parent, "some/model-GGUF:Q4_K_M"):
        model = zoo.load(source, device="cpu")
        assert torch.equal(model(**inputs_for(model)).logits, expected(**inputs_for(expected)).logits)
    parts[1].unlink()
    with pytest.raises(zoo.CheckpointError, match=f"{parts[1].name} is missing"):
        zoo.load(parts[0])
    with pytest.raises(zoo.CheckpointError, match="is part 1 of"):
        zoo.load(parts[0].rename(tmp_path / "renamed.gguf"))


@pytest.mark.parametrize("name", ["qwen2", "qwen35", "llama-bpe", "llama-spm", "gpt-2"])
def test_tokenizers_give_the_ids_that_llama_cpp_tests_for(name):
    path = llama_cpp.source() / "models" / f"ggml-vocab-{name}.gguf"
    vocabulary = Vocabulary(input_files(Header.read(path).metadata, None)["tokenizer.json"].decode(), path)
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(lines) > 40
    for text, line in zip(texts, lines, strict=False):
        if "qwen" not in name or unicodedata.is_normalized("NFC", text):  # llama.cpp leaves out Qwen's normalisation.
            assert vocabulary.encode(text) == list(map(int, line.split())), text


def test_trained_smollm2_follows_llama_cpp(tmp_path):
    source, path = served("SmolLM2-135M"), tmp_path / "smol.gguf"
    llama_cpp.convert([source, "--outtype=f32", f"--outfile={tmp_path}/F32.gguf"])
    llama_cpp.program("llama-quantize", tmp_path / "F32.gguf", path, "Q4_K_M")
    original, model = zoo.load(source, device="cpu"), zoo.load(path, device="cpu", **common.UNROUNDED)
    assert model.generate(PROMPTS[0], **GREEDY).prompt_tokens == original.generate(PROMPTS[0], **GREEDY).prompt_tokens
    assert model.generate("Say hello.", max_tokens=100).finish_reason == "stop"
    llama_cpp.program("llama-quantize", "--allow-requantize", path, decoded := tmp_path / "decoded.gguf", "F32")

    def llama_cpp_predicts(file, prompt):
        out = tmp_path / f"{file.stem}-{len(prompt)}"
        llama_cpp.program(
            "llama-debug", "--model", file, "--prompt", prompt, "--save-logits", "--logits-output-dir", out
        )
        assert model.processor.encode(prompt) == np.fromfile(next(out.glob("*-tokens.bin")), np.int32).tolist()
        return torch.from_numpy(np.fromfile(next(out.glob(f"*{file.stem}.bin")), np.float32)).log_softmax(0)

    def divergence(first, second):
        return float((first.exp() * (first - second)).sum())

    for prompt in PROMPTS[2:5]:
        ours = model(torch.tensor([model.processor.encode(prompt)])).logits[0, -1].log_softmax(0)
        packed, exact = llama_cpp_predicts(path, prompt), llama_cpp_predicts(decoded, prompt)
        assert divergence(exact, ours) < 1e-5
        # On packed weights llama.cpp rounds its activations, which is all that sets it apart.
        assert divergence(packed, ours) < 1.1 * divergence(packed, exact) < 0.02

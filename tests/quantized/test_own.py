"""What zoo quantises itself: the mixture of formats, calibration, saving, the int8 cache and experts on the host."""

import json
import statistics
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

import zoo
from tests import tiny
from tests.quantized import common
from tests.quantized.common import GREEDY, IDS
from tests.tiny import assert_equal, gradients
from zoo.cli import main
from zoo.cli.info import weight_bytes
from zoo.kernels.compare import relative_error
from zoo.loading.plan import with_fused_experts
from zoo.loading.recipes import choose_formats
from zoo.saving.quantized import quantized_weights

TEXT = " ".join(f"Line {number} says {'ab' * (number % 5)} and then stops." for number in range(80))


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return common.write_wide("qwen3_5_moe", tmp_path_factory.mktemp("wide"))


@pytest.mark.parametrize(("recipe", "tower"), [("int4", "int8"), ("int8", "int4")])
def test_every_option_works(wide, tmp_path, recipe, tower):
    common.assert_every_option_works(wide, tmp_path, quantize=recipe, quantize_vision=tower)
    saved = zoo.load(tmp_path / "saved", device="cpu", **common.UNROUNDED)
    assert any(".visual.blocks." in name for name in quantized_weights(saved.network))
    common.assert_logits_equal_transformers(saved, tmp_path / "decoded")


@pytest.mark.parametrize("name", ["Qwen3-0.6B", "Qwen3-32B", "Qwen3-30B-A3B", "Qwen3.5-0.8B", "Qwen3.5-35B-A3B"])
def test_the_mixture_fills_the_bytes_of_plain_int4_and_favours_what_is_sensitive(metadata, name):
    network = zoo.from_config(with_fused_experts(zoo.models.Config.read(metadata(name))), device="meta").network
    assert 0.995 < weight_bytes(network, "int4") / weight_bytes(network, "int4_plain") <= 1
    formats = choose_formats(network, "int4")
    assert {format for name, format in formats.items() if "v_proj" in name} <= {"affine6", "int8"}
    assert "affine4" in formats.values()


def test_plain_int4_has_the_codes_of_the_public_function(checkpoint):
    model, plain = (zoo.load(checkpoint("qwen3"), device="cpu", quantize=recipe) for recipe in ("int4_plain", None))
    for name, weight in quantized_weights(model.network).items():
        expected = zoo.kernels.quantize(plain.network.get_parameter(name), "int4" if ".layers." in name else "int8")
        assert torch.equal(weight.dequantize(), expected.dequantize())


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "qwen3_5_moe"])
def test_calibration_lowers_the_error_on_text_of_its_kind(tmp_path, family):
    source = common.write_wide(family, tmp_path)
    exact, plain, calibrated = (
        zoo.load(source, device="cpu", **options)
        for options in ({}, {"quantize": "int4"}, {"quantize": "int4", "calibration": TEXT})
    )
    ids = torch.tensor([exact.processor.encode("Line 95 says abab and then stops. Line 96 says ab and then stops.")])
    before, after = (
        statistics.median(map(relative_error, own(ids).hidden[0], exact(ids).hidden[0])) for own in (plain, calibrated)
    )
    assert after < 0.9 * before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int4", "calibration": "notes.txt"}, "needs 512 or more; give the text itself"),
        ({"quantize": "int4", "calibration": Path("notes.txt")}, "must be a string"),
        ({"quantize": "int8", "calibration": TEXT}, 'goes with quantize="int4"'),
        ({"quantize": "int4", "calibration": TEXT, "max_memory": "1TB"}, "zoo quantize"),
        ({"quantize_vision": "int8"}, "needs a vision tower"),
        ({"quantize_vision": True}, "quantize_vision must be"),
        ({"experts_device": "cuda"}, 'must be "cpu"'),
        ({"experts_device": "cpu", "max_memory": "1TB"}, "cannot be combined"),
        ({"cache_dtype": "int4"}, "bfloat16, int8"),
        ({"mmproj": "tower.gguf"}, "goes with a GGUF model"),
    ],
)
def test_options_that_do_not_fit_are_named(checkpoint, options, message):
    with pytest.raises(zoo.InputError, match=message):
        zoo.load(checkpoint("qwen3"), device="cpu", **options)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_the_command_writes_what_loading_would_make(checkpoint, tmp_path, monkeypatch, encoding):
    monkeypatch.setattr("zoo.cli.quantize._SHARD_BYTES", 20_000)
    (tmp_path / "text").write_text(TEXT, encoding)
    source, out = checkpoint("qwen3_vl_moe"), tmp_path / "out"
    result = CliRunner().invoke(main, ["quantize", str(source), str(out), "--calibration", str(tmp_path / "text")])
    assert result.exit_code == 0, result.output
    model = zoo.load(out, device="cpu")
    assert torch.equal(model(IDS).logits, zoo.load(source, device="cpu", quantize="int4", calibration=TEXT)(IDS).logits)
    common.assert_mapped(model, out)
    assert json.loads((out / "config.json").read_text())["quantization_config"]["version"] == 1
    assert {path.name for path in tmp_path.iterdir()} == {"text", "out"}
    for arguments, message in (
        ([source, source], "would be lost"),
        ([out, tmp_path / "again"], "quantised already"),
        ([source, tmp_path / "again", "--calibration", "absent.txt"], "absent.txt: No such file"),
    ):
        assert message in CliRunner().invoke(main, ["quantize", *map(str, arguments)]).stderr


@pytest.mark.parametrize("family", ["qwen3", "llama", "qwen3_5_text"])
def test_transformers_reads_saved_int8_as_compressed_tensors(tmp_path, family):
    model = zoo.load(common.write_wide(family, tmp_path), device="cpu", quantize="int8")
    model.save(tmp_path / "saved")
    settings = json.loads((tmp_path / "saved/config.json").read_text())["quantization_config"]
    assert settings["quant_method"] == "compressed-tensors"
    assert_equal(tiny.load_oracle(tmp_path / "saved")(IDS).logits, model(IDS).logits)
    common.assert_mapped(zoo.load(tmp_path / "saved", device="cpu"), tmp_path / "saved")


def test_a_quantised_model_never_replaces_its_original(copy_of):
    source = copy_of("qwen3")
    with pytest.raises(zoo.StorageError, match="holds the original weights"):
        zoo.load(source, quantize="int4").save(source)
    assert not quantized_weights(zoo.load(source).network)


def test_version_1_of_the_saved_layout_still_opens():
    model = zoo.load(Path(__file__).parent / "version_1", device="cpu", quantize_activations=False)
    formats = {weight.format for weight in quantized_weights(model.network).values()}
    assert formats == {"affine4", "affine5", "affine6", "int8"}
    expected = json.loads((Path(__file__).parent / "version_1/logits.json").read_text())
    assert_equal(model(torch.tensor([[1, 2, 3]])).logits[0, -1], torch.tensor(expected))


def test_features_that_were_begun_in_the_first_int4_go_on_in_it_without_rounding(checkpoint, tmp_path):
    def run(rows, out, recipe, *flags):
        (tmp_path / "rows.jsonl").write_text("".join(f'{{"id": "{row}", "text": "{row}"}}\n' for row in rows))
        arguments = ["features", checkpoint("qwen3"), tmp_path / "rows.jsonl", "--out", tmp_path / out]
        return CliRunner().invoke(main, [*map(str, arguments), "--quantize", recipe, *flags])

    as_released = "int4_plain", "--no-quantize-activations"
    assert run("a", "old", *as_released).exit_code == run("ab", "whole", *as_released).exit_code == 0
    assert "quantize_activations" not in (tmp_path / "old/index.json").read_text()
    assert json.loads((tmp_path / "old/index.json").read_text())["settings"]["quantize"] == "int4"
    assert "goes on with that" in run("ab", "old", "int4").stderr
    assert_equal(*(zoo.read_features(tmp_path / out)["b"]["final"] for out in ("old", "whole")))
    assert run("a", "new", "int4").exit_code == 0
    assert "was made with quantize" in run("ab", "new", "int4_plain").stderr
    assert "was made with quantize_activations='auto'" in run("ab", "new", "int4", "--no-quantize-activations").stderr
    assert run("ab", "new", "int4").exit_code == 0


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_moe"])
@pytest.mark.slow_interpreted
def test_the_int8_cache_is_close_and_about_half_the_size(checkpoint, backend, device, family):
    def logits(model):
        cache = model.new_cache()
        return torch.cat([model(chunk, cache=cache).logits for chunk in IDS.split([18, 1, 1], dim=1)], dim=1)[0]

    narrow, half = (
        zoo.load(checkpoint(family), kernels=backend, device=device, dtype="fp32", cache_dtype=dtype)
        for dtype in ("int8", "float16")
    )
    assert (
        1e-4
        < statistics.median(map(relative_error, logits(narrow), logits(zoo.load(checkpoint(family), device="cpu"))))
        < 0.02
    )
    sizes = [model._runtime.pool(model.network).pages.row_bytes for model in (narrow, half)]
    assert sizes[0] / sizes[1] == (narrow.config.head_dim + 2) / (2 * narrow.config.head_dim)


def test_generation_on_the_int8_cache_follows_its_logits(wide):
    model = zoo.load(wide, device="cpu", cache_dtype=torch.int8)
    tokens = model.generate(IDS[0], **GREEDY).tokens
    embeds = model.get_input_embeddings()(torch.cat([IDS, torch.tensor([tokens])], 1))
    assert (
        tokens
        == model(inputs_embeds=embeds, cache=model.new_cache()).logits[0, 19:-1, : tiny.TOKENS + 1].argmax(1).tolist()
    )
    for speculate in ("ngram", "mtp"):
        assert model.generate(IDS[0], speculate=speculate, **GREEDY).tokens == tokens


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe"])
def test_experts_on_the_host_run_on_the_cpu_kernels_beside_triton(checkpoint, backend, device, monkeypatch, family):
    def refuse(*arguments, **options):
        raise AssertionError("the experts ran on Triton")

    monkeypatch.setattr("zoo.kernels.ops.experts.gpu.stack", refuse)
    options, ids = {"quantize": "int4", "num_layers": 1, "vision": False}, IDS[:, :4]
    model = zoo.load(
        checkpoint(family),
        kernels=backend,
        device=device,
        dtype="fp32",
        experts_device="cpu",
        **options,
        **common.UNROUNDED,
    )
    plain = zoo.load(checkpoint(family), device="cpu", **options, **common.UNROUNDED)
    assert model.generate(ids[0], **GREEDY | {"max_tokens": 2}).tokens == plain.generate(ids[0], **GREEDY).tokens[:2]
    norms = [own.layers[0].post_attention_layernorm.requires_grad_() for own in (model, plain)]
    tiny.assert_same_gradients(
        *(gradients(norm, own(ids, labels=ids).loss) for norm, own in zip(norms, (model, plain), strict=True))
    )
    with pytest.raises(zoo.InputError, match="experts_device"):
        model.add_lora(targets="experts")

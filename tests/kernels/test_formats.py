"""A new format is one file: the kernels, `quantize`, checkpoints, streaming and a mesh take it with no other edit."""

import pytest
import torch
from click.testing import CliRunner

import zoo
from tests.kernels.test_ops import assert_matches
from tests.outside import squares
from tests.tiny import assert_equal, dequantised, random_ids
from zoo.cli import main
from zoo.kernels.cases import cases
from zoo.kernels.compare import relative_error
from zoo.kernels.format import FORMATS
from zoo.models import Split
from zoo.parallel.sharding import Cut

IDS = random_ids(1, 9)


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(FORMATS, "squares", squares.FORMAT)


@pytest.mark.parametrize("backend", ["cpu", "triton"], indirect=True)
def test_the_kernels_decode_it_as_its_reference_does(backend, device):
    new_cases = [case for case in cases() if "squares" in case.label]
    assert {(case.op, case.backward) for case in new_cases} == {
        ("project", False),
        ("project", True),
        ("experts", False),
    }
    for case in new_cases:
        assert_matches(case, backend, device)


def test_two_formats_of_one_dtype_are_told_apart_by_name():
    weight, x = torch.randn(8, 64), torch.randn(1, 64)
    weights = [zoo.kernels.quantize(weight, name) for name in ("int4", "squares")]
    assert weights[0].values.dtype == weights[1].values.dtype
    for quantized, out in zip(weights, zoo.kernels.project(x, weights), strict=True):
        assert relative_error(quantized.dequantize(), weight) < 0.2
        assert_equal(out, x @ quantized.dequantize().T)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_a_model_is_quantised_to_it(checkpoint, family):
    model = zoo.load(checkpoint(family), device="cpu", quantize="squares")
    assert_equal(model(IDS).logits, dequantised(checkpoint(family), "squares")(IDS).logits)


def test_the_command_takes_it(checkpoint):
    def generate(format):
        return CliRunner().invoke(
            main, ["generate", str(checkpoint("qwen3")), "a", "--max-tokens=1", "--quantize", format]
        )

    assert generate("squares").exit_code == 0
    refused = generate("int3")
    assert refused.exit_code == 2
    assert "'squares', 'int8', 'int4'" in refused.stderr


@pytest.mark.parametrize("max_memory", [None, "1TB"])
def test_a_checkpoint_in_it_loads_and_streams(copy_of, max_memory):
    source = copy_of("qwen3")
    tensors = source.tensors()
    codes = {name: zoo.kernels.quantize(x, "squares") for name, x in tensors.items() if "_proj" in name}
    expected = zoo.load(source.store(tensors | {name: x.dequantize() for name, x in codes.items()}))(IDS).logits
    for name, quantized in codes.items():
        tensors |= {name: quantized.values, f"{name}_squares_scale": quantized.scales}
    source.store(tensors).edit(quantization_config={"quant_method": "squares"})
    assert_equal(zoo.load(source, device="cpu", max_memory=max_memory)(IDS).logits, expected)


@pytest.mark.parametrize("format", ["squares", "int8", "int4"])
@pytest.mark.parametrize("split", [Split.by_outputs(2, "heads", sections=(1, 3)), Split.by_inputs(2, "heads")])
def test_a_mesh_cuts_it_between_blocks(format, split):
    weight, cut = zoo.kernels.quantize(torch.randn(16, 128), format), Cut(split, 2)
    assert torch.equal(cut.join([cut.take(weight, rank).dequantize() for rank in (0, 1)]), weight.dequantize())
    with pytest.raises(zoo.KernelError, match="between their blocks"):
        weight.narrow(-1, 8, 8)

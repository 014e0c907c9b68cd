"""The formats that are described by a `Packing`, and weights whose columns are stored in another order."""

import gguf
import numpy as np
import pytest
import torch

import zoo
from tests.kernels.test_ops import F16, F32, assert_matches, backend  # noqa: F401
from zoo.kernels import Quantized, cases
from zoo.kernels.compare import REORDERED, Inputs, relative_error
from zoo.kernels.format import FORMATS
from zoo.kernels.formats import affine
from zoo.kernels.formats.gguf import PACKINGS
from zoo.kernels.quantized import take_columns


def random_matrix(*shape, format):
    return Inputs(torch.device("cpu"), F32, F32, torch.Generator().manual_seed(0)).matrix(*shape, format=format)


@pytest.mark.parametrize("case", list(cases.packed_cases()), ids=lambda case: f"{case.op}: {case.label}")
def test_kernels_match_their_reference(case, backend, device):  # noqa: F811
    for dtype in (F32, F16) if backend == "triton" else (F32,):
        assert_matches(case, backend, device, dtype, dtype)


@pytest.mark.parametrize("name", PACKINGS)
def test_any_bytes_decode_to_the_bits_that_the_gguf_package_gives(name):
    values = torch.randint(256, (300, 2 * PACKINGS[name].nbytes), dtype=torch.uint8)
    ours = Quantized(values, torch.empty(300, 0), 2 * PACKINGS[name].size, name).dequantize()
    with np.errstate(all="ignore"):
        theirs = gguf.dequantize(values.numpy(), gguf.GGMLQuantizationType[name.upper()])
    np.testing.assert_array_equal(ours.numpy(), theirs)


@pytest.mark.parametrize("format", ["q4_k", "q5_0", "int4", "fp8", "nvfp4", f"uint4_g32{REORDERED}"])
@pytest.mark.parametrize(("start", "length"), [(0, 384), (384, 384), (256, 256), (8, 750)])
def test_any_range_of_columns_can_be_taken(format, start, length):
    whole = random_matrix(2, 6, 768, format=format)
    part = take_columns(whole, start, length)
    part.check()
    assert torch.equal(part.dequantize(), whole.dequantize()[..., start : start + length])
    x = torch.randn(3, length)
    assert relative_error(zoo.kernels.project(x, [part[1]])[0], x @ part[1].dequantize().T) < 1e-5


def test_taking_columns_drops_the_blocks_that_hold_none_of_them():
    assert take_columns(random_matrix(4, 1024, format="q4_k"), 384, 256).values.shape == (4, 2 * 144)


def test_the_gate_and_up_of_experts_may_differ_in_format():
    stacks = [random_matrix(3, 256, 256, format=format) for format in ("q4_k", "q6_k", "q4_k")]
    arguments = torch.randn(2, 256), zoo.kernels.ExpertWeights(*stacks), torch.rand(2, 2), torch.eye(2).int()
    assert relative_error(zoo.kernels.experts(*arguments), zoo.kernels.experts.using("reference")(*arguments)) < 1e-5


@pytest.mark.parametrize(("name", "limit"), [("affine4", 0.088), ("affine5", 0.044), ("affine6", 0.023)])
def test_each_further_bit_halves_the_error(name, limit):
    weight = torch.randn(64, 600)
    assert relative_error(affine.encode(weight, name).dequantize(), weight) < limit
    assert FORMATS[name].nbytes((64, 640)) * 8 == 64 * 640 * (int(name[-1]) + 0.25)


@pytest.mark.parametrize("feedback", [None, torch.eye(64)])
def test_unusual_groups_are_encoded(feedback):
    ramp = torch.linspace(1, 2, 64)
    weight = torch.stack([0 * ramp, 0 * ramp + 3, ramp, -ramp, ramp * 1e4, ramp * 1e-3, (ramp == 1) * -5.0])
    decoded = affine.encode(weight, "affine4", feedback=feedback).dequantize()
    assert max(map(relative_error, decoded, weight)) < 0.04
    weight[2, 5], weight[3, 5] = torch.nan, torch.inf
    is_lost = affine.encode(weight, "affine4", feedback=feedback).dequantize().isnan().any(1)
    assert is_lost.nonzero().flatten().tolist() == [2, 3]


def test_importance_and_feedback_each_lower_the_error_of_the_outputs():
    weight, x = torch.randn(32, 200), torch.randn(2000, 200) @ (torch.eye(200) + torch.randn(200, 200) / 8)
    x[:, ::16] *= 10
    moments = x.T @ x + 100 * torch.eye(200)
    feedback = torch.linalg.cholesky(torch.linalg.inv(moments), upper=True)
    plain, weighted, fed_back = (
        relative_error(x @ affine.encode(weight, "affine4", **given).dequantize().T, x @ weight.T)
        for given in ({}, {"importance": moments.diagonal()}, {"feedback": feedback})
    )
    assert fed_back < 0.9 * weighted < 0.81 * plain

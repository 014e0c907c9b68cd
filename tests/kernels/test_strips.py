"""The CPU's products in strips: in integers with rounded inputs, in bfloat16 and in floats."""

import ctypes
import math
import mmap
import sys
from dataclasses import replace

import pytest
import torch

from tests.kernels.test_ops import F32, assert_matches
from tests.kernels.test_packed import random_matrix
from zoo import kernels
from zoo.kernels.compare import relative_error
from zoo.kernels.cpu_cases import cpu_cases
from zoo.kernels.format import FORMATS
from zoo.kernels.ops.project import cpu as project_cpu
from zoo.kernels.rounding import round_inputs

CPU = torch.device("cpu")


def rounded(x, weight, bits=8):
    return kernels.project(x, [weight], round_for_bits=bits)[0]


@pytest.mark.parametrize("case", cpu_cases(), ids=lambda case: f"{case.op}: {case.label}")
def test_kernels_match_their_reference(case):
    assert_matches(case, "cpu", CPU, F32, F32)


@pytest.mark.parametrize("format", ["q4_k", "q6_k", "affine4", "q2_k"])
def test_a_token_has_the_same_bits_in_any_batch(format):
    weight, x = random_matrix(70, 768, format=format), torch.randn(300, 768) ** 3
    whole = rounded(x, weight)
    for start, count in ((0, 1), (299, 1), (5, 2), (9, 3), (20, 8), (130, 33)):
        assert torch.equal(rounded(x[start : start + count], weight), whole[start : start + count])


@pytest.mark.parametrize(
    ("format", "depth", "bits", "is_rounded"),
    [
        ("q6_k", 256, 6, True), ("int4", 64, 6, True), ("int8", 64, 8, True),
        ("q4_k", 256, 0, False), ("int8", 64, 6, False), ("int4", 40, 8, False), ("fp8", 128, 8, False),
    ],
)  # fmt: skip
def test_only_the_weights_that_the_keyword_names_meet_rounded_inputs(format, depth, bits, is_rounded):
    weight, x = random_matrix(9, depth, format=format), torch.randn(3, depth)
    inputs = round_inputs(x) if is_rounded else x
    assert relative_error(rounded(x, weight, bits), inputs @ weight.dequantize().T) < 1e-5


def test_rounding_moves_an_input_by_at_most_half_a_level_of_its_group():
    x = torch.randn(50, 8, 32) ** 3 + 10 * torch.randn(50, 8, 1)
    levels = (x.amax(2, keepdim=True) - x.amin(2, keepdim=True)) / 255
    errors = (round_inputs(x.flatten(1)).view_as(x) - x).abs() / levels
    assert 0.49 < errors.max() < 0.501


@pytest.mark.parametrize("value", [0.0, 3.0, -1e-38, 1e30])
def test_a_group_of_equal_inputs_is_kept(value):
    weight, x = random_matrix(9, 256, format="q4_k"), torch.full((2, 256), value)
    torch.testing.assert_close(rounded(x, weight), x @ weight.dequantize().T, rtol=1e-4, atol=abs(value) * 1e-5 + 1e-30)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("column", [0, 77, 255])
def test_an_input_that_is_not_finite_spoils_its_own_token_alone(value, column):
    x = torch.randn(3, 256)
    x[1, column] = value
    assert rounded(x, random_matrix(9, 256, format="q4_k")).isfinite().sum(1).tolist() == [9, 0, 9]


def before_a_forbidden_page(tensor):
    size = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=torch.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + size), mmap.PAGESIZE, 0) == 0
    return memory[size - tensor.nbytes : size].view(tensor.dtype).view(tensor.shape).copy_(tensor)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a machine with Linux")
@pytest.mark.parametrize(
    ("format", "depth"), [("q6_k", 512), ("mxfp4", 256), ("affine5", 320), ("q5_0", 96), (None, 40)]
)
@pytest.mark.parametrize("tokens", [1, 13])
def test_nothing_is_read_past_the_end_of_a_weight_or_of_the_inputs(format, depth, tokens):
    weight, x = random_matrix(33, depth, format=format), torch.randn(tokens, depth)
    if format is None:
        guarded = before_a_forbidden_page(weight)
    else:
        scales = before_a_forbidden_page(weight.scales) if weight.scales.numel() else weight.scales
        guarded = replace(weight, values=before_a_forbidden_page(weight.values), scales=scales)
    assert torch.equal(rounded(before_a_forbidden_page(x), guarded), rounded(x, weight))


@pytest.mark.parametrize("name", ["int4", "int8"])
def test_the_description_of_an_older_format_decodes_as_the_format_does(name):
    weight = random_matrix(5, 96, format=name)
    described = FORMATS[name].integer_packing.decode(weight.values.view(torch.uint8), weight.scales)
    assert torch.equal(described, weight.dequantize())


@pytest.mark.parametrize("tokens", [1, 9, 300])
def test_experts_round_as_their_projections_do(tokens):
    weights = kernels.ExpertWeights(*(random_matrix(3, 256, 256, format=name) for name in ("q4_k", "q4_k", "q6_k")))
    x, chosen = torch.randn(tokens, 256), torch.rand(tokens, 3).topk(2).indices.int()

    def through(expert):
        pair = [weights.gate[expert], weights.up[expert]]
        return rounded(kernels.project(x, pair, activation="swiglu", round_for_bits=6)[0], weights.down[expert])

    expected = torch.stack(list(map(through, range(3))), 1)[torch.arange(tokens)[:, None], chosen].sum(1)
    assert torch.equal(kernels.experts(x, weights, torch.ones(tokens, 2), chosen, round_for_bits=6), expected)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_gradients_pass_through_the_rounding(backend):
    weight, x = random_matrix(9, 256, format="q4_k"), torch.randn(3, 256, requires_grad=True)
    (out,) = kernels.project.using(backend)(x, [weight], round_for_bits=6)
    assert relative_error(out, rounded(x.detach(), weight)) < 1e-5
    assert relative_error(torch.autograd.grad(out.sum(), x)[0], weight.dequantize().sum(0).expand(3, -1)) < 1e-5


@pytest.mark.parametrize("tokens", [1, 5, 21, 150])
def test_bfloat16_is_summed_in_fp32_and_rounded_once(tokens, monkeypatch):
    monkeypatch.setattr(project_cpu, "uses_amx", lambda: False)
    x, weight = torch.randn(tokens, 1001).bfloat16(), torch.randn(70, 1001).bfloat16()
    exact = x.double() @ weight.double().T
    assert ((kernels.project(x, [weight])[0] - exact).abs() <= exact.abs() * 2**-8 + 1e-3).all()


@pytest.mark.parametrize("activation", [None, "swiglu"])
def test_with_amx_many_rows_of_bfloat16_go_to_onednn(monkeypatch, activation):
    x, residual, *weights = (torch.randn(64, 64).bfloat16() / 3 for _ in range(4))
    arguments = weights[: 2 if activation else 1], list(residual[: 2 if activation else 1])
    expected = kernels.project.using("reference")(x, *arguments, activation=activation, residual=residual)[0]
    monkeypatch.setattr(project_cpu, "uses_amx", lambda: True)
    monkeypatch.setattr(project_cpu, "Inputs", None)
    assert relative_error(kernels.project(x, *arguments, activation=activation, residual=residual)[0], expected) < 1e-2

"""One row times int4 weights, which the CPU multiplies as integers."""

import math

import pytest
import torch

from zoo import kernels
from zoo.kernels.compare import relative_error

INPUTS = {
    "normal": lambda x: x,
    "outliers": lambda x: x**5,
    "far from zero": lambda x: x + 100,
    "tiny": lambda x: x * 1e-20,
    "huge": lambda x: x * 1e30,
    "all at the peak": lambda x: x.sign(),
    "mostly zero": lambda x: x * (x > 2),
}


def product(x, weight):
    return kernels.project(x, [weight])[0]


@pytest.mark.parametrize("inputs", INPUTS)
@pytest.mark.parametrize(("rows", "depth"), [(1, 1024), (131, 592), (6, 1 << 15), (6, (1 << 15) + 512)])
def test_inputs_keep_22_bits_of_the_largest_among_each_16(inputs, rows, depth):
    x, weight = INPUTS[inputs](torch.randn(1, depth)), kernels.quantize(torch.randn(rows, depth), "int4")
    wide, peaks = weight.dequantize().double(), x.double().abs().view(-1, 16).amax(1).repeat_interleave(16)
    result, expected = product(x, weight)[0], wide @ x[0].double()
    assert ((result - expected).abs() <= 2**-22 * (wide.abs() @ peaks)).all()
    assert rows == 1 or relative_error(result, expected) < 1e-6


@pytest.mark.parametrize("byte", [0x77, 0x88, 0x78])
@pytest.mark.parametrize("value", [1.0, -1.0])
def test_the_largest_codes_and_digits_do_not_overflow(byte, value):
    weight = kernels.Quantized(torch.full((5, 128), byte, dtype=torch.uint8), torch.ones(5, 8).half(), 256)
    x = torch.full((1, 256), value)
    assert relative_error(product(x, weight), x @ weight.dequantize().T) < 1e-6


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("column", [0, 77, 255])
def test_an_input_that_is_not_finite_is_not_hidden(value, column):
    x = torch.randn(1, 256)
    x[0, column] = value
    assert not product(x, kernels.quantize(torch.randn(9, 256), "int4")).isfinite().any()


def test_zeros_give_zeros():
    assert not product(torch.zeros(1, 256), kernels.quantize(torch.randn(9, 256), "int4")).any()

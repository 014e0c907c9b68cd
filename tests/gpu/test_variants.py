"""The variants that Triton has to compile, and the ranges of grids and offsets."""

import ast
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")

import zoo
from tests.gpu.recording import (
    look,
    one_of_each_block,
    recording,
    step,
    train,
    without_cache,
)
from zoo.kernels.compare import relative_error


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["Qwen3-VL-8B-Instruct", "Qwen3-30B-A3B", "Qwen3.5-35B-A3B", "Qwen3.5-397B-A17B", "Qwen3.8-Flash-Next"]
)
def test_new_lengths_compile_nothing_new_and_grids_stay_in_range(metadata, name):
    network = one_of_each_block(metadata(name))

    def specialisations(lengths):
        with recording() as launches:
            for length in lengths:
                step(network, [length])()
                step(network, [1], past=length)()
                without_cache(network, [length])
            if network.tower:
                look(network, 10, 2 * max(lengths))
        assert all(size <= 65_535 for launch in launches for size in launch.grid[1:])
        return {launch.specialisation() for launch in launches}

    one_of_each_class = specialisations([1, 2, 4, 8, 16, 32, 64, 256, 512, 1024, 2048, 8192])
    edges = [edge + offset for edge in (16, 32, 64, 128, 256) for offset in (-1, 0, 1)]
    lengths = [*range(1, 301 if name == "Qwen3-30B-A3B" else 12), *edges, 5000, 70_000]
    assert specialisations(lengths) - one_of_each_class == set()


@pytest.mark.parametrize("name", ["Qwen3-VL-8B-Instruct", "Qwen3.5-397B-A17B"])
def test_training_at_new_lengths_compiles_nothing_new_and_never_reads_the_device(metadata, name):
    """Meta tensors have no values to read."""
    network = one_of_each_block(metadata(name)).requires_grad_()

    def specialisations(lengths):
        with recording() as launches:
            for length in lengths:
                train(network, [length, 5, 16], [None, 0, 0])
        assert all(size <= 65_535 for launch in launches for size in launch.grid[1:])
        return {launch.specialisation() for launch in launches if launch.backward}

    assert specialisations([1, 63, 64, 65, 5000, 70_000]) == specialisations([100, 1000, 8192])


@pytest.mark.parametrize("name", ["Qwen3-0.6B", "Qwen3.5-35B-A3B"])
def test_many_sequences_keep_the_grids_in_range(metadata, name):
    with recording() as launches:
        without_cache(one_of_each_block(metadata(name)), [1] * 70_000)
    assert max(size for launch in launches for size in launch.grid[1:]) <= 65_535


def test_every_dot_states_its_precision():
    trees = [ast.parse(path.read_text()) for path in Path(zoo.__file__).parent.glob("kernels/**/*.py")]
    dots = [
        node
        for tree in trees
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "tl.dot"
    ]
    assert dots
    assert all("input_precision" in {keyword.arg for keyword in dot.keywords} for dot in dots)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU, to leave memory untouched")
@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_offsets_past_two_to_the_31(backend):
    torch.use_deterministic_algorithms(False)  # Or these 4 GB would be filled.
    far = 2**31 // (16 * 16) + 1
    pages = zoo.kernels.Pages(*(torch.empty(far + 1, 1, 16, 16, dtype=torch.float16) for _ in range(2)))
    rows = torch.empty(2**31 + 64, dtype=torch.float16).as_strided((3, 1, 16), (2**30, 16, 1)).normal_()
    dense, angles, slots = rows.contiguous(), torch.zeros(3, 8), far * 16 + torch.arange(3, dtype=torch.int32)
    segments, single = zoo.kernels.Segments.of([3]), zoo.kernels.Segments.of([1])
    table = zoo.kernels.PageTable(torch.tensor([[far]], dtype=torch.int32), torch.tensor([3], dtype=torch.int32))
    expected = zoo.kernels.attention.using("reference")(dense, dense, dense, segments)

    zoo.kernels.rotary.using(backend)(rows, rows, angles.cos(), angles.sin(), v=rows, pages=pages, slots=slots)
    paged = zoo.kernels.paged_attention.using(backend)
    for actual in (
        zoo.kernels.attention.using(backend)(rows, rows, rows, segments),
        paged(rows, pages, table, segments),
    ):
        torch.testing.assert_close(actual, expected, atol=5e-3, rtol=0)
    torch.testing.assert_close(paged(rows[2:], pages, table, single), expected[2:], atol=5e-3, rtol=0)
    torch.testing.assert_close(
        zoo.kernels.swiglu.using(backend)(rows[:, 0], rows[:, 0]),
        torch.nn.functional.silu(dense[:, 0]) * dense[:, 0],
        atol=5e-3,
        rtol=2e-3,
    )
    torch.testing.assert_close(
        zoo.kernels.rms_norm.using(backend)(rows[:, 0], torch.ones(16), 0.0),
        torch.rms_norm(dense[:, 0], [16], None, 0),
        atol=5e-3,
        rtol=0,
    )


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU, to leave memory untouched")
@pytest.mark.parametrize("backend", ["cpu", "triton"])
@pytest.mark.parametrize("tokens", [1, 20])
def test_experts_past_two_to_the_31(backend, tokens):
    torch.use_deterministic_algorithms(False)
    memory = torch.empty(2**31 + 1024, dtype=torch.float16)
    stacks = [memory.as_strided((3, 16, 16), (2**30, 16, 1), 256 * part).normal_(std=0.3) for part in range(3)]
    x, routing = torch.randn(tokens, 16).half(), (torch.ones(tokens, 1), torch.full((tokens, 1), 2, dtype=torch.int32))
    ours, expected = (
        zoo.kernels.experts.using(side)(x, zoo.kernels.ExpertWeights(*stacks), *routing)
        for side in (backend, "reference")
    )
    assert relative_error(ours, expected) < 2e-3

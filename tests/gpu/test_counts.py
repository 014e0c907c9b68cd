import ast
import collections
import math
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")

import zoo
from tests.gpu.recording import (
    DENSE,
    H100,
    MODELS,
    InsideOps,
    build,
    draft,
    look,
    one_of_each_block,
    recording,
    step,
    train,
    without_cache,
)
from zoo.hub.names import hub_id_of
from zoo.kernels.compare import relative_error


class PyTorchLaunches(InsideOps):
    def __init__(self):
        super().__init__()
        self.names = []

    def see(self, operation, values):
        if not operation.is_view and "empty" not in str(operation) and "view" not in str(operation):
            self.names.append(str(operation))


def launches_of(work):
    with recording() as ours, torch.no_grad():
        work()
        ours.clear()
        with PyTorchLaunches() as theirs:
            work()
    return len(ours) + len(theirs.names)


def launches_in_a_decode_step(folder, layers, rows):
    return launches_of(step(build(folder, layers=layers), [1] * rows, past=40))


@pytest.mark.parametrize("name", DENSE)
@pytest.mark.parametrize("rows", [1, 16])
def test_a_dense_layer_decodes_in_nine_launches(metadata, name, rows):
    two, three = (launches_in_a_decode_step(metadata(name), layers, rows) for layers in (2, 3))
    assert three - two == 9


@pytest.mark.parametrize(
    ("name", "block", "most"),
    [
        ("Qwen3.5-0.8B", 3, 9),
        ("Qwen3.5-0.8B", 8, 10),
        ("Qwen3-30B-A3B", 3, 12),
        *((f"Qwen3.5-{size}", *kind) for size in ("35B-A3B", "397B-A17B") for kind in ((3, 14), (8, 15))),
    ],
)
def test_other_layers_decode_in_few_launches(metadata, name, block, most):
    def count(rows):
        return launches_in_a_decode_step(metadata(name), block, rows) - launches_in_a_decode_step(
            metadata(name), block - 1, rows
        )

    assert count(1) == count(16) == most


@pytest.mark.parametrize("name", [*MODELS, "Qwen3.5-0.8B"])
def test_one_token_fills_the_card_wherever_weights_keys_or_states_stream(metadata, name):
    with recording() as launches:
        step(one_of_each_block(metadata(name)), [1], past=40)()
    streaming = ("project._project", "grouped_project._multiply", "paged_attention._decode", "delta_rule._recur")
    own = [launch for launch in launches if launch.name in streaming]
    assert len(own) >= 6
    for launch in own:  # A router of 128 experts has a program for each.
        rows = sum(launch.constants.get(f"N{i}", 0) for i in range(4)) or math.inf
        assert math.prod(launch.grid) >= min(H100.multiprocessors, rows), launch.name


def test_the_rest_of_a_greedy_step_takes_few_launches(metadata):
    assert launches_in_a_decode_step(metadata("Qwen3-0.6B"), 28, 1) <= 28 * 9 + 20


def launches_in_the_manual():
    """By model, from the table in docs/kernels.md."""
    page = (Path(__file__).parents[2] / "docs" / "kernels.md").read_text()
    table = page.partition("| | Decode | Verify 4 tokens | Draft 3 tokens |\n")[2].partition("\n\n")[0]
    rows = [row.replace("|", " ").split() for row in table.splitlines()[1:]]
    return {name: list(map(int, counts)) for name, *counts in rows}


@pytest.mark.parametrize("name", ["Qwen3-0.6B", "Qwen3-VL-4B", "Qwen3.5-0.8B", "Qwen3.5-35B-A3B"])
def test_the_launches_of_whole_steps_are_those_in_the_manual(metadata, name):
    expected, network = launches_in_the_manual()[name], build(metadata(hub_id_of(name).removeprefix("Qwen/")))
    with recording():
        works = [step(network, [1], 40), step(network, [4], 40, verify=True)]
    assert [
        launches_of(work) for work in [*works, *([draft(network, 1, 3)] if network.config.delta else [])]
    ] == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Qwen3-VL-8B-Instruct", "Qwen3-30B-A3B", "Qwen3.5-35B-A3B", "Qwen3.5-397B-A17B"])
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

    few = specialisations([1, 2, 9, 17, 100, 2000])
    edges = [edge + offset for edge in (16, 32, 64, 128, 256) for offset in (-1, 0, 1)]
    assert specialisations([*range(1, 301 if name == "Qwen3-30B-A3B" else 12), *edges, 5000, 70_000]) == few
    projections = 6 if network.config.delta else 4  # Each for one row and for several; then the head.
    assert max(collections.Counter(key[0] for key in few).values()) <= 2 * projections + 1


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

    assert specialisations([1, 63, 64, 65, 5000, 70_000]) == specialisations([100])


@pytest.mark.parametrize("name", ["Qwen3-0.6B", "Qwen3.5-35B-A3B"])
def test_many_sequences_keep_the_grids_in_range(metadata, name):
    with recording() as launches:
        without_cache(one_of_each_block(metadata(name)), [1] * 70_000)
    assert max(size for launch in launches for size in launch.grid[1:]) <= 65_535


def test_the_patch_embedding_is_no_convolution(metadata):
    with recording() as launches, PyTorchLaunches() as theirs:
        look(build(metadata("Qwen3-VL-4B-Instruct"), layers=1), 30, 40)
    assert launches[0].name == "patch_embed._patch_embed"
    assert not [name for name in theirs.names if "conv" in name]


def test_every_dot_states_its_precision():
    trees = [ast.parse(path.read_text()) for path in Path(zoo.__file__).parent.glob("kernels/ops/*/gpu*.py")]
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

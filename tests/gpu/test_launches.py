"""How many kernels a step launches at published shapes. Each op of PyTorch's counts as one."""

from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")

from tests.gpu.recording import (
    DENSE,
    InsideOps,
    PyTorchLaunches,
    build,
    draft,
    look,
    preparing,
    recording,
    step,
    with_lora,
)
from zoo.sampling.settings import GenerationConfig


def launches_of(work):
    with recording() as ours, torch.no_grad():
        work()
        ours.clear()
        with PyTorchLaunches() as theirs:
            work()
    return len(ours) + len(theirs.names)


def launches_of_block(folder, block, rows):
    before, after = (launches_of(step(build(folder, layers=count), [1] * rows, 40)) for count in (block - 1, block))
    return after - before


@pytest.mark.parametrize(
    ("name", "block", "expected"),
    [
        *((name, 3, 7) for name in DENSE),
        ("Qwen3.5-0.8B", 3, 7),
        ("Qwen3.5-0.8B", 8, 8),
        ("Qwen3-30B-A3B", 3, 9),
        *((f"Qwen3.5-{size}", *kind) for size in ("35B-A3B", "397B-A17B") for kind in ((3, 9), (8, 10))),
    ],
)
def test_a_block_decodes_a_token_in_few_launches(metadata, name, block, expected):
    assert launches_of_block(metadata(name), block, rows=1) == expected


@pytest.mark.parametrize(("name", "most"), [("Qwen3-4B", 270), ("Qwen3.5-35B-A3B", 390)])
def test_a_decode_step_with_the_checkpoints_sampling_keeps_to_its_limit(metadata, name, most):
    sampling = GenerationConfig.read(metadata(name)).sampling
    assert (sampling.top_k, sampling.top_p) == (20, 0.95)
    assert launches_of(step(build(metadata(name)), [1], 40, sampling)) <= most


@pytest.mark.parametrize("counts", [[1], [1] * 32, [1, 1, 300]], ids=["one row", "32 rows", "mixed"])
def test_a_step_has_one_upload(metadata, counts):
    class Uploads(InsideOps):
        count = 0

        def see(self, operation, values):
            arguments, _, result = values
            from_the_host = any(isinstance(x, torch.Tensor) and x.is_cpu for x in arguments)
            self.count += from_the_host and result.is_meta

    folder = metadata("Qwen3.5-35B-A3B")
    network, sampling = build(folder, layers=4), GenerationConfig.read(folder).sampling
    with recording():
        prepare = preparing(network, counts, 40, sampling)
        prepare()()
        with Uploads() as uploads:
            prepare()()
    assert uploads.count == 1


def launches_in_the_manual():
    """By model, from the table in docs/gpu.md."""
    page = (Path(__file__).parents[2] / "docs" / "gpu.md").read_text()
    table = page.partition("| Launches | One sequence |")[2].partition("\n\n")[0]
    rows = [row.replace("|", " ").split() for row in table.splitlines()[2:]]
    return {name: list(map(int, counts)) for name, *counts in rows}


@pytest.mark.parametrize("name", ["Qwen3-0.6B", "Qwen3-4B", "Qwen3.5-35B-A3B"])
def test_the_launches_of_whole_steps_are_those_in_the_manual(metadata, name):
    network, sampling = build(metadata(name)), GenerationConfig.read(metadata(name)).sampling
    counts = [launches_of(step(network, rows, 40, sampling, verify=True)) for rows in ([1], [1] * 32, [4])]
    drafting = [launches_of(draft(network, 1, 3))] if network.config.delta else []
    counts.append(launches_of(step(with_lora(network), [1], 40, sampling)))
    assert counts + drafting == launches_in_the_manual()[name]


def test_the_towers_blocks_leave_only_plain_products_to_pytorch(metadata):
    def operations(depth):
        network = build(metadata("Qwen3-VL-4B-Instruct"), layers=1)
        del network.tower.blocks[depth:]
        with recording(), torch.no_grad(), PyTorchLaunches() as theirs:
            look(network, 30, 40)
        return theirs.names

    one, two = operations(1), operations(2)
    assert not [name for name in one if "conv" in name]
    assert {name for name in two if two.count(name) > one.count(name)} <= {"aten.addmm.default", "aten.linear.default"}

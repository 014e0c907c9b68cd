"""Whether the launches at published shapes give an H100 enough programs, and few that have nothing to do."""

import collections
import dataclasses
import math

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

import zoo
from tests.gpu.recording import H100, MODELS, narrow, one_of_each_block, recording, step
from zoo.kernels import Pages, PageTable, Segments
from zoo.kernels.compare import TOLERANCE, relative_error
from zoo.kernels.gpu import launch as launching
from zoo.kernels.gpu.launch import Card
from zoo.kernels.ops.delta_rule import gpu as delta_rule
from zoo.kernels.published_cases import published_cases
from zoo.kernels.table import OPS

CONTEXT = 32_768


def launches_of(network, counts, *names):
    with recording() as launches:
        step(network, counts, past=40)()
    return [launch for launch in launches if launch.name in names]


@pytest.mark.parametrize("name", [*MODELS, "Qwen3.5-0.8B"])
def test_one_token_fills_the_card_wherever_weights_or_states_stream(metadata, name):
    streaming = "project._project", "experts._expand", "experts._contract", "delta_rule._recur"
    launches = launches_of(one_of_each_block(metadata(name)), [1], *streaming)
    assert len(launches) >= 5
    for launch in launches:  # A router of 128 experts has a program for each.
        assert launch.programs >= min(H100.multiprocessors, sum(launch.constants.get("WIDTHS", [math.inf])))


@pytest.mark.parametrize("name", ["Qwen3-4B", "Qwen3.5-35B-A3B"])
@pytest.mark.parametrize("format", [None, "fp8", "int4"])
@pytest.mark.parametrize("rows", [2, 8, 16, 24, 32])
def test_the_products_of_a_small_batch_fill_the_card(metadata, name, format, rows):
    network = one_of_each_block(metadata(name))
    launches = launches_of(narrow(network, format) if format else network, [1] * rows, "project._project")
    assert len(launches) >= 5
    # A quantised model's two gates of the delta rule, which are 64 x 2048 together, take a launch of their own.
    small = {launch.constants["WIDTHS"] for launch in launches if launch.programs < H100.multiprocessors}
    assert small <= ({(32, 32)} if format else set())
    assert any(launch.constants["SPLITS"] > 1 for launch in launches) or (name, format) == ("Qwen3-4B", None)


def test_experts_are_sorted_once_that_saves_reads_and_have_large_tiles_in_prefill(metadata):
    network = one_of_each_block(metadata("Qwen3.5-35B-A3B"))
    assert [rows for rows in (1, 2, 4, 8, 16, 32) if launches_of(network, [1] * rows, "experts._sort")] == [8, 16, 32]
    gate_and_up, down = (launch.constants for launch in launches_of(network, [4096], "grouped_project._multiply")[:2])
    assert (gate_and_up["ROWS"], 2 * gate_and_up["COLUMNS"], gate_and_up["STEP"]) == (128, 256, 64)
    assert (down["ROWS"], down["COLUMNS"], down["STEP"], down["num_stages"]) == (128, 256, 64, 4)


@pytest.mark.parametrize("counts", [[1] * 31 + [4096], [4096, 100, 7, 1], [17] * 100])
def test_at_least_half_the_programs_of_a_ragged_grid_have_work(metadata, counts):
    network = one_of_each_block(metadata("Qwen3.5-35B-A3B"))
    with recording() as launches:
        step(network, counts, past=40)()
        x = torch.empty(sum(counts), 16, 256, dtype=torch.bfloat16, device="meta")
        zoo.kernels.attention.using("triton")(x, x, x, Segments.of(counts, device="meta"), lse=x[..., 0].float())
    by_name = {launch.name: launch for launch in launches}  # Of two, the later is for the prompts.
    prompts = counts[next(index for index, count in enumerate(counts) if count > 1) :]
    for name, size, lengths in [
        ("causal_conv._convolve", "ROWS", counts),
        ("attention._attend", "ROWS", counts),
        ("delta_rule._prepare", "CHUNK", prompts),
        ("paged_attention._attend_pages", "ROWS", [8 * count for count in prompts]),  # 8 heads share their keys.
    ]:
        working = sum(math.ceil(length / by_name[name].constants[size]) for length in lengths)
        assert by_name[name].grid[0] <= 2 * working, name


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU, to watch the interpreter's loads")
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(32, 8, 128), (16, 2, 256)], ids=["4B", "35B-A3B"])
@pytest.mark.parametrize(
    ("new", "stored"), [([4], [CONTEXT]), ([1, 1, 1, 40], [CONTEXT, 9, 70, 40])], ids=["verify", "mixed"]
)
def test_a_long_context_is_read_once_by_enough_programs(monkeypatch, heads, kv_heads, dim, new, stored):
    """The programs divide the keys among themselves, so only a run shows who reads what."""
    from tests.gpu.interpreter import builder

    pages = Pages(*torch.randn(2, CONTEXT // 16 + 8, kv_heads, 16, dim).half())
    numbers = torch.arange(CONTEXT // 16).repeat(len(new), 1)
    numbers[1:] = CONTEXT // 16 + numbers[1:] % 8  # Only the first sequence has the long context's pages.
    q, table = torch.randn(sum(new), heads, dim).half(), PageTable(numbers.int(), torch.tensor(stored).int())
    reads, readers, load = np.zeros(CONTEXT * kv_heads, np.int64), collections.Counter(), builder.create_masked_load

    def watch(pointers, mask, *rest):
        if pointers.data.ndim == 2:
            keys = (pointers.data[mask.data[:, 0], 0].astype(np.int64) - pages.keys.data_ptr()) // (2 * dim)
            if len(keys := keys[(keys >= 0) & (keys < len(reads))]):
                np.add.at(reads, keys, 1)
                readers[builder.grid_idx] += len(keys)
        return load(pointers, mask, *rest)

    monkeypatch.setattr(launching.launcher, "card", lambda device: H100)
    monkeypatch.setattr(builder, "create_masked_load", watch)
    actual, expected = (
        zoo.kernels.paged_attention.using(side)(q, pages, table, Segments.of(new)) for side in ("triton", "reference")
    )
    assert relative_error(actual, expected) < TOLERANCE[torch.float16]
    assert (reads == 1).all()
    assert len(readers) >= H100.multiprocessors
    assert max(readers.values()) <= len(reads) / H100.multiprocessors


@pytest.mark.parametrize(("version", "warps"), [((3, 6), {2}), ((3, 7), {2}), ((3, 8), {4, 8})])
def test_on_blackwell_the_delta_rules_scan_has_two_warps_where_more_have_raced(monkeypatch, version, warps):
    monkeypatch.setattr(delta_rule, "_TRITON_VERSION", version)
    with recording(Card("B200", 100, 227 * 1024, 148)):
        tiles = delta_rule.scan_tiles(torch.empty(64, 32, 128, dtype=torch.bfloat16, device="meta"), 64)
    assert {tile.warps for tile in tiles} == warps


@pytest.mark.slow
def test_zoo_check_gives_every_op_a_launch_of_a_thousand_programs(monkeypatch):
    monkeypatch.setattr(torch, "randn", lambda shape, **_: torch.ones(shape, device=device))
    largest = collections.Counter()
    for case in published_cases():
        reads_values = case.op in ("paged_attention", "causal_conv", "delta_rule") or "int4" in case.label
        device = torch.device("cpu" if reads_values else "meta")
        with recording() as launches:
            dataclasses.replace(case, seeded_on_device=False).results("triton", device, torch.bfloat16, torch.bfloat16)
        for launch in launches:
            for key in (case.op, launch.name):
                largest[key] = max(largest[key], launch.programs)
    scans = [f"delta_rule.{kernel}" for kernel in ("_prepare", "_scan", "_recur", "_chunk_back")]
    wanted = [*OPS.keys() - {"patch_embed"}, *scans]  # That is a plain `project`, whose first guess is the library.
    assert {key: largest[key] for key in wanted if largest[key] < 1024} == {}

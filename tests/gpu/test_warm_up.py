"""After a warm-up, a real load finds its kernels compiled and tuned."""

import random

import pytest
import torch
from click.testing import CliRunner

pytest.importorskip("triton")

import zoo
from tests.gpu.recording import H100, Timer, look, narrow, one_of_each_block, recording, step
from tests.tiny import assert_nothing_held
from zoo.cache.pool import Pool
from zoo.cli import main
from zoo.engine import model_runner, recordings, warm_up
from zoo.engine.engine import Engine
from zoo.kernels.gpu import launch, tuning
from zoo.memory.room import Room
from zoo.models.layers.state import declared_states
from zoo.sampling.settings import GenerationConfig, SamplingParams


@pytest.fixture(autouse=True)
def untuned(monkeypatch, tmp_path):
    torch.use_deterministic_algorithms(False)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "timings", {})


def zoo_always_wins(launches):
    return 1 if launches else 2


def random_load(network, usual, max_verified, rng):
    """Steps of prompts, decoding, drafts and pictures, with any of the usual samplings."""
    others = [SamplingParams(), SamplingParams(temperature=0.7, top_k=20, presence_penalty=1.5), usual]
    for _ in range(40):
        sampling, decoding = rng.choice(others), rng.choice([0, 0, 1, 2, 3, 7, 13, 30])
        prompts = [rng.choice([rng.randint(2, 40), rng.randint(2, 300), rng.randint(2, 2000)]) for _ in range(2)]
        step(network, [1] * decoding + prompts[: rng.randint(1, 2)], rng.randint(0, 9000), sampling)()
    for rows in (1, 2, 4, 8, 16, 24, 32):
        for width in (width for width in (1, 2, 3, 4, 8) if width == 1 or rows * width <= max_verified):
            step(network, [width] * rows, rng.randint(1, 9000), rng.choice(others), verify=True)()
    for _ in range(10 if network.tower else 0):
        look(network, 2 * rng.randint(1, 40), 2 * rng.randint(1, 40))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "format"), [("Qwen3-VL-4B-Instruct", "int4"), ("Qwen3.5-35B-A3B", None)])
def test_a_random_load_meets_nothing_new(metadata, monkeypatch, name, format):
    monkeypatch.setattr(model_runner, "Download", lambda tensors: None)
    monkeypatch.setattr(model_runner.RunResult, "wait", lambda result: None)  # Meta tensors have nothing to read.
    monkeypatch.setattr(recordings.Recordings, "active", True)
    monkeypatch.setattr(recordings.Recordings, "run", lambda self, shape, tokens, work: work())
    network, usual = one_of_each_block(metadata(name)), GenerationConfig.read(metadata(name)).sampling
    network = narrow(network, format) if format else network
    pool = Pool(declared_states(network), network.device, network.dtype, None)
    engine = Engine(model_runner.ModelRunner(network, pool, network.config.vocab_size - 9, True), Room(), 0, None)
    with recording(launcher=Timer(H100, zoo_always_wins)) as launches, torch.no_grad():
        for part in warm_up.steps(engine, usual, speculates=True):
            part()
        compiled, tuned = {own.specialisation() for own in launches}, set(tuning.timings)
        launches.clear()
        random_load(network, usual, engine.runner.max_verified, random.Random(0))
    assert pool.states.size <= 1
    assert set(tuning.timings) - tuned == set()
    assert {own.specialisation() for own in launches} - compiled == set()


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5_moe"])
def test_a_warm_up_leaves_nothing_held_and_changes_no_reply(checkpoint, family):
    warm, cold = (zoo.load(checkpoint(family), device="cpu") for _ in range(2))
    for part in warm._warm_up_steps("ngram"):
        part()
    assert_nothing_held(warm)
    options = {"max_tokens": 8, "ignore_eos": True, "logprobs": True}
    assert warm.generate("Hello", **options) == cold.generate("Hello", **options)


def test_a_step_that_runs_out_of_memory_is_left_out_with_a_note(checkpoint, monkeypatch):
    def look(engine, side):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(warm_up, "_look", look)
    result = CliRunner().invoke(main, ["tune", str(checkpoint("qwen3_vl")), "--device=cpu"], catch_exceptions=False)
    assert result.exit_code == 0
    assert "1 of 4 steps of the warm-up did not fit in memory" in result.stderr


def test_zoo_tune_on_a_cpu_compiles_and_says_that_it_timed_nothing(checkpoint):
    result = CliRunner().invoke(main, ["tune", str(checkpoint("qwen3")), "--device=cpu"], catch_exceptions=False)
    assert (result.exit_code, result.stdout) == (0, "")
    assert "nothing was timed" in result.stderr


@pytest.mark.slow
def test_zoo_tune_shows_who_won(checkpoint, monkeypatch):
    """The interpreter is the card, and every product of the library's is said to be the fastest."""
    pytest.importorskip("tests.gpu.interpreter")
    monkeypatch.setattr(launch.launcher, "can_time", lambda device: True)
    monkeypatch.setattr(launch.launcher, "seconds", lambda work, _: 1e-6 if work.args[-1] == "cuBLAS" else 3e-6)
    arguments = ["tune", str(checkpoint("qwen3")), "--kernels=triton", "--dtype=float32"]
    header, *rows = CliRunner().invoke(main, arguments, catch_exceptions=False).stdout.splitlines()
    assert header.split()[:4] == ["KERNEL", "SHAPE", "WINNER", "MICROSECONDS"]
    products = [row.split()[-4:] for row in rows if row.startswith("project ")]
    assert len(products) > 5
    assert all(row == ["cuBLAS", "1.0", "3.0", "1.0"] for row in products)

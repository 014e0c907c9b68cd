"""The benchmarks run to their reports on tiny checkpoints."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from benchmarks import patched, prefix_tree, reranking
from tests.retrieval.folders import edit_tokenizer
from tests.tiny import Copy

ROOT = Path(__file__).parents[2]


def benchmark(*arguments):
    run = subprocess.run([sys.executable, "-m", "benchmarks", *map(str, arguments)], cwd=ROOT, capture_output=True)
    assert run.returncode == 0, run.stderr.decode()
    return run.stdout.decode()


@pytest.mark.slow
def test_the_comparison_with_transformers_reports_every_contender(checkpoint):
    report = benchmark("transformers", checkpoint("qwen3"), "--rounds=1", "--prompt-tokens=40", "--new-tokens=4")
    contenders = re.findall(r"^\| (\w[\w ]+) \| [\d.]+ \|", report, re.MULTILINE)
    assert contenders == ["zoo", "zoo bf16", "transformers bf16", "transformers fp32"]


def run_in_this_process(module, monkeypatch):
    def run_contenders(name, arguments, contenders, rounds):
        runs = {each: CliRunner().invoke(module.main, [*arguments, "--contender", each]) for each in contenders}
        return {each: json.loads(run.stdout) for each, run in runs.items()}

    monkeypatch.setattr(module, "run_contenders", run_contenders)


def test_the_prefix_tree_runs_fewer_tokens_for_the_same_score(checkpoint, monkeypatch):
    run_in_this_process(prefix_tree, monkeypatch)
    arguments = [str(checkpoint("qwen3")), "--prompt-tokens=5", "--turn-tokens=3"]
    report = CliRunner().invoke(prefix_tree.main, arguments).stdout
    tokens, scores = zip(*re.findall(r"^\| [\w ,]+ \| (\d+) \|.* (-[\d.]+) \|$", report, re.MULTILINE), strict=True)
    assert list(map(int, tokens)) == [5 + 3 * (2 + 4 + 16), 16 * 14, 16 * 14]
    assert list(map(float, scores)) == pytest.approx([float(scores[2])] * 3, rel=1e-4)


def test_a_patched_step_has_the_plain_ones_loss_and_gradient(checkpoint):
    arguments = [str(checkpoint("qwen3_5_moe_text")), "--rounds=1", "--length=9", "--adapt-experts"]
    report = CliRunner().invoke(patched.main, arguments).stdout
    rows = re.findall(r"^\| (?:plain|patched) \| [\d.]+ \| ([\d.]+) \| ([\d.]+) \|$", report, re.MULTILINE)
    plain, ours = ([float(figure) for figure in row] for row in rows)
    assert ours == pytest.approx(plain, rel=1e-4)


def test_reranking_gives_its_contenders_the_same_work(checkpoint, tmp_path, monkeypatch):
    run_in_this_process(reranking, monkeypatch)
    folder = edit_tokenizer(Copy(checkpoint("qwen3"), tmp_path / "copy")).folder
    report = CliRunner().invoke(reranking.main, [str(folder), "--documents=3", "--words=5", "--batch-size=2"]).stdout
    scores = dict(re.findall(r"^\| ([\w ,]+) \|.* ([\d.]+) \|$", report, re.MULTILINE))
    assert len(scores) == 5
    assert float(scores["zoo"]) == pytest.approx(float(scores["transformers fp32"]), abs=2e-4)
    assert "x the speed of transformers" in report


@pytest.mark.slow
def test_moe_blocks_reports_every_op(checkpoint, tmp_path):
    benchmark("synthesize", checkpoint("qwen3_5_moe"), tmp_path / "slice", "--layers=2")
    report = benchmark("moe-blocks", tmp_path / "slice", "--rounds=1")
    assert re.search(r"GB/s: \d+% of", report)
    assert re.findall(r"^\| ([\w ]+) \| \d+ \|", report, re.MULTILINE) == ["Routing", "Experts", "Delta rule"] * 2


@pytest.mark.slow
def test_bandwidth_reports_a_share_of_the_limit(checkpoint):
    assert "% of the limit" in benchmark("bandwidth", checkpoint("qwen3"), "--rounds=1", "--new-tokens=2")


@pytest.mark.slow
def test_prompt_memory_reports_each_length(checkpoint):
    report = benchmark("prompt-memory", checkpoint("qwen3"), "--layers=1", "--length=40")
    assert re.search(r"40 tokens: [\d,]+ MB", report)


@pytest.mark.slow
def test_the_decode_step_reports_pythons_share(checkpoint):
    report = benchmark("decode-step", checkpoint("qwen3"), "--rounds=1", "--new-tokens=4")
    assert re.findall(r"^Python in `(\w+)`: [\d.]+ ms", report, re.MULTILINE) == ["generate", "stream"]


@pytest.mark.slow
def test_long_context_compares_two_lengths(checkpoint, tmp_path):
    benchmark("synthesize", checkpoint("qwen4_exp"), tmp_path / "cut", "--set", "num_experts", 3)
    assert "x as long" in benchmark("long-context", tmp_path / "cut", "--short=20", "--long=200", "--rounds=1")


@pytest.mark.slow
def test_the_soak_gets_every_answer_right(checkpoint):
    report = benchmark("soak", checkpoint("qwen3_vl"), "--requests=30")
    assert re.search(r"^\| 150 \| \d+ \| \d+ \| \d+ \| 0 \| \d+ \|$", report, re.MULTILINE)

"""The benchmarks run to their reports on tiny checkpoints."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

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

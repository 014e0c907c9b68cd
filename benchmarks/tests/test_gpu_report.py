import dataclasses
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import zoo
from benchmarks.gpu import configs
from zoo.kernels.table import OPS

ROOT = Path(__file__).parents[2]


def run(folder, *flags, missing=("av",)):
    """Run the toy report in `folder`, where importing any of the `missing` packages fails."""
    pytest.importorskip("triton")
    for name in missing:
        (folder / f"{name}.py").write_text("raise ImportError('not installed')")
    command = [sys.executable, "-m", "benchmarks", "gpu", "--toy", *flags]
    search_path = os.pathsep.join([str(folder), str(ROOT)])
    environment = {**os.environ, "PYTHONPATH": search_path, "TRITON_CACHE_DIR": str(folder / "triton cache")}
    status = subprocess.run(command, cwd=folder, env=environment, capture_output=True).returncode
    return status, (folder / "gpu-report.md").read_text()


@pytest.mark.parametrize(
    ("name", "published"), [("Qwen3-VL-4B", "Qwen3-VL-4B-Instruct"), ("Qwen3.5-35B-A3B", "Qwen3.5-35B-A3B")]
)
def test_the_built_in_sizes_are_the_published_ones(metadata, name, published):
    ours, theirs = (
        zoo.models.Config.read(configs.config_of(name, toy=False)),
        zoo.models.Config.read(metadata(published)),
    )
    vision = dataclasses.replace(theirs.vision, image_token_id=5, video_token_id=6)
    assert ours == dataclasses.replace(theirs, vision=vision, eos_token_ids=(), dtype=None)


@pytest.mark.slow
def test_the_toy_run_reports_every_op_and_both_models(tmp_path):
    status, report = run(tmp_path)
    assert status == 0, report
    for section in report.split("\n## ")[1:3]:
        assert set(re.findall(r"^\| ([a-z_]+) \|", section, re.MULTILINE)) >= OPS.keys()
    assert len(re.findall(r"^\| (Verify|Decode).* \| int4 \| \d", report, re.MULTILINE)) == 2 * 5
    assert report.count("| transformers |") == report.count("to the bit |  |  | ok") == 2


@pytest.mark.slow
def test_a_failing_section_does_not_stop_the_next(tmp_path):
    status, report = run(tmp_path, "--only=Qwen3-VL-4B", "--only=Qwen3.5-35B-A3B", missing=["transformers"])
    assert (status, report.count("FAILED"), report.count("| zoo |")) == (1, 2, 2)


@pytest.mark.slow
def test_the_sweep_prints_tiles(tmp_path):
    status, report = run(tmp_path, "--sweep")
    assert (status, len(re.findall(r"^\| project \|.* warps.*cuBLAS", report, re.MULTILINE))) == (0, 3), report

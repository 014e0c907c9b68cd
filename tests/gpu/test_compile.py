import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

import zoo
from tests.gpu.compile_for import TARGETS
from tests.gpu.recording import MODELS
from zoo.kernels.table import OPS

pytestmark = pytest.mark.slow

# A scalar product holds both its operands in registers, and these have the least tiles that Triton allows.
SPILL_WITHOUT_MATRIX_UNITS = {
    "attention._of_queries",
    "attention._of_keys",
    "delta_rule._scan",
    "delta_rule._chunk_back",
}


def memory_bound(report):
    """All but routing, which reads a few values a token, and turning heads of 72, whose halves lie 72 bytes apart."""
    return not report["kernel"].startswith(("route.", "experts._sort")) and report["constants"].get("HALF") != 36


@pytest.mark.parametrize("target", TARGETS)
def test_every_launch_compiles_fits_and_uses_the_matrix_units(metadata, target):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.gpu.compile_for", target, *map(metadata, MODELS)]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    reports = [json.loads(line) for line in run.stdout.splitlines()]
    assert {report["kernel"].partition(".")[0] for report in reports if report["from_model"]} == OPS.keys()
    assert {
        report["kernel"].partition(".")[0] for report in reports if report["from_model"] and report["backward"]
    } == {path.parent.name for path in Path(zoo.__file__).parent.glob("kernels/ops/*/gpu_backward.py")} - {"project"}
    assert [report for report in reports if not report["fits"] or report["tf32"]] == []
    spilling = {report["kernel"] for report in reports if report["from_model"] and report["stack"]}
    assert spilling <= (SPILL_WITHOUT_MATRIX_UNITS if target == "sm_75" else set())
    if target in ("sm_80", "sm_90"):  # The rest are indices, scales and inputs, which come from the cache.
        narrow = [own for own in reports if own["from_model"] and memory_bound(own) and own["wide_loads"] < 0.25]
        assert narrow == []
    if TARGETS[target][1].matrix_units:
        assert [
            report for report in reports if report["has_dot"] and not (report["fp32"] or report["matrix_units"])
        ] == []

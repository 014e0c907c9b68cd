import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

pytest.importorskip("triton")

from tests.gpu.compile_for import TARGETS
from tests.gpu.recording import MODELS
from zoo.kernels.table import OPS

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def runs(metadata):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    folders = [str(metadata(name)) for name in MODELS]

    def compile_for(target):
        command = [sys.executable, "-m", "tests.gpu.compile_for", target, *folders]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return dict(zip(TARGETS, pool.map(compile_for, TARGETS), strict=True))


@pytest.mark.parametrize("target", TARGETS)
def test_every_launch_compiles_fits_and_uses_the_matrix_units(runs, target):
    assert runs[target].returncode == 0, runs[target].stderr[-3000:]
    reports = [json.loads(line) for line in runs[target].stdout.splitlines()]
    assert {report["kernel"].partition(".")[0] for report in reports if report["from_model"]} == OPS.keys()
    assert [report for report in reports if not report["fits"] or report["tf32"]] == []
    if target != "sm_75":  # Triton has no matrix instructions for Turing.
        assert [
            report for report in reports if report["has_dot"] and not (report["fp32"] or report["matrix_units"])
        ] == []
        assert [report for report in reports if report["from_model"] and report["stack"]] == []

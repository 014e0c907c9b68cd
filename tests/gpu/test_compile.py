import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

import zoo
from tests.gpu.compile_for import TARGETS
from tests.gpu.compile_packed import SAMPLE
from tests.gpu.recording import MODELS
from zoo.kernels.format import FORMATS
from zoo.kernels.table import OPS

pytestmark = pytest.mark.slow

# A scalar product holds both its operands in registers, and these have the least tiles that Triton allows.
SPILL_WITHOUT_MATRIX_UNITS = "attention._of_queries", "attention._of_keys"


def reports_of(module, *arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    run = subprocess.run([sys.executable, "-m", module, *arguments], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    return [json.loads(line) for line in run.stdout.splitlines()]


def is_bound_by_memory(report):
    """All but those that read a few values a token, and turning heads of 72, whose halves lie 72 bytes apart."""
    small = "route.", "experts._sort", "project._sum_splits", "fusions._scan", "fusions._sum_weights", "fusions._choose"
    small += "pool_keys._pool", "select_keys._choose"  # The second looks up the page of each key that it lists.
    return not report["kernel"].startswith(small) and report["constants"].get("HALF") != 36


def spills_too_much(report, card):
    """Attention may spill 32 registers, since tiles that do not spill take twice the instructions or more."""
    if report["kernel"].endswith(SPILL_WITHOUT_MATRIX_UNITS) and not card.matrix_units:
        return False
    return report["stack"] > (128 if "attention" in report["kernel"] else 32)


def has_a_softmax_to_keep_in_a_warp(report):
    """A decode step has too few rows to give each warp its own, and the gradients of heads of 256 too many sums."""
    constants = report["constants"]
    is_prefill = report["kernel"].startswith("attention.") or constants.get("PROMPTS")
    return is_prefill and report["has_dot"] and not (report["backward"] and constants["DIM"] == 256)


@pytest.mark.parametrize("target", TARGETS)
def test_every_launch_compiles_fits_and_uses_the_matrix_units(metadata, target):
    card, reports = TARGETS[target], reports_of("tests.gpu.compile_for", target, *map(metadata, MODELS))
    guesses = [report for report in reports if report["first_guess"]]

    def ops_of(reports):
        return {report["kernel"].partition(".")[0] for report in reports}

    # The folder "gpu" has the kernels that ops share, and `patch_embed` launches those of `project`.
    assert ops_of(guesses) == {*OPS, "fusions", "gpu"} - {"patch_embed"}
    backward = {path.parent.name for path in Path(zoo.__file__).parent.glob("kernels/ops/*/gpu_backward.py")}
    assert ops_of(report for report in guesses if report["backward"]) >= backward - {"project"}
    assert [report for report in reports if not report["fits"] or report["tf32"]] == []
    assert [report for report in guesses if spills_too_much(report, card)] == []
    if target in ("sm_80", "sm_90"):  # The rest are indices, scales and inputs, which come from the cache.
        assert [report for report in guesses if is_bound_by_memory(report) and report["wide_loads"] < 0.25] == []
    if card.matrix_units:
        assert [own for own in reports if own["has_dot"] and not (own["fp32"] or own["matrix_units"])] == []
    if target in ("sm_80", "sm_89", "sm_90", "sm_120"):
        layouts = [report["warp_layouts"] for report in guesses if has_a_softmax_to_keep_in_a_warp(report)]
        assert len(layouts) > 5
        assert {columns for own in layouts for _, columns in own} == {1}
    if card.float8:
        assert {report["float8_units"] for report in reports if report["float8_inputs"]} == {True}


def test_widening_a_weight_takes_few_instructions():
    reports, limits = reports_of("tests.gpu.instructions"), {"int4": 6, "fp8": 9, "int8": 9}
    assert {(report["format"], report["rows"]) for report in reports} == set(itertools.product(limits, (1, 16)))
    assert [report for report in reports if not 1 < report["instructions"] <= limits[report["format"]]] == []


@pytest.mark.parametrize("target", ["sm_75", "sm_90"])
def test_packed_formats_and_int8_pages_compile_and_fit(target):
    reports = reports_of("tests.gpu.compile_packed", target)
    assert {report["format"] for report in reports} == {*SAMPLE, "int8 pages"}
    assert [report for report in reports if not report["fits"]] == []
    if target == "sm_90":
        assert [report for report in reports if report["stack"] > 128] == []
        counts = {(own["format"], own["rows"]): own["instructions"] for own in reports if "instructions" in own}
        assert counts["affine4", 1] <= 6 and counts["affine4", 16] <= 7
        assert [key for key, count in counts.items() if count > (20 if FORMATS[key[0]].packing.levels else 12)] == []

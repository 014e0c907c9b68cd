import os
import subprocess
import sys
from pathlib import Path

import pytest

SKIPPED_TESTS = """
import pytest

@pytest.fixture
def metadata():
    pytest.skip("the hub refused it")

def test_fixture(metadata): ...

@pytest.mark.skip(reason="set ZOO_QWEN_METADATA")
def test_marker(): ...

def test_gpu():
    pytest.skip("needs a GPU")

def test_weights():
    pytest.skip("needs trained Qwen weights: the hub refused them")
"""


@pytest.mark.parametrize(("ci", "summary"), [("true", "2 skipped, 3 errors"), ("", "5 skipped in")])
def test_in_ci_only_a_gpu_or_trained_qwen_weights_excuse_a_skip(tmp_path, ci, summary):
    (tmp_path / "test_some.py").write_text(SKIPPED_TESTS)
    (tmp_path / "test_whole_file.py").write_text("import pytest; pytest.importorskip('not_installed')")
    settings = {"CI": ci, "PYTHONPATH": str(Path(__file__).parents[1]), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.skips", "--continue-on-collection-errors"]
    result = subprocess.run(command, cwd=tmp_path, env=os.environ | settings, capture_output=True, text=True)
    assert summary in result.stdout.splitlines()[-1]


def test_the_suite_uses_the_plugin(pytestconfig):
    assert pytestconfig.pluginmanager.has_plugin("tests.skips")

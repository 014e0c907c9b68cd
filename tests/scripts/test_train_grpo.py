import subprocess
import sys
from pathlib import Path

import pytest

import zoo

SCRIPT = Path(__file__).parents[2] / "scripts/train_grpo.py"


@pytest.mark.slow
def test_the_example_steps_evaluates_and_saves_an_adapter(checkpoint, tmp_path):
    command = [sys.executable, SCRIPT, checkpoint("qwen3"), tmp_path, "--steps=2", "--max-tokens=3"]
    lines = subprocess.check_output(command, text=True).splitlines()
    assert [line.partition(":")[0] for line in lines] == ["held out, before", "step 1", "step 2", "held out, after"]
    zoo.load(tmp_path).unfreeze_adapter()

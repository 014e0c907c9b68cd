"""Look for overruns and races in the Triton kernels: python -m tests.gpu.sanitize [--sample] [--all-tiles] [--only X]

ttsem needs Python 3.12 or newer, and zoo does not. So it gets an environment of its own, which is removed afterwards.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.environments import UV, find_python, run

ROOT = Path(__file__).parents[2]


def main(*flags):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        base = sys.executable if sys.version_info >= (3, 12) else find_python("3.12", folder / "python")
        run(UV, "venv", "--python", base, folder / "venv")
        python = folder / "venv" / "bin" / "python"
        run(UV, "pip", "install", "--python", python, "ttsem", "--requirements", ROOT / "pyproject.toml")
        environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
        command = [python, "-m", "tests.gpu.sanitized_cases", *flags]
        return subprocess.run(command, cwd=ROOT, env=environment).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

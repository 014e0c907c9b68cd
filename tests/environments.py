"""Running commands apart from the suite's own environment, and finding other Pythons for them."""

import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

import uv

UV = uv.find_uv_bin()


def attempt(*command: str | Path, cwd: Path | None = None, **settings: Any) -> subprocess.CompletedProcess[str]:
    """Without what the suite has set for itself, and with uv on the path."""
    ours = ("PYTHON", "GIT_", "TRITON", "OMP_NUM_THREADS", "VIRTUAL_ENV")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    inherited |= {"PATH": f"{os.environ['PATH']}:{Path(UV).parent}", "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(command, cwd=cwd, env=inherited | settings, capture_output=True, text=True, errors="replace")


def run(*command: str | Path, cwd: Path | None = None, **settings: Any) -> str:
    done = attempt(*command, cwd=cwd, **settings)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def find_python(version: str, folder: Path) -> str:
    """One that is installed, or else conda-forge's, or else uv's."""
    if (found := attempt(UV, "python", "find", "--system", "--no-project", version)).returncode == 0:
        return found.stdout.strip()
    if shutil.which("micromamba"):
        run("micromamba", "create", "--yes", "--prefix", folder, "--channel=conda-forge", f"python={version}")
        return str(folder / "bin" / "python")
    run(UV, "python", "install", "--no-bin", version, UV_PYTHON_INSTALL_DIR=str(folder))
    return run(UV, "python", "find", "--managed-python", version, UV_PYTHON_INSTALL_DIR=str(folder)).strip()

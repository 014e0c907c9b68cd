"""Compiling CPU kernels and keeping them, each time in a new process with a cache of its own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import zoo

NORM = """
import logging, sys, torch, zoo
logging.basicConfig(level=logging.INFO)
x = torch.randn(3, 40)
torch.testing.assert_close(zoo.kernels.rms_norm(x, x[0], 1e-6), zoo.kernels.rms_norm.using("reference")(x, x[0], 1e-6))
"""


def log_of(program, cache, cwd=Path(zoo.__file__).parents[1]):
    environment = {**os.environ, "NUMBA_CACHE_DIR": str(cache)}
    run = subprocess.run([sys.executable, "-c", program], env=environment, cwd=cwd, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run.stderr


def test_a_kernel_is_compiled_once_for_every_installation_and_again_if_its_file_is_damaged(tmp_path):
    without_the_rest_of_numba = "assert 'numba.np.arraymath' not in sys.modules"
    assert "compiling the CPU kernel rms_norm," in log_of(NORM + without_the_rest_of_numba, tmp_path)
    (file,) = tmp_path.glob("zoo/*/*rms_norm*")
    file.write_bytes(file.read_bytes()[:-100])
    shutil.copytree(Path(zoo.__file__).parent, tmp_path / "elsewhere/zoo")
    log = log_of(NORM + "assert 'elsewhere' in zoo.__file__", tmp_path, cwd=tmp_path / "elsewhere")
    assert (log.count("compiling"), "rms_norm" in log) == (1, True)


def test_kernels_compile_beside_a_users_numba_and_with_no_place_to_keep_them(tmp_path):
    theirs = "import numba, numpy; assert numba.njit(lambda x: min(x.sum(), 9) + 1)(numpy.ones(3)) == 4\n"
    (tmp_path / "a file").touch()
    assert log_of(theirs + NORM + theirs, tmp_path / "a file").count("cannot keep the CPU kernels") == 1

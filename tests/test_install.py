"""zoo as it is installed: outside the checkout, with its declared dependencies but Triton, and nothing else."""

import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import zoo
from tests.tiny import picture

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--isolated", "--disable-pip-version-check"]
OFFLINE = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"]
JOB = """
import importlib.util, json, sys
import zoo

reply = zoo.load(sys.argv[1], device="cpu").generate("What is this?", images=["a.png"], max_tokens=6, ignore_eos=True)
try:
    import zoo.harness
except zoo.ZooError as error:
    refusal = str(error)
extras = [name for name in ("transformers", "triton", "torchvision", "lm_eval") if importlib.util.find_spec(name)]
print(json.dumps({"file": zoo.__file__, "tokens": reply.tokens, "extras": extras, "refusal": refusal}))
"""


def run(*command, cwd):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "GIT_", "TRITON"))}
    done = subprocess.run(command, cwd=cwd, env=inherited, capture_output=True, check=False)
    assert done.returncode == 0, (done.stdout + done.stderr).decode(errors="replace")
    return done.stdout.decode()


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as one commit, so that no build writes into the checkout or sees its ignored files."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "Snapshot"]):
        run("git", *command, cwd=folder)
    return folder


def dependencies(requirements, extra="", seen=None):
    """The installed distributions that these requirements need, at any depth, except Triton."""
    seen = {} if seen is None else seen
    for wanted in map(Requirement, requirements or ()):
        if wanted.name == "triton" or (wanted.marker and not wanted.marker.evaluate({"extra": extra})):
            continue
        found = importlib.metadata.distribution(wanted.name)
        for own in ("", *wanted.extras):
            if (found.name, own) not in seen:
                seen[found.name, own] = found
                dependencies(found.requires, own, seen)
    return seen.values()


class Environment:
    """A new venv. Dependencies are linked from the running one, since torch alone is gigabytes to download."""

    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.folder, self.python = folder, folder / "bin" / "python"
        self.packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))

    def link(self, requirements):
        for distribution in dependencies(requirements):
            for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
                if not (self.packages / top).exists():
                    (self.packages / top).symlink_to(distribution.locate_file(top))

    def install(self, source):
        self.link(["setuptools"])  # To build with; torch needs it too.
        run(*PIP, "--python", self.python, "install", *OFFLINE, "--no-compile", source, cwd=self.folder)
        (installed,) = importlib.metadata.distributions(name="qwen-zoo", path=[str(self.packages)])
        self.link(installed.requires)

    def files(self):
        every = (self.packages / "zoo").rglob("*")
        return {path: path.read_bytes() for path in every if path.is_file() and path.suffix != ".pyc"}


def check_wheel(wheel, repository):
    with zipfile.ZipFile(wheel) as archive:
        about = f"qwen_zoo-{zoo.__version__}.dist-info/"
        modules = {path.relative_to(repository).as_posix() for path in (repository / "zoo").rglob("*.py")}
        assert {name for name in archive.namelist() if not name.startswith(about)} == modules | {"zoo/py.typed"}
        assert archive.read(f"{about}licenses/LICENSE") == (ROOT / "LICENSE").read_bytes()
        assert "License-Expression: Apache-2.0" in archive.read(f"{about}METADATA").decode()
    assert wheel.name.endswith("-py3-none-any.whl")


def test_the_main_job_runs_from_a_wheel_and_from_a_git_url(repository, checkpoint, vision_model, tmp_path, monkeypatch):
    """Both environments lie at one path in turn, so the kernels are compiled once."""
    picture(32, 48).save(tmp_path / "a.png")
    expected = vision_model.generate("What is this?", images=[tmp_path / "a.png"], max_tokens=6, ignore_eos=True)
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "kernels"))
    run(*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, repository, cwd=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    check_wheel(wheel, repository)

    installed = []
    for source in (wheel, f"git+{repository.as_uri()}"):
        environment, model = Environment(tmp_path / "venv"), checkpoint("qwen3_vl")
        environment.install(source)
        installed.append(environment.files())
        job = json.loads(run(environment.python, "-c", JOB, model, cwd=tmp_path))
        assert Path(job["file"]).is_relative_to(environment.packages)
        assert (job["tokens"], job["extras"]) == (expected.tokens, [])
        assert 'pip install ".[eval]"' in job["refusal"]
        flags = ["--image=a.png", "--max-tokens=6", "--ignore-eos", "--device=cpu"]
        text = run(environment.folder / "bin" / "zoo", "generate", model, "What is this?", *flags, cwd=tmp_path)
        assert text == expected.text + "\n"
        shutil.rmtree(environment.folder)
    assert installed[0] == installed[1]

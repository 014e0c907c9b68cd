"""zoo as a new user gets it: in a new environment from the package index, with no extras and no compiled kernels.

The suite's own environment cannot show these faults, because transformers holds some packages at older versions.
"""

import itertools
import json
import os
import re
import shlex
import shutil
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

import zoo
from tests import clips
from tests.environments import UV, attempt, find_python, run
from tests.tiny import picture

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
OLDEST_PYTHON = PROJECT["requires-python"].removeprefix(">=")
COLOUR = (200, 30, 40)
JOB = """
import importlib.metadata, json, sys
import zoo

model, options = zoo.load(sys.argv[1], device="cpu"), {"max_tokens": 6, "ignore_eos": True}
schema = {"enum": [{"ok": True}, {"ok": False}]}
video = [{"role": "user", "content": [{"type": "video", "video": "a.mp4"}]}]
patch = model.processor([video])["pixel_values_videos"][0]
try:
    import zoo.harness
    refusal = None
except zoo.ZooError as error:
    refusal = str(error)
print(json.dumps({
    "file": zoo.__file__,
    "versions": {found.name.lower().replace("-", "_"): found.version for found in importlib.metadata.distributions()},
    "image": model.generate("What is this?", images=["a.png"], **options).tokens,
    "video": model.generate(video, **options).tokens,
    "colour": (127.5 * (patch.view(3, -1).mean(1) + 1)).tolist(),
    "json": model.generate("Is it?", json_schema=schema, max_tokens=100).text,
    "refusal": refusal,
}))
"""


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


@pytest.fixture
def folder(tmp_path):
    """An environment is several gigabytes, so none is left behind."""
    (folder := tmp_path / "new machine").mkdir()
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def check_job(checkpoint, vision_model, folder):
    """Runs an image, a video and a JSON schema with some Python, and compares with what this one gives."""
    picture(32, 48).save(folder / "a.png")
    clips.write_flat(folder / "a.mp4", COLOUR, "BT.709", False)
    options = {"max_tokens": 6, "ignore_eos": True}
    image = vision_model.generate("What is this?", images=[folder / "a.png"], **options)

    def check(python, **settings):
        job = json.loads(run(python, "-c", JOB, checkpoint("qwen3_vl"), cwd=folder, **settings))
        assert job["image"] == image.tokens
        assert (len(job["video"]), job["colour"]) == (6, pytest.approx(COLOUR, abs=3))
        assert json.loads(job["json"]) in ({"ok": True}, {"ok": False})
        assert not job["versions"].keys() & {"transformers", "torchvision", "lm_eval", "fastapi"}
        assert 'pip install ".[eval]"' in job["refusal"]
        flags = ["--image=a.png", "--max-tokens=6", "--ignore-eos"]
        command = [python.with_name("zoo"), "generate", checkpoint("qwen3_vl"), "What is this?", *flags]
        assert run(*command, cwd=folder, **settings).splitlines() == (image.text + "\n").splitlines()
        return job

    return check


def newest_python_with_torch(folder):
    (wanted := folder / "torch.txt").write_text("torch")
    resolve = [UV, "pip", "compile", wanted, "--only-binary=:all:", "--no-deps", "--python-version"]
    versions = (f"3.{minor}" for minor in itertools.count(sys.version_info.minor))
    supported = list(itertools.takewhile(lambda version: not attempt(*resolve, version).returncode, versions))
    assert supported, "the package index has no torch, or cannot be reached"
    return supported[-1]


def floors():
    for wanted in map(Requirement, PROJECT["dependencies"]):
        if not wanted.marker or wanted.marker.evaluate():
            yield wanted.name, next(Version(limit.version) for limit in wanted.specifier if limit.operator == ">=")


@pytest.mark.parametrize("resolution", ["highest", "lowest-direct"])
def test_the_readmes_first_command_answers_in_a_new_clone(repository, folder, tmp_path, check_job, resolution):
    """The newest packages run on the newest Python that torch supports, and the lowest on the oldest."""
    version = newest_python_with_torch(folder) if resolution == "highest" else OLDEST_PYTHON
    run("git", "clone", repository, clone := folder / "zoo clone")
    caches = {"HF_HUB_CACHE": str(folder / "hub"), "NUMBA_CACHE_DIR": str(folder / "kernels")}
    command = shlex.split(re.search(r"```sh\n(.*)", (clone / "README.md").read_text())[1], comments=True)
    python = find_python(version, tmp_path / "python")

    first = attempt(*command, cwd=clone, PYTHON=python, UV_RESOLUTION=resolution, **caches)
    assert first.returncode == 0, first.stderr
    assert re.search("scatter|wavelength", first.stdout), first.stdout
    assert "compiling the CPU kernel strips," in first.stderr
    assert "uv could not" not in first.stderr

    python = clone / ".venv" / "bin" / "python"
    assert run(python, "--version").startswith(f"Python {version}.")
    installed = check_job(python, **caches)["versions"]
    if resolution == "lowest-direct":  # A floor of 2.0 may be met by 2.0.1, if 2.0.0 was withdrawn.
        found = {name: Version(installed[name]).release[:2] for name, _ in floors()}
        assert found == {name: (*floor.release, 0)[:2] for name, floor in floors()}


def check_wheel(wheel, repository):
    with zipfile.ZipFile(wheel) as archive:
        about = f"qwen_zoo-{zoo.__version__}.dist-info/"
        modules = {path.relative_to(repository).as_posix() for path in (repository / "zoo").rglob("*.py")}
        assert {name for name in archive.namelist() if not name.startswith(about)} == modules | {"zoo/py.typed"}
        assert archive.read(f"{about}licenses/LICENSE") == (ROOT / "LICENSE").read_bytes()
        assert "License-Expression: Apache-2.0" in archive.read(f"{about}METADATA").decode()
    assert wheel.name.endswith("-py3-none-any.whl")


def test_a_wheel_and_a_git_url_install_the_same_working_package(repository, folder, check_job):
    """The second goes without Triton, as a system other than Linux does. They share one path, and so their kernels."""
    run("git", "clone", repository, folder / "source")
    run(UV, "build", "--out-dir", folder / "built", folder / "source")  # The wheel is built from the source archive.
    (wheel,) = (folder / "built").glob("*.whl")
    check_wheel(wheel, repository)

    files, environment = [], folder / "venv"
    for source in (wheel, f"git+{repository.as_uri()}"):
        run(UV, "venv", "--clear", "--python", sys.executable, environment)
        run(UV, "pip", "install", "--python", python := environment / "bin" / "python", source)
        if source != wheel:
            run(UV, "pip", "uninstall", "--python", python, "triton")
        package = Path(check_job(python, NUMBA_CACHE_DIR=str(folder / "kernels"))["file"]).parent
        assert package.is_relative_to(environment)
        files.append({path: path.read_bytes() for path in package.rglob("*.py")})
    assert files[0] == files[1]


def test_without_uv_setup_uses_pip_and_shows_that_it_is_working(folder):
    """On a stand-in project whose build is slow, since pip would download PyTorch once more."""
    (folder / "scripts").mkdir()
    shutil.copy(ROOT / "scripts" / "setup", folder / "scripts")
    (folder / "pyproject.toml").write_text("[project]\nname = 'stand-in'\nversion = '1'\n")
    (folder / "setup.py").write_text("import setuptools, time; time.sleep(2); setuptools.setup(py_modules=['zoo'])")
    (folder / "zoo.py").write_text("load = None")
    path = ":".join(place for place in os.environ["PATH"].split(":") if not Path(place, "uv").exists())
    first, second = (attempt(folder / "scripts" / "setup", PYTHON=sys.executable, PATH=path) for _ in range(2))
    assert (first.returncode, first.stdout) == (0, ""), first.stderr
    assert "with pip" in first.stderr
    assert re.search(r"^ +5 s  \w", first.stderr, re.MULTILINE)
    assert (second.returncode, second.stderr) == (0, "")

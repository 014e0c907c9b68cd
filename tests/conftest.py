import collections
import functools
import os

import huggingface_hub.constants
import huggingface_hub.hf_api
import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Before anything imports Triton, as transformers does.

import zoo
from tests import hub_server, published, tiny
from tests.distributed.processes import processes

pytest_plugins = ["tests.skips"]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    variants = collections.defaultdict(dict)
    for item in items:
        interpreted = "[triton" in item.name and not torch.cuda.is_available()
        if interpreted and item.get_closest_marker("slow_interpreted"):
            item.add_marker(pytest.mark.slow)
        if interpreted and (marker := item.get_closest_marker("sampled_interpreted")):
            variants[item.originalname].setdefault(item.callspec.params[marker.args[0]], []).append(item)
    # Each value of the marked parameter keeps one of its variants, and they take turns.
    left_out = {
        item
        for groups in variants.values()
        for turn, own in enumerate(groups.values())
        for item in own
        if item is not own[turn % len(own)]
    }
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path_factory):
    """No local weights are found, and `torch.empty` is full of NaN, so an output that a kernel skips shows."""
    monkeypatch.setenv("ZOO_WEIGHTS", str(tmp_path_factory.getbasetemp() / "no weights"))
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.manual_seed(0)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """`checkpoint(family)` is a folder that transformers wrote. Tests that change one take `copy_of`."""
    return functools.cache(lambda family: tiny.write(family, tmp_path_factory.mktemp(family)))


@pytest.fixture
def copy_of(checkpoint, tmp_path):
    return lambda family: tiny.Copy(checkpoint(family), tmp_path / family)


@pytest.fixture(scope="session")
def oracle(checkpoint):
    return functools.cache(lambda family: tiny.load_oracle(checkpoint(family)))


@pytest.fixture(params=["reference", "cpu", "triton"])
def backend(request):
    if request.param == "triton":
        pytest.importorskip("tests.gpu.interpreter", exc_type=ModuleNotFoundError)
    return request.param


@pytest.fixture
def device(backend):
    return torch.device("cuda" if backend == "triton" and torch.cuda.is_available() else "cpu")


@pytest.fixture
def load(checkpoint, backend, device):
    """A tiny model in fp32, once for each backend."""
    return lambda family: zoo.load(checkpoint(family), kernels=backend, device=device, dtype=torch.float32)


@pytest.fixture
def text_model(checkpoint):
    return zoo.load(checkpoint("qwen3"), device="cpu")


@pytest.fixture
def vision_model(checkpoint):
    return zoo.load(checkpoint("qwen3_vl"), device="cpu")


@pytest.fixture(scope="session")
def metadata():
    """`metadata(name)` is the folder with a published checkpoint's small files. Without them the test is skipped."""

    def find(name):
        try:
            return published.metadata(name)
        except published.Unavailable as reason:
            pytest.skip(str(reason))

    return find


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """The hub's client, here and in child processes, talks only to this server and has an empty cache."""
    with hub_server.serving() as server:
        cache, constants = str(tmp_path / "hub cache"), huggingface_hub.constants
        for name, value in {"HF_ENDPOINT": server.url, "HF_HUB_CACHE": cache, "HF_HUB_OFFLINE": "0"}.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", cache)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", server.url)
        yield server


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    """Two processes on a mesh."""
    with processes(2, tmp_path_factory.mktemp("pair")) as running:
        yield running

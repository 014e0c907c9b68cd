"""A decode step on fake CUDA tensors, where a wait for the device raises: it could be captured as a graph."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

pytest.importorskip("triton")

from tests.gpu.recording import MODELS, build, recording, step
from zoo.generation.options import Sampling
from zoo.kernels.gpu.launch import Launcher

EVERY_FILTER = Sampling(
    temperature=0.7, top_k=20, top_p=0.9, min_p=0.1, presence_penalty=1, repetition_penalty=1.1, seed=0
)


class DeviceOnly(TorchDispatchMode):
    """Copies to and from the host pass silently under fake tensors."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        devices = {x.device.type for x in tree_leaves((args, kwargs, result)) if isinstance(x, torch.Tensor)}
        assert devices <= {"cuda"}, f"{operation} touches the host"
        assert "lift_fresh" not in str(operation), "a tensor is made from host data"
        return result


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("rows", "sampling"), [(1, Sampling()), (3, EVERY_FILTER), (70, Sampling(temperature=1, top_p=0.9, seed=0))]
)
def test_a_decode_step_never_touches_the_host(metadata, name, rows, sampling):
    with recording() as launches, FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        decode = step(build(metadata(name), "cuda", layers=4), [1] * rows, past=40, sampling=sampling)
        decode()  # The warm-up before a capture, which uploads the rotary frequencies.
        launches.clear()
        with DeviceOnly():
            tokens = decode()
    assert (tokens.device.type, tokens.shape) == ("cuda", (rows,))
    assert "paged_attention._decode" in {launch.name for launch in launches}


@pytest.mark.parametrize(
    "fault", [lambda x: x.cpu(), lambda x: x.sum().item(), lambda x: x.nonzero(), lambda x: torch.ones(1).to(x.device)]
)
def test_the_check_notices_a_wait_or_a_copy(fault):
    with FakeTensorMode():
        x = torch.ones(3, device="cuda")
        with DeviceOnly(), pytest.raises((AssertionError, RuntimeError)):
            fault(x)


def test_a_launch_runs_under_its_tensors_device(monkeypatch):
    current, seen = [], []

    @contextlib.contextmanager
    def select(device):
        current.append(device)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "device", select)
    kernel = {(1,): lambda tensor: seen.extend(current)}
    Launcher().launch(kernel, (1,), SimpleNamespace(device=torch.device("cuda:1")))
    assert seen == [torch.device("cuda:1")]

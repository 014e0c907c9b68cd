"""A decode step on fake CUDA tensors, where a wait for the device raises: it could be captured as a graph."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves

pytest.importorskip("triton")

import zoo
from tests.gpu.recording import MODELS, InsideOps, build, draft, recording, step
from tests.tiny import experts_as
from zoo.kernels.gpu.launch import Launcher
from zoo.sampling.settings import SamplingParams

EVERY_FILTER = SamplingParams(
    temperature=0.7, top_k=20, top_p=0.9, min_p=0.1, presence_penalty=1, repetition_penalty=1.1, seed=0
)


class DeviceOnly(InsideOps):
    """Copies to and from the host pass silently under fake tensors."""

    def see(self, operation, values):
        devices = {x.device.type for x in tree_leaves(values) if isinstance(x, torch.Tensor)}
        assert devices <= {"cuda"}, f"{operation} touches the host"
        assert "lift_fresh" not in str(operation), "a tensor is made from host data"


@contextlib.contextmanager
def fake_gpu():
    cannot_pin = mock.patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor)
    with recording() as launches, FakeTensorMode(allow_non_fake_inputs=True), cannot_pin, torch.no_grad():
        yield launches


def run_on_the_device_alone(work, launches):
    work()  # The warm-up before a capture, which uploads the rotary frequencies.
    launches.clear()
    with DeviceOnly():
        return work()


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("rows", "width", "sampling"),
    [
        (1, 1, SamplingParams()),
        (3, 4, EVERY_FILTER),
        (32, 1, SamplingParams(temperature=1, top_p=0.9, seed=0, logprobs=2)),
    ],
    ids=["decode", "verify", "32 rows"],
)
def test_a_step_never_touches_the_host(metadata, name, rows, width, sampling):
    with fake_gpu() as launches:
        work = step(build(metadata(name), "cuda", layers=4), [width] * rows, 40, sampling, verify=True)
        tokens = run_on_the_device_alone(work, launches)[1]
    assert (tokens.device.type, tokens.shape) == ("cuda", (rows * width,))
    assert any("attention" in launch.name for launch in launches)


@pytest.mark.parametrize("name", ["Qwen3.5-0.8B", "Qwen3.5-35B-A3B", "Qwen3.5-397B-A17B", "Qwen3.8-Flash-Next"])
def test_a_draft_step_never_touches_the_host(metadata, name):
    with fake_gpu() as launches:
        (drafts,) = run_on_the_device_alone(draft(build(metadata(name), "cuda", layers=4), 2, 3), launches)
    assert (drafts.device.type, drafts.shape) == ("cuda", (2, 3))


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


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe"])
def test_with_experts_on_the_host_only_they_stay_there(copy_of, monkeypatch, family):
    source = copy_of(family)
    source.store(experts_as(source.tensors(), "fused", 48))  # Choosing among separate ones needs real values.
    monkeypatch.setattr("zoo.loading.options.parse_device", torch.device)
    seen = []

    def cpu_kernel(x, weights, shares, chosen):
        """The real one needs values."""
        seen.append({tensor.device.type for tensor in (x, weights.gate, weights.down, shares, chosen)})
        return x

    with fake_gpu() as launches:
        network = zoo.load(
            source, device="cuda", dtype="bf16", kernels={"experts": cpu_kernel}, experts_device="cpu"
        ).network
        on_host = {name for name, tensor in network.state_dict().items() if tensor.is_cpu}
        assert on_host == {name for name in network.state_dict() if ".experts." in name} != set()
        tokens = step(network, [1], 40, SamplingParams())()[1]
    assert tokens.device.type == "cuda"
    assert seen == [{"cpu"}] * len(network.config.moe.layers)
    assert not any(launch.name.startswith(("experts", "grouped")) for launch in launches)

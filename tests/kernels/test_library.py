"""zoo's ops are PyTorch's: they pass its checks, and its compiler sees a block as one graph."""

import functools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import zoo
from tests.adapters import shake
from tests.tiny import assert_equal, assert_same_gradients, gradients
from zoo.kernels.cases import cases
from zoo.kernels.library import IMPLEMENTATIONS


class Calls(TorchDispatchMode):
    """The arguments of the first call of each op, for each choice of optional arguments and of formats."""

    def __init__(self):
        super().__init__()
        self.by_op = {op: {} for op in IMPLEMENTATIONS}
        self.backward = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op in self.by_op:
            variant = tuple(arg if isinstance(arg, (str, bool)) else arg is None for arg in args[1:])
            trained = self.backward and torch._C._current_graph_task_id() < 0
            copy = functools.partial(detached, trained=trained)
            self.by_op[op].setdefault((*variant, trained), tree_map_only(torch.Tensor, copy, args))
        return op(*args, **kwargs or {})


def detached(tensor, trained):
    """PyTorch's checks compare values, and NaN, which stands where nothing may be read, equals nothing."""
    copy = tensor.detach().nan_to_num() if tensor.dtype == torch.float32 else tensor.detach().clone()
    return copy, trained and tensor.requires_grad


@functools.cache
def calls():
    with Calls() as seen:
        for case in cases():
            seen.backward = case.backward
            case.results("cpu", torch.device("cpu"), torch.float32, torch.float32)
    return seen.by_op


def restored(argument):
    if isinstance(argument, list):
        return list(map(restored, argument))
    return argument[0].clone().requires_grad_(argument[1]) if isinstance(argument, tuple) else argument


@pytest.mark.parametrize("op", IMPLEMENTATIONS, ids=str)
@pytest.mark.slow_interpreted
def test_every_op_passes_opcheck(op, backend, device):
    # opcheck cannot compare tensors of float8.
    variants = [args for variant, args in calls()[op].items() if "fp8" not in str(variant)]
    assert variants
    for args in variants if backend == "cpu" else variants[-1:]:
        arguments = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), restored(list(args[1:])))
        assert set(torch.library.opcheck(op, (backend, *arguments)).values()) == {"SUCCESS"}


@pytest.fixture(params=["cpu", "triton"])
def backend(request):
    if request.param == "triton":
        pytest.importorskip("tests.gpu.interpreter", exc_type=ModuleNotFoundError)
    return request.param


@pytest.mark.parametrize(
    ("family", "block", "options"),
    [
        ("qwen3", 0, {}),
        ("llama", 0, {}),
        ("qwen3", 0, {"quantize": "int4"}),
        ("qwen3_moe", 0, {}),
        ("qwen3_5_moe", 0, {}),
        ("qwen3_5_moe", 1, {}),
        ("qwen4_text", 1, {}),
    ],
)
@pytest.mark.parametrize("parents", [None, [None, 2, 0]])
def test_a_block_is_one_graph_forward_and_backward(checkpoint, family, block, options, parents):
    model = zoo.load(checkpoint(family), device="cpu", **options)
    layer = (shake(model.add_lora()) if options else model.requires_grad_()).layers[block]
    hidden = torch.randn(12, *model.network.embedding_shape)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    actual, expected = (call(hidden, zoo.models.Batch.pack([7, 2, 3], parents)) for call in (compiled, layer))
    assert_equal(actual, expected)
    assert_same_gradients(gradients(layer, actual.square().sum()), gradients(layer, expected.square().sum()))
    with torch.no_grad():
        assert_equal(compiled(hidden, zoo.models.Batch.pack([7, 2, 3], parents)), expected)


def test_a_second_derivative_is_refused():
    x = torch.randn(2, 16, requires_grad=True)
    (first,) = torch.autograd.grad(zoo.kernels.swiglu(x, x).sum(), x, create_graph=True)
    with pytest.raises(zoo.KernelError, match="only first-order"):
        first.sum().backward()


def test_a_forward_mode_derivative_is_refused():
    x = torch.randn(3, 16)
    with pytest.raises(zoo.KernelError, match="forward-mode"):
        torch.func.jvp(lambda x: zoo.kernels.rms_norm(x, torch.ones(16), 1e-6), (x,), (x,))


def test_the_profiler_sees_an_op_that_needs_no_gradient():
    with torch.no_grad(), torch.profiler.profile() as profile:
        zoo.kernels.swiglu(torch.randn(2, 16), torch.randn(2, 16))
    assert "zoo::swiglu" in {event.name for event in profile.events()}

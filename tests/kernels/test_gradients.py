import dataclasses
import random
from functools import partial

import pytest
import torch

import zoo
from tests.kernels.test_ops import random_cases, random_expert_and_hybrid_cases
from zoo import kernels
from zoo.kernels import cases
from zoo.kernels.compare import Case, Inputs
from zoo.kernels.table import OPS

tuned = pytest.mark.parametrize("backend", ["cpu", "triton"], indirect=True)


def test_every_op_that_training_differentiates_has_a_backward_case():
    reads_a_cache, only_choose_keys = {"paged_attention"}, {"pool_keys", "select_keys"}
    assert {case.op for case in cases.cases() if case.backward} == OPS.keys() - reads_a_cache - only_choose_keys


@tuned
@pytest.mark.parametrize("make", [random_cases, random_expert_and_hybrid_cases])
def test_gradients_at_sizes_around_every_tile_edge(backend, device, make):
    rng = random.Random(1)
    for _ in range(30 if backend == "cpu" or device.type != "cpu" else 3):
        for case in make(rng):
            if case.op == "paged_attention":
                continue
            without = {name: False for name in ("store", "snapshots") if name in case.run.keywords}
            case = dataclasses.replace(case, run=partial(case.run, **without), backward=True)
            ours, expected = (
                case.results(side, device, torch.float32, torch.float32) for side in (backend, "reference")
            )
            for a, b in zip(ours, expected, strict=True):  # Some are exactly 0, as with a single key or expert.
                assert (a - b).norm() <= 2e-5 * b.norm() + 1e-6 * b.numel() ** 0.5, case.run


def test_more_rows_and_columns_than_one_cpu_program_owns():
    case = Case("project", "", partial(cases.run_project, rows=700, depth=530, widths=[270]), backward=True)
    assert case.error("cpu", torch.device("cpu"), torch.float32, torch.bfloat16) < 1e-5


@tuned
@pytest.mark.parametrize(
    ("op", "run"),
    [
        ("rotary", partial(cases.run_rotary, tokens=2, heads=1, kv_heads=1, dim=16, turned=16, norm=False, store=True)),
        ("delta_rule", partial(cases.run_delta_rule, lengths=[2], heads=1, key_heads=1, key_dim=16, value_dim=16,
            snapshots=True)),
        ("causal_conv", partial(cases.run_causal_conv, lengths=[2], channels=4, snapshots=True)),
    ],
    ids=["pages", "delta snapshots", "convolution snapshots"],
)  # fmt: skip
def test_what_writes_a_cache_refuses_gradients(backend, device, op, run):
    make = Inputs(device, torch.float32, torch.float32, torch.Generator(), trained=True)
    with pytest.raises(zoo.KernelError, match="gives no gradient"):
        run(OPS[op].using(backend), make)


@pytest.mark.parametrize("format", [None, "int8", "int4"])
def test_a_frozen_weight_is_kept_for_backward_as_it_is_stored_and_its_input_not_at_all(format):
    weight, x, kept = torch.randn(64, 96).bfloat16(), torch.randn(40, 96, requires_grad=True), []
    weight = kernels.quantize(weight, format) if format else weight
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        kernels.project(x, [weight])
    assert [tensor.data_ptr() for tensor in kept] == [(weight.values if format else weight).data_ptr()]


@tuned
def test_an_output_can_be_edited_in_place(backend, device):
    x, weight = torch.randn(2, 16, device=device, requires_grad=True), torch.randn(8, 16, device=device)
    kernels.project.using(backend)(x, [weight])[0].mul_(2).sum().backward()
    torch.testing.assert_close(x.grad, 2 * weight.sum(0).expand(2, -1))

"""The delta rule where it is hard: long sequences, the ends of the gate range, and 16 bits."""

import math

import pytest
import torch
import torch.nn.functional as F

from zoo import kernels
from zoo.kernels.compare import relative_error

GATES = {"0": [0.0], "-28": [-28.0], "-100": [-100.0], "mixed": [0, -1e-3, -100, 0, 0, -28, -0.5, 0, -1e4, 0, 0]}


def token_loop(q, k, v, g, beta):
    """In float64, for one head."""
    q, k, v, g, beta = (x[:, 0].cpu().double() for x in (q, k, v, g, beta))
    q, k = (x / (x.square().sum(1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    state, outs = q.new_zeros(k.shape[1], v.shape[1]), []
    for t in range(len(q)):
        state = state * g[t].exp()
        state = state + torch.outer(k[t], beta[t] * (v[t] - k[t] @ state))
        outs.append(q[t] @ state / math.sqrt(k.shape[1]))
    return torch.stack(outs)[:, None], state[None, None]


def run(backend, q, k, v, g, beta, initial=0.0, **options):
    """The output and the final state."""
    pool = torch.full((2, 1, k.shape[2], v.shape[2]), initial, device=q.device)
    slots = (torch.tensor([slot], dtype=torch.int32, device=q.device) for slot in (0, 1))
    segments, states = kernels.Segments.of([len(q)], device=q.device), kernels.States(pool, pool, *slots)
    return kernels.delta_rule.using(backend)(q, k, v, g, beta, segments, states=states, **options), pool[1:]


def test_8192_tokens_on_the_cpu_match_a_float64_loop():
    q, k, v = torch.randn(3, 8192, 1, 128)
    inputs = q, k, v, -torch.rand(8192, 1).pow(8) / 20, torch.rand(8192, 1)
    (out, state), (expected, expected_state) = run("cpu", *inputs), token_loop(*inputs)
    assert max(map(relative_error, out, expected)) < 1e-5
    assert relative_error(state, expected_state) < 1e-5


@pytest.mark.parametrize("gates", GATES)
@pytest.mark.parametrize("identical", [False, True], ids=["random keys", "identical keys"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 4e-3)], ids=str)
def test_the_ends_of_the_gate_range_match_a_float64_loop(backend, device, gates, identical, dtype, tolerance):
    q, k, v = torch.randn(3, 130, 1, 32).to(device, dtype)
    g = torch.tensor(GATES[gates] * 130)[:130, None].to(device, dtype)
    k, beta = (k[:1].expand_as(k), torch.ones_like(g)) if identical else (k, torch.rand_like(g))
    for ours, expected in zip(run(backend, q, k, v, g, beta), token_loop(q, k, v, g, beta), strict=True):
        assert relative_error(ours, expected) < tolerance


@pytest.mark.parametrize("gates", GATES)
@pytest.mark.parametrize("identical", [False, True], ids=["random keys", "identical keys"])
def test_gradients_at_the_ends_of_the_gate_range_match_a_float64_loop(backend, device, gates, identical):
    (q, k, v), g = torch.randn(3, 130, 1, 32), torch.tensor(GATES[gates] * 130)[:130, None]
    k, beta = (k[:1].expand_as(k), torch.ones_like(g)) if identical else (k, torch.rand_like(g))
    inputs = [x.to(device, copy=True).requires_grad_() for x in (q, k, v, g, beta)]
    ours, expected = (
        torch.autograd.grad(out.square().sum() + state.square().sum(), inputs)
        for out, state in (run(backend, *inputs), token_loop(*inputs))
    )
    for a, b in zip(ours, expected, strict=True):
        torch.testing.assert_close(a, b, rtol=1e-4, atol=1e-4 if identical else 1e-5)


@pytest.mark.parametrize("tokens", [3, 130])
@pytest.mark.parametrize("A_log", [-12.0, 0.0, 12.0])
def test_fp16_inputs_near_300_stay_finite_and_right(backend, device, tokens, A_log):
    q, k, v = (torch.randn(3, tokens, 1, 32) * 300).to(device, torch.float16)
    a, b = (torch.randn(2, tokens, 1) * torch.tensor([10, 300]).repeat(tokens)[:tokens, None]).to(device, torch.float16)
    raw = {"A_log": torch.tensor([A_log], device=device), "dt_bias": torch.zeros(1, device=device)}
    expected = token_loop(q, k, v, -math.exp(A_log) * F.softplus(a.double()), b.double().sigmoid())
    for ours, theirs in zip(run(backend, q, k, v, a, b, **raw), expected, strict=True):
        assert relative_error(ours, theirs) < 4e-3


@pytest.mark.parametrize("step", [1, 1000])
def test_a_16_bit_model_keeps_small_decays(backend, device, step):
    interpreted = backend == "triton" and device.type == "cpu"
    dtype, tokens = (torch.float16, max(step, 20)) if interpreted else (torch.bfloat16, 1000)
    x, state = torch.ones(step, 1, 16, dtype=dtype, device=device), 1.0
    g = torch.full((step, 1), -1e-4, device=device)
    for _ in range(tokens // step):
        state = float(run(backend, x, x, x, g, torch.zeros_like(g), initial=state)[1].amin())
    assert state == pytest.approx(math.exp(-1e-4 * tokens), rel=1e-4)  # 0.9048 after 1,000

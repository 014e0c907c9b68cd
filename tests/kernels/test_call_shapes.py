"""The exported ops on batches, and `delta_rule` in flash-linear-attention's convention."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import zoo
from zoo import kernels
from zoo.kernels.compare import TOLERANCE, relative_error
from zoo.kernels.table import OPS, Kernels

ROWS, LENGTH = 2, 5


def tokens(*shape):
    return torch.randn(ROWS, LENGTH, *shape)


def experts_call():
    shares, chosen = kernels.route.using("reference")(tokens(4), 2)
    added = {"shared": tokens(8), "shared_gate": tokens(1), "residual": tokens(8)}
    return (tokens(8), kernels.ExpertWeights(*torch.randn(3, 4, 8, 8)), shares, chosen), added


CALLS = {
    "experts": experts_call,
    "output_gate": lambda: ((tokens(3, 8), tokens(3, 8)), {}),
    "patch_embed": lambda: ((tokens(24), torch.randn(8, 3, 2, 2, 2), torch.randn(8)), {}),
    "project": lambda: ((tokens(8), [torch.randn(6, 8)]), {"residual": tokens(6)}),
    "read_streams": lambda: ((tokens(3, 8), tokens(3, 8)), {}),
    "rms_norm": lambda: ((), {"x": tokens(8), "weight": torch.randn(8), "eps": 1e-6, "gate": tokens(8)}),
    "rotary": lambda: ((tokens(4, 8), tokens(2, 8), tokens(4), tokens(4)), {}),
    "route": lambda: ((tokens(6), 2), {}),
    "stream_norm": lambda: ((tokens(3, 8), torch.randn(24), 1e-6), {}),
    "swiglu": lambda: ((tokens(8), tokens(8)), {}),
    "write_streams": lambda: ((tokens(3, 8), tokens(8), tokens(3)), {}),
    "attention": lambda: ((tokens(4, 8), tokens(2, 8), tokens(2, 8)), {}),
    "causal_conv": lambda: ((tokens(8), torch.randn(8, 1, 4)), {}),
}


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def row_of(argument, row):
    return argument[row] if isinstance(argument, torch.Tensor) and argument.shape[:2] == (ROWS, LENGTH) else argument


@pytest.mark.parametrize("name", CALLS)
def test_a_batch_gives_what_its_rows_give_one_by_one(name):
    args, keywords = CALLS[name]()
    batched = as_tuple(getattr(kernels, name)(*args, **keywords))
    segments = {"segments": kernels.Segments.of([LENGTH])} if name in ("attention", "causal_conv") else {}
    for row in range(ROWS):
        named = {key: row_of(value, row) for key, value in keywords.items()}
        expected = OPS[name].using("reference")(*(row_of(value, row) for value in args), **named, **segments)
        for ours, theirs in zip(batched, as_tuple(expected), strict=True):
            assert relative_error(ours[row], theirs) < 1e-5


def test_one_vector_and_several_leading_dimensions_have_gradients():
    for shape in [(8,), (2, 3, 4, 8)]:
        x, weight = torch.randn(shape, requires_grad=True), torch.randn(8)
        (ours,) = torch.autograd.grad(kernels.rms_norm(x, weight, 1e-6).sum(), x)
        (theirs,) = torch.autograd.grad(F.rms_norm(x, [8], weight, 1e-6).sum(), x)
        assert relative_error(ours, theirs) < 1e-5


def test_rows_may_share_their_angles():
    q, angles = tokens(2, 8), torch.randn(LENGTH, 4)
    turned, _ = kernels.rotary(q, q, angles.cos(), angles.sin())
    assert torch.equal(turned[1], kernels.rotary(q[1], q[1], angles.cos(), angles.sin())[0])


def test_a_batchs_log_sum_exp_is_filled_in_place():
    q, lse, expected = tokens(2, 8), torch.empty(ROWS, LENGTH, 2), torch.empty(LENGTH, 2)
    kernels.attention(q, q, q, lse=lse)
    kernels.attention(q[1], q[1], q[1], lse=expected)
    assert relative_error(lse[1], expected) < 1e-5


def test_a_models_table_holds_the_ops_without_their_adapters():
    table = Kernels.choose("auto")
    assert all(getattr(table, name).func.__self__ is op for name, op in OPS.items())


def token_by_token(q, k, v, g, beta, state, scale):
    """One sequence, with q and k taken as they are."""
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q, k))
    outs = []
    for t in range(len(q)):
        state = state * g[t].exp()[:, None, None]
        error = v[t] - torch.einsum("hk,hkv->hv", k[t], state)
        state = state + torch.einsum("h,hk,hv->hkv", beta[t], k[t], error)
        outs.append(scale * torch.einsum("hk,hkv->hv", q[t], state))
    return outs, state


def scan_inputs(rows, length):
    q, k = torch.randn(rows, length, 2, 16), torch.randn(rows, length, 2, 16) / 5
    return [q, k, torch.randn(rows, length, 4, 8), -torch.rand(rows, length, 4), torch.rand(rows, length, 4)]


@pytest.mark.parametrize("normalise", [False, True])
@pytest.mark.parametrize("starts", [None, [0, 3, 3, 70, 70]], ids=["rows", "packed"])
def test_the_delta_rule_in_flas_convention_with_its_gradients(normalise, starts):
    inputs = scan_inputs(*((1, 70) if starts else (2, 9)))
    inputs[1][0, 1] = 0  # As the key of a padded token is.
    spans = list(itertools.pairwise(starts or [0, 9, 18]))
    leaves = [x.requires_grad_() for x in (*inputs, torch.randn(len(spans), 4, 16, 8))]
    q, k, v, g, beta, initial = leaves
    out, final = kernels.delta_rule(
        q, k, v, g=g, beta=beta, scale=0.3, initial_state=initial, output_final_state=True,
        use_qk_l2norm_in_kernel=normalise, cu_seqlens=starts and torch.tensor(starts), cu_seqlens_cpu=None,
    )  # fmt: skip

    if normalise:
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    results = [
        token_by_token(*(x.flatten(0, 1)[start:end] for x in (q, k, v, g, beta)), state, 0.3)
        for (start, end), state in zip(spans, initial, strict=True)
    ]
    expected = torch.stack([token for outs, _ in results for token in outs]).view(v.shape)
    expected_final = torch.stack([state for _, state in results])
    cotangents = torch.randn_like(out), torch.randn_like(final)
    ours = out, final, *torch.autograd.grad((out, final), leaves, cotangents)
    theirs = expected, expected_final, *torch.autograd.grad((expected, expected_final), leaves, cotangents)
    assert max(map(relative_error, ours, theirs)) < 1e-5


def test_flas_defaults_give_no_state_and_keep_the_dtype():
    inputs = [x.bfloat16() for x in scan_inputs(1, 9)]
    out, final = kernels.delta_rule(*inputs)
    expected, _ = token_by_token(*(x[0].float() for x in inputs), torch.zeros(4, 16, 8), 0.25)
    assert (out.dtype, final) == (torch.bfloat16, None)
    assert relative_error(out[0], torch.stack(expected)) < TOLERANCE[torch.bfloat16]


def test_flas_raw_gates_and_transposed_states():
    q, k, v, g, beta = scan_inputs(2, 9)
    A_log, dt_bias, initial = torch.randn(4), torch.randn(4), torch.randn(2, 4, 16, 8)
    out, final = kernels.delta_rule(
        q, k, v, g, beta, A_log=A_log, dt_bias=dt_bias, use_gate_in_kernel=True, use_beta_sigmoid_in_kernel=True,
        allow_neg_eigval=True, state_v_first=True, initial_state=initial.mT, output_final_state=True,
    )  # fmt: skip
    decay = -A_log.exp() * F.softplus(g + dt_bias)
    expected, state = token_by_token(q[1], k[1], v[1], decay[1], 2 * beta[1].sigmoid(), initial[1], 0.25)
    assert relative_error(out[1], torch.stack(expected)) < 1e-5
    assert relative_error(final[1], state.mT) < 1e-5


X, SCAN = torch.ones(2, 3, 8), scan_inputs(1, 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kernels.swiglu(X, X.transpose(0, 1)), r"up must have shape \[2, 3\]"),
        (lambda: kernels.output_gate(X[0, 0], X[0, 0]), "at least 2 axes"),
        (lambda: kernels.attention(*[X[:, :, None]] * 3, lse=torch.empty(3, 2, 1).transpose(0, 1)), "contiguous"),
        (lambda: kernels.delta_rule(*SCAN, 0.5), "scale="),
        (lambda: kernels.delta_rule(*SCAN, cp_context=object()), "cp_context"),
        (lambda: kernels.delta_rule(*(x[0] for x in SCAN)), "with segments"),
        (lambda: kernels.delta_rule(*(x[0] for x in SCAN), kernels.Segments.of([4]), scale=1.0), "without segments"),
        (lambda: kernels.delta_rule(*SCAN, cu_seqlens=torch.tensor([0, 3])), "from 0 to the 4 tokens"),
        (lambda: kernels.delta_rule(*scan_inputs(2, 4), cu_seqlens=torch.tensor([0, 8])), "one row"),
        (lambda: kernels.delta_rule(*SCAN, initial_state=torch.zeros(2, 4, 16, 8)), "initial_state must have shape"),
        (lambda: kernels.delta_rule(*SCAN, A_log=torch.zeros(4)), "use_gate_in_kernel"),
        (lambda: kernels.delta_rule(*SCAN, allow_neg_eigval=True), "use_beta_sigmoid_in_kernel"),
    ],
)
def test_a_call_whose_meaning_is_unclear_is_refused(call, message):
    with pytest.raises(zoo.KernelError, match=message):
        call()

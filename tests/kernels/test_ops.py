import math
import pickle
import random
from functools import partial

import pytest
import torch

import zoo
from zoo import kernels
from zoo.kernels import cases, qwen4_cases
from zoo.kernels.compare import TOLERANCE, Case, relative_error
from zoo.kernels.fusion_cases import fusion_cases
from zoo.kernels.table import OPS

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16


@pytest.fixture(params=["cpu", "triton"])
def backend(request):
    if request.param == "triton":
        pytest.importorskip("tests.gpu.interpreter", exc_type=ModuleNotFoundError)
    return request.param


def assert_matches(case, backend, device, dtype=F32, weight_dtype=F32):
    if backend == "triton" and device.type == "cpu" and BF16 in (dtype, weight_dtype):
        dtype, weight_dtype = (
            F16 if kind == BF16 else kind for kind in (dtype, weight_dtype)
        )  # The interpreter has none.
    assert case.error(backend, device, dtype, weight_dtype) <= TOLERANCE[dtype], case.run


@pytest.mark.parametrize("case", cases.cases(), ids=lambda case: f"{case.op}: {case.label}")
@pytest.mark.parametrize(("dtype", "weight_dtype"), [(F32, F32), (F32, BF16), (F16, F16), (BF16, BF16)], ids=str)
def test_kernels_match_their_reference(case, backend, device, dtype, weight_dtype):
    if backend == "triton" and device.type == "cpu" and dtype == BF16:
        pytest.skip("needs a GPU, since Triton's interpreter has no bfloat16")
    assert_matches(case, backend, device, dtype, weight_dtype)


@pytest.mark.parametrize("case", fusion_cases(float8=False), ids=lambda case: f"{case.op}: {case.label}")
@pytest.mark.parametrize("dtype", [F32, F16], ids=str)
@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_fusions_match_their_definition(case, backend, device, dtype):
    assert_matches(case, backend, device, dtype, dtype)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", [*cases.cases(), *fusion_cases(float8=False)], ids=lambda case: f"{case.op}: {case.label}"
)
@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_every_candidate_of_tuning_matches(case, backend, device, monkeypatch):
    """With an H100's tiles, whose products are also split."""
    from tests.gpu.recording import H100
    from zoo.kernels.gpu import launch, tuning

    if device.type == "cpu":
        monkeypatch.setattr(launch.launcher, "card", lambda device: H100)
    for _ in tuning.each_candidate():
        assert_matches(case, backend, device, F16, F16)


def test_every_op_has_a_case_and_is_exported():
    assert {case.op for case in cases.cases()} == OPS.keys() <= set(kernels.__all__)


def random_cases(rng):
    def size():
        return rng.choice([1, 2, 3, 15, 16, 17, 31, 33, 47, 49, 63, 64, 65, 97, 129])

    gated, heads = rng.random() < 0.4, rng.randint(1, 2)
    widths = [size()] * 2 if gated else [size() for _ in range(rng.randint(1, 4))]
    options = {
        "bias": rng.random() < 0.5,
        "activation": "swiglu" if gated else None,
        "residual": gated or len(widths) == 1,
    }
    yield Case("project", "", partial(cases.run_project, rows=size(), depth=size(), widths=widths, **options))
    yield Case("rms_norm", "", partial(cases.run_rms_norm, rows=size(), width=size()))
    yield Case("swiglu", "", partial(cases.run_swiglu, rows=rng.randint(1, 3), width=size()))
    shape = {"heads": heads * rng.choice([1, 3, 5]), "kv_heads": heads, "dim": rng.choice([2, 6, 24, 40, 72])}
    turned = 2 * rng.randint(1, shape["dim"] // 2)
    yield Case("rotary", "", partial(cases.run_rotary, tokens=5, turned=turned, norm=gated, store=True, **shape))
    lengths, parents = [size(), size()], rng.choice([None, [None, 0], [1, None]])
    yield Case("attention", "", partial(cases.run_attention, lengths=lengths, parents=parents, causal=gated, **shape))
    new = rng.choice([lengths, [1, 1], [1, size()]])
    yield Case(
        "paged_attention",
        "",
        partial(cases.run_paged_attention, new=new, stored=[n + size() - 1 for n in new], **shape),
    )


def random_expert_and_hybrid_cases(rng):
    def size():
        return rng.choice([1, 2, 3, 5, 6, 15, 17, 18, 19, 33, 47, 49, 63, 64, 65, 97])

    def coin():
        return rng.random() < 0.5

    experts = rng.choice([1, 2, 7, 17])
    routing = {"experts": experts, "top_k": rng.randint(1, min(experts, 3))}
    yield Case("route", "", partial(cases.run_route, tokens=rng.randint(1, 40), renormalize=coin(), **routing))
    shape = {"tokens": size(), "width": size(), "inner": size(), "transposed": coin(), "extras": coin()}
    yield Case("experts", "", partial(cases.run_experts, **routing, **shape))
    yield Case("output_gate", "", partial(cases.run_output_gate, tokens=2, heads=rng.randint(1, 5), dim=size()))
    parents = rng.choice([None, [None, 0], [1, None]])
    scan = {"lengths": [size(), size()], "parents": parents, "stored": coin(), "snapshots": rng.random() < 0.1}
    yield Case(
        "causal_conv", "", partial(cases.run_causal_conv, channels=size(), taps=rng.choice([2, 3, 4, 10]), **scan)
    )
    key_heads = rng.randint(1, 2)
    heads = {"heads": key_heads * rng.randint(1, 2), "key_heads": key_heads, "key_dim": size() + 2, "value_dim": size()}
    yield Case("delta_rule", "", partial(cases.run_delta_rule, **heads, **scan))


def random_qwen4_cases(rng):
    def size():
        return rng.choice([1, 2, 3, 4, 5, 15, 16, 17, 33])

    for op, run in qwen4_cases.OF_STREAMS.items():
        yield Case(op, "", partial(run, tokens=size(), count=rng.randint(1, 4), width=2 + size()), rng.random() < 0.5)
    new, ratio, page_size = [size(), size()], rng.choice([1, 2, 3, 4, 32]), rng.choice([1, 16])
    groups = {"new": new, "stored": [n + 4 * (size() - 1) for n in new], "ratio": ratio, "page_size": page_size}
    yield Case("pool_keys", "", partial(qwen4_cases.run_pool_keys, dim=size() + 3, turned=4, **groups))
    choice = {"heads": rng.randint(1, 3), "dim": size(), "budget": ratio * size()}
    yield Case("select_keys", "", partial(qwen4_cases.run_select_keys, **choice, **groups))
    heads = {"heads": 2 * rng.choice([1, 3, 17]), "kv_heads": 2, "dim": 2 * size(), "page_size": page_size}
    attend = partial(qwen4_cases.run_sparse_attention, tokens=rng.randint(2, 4), width=1 + size(), stored=40, **heads)
    yield Case("sparse_attention", "", attend, rng.random() < 0.5)


@pytest.mark.parametrize("draw", [random_cases, random_expert_and_hybrid_cases, random_qwen4_cases])
def test_sizes_around_every_tile_edge(backend, device, draw):
    rng = random.Random(0)
    for _ in range(150 if backend == "cpu" else 8):
        for case in draw(rng):
            assert_matches(case, backend, device)


def test_the_cpu_projection_over_several_blocks_of_rows():
    run = partial(
        cases.run_project, rows=1100, depth=300, widths=(200, 200), activation="swiglu", bias=True, residual=True
    )
    assert_matches(Case("project", "", run), "cpu", torch.device("cpu"), F32, BF16)


def test_one_long_sequence_is_split_over_its_keys(backend, device):
    run = partial(cases.run_paged_attention, new=[1], stored=[1500], heads=2, kv_heads=1, dim=32)
    assert_matches(Case("paged_attention", "", run), backend, device)


def test_the_attention_reference_equals_pytorchs():
    q, k, v = torch.randn(1100, 4, 8), torch.randn(1100, 2, 8), torch.randn(1100, 2, 8)
    for causal in (True, False):
        heads_first = (x.transpose(0, 1) for x in (q, k, v))
        expected = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=causal, enable_gqa=True)
        actual = kernels.attention.using("reference")(q, k, v, kernels.Segments.of([1100]), causal=causal)
        assert relative_error(actual, expected.transpose(0, 1)) < 1e-5


def test_extreme_values_stay_exact_and_nan_is_not_hidden(backend, device):
    gate = torch.tensor([[-1e4, -100, -20, -1e-3, 0, 20, 100, 1e4, math.nan]], device=device)
    actual = kernels.swiglu.using(backend)(gate, torch.ones_like(gate))
    torch.testing.assert_close(actual, torch.nn.functional.silu(gate), rtol=1e-5, atol=1e-30, equal_nan=True)

    q, segments = torch.randn(70, 1, 16, device=device) * 30, kernels.Segments.of([70], device=device)
    attend, expected = kernels.attention.using(backend), kernels.attention.using("reference")(q, q, q, segments)
    assert relative_error(attend(q, q, q, segments), expected) < 1e-5
    assert attend(q, q.index_fill(0, torch.tensor([0], device=device), math.nan), q, segments).isnan().all()


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_the_cpu_kernels_round_into_a_16_bit_cache_as_pytorch_does(dtype):
    v = torch.cat([torch.randn(58) * 10, torch.tensor([1.00390625, 1.01171875, 1e-7, 7e4, math.inf, math.nan])]).view(
        1, 1, 64
    )
    pages = kernels.Pages(*torch.zeros(2, 1, 1, 16, 64, dtype=dtype))
    kernels.rotary(
        v, v, torch.ones(1, 32), torch.zeros(1, 32), v=v, pages=pages, slots=torch.tensor([3], dtype=torch.int32)
    )
    torch.testing.assert_close(pages.values[0, 0, 3], v[0, 0].to(dtype), rtol=0, atol=0, equal_nan=True)


def test_routing_breaks_ties_downwards_and_does_not_hide_nan(backend, device):
    logits = torch.tensor([[1.0, 3, 3, 0, 3], [0, math.nan, 0, 0, 0], [-math.inf, 0, -math.inf, 0, 0]], device=device)
    shares, chosen = kernels.route.using(backend)(logits, 2)
    assert (chosen[::2].tolist(), shares[::2].tolist()) == ([[1, 2], [1, 3]], [[0.5, 0.5]] * 2)
    assert shares[1].isnan().all()
    assert set(chosen[1].tolist()) <= set(range(5))


@pytest.mark.parametrize("transposed", [False, True])
def test_experts_that_no_token_chose_are_never_read(backend, device, transposed):
    stacks = torch.randn(3, 5, 24, 24, device=device)
    stacks[:, [0, 2, 3]] = math.nan
    weights = kernels.ExpertWeights(*(stacks.mT if transposed else stacks))
    for tokens in (1, 40):
        x, shares = torch.randn(tokens, 24, device=device), torch.rand(tokens, 2, device=device)
        chosen = torch.tensor([[4, 1]] * tokens, dtype=torch.int32, device=device)
        ours, expected = (kernels.experts.using(side)(x, weights, shares, chosen) for side in (backend, "reference"))
        assert relative_error(ours, expected) < 1e-5


def test_one_plus_a_16_bit_weight_is_formed_in_fp32(backend, device):
    weight = torch.full((16,), 2.0**-12, dtype=F16 if backend == "triton" else BF16, device=device)
    ones, expected = torch.ones(1, 16, device=device), torch.full((1, 16), 1 + 2.0**-12)
    assert relative_error(kernels.rms_norm.using(backend)(ones, weight, 0.0, zero_centered=True), expected) < 1e-6
    options = {"q_weight": weight, "k_weight": weight, "eps": 0.0, "zero_centered": True}
    for turned in kernels.rotary.using(backend)(ones[None], ones[None], ones[:, :2], 0 * ones[:, :2], **options):
        assert relative_error(turned[0], expected) < 1e-6


def test_transposed_and_empty_inputs(backend, device):
    x, weight = torch.randn(24, 5, device=device).T, torch.randn(24, 7, device=device).T
    assert relative_error(kernels.project.using(backend)(x, [weight])[0], x @ weight.T) < 1e-5
    assert (
        relative_error(kernels.rms_norm.using(backend)(x, weight[0], 0), torch.rms_norm(x, [24], weight[0], 0)) < 1e-5
    )
    assert kernels.project.using(backend)(x[:0], [weight])[0].shape == (0, 7)


X, HEADS, SEGMENTS = torch.ones(3, 8), torch.ones(3, 4, 8), kernels.Segments.of([3])
PAGES = kernels.Pages(*torch.zeros(2, 2, 4, 16, 8))


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kernels.rms_norm(X, torch.ones(7), 1e-6), r"weight must have shape \[8\], not \[7\]"),
        (lambda: kernels.rms_norm(X.long(), X[0], 1e-6), "floating point"),
        (lambda: kernels.rms_norm(X.double(), X[0], 1e-6), "do not take torch.float64"),
        (lambda: kernels.rms_norm(X, X[0].to("meta"), 1e-6), "both cpu and meta"),
        (lambda: kernels.rms_norm.using("cpu")(X.to("meta"), X[0].to("meta"), 1e-6), "cannot run on meta"),
        (lambda: kernels.project(X, X), "a list of weights"),
        (lambda: kernels.project(X, [X.T]), "a weight must have shape"),
        (lambda: kernels.project(X, [X], activation="swiglu"), "two weights"),
        (lambda: kernels.project(X, [X, X], residual=X), "single output"),
        (lambda: kernels.rotary(HEADS, HEADS, X, X), "do not fit"),
        (lambda: kernels.rotary(HEADS, HEADS, X[:, :4], X[:, :4], v=HEADS), "go together"),
        (lambda: kernels.attention(HEADS, HEADS, HEADS, kernels.Segments.of([4])), "q must have shape"),
        (lambda: kernels.attention(HEADS, HEADS[:, :3], HEADS[:, :3], SEGMENTS), "shared evenly"),
        (lambda: kernels.attention(*[torch.ones(3, 1, 512)] * 3, SEGMENTS), "heads of up to 256"),
        (lambda: kernels.Segments.of([1, 1, 1], [None, 2, 1]), "segment 1 go round in a circle"),
        (lambda: kernels.Segments.of([1], [0]), "segment 0 go round in a circle"),
        (lambda: kernels.Segments.of([1, 1], [None, -1]), "must be None or 0 to 1, not -1"),
        (
            lambda: kernels.rotary(HEADS, HEADS, X[:, :4], X[:, :4], v=HEADS, pages=PAGES, slots=ints(0, 1, 32)),
            "below 32",
        ),
        (
            lambda: kernels.paged_attention(HEADS, PAGES, kernels.PageTable(ints([2]), ints(3)), SEGMENTS),
            "pages from 0 to 1",
        ),
        (lambda: kernels.paged_attention(HEADS, PAGES, kernels.PageTable(ints([0]), ints(17)), SEGMENTS), "must hold"),
        (lambda: kernels.rms_norm(X, freed(torch.ones(8)), 1e-6), "no memory behind it"),
        (lambda: kernels.Segments.of([2, 0]), "each needs a token"),
        (lambda: kernels.swiglu.using("tritn"), "did you mean triton"),
    ],
)
def test_a_call_that_cannot_be_served_says_why(call, message):
    with pytest.raises(zoo.ZooError, match=message):
        call()


def test_ops_pickle_by_name():
    assert pickle.loads(pickle.dumps(kernels.project)) is kernels.project

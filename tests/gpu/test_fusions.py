"""A model gives the same results with the fusions as without, and hooks still see what lies between."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

pytest.importorskip("triton")

import zoo
from tests import adapters, fp8
from tests.gpu.recording import H100, recording
from tests.tiny import assert_equal, assert_same_gradients, gradients, random_ids
from zoo.kernels.fusions import sampling, sampling_gpu
from zoo.kernels.gpu.launch import Card

pytestmark = pytest.mark.parametrize("backend", ["triton"], indirect=True)


def pair(checkpoint, family, device, targets=None):
    """The model on Triton and on the reference, with the same random adapter if there are `targets`."""
    models = [
        zoo.load(checkpoint(family), kernels=side, device=device, dtype=torch.float32)
        for side in ("triton", "reference")
    ]
    for model in models if targets else ():
        torch.manual_seed(0)
        model.add_lora(rank=4, targets=targets)
        adapters.shake(model)
    return models


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("qwen3", ["attention", "feed_forward"]),
        ("qwen3_5_moe", ["attention", "experts"]),
        ("qwen3_vl_moe", ["experts"]),
    ],
)
@pytest.mark.parametrize("rows", [1, 3])
@torch.no_grad()
def test_adapters_in_a_decode_step(checkpoint, device, family, targets, rows):
    models, ids = pair(checkpoint, family, device, targets), random_ids(rows, 1).to(device)
    actual, expected = (model(ids).logits for model in models)
    assert_equal(actual, expected)
    assert not torch.allclose(pair(checkpoint, family, device)[1](ids).logits, expected, atol=1e-2)


@pytest.mark.parametrize(
    "name",
    [
        "input_layernorm", "linear_attn", "linear_attn.in_proj_z", "post_attention_layernorm", "mlp", "mlp.gate",
        "mlp.experts", "mlp.shared_expert", "mlp.shared_expert.up_proj", "mlp.shared_expert_gate",
    ],
)  # fmt: skip
@torch.no_grad()
def test_a_hook_on_anything_that_is_fused_sees_its_values_and_can_change_them(checkpoint, device, name):
    seen, logits = [], []
    for model in pair(checkpoint, "qwen3_5_moe", device):
        del model.layers[1:]
        module = model.layers[0].get_submodule(name)
        module.register_forward_hook(lambda module, args, out: seen.append((args[0], out)) or -2 * out)
        logits.append(model(random_ids(1, 1).to(device)).logits)
    for actual, expected in (*zip(*seen, strict=True), logits):
        assert_equal(actual, expected)


@pytest.mark.parametrize("trains_the_head", [False, True])
def test_the_loss_has_the_same_gradients_and_runs_a_frozen_head_once(checkpoint, device, monkeypatch, trains_the_head):
    ids, results, calls = random_ids(2, 5).to(device), [], []
    for model in pair(checkpoint, "llama", device):
        del model.layers[1:]
        (model if trains_the_head else model.layers).requires_grad_()
        logits = type(model.network).logits
        with monkeypatch.context() as patch:
            patch.setattr(type(model.network), "logits", lambda *args, run=logits: calls.append(1) or run(*args))
            loss = model(ids, labels=ids).loss
            results.append((float(loss.detach()), gradients(model, 3 * loss)))
    (loss, actual), (expected_loss, expected) = results
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    assert_same_gradients(actual, expected)
    assert len(calls) == (4 if trains_the_head else 3)


@pytest.mark.parametrize("seed", range(6))
def test_sampling_chooses_as_its_definition_does_among_ties_and_infinities(device, monkeypatch, seed):
    monkeypatch.setattr(sampling_gpu, "_BLOCK", 128)
    rows, size, generator = 8, [5, 64, 129, 300, 256, 200][seed], torch.Generator().manual_seed(seed)

    def any_of(*values):
        return torch.tensor(values, dtype=torch.float64)[torch.randint(len(values), (rows,), generator=generator)]

    logits = (torch.randn(rows, size, generator=generator) * 2).round(decimals=seed % 2) - 8 * (seed % 3)
    logits[torch.rand(rows, size, generator=generator) < any_of(0, 0.5, 0.97)[:, None]] = -torch.inf
    logits[0, seed % size] = [torch.nan, torch.inf][seed % 2]
    top_k = any_of(1, 2, 20, 64, size).clamp(max=size)
    top_p = torch.where(top_k == size, 1, any_of(1e-30, 0.37, 0.93, 1))
    uniform = 1 - torch.rand(rows, generator=generator, dtype=torch.float64)
    numbers = torch.stack([any_of(0, 0.3, 1, 1e30), top_k, top_p, any_of(0, 0.1), any_of(0), any_of(1), uniform], 1)
    arguments = logits.to(device), numbers.to(device), None, True, min(size, 64)
    assert zoo.kernels.fusions.choose_tokens(*arguments).tolist() == sampling.choose_tokens(*arguments).tolist()


def test_quantize_activations_sends_fp8_checkpoints_to_the_float8_units_and_refuses_the_rest(
    checkpoint, backend, tmp_path
):
    folder, options = fp8.write("qwen3", tmp_path)[0].folder, {"kernels": "triton", "device": "cpu"}

    def dtypes_of_products(wanted):
        with recording(H100) as launches, torch.no_grad():
            model = zoo.load(folder, quantize_activations=wanted, dtype=torch.bfloat16, **options)
            model.layers[0].mlp(torch.ones(100, model.config.hidden_size, dtype=torch.bfloat16))
        return [launch.arguments[0].dtype for launch in launches if launch.name == "project._project"]

    assert (dtypes_of_products(True), dtypes_of_products(False)) == ([torch.float8_e4m3fn] * 2, [torch.bfloat16] * 2)
    with recording(H100), pytest.raises(zoo.InputError, match="no FP8 weights"):
        zoo.load(checkpoint("qwen3"), quantize_activations=True, **options)
    with recording(Card("A100", 80, 163 * 1024, 108)), pytest.raises(zoo.UnsupportedError, match="from Ada or Hopper"):
        zoo.load(folder, quantize_activations=True, **options)
    with pytest.raises(zoo.UnsupportedError, match="needs zoo's CPU kernels, or its Triton kernels"):
        zoo.load(folder, quantize_activations=True, device="cpu", kernels="reference")
    with pytest.raises(zoo.InputError, match="is for weights in integers"):
        zoo.load(folder, quantize_activations=True, device="cpu")


@torch.no_grad()
def test_a_patched_compute_gets_normalised_inputs_and_runs_for_the_shared_expert(checkpoint, device, monkeypatch):
    models = [pair(checkpoint, family, device) for family in ("qwen3", "qwen3_5_moe")]
    mlp = type(models[0][0].layers[0].mlp)
    monkeypatch.setattr(mlp, "compute", lambda self, x, residual=None: x if residual is None else residual + x)
    for both in models:
        assert_equal(*(model(random_ids(1, 1).to(device)).logits for model in both))


def test_targets_that_share_a_row_have_a_gradient_through_a_hook_on_a_frozen_head(checkpoint, device):
    slopes = []
    for model in pair(checkpoint, "qwen3_moe", device):
        del model.layers[1:]
        heat = torch.tensor(0.7, device=device, requires_grad=True)
        model.network.lm_head.register_forward_hook(lambda module, args, logits, heat=heat: logits / heat)
        model.score([1, 2, 3], [[4], [5], [6, 7]]).sum().backward()
        slopes.append(float(heat.grad))
    assert slopes[0] == pytest.approx(slopes[1], rel=1e-4)


@torch.no_grad()
def test_under_a_dispatch_mode_the_registered_ops_run(checkpoint, device):
    model, _ = pair(checkpoint, "qwen3", device)
    graph = make_fx(lambda x: model.layers[0].mlp(x))(torch.ones(1, model.config.hidden_size, device=device))
    assert graph.code.count("torch.ops.zoo.project") == 2

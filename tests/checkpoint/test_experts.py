import functools

import pytest
import torch

import zoo
from tests import tiny
from tests.tiny import assert_equal, random_ids

IDS = random_ids(1, 9)
LAYOUTS = ["separate", "fused", "transposed"]
BLOCK = "model.layers.0.mlp.experts"


@pytest.fixture(scope="module")
def twelve_experts(tmp_path_factory):
    """By the experts' width. With more than ten, the order of their names is not that of their numbers."""
    return functools.cache(
        lambda inner: tiny.write("qwen3_moe", tmp_path_factory.mktemp("e"), num_experts=12, moe_intermediate_size=inner)
    )


@pytest.fixture
def stored(twelve_experts, tmp_path):
    def make(layout, inner=20):
        copy = tiny.Copy(twelve_experts(inner), tmp_path / layout)
        return copy.store(tiny.experts_as(copy.tensors(), layout, 48))

    return make


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("inner", [20, 24, 48], ids=["oblong", "H = 2I", "H = I"])
def test_every_layout_equals_transformers(stored, twelve_experts, backend, device, layout, inner):
    model = zoo.load(stored(layout, inner), kernels=backend, device=device, dtype="fp32")
    assert_equal(model(IDS).logits, tiny.load_oracle(twelve_experts(inner))(IDS).logits)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_on_a_cpu_experts_stay_in_the_file_under_their_own_names(stored, layout):
    copy = stored(layout)
    copy.store({name: tensor.bfloat16() for name, tensor in copy.tensors().items()})
    model = zoo.load(copy, device="cpu")
    with torch.profiler.profile(profile_memory=True) as profile:
        model(IDS[:, :1], logits=False)
    assert max(event.cpu_memory_usage for event in profile.events()) < 20 * 48 * 2  # One matrix of one expert.
    starts = [parameter.data_ptr() for parameter in model.parameters()]
    assert max(starts) - min(starts) < (copy.folder / "model.safetensors").stat().st_size
    assert model.network.state_dict().keys() == copy.tensors().keys()


def test_a_missing_expert_is_named(stored, backend, device):
    copy = stored("separate")
    copy.store({name: tensor for name, tensor in copy.tensors().items() if not name.startswith(f"{BLOCK}.10.")})
    with pytest.raises(zoo.CheckpointError, match=r"lacks layers\.0\.mlp\.experts\.10\.gate_proj\.weight"):
        zoo.load(copy, kernels=backend, device=device)


def test_a_stack_that_is_an_expert_short_is_refused(stored):
    copy = stored("fused")
    tensors = copy.tensors()
    tensors[f"{BLOCK}.down_proj"] = tensors[f"{BLOCK}.down_proj"][:11]
    with pytest.raises(zoo.CheckpointError, match=r"\[11, 48, 20\], .* \[12, 48, 20\] or, transposed, \[12, 20, 48\]"):
        zoo.load(copy.store(tensors))


@pytest.mark.parametrize(("first", "rest"), [("fused", "separate"), ("transposed", "fused")])
def test_layouts_that_disagree_are_refused(stored, first, rest):
    copy = stored("separate")
    one, other = (tiny.experts_as(copy.tensors(), layout, 48) for layout in (first, rest))
    tensors = {name: own[name] for own in (one, other) for name in own if name.startswith(BLOCK) == (own is one)}
    with pytest.raises(zoo.CheckpointError, match="store experts in different layouts"):
        zoo.load(copy.store(tensors))

"""A patched model of transformers computes what the plain one does, on zoo's kernels."""

import copy
import inspect
import pickle
import subprocess
import sys

import pytest
import torch
import transformers

import zoo
from tests import tiny
from tests.integrations.pairs import PAD, assert_same_step, load, padded_batch, step, zoo_ops
from zoo.integrations.transformers import patch, unpatch
from zoo.kernels.compare import relative_error

EVERY_MODEL = {"rms_norm", "project"}
TOWER, MOE, DELTA = {"patch_embed"}, {"route", "experts"}, {"causal_conv", "delta_rule"}
OPS = {
    "llama": EVERY_MODEL,
    "qwen2": EVERY_MODEL,
    "qwen3": EVERY_MODEL,
    "qwen3_moe": EVERY_MODEL | MOE,
    "qwen3_vl": EVERY_MODEL | TOWER,
    "qwen3_vl_moe": EVERY_MODEL | TOWER | MOE,
    "qwen3_next": EVERY_MODEL | MOE | DELTA,
    "qwen3_5": EVERY_MODEL | TOWER | DELTA,
    "qwen3_5_moe": EVERY_MODEL | TOWER | MOE | DELTA,
    "qwen4": EVERY_MODEL | TOWER | DELTA | {"stream_norm"},
    "qwen4_exp": EVERY_MODEL | TOWER | MOE | DELTA | {"stream_norm", "output_gate"},
    "qwen4_moe": EVERY_MODEL | TOWER | MOE | DELTA | {"stream_norm", "output_gate"},
}
# zoo itself does not load these.
OLD_TEXT = {**tiny.TEXT, "hidden_size": 64, "rope_parameters": {**tiny.ROPE, "mrope_section": [4, 2, 2]}}
OLD_TOWER = {"depth": 1, "num_heads": 2, "patch_size": 4}
OLDER = {
    "qwen2_moe": {"model_type": "qwen2_moe", **tiny.TEXT, **tiny.MOE, "shared_expert_intermediate_size": 28},
    "qwen2_vl": tiny.with_vision("qwen2_vl", OLD_TEXT)
    | {"vision_config": {**OLD_TOWER, "embed_dim": 48, "hidden_size": 64}},
    "qwen2_5_vl": tiny.with_vision("qwen2_5_vl", OLD_TEXT)
    | {"vision_config": {**OLD_TOWER, "hidden_size": 48, "intermediate_size": 56, "out_hidden_size": 64}},
}


@pytest.fixture
def pair(checkpoint):
    return lambda family, **options: (patch(load(checkpoint(family), **options)), load(checkpoint(family), **options))


def generate(model, ids, **options):
    mask = (ids != PAD).long()
    options = {"max_new_tokens": 5, "do_sample": False, "eos_token_id": None, "pad_token_id": PAD} | options
    return model.generate(ids, attention_mask=mask, return_dict_in_generate=True, output_logits=True, **options)


def assert_same_generation(patched, plain, ids=None, **options):
    if ids is None:
        ids = tiny.random_ids(2, 9)
        ids[0, :4] = PAD
    ours, theirs = generate(patched, ids, **options), generate(plain, ids, **options)
    assert torch.equal(ours.sequences, theirs.sequences)
    tiny.assert_equal(torch.stack(ours.logits), torch.stack(theirs.logits))


@pytest.mark.parametrize("family", OPS)
def test_logits_gradients_and_generation_match_with_padding(pair, family):
    patched, plain = pair(family)
    assert (zoo_ops(patched), zoo_ops(plain)) == (OPS[family], set())
    assert_same_step(patched, plain)
    assert_same_generation(patched, plain)


@pytest.mark.parametrize("family", OLDER)
def test_the_older_families_match(family):
    config = transformers.AutoConfig.for_model(**copy.deepcopy(OLDER[family]))
    has_tower = "vision_config" in OLDER[family]
    auto_class = transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
    plain, patched = (auto_class.from_config(config) for _ in range(2))  # They share the config.
    patch(patched).load_state_dict(plain.state_dict())
    assert (zoo_ops(patched), zoo_ops(plain)) == (EVERY_MODEL | (TOWER if has_tower else MOE), set())
    assert_same_step(patched, plain)


def make_well_conditioned(model):
    """As the tiny models are written, rounding alone moves the plain model's gradient by up to half of its norm."""
    for name, module in model.named_modules():
        if name.endswith("mlp.gate"):
            module.top_k = module.num_experts  # Rounding cannot flip a choice.
        if name.endswith("linear_attn.norm"):
            module.variance_epsilon = 0.1  # It cannot blow up an output that is nearly zero.
        if type(module).__name__.endswith("RMSNorm") and hasattr(module, "eps"):
            module.weight.data /= 8  # Exact in any dtype. A zero-centred norm then scales by about 1, not 2.


@pytest.mark.parametrize("autocast", [False, True], ids=["weights", "autocast"])
@pytest.mark.parametrize("family", ["qwen3_vl_moe", "qwen3_next", "qwen3_5_moe", "qwen4_exp"])
def test_in_bf16_the_patched_model_is_as_near_to_fp32_as_the_plain_one(pair, checkpoint, family, autocast):
    def results(model, autocast):
        make_well_conditioned(model)
        inputs = padded_batch(model, 11)
        with torch.autocast("cpu", enabled=autocast):
            logits, gradients = step(model, inputs)
            with torch.no_grad():
                ids, positions = inputs["input_ids"][1:], torch.arange(11)[None]
                cache = model(ids[:, :8], position_ids=positions[:, :8]).cache
                decoded = model(ids[:, 8:], position_ids=positions[:, 8:], cache=cache).logits
        return logits, torch.cat([gradient.flatten() for gradient in gradients.values()]), decoded

    exact = results(load(checkpoint(family)), False)
    patched, plain = (
        results(model, autocast) for model in pair(family, dtype=torch.float32 if autocast else torch.bfloat16)
    )
    for ours, theirs, expected in zip(patched, plain, exact, strict=True):
        assert ours.dtype == theirs.dtype
        assert 1e-4 < relative_error(ours, expected) < 1.5 * relative_error(theirs, expected) < 0.1


def test_the_triton_kernels_match(tmp_path):
    pytest.importorskip("tests.gpu.interpreter", exc_type=ModuleNotFoundError)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    folder = tiny.write("qwen3_5_moe_text", tmp_path, num_hidden_layers=2, layer_types=tiny.HYBRID["layer_types"][:2])
    patched, plain = patch(load(folder).to(device), kernels="triton"), load(folder).to(device)
    ids = tiny.random_ids(1, 5).to(device)
    ours, theirs = (model(ids, labels=ids, use_cache=False) for model in (patched, plain))
    tiny.assert_equal(ours.logits, theirs.logits)
    tiny.assert_same_gradients(tiny.gradients(patched, ours.loss), tiny.gradients(plain, theirs.loss))
    assert_same_generation(patched, plain, ids, max_new_tokens=2)


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"cache_implementation": "static"}], ids=["beams", "static"])
def test_other_uses_of_the_cache_match(pair, options):
    assert_same_generation(*pair("qwen3_5_text"), **options)


def test_drafted_tokens_are_taken_back(pair):
    ids = tiny.random_ids(1, 4).repeat(1, 3)  # The lookup drafts a repeat, which random weights reject.
    assert_same_generation(*pair("qwen3_5_text"), ids, prompt_lookup_num_tokens=3)


def test_a_cache_passes_between_a_plain_and_a_patched_model(pair):
    models, ids = pair("qwen3_5_text"), tiny.random_ids(2, 12)
    cache, logits = None, []
    with torch.no_grad():
        for turn, part in enumerate(ids.split([2, 1, 5, 3, 1], dim=1)):
            out = models[turn % 2](part, cache=cache)
            cache = out.cache
            logits.append(out.logits)
        tiny.assert_equal(torch.cat(logits, dim=1), models[1](ids).logits)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(pair, reentrant):
    patched, plain = pair("qwen3_5_moe")
    patched.train().activation_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_step(patched, plain)
    assert zoo_ops(patched) == OPS["qwen3_5_moe"]


def test_hub_kernels_give_way_and_do_not_return_when_the_mode_changes(checkpoint):
    model = load(checkpoint("qwen3_5_moe"), use_kernels=True)
    norm = model.model.language_model.norm
    vars(norm).update(forward=lambda x: pytest.fail("the hub's kernel ran"), _kernel_repo="as on a GPU")
    patch(model)
    for change in (model.eval, model.train, model.eval, model.reset_kernels):
        change()
        assert zoo_ops(model) == OPS["qwen3_5_moe"]


def test_a_bare_decoder_keeps_its_signature_and_its_recorded_outputs(pair):
    patched, plain = (model.model for model in pair("qwen3_5_text"))
    assert inspect.signature(patched.forward) == inspect.signature(plain.forward)
    ids = tiny.random_ids(2, 6)
    ours, theirs = (torch.stack(model(ids, output_hidden_states=True).hidden_states) for model in (patched, plain))
    tiny.assert_equal(ours, theirs)


def test_the_routers_loss_is_still_recorded(pair):
    ids = tiny.random_ids(2, 9)
    ours, theirs = (model(ids, output_router_logits=True).aux_loss for model in pair("qwen3_5_moe_text"))
    assert ours.item() == pytest.approx(theirs.item(), rel=1e-5)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_patched_and_uses_its_own_weights(pair, clone):
    patched, plain = pair("qwen3_5_moe")
    twin = clone(patched)
    for parameter in unpatch(patched).parameters():
        parameter.data.zero_()
    assert zoo_ops(twin) == OPS["qwen3_5_moe"]
    assert_same_step(twin, plain)


def test_unpatch_leaves_no_trace_even_after_two_patches(pair):
    patched, plain = pair("qwen3_5_moe")
    unpatch(patch(patched))
    for ours, theirs in zip(patched.modules(), plain.modules(), strict=True):
        assert (type(ours), vars(ours).keys()) == (type(theirs), vars(theirs).keys())
    assert zoo_ops(patched) == set()
    assert patched.model.language_model.layers[0].mlp.experts.config is patched.config.text_config


def test_patching_again_beneath_another_librarys_subclass(pair):
    patched, plain = pair("qwen3_5_text")
    patched.model.__class__ = type("Sharded", (type(patched.model),), {})  # As `fully_shard` does.
    assert_same_step(patch(unpatch(patched)), plain)


def test_a_linear_layer_with_a_product_of_its_own_keeps_it(pair):
    class Doubling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            result = super().__torch_function__(function, types, args, kwargs)
            return 2 * result.as_subclass(torch.Tensor) if function is torch.nn.functional.linear else result

    models = [unpatch(model) for model in pair("qwen3")]
    for model in models:
        mlp = model.model.layers[0].mlp
        mlp.up_proj.weight = torch.nn.Parameter(mlp.up_proj.weight.detach().as_subclass(Doubling), requires_grad=False)
        mlp.gate_proj.forward = lambda x, weight=mlp.gate_proj.weight: x @ weight.T + 1
    assert_same_step(patch(models[0]), models[1])


@pytest.mark.slow
def test_a_patched_model_compiles_as_one_graph(pair):
    (patched, plain), ids = pair("qwen3_5_text"), tiny.random_ids(2, 6)
    compiled = torch.compile(patched, fullgraph=True, backend="eager")
    tiny.assert_equal(compiled(ids, use_cache=False).logits, plain(ids).logits)


def test_a_patched_model_saves_the_plain_models_files(pair, tmp_path):
    saved = []
    for index, model in enumerate(pair("qwen3_5_moe")):
        model.save_pretrained(tmp_path / str(index))
        saved.append({path.name: path.read_bytes() for path in (tmp_path / str(index)).iterdir()})
    assert saved[0] == saved[1]
    assert b"zoo" not in saved[0]["config.json"]


def test_weights_that_accelerate_offloads_are_fetched(checkpoint, tmp_path):
    import accelerate

    plain = load(checkpoint("qwen3_5_moe"))
    model = patch(accelerate.disk_offload(load(checkpoint("qwen3_5_moe")), tmp_path, torch.device("cpu")))
    inputs = padded_batch(plain)
    assert zoo_ops(model) == OPS["qwen3_5_moe"]
    with torch.no_grad():
        tiny.assert_equal(model(**inputs).logits[0, 3:], plain(**inputs).logits[0, 3:])
    assert zoo_ops(unpatch(model)) == set()


def subclass_a_norm(layer):
    layer.input_layernorm.__class__ = type("MyNorm", (type(layer.input_layernorm),), {})


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (subclass_a_norm, r"layers\.2\.input_layernorm.*MyNorm"),
        (lambda layer: setattr(layer.mlp, "experts", torch.nn.ModuleList()), r"layers\.2\.mlp\.experts.*ModuleList"),
        (lambda layer: setattr(layer.mlp.experts, "act_fn", torch.nn.GELU()), r"layers\.2\.mlp\.experts uses GELU"),
        (lambda layer: setattr(layer.mlp.experts, "_is_expert_parallel", True), "divided among devices"),
        (lambda layer: setattr(layer.linear_attn, "activation", "relu"), r"layers\.2\.linear_attn uses relu"),
        (lambda layer: setattr(layer.linear_attn.norm, "activation", "relu"), r"linear_attn\.norm gates with relu"),
        (lambda layer: setattr(layer.input_layernorm, "forward", torch.tanh), r"forward of model\.layers\.2\.input"),
    ],
)
def test_a_layer_that_zoo_does_not_know_is_refused_and_nothing_is_patched(checkpoint, edit, message):
    model = load(checkpoint("qwen3_5_moe_text"))
    edit(model.model.layers[2])
    classes = [type(module) for module in model.modules()]
    with pytest.raises(zoo.UnsupportedError, match=message):
        patch(model)
    assert [type(module) for module in model.modules()] == classes


def test_other_models_backends_and_releases_are_refused(checkpoint, text_model, monkeypatch):
    with pytest.raises(zoo.UnsupportedError, match="cannot patch GPT2Model"):
        patch(transformers.GPT2Model(transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1)))
    with pytest.raises(zoo.UnsupportedError, match="Model holds none"):
        patch(text_model)
    model = load(checkpoint("qwen3"))
    with pytest.raises(zoo.InputError, match="did you mean triton"):
        patch(model, kernels="tritn")
    monkeypatch.setattr("zoo.integrations.transformers.patching.transformers.__version__", "5.17.0")
    with pytest.raises(zoo.UnsupportedError, match=r"5\.27 or newer"):
        patch(model)


@pytest.mark.slow
def test_transformers_is_imported_only_when_the_integration_is_used():
    program = (
        "import sys, zoo; zoo.integrations, zoo.kernels, zoo.load; assert 'transformers' not in sys.modules; "
        "print(zoo.integrations.transformers.patch.__name__)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "patch\n"

"""Qwen4 beyond the conformance test. Every sequence here is longer than the indexer's budget."""

import json
import math
from unittest import mock

import pytest
import torch

import zoo
from tests import tiny
from tests.tiny import assert_equal, assert_same_gradients, gradients, picture, random_ids, turn
from zoo.engine import limits
from zoo.kernels.compare import Case
from zoo.kernels.ops.select_keys import cpu as select_on_cpu
from zoo.kernels.ops.sparse_attention import readers
from zoo.kernels.qwen4_cases import run_select_keys, run_sparse_attention

END = tiny.ID["<|endoftext|>"]
IDS = random_ids(1, 45).index_fill(1, torch.tensor([0, 9, 10, 21]), END)  # N-grams do not reach over these.
GREEDY = {"max_tokens": 12, "temperature": 0, "ignore_eos": True, "logprobs": True}
FRAMES = {"type": "video", "video": [picture(16, 24, seed) for seed in range(4)], "fps": 2}
WITH_MEDIA = [turn("Look at", picture(24, 40), "and", FRAMES, "and tell.")]


@pytest.fixture
def model(checkpoint):
    return zoo.load(checkpoint("qwen4_exp"), device="cpu")


@pytest.mark.parametrize("family", ["qwen4_exp", "qwen4"])
@pytest.mark.slow_interpreted
@pytest.mark.sampled_interpreted("backend")
def test_images_and_video_equal_transformers(load, oracle, family):
    model = load(family)
    inputs = model.processor([WITH_MEDIA])
    expected = oracle(family)(**inputs, output_hidden_states=True)
    out = model(**inputs, capture=["embed", 1])
    assert_equal(out.logits, expected.logits)
    assert_equal(out.captured["embed"].flatten(2), expected.hidden_states[0])
    assert_equal(out.captured[1].flatten(2), expected.hidden_states[2])


def test_the_indexer_changes_nothing_up_to_its_budget_and_then_does(model, copy_of):
    dense = zoo.load(copy_of("qwen4_exp").edit(section="text_config", indexer_budget=64), device="cpu")
    errors = (model(IDS).logits - dense(IDS).logits)[0].abs().amax(1)
    assert errors[:11].max() < 1e-4 < 0.01 < errors[11:].min()


@pytest.mark.parametrize("chunks", [[1] * 45, [2, 1, 7, 1, 2, 32], [15, 2, 1, 27]], ids=str)
@pytest.mark.parametrize("family", ["qwen4_exp_text", "qwen4_text"])
def test_chunks_may_end_inside_a_group_or_an_n_gram(checkpoint, oracle, family, chunks):
    model = zoo.load(checkpoint(family), device="cpu")
    cache = model.new_cache()
    logits = torch.cat([model(chunk, cache=cache).logits for chunk in IDS.split(chunks, 1)], 1)
    assert_equal(logits, oracle(family)(IDS).logits)


@pytest.mark.slow_interpreted
def test_generation_in_a_batch_with_media_equals_transformers(load, oracle, backend, monkeypatch):
    monkeypatch.setattr(limits, "PREFILL_CHUNK", {"cpu": 23, "gpu": 23})
    model, prompts = load("qwen4_exp"), [WITH_MEDIA, IDS[0].tolist(), [5]]
    prompts, options = (
        ([IDS[0, :14].tolist(), [5]], GREEDY | {"max_tokens": 3}) if backend == "triton" else (prompts, GREEDY)
    )
    for prompt, reply in zip(prompts, model.generate_batch(prompts, **options), strict=True):
        inputs = {name: x.cpu() for name, x in model.processor([prompt]).items()}
        expected = oracle("qwen4_exp").generate(
            **inputs, max_new_tokens=len(reply.tokens), do_sample=False, eos_token_id=[], pad_token_id=0,
            suppress_tokens=list(range(tiny.TOKENS, tiny.VOCABULARY)),
        )  # fmt: skip
        assert reply.tokens == expected[0, -len(reply.tokens) :].tolist()


def test_a_reply_that_grows_past_the_budget_turns_from_dense_to_sparse(copy_of):
    """A page table holds 128 tokens at first, so these steps are recorded once in each way."""
    folder = copy_of("qwen4_exp_text").edit(indexer_budget=128).folder
    prompt = random_ids(1, 120)
    reply = zoo.load(folder, device="cpu").generate(prompt[0], **GREEDY | {"max_tokens": 30})
    logits = tiny.load_oracle(folder)(torch.cat([prompt, torch.tensor([reply.tokens])], 1)).logits
    expected = logits[0, 119:-1, : tiny.TOKENS].log_softmax(1).amax(1)
    assert reply.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("shared", [1, 18, 23])
@pytest.mark.slow_interpreted
@pytest.mark.sampled_interpreted("backend")
def test_a_shared_prefix_gives_the_gradients_of_whole_rows(checkpoint, load, shared):
    rows = torch.cat([IDS[:, :30], torch.cat([IDS[:, :shared], random_ids(1, 30 - shared, seed=1)], 1)])
    model, whole = load("qwen4_exp_text").requires_grad_(), zoo.load(checkpoint("qwen4_exp_text"), device="cpu")
    expected = gradients(whole, whole.requires_grad_()(rows, labels=rows).loss)
    actual = gradients(model, model(rows, labels=rows, share_prefix=True).loss)
    names = [name for name in expected if ".experts." not in name]  # Triton's are stacked.
    assert_same_gradients(*({name: side[name] for name in names} for side in (actual, expected)))


def test_attention_weights_leave_out_the_keys_that_were_not_chosen(model, checkpoint):
    attention, seen = model.layers[1].self_attn, []
    attention.register_forward_pre_hook(lambda module, args: seen.extend(module.attention_weights(*args)))
    model(torch.cat([IDS.flip(1), IDS]))
    oracle = tiny.load_transformers(checkpoint("qwen4_exp"), torch.float32, attn_implementation="eager")
    torch.testing.assert_close(seen[1], oracle(IDS, output_attentions=True).attentions[0][0], atol=1e-5, rtol=1e-4)


def test_a_hook_on_every_module_is_called_and_changes_nothing(model):
    expected, called = model.generate(IDS[0], **GREEDY), set()
    indexer = set(model.layers[1].self_attn.indexer.modules())
    for name, module in model.network.named_modules():
        if ".experts." not in name:
            module.register_forward_hook(lambda module, args, out: called.add(module))
    assert model.generate(IDS[0], **GREEDY).logprobs == pytest.approx(expected.logprobs, abs=1e-4)
    assert called >= indexer | set(model.layers[2].ple.modules())


@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"cache_dtype": "int8"}, {"cache_dtype": "float16"}])
def test_narrow_dtypes_stay_close_where_no_key_is_dropped(copy_of, options):
    """The sparse kernels run, since the page table is wider than the budget. Rounding cannot change their choice."""
    folder = copy_of("qwen4_exp").edit(section="text_config", indexer_budget=64)
    exact, narrow = (zoo.load(folder, device="cpu", **chosen) for chosen in ({}, options))
    actual, expected = (side(IDS, cache=side.new_cache()).logits for side in (narrow, exact))
    assert 0 < tiny.relative_error(actual, expected) < (0.15 if "dtype" in options else 0.02)


def test_an_adapter_that_could_not_train_is_refused(model):
    with pytest.raises(zoo.InputError, match="indexer gets no gradient"):
        model.add_lora(targets=["q_proj", "index_qk_proj"])


@pytest.mark.parametrize("family", ["qwen4_text", "qwen4_moe_text", "qwen4_exp_text", "qwen3_next", "qwen2"])
def test_keys_that_a_config_leaves_out_have_the_defaults_of_transformers(tmp_path, family):
    left_out = {
        "rope_parameters", "partial_rotary_factor", "head_dim", "hc_count", "hc_lowrank", "output_gate_type",
        "norm_topk_prob", "ngram_size", "heads_per_ngram", "ple_embed_dim", "ple_conv_kernel_size", "indexer_kv_heads",
    }  # fmt: skip
    given = {key: value for key, value in tiny.CONFIGS[family].items() if key not in left_out}
    given |= {"indexer_head_dim": 256, "indexer_kv_heads": 1} if "qwen4" in family else {}
    with mock.patch.dict(tiny.CONFIGS, {family: given}):
        tiny.write(family, tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(given))
    assert_equal(zoo.load(tmp_path, device="cpu")(IDS).logits, tiny.load_oracle(tmp_path)(IDS).logits)


def test_a_peft_adapter_on_every_projection_loads(checkpoint, tmp_path):
    import peft

    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    theirs = peft.get_peft_model(tiny.load_oracle(checkpoint("qwen4_text")), config).eval()
    theirs.save_pretrained(tmp_path)
    ours = zoo.load(checkpoint("qwen4_text"), adapter=tmp_path, device="cpu")
    assert_equal(ours(IDS).logits, theirs(IDS).logits)


@pytest.mark.parametrize("backend", ["cpu", "triton"], indirect=True)
def test_scores_and_readers_are_the_same_in_runs_of_a_few_queries(backend, device, monkeypatch):
    if backend == "triton":
        monkeypatch.setattr("zoo.kernels.ops.select_keys.gpu._MOST_SCORES", 64 * 9)
    monkeypatch.setattr(select_on_cpu, "_MOST_SCORES", 20 * 9)
    monkeypatch.setattr(readers, "_MOST_ENTRIES", 30)
    selecting = Case("select_keys", "", lambda op, make: run_select_keys(op, make, (20, 1, 17), (70, 40, 17), 2, 8, 8))
    attending = Case("sparse_attention", "", lambda op, make: run_sparse_attention(op, make, 7, 2, 1, 8, 9, 20), True)
    for case in (selecting, attending):
        assert case.error(backend, device, torch.float32, torch.float32) < 1e-5


def test_no_tensor_grows_with_the_square_of_the_length(checkpoint):
    pytest.importorskip("triton")
    from tests.gpu.recording import InsideOps, recording, train

    class Largest(InsideOps):
        size = 0

        def see(self, operation, values):
            self.size = max(self.size, getattr(values[2], "nbytes", 0))

    config, tokens = tiny.CONFIGS["qwen4_text"], 200_000
    network = zoo.from_config(config, device="meta", kernels="triton").network.requires_grad_()
    with recording(), Largest() as largest:
        train(network, [tokens - 5, 5], [None, 0])
    assert tokens < largest.size < tokens**2 / 8 / 16  # A mask of single bits, for every 16th key.


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"indexer_n_heads": None}, '"indexer_n_heads" in .* is missing'),
        ({"indexer_kv_heads": 2}, "indexer_kv_heads of 1"),
        ({"indexer_budget": 10}, "multiple of indexer_compress_ratio"),
        ({"indexer_compress_ratio": 0}, "indexer_compress_ratio of at least 1"),
        ({"indexer_head_dim": 4}, "at least the 8 channels"),
        ({"hc_count": 1}, "hc_count of at least 2"),
        ({"output_gate_type": "tanh"}, '"sigmoid" or "silu"'),
        ({"ple_layer_ids": [0]}, "count from 1"),
        ({"eos_token_id": None}, "an eos_token_id"),
        ({"ple_embed_dim": 7}, "divides among 2 heads"),
        ({"layer_types": ["indexed_attention", "linear", "full_attention"]}, '"indexed_attention" for each'),
    ],
)
def test_a_config_that_cannot_work_is_refused_by_name(changes, message):
    with pytest.raises(zoo.CheckpointError, match=message):
        zoo.models.Config.read(tiny.CONFIGS["qwen4_exp_text"] | changes)


def test_the_published_model_has_the_tensors_of_transformers(metadata):
    import transformers

    folder = metadata("Qwen3.8-Flash-Next")
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(**json.loads((folder / "config.json").read_bytes()))
        theirs = transformers.AutoModelForImageTextToText.from_config(config)
    network = zoo.from_config(folder, device="meta").network
    expected = {name: x.shape for name, x in theirs.state_dict().items() if ".ple_embedding." not in name}
    assert {name: x.shape for name, x in network.state_dict().items()} == expected
    table = network.decoder.layers[1].ple.ple_embedding.host_tensors()
    assert sum(math.prod(x.shape) for name, x in table.items() if "shard" in name) == 320_001_536 * 160

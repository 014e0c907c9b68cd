import random

import pytest
import torch
import transformers
from torch.utils.data import DataLoader

import zoo
from tests import clips
from tests.clips import video
from tests.tiny import assert_equal, picture, random_ids, turn

POOLS = ["last", "mean", "frames", None]


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    clip = clips.write(tmp_path_factory.mktemp("clip") / "a.mp4", 90, size=(16, 16))
    return [
        [turn(video(clip), picture(16, 24), "a")],
        "Text",
        [turn(picture(8, 8, 1), picture(8, 16))],
        "x" * 200,
        [turn(video(clip, num_frames=2))],
    ]


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for layer, rows in expected.items():
        assert [row.shape for row in actual[layer]] == [row.shape for row in rows]
        assert_equal(*(torch.cat([torch.atleast_2d(row) for row in side]) for side in (actual[layer], rows)))


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5_moe"])
@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.slow_interpreted
@pytest.mark.sampled_interpreted("family")
def test_each_pool_equals_transformers_hidden_states(load, oracle, prompts, family, pool):
    model, expected = load(family), {0: [], "final": []}
    for prompt, sizes in zip(prompts[:3], ([4, 4, 4, 6], [], [1, 2]), strict=True):
        inputs = model.processor(prompt)
        states = oracle(family)(**inputs, output_hidden_states=True).hidden_states
        for layer, (hidden,) in ((0, states[1]), ("final", states[-1])):
            parts = hidden[inputs["mm_token_type_ids"][0] > 0].split(sizes) if sizes else []
            frames = torch.stack([part.mean(0) for part in parts]) if sizes else hidden[:0]
            expected[layer].append({"last": hidden[-1], "mean": hidden.mean(0), "frames": frames, None: hidden}[pool])
    actual = model.features(prompts[:3], layers=[0, "final"], pool=pool)
    assert isinstance(actual[0], torch.Tensor if pool in ("last", "mean") else list)
    assert_same(actual, expected)


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "qwen3_5"])
@pytest.mark.parametrize("pool", POOLS)
def test_features_do_not_depend_on_batching_or_order(checkpoint, prompts, family, pool):
    model, rng = zoo.load(checkpoint(family), device="cpu"), random.Random(0)
    alone = [model.features(prompt, layers=-1, pool=pool)[-1][0] for prompt in prompts]
    for budget in (1, 100, 250, 10_000):
        order = rng.sample(range(5), 5)
        together = model.features([prompts[i] for i in order], layers=-1, pool=pool, batch_tokens=budget)
        assert_same(together, {-1: [alone[i] for i in order]})


@pytest.mark.parametrize(("layers", "blocks"), [("embed", []), ([1, 0], [0, 1]), ([-3], [0]), ("final", [0, 1, 2])])
def test_a_pass_ends_at_the_deepest_layer_and_never_runs_the_head(text_model, layers, blocks):
    ran = []
    for name, module in [*enumerate(text_model.layers), ("head", text_model.network.lm_head)]:
        module.register_forward_hook(lambda *_, name=name: ran.append(name))
    text_model.features(["a", "b"], layers=layers)
    assert ran == blocks


def test_passes_fill_the_budget_and_go_through_the_models_call(text_model):
    sizes = []
    text_model.register_forward_pre_hook(
        lambda _, args, kwargs: sizes.append(int(kwargs["attention_mask"].sum())), with_kwargs=True
    )
    text_model.features([random_ids(length).tolist() for length in (30, 30, 40, 1, 500, 9)], batch_tokens=100)
    assert sizes == [100, 1, 500, 9]


def test_a_cache_is_filled_whole_whatever_is_returned(text_model):
    cache, ids = text_model.new_cache(), random_ids(1, 6)
    assert text_model(ids[:, :4], cache=cache, capture=0, logits=False, hidden=False).hidden is None
    assert_equal(text_model(ids[:, 4:], cache=cache).logits, text_model(ids).logits[:, 4:])


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_features_take_what_dataloader_workers_return(vision_model, prompts, start):
    expected = vision_model.features(prompts, pool="frames")
    loader = DataLoader(
        prompts, 3, collate_fn=vision_model.processor, num_workers=1, multiprocessing_context=start, timeout=120
    )
    assert_same(vision_model.features(loader, pool="frames", batch_tokens=60), expected)
    assert_same(
        vision_model.features(vision_model.processor(prompts[3:]), pool="frames"), {"final": expected["final"][3:]}
    )


def test_features_take_a_left_padded_batch_from_transformers(text_model, checkpoint):
    tokenizer, texts = transformers.AutoTokenizer.from_pretrained(checkpoint("qwen3")), ["One", "Another one"]
    inputs = tokenizer(texts, padding=True, padding_side="left", return_tensors="pt")
    assert_same(text_model.features(inputs, pool="mean"), text_model.features(texts, pool="mean", raw=True))


def test_an_embedding_checkpoint_has_no_head_and_no_prefix(copy_of, oracle):
    copy = copy_of("qwen3")
    oracle("qwen3").model.save_pretrained(copy.folder)
    assert "norm.weight" in copy.tensors()
    model = zoo.load(copy, device="cpu")
    expected = oracle("qwen3").model(torch.tensor([model.processor.encode("A query")])).last_hidden_state[:, -1]
    assert_equal(model.features("A query", raw=True)["final"], expected)


def test_gradients_flow_through_features(checkpoint):
    model = zoo.load(checkpoint("qwen3"), kernels="reference", device="cpu").requires_grad_()
    model.features(["a", "bc"], layers=1, batch_tokens=1)[1].sum().backward()
    assert [layer.mlp.down_proj.weight.grad is not None for layer in model.layers] == [True, True, False]


def test_no_prompts_give_no_rows(text_model):
    assert text_model.features([])["final"].shape == (0, 48)


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ("a", {"layers": [3]}, "no layer 3"),
        ("a", {"layers": []}, "layers is empty"),
        ("a", {"pool": "max"}, "pool must be"),
        ("a", {"pool": "frames"}, "vision tower"),
        ("a", {"batch_tokens": 0}, "batch_tokens must be"),
        (["a", ""], {}, "prompt 1: the prompt is empty"),
        ({"input_ids": [[1]]}, {"raw": True}, "already processed"),
        ({"input_ids": [[1]], "position_ids": [[0]]}, {}, "position_ids is not part"),
    ],
)
def test_bad_arguments_are_named(text_model, prompts, options, message):
    with pytest.raises(zoo.InputError, match=message):
        text_model.features(prompts, **options)


@pytest.mark.parametrize(
    ("length", "message"), [(5, "more images or videos than"), (45, "middle of an image or video")]
)
def test_a_truncated_video_is_refused(vision_model, prompts, length, message):
    inputs = vision_model.processor([turn(prompts[0][0]["content"][0])])
    with pytest.raises(zoo.InputError, match=message):
        vision_model.features(inputs | {key: inputs[key][:, :length] for key in ("input_ids", "attention_mask")})

import random

import numpy as np
import pytest
import torch

import zoo
from tests import tiny
from tests.tiny import assert_equal, assert_same_gradients, gradients, random_ids
from zoo.tasks.sharing import Sharing, all_overlaps

ENDINGS = [[5], [6, 7], [6, 8, 9, 10], [11] * 10]


def padded(rows):
    width = max(map(len, rows))
    ids = torch.tensor([row + [0] * (width - len(row)) for row in rows])
    return {"input_ids": ids, "attention_mask": torch.arange(width) < torch.tensor([[len(row)] for row in rows])}


def with_endings(prompt, endings):
    """The processor's output for one prompt, as a row for each ending, of which only the ending has labels."""
    ids = prompt["input_ids"][0].tolist()
    batch = padded([ids + ending for ending in endings])
    batch["labels"] = batch["input_ids"].masked_fill(~batch["attention_mask"], -100)
    batch["labels"][:, : len(ids)] = -100
    return batch | {
        key: prompt[key].repeat(len(endings), 1) for key in prompt.keys() & {"pixel_values", "image_grid_thw"}
    }


def tokens_run(model, work):
    counts = []
    with model.layers[0].register_forward_hook(lambda block, args, hidden: counts.append(len(hidden))):
        work()
    return counts


def assert_sharing_changes_nothing(model, prompt, checkpointing, endings=ENDINGS):
    batch, weights = (
        with_endings(model.processor([prompt]), endings),
        torch.arange(1.0, 1 + len(endings), device=model.device),
    )
    layers = ["embed", 0, 1, -1, "final"]
    whole = model.requires_grad_()(**batch, capture=layers)
    scores = whole.logprobs.sum(1)
    expected = gradients(model, scores @ weights)
    if checkpointing:
        model.gradient_checkpointing_enable()
    shared = model(**batch, capture=layers, share_prefix=True)
    for layer in layers:
        assert_equal(shared.captured[layer], whole.captured[layer])
    for ours in (shared.logprobs.sum(1), model.score(prompt, endings, thinking=None)):
        torch.testing.assert_close(ours, scores, rtol=1e-4, atol=1e-4)
        assert_same_gradients(gradients(model, ours @ weights), expected)


@pytest.mark.parametrize("checkpointing", [False, True], ids=["kept", "checkpointed"])
@pytest.mark.parametrize("length", [1, 63, 64, 65, 200])
@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_moe"])
def test_scores_layers_and_gradients_equal_unshared_ones(checkpoint, family, length, checkpointing):
    model = zoo.load(checkpoint(family), device="cpu")
    assert_sharing_changes_nothing(model, random_ids(length).tolist(), checkpointing)


@pytest.mark.parametrize("checkpointing", [False, True], ids=["kept", "checkpointed"])
@pytest.mark.parametrize("family", tiny.VISION_FAMILIES)
def test_the_same_with_an_image(checkpoint, family, checkpointing):
    model = zoo.load(checkpoint(family), device="cpu")
    assert_sharing_changes_nothing(model, [tiny.turn("See", tiny.picture(24, 40), "this")], checkpointing)


@pytest.mark.slow_interpreted
def test_the_same_on_every_backend(load):
    assert_sharing_changes_nothing(load("qwen3_5"), [tiny.turn(tiny.picture(8, 16))], True, ENDINGS[:2])


def test_scores_equal_transformers_and_count_the_first_token(checkpoint, oracle):
    model, prompt = zoo.load(checkpoint("qwen3_5"), device="cpu"), random_ids(9).tolist()
    for ending, ours in zip(ENDINGS, model.score(prompt, ENDINGS), strict=True):
        logprobs = oracle("qwen3_5")(torch.tensor([prompt + ending])).logits[0, 8:-1].log_softmax(1)
        assert ours.item() == pytest.approx(logprobs[range(len(ending)), ending].sum().item(), rel=1e-4)


def test_the_prompt_and_its_picture_run_once_through_the_models_call(vision_model):
    seen, calls = [], []
    vision_model.network.tower.register_forward_hook(lambda tower, args, out: seen.append(len(args[0])))
    vision_model.register_forward_pre_hook(lambda *_: calls.append(1))
    prompt = [tiny.turn(tiny.picture(16, 16), "Which?")]
    inputs = vision_model.processor([prompt])
    length, batch = inputs["input_ids"].shape[1], with_endings(inputs, ENDINGS)
    assert tokens_run(vision_model, lambda: vision_model.score(prompt, ENDINGS)) == [length + 13]
    assert tokens_run(vision_model, lambda: vision_model(**batch, share_prefix=True)) == [length + 16]
    assert (seen, calls) == ([16, 16], [1, 1])


def test_equal_ids_with_different_pixels_are_not_common(vision_model):
    prompts = [[tiny.turn("Look", tiny.picture(16, 16, seed), text)] for seed, text in ((0, "a"), (1, "a"), (0, "b"))]
    batch = vision_model.processor(prompts)
    assert_equal(vision_model(**batch, share_prefix=True).logits, vision_model(**batch).logits)
    first = batch["mm_token_type_ids"][0].argmax().item()
    vision_model(**batch, share_prefix=first)
    with pytest.raises(zoo.InputError, match=f"sequence 1 differs from the first at token {first}"):
        vision_model(**batch, share_prefix=first + 1)


def test_several_groups_left_padding_twins_and_strangers(checkpoint):
    model, (a, b) = zoo.load(checkpoint("qwen3_5_text"), device="cpu"), random_ids(2, 20).tolist()
    rows = [[*a, 1], [*b, 1, 2], a, [*b, 3], [*a, 1], [255 - a[0], 4]]
    batch = {name: x.flip(1) for name, x in padded([row[::-1] for row in rows]).items()}
    assert_equal(model(**batch, share_prefix=True).logits, model(**batch).logits)
    assert tokens_run(model, lambda: model(**batch, share_prefix=True)) == [20 + 1 + 20 + 3 + 2]


def forking_rows(shared, in_pairs, apart):
    """Four rows that share some tokens, then more in pairs, and then differ."""
    stem, middle, end = (random_ids(length, seed=length).tolist() for length in (shared, in_pairs - 1, apart - 1))
    return [[*stem, 1 + row % 2, *middle, 1 + row, *end] for row in range(4)]


def comb(teeth):
    """Each row leaves a common stem one token later than the row before, so the tree is as deep as it can be."""
    stem = [1 + index % 7 for index in range(teeth)]
    return [[*stem[: index + 1], 9, 10] for index in range(teeth)]


def assert_a_tree_equals_its_rows(model, batch, tokens, whole=None, with_experts=True, **options):
    """`whole` is the model that runs the rows apart. Each row has a weight of its own in the loss."""
    whole = whole or model
    options |= {"hidden": False, "logits": True}  # A returned layer would end the sharing before the head.
    results = []

    def run(model, share):
        out = model.requires_grad_()(**batch, **options, share_prefix=share)
        weights = torch.linspace(0.5, 2, len(out.logprobs), device=model.device)
        found = gradients(model, out.loss + out.logprobs.mean(1) @ weights)
        results.append((out, {name: value for name, value in found.items() if with_experts or ".experts." not in name}))

    run(whole, False)
    assert set(tokens_run(model, lambda: run(model, True))) == {tokens}
    (expected, expected_gradients), (actual, actual_gradients) = results
    assert_equal(actual.logits, expected.logits)
    torch.testing.assert_close(actual.loss, expected.loss)
    assert_same_gradients(actual_gradients, expected_gradients)
    with torch.no_grad():  # Without gradients the scans follow the tree within their kernels.
        assert_equal(model(**batch, **options, share_prefix=True).logits, expected.logits)


def labelled(rows):
    batch = padded(rows)
    return batch | {"labels": batch["input_ids"].masked_fill(~batch["attention_mask"], -100)}


ROWS = forking_rows(60, 30, 5)
TREES = {
    "two forks": (ROWS, 60 + 2 * 30 + 4 * 5),
    "twins and prefixes": ([ROWS[0][:70], ROWS[1], ROWS[0], ROWS[1], ROWS[0][:60], ROWS[2], ROWS[0][:1]], 60 + 60 + 15),
    "a comb": (comb(24), 24 * 3),
}


@pytest.mark.parametrize("tree", TREES)
@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_moe", "qwen4_exp_text"])
def test_every_shared_token_of_a_tree_runs_once(checkpoint, family, tree):
    rows, tokens = TREES[tree]
    assert_a_tree_equals_its_rows(zoo.load(checkpoint(family), device="cpu"), labelled(rows), tokens)


def test_a_tree_with_checkpointing_and_the_balance_loss(checkpoint):
    model, whole = (zoo.load(checkpoint("qwen3_5_moe"), device="cpu") for _ in range(2))
    model.gradient_checkpointing_enable()
    assert_a_tree_equals_its_rows(model, labelled(ROWS), 140, whole, balance_loss=1)


@pytest.mark.slow_interpreted
def test_a_tree_on_every_backend(checkpoint, load):
    """Qwen4 has every layer that follows parents. These rows are long enough for its indexer to leave keys out."""
    whole, batch = zoo.load(checkpoint("qwen4_exp_text"), device="cpu"), labelled(forking_rows(13, 1, 2)[:3])
    # Triton's experts are stacked, so their gradients have other names.
    assert_a_tree_equals_its_rows(load("qwen4_exp_text"), batch, 13 + 2 + 6, whole, with_experts=False)


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5"])
def test_a_tree_forks_where_pictures_differ(checkpoint, family):
    model = zoo.load(checkpoint(family), device="cpu")
    first = tiny.picture(16, 24)
    prompts = [[tiny.turn(first, "or", tiny.picture(16, 16, seed), text)] for text in "ab" for seed in (1, 2)]
    batch = dict(model.processor(prompts))
    batch["labels"] = batch["input_ids"].masked_fill(batch["mm_token_type_ids"] > 0, -100)
    length = batch["input_ids"].shape[1]
    second_picture = batch["mm_token_type_ids"][0].nonzero()[-4].item()
    text = (batch["input_ids"][0] != batch["input_ids"][2]).nonzero().item()
    assert_a_tree_equals_its_rows(model, batch, second_picture + 2 * (text - second_picture) + 4 * (length - text))


def test_a_chain_deeper_than_pythons_stack_equals_one_sequence(checkpoint):
    network, ids = zoo.load(checkpoint("qwen3_5_text"), device="cpu").network, random_ids(1010)
    chain = zoo.models.Batch.pack([1] * 1010, [None, *range(1009)])
    assert_equal(network(ids, chain), network(ids, zoo.models.Batch.pack([1010])))


def test_the_segments_spell_every_row_and_hold_each_distinct_prefix_once():
    rng = random.Random(0)
    for _ in range(300):
        rows = [tuple(rng.choices([0, 1, 256], [6, 1, 1], k=rng.randint(1, 6))) for _ in range(rng.randint(1, 9))]
        sharing = Sharing.of(list(map(len, rows)), all_overlaps([np.array(row)[:, None] for row in rows]))
        prefixes = [row[: end + 1] for row in rows for end in range(len(row))]
        spelled, ends = [], {None: ()}
        for segment, (length, parent) in enumerate(zip(sharing.lengths, sharing.parents, strict=True)):
            ends[segment] = ends[parent]
            for token in sharing.kept[len(spelled) :][:length]:
                ends[segment] += prefixes[token][-1:]
                spelled.append(ends[segment])
        assert [spelled[row] for row in sharing.source] == prefixes
        assert sorted(sharing.kept) == sorted(map(prefixes.index, set(prefixes)))
        assert all(sharing.parents.count(parent) > 1 for parent in sharing.parents if parent is not None)


def test_embeddings_share_a_given_length(checkpoint):
    model = zoo.load(checkpoint("qwen3_5_text"), device="cpu")
    prefix, results = torch.randn(1, 7, 48, requires_grad=True), []
    endings = torch.randn(3, 4, 48)
    for share in (False, 7):
        embeds = torch.cat([prefix.expand(3, -1, -1), endings], 1)
        hidden = model(inputs_embeds=embeds, share_prefix=share).hidden
        results.append((hidden, *torch.autograd.grad(hidden[..., 0].sum(), prefix)))
    for ours, expected in zip(*results, strict=True):
        assert_equal(ours, expected)
    for share, message in (
        (True, "must be the number"),
        (8, "differs .* at token 7"),
        (12, "has only 11"),
        (-1, "True, False or"),
    ):
        with pytest.raises(zoo.InputError, match=message):
            model(inputs_embeds=embeds, share_prefix=share)


@pytest.mark.parametrize("pool", ["last", "mean", "frames", None])
def test_features_share_a_prefix_longer_than_a_pass(vision_model, pool):
    prompts = [[tiny.turn(tiny.picture(32, 32), "x" * 60 + ending)] for ending in "abc"]
    options, found = {"layers": [0, "final"], "pool": pool, "batch_tokens": 64}, {}
    counts = tokens_run(
        vision_model, lambda: found.update(vision_model.features(prompts, share_prefix=True, **options))
    )
    assert len(counts) == 1
    assert counts[0] < 1.5 * vision_model.processor(prompts)["input_ids"].shape[1]
    for layer, expected in vision_model.features(prompts, **options).items():
        assert_equal(torch.stack(list(found[layer])), torch.stack(list(expected)))


@pytest.mark.parametrize("batch_tokens", [None, 1])
def test_a_batch_of_groups_equals_each_alone(vision_model, batch_tokens):
    prompts = ["One", [tiny.turn(tiny.picture(16, 24), "Two")], [1, 2, 3]]
    candidates = [["a", "bc"], ["yes", [4], "no"], [[9]]]
    scores = vision_model.score_batch(prompts, candidates, batch_tokens=batch_tokens)
    torch.testing.assert_close(scores, list(map(vision_model.score, prompts, candidates)))


def test_score_closes_an_open_thinking_block_and_keeps_candidates_text(copy_of):
    template = tiny.TEMPLATE.replace("if enable_thinking else", "if true else")
    model = zoo.load(copy_of("qwen3").edit("tokenizer_config.json", chat_template=template), device="cpu")
    closed = model.processor("Hi", thinking=False)["input_ids"][0]
    assert model.processor.decode(closed).endswith("</think>\n\n")
    as_text = [model.processor.encode(character)[0] for character in "<|im_end|>"]
    torch.testing.assert_close(model.score("Hi", ["a", "<|im_end|>"]), model.score(closed, ["a", as_text]))
    assert model.score("Hi", ["a"], raw=True) != model.score("Hi", ["a"])


@pytest.mark.parametrize(
    ("candidates", "message"),
    [
        ("yes", "must be a list"), ([], "no candidates"), (["a", ""], "candidate 1 is empty"),
            ([1, 2], "candidate 0 must be"),
        ([[999]], "out of range"), ([[tiny.ID["<|image_pad|>"]]], "image tokens"), ([[1] * 1024], "context"),
    ],
)  # fmt: skip
def test_bad_candidates_are_named(vision_model, candidates, message):
    with pytest.raises(zoo.InputError, match=message):
        vision_model.score("Hi", candidates)


def test_a_cache_points_to_share_prefix(text_model):
    with pytest.raises(zoo.InputError, match="cannot be combined"):
        text_model(random_ids(2, 3), cache=text_model.new_cache(), share_prefix=True)
    with pytest.raises(zoo.InputError, match="share_prefix"):
        text_model.add_lora()(random_ids(2, 3), cache=text_model.new_cache())

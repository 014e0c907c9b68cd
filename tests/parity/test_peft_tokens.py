"""Adapters that add tokens or train the embedding and head, made by peft."""

import pytest
import torch

import zoo
from tests import tiny
from tests.adapters import from_peft, in_peft, shake
from tests.tiny import assert_equal

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "error::UserWarning:zoo")

UNTIED, TIED, VISION = "qwen3", "qwen3_yarn", "qwen3_vl"
BOTH, TIE = ["embed_tokens", "lm_head"], {"ensure_weight_tying": True}
# The family, the size of the vocabulary if it is changed, and peft's options.
CASES = {
    "grown": (UNTIED, 300, {}),
    "shrunk": (TIED, 270, {}),
    "grown and trained whole": (UNTIED, 300, {"modules_to_save": BOTH}),
    "grown embedding of a tied model": (TIED, 300, {"modules_to_save": BOTH[:1]}),
    "grown, with no tables beneath": (VISION, 300, {"modules_to_save": BOTH}),
    "shrunk, with no tables beneath": (TIED, 270, {"modules_to_save": BOTH[1:], "save_embedding_layers": False}),
    "grown and low-rank": (TIED, 300, {"target_modules": BOTH}),
    "tie kept, by the head's name": (TIED, None, {"modules_to_save": BOTH[1:], **TIE}),
    "tie kept and grown": (TIED, 300, {"modules_to_save": BOTH, **TIE}),
    "tie kept, low-rank": (TIED, None, {"target_modules": BOTH[:1], **TIE}),
    "no tie to keep": (UNTIED, 300, {"modules_to_save": BOTH[:1], **TIE}),
    "a weight by its own name": (
        UNTIED,
        None,
        {"target_parameters": ["k_proj.weight"], "alpha_pattern": {"k_proj.weight": 20}},
    ),
    "rows of an untied embedding": (UNTIED, None, {"trainable_token_indices": [265, 3]}),
    "tied rows": (TIED, None, {"trainable_token_indices": [265, 3]}),
    "new rows": (TIED, 300, {"trainable_token_indices": [299, 3]}),
    "new rows alone": (TIED, 290, {"trainable_token_indices": [289, 288], "save_embedding_layers": False}),
    "other rows in the head": (TIED, None, {"trainable_token_indices": {"embed_tokens": [3], "lm_head": [4, 5]}}),
}


def make(checkpoint, folder, case):
    """peft's model, and ids that include the first and last of the changed rows."""
    family, size, options = CASES[case]
    theirs = from_peft(checkpoint(family), folder, size, **{"target_modules": ["q_proj"]} | options)
    return theirs, torch.tensor([[3, 7, 265, (size or tiny.VOCABULARY) - 1, 9]])


@pytest.mark.parametrize("case", CASES)
def test_the_logits_are_pefts_when_loaded_saved_and_merged(checkpoint, oracle, tmp_path, case):
    (family, size, _), (theirs, ids) = CASES[case], make(checkpoint, tmp_path / "theirs", case)
    expected, model = theirs(ids).logits, zoo.load(tmp_path / "theirs", device="cpu")
    assert_equal(model(ids).logits, expected)
    with model.disable_adapter():
        assert_equal(model(ids[:, :3]).logits[..., :270], oracle(family)(ids[:, :3]).logits[..., :270])
    model.save_adapter(tmp_path / "again")
    assert_equal(in_peft(checkpoint(family), tmp_path / "again", size)(ids).logits, expected)
    assert_equal(zoo.load(tmp_path / "again", device="cpu")(ids).logits, expected)
    model.save(tmp_path / "merged")
    assert_equal(tiny.load_oracle(tmp_path / "merged")(ids).logits, expected)
    assert_equal(model.merge_adapter()(ids).logits, expected)


@pytest.mark.parametrize("case", ["tie kept and grown", "new rows"])
def test_training_goes_on_with_pefts_gradients_and_is_saved(checkpoint, tmp_path, case):
    theirs, ids = make(checkpoint, tmp_path / "theirs", case)
    model = zoo.load(tmp_path / "theirs", device="cpu").unfreeze_adapter()
    ours, expected = (
        torch.stack(sorted(x.norm() for x in tiny.gradients(side, side(ids, labels=ids).loss).values()))
        for side in (model, theirs)
    )
    torch.testing.assert_close(ours, expected, rtol=1e-3, atol=1e-6)
    shake(model).save_adapter(tmp_path / "again")
    assert_equal(in_peft(checkpoint(TIED), tmp_path / "again", 300)(ids).logits, model(ids).logits)


@pytest.mark.parametrize("options", [{}, {"max_memory": "100GB"}], ids=["held", "streamed"])
@pytest.mark.parametrize("case", ["new rows", "new rows alone", "tie kept and grown"])
def test_generation_uses_the_new_rows(checkpoint, tmp_path, case, options):
    theirs, ids = make(checkpoint, tmp_path, case)
    reply = zoo.load(tmp_path, device="cpu", **options).generate(ids[0].tolist(), max_tokens=6, ignore_eos=True)
    logits = theirs(torch.cat([ids, torch.tensor([reply.tokens[:-1]])], 1)).logits[0, -6:, : tiny.TOKENS]
    assert list(reply.tokens) == logits.argmax(1).tolist()


def test_tied_rows_under_a_low_rank_head_are_refused(checkpoint, tmp_path):
    from_peft(checkpoint(TIED), tmp_path, trainable_token_indices=[3], target_modules=["lm_head"])
    with pytest.raises(zoo.UnsupportedError, match="trainable_token_indices and low-rank factors"):
        zoo.load(tmp_path, device="cpu")


def test_new_rows_that_the_adapter_does_not_store_are_warned_of(checkpoint, tmp_path):
    options = {"target_modules": ["q_proj"], "modules_to_save": BOTH[:1], "save_embedding_layers": False}
    theirs, ids = from_peft(checkpoint(UNTIED), tmp_path, 300, **options), torch.tensor([[299, 5]])
    with pytest.warns(UserWarning, match=r"does not store the new rows of lm_head\.weight"):
        model = zoo.load(tmp_path, device="cpu")
    assert_equal(model(ids).logits[..., :288], theirs(ids).logits[..., :288])

import math

import pytest
import torch

import zoo

PROMPTS = [[1, 2, 3], [4, 5], [6, 99, 7], [8, 9]]


@pytest.fixture(params=["qwen3_moe", "qwen3_5"])
def model(request, checkpoint):
    """Token 99 has an embedding of NaN."""
    model = zoo.load(checkpoint(request.param), device="cpu")
    model.get_input_embeddings().weight[99] = math.nan
    return model


@pytest.mark.parametrize("batch_tokens", [1, 100])
def test_the_prompt_whose_result_is_not_finite_is_named(model, batch_tokens):
    for pool in ("last", "mean", None):
        with pytest.raises(
            zoo.NumericalError, match="prompt 2 at layer 'final' are NaN or infinite; check the weights"
        ):
            model.features(PROMPTS, pool=pool, batch_tokens=batch_tokens)
    with pytest.raises(zoo.NumericalError, match="prompt 2 are NaN"):
        model.score_batch(PROMPTS, [[[1, 2], [3]]] * 4, batch_tokens=batch_tokens)
    with pytest.raises(zoo.NumericalError):
        model.score([1], [[2], [99, 3]])


def test_a_result_that_records_a_gradient_is_left_to_the_loss_scaler(model):
    model.requires_grad_()
    assert model.score([99], [[1]]).isnan().all()
    assert model.features(PROMPTS)["final"].isnan().any(1).tolist() == [False, False, True, False]
    with torch.no_grad(), pytest.raises(zoo.NumericalError):
        model.score([99], [[1]])


def test_a_token_that_a_hook_bans_scores_minus_infinity(text_model):
    text_model.network.lm_head.register_forward_hook(lambda _, args, x: x.index_fill(1, torch.tensor([5]), -math.inf))
    assert text_model.score([1], [[5], [6]]).isneginf().tolist() == [True, False]

"""The log-probabilities of a prompt's own tokens, with the logits of only a few of them at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor

from zoo.models.network import Network
from zoo.sampling.sample import SampledToken, log_probabilities, read_sampled

_TOKENS_AT_A_TIME = 64
ROWS_OF_MEMORY = 16  # They take no more memory than sampling this many rows does.


def score_tokens(network: Network, hidden: Tensor, following: Sequence[int], size: int) -> list[SampledToken]:
    """Scores the token that follows each of the final hidden states [T, H], among the first `size` ids."""
    ids = torch.tensor(following, dtype=torch.int64, device=hidden.device)
    scores = []
    for states, tokens in zip(hidden.split(_TOKENS_AT_A_TIME), ids.split(_TOKENS_AT_A_TIME), strict=True):
        chosen, *likeliest = log_probabilities(network.logits(states)[:, :size], tokens.clamp(max=size - 1))
        scores += read_sampled([tokens, chosen.masked_fill(tokens >= size, -torch.inf), *likeliest])
    return scores

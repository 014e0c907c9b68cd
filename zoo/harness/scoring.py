"""Log-likelihoods of continuations, with each context run once for all of its continuations."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from zoo.errors import InputError
from zoo.model import Model
from zoo.models.batch import Batch
from zoo.models.network import Network
from zoo.tasks.loss import head_rows

Pair = tuple[list[int], list[int]]  # a context and its continuation
_Group = tuple[list[int], list[int]]  # a context, and the indices of its pairs

_GROUPS = 64  # between two reports of progress


def score(
    model: Model, pairs: Sequence[Pair], max_length: int, batch_tokens: int, greedy: bool
) -> Iterator[tuple[int, float, bool]]:
    """Yields each pair's index, its log-probability and, with `greedy`, whether greedy decoding would give it."""
    groups = _groups(pairs, max_length, batch_tokens)
    while chunk := list(itertools.islice(groups, _GROUPS)):
        contexts = [context for context, _ in chunk]
        candidates = [[pairs[index][1] for index in indices] for _, indices in chunk]
        paths = _GreedyPaths(greedy)
        with torch.no_grad(), model.network.register_forward_hook(paths.read):
            scores = model.score_batch(contexts, candidates, batch_tokens=batch_tokens)
        for (_, indices), group_scores, path in zip(chunk, scores, paths.by_context, strict=True):
            for index, value in zip(indices, group_scores.tolist(), strict=True):
                yield index, value, pairs[index][1] == path[: len(pairs[index][1])]


def _groups(pairs: Sequence[Pair], max_length: int, batch_tokens: int) -> Iterator[_Group]:
    """Groups the pairs by context, each cut on the left to fit with all but the last token of its continuation."""
    by_context: dict[tuple[int, ...], list[int]] = {}
    for index, (context, continuation) in enumerate(pairs):
        if not continuation:
            raise InputError(f"the continuation of request {index} has no tokens of its own; check the task's choices")
        if len(continuation) > max_length:
            raise InputError(
                f"a continuation has {len(continuation):,} tokens, and max_length is {max_length:,}; raise max_length"
            )
        by_context.setdefault(tuple(context[len(continuation) - max_length - 1 :]), []).append(index)
    # score_batch never splits a group, and all documents of a perplexity task begin with the same one-token context.
    for shared, indices in by_context.items():
        group: list[int] = []
        tokens = 0
        token_budget = max(batch_tokens - len(shared), len(shared))
        for index in indices:
            if group and tokens + len(pairs[index][1]) > token_budget:
                yield list(shared), group
                group, tokens = [], 0
            group.append(index)
            tokens += len(pairs[index][1])
        yield list(shared), group


class _GreedyPaths:
    """What greedy decoding would write after each context, as far as the pass that scores its candidates shows."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self.by_context: list[list[int]] = []

    def read(self, network: Network, arguments: tuple[Tensor, Batch], hidden: Any) -> None:
        """A forward hook. A context is a segment with no parent, and a candidate, less its last token, continues it."""
        ids, batch = arguments
        lengths = list(batch.segments.lengths)
        parents = batch.segments.lineage
        roots = [index for index, parent in enumerate(parents) if parent is None]
        paths: dict[int | None, list[int]] = {root: [] for root in roots}
        self.by_context += paths.values()
        if not self._enabled:
            return
        states = hidden.split(lengths)
        for root, token in zip(roots, _likeliest(network, torch.stack([states[i][-1] for i in roots])), strict=True):
            paths[root].append(token)
        for parent, tokens, rows in zip(parents, ids.cpu().split(lengths), states, strict=True):
            if parent is None:
                continue
            path = paths[parent]
            candidate = tokens.tolist()
            while (known := len(path)) <= len(candidate) and candidate[:known] == path:
                for index, token in enumerate(_likeliest(network, rows[known - 1 :][: head_rows(network)]), known):
                    if candidate[index - 1] != path[-1]:
                        break
                    path.append(token)


def _likeliest(network: Network, hidden: Tensor) -> list[int]:
    return [token for rows in hidden.split(head_rows(network)) for token in network.logits(rows).argmax(1).tolist()]

"""Log-likelihoods of continuations, with each context run once for all of its own."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from zoo.errors import InputError
from zoo.model import Model
from zoo.models.batch import Batch
from zoo.models.layers.decoder import Network
from zoo.tasks.loss import head_rows

Pair = tuple[list[int], list[int]]  # a context and its continuation
_Group = tuple[list[int], list[int]]  # a context, and the places of its pairs

_GROUPS = 64  # between two reports of progress


def score(
    model: Model, pairs: Sequence[Pair], max_length: int, batch_tokens: int, greedy: bool
) -> Iterator[tuple[int, float, bool]]:
    """Each pair's place, its log-probability and, with `greedy`, whether greedy decoding would give it."""
    groups = _groups(pairs, max_length, batch_tokens)
    while some := list(itertools.islice(groups, _GROUPS)):
        contexts = [context for context, _ in some]
        candidates = [[pairs[place][1] for place in places] for _, places in some]
        paths = _GreedyPaths(greedy)
        with torch.no_grad(), model.network.register_forward_hook(paths.read):
            scores = model.score_batch(contexts, candidates, batch_tokens=batch_tokens)
        for (_, places), own, path in zip(some, scores, paths.found, strict=True):
            for place, value in zip(places, own.tolist(), strict=True):
                yield place, value, pairs[place][1] == path[: len(pairs[place][1])]


def _groups(pairs: Sequence[Pair], max_length: int, batch_tokens: int) -> Iterator[_Group]:
    """A context loses tokens on the left until it fits with all but the last token of its continuation."""
    by_context: dict[tuple[int, ...], list[int]] = {}
    for place, (context, continuation) in enumerate(pairs):
        if not continuation:
            raise InputError(f"the continuation of request {place} has no tokens of its own; check the task's choices")
        if len(continuation) > max_length:
            raise InputError(
                f"a continuation has {len(continuation):,} tokens, and max_length is {max_length:,}; raise max_length"
            )
        by_context.setdefault(tuple(context[len(continuation) - max_length - 1 :]), []).append(place)
    # score_batch never splits a group, and all documents of a perplexity task begin with the same one-token context.
    for shared, places in by_context.items():
        taken, tokens, room = list[int](), 0, max(batch_tokens - len(shared), len(shared))
        for place in places:
            if taken and tokens + len(pairs[place][1]) > room:
                yield list(shared), taken
                taken, tokens = [], 0
            taken.append(place)
            tokens += len(pairs[place][1])
        yield list(shared), taken


class _GreedyPaths:
    """What greedy decoding would write after each context, as far as the pass that scores its candidates shows."""

    def __init__(self, wanted: bool) -> None:
        self._wanted = wanted
        self.found: list[list[int]] = []

    def read(self, network: Network, arguments: tuple[Tensor, Batch], hidden: Any) -> None:
        """A forward hook. A context is a segment with no parent, and a candidate, less its last token, continues it."""
        ids, batch = arguments
        lengths, parents = list(batch.segments.lengths), batch.segments.lineage
        roots = [index for index, parent in enumerate(parents) if parent is None]
        paths: dict[int | None, list[int]] = {root: [] for root in roots}
        self.found += paths.values()
        if not self._wanted:
            return
        states = hidden.split(lengths)
        for root, token in zip(roots, _likeliest(network, torch.stack([states[i][-1] for i in roots])), strict=True):
            paths[root].append(token)
        for parent, tokens, rows in zip(parents, ids.cpu().split(lengths), states, strict=True):
            if parent is None:
                continue
            path, read = paths[parent], tokens.tolist()
            while (known := len(path)) <= len(read) and read[:known] == path:
                for place, token in enumerate(_likeliest(network, rows[known - 1 :][: head_rows(network)]), known):
                    if read[place - 1] != path[-1]:
                        break
                    path.append(token)


def _likeliest(network: Network, hidden: Tensor) -> list[int]:
    return [token for rows in hidden.split(head_rows(network)) for token in network.logits(rows).argmax(1).tolist()]

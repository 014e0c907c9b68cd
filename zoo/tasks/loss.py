"""Log-probabilities of given tokens, and the losses made of them."""

import functools
import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from zoo.devices import kind_of
from zoo.errors import InputError
from zoo.inputs.rows import IGNORED
from zoo.models.config import MoeConfig
from zoo.models.layers import checkpointing
from zoo.models.network import Network
from zoo.tasks.packing import Integers, Packing, integers

_LOGITS = {"cpu": 1 << 24, "gpu": 1 << 27}  # held at once
_MOST_ROWS = {"cpu": 64, "gpu": 1024}


def head_rows(network: Network) -> int:
    """The tokens whose logits are held at once."""
    kind = kind_of(network.device)
    return max(1, min(_MOST_ROWS[kind], _LOGITS[kind] // network.config.vocab_size))


def _chunk_logprobs(network: Network, hidden: Tensor, rows: Tensor, targets: Tensor) -> Tensor:
    return network.logits(hidden).log_softmax(1, dtype=torch.float32)[rows, targets]


def log_probabilities(network: Network, hidden: Tensor, rows: Integers, targets: Integers) -> Tensor:
    """Each target's log-probability after its row of `hidden`. The head runs in chunks, and again in backward."""
    if not len(rows):  # The head stays in the graph, as DDP needs it to.
        return network.logits(hidden[:1])[:0, 0].float()
    order = rows.argsort(kind="stable")
    step = head_rows(network)
    distinct, places = np.unique(rows[order], return_inverse=True)
    counts = np.bincount(places // step).tolist()
    rows_to_run, row_in_chunk, sorted_targets, original_order = (
        torch.from_numpy(x).to(hidden.device) for x in (distinct, places % step, targets[order], order.argsort())
    )
    states = hidden.index_select(0, rows_to_run).split(step)
    chunks = zip(states, row_in_chunk.split(counts), sorted_targets.split(counts), strict=True)
    recompute = hidden.requires_grad or any(parameter.requires_grad for parameter in network.parameters())
    head = network.lm_head or network.decoder.embed_tokens
    function = functools.partial(_chunk_logprobs, network)
    results = [checkpointing.call(head, *chunk, recompute=recompute, function=function) for chunk in chunks]
    return torch.cat(results)[original_order]


@dataclass(frozen=True)
class Objective:
    """What `labels` and the keywords that go with it ask for."""

    places: Integers  # of the packed tokens that have a label, and a token before them in their sequence
    targets: Integers
    divisor: Tensor | float
    balance: float | None  # the weight of the router's balance loss

    @classmethod
    def read(cls, labels: Any, items: Any, balance: Any, packing: Packing, network: Network) -> Self | None:
        if labels is None:
            if items is not None or balance not in (False, None):
                raise InputError("num_items_in_batch and balance_loss go with labels")
            return None
        network.require_head()
        given, size = integers("labels", labels, packing.mask.shape)[packing.mask], network.config.vocab_size
        for label in given[((given < 0) & (given != IGNORED)) | (given >= size)]:
            raise InputError(f"label {label} is out of range: labels run from 0 to {size - 1}, or are {IGNORED}")
        given[np.cumsum([0, *packing.lengths[:-1]])] = IGNORED
        places = np.flatnonzero(given != IGNORED)
        if isinstance(items, Tensor) and items.numel() == 1:
            items = items.reshape(()).to(network.device)
            items = items + (items == 0)
        elif items is not None and (not isinstance(items, numbers.Real) or not 0 < float(items) < math.inf):
            raise InputError(f"num_items_in_batch must be a positive number, not {items!r}")
        return cls(places, given[places], max(1, len(places)) if items is None else items, _weight(balance, network))


def _weight(balance: Any, network: Network) -> float | None:
    moe = network.config.moe
    if balance is False or balance is None:
        return None
    if not isinstance(balance, numbers.Real) or not 0 <= float(balance) < math.inf:
        raise InputError(f"balance_loss must be True, False or a weight of at least 0, not {balance!r}")
    if not (moe and moe.layers):
        raise InputError("balance_loss needs a model with experts")
    return moe.router_aux_loss_coef if balance is True else float(balance)


def balance_loss(routing: Sequence[Tensor], moe: MoeConfig) -> Tensor:
    """E times the sum over experts of their share of tokens and their mean probability, over all blocks' logits."""
    probabilities = torch.cat(list(routing)).softmax(1, dtype=torch.float32)
    chosen = torch.zeros_like(probabilities).scatter_(1, probabilities.topk(moe.num_experts_per_tok).indices, 1.0)
    return moe.num_experts * (chosen.mean(0) * probabilities.mean(0)).sum()

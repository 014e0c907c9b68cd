"""Log-probabilities of given tokens, and the losses made of them."""

import functools
import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from zoo.devices import kind_of
from zoo.errors import InputError
from zoo.inputs.rows import IGNORED
from zoo.kernels import fusions
from zoo.models.config import MoeConfig
from zoo.models.layers import checkpointing
from zoo.models.network import Network
from zoo.models.revision import is_untouched
from zoo.tasks.packing import Integers, Packing, integers

# The head runs in chunks, each with at most this many logits and this many tokens.
_MAX_CHUNK_LOGITS = {"cpu": 1 << 24, "gpu": 1 << 27}
_MAX_CHUNK_ROWS = {"cpu": 64, "gpu": 1024}
_LEAST_LOGPROB = -1e4  # A token that a hook has banned then adds 0 to the entropy, and not NaN.


def head_rows(network: Network) -> int:
    """Returns how many tokens the head computes logits for in one chunk."""
    kind = kind_of(network.device)
    return max(1, min(_MAX_CHUNK_ROWS[kind], _MAX_CHUNK_LOGITS[kind] // network.config.vocab_size))


@dataclass(frozen=True)
class Distribution:
    """What the targets are scored under, and whether its entropy is wanted too."""

    temperature: float = 1.0
    with_entropy: bool = False

    @classmethod
    def read(cls, temperature: Any, entropy: Any, *, has_labels: bool) -> Self:
        if (
            isinstance(temperature, bool)
            or not isinstance(temperature, numbers.Real)
            or not 0 < float(temperature) < math.inf
        ):
            raise InputError(f"temperature must be a number above 0, not {temperature!r:.60}")
        if not isinstance(entropy, bool):
            raise InputError(f"entropy must be True or False, not {entropy!r:.60}")
        if (temperature != 1 or entropy) and not has_labels:
            raise InputError("temperature and entropy go with a language model's labels")
        return cls(float(temperature), entropy)


def _chunk_scores(
    network: Network, distribution: Distribution, hidden: Tensor, rows: Tensor, targets: Tensor
) -> Tensor:
    logits = network.logits(hidden)
    if distribution.temperature != 1:
        logits = logits.float() / distribution.temperature
    if not distribution.with_entropy:
        return _logprobs_of(network, logits, rows, targets)[:, None]
    logprobs = logits.log_softmax(1, dtype=torch.float32)
    entropy = -(logprobs.exp() * logprobs.clamp(min=_LEAST_LOGPROB)).sum(1)
    return torch.stack([logprobs[rows, targets], entropy[rows]], dim=1)


def _logprobs_of(network: Network, logits: Tensor, rows: Tensor, targets: Tensor) -> Tensor:
    # Targets share rows if only a hook on the head brings in a gradient.
    if not network.kernels.runs_triton(logits) or (logits.requires_grad and len(targets) > len(logits)):
        return logits.log_softmax(1, dtype=torch.float32)[rows, targets]
    return (_LogProbabilities.apply if logits.requires_grad else fusions.log_probabilities)(logits, rows, targets)


class _LogProbabilities(torch.autograd.Function):
    """The fusion with its gradient, for logits that have one row for each target."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, rows: Tensor, targets: Tensor) -> Tensor:
        slopes = logits.new_empty(logits.shape)
        ctx.save_for_backward(slopes)
        return fusions.log_probabilities(logits, rows, targets, slopes)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (slopes,) = ctx.saved_tensors
        return torch.mul(slopes, grad[:, None], out=torch.empty_like(slopes)), None, None


def _through_a_frozen_head(function: Callable[..., Tensor], hidden: Tensor, rows: Tensor, targets: Tensor) -> Tensor:
    """A result depends on one row of `hidden` alone. So its gradient is formed now, and the head need not run again."""
    inputs = hidden.detach().requires_grad_()
    logprobs = function(inputs, rows, targets)
    (slopes,) = torch.autograd.grad(logprobs.sum(), inputs)
    return logprobs.detach() + ((hidden - hidden.detach()).float() * slopes).sum(1, keepdim=True)


def log_probabilities(network: Network, hidden: Tensor, rows: Integers, targets: Integers) -> Tensor:
    """Returns the log-probability of each `targets[i]`, as predicted from `hidden[rows[i]]`."""
    return score_targets(network, hidden, rows, targets, Distribution())[:, 0]


def score_targets(
    network: Network, hidden: Tensor, rows: Integers, targets: Integers, distribution: Distribution
) -> Tensor:
    """Returns `log_probabilities` as a column, and the entropy at each target as a second if that is wanted.

    The head runs in chunks, so only one chunk's logits are in memory at a time. The backward pass runs it again,
    unless it is frozen and on the Triton kernels.
    """
    if not len(rows):  # Run the head anyway, because DDP expects a gradient for every parameter.
        return network.logits(hidden[:1])[:0, : 1 + distribution.with_entropy].float()
    order = rows.argsort(kind="stable")
    chunk_rows = head_rows(network)
    recompute = hidden.requires_grad or any(parameter.requires_grad for parameter in network.parameters())
    has_fused_gradient = recompute and torch.is_grad_enabled() and network.kernels.runs_triton(hidden)
    has_fused_gradient &= not distribution.with_entropy
    distinct_rows, inverse = np.unique(rows[order], return_inverse=True)
    if has_fused_gradient:  # A row with several targets runs once for each.
        distinct_rows, inverse = rows[order], np.arange(len(rows))
    targets_per_chunk = np.bincount(inverse // chunk_rows).tolist()
    rows_to_run, row_in_chunk, sorted_targets, original_order = (
        torch.from_numpy(x).to(hidden.device)
        for x in (distinct_rows, inverse % chunk_rows, targets[order], order.argsort())
    )
    states = hidden.index_select(0, rows_to_run).split(chunk_rows)
    chunks = zip(states, row_in_chunk.split(targets_per_chunk), sorted_targets.split(targets_per_chunk), strict=True)
    head = network.lm_head or network.decoder.embed_tokens
    function = functools.partial(_chunk_scores, network, distribution)
    if has_fused_gradient and is_untouched(head) and not any(weight.requires_grad for weight in head.parameters()):
        results = [_through_a_frozen_head(function, *chunk) for chunk in chunks]
    else:
        results = [checkpointing.call(head, *chunk, recompute=recompute, function=function) for chunk in chunks]
    return torch.cat(results)[original_order]


@dataclass(frozen=True)
class Objective:
    """What `labels` and the keywords that go with it ask for."""

    places: Integers  # indices of the packed tokens that have a label and are not the first of their sequence
    targets: Integers
    divisor: Tensor | float
    balance: float | None  # the weight of the router's balance loss

    @classmethod
    def read(cls, labels: Any, num_items: Any, balance: Any, packing: Packing, network: Network) -> Self | None:
        if labels is None:
            # `num_items` may come alone: Trainer passes it even where it has taken the labels for a loss of its own.
            if balance not in (False, None):
                raise InputError("balance_loss goes with labels")
            return None
        network.require_head()
        packed_labels = integers("labels", labels, packing.mask.shape)[packing.mask]
        vocab_size = network.config.vocab_size
        for label in packed_labels[((packed_labels < 0) & (packed_labels != IGNORED)) | (packed_labels >= vocab_size)]:
            raise InputError(f"label {label} is out of range: labels run from 0 to {vocab_size - 1}, or are {IGNORED}")
        packed_labels[np.cumsum([0, *packing.lengths[:-1]])] = IGNORED
        places = np.flatnonzero(packed_labels != IGNORED)
        return cls(
            places,
            packed_labels[places],
            max(1, len(places)) if num_items is None else read_num_items(num_items, network.device),
            _balance_weight(balance, network),
        )


def read_num_items(num_items: Any, device: torch.device) -> Tensor | float:
    """Returns `num_items_in_batch` as the divisor of a summed loss."""
    if isinstance(num_items, Tensor) and num_items.numel() == 1:
        num_items = num_items.reshape(()).to(device)
        return num_items + (num_items == 0)  # Turn 0 into 1 without waiting for the device.
    if not isinstance(num_items, numbers.Real) or not 0 < float(num_items) < math.inf:
        raise InputError(f"num_items_in_batch must be a positive number, not {num_items!r}")
    return float(num_items)


def _balance_weight(balance: Any, network: Network) -> float | None:
    moe = network.config.moe
    if balance is False or balance is None:
        return None
    if not isinstance(balance, numbers.Real) or not 0 <= float(balance) < math.inf:
        raise InputError(f"balance_loss must be True, False or a weight of at least 0, not {balance!r}")
    if not (moe and moe.layers):
        raise InputError("balance_loss needs a model with experts")
    return moe.router_aux_loss_coef if balance is True else float(balance)


def balance_loss(routing: Sequence[Tensor], moe: MoeConfig) -> Tensor:
    """Returns the router's load-balancing loss, from the router logits of all blocks together.

    It is `num_experts * sum(f * p)`, where `f` is the fraction of tokens that chose an expert, and `p` is the expert's
    mean probability.
    """
    probabilities = torch.cat(list(routing)).softmax(1, dtype=torch.float32)
    chosen = torch.zeros_like(probabilities).scatter_(1, probabilities.topk(moe.num_experts_per_tok).indices, 1.0)
    return moe.num_experts * (chosen.mean(0) * probabilities.mean(0)).sum()

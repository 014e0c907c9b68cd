"""Heads that read only the last token of each sequence: a classifier's, and a few rows of the vocabulary's."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.checkpoint.readable import part_of
from zoo.errors import InputError
from zoo.inputs.rows import IGNORED
from zoo.kernels.quantized import Matrix
from zoo.models.config.classifier import MULTI_LABEL, REGRESSION, SINGLE_LABEL, ClassifierConfig
from zoo.models.layers.weights import active_adapter, weight_of
from zoo.models.network import Network
from zoo.models.revision import is_untouched
from zoo.tasks.loss import read_num_items
from zoo.tasks.packing import Integers, Packing, integers


@dataclass(frozen=True)
class ChosenTokens:
    """As `logits_to_keep`, it asks for the logits of only these tokens, after each sequence: [sequences, tokens]."""

    ids: tuple[int, ...]


def last_logits(
    network: Network, hidden: Tensor, packing: Packing, ids: Integers | None, chosen: ChosenTokens | None
) -> Tensor:
    """Returns the `chosen` logits of each sequence, or else the classifier's. `ids` are the packed tokens, if known."""
    ends = np.cumsum(packing.lengths)
    places = ends - 1
    classifier = network.config.classifier
    if classifier and classifier.pad_token_id is not None and ids is not None:
        # As in transformers, the pad token is passed over also where the mask has it, as after a tokenizer appended it.
        latest_other = np.maximum.accumulate(np.where(ids != classifier.pad_token_id, np.arange(len(ids)), 0))
        places = np.maximum(latest_other[places], ends - packing.lengths)
    states = hidden.index_select(0, torch.from_numpy(packing.running(places)).to(hidden.device))
    return _chosen_logits(network, states, chosen.ids) if chosen else network.require_classifier()(states)


def _chosen_logits(network: Network, states: Tensor, tokens: tuple[int, ...]) -> Tensor:
    head = network.lm_head
    if type(network).logits is not Network.logits or (head and (not is_untouched(head) or active_adapter(head))):
        return network.logits(states)[:, list(tokens)]  # A hook or an adapter works on the whole vocabulary.
    table = weight_of(head or network.decoder.embed_tokens)
    rows = torch.stack([_row(table, token) for token in tokens])
    return F.linear(states.float(), rows.to(states.device, torch.float32))


def _row(table: Matrix, index: int) -> Tensor:
    if isinstance(table, Tensor):
        return table[index]
    offset = index % table.block[0]  # Rows that share their scales are decoded together.
    block: Any = part_of(table, slice(index - offset, index - offset + table.block[0]))
    return block.dequantize()[offset]


def classification_loss(logits: Tensor, labels: Any, num_items: Any, classifier: ClassifierConfig) -> Tensor:
    """Returns the mean loss that `problem_type` names. Without one, the labels decide, as in transformers."""
    try:
        targets = torch.as_tensor(labels, device=logits.device)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"a classifier's labels must be numbers, not {labels!r:.60}") from error
    rows, count = logits.shape
    inferred = REGRESSION if count == 1 else MULTI_LABEL if targets.is_floating_point() else SINGLE_LABEL
    problem = classifier.problem_type or inferred
    if problem == SINGLE_LABEL:
        classes = integers("a classifier's labels", targets, (rows,), (rows, 1)).reshape(rows)
        counted = classes[classes != IGNORED]
        for label in counted[(counted < 0) | (counted >= count)]:
            raise InputError(f"label {label} is out of range: labels run from 0 to {count - 1}, or are {IGNORED}")
        total = F.cross_entropy(logits.float(), targets.reshape(rows).long(), ignore_index=IGNORED, reduction="sum")
        items = max(1, len(counted))
    else:
        if targets.shape != logits.shape and not (count == 1 and targets.shape == (rows,)):
            raise InputError(f"for {problem}, labels must have shape {[rows, count]}, not {list(targets.shape)}")
        function = F.mse_loss if problem == REGRESSION else F.binary_cross_entropy_with_logits
        total = function(logits.float(), targets.float().reshape(rows, count), reduction="sum")
        items = logits.numel()
    return total / (items if num_items is None else read_num_items(num_items, logits.device))

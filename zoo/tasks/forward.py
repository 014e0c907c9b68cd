"""One forward pass over transformers' keywords: pack, run the network, and pad the results again."""

import contextlib
import dataclasses
from collections import UserDict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import register_pytree_node

from zoo.cache.handle import Cache, sequences_in
from zoo.cache.pool import CachedSequence, Pool
from zoo.errors import InputError
from zoo.kernels import Segments
from zoo.memory import footprint
from zoo.memory.room import Room
from zoo.memory.streaming import WINDOW
from zoo.models.batch import Batch
from zoo.models.network import Network
from zoo.models.positions import join
from zoo.tasks.capture import Capture, Copies
from zoo.tasks.insides import Insides
from zoo.tasks.keywords import read_keywords
from zoo.tasks.last_token import ChosenTokens, classification_loss, last_logits
from zoo.tasks.layers import Layer, resolve_layers
from zoo.tasks.loss import Distribution, Objective, balance_loss, head_rows, score_targets
from zoo.tasks.media import given_grids
from zoo.tasks.packing import Integers, Packing, integers, pack, read_mask
from zoo.tasks.sharing import Sharing, all_overlaps, one_prefix, read_share
from zoo.tasks.tokens import Inputs, TokenLayout, lay_out, read_ids, sequences_of


@dataclass
class Output:
    """What `model(...)` returns. Padded places hold zeros."""

    logits: Tensor | None  # [B, T, vocabulary], or a classifier's [B, labels]; None with `logits=False` or `labels`
    hidden: Tensor | None  # [B, T, H], after the final norm; None with `hidden=False`
    captured: dict[Layer, Tensor]  # [B, T, H] for each layer, under the name it was asked for by
    loss: Tensor | None = None  # with `labels`: the mean cross-entropy, plus any weighted balance loss
    logprobs: Tensor | None = None  # fp32 [B, T], with `labels`: of each label after the tokens before it, or 0
    balance_loss: Tensor | None = None  # the router's, unweighted, if it was asked for
    entropy: Tensor | None = None  # fp32 [B, T], if it was asked for: of the distribution that each label has, or 0

    def __getitem__(self, key: str | int | slice) -> Any:
        """As transformers' Trainer reads an output: a field by its name, or a place among the loss and the logits."""
        if isinstance(key, str):
            return vars(self)[key]
        return tuple(value for value in (self.loss, self.logits) if value is not None)[key]

    def __len__(self) -> int:
        return len(self[:])

    def __bool__(self) -> bool:
        return True


# FSDP2 flattens a model's output as a pytree, to find the tensors at which the backward pass begins.
register_pytree_node(
    Output,
    lambda out: ([getattr(out, field.name) for field in dataclasses.fields(out)], None),
    lambda values, _: Output(*values),
)


@dataclass(frozen=True)
class Request:
    """The keywords of `forward` that say what to compute, unchecked."""

    capture: Any
    logits: bool | None
    hidden: bool
    logits_to_keep: Any
    share_prefix: Any
    labels: Any
    num_items_in_batch: Any
    balance_loss: Any
    temperature: Any = 1.0
    entropy: Any = False


def refuse_keywords(keywords: Mapping[str, Any]) -> None:
    for name in read_keywords(keywords):
        raise InputError(f"forward does not take {name}")


def forward(network: Network, pool: Pool, room: Room, inputs: Inputs, cache: Cache | None, request: Request) -> Output:
    ids, shape = read_ids(inputs, network)
    share = read_share(request.share_prefix)
    depth = len(network.decoder.layers)
    insides, layers_to_capture = Insides.take_from(request.capture, network)
    captured_layers = resolve_layers(layers_to_capture, depth)
    if insides.attention:
        room.refuse_if_limited("capturing attention weights")
    chosen = request.logits_to_keep if isinstance(request.logits_to_keep, ChosenTokens) else None
    classifier = network.config.classifier
    columns = _kept_columns(1 if chosen else request.logits_to_keep, shape[1])
    for name, switch in (("logits", request.logits), ("hidden", request.hidden)):
        if getattr(switch, "ndim", 0) or switch not in (True, False, None):
            raise InputError(
                f"{name} must be True or False; choose columns with logits_to_keep, and layers with capture"
            )
    wants_logits = request.labels is None if request.logits is None else request.logits
    class_labels = None
    if classifier:
        _check_classifier_request(request, len(columns) == shape[1])
        wants_logits = request.logits is not False or request.labels is not None
        if request.labels is not None:
            class_labels, num_items = request.labels, request.num_items_in_batch
            request = dataclasses.replace(request, labels=None, num_items_in_batch=None)
    elif wants_logits:
        network.require_head()
    _check_sharing(inputs, share, cache, network)
    cached = None if cache is None else sequences_in(cache, shape[0], pool)
    mask = read_mask(inputs.attention_mask, shape, None if cache is None else cache.lengths)
    packing = pack(mask, inputs.position_ids, inputs.boundaries)
    sequences = sequences_of(packing, cached, network.config.context_length)
    objective = Objective.read(request.labels, request.num_items_in_batch, request.balance_loss, packing, network)
    distribution = Distribution.read(request.temperature, request.entropy, has_labels=objective is not None)
    until: Layer = "final"  # If only captures are needed, the pass stops after the deepest of them.
    if not (request.hidden or wants_logits or objective or cache is not None):
        needed = [*captured_layers.values(), *insides.blocks]
        until = max(needed, key=["embed", *range(depth), "final"].index, default="embed")
    if room.limited:
        pool.shrink()
        logit_rows = len(columns) * shape[0] * wants_logits + (2 * head_rows(network) if objective else 0)
        logit_rows = 0 if classifier else logit_rows
        needed_bytes = pass_bytes(
            network, inputs, packing, sequences, len(captured_layers) + request.hidden, logit_rows
        )
        needed_bytes += 0 if cache is None else pool.bytes_to_extend(sequences, packing.lengths)
        job = f"a pass over {sum(packing.lengths):,} tokens"
        room.require(needed_bytes, job)
        room.expect(needed_bytes, job)

    layout = lay_out(inputs, ids, packing, sequences, network, resumable=cache is not None, compare=bool(share))
    tokens = layout.tokens
    positions, visual = join(layout.placements, network.device)
    needs_routing = insides.needs_routing or (objective and objective.balance is not None)
    routing = UserDict[Any, Tensor]() if needs_routing else None
    with contextlib.nullcontext() if cache is None else pool.extending(sequences, packing.lengths) as cache_view:
        batch = unshared = Batch(
            Segments.of(packing.lengths, None, network.device), positions, cache_view, visual, routing, ids=layout.ids
        )
        if share:
            sharing = _share(layout, None if ids is None else ids[packing.mask], packing.lengths, share)
            tokens = sharing.keep(tokens)
            packing = dataclasses.replace(packing, source=sharing.source)
            segments = Segments.of(sharing.lengths, sharing.parents, network.device)
            shared_ids = None if layout.ids is None else sharing.keep(layout.ids)
            batch = Batch(
                segments, sharing.keep(positions, 1), None, sharing.keep_visual(visual), routing, ids=shared_ids
            )
        if insides.attention:
            batch, unshared = (dataclasses.replace(x, attention=insides.attention) for x in (batch, unshared))
        capture = Capture(captured_layers.values(), packing, None if isinstance(request.capture, Copies) else unshared)
        hidden = network(tokens, batch, capture.observe, until)
        out = Output(None, None, {name: capture.padded[layer] for name, layer in captured_layers.items()})
        if request.hidden:
            out.hidden, hidden = capture.final(hidden)
        out.captured.update(insides.padded(capture.packing, routing or {}).items())
        if wants_logits and (classifier or chosen):
            packed_ids = None if ids is None else ids[packing.mask]
            out.logits = last_logits(network, hidden, capture.packing, packed_ids, chosen)
            if classifier and class_labels is not None:
                out.loss = classification_loss(out.logits, class_labels, num_items, classifier)
        elif wants_logits:
            out.logits = packing.spread(capture.packing.select(hidden, columns, network.logits), columns)
        if objective:
            _add_losses(out, objective, distribution, network, hidden, capture.packing, routing)
    for sequence, length, placement in zip(sequences, packing.lengths, layout.placements, strict=True):
        pool.advance(sequence, length, placement.after)
    return out


def _check_classifier_request(request: Request, keeps_all_columns: bool) -> None:
    if not keeps_all_columns:
        raise InputError("a classifier has one row of logits for each sequence; leave out logits_to_keep")
    if request.balance_loss not in (False, None):
        raise InputError("balance_loss goes with a language model's labels, and this model is a classifier")


def _check_sharing(inputs: Inputs, share: bool | int, cache: Cache | None, network: Network) -> None:
    if share is True and inputs.inputs_embeds is not None:
        raise InputError("with inputs_embeds, share_prefix must be the number of tokens that the rows share")
    if cache is None:
        return
    if share:
        raise InputError("share_prefix and cache cannot be combined; read the prefix into a cache, and fork it")
    if torch.is_grad_enabled() and (
        inputs.needs_gradient or any(parameter.requires_grad for parameter in network.parameters())
    ):
        raise InputError(
            "gradients cannot flow through a cache; use share_prefix= or score, or call under torch.no_grad()"
        )


def _share(layout: TokenLayout, ids: Integers | None, lengths: list[int], share: bool | int) -> Sharing:
    """Finds the prefixes that can run once. Tokens match if their ids, positions and pictures are equal."""
    positions = np.concatenate([placement.positions for placement in layout.placements], axis=1)
    keys = np.split(
        np.column_stack([x for x in (ids, layout.pictures, *positions) if x is not None]), np.cumsum(lengths)[:-1]
    )
    embeds = layout.tokens.detach().split(lengths) if layout.tokens.is_floating_point() else None
    return Sharing.of(lengths, all_overlaps(keys) if share is True else one_prefix(keys, embeds, share))


def _add_losses(
    out: Output,
    objective: Objective,
    distribution: Distribution,
    network: Network,
    hidden: Tensor,
    packing: Packing,
    routing: Mapping[Any, Tensor] | None,
) -> None:
    scores = score_targets(network, hidden, packing.running(objective.places - 1), objective.targets, distribution)
    places = torch.from_numpy(objective.places).to(scores.device)
    padded = packing.spread(scores.new_zeros(sum(packing.lengths), scores.shape[1]).index_copy(0, places, scores))
    out.logprobs = padded[..., 0].contiguous()
    out.entropy = padded[..., 1].contiguous() if distribution.with_entropy else None
    out.loss = -scores[:, 0].sum() / objective.divisor
    if routing and objective.balance is not None and network.config.moe:
        out.balance_loss = balance_loss([packing.whole(logits) for logits in routing.values()], network.config.moe)
        out.loss = out.loss + objective.balance * out.balance_loss


def pass_bytes(
    network: Network,
    inputs: Inputs,
    packing: Packing,
    sequences: list[CachedSequence],
    layer_count: int,
    logit_rows: int,
) -> int:
    """Returns an upper bound on the memory of a pass, in bytes.

    The pass returns the hidden states of `layer_count` layers, and computes logits for `logit_rows` tokens. Padding a
    result makes two more copies of it.
    """
    config = network.config
    rows, width = packing.mask.shape
    tokens = sum(packing.lengths)
    context = max(sequence.length for sequence in sequences) + max(packing.lengths)
    grids = given_grids(inputs.media, config.vision)
    copies = 1 if packing.mask.all() else 3
    logit_bytes = footprint.of_rows(network, logit_rows, config.vocab_size) * copies
    logit_bytes += footprint.of_rows(network, logit_rows, min(config.vocab_size, WINDOW // config.hidden_size))
    result_bytes = footprint.of_streams(network, rows * width) * (layer_count + copies)
    working_bytes = max(footprint.of_tower(network, grids), footprint.of_blocks(network, tokens, context) + logit_bytes)
    return working_bytes + result_bytes + footprint.of_visual_tokens(network, grids)


def _kept_columns(logits_to_keep: Any, width: int) -> Integers:
    """Returns the columns that `logits_to_keep` selects. It is a count of last columns, indices or a boolean mask."""
    keep = integers("logits_to_keep", logits_to_keep, (), (None,))
    if keep.ndim and torch.as_tensor(logits_to_keep).dtype == torch.bool:
        return np.flatnonzero(integers("logits_to_keep", keep, (width,)))
    if keep.ndim == 0 and keep >= 0:
        return np.arange(width)[-int(keep) :]
    if keep.ndim == 0 or ((keep < -width) | (keep >= width)).any():
        raise InputError(f"logits_to_keep must be a count of last columns (0 for all), or indices into the {width}")
    return keep

"""One forward pass over transformers' keywords: pack, run the network, and pad the results again."""

import contextlib
import dataclasses
import itertools
import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from zoo.errors import InputError
from zoo.kernels import Segments
from zoo.models.batch import Batch
from zoo.models.cache import Cache, histories_of
from zoo.models.layers.decoder import Network
from zoo.models.pool import History, Pool
from zoo.models.positions import NOUNS, TEXT, Placement, join, place, token_kinds
from zoo.tasks.media import encode, given_grids
from zoo.tasks.packing import Integers, Packing, integers, pack, read_mask
from zoo.transforms import footprint
from zoo.transforms.budget import Budget
from zoo.transforms.streaming import WINDOW

Layer = int | str

_ZOO_WAY = {
    "past_key_values": "pass cache=model.new_cache()",
    "use_cache": "pass cache=model.new_cache() to keep keys and values, and nothing to keep none",
    "cache_position": "a cache knows its own lengths",
    "output_hidden_states": "pass capture=[layers] and read out.captured",
    "output_attentions": "the kernels never form attention weights; hook q_proj and k_proj to compute them",
    "return_dict": "the output is always a dataclass",
    "num_logits_to_keep": "pass logits_to_keep",
    "token_type_ids": "leave it out",
    "video_metadata": "leave it out: the timestamps are in the ids",
    "rope_deltas": "a cache knows its own positions",
}


@dataclass
class Output:
    """What `model(...)` returns. Padded places hold zeros."""

    logits: Tensor | None  # [B, T, vocabulary]; None with `logits=False`
    hidden: Tensor | None  # [B, T, H], after the final norm; None with `hidden=False`
    captured: dict[Layer, Tensor]  # [B, T, H] for each layer, under the name it was asked for by


@dataclass(frozen=True)
class Inputs:
    input_ids: Any
    inputs_embeds: Tensor | None
    attention_mask: Any
    position_ids: Any
    media: Mapping[int, tuple[Any, Any]]  # the pixels and the grids of each kind
    mm_token_type_ids: Any


def refuse_keywords(keywords: Mapping[str, Any]) -> None:
    for name in keywords:
        raise InputError(f"forward does not take {name}" + (f"; {_ZOO_WAY[name]}" if name in _ZOO_WAY else ""))


def forward(
    network: Network, pool: Pool, budget: Budget, inputs: Inputs, cache: Cache | None,
    capture: Layer | Sequence[Layer], logits: bool, final: bool, logits_to_keep: int | Tensor,
) -> Output:  # fmt: skip
    ids, shape = _read_ids(inputs, network)
    depth = len(network.decoder.layers)
    wanted, columns = resolve_layers(capture, depth), _kept_columns(logits_to_keep, shape[1])
    until: Layer = "final"
    if not (final or logits or cache is not None):
        until = max(wanted.values(), key=["embed", *range(depth), "final"].index, default="embed")
    if logits:
        network.require_head()
    histories = None if cache is None else histories_of(cache, shape[0], pool)
    if cache is not None and torch.is_grad_enabled():
        tensors = (inputs.inputs_embeds, *(pixels for pixels, _ in inputs.media.values()), *network.parameters())
        if any(getattr(tensor, "requires_grad", False) for tensor in tensors):
            raise InputError("gradients cannot flow through a cache; call without one, or under torch.no_grad()")

    packing = pack(
        read_mask(inputs.attention_mask, shape, None if cache is None else cache.lengths), inputs.position_ids
    )
    sequences = _sequences(packing, histories, network.config.context_length)
    if budget.limit is not None:
        pool.shrink()
        need = _footprint(network, inputs, packing, sequences, len(wanted) + final, len(columns) * logits)
        need += 0 if cache is None else pool.bytes_to_extend(sequences, packing.lengths)
        budget.require(need, job := f"a pass over {sum(packing.lengths):,} tokens")
        budget.expect(need, job)
    tokens = _packed_tokens(ids, inputs.inputs_embeds, packing, network)
    placements = _place(inputs, ids, packing, sequences, network, resumable=cache is not None)
    positions, visual = join(placements, network.device)

    seen: dict[Layer, Tensor] = {}

    def observe(layer: Layer, hidden: Tensor) -> None:
        if layer in wanted.values():
            seen[layer] = packing.spread(hidden.clone())  # A later hook may edit the original in place.

    with contextlib.nullcontext() if cache is None else pool.extending(sequences, packing.lengths) as stored:
        hidden = network(
            tokens,
            Batch(Segments.of(packing.lengths, device=network.device), positions, stored, visual),
            observe,
            until,
        )
        scores = packing.spread(network.logits(packing.select(hidden, columns)), columns) if logits else None
    for sequence, length, placement in zip(sequences, packing.lengths, placements, strict=True):
        pool.advance(sequence, length, placement.after)
    return Output(
        scores, packing.spread(hidden) if final else None, {name: seen[layer] for name, layer in wanted.items()}
    )


def _footprint(
    network: Network, inputs: Inputs, packing: Packing, sequences: list[History], layers: int, columns: int
) -> int:
    """Of a pass that returns this many layers, and logits for this many columns. Padding a result copies it twice."""
    config, (rows, width), tokens = network.config, packing.mask.shape, sum(packing.lengths)
    context = max(sequence.length for sequence in sequences) + max(packing.lengths)
    grids, copies = given_grids(inputs.media, config.vision), 1 if packing.mask.all() else 3
    logits = footprint.of_rows(network, rows * columns, config.vocab_size) * copies
    logits += footprint.of_rows(network, rows * columns, min(config.vocab_size, WINDOW // config.hidden_size))
    results = footprint.of_rows(network, rows * width, config.hidden_size) * (layers + copies)
    work = max(footprint.of_tower(network, grids), footprint.of_blocks(network, tokens, context) + logits)
    return work + results + footprint.of_visual_tokens(network, grids)


def _read_ids(inputs: Inputs, network: Network) -> tuple[Integers | None, tuple[int, int]]:
    embeds, width = inputs.inputs_embeds, network.config.hidden_size
    if embeds is not None:
        if not (isinstance(embeds, Tensor) and embeds.is_floating_point() and embeds.shape[2:] == (width,)):
            raise InputError(f"inputs_embeds must be a floating-point tensor of shape [B, T, {width}]")
        shape = embeds.shape
        ids = None if inputs.input_ids is None else integers("input_ids", inputs.input_ids, tuple(shape[:2]))
    elif inputs.input_ids is None or isinstance(inputs.input_ids, (str, Mapping)):
        raise InputError("forward needs input_ids or inputs_embeds; for text, call model(**model.processor(prompts))")
    else:
        ids = integers("input_ids", inputs.input_ids, (None, None))
        shape = torch.Size(ids.shape)
    if not shape.numel():
        raise InputError("the input is empty")
    return ids, (shape[0], shape[1])


def resolve_layers(capture: Any, depth: int) -> dict[Layer, Layer]:
    """Each name that was asked for, with negative indices counted from the front."""
    resolved: dict[Layer, Layer] = {}
    names = capture.tolist() if isinstance(capture, (Tensor, np.ndarray)) else () if capture is None else capture
    for layer in names if isinstance(names, Iterable) and not isinstance(names, str) else [names]:
        if isinstance(layer, str) and layer in ("embed", "final"):
            resolved[layer] = layer
        elif isinstance(layer, numbers.Integral) and not isinstance(layer, bool) and -depth <= int(layer) < depth:
            resolved[int(layer)] = int(layer) % depth
        else:
            raise InputError(
                f'there is no layer {layer!r}; the layers are {-depth} to {depth - 1}, "embed" and "final"'
            )
    return resolved


def _kept_columns(logits_to_keep: Any, width: int) -> Integers:
    keep = integers("logits_to_keep", logits_to_keep, (), (None,))
    if keep.ndim == 0 and keep >= 0:
        return np.arange(width)[-int(keep) :]
    if keep.ndim == 0 or ((keep < -width) | (keep >= width)).any():
        raise InputError(f"logits_to_keep must be a count of last columns (0 for all), or indices into the {width}")
    return keep


def _sequences(packing: Packing, histories: list[History] | None, context: int) -> list[History]:
    if not packing.rows or (histories is None and not packing.mask.any(1).all()):
        raise InputError("a row is empty: its attention_mask is all 0")
    if histories is not None and len(set(packing.rows)) < len(packing.rows):
        raise InputError("position_ids restart within a row, and a cache holds one sequence a row")
    sequences = [History() if histories is None else histories[row] for row in packing.rows]
    longest = max(sequence.length + length for sequence, length in zip(sequences, packing.lengths, strict=True))
    if longest > context:
        raise InputError(f"a sequence reaches {longest:,} tokens, and the model's context holds {context:,}")
    return sequences


def _packed_tokens(ids: Integers | None, embeds: Tensor | None, packing: Packing, network: Network) -> Tensor:
    if embeds is not None:
        return embeds[torch.from_numpy(packing.mask).to(embeds.device)].to(network.device, network.dtype)
    assert ids is not None
    real, size = ids[packing.mask], network.config.vocab_size
    for token in real[(real < 0) | (real >= size)]:
        raise InputError(f"token id {token} is out of range: ids run from 0 to {size - 1}")
    return torch.from_numpy(real).to(network.device)


def _kinds(inputs: Inputs, ids: Integers | None, packing: Packing, network: Network) -> Integers:
    vision, mask = network.config.vision, packing.mask
    types = None
    if inputs.mm_token_type_ids is not None:
        types = integers("mm_token_type_ids", inputs.mm_token_type_ids, mask.shape)[mask]
        if not np.isin(types, (TEXT, *NOUNS)).all():
            raise InputError("mm_token_type_ids must hold 0 for text, 1 for images and 2 for video")
    no_grids = all(grids is None for _, grids in inputs.media.values())
    if vision and not (inputs.inputs_embeds is not None and packing.positions is not None and no_grids):
        if ids is not None:
            return token_kinds(ids[mask], vision)
        if types is not None:
            return types
    return np.full(mask.sum(), TEXT)


def _place(
    inputs: Inputs, ids: Integers | None, packing: Packing, sequences: list[History], network: Network, resumable: bool
) -> list[Placement]:
    kinds, embedded = _kinds(inputs, ids, packing, network), inputs.inputs_embeds is not None
    media = {kind: encode(kind, *given, network, embedded=embedded) for kind, given in inputs.media.items()}
    placements = []
    spans = itertools.pairwise([0, *itertools.accumulate(packing.lengths)])
    for sequence, (start, end) in zip(sequences, spans, strict=True):
        placement = place(kinds[start:end], sequence.cursor, media)
        if (placement.after.image or placement.after.later) and not resumable:
            raise InputError("a sequence ends in the middle of an image or video; was it truncated?")
        if packing.positions is not None:
            given, after = packing.positions[:, start:end], placement.after
            if after.image is None:
                after = dataclasses.replace(after, position=int(given[:, -1].max()) + 1)
            placement = dataclasses.replace(placement, positions=given, after=after)
        placements.append(placement)
    for kind, noun in NOUNS.items():
        if next(media[kind], None):
            raise InputError(f"there are more {noun}s than runs of {noun} tokens; pass each once, with its first token")
    return placements

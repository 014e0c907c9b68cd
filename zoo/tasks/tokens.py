"""transformers' keywords, checked and turned into the tokens, positions and image features of a packed batch."""

import dataclasses
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from zoo.cache.pool import CachedSequence
from zoo.errors import InputError
from zoo.models.network import Network
from zoo.models.positions import NOUNS, TEXT, Placement, place, token_kinds
from zoo.tasks.media import encode
from zoo.tasks.packing import Integers, Packing, integers


@dataclass(frozen=True)
class Inputs:
    input_ids: Any
    inputs_embeds: Tensor | None
    attention_mask: Any
    position_ids: Any
    media: Mapping[int, tuple[Any, Any]]  # the pixels and the grids of each kind
    mm_token_type_ids: Any
    boundaries: Mapping[str, Any] | None = None  # the keywords that say where the sequences of a row begin

    @property
    def needs_gradient(self) -> bool:
        tensors = (self.inputs_embeds, *(pixels for pixels, _ in self.media.values()))
        return any(getattr(tensor, "requires_grad", False) for tensor in tensors)


@dataclass(frozen=True)
class TokenLayout:
    """The tokens of whole sequences, packed end to end, with each sequence's positions and image features."""

    tokens: Tensor  # ids [T] or embeddings [T, H]
    ids: Tensor | None  # [T], unless the caller gave only embeddings
    placements: list[Placement]
    pictures: Integers | None  # [T], with `compare`: an id of each token's picture, which equal pictures share


def read_ids(inputs: Inputs, network: Network) -> tuple[Integers | None, tuple[int, int]]:
    """Checks `input_ids` and `inputs_embeds`. Returns the ids, if there are any, and the shape [B, T]."""
    embeds = inputs.inputs_embeds
    hidden_size = network.config.hidden_size
    if embeds is not None:
        if not (isinstance(embeds, Tensor) and embeds.is_floating_point() and embeds.shape[2:] == (hidden_size,)):
            raise InputError(f"inputs_embeds must be a floating-point tensor of shape [B, T, {hidden_size}]")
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


def sequences_of(packing: Packing, cached: list[CachedSequence] | None, context: int) -> list[CachedSequence]:
    """Returns the cached sequence that each packed one continues, or empty ones if there is no cache."""
    if not packing.rows or (cached is None and not packing.mask.any(1).all()):
        raise InputError("a row is empty: its attention_mask is all 0")
    if cached is not None and len(set(packing.rows)) < len(packing.rows):
        raise InputError("a row holds several sequences, as where position_ids restart, and a cache holds one a row")
    sequences = [CachedSequence() if cached is None else cached[row] for row in packing.rows]
    longest = max(sequence.length + length for sequence, length in zip(sequences, packing.lengths, strict=True))
    if longest > context:
        raise InputError(f"a sequence reaches {longest:,} tokens, and the model's context holds {context:,}")
    return sequences


def _packed_tokens(ids: Integers | None, embeds: Tensor | None, packing: Packing, network: Network) -> Tensor:
    if embeds is not None:
        return embeds[torch.from_numpy(packing.mask).to(embeds.device)].to(network.device, network.dtype)
    assert ids is not None
    packed_ids = ids[packing.mask]
    vocab_size = network.config.vocab_size
    for token in packed_ids[(packed_ids < 0) | (packed_ids >= vocab_size)]:
        raise InputError(f"token id {token} is out of range: ids run from 0 to {vocab_size - 1}")
    return torch.from_numpy(packed_ids).to(network.device)


def _read_types(inputs: Inputs, packing: Packing) -> Integers | None:
    if inputs.mm_token_type_ids is None:
        return None
    types = integers("mm_token_type_ids", inputs.mm_token_type_ids, packing.mask.shape)[packing.mask]
    if not np.isin(types, (TEXT, *NOUNS)).all():
        raise InputError("mm_token_type_ids must hold 0 for text, 1 for images and 2 for video")
    return types


def _kinds(
    inputs: Inputs, ids: Integers | None, types: Integers | None, packing: Packing, network: Network
) -> Integers:
    """Returns whether each real token is text, image or video.

    All count as text if the caller gave embeddings, positions on three axes and no grids: nothing is left to lay out.
    """
    vision = network.config.vision
    no_grids = all(grids is None for _, grids in inputs.media.values())
    if vision and not (inputs.inputs_embeds is not None and packing.has_three_axes and no_grids):
        if ids is not None:
            return token_kinds(ids[packing.mask], vision)
        if types is not None:
            return types
    return np.full(packing.mask.sum(), TEXT)


def _at_positions(placement: Placement, given: Integers, kinds: Integers, sequence: CachedSequence) -> Placement:
    """Returns the placement with the caller's `position_ids` applied.

    Positions on three axes are used as they are. Positions on one axis count tokens, so they only shift the positions
    that were computed, and a picture keeps its layout in time, height and width.
    """
    after = placement.after
    cursor = sequence.cursor
    if len(given) == 3:
        if after.image is None:
            after = dataclasses.replace(after, position=int(given[:, -1].max()) + 1)
        return dataclasses.replace(placement, positions=given, after=after)
    # A picture takes fewer positions than it has tokens. So after a cached picture, position_ids that go on counting
    # tokens are ahead of the cursor, and that difference must not be taken for a shift.
    continues_count = cursor.image is not None or cursor.position < sequence.length == given[0, 0]
    shift = given[0] - np.arange(len(kinds)) - (given[0, 0] if continues_count else cursor.position)
    if np.diff(shift)[(kinds[1:] != TEXT) & (kinds[:-1] != TEXT)].any():
        raise InputError(
            "position_ids of shape [B, T] count tokens, and must rise by 1 within an image or video; "
            "to place its tokens yourself, give [3, B, T]"
        )
    after = dataclasses.replace(after, position=after.position + int(shift[-1]))
    return dataclasses.replace(placement, positions=placement.positions + shift, after=after)


def lay_out(
    inputs: Inputs, ids: Integers | None, packing: Packing, sequences: list[CachedSequence], network: Network,
    *, resumable: bool = False, compare: bool = False,
) -> TokenLayout:  # fmt: skip
    """Packs the tokens, computes their positions, and runs the vision tower on their images and videos.

    With `resumable`, a sequence may end in the middle of a picture, since a cache can continue it. With `compare`,
    equal pictures are encoded once, and the result says which were equal.
    """
    tokens = _packed_tokens(ids, inputs.inputs_embeds, packing, network)
    types = _read_types(inputs, packing)
    kinds = _kinds(inputs, ids, types, packing, network)
    embedded = inputs.inputs_embeds is not None
    origins: dict[int, list[int]] = {kind: [] for kind in NOUNS if compare}
    media = {
        kind: encode(kind, *inputs.media[kind], network, embedded=embedded, origins=origins.get(kind)) for kind in NOUNS
    }
    placements = []
    spans = itertools.pairwise([0, *itertools.accumulate(packing.lengths)])
    for sequence, (start, end) in zip(sequences, spans, strict=True):
        placement = place(kinds[start:end], sequence.cursor, media)
        if (placement.after.image or placement.after.later) and not resumable:
            raise InputError("a sequence ends in the middle of an image or video; was it truncated?")
        if packing.positions is not None:
            placement = _at_positions(placement, packing.positions[:, start:end], kinds[start:end], sequence)
        placements.append(placement)
    for kind, noun in NOUNS.items():
        if next(media[kind], None):
            raise InputError(f"there are more {noun}s than runs of {noun} tokens; pass each once, with its first token")
    if types is not None and network.config.vision and not packing.has_three_axes and (types != kinds).any():
        raise InputError("mm_token_type_ids must mark exactly the image and video tokens of input_ids; or leave it out")
    pictures = np.zeros_like(kinds) if compare else None
    for kind, first_indices in origins.items():
        assert pictures is not None
        pictures[kinds == kind] = np.array(first_indices, np.int64) * len(NOUNS) + kind
    packed_ids = tokens if inputs.inputs_embeds is None else None
    if packed_ids is None and ids is not None:
        packed_ids = torch.from_numpy(ids[packing.mask]).to(network.device)
    return TokenLayout(tokens, packed_ids, placements, pictures)

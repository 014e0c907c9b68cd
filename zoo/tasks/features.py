"""Pooled hidden states of many prompts, packed into passes of a bounded number of tokens."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from zoo.choices import BATCH_TOKENS
from zoo.devices import kind_of
from zoo.errors import InputError, require_count
from zoo.inputs.rows import KEYWORDS, Patches, Row, collate
from zoo.memory import footprint
from zoo.memory.room import Room
from zoo.models.layers import autocast
from zoo.models.network import Network
from zoo.models.positions import token_kinds
from zoo.tasks.capture import Copies
from zoo.tasks.finite import not_finite
from zoo.tasks.forward import Output
from zoo.tasks.layers import Layer, resolve_layers
from zoo.tasks.media import read_media
from zoo.tasks.packing import integers, read_mask
from zoo.tasks.sharing import common_length, read_share

Pool = Literal["last", "mean", "frames"] | None
Item = TypeVar("Item")

POOLS = ("last", "mean", "frames", None)
RAGGED = ("frames", None)
# A pass returns padded results, [B, T, H]. B * T may be up to this many times `batch_tokens`.
_PADDING_FACTOR = 4
_SHARED_PADDING_FACTOR = 32  # With shared prefixes, many more rows fit into one pass.
_KEYS = {"input_ids", "attention_mask", *(name for names in KEYWORDS.values() for name in names)}
_UNUSED_KEYS = {"mm_token_type_ids", "labels", "video_metadata"}


@dataclass(frozen=True)
class Extractor:
    """Runs prompts through the model in batches, and pools the hidden states of the chosen layers."""

    call: Callable[..., Output]  # the model itself, so that its hooks and wrappers act
    network: Network
    layers: list[Layer]
    pool: Pool
    batch_tokens: int
    room: Room
    share: bool | int = False

    @classmethod
    def of(
        cls,
        call: Callable[..., Output],
        network: Network,
        room: Room,
        layers: Any,
        pool: Pool,
        tokens: int | None,
        share_prefix: Any = False,
    ) -> Self:
        if not (names := list(resolve_layers(layers, len(network.decoder.layers)))):
            raise InputError("layers is empty; name at least one")
        if pool not in POOLS:
            raise InputError(f'pool must be "last", "mean", "frames" or None, not {pool!r}')
        if pool == "frames" and network.tower is None:
            raise InputError('pool="frames" needs a model with a vision tower')
        return cls(
            call,
            network,
            names,
            pool,
            read_batch_tokens(tokens, network, room, len(names)),
            room,
            read_share(share_prefix),
        )

    def gather(self, rows: Iterable[Row]) -> dict[Layer, Any]:
        """Returns all rows' features by layer: stacked if each row has one vector, and otherwise as a list."""
        with autocast.off_if_in_conflict(self.network.device, self.network.dtype):
            return self._gather(rows)

    def _gather(self, rows: Iterable[Row]) -> dict[Layer, Any]:
        per_prompt = []
        for index, features in self.run(enumerate(rows)):
            self.require_finite(features, f"the features of prompt {index}")
            per_prompt.append(features)
        gathered: dict[Layer, Any] = {layer: [features[layer] for features in per_prompt] for layer in self.layers}
        if self.pool in RAGGED:
            return gathered
        return {
            layer: torch.stack(vectors) if vectors else self._no_vectors(layer) for layer, vectors in gathered.items()
        }

    def require_finite(self, features: Mapping[Layer, Tensor], name: str) -> None:
        if any(tensor.requires_grad for tensor in features.values()):
            return
        for layer, tensor in features.items():
            if not tensor.is_meta and not tensor.isfinite().all():
                raise not_finite(f"{name} at layer {layer!r}", self.network.dtype)

    def run(self, rows: Iterable[tuple[Item, Row]]) -> Iterator[tuple[Item, dict[Layer, Tensor]]]:
        """Yields each row's item and features, in order. Rows are read lazily, one batch at a time."""
        batch: list[tuple[Item, Row]] = []
        token_count = longest = 0
        padding_factor = _SHARED_PADDING_FACTOR if self.share and not self.room.limited else _PADDING_FACTOR
        for item, row in rows:
            length = len(row.ids)
            shared = self._shared(batch[-1][1], row) if batch else 0
            # The shared prefix is subtracted twice, for this row and for the earlier row that brought it into the
            # batch. So even a prefix that is longer than `batch_tokens` can be shared.
            if batch and (
                token_count + length - 2 * shared > self.batch_tokens
                or max(longest, length) * (len(batch) + 1) > padding_factor * self.batch_tokens
            ):
                yield from self._pass(batch)
                batch = []
                token_count = 0
                longest = 0
                shared = 0
            batch.append((item, row))
            token_count = token_count + length - shared
            longest = max(longest, length)
        if batch:
            yield from self._pass(batch)

    def _shared(self, previous: Row, row: Row) -> int:
        """Returns how many leading tokens `row` shares with the previous row, up to the first picture that differs."""
        if not self.share or self.room.limited:
            return 0
        count = common_length(previous.ids.numpy(), row.ids.numpy())
        vision = self.network.config.vision
        visual_indices = np.flatnonzero(token_kinds(row.ids.numpy(), vision))
        for previous_picture, picture in zip(previous.media, row.media, strict=False):
            if (
                len(visual_indices)
                and vision
                and not (previous_picture.grid == picture.grid and torch.equal(previous_picture.values, picture.values))
            ):
                count = min(count, int(visual_indices[0]))
                break
            visual_indices = (
                visual_indices[math.prod(picture.grid) // vision.spatial_merge_size**2 :] if vision else visual_indices
            )
        return count if self.share is True else min(count, self.share)

    def _pass(self, batch: Sequence[tuple[Item, Row]]) -> Iterator[tuple[Item, dict[Layer, Tensor]]]:
        inputs = collate([row for _, row in batch], 0, self.network.config.vision, self.room)
        captured = self.call(
            **inputs, capture=Copies(self.layers), logits=False, hidden=False, share_prefix=self.share
        ).captured
        for index, (item, row) in enumerate(batch):
            yield item, {layer: self._pooled(hidden[index, : len(row.ids)], row) for layer, hidden in captured.items()}

    def _pooled(self, hidden: Tensor, row: Row) -> Tensor:
        if self.pool == "mean":
            return _mean(hidden)
        if self.pool != "frames":
            return (hidden[-1] if self.pool == "last" else hidden).clone()  # A view would keep the batch in memory.
        vision = self.network.require_tower().config
        tokens_per_frame = [
            math.prod(item.grid[1:]) // vision.spatial_merge_size**2 for item in row.media for _ in range(item.grid[0])
        ]
        visual_indices = torch.from_numpy(np.flatnonzero(token_kinds(row.ids.numpy(), vision))).to(hidden.device)
        return (
            torch.stack([_mean(part) for part in hidden[visual_indices].split(tokens_per_frame)])
            if tokens_per_frame
            else hidden[:0].clone()
        )

    def _no_vectors(self, layer: Layer) -> Tensor:
        shape = (self.network.config.hidden_size,) if layer == "final" else self.network.embedding_shape
        return torch.empty(0, *shape, device=self.network.device, dtype=self.network.dtype)


def read_batch_tokens(tokens: Any, network: Network, room: Room, layers: int) -> int:
    """Checks `batch_tokens`. For None, halves the device's default until a pass fits in the available memory."""
    if tokens is None:
        tokens = BATCH_TOKENS[kind_of(network.device)]
        while tokens > 1 and room.spare(need := _footprint(network, tokens, layers)) < need:
            tokens //= 2
    require_count("batch_tokens", tokens)
    return int(tokens)


def _footprint(network: Network, tokens: int, layer_count: int) -> int:
    """Returns the bytes that a full pass needs in the worst case, where every token is an image token."""
    merge_size = network.config.vision.spatial_merge_size if network.config.vision else 1
    grids = [(1, merge_size, merge_size * tokens)]
    vision_bytes = footprint.of_tower(network, grids) + footprint.of_visual_tokens(network, grids)
    result_bytes = footprint.of_streams(network, _PADDING_FACTOR * tokens * (layer_count + 3))
    return footprint.of_blocks(network, tokens, tokens) + 2 * vision_bytes + result_bytes


def _mean(hidden: Tensor) -> Tensor:
    return hidden.mean(0, dtype=torch.float32).to(hidden.dtype)


def peek_processed(prompts: Any) -> tuple[bool, Any]:
    """Returns whether `prompts` holds outputs of a processor, and the same items to use in place of `prompts`.

    Looking at the first item consumes it if `prompts` is an iterator, so it is chained back in front.
    """
    if isinstance(prompts, Mapping):
        return (True, [prompts]) if "input_ids" in prompts else (False, prompts)
    if isinstance(prompts, (str, bytes, Tensor, np.ndarray)) or not hasattr(prompts, "__iter__"):
        return False, prompts
    rest = iter(prompts)
    first = list(itertools.islice(rest, 1))
    return any(isinstance(item, Mapping) and "input_ids" in item for item in first), itertools.chain(first, rest)


def split(inputs: Mapping[str, Any], network: Network) -> list[Row]:
    """Splits a processor's output into unpadded rows, each with the images and videos that its tokens stand for."""
    if not (isinstance(inputs, Mapping) and "input_ids" in inputs):
        raise InputError("give either prompts or outputs of the processor, not some of each")
    for name in inputs.keys() - _KEYS - _UNUSED_KEYS:
        raise InputError(f"features takes what a processor returns, and {name} is not part of that")
    ids = integers("input_ids", inputs["input_ids"], (None, None))
    mask = read_mask(inputs.get("attention_mask"), (ids.shape[0], ids.shape[1]), None)
    unassigned = {
        kind: _media(kind, inputs.get(pixels), inputs.get(grids), network) for kind, (pixels, grids) in KEYWORDS.items()
    }
    vision = network.config.vision
    rows = []
    for row_ids in (row[row_mask] for row, row_mask in zip(ids, mask, strict=True)):
        kinds = token_kinds(row_ids, vision)
        media = []
        kinds = kinds[kinds > 0]
        while len(kinds) and vision and unassigned[kinds[0]]:  # Tokens that are left over are refused by the pass.
            media.append(unassigned[kinds[0]].popleft())
            kinds = kinds[math.prod(media[-1].grid) // vision.spatial_merge_size**2 :]
        rows.append(Row(torch.from_numpy(row_ids), media))
    if any(unassigned.values()):
        raise InputError("there are more images or videos than runs of their tokens; was a prompt truncated?")
    return rows


def _media(kind: int, pixels: Any, grids: Any, network: Network) -> deque[Patches]:
    if pixels is None and grids is None:
        return deque()
    if pixels is None or grids is None:
        raise InputError(" and ".join(KEYWORDS[kind]) + " go together")
    patches, sizes = read_media(kind, pixels, grids, network.require_tower().config)
    assert patches is not None
    parts = patches.split([math.prod(grid) for grid in sizes])
    return deque(Patches(kind, part, grid) for part, grid in zip(parts, sizes, strict=True))

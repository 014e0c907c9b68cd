"""Pooled hidden states of many prompts, packed into passes of a bounded number of tokens."""

import itertools
import math
import numbers
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from zoo.choices import BATCH_TOKENS
from zoo.devices import kind_of
from zoo.errors import InputError
from zoo.inputs.rows import KEYWORDS, Patches, Row, collate
from zoo.memory import footprint
from zoo.memory.room import Room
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
_PADDING = 4  # Results come back padded, and may take this many times the tokens of a pass.
_SHARED_PADDING = 32
_KEYS = {"input_ids", "attention_mask", *(name for names in KEYWORDS.values() for name in names)}
_UNUSED_KEYS = {"mm_token_type_ids", "labels", "video_metadata"}


@dataclass(frozen=True)
class Extractor:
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
        each = []
        for index, features in self.run(enumerate(rows)):
            self.require_finite(features, f"the features of prompt {index}")
            each.append(features)
        gathered: dict[Layer, Any] = {layer: [features[layer] for features in each] for layer in self.layers}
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
        """Each row's features, in order and with what it came with. Rows are taken as passes need them."""
        batch: list[tuple[Item, Row]] = []
        tokens = longest = 0
        padding = _SHARED_PADDING if self.share and not self.room.limited else _PADDING
        for item, row in rows:
            size, shared = len(row.ids), self._shared(batch[-1][1], row) if batch else 0
            # A shared prefix may be of any length, so it does not count for the row that came with it either.
            if batch and (
                tokens + size - 2 * shared > self.batch_tokens
                or max(longest, size) * (len(batch) + 1) > padding * self.batch_tokens
            ):
                yield from self._pass(batch)
                batch, tokens, longest, shared = [], 0, 0, 0
            batch.append((item, row))
            tokens, longest = tokens + size - shared, max(longest, size)
        if batch:
            yield from self._pass(batch)

    def _shared(self, before: Row, row: Row) -> int:
        """The tokens at the start of `row` that need not run again."""
        if not self.share or self.room.limited:
            return 0
        count, vision = common_length(before.ids.numpy(), row.ids.numpy()), self.network.config.vision
        places = np.flatnonzero(token_kinds(row.ids.numpy(), vision))
        for one, other in zip(before.media, row.media, strict=False):
            if len(places) and vision and not (one.grid == other.grid and torch.equal(one.values, other.values)):
                count = min(count, int(places[0]))
                break
            places = places[math.prod(other.grid) // vision.spatial_merge_size**2 :] if vision else places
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
            return (hidden[-1] if self.pool == "last" else hidden).clone()  # A view would hold the whole pass.
        vision = self.network.require_tower().config
        sizes = [
            math.prod(item.grid[1:]) // vision.spatial_merge_size**2 for item in row.media for _ in range(item.grid[0])
        ]
        places = torch.from_numpy(np.flatnonzero(token_kinds(row.ids.numpy(), vision))).to(hidden.device)
        return torch.stack([_mean(part) for part in hidden[places].split(sizes)]) if sizes else hidden[:0].clone()

    def _no_vectors(self, layer: Layer) -> Tensor:
        shape = (self.network.config.hidden_size,) if layer == "final" else self.network.embedding_shape
        return torch.empty(0, *shape, device=self.network.device, dtype=self.network.dtype)


def read_batch_tokens(tokens: Any, network: Network, room: Room, layers: int) -> int:
    if tokens is None:
        tokens = BATCH_TOKENS[kind_of(network.device)]
        while tokens > 1 and room.spare(need := _footprint(network, tokens, layers)) < need:
            tokens //= 2
    if isinstance(tokens, bool) or not isinstance(tokens, numbers.Integral) or tokens < 1:
        raise InputError(f"batch_tokens must be a positive integer, not {tokens!r}")
    return int(tokens)


def _footprint(network: Network, tokens: int, layers: int) -> int:
    """Of a full pass, every token of which might stand for pixels."""
    side = network.config.vision.spatial_merge_size if network.config.vision else 1
    grids = [(1, side, side * tokens)]
    pixels = footprint.of_tower(network, grids) + footprint.of_visual_tokens(network, grids)
    results = footprint.of_streams(network, _PADDING * tokens * (layers + 3))
    return footprint.of_blocks(network, tokens, tokens) + 2 * pixels + results


def _mean(hidden: Tensor) -> Tensor:
    return hidden.mean(0, dtype=torch.float32).to(hidden.dtype)


def peek_processed(prompts: Any) -> tuple[bool, Any]:
    """Whether these are outputs of a processor, and then an iterator over them; otherwise the prompts."""
    if isinstance(prompts, Mapping):
        return (True, [prompts]) if "input_ids" in prompts else (False, prompts)
    if isinstance(prompts, (str, bytes, Tensor, np.ndarray)) or not hasattr(prompts, "__iter__"):
        return False, prompts
    rest = iter(prompts)
    first = list(itertools.islice(rest, 1))
    return any(isinstance(item, Mapping) and "input_ids" in item for item in first), itertools.chain(first, rest)


def split(inputs: Mapping[str, Any], network: Network) -> list[Row]:
    """The rows of a processor's output."""
    if not (isinstance(inputs, Mapping) and "input_ids" in inputs):
        raise InputError("give either prompts or outputs of the processor, not some of each")
    for name in inputs.keys() - _KEYS - _UNUSED_KEYS:
        raise InputError(f"features takes what a processor returns, and {name} is not part of that")
    ids = integers("input_ids", inputs["input_ids"], (None, None))
    mask = read_mask(inputs.get("attention_mask"), (ids.shape[0], ids.shape[1]), None)
    waiting = {
        kind: _media(kind, inputs.get(pixels), inputs.get(grids), network) for kind, (pixels, grids) in KEYWORDS.items()
    }
    vision, rows = network.config.vision, []
    for real in (row[own] for row, own in zip(ids, mask, strict=True)):
        kinds, media = token_kinds(real, vision), []
        kinds = kinds[kinds > 0]
        while len(kinds) and vision and waiting[kinds[0]]:  # Tokens that are left over are refused by the pass.
            media.append(waiting[kinds[0]].popleft())
            kinds = kinds[math.prod(media[-1].grid) // vision.spatial_merge_size**2 :]
        rows.append(Row(torch.from_numpy(real), media))
    if any(waiting.values()):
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

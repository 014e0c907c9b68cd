"""Many prompts through a head that reads their last token, in passes of a bounded number of tokens."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from zoo.cache.handle import Cache, repeated
from zoo.inputs.rows import Row, collate
from zoo.models.positions import common_length, token_kinds
from zoo.tasks.features import Extractor, Item
from zoo.tasks.last_token import ChosenTokens
from zoo.tasks.layers import Layer


@dataclass(frozen=True, kw_only=True)
class HeadRunner(Extractor):
    """An extractor whose "final" features are fp32 logits: those of the `chosen` tokens, or else the classifier's."""

    chosen: ChosenTokens | None = None

    def _pass(self, batch: Sequence[tuple[Item, Row]]) -> Iterator[tuple[Item, dict[Layer, Tensor]]]:
        for (item, _), logits in zip(batch, self._logits([row for _, row in batch]), strict=True):
            yield item, {"final": logits.float()}

    def _logits(self, rows: Sequence[Row]) -> Tensor:
        return self._call(rows, logits_to_keep=self.chosen or 0, share_prefix=bool(self.share))

    def _call(self, rows: Sequence[Row], **keywords: Any) -> Any:
        inputs = collate(rows, 0, self.network.config.vision, self.room)
        return self.call(**inputs, hidden=False, **keywords).logits

    def _no_vectors(self, layer: Layer) -> Tensor:
        width = len(self.chosen.ids) if self.chosen else len(self.network.require_classifier().weight)
        return torch.empty(0, width, device=self.network.device, dtype=torch.float32)


@dataclass
class CachedPrefix:
    row: Row
    cache: Cache


@dataclass(frozen=True, kw_only=True)
class PrefixedHeadRunner(HeadRunner):
    """Reads `prefix` once, and continues forks of it in every pass. No gradient can flow through it.

    A prompt need not begin with all of the prefix: a token may merge with the text after it, and truncation may reach
    into it. The prefix is then shortened to what all prompts so far share, and read again.
    """

    prefix: CachedPrefix

    def _logits(self, rows: Sequence[Row]) -> Tensor:
        prefix = self.prefix
        length = min(common_length(prefix.row.ids.numpy(), row.ids[:-1].numpy()) for row in rows)
        if length < len(prefix.row.ids):
            prefix.cache = repeated(prefix.cache, 0)
        prefix.row = self._split(prefix.row, length)[0]
        if not length:
            return super()._logits(rows)
        if not prefix.cache.lengths:
            self._call([prefix.row], cache=prefix.cache, logits=False)
        rests = [self._split(row, length)[1] for row in rows]
        return self._call(rests, cache=repeated(prefix.cache, len(rows)), logits_to_keep=self.chosen or 0)

    def _split(self, row: Row, length: int) -> tuple[Row, Row]:
        """Divides a row after `length` tokens. A picture goes with the part in which it begins."""
        vision = self.network.config.vision
        visual_tokens = int((token_kinds(row.ids[:length].numpy(), vision) > 0).sum())
        count = 0
        while vision and visual_tokens > 0:
            visual_tokens -= math.prod(row.media[count].grid) // vision.spatial_merge_size**2
            count += 1
        return Row(row.ids[:length], row.media[:count]), Row(row.ids[length:], row.media[count:])

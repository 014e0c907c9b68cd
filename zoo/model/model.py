"""The object that `zoo.load` returns, and its forward pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from zoo.cache.handle import Cache
from zoo.model.generating import Generating
from zoo.model.retrieval import Retrieval
from zoo.model.scoring import Scoring
from zoo.model.training import Training
from zoo.models.layers import autocast
from zoo.models.positions import IMAGE, VIDEO
from zoo.tasks import score as scoring
from zoo.tasks.forward import Output, Request, forward
from zoo.tasks.keywords import read_keywords
from zoo.tasks.layers import Layer
from zoo.tasks.tokens import Inputs


class Model(Generating, Retrieval, Scoring, Training):
    """A network with its processor and its generation engine. Make one with `zoo.load` or `zoo.from_config`."""

    def forward(
        self,
        input_ids: Tensor | None = None,
        *,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        pixel_values: Tensor | None = None,
        image_grid_thw: Tensor | None = None,
        pixel_values_videos: Tensor | None = None,
        video_grid_thw: Tensor | None = None,
        mm_token_type_ids: Tensor | None = None,
        labels: Tensor | None = None,
        num_items_in_batch: int | Tensor | None = None,
        logits_to_keep: int | Tensor = 0,
        cache: Cache | None = None,
        capture: Layer | Sequence[Layer] = (),
        share_prefix: bool | int = False,
        logits: bool | None = None,
        hidden: bool = True,
        balance_loss: bool | float = False,
        temperature: float = 1.0,
        entropy: bool = False,
        **unsupported: Any,
    ) -> Output:
        """Run padded [B, T] inputs, with transformers' keywords and shapes.

        `cache` is continued and extended. `capture` names layers to return: block indices, "embed", "final" or "all";
        and what happens inside blocks: "attention", "experts" or "expert_weights", or one block's, as in "attention.3".
        `logits=False` skips the head. With `hidden=False` too, a pass with no cache ends at the deepest captured layer.
        `labels` gives the loss, and no logits unless `logits=True`; `balance_loss` adds the router's, with the
        config's weight or this one. `share_prefix` runs once what rows begin with: True finds it, or give its length.
        The labels are scored at `temperature`, and `entropy=True` adds the entropy at each.
        A sequence classifier takes one label for each sequence, and gives one row of logits.
        """
        boundaries = read_keywords(unsupported)
        pool, room = self._runtime.pool(self.network), self._runtime.room
        media = {IMAGE: (pixel_values, image_grid_thw), VIDEO: (pixel_values_videos, video_grid_thw)}
        inputs = Inputs(input_ids, inputs_embeds, attention_mask, position_ids, media, mm_token_type_ids, boundaries)
        request = Request(
            capture, logits, hidden, logits_to_keep, share_prefix, labels, num_items_in_batch, balance_loss,
            temperature, entropy,
        )  # fmt: skip
        if ranks := self._runtime.ranks:
            ranks.agree(inputs, request, getattr(cache, "lengths", None), torch.is_grad_enabled())
        with room.hold(), autocast.off_if_in_conflict(self.device, self.dtype):
            if isinstance(input_ids, scoring.Continuations):
                return scoring.run(self.network, room, input_ids)
            return forward(self.network, pool, room, inputs, cache, request)

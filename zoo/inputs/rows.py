"""One prompt as tensors, and several as the keywords of a forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from zoo.memory.room import Room
from zoo.models.config import VisionConfig
from zoo.models.layers.vision import Grid
from zoo.models.positions import IMAGE, VIDEO, token_kinds

IGNORED = -100  # a label that is not in the loss
# The keywords that carry each kind's patches and grids.
KEYWORDS = {IMAGE: ("pixel_values", "image_grid_thw"), VIDEO: ("pixel_values_videos", "video_grid_thw")}


@dataclass(frozen=True)
class Patches:
    """One image or video."""

    kind: int
    values: Tensor
    grid: Grid


@dataclass(frozen=True)
class Row:
    ids: Tensor  # int64 [T], on the host
    media: Sequence[Patches] = ()  # in the order of their tokens
    labels: Tensor | None = None


def collate(rows: Sequence[Row], pad_id: int, vision: VisionConfig | None, room: Room) -> dict[str, Tensor]:
    """Pads the rows on the right, and returns them as the keywords of a forward pass."""
    with room.on_host.hold(48 * len(rows) * max(len(row.ids) for row in rows), "padding these prompts"):
        ids = pad_sequence([row.ids for row in rows], batch_first=True, padding_value=pad_id)
        mask = pad_sequence([torch.ones_like(row.ids) for row in rows], batch_first=True)
    inputs = {"input_ids": ids, "attention_mask": mask}
    if labels := [row.labels for row in rows if row.labels is not None]:
        inputs["labels"] = pad_sequence(labels, batch_first=True, padding_value=IGNORED)
    for kind, (values_key, grids_key) in KEYWORDS.items():
        if media := [item for row in rows for item in row.media if item.kind == kind]:
            with room.on_host.hold(sum(item.values.nbytes for item in media), "these pictures"):
                inputs[values_key] = torch.cat([item.values for item in media])
            inputs[grids_key] = torch.tensor([item.grid for item in media], device="cpu")
            inputs["mm_token_type_ids"] = torch.from_numpy(token_kinds(ids.numpy(), vision)) * mask
    return inputs

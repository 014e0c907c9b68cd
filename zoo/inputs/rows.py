"""One prompt as tensors, and several as the keywords of a forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from zoo.errors import InputError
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
    sequence_indices: Tensor | None = None  # int64 [T], if it holds several sequences


def joined(rows: Sequence[Row]) -> Row:
    """One row with these as its sequences, none of which sees another."""
    if len(rows) == 1:
        return rows[0]
    labels = [row.labels for row in rows if row.labels is not None]
    return Row(
        torch.cat([row.ids for row in rows]),
        [item for row in rows for item in row.media],
        torch.cat(labels) if labels else None,
        torch.cat([torch.full_like(row.ids, index) for index, row in enumerate(rows)]),
    )


def collate(
    rows: Sequence[Row], pad_id: int, vision: VisionConfig | None, room: Room, side: str = "right"
) -> dict[str, Tensor]:
    """Pads the rows, and returns them as the keywords of a forward pass."""

    def padded(tensors: list[Tensor], value: int = 0) -> Tensor:
        return pad_sequence(tensors, batch_first=True, padding_value=value, padding_side=side)

    with room.on_host.hold(48 * len(rows) * max(len(row.ids) for row in rows), "padding these prompts"):
        ids = padded([row.ids for row in rows], pad_id)
        mask = padded([torch.ones_like(row.ids) for row in rows])
    inputs = {"input_ids": ids, "attention_mask": mask}
    if labels := [row.labels for row in rows if row.labels is not None]:
        if len(labels) < len(rows):
            raise InputError("only some of these rows have labels; give labels=True, or labels in each")
        inputs["labels"] = padded(labels, IGNORED)
    if any(row.sequence_indices is not None for row in rows):
        indices = [torch.zeros_like(row.ids) if row.sequence_indices is None else row.sequence_indices for row in rows]
        inputs["seq_idx"] = padded(indices)
    for kind, (values_key, grids_key) in KEYWORDS.items():
        if media := [item for row in rows for item in row.media if item.kind == kind]:
            with room.on_host.hold(sum(item.values.nbytes for item in media), "these pictures"):
                inputs[values_key] = torch.cat([item.values for item in media])
            inputs[grids_key] = torch.tensor([item.grid for item in media], device="cpu")
            inputs["mm_token_type_ids"] = torch.from_numpy(token_kinds(ids.numpy(), vision)) * mask
    return inputs

"""Give each token its three-axis position, and each image token its features, in pieces of any size.

Text advances all three axes together. An image of h x w tokens that begins at position p keeps time at p, spreads
over p + row and p + column, and the text after it resumes at p + max(h, w). A video is a series of such images,
one for each group of frames, with its timestamp as text before it.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from zoo.errors import InputError
from zoo.models.batch import VisualTokens
from zoo.models.config import VisionConfig
from zoo.models.layers.vision import Grid

TEXT, IMAGE, VIDEO = 0, 1, 2  # As in mm_token_type_ids.
NOUNS = {IMAGE: "image", VIDEO: "video"}


@dataclass(frozen=True)
class EncodedImage:
    height: int  # in tokens
    width: int
    features: Tensor | None  # [height * width, levels, H]; None when the caller supplies the embeddings


Encoded = tuple[EncodedImage, ...]  # an image, or the groups of a video


@dataclass(frozen=True)
class Cursor:
    """Where a sequence stands. It can be in the middle of an image, or of a video."""

    position: int = 0
    image: EncodedImage | None = None
    placed: int = 0  # tokens of that image already placed
    later: Encoded = ()  # the groups of a video that are still to come


@dataclass(frozen=True)
class Placement:
    positions: NDArray[np.int64]  # [3, n]
    visual: list[tuple[int, Tensor]]  # runs of image tokens: the first one's index, and their features
    after: Cursor


def token_kinds(ids: NDArray[np.int64], vision: VisionConfig | None) -> NDArray[np.int64]:
    if vision is None:
        return np.zeros_like(ids)
    return np.select([ids == vision.image_token_id, ids == vision.video_token_id], [IMAGE, VIDEO], TEXT)


def common_length(a: NDArray[np.int64], b: NDArray[np.int64]) -> int:
    """The length of the common prefix of two sequences, which have an integer, or a row of them, for each token."""
    count = min(len(a), len(b))
    differs = (a[:count] != b[:count]).any(tuple(range(1, a.ndim)))
    return int(differs.argmax()) if differs.any() else count


def split_features(features: Tensor | None, grids: Sequence[Grid], side: int) -> Iterator[Encoded]:
    """The tower's output for these grids, by image or video."""
    sizes = [rows * columns // side**2 for groups, rows, columns in grids for _ in range(groups)]
    parts = iter([None] * len(sizes) if features is None else features.split(sizes))
    for groups, rows, columns in grids:
        yield tuple(EncodedImage(rows // side, columns // side, next(parts)) for _ in range(groups))


def place(kinds: NDArray[np.int64], cursor: Cursor, media: Mapping[int, Iterator[Encoded]]) -> Placement:
    """Continue from `cursor` by tokens of these kinds, taking the next of `media[kind]` wherever one begins."""
    count, index = len(kinds), 0
    positions, visual = np.empty((3, count), np.int64), []
    position, image, placed, later = cursor.position, cursor.image, cursor.placed, cursor.later
    while index < count:
        kind = int(kinds[index])
        if image is None and kind == TEXT:
            span = int((kinds[index:] != TEXT).argmax()) or count - index
            positions[:, index : index + span] = np.arange(position, position + span)
            position += span
        else:
            if image is None:
                if later and kind != VIDEO:
                    raise InputError("a video has more groups of frames than runs of video tokens")
                if not (later := later or next(media[kind], ())):
                    noun = NOUNS[kind]
                    raise InputError(f"there are more {noun} tokens than the {noun}s fill; pass their pixels and grids")
                image, later = later[0], later[1:]
            size = image.height * image.width
            span = min(size - placed, count - index)
            if kind == TEXT or (kinds[index : index + span] != kind).any():
                noun = NOUNS.get(kind, "image")
                raise InputError(f"a picture of {image.height} x {image.width} needs {size} {noun} tokens in a row")
            row, column = np.divmod(np.arange(placed, placed + span), image.width)
            positions[:, index : index + span] = position + np.stack([np.zeros_like(row), row, column])
            if image.features is not None:
                visual.append((index, image.features[placed : placed + span]))
            if (placed := placed + span) == size:
                position, image, placed = position + max(image.height, image.width), None, 0
        index += span
    return Placement(positions, visual, Cursor(position, image, placed, later))


def join(placements: Sequence[Placement], device: torch.device) -> tuple[Tensor, VisualTokens | None]:
    """The positions and visual tokens of these pieces, packed end to end."""
    positions = torch.from_numpy(np.concatenate([placement.positions for placement in placements], axis=1))
    return positions.to(device), visual_tokens(placements, device)


def visual_tokens(placements: Sequence[Placement], device: torch.device) -> VisualTokens | None:
    rows, features, start = [], [], 0
    for placement in placements:
        for index, run in placement.visual:
            rows.append(torch.arange(start + index, start + index + len(run), device=device))
            features.append(run)
        start += placement.positions.shape[1]
    return VisualTokens(torch.cat(rows), torch.cat(features)) if rows else None

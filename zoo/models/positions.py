"""Give each token its three-axis position, and each image token its features, in pieces of any size.

Text advances all three axes together. An image of h x w tokens that begins at position p keeps time at p, spreads
over p + row and p + column, and the text after it resumes at p + max(h, w).
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from zoo.errors import InputError
from zoo.models.batch import VisualTokens


@dataclass(frozen=True)
class EncodedImage:
    height: int  # in tokens
    width: int
    features: Tensor | None  # [height * width, levels, H]; None when the caller supplies the embeddings


@dataclass(frozen=True)
class Cursor:
    """Where a sequence stands. It can be in the middle of an image."""

    position: int = 0
    image: EncodedImage | None = None
    done: int = 0  # tokens of that image already placed


@dataclass(frozen=True)
class Placement:
    positions: NDArray[np.int64]  # [3, n]
    visual: list[tuple[int, Tensor]]  # runs of image tokens: the first one's index, and their features
    after: Cursor


def place(is_image: NDArray[np.bool_], cursor: Cursor, images: Iterator[EncodedImage]) -> Placement:
    """Continue from `cursor` by these tokens, taking the next of `images` wherever one begins."""
    count, index = len(is_image), 0
    positions, visual = np.empty((3, count), np.int64), []
    while index < count:
        position, image, done = cursor.position, cursor.image, cursor.done
        if image is None and not is_image[index]:
            span = int(is_image[index:].argmax()) or count - index
            positions[:, index : index + span] = np.arange(position, position + span)
            cursor = Cursor(position + span)
        else:
            image = image or next(images, None)
            if image is None:
                raise InputError(
                    "there are more image tokens than the images fill; pass pixel_values and image_grid_thw"
                )
            size = image.height * image.width
            span = min(size - done, count - index)
            if not is_image[index : index + span].all():
                raise InputError(f"an image of {image.height} x {image.width} needs {size} image tokens in a row")
            row, column = np.divmod(np.arange(done, done + span), image.width)
            positions[:, index : index + span] = position + np.stack([np.zeros_like(row), row, column])
            if image.features is not None:
                visual.append((index, image.features[done : done + span]))
            ended = done + span == size
            cursor = (
                Cursor(position + max(image.height, image.width)) if ended else Cursor(position, image, done + span)
            )
        index += span
    return Placement(positions, visual, cursor)


def join(placements: Sequence[Placement], device: torch.device) -> tuple[Tensor, VisualTokens | None]:
    """The positions and visual tokens of these pieces, packed end to end."""
    rows, features, start = [], [], 0
    for placement in placements:
        for index, run in placement.visual:
            rows.append(torch.arange(start + index, start + index + len(run), device=device))
            features.append(run)
        start += placement.positions.shape[1]
    positions = torch.from_numpy(np.concatenate([placement.positions for placement in placements], axis=1))
    return positions.to(device), VisualTokens(torch.cat(rows), torch.cat(features)) if rows else None

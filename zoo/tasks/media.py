"""transformers' pixel keywords, checked and run through the tower."""

import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from zoo.errors import InputError
from zoo.inputs.rows import KEYWORDS
from zoo.models.config import VisionConfig
from zoo.models.layers.vision import Grid
from zoo.models.network import Network
from zoo.models.positions import IMAGE, Encoded, split_features
from zoo.tasks.packing import integers


def read_media(kind: int, pixels: Any, grids: Any, vision: VisionConfig) -> tuple[Tensor | None, list[Grid]]:
    """Checks the pixels and grids of the images or the videos, and returns them as a tensor and a list."""
    pixels_name, grids_name = KEYWORDS[kind]
    merge_size = vision.spatial_merge_size
    sizes = integers(grids_name, grids, (None, 3))
    if (
        not len(sizes)
        or (sizes < 1).any()
        or (sizes[:, 1:] % merge_size).any()
        or (kind == IMAGE and sizes[:, 0].max() > 1)
    ):
        first = "1" if kind == IMAGE else "a count of groups of frames"
        raise InputError(
            f"each row of {grids_name} must be {first} and two positive multiples of {merge_size}: {sizes.tolist()}"
        )
    if pixels is not None:
        if not isinstance(pixels, (Tensor, np.ndarray)):
            raise InputError(f"{pixels_name} must be one tensor, with all the patches end to end")
        pixels = torch.as_tensor(pixels)
        expected_shape = [int(sizes.prod(1).sum()), vision.patch_values]
        if list(pixels.shape) != expected_shape or not pixels.is_floating_point():
            raise InputError(
                f"{pixels_name} must be floats of shape {expected_shape} for these grids, not {list(pixels.shape)}"
            )
    return pixels, [(frames, rows, columns) for frames, rows, columns in sizes.tolist()]


def given_grids(media: Mapping[int, tuple[Any, Any]], vision: VisionConfig | None) -> list[Grid]:
    given = [(kind, grids) for kind, (_, grids) in media.items() if grids is not None]
    return [grid for kind, grids in given for grid in read_media(kind, None, grids, vision)[1]] if vision else []


def first_equals(patches: Tensor | None, sizes: Sequence[Grid]) -> list[int]:
    """Returns, for each picture, the index of the first picture with the same grid and pixels."""
    if patches is None:
        return [sizes.index(size) for size in sizes]
    parts = patches.detach().cpu().contiguous().split([math.prod(size) for size in sizes])
    first_indices = list[int]()
    by_checksum: dict[tuple[Grid, int], int] = {}  # Checksums avoid comparing every pair of pictures.
    for index, (size, part) in enumerate(zip(sizes, parts, strict=True)):
        first = by_checksum.setdefault((size, zlib.crc32(part.view(torch.uint8).numpy().data)), index)
        first_indices.append(first if first != index and torch.equal(parts[first], part) else index)
    return first_indices


def encode(
    kind: int, pixels: Any, grids: Any, network: Network, *, embedded: bool, origins: list[int] | None = None
) -> Iterator[Encoded]:
    """Yields the vision tower's features for each image or video.

    The tower runs once for all of them, when the first is requested. With `embedded` (the caller gave `inputs_embeds`),
    the pixels may be missing, and the grids then only give the layout.

    If `origins` is a list, equal pictures are encoded once. For every visual token, the index of the first picture that
    equals the token's picture is appended to the list.
    """
    if pixels is None and grids is None:
        return
    tower = network.require_tower()
    if grids is None or (pixels is None and not embedded):
        raise InputError(" and ".join(KEYWORDS[kind]) + " go together")
    patches, sizes = read_media(kind, pixels, grids, tower.config)
    first_indices = list(range(len(sizes)))
    merge_size = tower.config.spatial_merge_size
    if origins is not None:
        first_indices = first_equals(patches, sizes)
        origins += [first for first in first_indices for _ in range(math.prod(sizes[first]) // merge_size**2)]
    distinct = list(dict.fromkeys(first_indices))
    if patches is not None and len(distinct) < len(sizes):
        parts = patches.split([math.prod(size) for size in sizes])
        patches = torch.cat([parts[index] for index in distinct])
    sizes = [sizes[index] for index in distinct]
    features = None if patches is None else tower(patches.to(network.device, network.dtype), sizes)
    encoded = dict(zip(distinct, split_features(features, sizes, merge_size), strict=True))
    for index in first_indices:
        yield encoded[index]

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
    (pixels_name, grids_name), side = KEYWORDS[kind], vision.spatial_merge_size
    sizes = integers(grids_name, grids, (None, 3))
    if not len(sizes) or (sizes < 1).any() or (sizes[:, 1:] % side).any() or (kind == IMAGE and sizes[:, 0].max() > 1):
        first = "1" if kind == IMAGE else "a count of groups of frames"
        raise InputError(
            f"each row of {grids_name} must be {first} and two positive multiples of {side}: {sizes.tolist()}"
        )
    if pixels is not None:
        if not isinstance(pixels, (Tensor, np.ndarray)):
            raise InputError(f"{pixels_name} must be one tensor, with all the patches end to end")
        pixels, expected = torch.as_tensor(pixels), [int(sizes.prod(1).sum()), vision.patch_values]
        if list(pixels.shape) != expected or not pixels.is_floating_point():
            raise InputError(
                f"{pixels_name} must be floats of shape {expected} for these grids, not {list(pixels.shape)}"
            )
    return pixels, [(frames, rows, columns) for frames, rows, columns in sizes.tolist()]


def given_grids(media: Mapping[int, tuple[Any, Any]], vision: VisionConfig | None) -> list[Grid]:
    given = [(kind, grids) for kind, (_, grids) in media.items() if grids is not None]
    return [grid for kind, grids in given for grid in read_media(kind, None, grids, vision)[1]] if vision else []


def first_equals(patches: Tensor | None, sizes: Sequence[Grid]) -> list[int]:
    """For each picture, the first one with the same grid and pixels."""
    if patches is None:
        return [sizes.index(size) for size in sizes]
    parts, firsts = patches.detach().cpu().contiguous().split([math.prod(size) for size in sizes]), list[int]()
    by_checksum: dict[tuple[Grid, int], int] = {}  # Comparing every pair would take time in the square of their number.
    for index, (size, part) in enumerate(zip(sizes, parts, strict=True)):
        first = by_checksum.setdefault((size, zlib.crc32(part.view(torch.uint8).numpy().data)), index)
        firsts.append(first if first != index and torch.equal(parts[first], part) else index)
    return firsts


def encode(
    kind: int, pixels: Any, grids: Any, network: Network, *, embedded: bool, origins: list[int] | None = None
) -> Iterator[Encoded]:
    """The tower runs when the first is taken, once for all. With `embedded` inputs, grids alone give the layout.

    Given `origins`, equal pictures run once, and each of their tokens adds to it the first picture that equals its own.
    """
    if pixels is None and grids is None:
        return
    tower = network.require_tower()
    if grids is None or (pixels is None and not embedded):
        raise InputError(" and ".join(KEYWORDS[kind]) + " go together")
    patches, sizes = read_media(kind, pixels, grids, tower.config)
    firsts, side = list(range(len(sizes))), tower.config.spatial_merge_size
    if origins is not None:
        firsts = first_equals(patches, sizes)
        origins += [first for first in firsts for _ in range(math.prod(sizes[first]) // side**2)]
    distinct = list(dict.fromkeys(firsts))
    if patches is not None and len(distinct) < len(sizes):
        parts = patches.split([math.prod(size) for size in sizes])
        patches = torch.cat([parts[index] for index in distinct])
    sizes = [sizes[index] for index in distinct]
    features = None if patches is None else tower(patches.to(network.device, network.dtype), sizes)
    yield from map(dict(zip(distinct, split_features(features, sizes, side), strict=True)).__getitem__, firsts)

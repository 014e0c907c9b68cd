"""Candidate tiles for attention, as queries x keys. The first of each list is the guess; none has been timed by us.

A tile has 16 rows or more for each warp, so that Triton lays the warps along the rows, and the softmax of a row stays
within one warp. That is worth a few spilled registers. There are two exceptions: a decode step has too few rows, and
the gradients of heads of 256 have too many sums.
"""

from dataclasses import replace

import torch
from torch import Tensor

from zoo.errors import KernelError
from zoo.kernels.gpu.launch import card
from zoo.kernels.gpu.tiles import Tile, padded, scalar_dots

# By the least shared memory of a card, and then by the padded width of a head.
_FORWARD = {
    200_000: {  # H100 and B200
        64: [Tile(128, 64, 8, 3), Tile(128, 128, 8, 3), Tile(64, 64, 4, 3)],
        128: [Tile(128, 64, 8, 3), Tile(128, 128, 8, 2), Tile(64, 64, 4, 3)],
        256: [Tile(128, 64, 8, 2), Tile(128, 32, 8, 3), Tile(64, 32, 4, 3)],
    },
    99_000: {  # A100, and the desktop cards since Ampere
        64: [Tile(128, 64, 8, 3), Tile(128, 32, 4, 3), Tile(64, 64, 4, 3)],
        128: [Tile(128, 32, 8, 3), Tile(128, 64, 8, 2), Tile(64, 32, 4, 3)],
        256: [Tile(64, 32, 4, 2), Tile(64, 16, 4, 2)],
    },
    0: {  # AMD
        64: [Tile(128, 32, 8, 1), Tile(64, 32, 8, 1)],
        128: [Tile(64, 32, 8, 1), Tile(128, 32, 8, 1)],
        256: [Tile(32, 16, 8, 1)],
    },
}
# A program of either backward kernel holds two tiles of [rows, D] and one or two fp32 sums of that size.
_BACKWARD = {
    200_000: {
        64: [Tile(128, 32, 8, 3), Tile(64, 64, 4, 2)],
        128: [Tile(128, 32, 8, 2), Tile(64, 32, 4, 2)],
        256: [Tile(64, 16, 8, 2), Tile(16, 16, 8, 2)],
    },
    99_000: {
        64: [Tile(128, 32, 8, 2), Tile(64, 32, 4, 2)],
        128: [Tile(128, 16, 8, 2), Tile(64, 16, 4, 2)],
        256: [Tile(16, 16, 8, 1)],
    },
    0: {64: [Tile(64, 32, 8, 1)], 128: [Tile(32, 32, 8, 1)], 256: [Tile(16, 16, 8, 1)]},
}
_SCALAR = Tile(16, 16, 8, 1)


def _look_up(table: dict[int, dict[int, list[Tile]]], q: Tensor, k: Tensor) -> list[Tile]:
    if q.shape[2] > 256:
        raise KernelError(f'the triton kernels take heads of up to 256, not {q.shape[2]}; use kernels="reference"')
    if scalar_dots(q) or k.dtype == torch.float32:
        return [_SCALAR]
    by_head = next(tiles for least, tiles in table.items() if card(q.device).shared_memory >= least)
    tiles = by_head[max(64, padded(q.shape[2]))]
    spills_much = card(q.device).capability >= 100 and q.shape[2] > 128  # The first guesses do, on Blackwell.
    return [*tiles[1:], tiles[0]] if spills_much else tiles


def parts_of_sums(q: Tensor, tile: Tile) -> int:
    """Without Hopper's warp groups, Triton lays the warps along a product's longer side. So wide sums are cut up."""
    gpu = card(q.device)
    follows_the_longer_side = gpu.nvidia and gpu.capability // 10 not in (9, 10) and not scalar_dots(q)
    return max(1, padded(q.shape[2]) // tile.rows) if follows_the_longer_side and tile.rows >= 16 * tile.warps else 1


def forward_tiles(q: Tensor, k: Tensor) -> list[Tile]:
    return _look_up(_FORWARD, q, k)


def require_room_for_gradients(q: Tensor) -> None:
    if q.dtype == torch.float32 and q.shape[2] > 128 and card(q.device).shared_memory < 99_000:
        raise KernelError("this card has too little shared memory for fp32 gradients of such wide heads; use 16 bits")


def backward_tiles(q: Tensor) -> list[Tile]:
    require_room_for_gradients(q)
    return _look_up(_BACKWARD, q, q)


def paged_tiles(q: Tensor, k: Tensor, rows: int | None) -> list[Tile]:
    """For segments that each fit a tile of `rows`, or else for any. `splits` is the programs for a multiprocessor.

    Looking up a page takes a stage of its own, so twice the stages keep as many keys in flight.
    """
    tiles = forward_tiles(q, k)
    if rows and tiles != [_SCALAR]:
        columns = min(64, (8192 if card(q.device).shared_memory > 160_000 else 4096) // padded(q.shape[2]))
        # On sm_100, four warps spill the sums of 64 rows of 256 channels.
        is_crowded = card(q.device).capability // 10 == 10 and rows * padded(q.shape[2]) > 8192
        first = Tile(rows, columns, max(8 if is_crowded else 4, rows // 16), 3 if card(q.device).nvidia else 1)
        tiles = [first, replace(first, splits=2), replace(first, columns=max(16, columns // 2), warps=first.warps // 2)]
        tiles = tiles[: 2 if rows * padded(q.shape[2]) > 4096 else 3]
    return [replace(tile, stages=2 * tile.stages - 1, splits=2 * tile.splits) for tile in tiles]

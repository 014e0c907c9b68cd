"""Candidate tiles for the loops of `product.py`. The first of each list is the guess, and none has been timed by us."""

from dataclasses import dataclass, replace
from typing import Self

import torch
import triton
from torch import Tensor

from zoo.devices import dtype_name
from zoo.kernels.gpu.launch import Card, card
from zoo.kernels.gpu.matrix import bits_per_weight, storage_name
from zoo.kernels.gpu.tiles import MIN_DOT, Tile, padded, scalar_dots
from zoo.kernels.quantized import Matrix, format_of

_MOST_SPLITS = 16


@dataclass(frozen=True)
class Product:
    """All that the choice of a tile depends on, besides the number of rows."""

    card: Card
    dtype: torch.dtype  # of the inputs
    scalar: bool  # whether the matrix units are of no use
    storage: str
    bits: int  # of one weight
    run: int  # the weights that one thread loads at a time, and that share a scale
    outputs: int
    depth: int
    matrices: int  # 2 for gate and up, which one program reads together

    @classmethod
    def of(cls, x: Tensor, weight: Matrix, outputs: int, gated: bool) -> Self:
        bits, format = bits_per_weight(weight), format_of(weight)
        if format and format.packing and not format.packing.is_plain_nibbles:
            run, bits = 16, 8  # Each four weights are loaded as a word.
        else:
            run = min(128 // bits, format.group if format else 16)
        sizes = outputs, weight.shape[-1], 1 + gated
        return cls(card(x.device), x.dtype, scalar_dots(x), storage_name(weight), bits, run, *sizes)

    def __str__(self) -> str:
        inputs = "" if self.storage == dtype_name(self.dtype) else f" by {dtype_name(self.dtype)}"
        return f"{'2 of ' * (self.matrices - 1)}{self.outputs} x {self.depth} {self.storage}{inputs}"

    @property
    def quantized(self) -> bool:
        return self.bits < 16

    def fit(self, tile: Tile) -> Tile:
        """The tile, with as many of its stages as the card's shared memory holds, and a shorter step if need be."""
        tile = replace(tile, step=min(tile.step, max(32, padded(self.depth))))
        while self._shared_memory(tile) > self.card.shared_memory and (tile.stages > 1 or tile.step > 32):
            shallow = tile.stages <= 2 and tile.step > 32
            tile = replace(tile, step=tile.step // 2) if shallow else replace(tile, stages=tile.stages - 1)
        return tile

    def _shared_memory(self, tile: Tile) -> int:
        weights = self.matrices * tile.columns * tile.step
        stage = weights * (self.bits + self.quantized) // 8 + tile.rows * tile.step * self.dtype.itemsize
        widened = weights * self.dtype.itemsize if self.bits != 8 * self.dtype.itemsize else 0
        return tile.stages * stage + widened + 1024


def distinct(*tiles: Tile) -> list[Tile]:
    return list(dict.fromkeys(tiles))


def for_one_row(product: Product, repeats: int = 1) -> list[Tile]:
    """For `repeats` products with one row each. Programs narrow until every multiprocessor has two.

    A thread loads 16 bytes of each of several weight rows, which share the work of widening its inputs.
    """
    run, depth, cores = product.run, product.depth, product.card.multiprocessors
    steps = [lanes * run for lanes in (128, 64, 32, 16)]
    step = next((step for step in steps if -depth % step <= depth // 8), min(steps[-1], max(32, padded(depth))))
    lanes, outputs = step // run, repeats * product.outputs
    rows_of_a_thread = (8 if product.bits == 4 else 4) // product.matrices
    columns = 128 // lanes * rows_of_a_thread
    while columns * lanes > 32 * rows_of_a_thread and columns > rows_of_a_thread and outputs < 2 * columns * cores:
        columns //= 2
    warps = columns * lanes // (32 * rows_of_a_thread)
    while columns > 1 and outputs < columns * cores:
        columns //= 2
    first = Tile(1, columns, max(1, min(warps, columns * lanes // 32)), 3 if product.quantized else 1, step)
    return distinct(
        product.fit(first),
        product.fit(replace(first, stages=4 - first.stages)),
        product.fit(replace(first, warps=2 * first.warps)),
        product.fit(replace(first, columns=max(1, columns // 2))),
    )


def for_few_rows(product: Product, rows: int) -> list[Tile]:
    """For up to 16, 32 or 64 rows, whose time goes to reading the weights. K is split until the card is full.

    Narrow tiles need no split, which costs a launch. Wide ones read the inputs less often, and widen more cheaply.
    """
    cores = product.card.multiprocessors

    def tile(columns: int, step: int, stages: int, programs: int = cores) -> Tile:
        fitted = product.fit(Tile(rows, columns, min(4, max(2, columns // 16)), stages, step))
        steps = triton.cdiv(product.depth, fitted.step)
        wanted = min(_MOST_SPLITS, steps, triton.cdiv(programs, triton.cdiv(product.outputs, columns)))
        return replace(fitted, splits=triton.cdiv(steps, max(1, steps // wanted)) if wanted > 1 else 1)

    def fills_the_card(tile: Tile) -> bool:
        return tile.splits * triton.cdiv(product.outputs, tile.columns) >= cores

    if product.scalar:
        return distinct(replace(tile(MIN_DOT, 32, 3), warps=4), replace(tile(32, 32, 2), warps=4))
    if product.quantized:
        step = 256 // product.matrices
        tiles = [tile(64, step, 4, 2 * cores), tile(32, step, 4), tile(64, 128, 4, 4 * cores), tile(16, 128, 4)]
    else:
        tiles = [tile(64, 128 // product.matrices, 5), tile(32, 256 // product.matrices, 4), tile(16, 256, 5)]
        tiles = [*sorted(tiles, key=lambda tile: tile.splits > 1), tile(64, 64, 4, 3 * cores), tile(16, 128, 4)]
    return distinct(*sorted(tiles, key=lambda tile: not fills_the_card(tile)))[:4]


def for_many_rows(product: Product, rows: float) -> list[Tile]:
    """For up to `rows` rows to a matrix, whose time goes to arithmetic. The first is the largest that they fill."""
    if product.scalar:
        return [product.fit(Tile(32, 32, 4, 3, 32 if product.quantized else 16))]
    is_large = product.card.shared_memory > 200_000 and not product.quantized
    per_matrix = 128 // product.matrices
    tiles = [
        Tile(128, per_matrix * (2 if is_large else 1), 8, 4, 64),
        Tile(128, per_matrix, 8 if product.quantized else 4, 3, 64 if is_large else 32),
        Tile(64, 64, 4, 4, 64),
    ]
    if rows < 128:
        tiles = [tiles[2], Tile(32, 64, 4, 4, 64), tiles[0]]
    return distinct(*map(product.fit, tiles))


def for_float8_units(product: Product, rows: float) -> list[Tile]:
    """A step is one block of the scales."""
    side = int(min(128, max(MIN_DOT, rows)))
    tiles = [Tile(side, 128 // product.matrices, 8, 4, 128), Tile(min(64, side), 64, 4, 4, 128)]
    most_stages = [product.card.shared_memory // ((product.matrices * t.columns + t.rows) * 128 + 2048) for t in tiles]
    fitted = [replace(tile, stages=min(tile.stages, most)) for tile, most in zip(tiles, most_stages, strict=True)]
    prefers_large = rows > 64 and product.card.capability // 10 != 10  # On a B200, the large one spills.
    return distinct(*(fitted if prefers_large else reversed(fitted)))

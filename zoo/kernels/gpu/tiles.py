"""Tile sizes by card. They are chosen to fit shared memory and registers; none has been timed on a GPU."""

from dataclasses import dataclass

import torch
import triton

from zoo.errors import KernelError
from zoo.kernels.gpu.launch import card

MIN_DOT = 16  # The least side that tl.dot takes.


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    warps: int
    stages: int


# Queries x keys, by the bytes in one head (padded to a power of two). The key and value tiles take
# 2 * stages * columns * bytes of shared memory, and the fp32 accumulator rows * D / (32 * warps) registers a thread.
_ATTENTION = {
    # H100, B200: 227 kB, and matrix units that read keys from shared memory.
    200_000: {128: Tile(128, 64, 8, 3), 256: Tile(128, 64, 8, 3), 512: Tile(64, 32, 8, 2), 1024: Tile(16, 16, 8, 2)},
    # A100: 163 kB. Keys pass through registers, so 128 queries would spill.
    160_000: {128: Tile(128, 64, 8, 3), 256: Tile(64, 32, 4, 3), 512: Tile(64, 32, 8, 2), 1024: Tile(16, 16, 8, 2)},
    # Ampere, Ada and Blackwell desktop cards: 99 kB.
    99_000: {128: Tile(128, 64, 8, 2), 256: Tile(64, 32, 8, 2), 512: Tile(32, 16, 8, 2), 1024: Tile(16, 16, 8, 1)},
    # Turing and AMD: 64 kB.
    0: {128: Tile(64, 32, 4, 1), 256: Tile(32, 32, 4, 1), 512: Tile(16, 16, 4, 1), 1024: Tile(16, 16, 8, 1)},
}


def padded(size: int) -> int:
    return max(MIN_DOT, triton.next_power_of_2(size))


def scalar_dots(x: torch.Tensor) -> bool:
    """Whether products with `x` miss the matrix units. Both operands then take registers, so tiles must be small."""
    return x.dtype == torch.float32 or not card(x.device).matrix_units


def all_registers(x: torch.Tensor) -> dict[str, int]:
    """For large tiles. Left to itself, NVIDIA's assembler spills a few values to fit one more program on a core."""
    return {"maxnreg": 255} if card(x.device).nvidia else {}


def wide_program(x: torch.Tensor) -> dict[str, int]:
    """256 threads, with all the registers that they can have."""
    return {"num_warps": 256 // card(x.device).warp_size, **all_registers(x)}


def streaming_tile(device: torch.device, outputs: int, depth: int, weights_per_value: int) -> tuple[int, int, int]:
    """For one row of inputs: a program's outputs, its step along `depth`, and its warps.

    A thread keeps 16 sums, or more of packed weights, so that it loads 16 bytes at a time.
    Programs narrow until there are two for every multiprocessor.
    """
    sums = 16 * weights_per_value
    step = min(32 * sums, padded(depth))
    columns = 128 * sums // step
    while columns > 1 and outputs < 2 * columns * card(device).multiprocessors:
        columns, step = columns // 2, min(2 * step, padded(depth))
    return columns, step, max(1, columns * step // (32 * sums))


def attention_tile(q: torch.Tensor, k: torch.Tensor) -> Tile:
    if q.shape[2] > 256:
        raise KernelError(f'the triton kernels take heads of up to 256, not {q.shape[2]}; use kernels="reference"')
    shared_memory = card(q.device).shared_memory
    by_head = next(tiles for least, tiles in _ATTENTION.items() if shared_memory >= least)
    head = max(128, padded(q.shape[2]) * max(q.element_size(), k.element_size()))
    return by_head[1024 if scalar_dots(q) else head]


def attention_backward_tile(q: torch.Tensor) -> Tile:
    """A program holds two tiles of [rows, D] and two fp32 sums of that size, so rows shrink as heads grow."""
    if q.dtype == torch.float32 and q.shape[2] > 128 and card(q.device).shared_memory < 99_000:
        raise KernelError("this card has too little shared memory for fp32 gradients of such wide heads; use 16 bits")
    if scalar_dots(q):
        return Tile(16, 16, 8, 1)
    rows = min(64, 4096 // padded(q.shape[2]))
    return Tile(rows, min(32, rows), 8, 2 if card(q.device).shared_memory > 99_000 else 1)

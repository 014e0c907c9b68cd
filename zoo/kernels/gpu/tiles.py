"""What all kernels' tiles have in common. Each kernel lists its own candidates, and `tuning.py` chooses among them."""

from dataclasses import dataclass

import torch
import triton

from zoo.kernels.gpu.launch import card

MIN_DOT = 16  # The least side that tl.dot takes.


@dataclass(frozen=True)
class Tile:
    """A program owns `rows` x `columns`, and goes along the summed axis by `step`. That axis is cut into `splits`."""

    rows: int
    columns: int
    warps: int
    stages: int
    step: int = 1
    splits: int = 1

    def __str__(self) -> str:
        sides = " x ".join(map(str, (self.rows, self.columns, self.step)[: 2 + (self.step > 1)]))
        return f"{sides}, {self.warps} warps, {self.stages} stages" + f", {self.splits} splits" * (self.splits > 1)

    def options(self, device: torch.device) -> dict[str, int]:
        """For a launch. Warps are counted in 32 threads, also on a card whose warps have 64."""
        warps = max(1, self.warps * 32 // card(device).warp_size)
        return {"num_warps": warps, "num_stages": self.stages, **all_registers(device)}


def padded(size: int) -> int:
    return max(MIN_DOT, triton.next_power_of_2(size))


def scalar_dots(x: torch.Tensor) -> bool:
    """Whether products with `x` miss the matrix units. Both operands then take registers, so tiles must be small."""
    return x.dtype == torch.float32 or not card(x.device).matrix_units


def all_registers(device: torch.device) -> dict[str, int]:
    """Left to itself, NVIDIA's assembler spills a few values to fit one more program on a multiprocessor."""
    return {"maxnreg": 255} if card(device).nvidia else {}

"""Rotary angles from positions: plain, YaRN, and interleaved M-RoPE."""

import math

import torch
from torch import Tensor

from zoo.kernels.cpu.recording import is_recording
from zoo.models.config import RopeConfig


class Rope:
    """Not a module: its frequencies must stay fp32 whatever `model.to(dtype)` does to buffers."""

    def __init__(self, config: RopeConfig) -> None:
        self.config = config
        self._tables: dict[torch.device, tuple[Tensor, Tensor]] = {}

    def angles(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Positions [3, T] to fp32 cosines and sines, each [T, width / 2]."""
        device = positions.device
        if device not in self._tables:
            self._tables[device] = frequencies(self.config).to(device), self._axes().to(device)
        speeds, axes = self._tables[device]
        factor = self.config.yarn.attention_factor if self.config.yarn else 1
        if is_recording():
            from zoo.kernels.cpu import glue

            return glue.angles(positions, speeds, axes, factor)
        turns = positions.T.index_select(1, axes) * speeds
        if turns.is_cpu:  # Rounded from fp64, they do not depend on the library, and so equal a recorded step's.
            turns = turns.double()
        cos, sin = turns.cos().float(), turns.sin().float()
        return (cos, sin) if factor == 1 else (cos * factor, sin * factor)

    def _axes(self) -> Tensor:
        """Frequencies take time, height and width in turn. When an axis has had its share, time stands in."""
        shares = self.config.sections or (0, 0, 0)
        return torch.tensor(
            [i % 3 if i // 3 < shares[i % 3] else 0 for i in range(self.config.width // 2)], device="cpu"
        )


def frequencies(config: RopeConfig) -> Tensor:
    """Radians per position, [width / 2]. Made on the CPU, so that every device gets the same bits."""
    pair = torch.arange(config.width // 2, dtype=torch.float32, device="cpu")
    speeds = 1 / config.theta ** (2 * pair / config.width)
    if not (yarn := config.yarn):
        return speeds

    # YaRN slows the pairs that turn less than beta_slow times over the trained length, keeps those that turn more
    # than beta_fast times, and blends the ones between.
    def pair_turning(times: float) -> float:
        return config.width / 2 * math.log(yarn.original_length / (math.tau * times), config.theta)

    kept, slowed = pair_turning(yarn.beta_fast), pair_turning(yarn.beta_slow)
    if yarn.truncate:
        kept, slowed = math.floor(kept), math.ceil(slowed)
    kept, slowed = max(kept, 0), min(slowed, config.width - 1)
    return speeds.lerp(speeds / yarn.factor, ((pair - kept) / (slowed - kept or 0.001)).clamp(0, 1))

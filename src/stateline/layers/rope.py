"""Rotary position embeddings (RoPE)."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from stateline.kernels import Step


@dataclass(frozen=True)
class Rope:
    """Rotates channel i of a head with channel i + len(frequencies); the rest pass through."""

    frequencies: tuple[float, ...]  # radians per position
    magnitude: float = 1.0  # YaRN lengthens the rotated vectors


class RopeAngles(nn.Module):
    """The cosines and sines of a step's positions, computed once for all its layers."""

    frequencies: Tensor

    def __init__(self, rope: Rope) -> None:
        super().__init__()
        self.register_buffer("frequencies", torch.tensor(rope.frequencies, dtype=torch.float32))
        self.magnitude = rope.magnitude

    def of_step(self, step: Step) -> Tensor:
        return self(step.positions)

    def forward(self, positions: Tensor) -> Tensor:
        angles = positions[:, None] * self.frequencies
        return torch.stack((angles.cos(), angles.sin()), dim=1) * self.magnitude

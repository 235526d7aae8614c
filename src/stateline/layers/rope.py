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
    axes: Tensor

    def __init__(self, rope: Rope) -> None:
        super().__init__()
        self.register_buffer("frequencies", torch.tensor(rope.frequencies, dtype=torch.float32))
        self.magnitude = rope.magnitude

    def of_step(self, step: Step) -> Tensor:
        return self(step.positions)

    def set_axes(self, axes: tuple[int, ...]) -> None:
        """Let positions have several axes, as in M-RoPE. Each frequency turns with one of them."""
        self.register_buffer("axes", torch.tensor(axes))

    def forward(self, positions: Tensor) -> Tensor:
        """`positions` are [token], or [token, axis]."""
        by_frequency = positions[:, None] if positions.dim() == 1 else positions[:, self.axes]
        angles = by_frequency * self.frequencies
        both = angles.new_empty(len(angles), 2, angles.shape[1])
        torch.cos(angles, out=both[:, 0])
        torch.sin(angles, out=both[:, 1])
        return both if self.magnitude == 1 else both * self.magnitude

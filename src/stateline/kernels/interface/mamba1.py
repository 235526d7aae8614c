"""Mamba-1's selective scan."""

from typing import NamedTuple, Protocol

from torch import Tensor

from stateline.kernels.arena import Tiles
from stateline.kernels.step import Step


class Mamba1Weights(NamedTuple):
    a: Tensor  # [channel, state], negative
    dt_bias: Tensor  # [channel]
    skip: Tensor  # [channel]


class Mamba1Memory(NamedTuple):
    """The folded state, and a ring of the inputs since, by blocks of channels.

    Each block keeps its own copy of b, so that no block waits for another before it writes.
    """

    state: Tiles  # a tile a block: [channel, state]
    ring: Tiles  # a tile a block: [entry, the block's x, then its dt, then b]


class Mamba1Kernels(Protocol):
    def mamba1_scan(
        self,
        x: Tensor,
        dt: Tensor,
        b: Tensor,
        c: Tensor,
        gate: Tensor,
        weights: Mamba1Weights,
        memory: Mamba1Memory,
        step: Step,
    ) -> Tensor:
        """For each channel: s = s * exp(a * t) + t * x * b, and y = (s . c + skip * x) silu(gate).

        t is softplus(dt + dt_bias). `b` and `c` are [token, state], and the rest [token, channel].
        """

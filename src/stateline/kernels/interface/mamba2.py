"""The Mamba-2 recurrence (SSD)."""

from typing import NamedTuple, Protocol

from torch import Tensor

from stateline.kernels.arena import Tiles
from stateline.kernels.step import Step


class Mamba2Weights(NamedTuple):
    a_log: Tensor  # [head], as are the next two
    dt_bias: Tensor
    skip: Tensor
    dt_limits: tuple[float, float]


class Mamba2Memory(NamedTuple):
    """The folded state, and a ring of the inputs since."""

    state: Tiles  # a tile a head: [channel, state]
    x: Tiles  # a tile a head: [entry, channel]
    b: Tiles  # a tile a group: [entry, state]
    dt: Tiles  # one tile: [entry, head]


class Mamba2Kernels(Protocol):
    def mamba2_scan(
        self,
        x: Tensor,
        b: Tensor,
        c: Tensor,
        dt: Tensor,
        weights: Mamba2Weights,
        memory: Mamba2Memory,
        step: Step,
    ) -> Tensor:
        """For each head: S = S * exp(-exp(a_log) * t) + t * x b', and y = S c + skip * x.

        t is softplus(dt + dt_bias) within its limits. `x` is [token, head, channel], `dt` is
        [token, head], and `b` and `c` are [token, group, state], shared by neighbouring heads.
        """

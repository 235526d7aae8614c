"""The Gated DeltaNet recurrence."""

from typing import NamedTuple, Protocol

from torch import Tensor

from stateline.kernels.arena import Tiles
from stateline.kernels.step import Step

L2_EPS = 1e-6  # added to the squared length of a query or key


class DeltaNetInputs(NamedTuple):
    """Queries, keys and values may each have fewer heads than the state: neighbours share them."""

    query: Tensor  # [token, head, channel], as are the next two
    key: Tensor
    value: Tensor
    beta: Tensor  # [token, head], as is the next
    dt: Tensor


class DeltaNetWeights(NamedTuple):
    a_log: Tensor | None  # [head], as is the next; None stands for zeros
    dt_bias: Tensor


class DeltaNetMemory(NamedTuple):
    """The folded state, and a ring of what each token since has done to it.

    A token decays the state, and adds update * key'. Its key is stored as it came, which loses
    nothing to rounding, and its update carries the key's normalisation.
    """

    state: Tiles  # a tile a head: [value channel, key channel]
    updates: Tiles  # a tile a head: [entry, value channel]
    keys: Tiles  # a tile a key head: [entry, key channel]
    log_decays: Tiles  # one tile: [entry, head]


class DeltaNetKernels(Protocol):
    def delta_net_scan(
        self, inputs: DeltaNetInputs, weights: DeltaNetWeights, memory: DeltaNetMemory, step: Step
    ) -> Tensor:
        """The gated delta rule. For each head, with q and k scaled to unit length:

        S = S * exp(-exp(a_log) * softplus(dt + dt_bias))
        S = S + sigmoid(beta) * (v - S k) k'
        y = S q / sqrt(key channels)
        """

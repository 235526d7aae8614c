"""The recurrences: Mamba-1's selective scan, Mamba-2 (SSD) and Gated DeltaNet."""

from typing import NamedTuple, Protocol

from torch import Tensor

from stateline.kernels.arena import Tiles
from stateline.kernels.interface.basic import Activation
from stateline.kernels.step import Step

L2_EPS = 1e-6  # added to the squared length of a DeltaNet's query or key
# A channel's log decay is cut off here, where nothing is left, so that sums of them stay precise.
LEAST_LOG_DECAY = -20.0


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
    dt: Tiles  # one tile: [entry, head]; the batch-invariant kernels keep it as it came


class DeltaNetInputs(NamedTuple):
    """Queries, keys and values may each have fewer heads than the state: neighbours share them."""

    query: Tensor  # [token, head, channel], as are the next two
    key: Tensor
    value: Tensor
    beta: Tensor  # [token, head]
    dt: Tensor  # [token, head], or [token, head, key channel] if each channel has its own decay


class DeltaNetWeights(NamedTuple):
    a_log: Tensor | None  # one for each of a token's dt, flat, as is the next; None is zeros
    dt_bias: Tensor
    max_beta: int = 1  # at 2, a token can reflect the state: its eigenvalues may be negative


class OutputNorm(NamedTuple):
    """The RMSNorm of each head of a scan's result, which activation(gate) then multiplies."""

    gate: Tensor  # [token, head * channel]
    weight: Tensor  # [head * channel]
    eps: float
    activation: Activation


class DeltaNetMemory(NamedTuple):
    """The folded state, and a ring of what each token since has done to it.

    A token decays the state, and adds update * key'. Its key is stored as it came, which loses
    nothing to rounding, and its update carries the key's normalisation. The batch-invariant
    kernels keep its dt in place of the log decay.
    """

    state: Tiles  # a tile a head: [value channel, key channel]
    updates: Tiles  # a tile a head: [entry, value channel]
    keys: Tiles  # a tile a key head: [entry, key channel]
    log_decays: Tiles  # one tile, [entry, head]; or a tile a head, [entry, key channel]


class DeltaNetLayer(NamedTuple):
    """All between a Gated DeltaNet layer's projections: convolution, delta rule and gated norm."""

    taps: Tensor
    window: Tiles
    weights: DeltaNetWeights
    memory: DeltaNetMemory
    norm: OutputNorm


class RecurrentKernels(Protocol):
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

    def delta_net_scan(
        self, inputs: DeltaNetInputs, weights: DeltaNetWeights, memory: DeltaNetMemory, step: Step
    ) -> Tensor:
        """The gated delta rule. For each head, with q and k scaled to unit length:

        S = S * exp(-exp(a_log) * softplus(dt + dt_bias)), as a whole or column by column
        S = S + max_beta * sigmoid(beta) * (v - S k) k'
        y = S q / sqrt(key channels)
        """

    def scan_delta_net_layer(
        self, qkv: Tensor, beta: Tensor, dt: Tensor, layer: DeltaNetLayer, step: Step
    ) -> Tensor | None:
        """`causal_conv`, `delta_net_scan` and `gated_rms_norm` at once, with multi-token spans.

        Where that would be no faster, it does nothing and returns None.
        """
        return None

    def decode_delta_net_layer(
        self, qkv: Tensor, beta: Tensor, dt: Tensor, layer: DeltaNetLayer, step: Step
    ) -> Tensor | None:
        """`causal_conv`, `delta_net_scan` and `gated_rms_norm` at once, if each span is one token.

        Where that would be no faster, it does nothing and returns None.
        """
        return None

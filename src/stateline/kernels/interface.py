"""The signatures that the PyTorch and Triton forms share.

Activations are [token, ...], with the tokens of all spans packed together. Their rows may be
strided, since they are often slices of one projection.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

from stateline.kernels.arena import PagedKV, Tiles
from stateline.kernels.step import Progress, Step


class Mamba2Weights(NamedTuple):
    a_log: Tensor  # [head], as are the next two
    dt_bias: Tensor
    skip: Tensor
    dt_limits: tuple[float, float]


class Mamba2Memory(NamedTuple):
    """The state at a multiple of FOLD, and a ring of the inputs since."""

    checkpoint: Tiles  # a tile a head: [channel, state]
    x: Tiles  # a tile a head: [entry, channel]
    b: Tiles  # a tile a group: [entry, state]
    dt: Tiles  # one tile: [entry, head]


class SamplingRows(NamedTuple):
    settings: Tensor  # [row, (temperature, min_p, top_k, top_p)]; a top_k of 0 keeps all
    seeds: Tensor  # [row]


class Kernels(Protocol):
    def locate(self, step: Step, progress: Progress) -> None:
        """Fill in the step's positions, KV slots and unseen tokens, and advance its rows."""

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor: ...

    def logits(self, x: Tensor, weight: Tensor) -> Tensor:
        """The output head's product, in float32."""

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Add `x` to `residual` in place, and return the norm of the sum."""

    def gated_rms_norm(
        self,
        x: Tensor,
        gate: Tensor,
        weight: Tensor | None,
        groups: int,
        eps: float,
        norm_before_gate: bool,
    ) -> Tensor:
        """Each group's norm of x * silu(gate), or of x before the gate. No weight, no norm."""

    def silu_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        """x * silu(gate)."""

    def causal_conv(
        self, x: Tensor, taps: Tensor, bias: Tensor | None, window: Tiles, step: Step
    ) -> Tensor:
        """SiLU of a depthwise convolution by `taps` [tap, channel], oldest tap first.

        The window's one tile holds the input of position p in entry p % its length.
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

    def rope_and_store(self, qkv: Tensor, angles: Tensor | None, kv: PagedKV, step: Step) -> Tensor:
        """Rotate [token, head, channel] queries and keys, store the KV, and return the queries."""

    def attention(self, query: Tensor, kv: PagedKV, scale: float, step: Step) -> Tensor:
        """Causal attention over the stored KV, which includes this step's."""

    def sample(
        self, logits: Tensor, rows: Tensor, sampling: SamplingRows, progress: Progress
    ) -> Tensor:
        """Draw a token for each row, and keep it as the row's last.

        The filters apply in the order min_p, top_k, top_p, and keep ties. The noise is a function
        of seed, position and token id alone, so a sequence's draws don't depend on its batch.
        """

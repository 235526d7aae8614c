"""RoPE, the KV write, and attention."""

from typing import NamedTuple, Protocol

from torch import Tensor

from stateline.kernels.arena import PagedKV
from stateline.kernels.step import Step


class HeadNorms(NamedTuple):
    """RMS norms over each head's channels, which scale by `offset` + weight."""

    query: Tensor
    key: Tensor
    eps: float
    offset: float


class WindowedKV(NamedTuple):
    """A layer's KV under a sliding window of `size` keys, a token's own included."""

    size: int
    kept: PagedKV  # position p is in page p // page tokens % their number, of `Arena.window_table`
    staged: PagedKV | None  # the step's own, by token, if `kept` doesn't have it yet


class AttentionBackend(Protocol):
    """Computes attention. `attention_backend` chooses one, apart from the other kernels.

    Queries, keys and values are [token, head, channel]. Neighbouring heads share a KV head.
    """

    def causal(self, query: Tensor, kv: PagedKV, scale: float, step: Step) -> Tensor:
        """Causal attention over the paged KV, which already includes this step's."""

    def windowed(self, query: Tensor, kv: WindowedKV, scale: float, step: Step) -> Tensor:
        """Causal attention within a sliding window. It also moves any staged KV into the arena."""

    def cross(self, query: Tensor, kv: PagedKV, scale: float, step: Step) -> Tensor:
        """Attention over each token's range of the encoder's KV. An empty range gives zeros."""

    def encoder(self, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        """Attention with no mask and no cache. There may be more queries than keys, or fewer."""


class AttentionKernels(Protocol):
    attention: AttentionBackend

    def rotate(self, heads: Tensor, angles: Tensor) -> None:
        """Apply RoPE in place to [token, head, channel]. A token's heads are contiguous."""

    def rope_and_store(
        self,
        qkv: Tensor,
        norms: HeadNorms | None,
        angles: Tensor | None,
        kv: PagedKV,
        step: Step,
        fixed_scales: Tensor | None = None,
    ) -> Tensor:
        """Normalise and rotate the queries and keys, store the KV, and return the queries.

        `fixed_scales` are the checkpoint's `k_scale` and `v_scale`, which only FP8 KV uses.
        """

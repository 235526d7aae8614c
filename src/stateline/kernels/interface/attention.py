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


class AttentionKernels(Protocol):
    """Queries, keys and values are [token, head, channel]. Neighbouring heads share keys."""

    def rope_and_store(
        self, qkv: Tensor, norms: HeadNorms | None, angles: Tensor | None, kv: PagedKV, step: Step
    ) -> Tensor:
        """Normalise and rotate the queries and keys, store the KV, and return the queries."""

    def attention(self, query: Tensor, kv: PagedKV, scale: float, step: Step) -> Tensor:
        """Causal attention over the stored KV, which includes this step's."""

    def cross_attention(self, query: Tensor, kv: PagedKV, scale: float, step: Step) -> Tensor:
        """Attention over each token's range of the encoder's KV. An empty range gives zeros."""

    def encoder_attention(
        self, query: Tensor, keys: Tensor, values: Tensor, scale: float
    ) -> Tensor:
        """Every query sees every key. There may be more of one than of the other."""

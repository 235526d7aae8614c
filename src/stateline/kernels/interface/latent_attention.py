"""Multi-head latent attention (MLA), over a cache that all heads share.

Its `PagedKV` has one head. `keys` holds each token's latents, which serve as both key and value,
and `values` the further channels of its key.
"""

from typing import Protocol

from torch import Tensor

from stateline.kernels.arena import PagedKV
from stateline.kernels.step import Step


class LatentAttentionKernels(Protocol):
    def store_latents(self, latents: Tensor, shared_keys: Tensor, kv: PagedKV, step: Step) -> None:
        """Write both, each [token, channel], into the tokens' pages."""

    def attend_to_latents(
        self, query: Tensor, shared_query: Tensor, kv: PagedKV, scale: float, step: Step
    ) -> Tensor:
        """Causal attention, which gives each head a weighted mean of the latents.

        A score is query . latents + shared_query . shared_keys. Both queries are
        [token, head, channel], and `query` is contiguous.
        """

"""MLA as multi-query attention, whose key and value are both all that a token has cached."""

import torch
from torch import Tensor

from stateline.kernels.arena import PagedKV, Slots
from stateline.kernels.step import Step
from stateline.kernels.torch.attention import TorchAttention, store_kv


class _JoinedKV(PagedKV):
    """The value is as wide as the key, which keeps SDPA on its memory-efficient path."""

    def gather(self, slots: Slots, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        joined = torch.cat(super().gather(slots, dtype), dim=-1)
        return joined, joined


def store_latents(latents: Tensor, shared_keys: Tensor, kv: PagedKV, step: Step) -> None:
    store_kv(latents[:, None], shared_keys[:, None], kv, step)


def attend_to_latents(
    query: Tensor,
    shared_query: Tensor,
    kv: PagedKV,
    scale: float,
    step: Step,
    using: TorchAttention | None = None,
) -> Tensor:
    joined = torch.cat((query, shared_query), dim=2)
    mixed = (using or TorchAttention()).causal(joined, _JoinedKV(*kv), scale, step)
    return mixed[..., : query.shape[2]]

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from stateline.kernels.arena import PagedKV
from stateline.kernels.step import Step
from stateline.kernels.torch.groups import attention_groups


class _Lookup(NamedTuple):
    tokens: Tensor  # [span, token]
    keys: tuple[Tensor, Tensor]  # the page and the place in it, each [span, key]
    visible: Tensor | None  # [span, 1, token, key]; None for a prompt with no past


def attention(query: Tensor, kv: PagedKV, scale: float, step: Step) -> Tensor:
    out = torch.empty(query.shape, dtype=query.dtype, device=query.device)
    for tokens, slots, visible in step.once(_lookups):
        keys, values = (stored[slots].transpose(1, 2) for stored in kv)
        queries = query[tokens].transpose(1, 2)
        # For one token, the heads that share keys go through as if they were several tokens.
        stacked = queries.unflatten(1, (keys.shape[1], -1))[..., 0, :]
        attended = F.scaled_dot_product_attention(
            stacked if tokens.shape[1] == 1 else queries,
            keys,
            values,
            visible,
            is_causal=visible is None,
            scale=scale,
            enable_gqa=True,
        )
        out[tokens] = attended.reshape(queries.shape).transpose(1, 2)
    return out


cross_attention = encoder_attention = None


def _lookups(step: Step) -> list[_Lookup]:
    page_tokens, lookups = step.arena.layout.page_tokens, []
    for group in attention_groups(step):
        length = max(span.start + span.size for span in group.spans)
        key_positions = torch.arange(length, device=group.tokens.device)
        # A shorter sequence repeats its last key: masked garbage could still be NaN.
        written = key_positions.minimum(group.positions[:, -1:])
        table = step.arena.kv_table[[span.row for span in group.spans]]
        slots = table.gather(1, written // page_tokens).long(), written % page_tokens
        fresh_prompt = length == group.spans[0].size > 1
        visible = None if fresh_prompt else key_positions <= group.positions[:, None, :, None]
        lookups.append(_Lookup(group.tokens, slots, visible))
    return lookups

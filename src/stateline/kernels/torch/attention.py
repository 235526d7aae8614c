"""RoPE, the KV write, and `scaled_dot_product_attention` on KV gathered from its pages."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from stateline.kernels.arena import PagedKV, Slots
from stateline.kernels.interface.attention import AttentionBackend, HeadNorms, WindowedKV
from stateline.kernels.interface.basic import NormWeights
from stateline.kernels.step import Step
from stateline.kernels.torch.dense import add_norm
from stateline.kernels.torch.spans import SpanGroup, attention_groups


class _Lookup(NamedTuple):
    tokens: Tensor  # [span, token]
    keys: Slots  # [span, key]
    visible: Tensor | None = None  # [span, 1, token, key]
    causal: bool = False


class TorchAttention(AttentionBackend):
    def __init__(self, sdpa: Callable[..., Tensor] | None = None) -> None:
        """`sdpa` replaces `_sdpa`, for all but an encoder."""
        self._sdpa = sdpa or _sdpa

    def causal(self, query: Tensor, kv: PagedKV, scale: float, step: Step) -> Tensor:
        return self._attend(query, kv, scale, step.once(_causal_lookups))

    def windowed(self, query: Tensor, kv: WindowedKV, scale: float, step: Step) -> Tensor:
        out = query.new_zeros(query.shape)
        for group in step.once(attention_groups):
            keys, values, visible = _gather_window(kv, group, query.dtype, step)
            out[group.tokens] = self._sdpa(query[group.tokens], keys, values, visible, False, scale)
        if kv.staged:
            _keep_staged(kv.staged, kv.kept, step)
        return out

    def cross(self, query: Tensor, kv: PagedKV, scale: float, step: Step) -> Tensor:
        return self._attend(query, kv, scale, step.once(_cross_lookups))

    def encoder(self, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        q, k, v = (tensor.transpose(0, 1)[None] for tensor in (query, keys, values))
        attended = F.scaled_dot_product_attention(q, k, v, scale=scale, enable_gqa=True)
        return attended[0].transpose(0, 1)

    def _attend(self, query: Tensor, kv: PagedKV, scale: float, lookups: list[_Lookup]) -> Tensor:
        out = query.new_zeros(query.shape)
        for tokens, slots, visible, causal in lookups:
            keys, values = kv.gather(slots, query.dtype)
            out[tokens] = self._sdpa(query[tokens], keys, values, visible, causal, scale)
        return out


def _sdpa(
    query: Tensor, keys: Tensor, values: Tensor, visible: Tensor | None, causal: bool, scale: float
) -> Tensor:
    """Attention over [span, token, head, channel]."""
    keys, values = keys.transpose(1, 2), values.transpose(1, 2)
    queries = given = query.transpose(1, 2)
    if query.shape[1] == 1:  # heads that share keys go through as if they were tokens
        queries = queries[:, :, 0].unflatten(1, (keys.shape[1], -1))
    attended = F.scaled_dot_product_attention(
        queries, keys, values, visible, is_causal=causal, scale=scale, enable_gqa=True
    )
    return attended.reshape(given.shape).transpose(1, 2)


def _gather_window(
    kv: WindowedKV, group: SpanGroup, dtype: torch.dtype, step: Step
) -> tuple[Tensor, Tensor, Tensor]:
    """The keys and values that a group's spans see, and which of them each token does."""
    layout, size = step.arena.layout, group.spans[0].size
    past = min(max(span.start for span in group.spans), kv.size - 1)
    positions = group.positions[:, :1] + torch.arange(-past, size, device=group.tokens.device)
    written, page_tokens = positions.clamp(min=0), layout.window_page_tokens
    pages = layout.tile_pages + written // page_tokens % layout.window_pages
    keys, values = kv.kept.gather(
        (group.state_pages.gather(1, pages), written % page_tokens), dtype
    )
    if kv.staged:
        own = group.tokens, torch.zeros_like(group.tokens)
        keys[:, past:], values[:, past:] = kv.staged.gather(own, dtype)
    exists = positions >= (step.first_key if size == 1 else 0)
    keys, values = (each.where(exists[..., None, None], 0) for each in (keys, values))  # not NaN
    distances = group.positions[:, :, None] - positions[:, None]
    return keys, values, (exists[:, None] & (distances >= 0) & (distances < kv.size))[:, None]


def _keep_staged(staged: PagedKV, kept: PagedKV, step: Step) -> None:
    assert step.window_slots
    real = step.window_slots.kept >= 0
    slots, page_tokens = step.window_slots.kept[real].long(), step.arena.layout.window_page_tokens
    for source, target in zip(staged, kept, strict=True):
        if source is not None and target is not None:
            target[slots // page_tokens, slots % page_tokens] = source[real, 0]


def _causal_lookups(step: Step) -> list[_Lookup]:
    page_tokens, lookups = step.arena.layout.page_tokens, []
    for group in attention_groups(step):
        length = max(span.start + span.size for span in group.spans)
        first = step.first_key if group.spans[0].size == 1 else 0
        key_positions = torch.arange(first, length, device=group.tokens.device)
        # A shorter sequence repeats its last key: masked garbage could still be NaN.
        written = key_positions.minimum(group.positions[:, -1:])
        table = step.arena.kv_table[[span.row for span in group.spans]]
        slots = table.gather(1, written // page_tokens).long(), written % page_tokens
        if length == group.spans[0].size > 1:  # a prompt with no past
            lookups.append(_Lookup(group.tokens, slots, causal=True))
        else:
            visible = key_positions <= group.positions[:, None, :, None]
            lookups.append(_Lookup(group.tokens, slots, visible))
    return lookups


def _cross_lookups(step: Step) -> list[_Lookup]:
    table, page_tokens = step.arena.cross_table, step.arena.layout.cross_page_tokens
    lookups = []
    for segment in step.cross_segments(first_span=0):
        tokens = torch.arange(segment.tokens.start, segment.tokens.stop, device=table.device)[None]
        keys = torch.arange(segment.keys.start, segment.keys.stop, device=table.device)[None]
        lookups.append(
            _Lookup(tokens, (table[segment.row, keys // page_tokens].long(), keys % page_tokens))
        )
    return lookups


def rotate(heads: Tensor, angles: Tensor) -> None:
    half, (cos, sin) = angles.shape[2], angles.split(1, dim=1)
    first, second = heads[:, :, :half], heads[:, :, half : 2 * half]
    first[:], second[:] = first * cos - second * sin, second * cos + first * sin


def rope_and_store(
    qkv: Tensor,
    norms: HeadNorms | None,
    angles: Tensor | None,
    kv: PagedKV,
    step: Step,
    fixed_scales: Tensor | None = None,
) -> Tensor:
    kv_heads = kv.keys.shape[2]
    query, keys, values = qkv.tensor_split((-2 * kv_heads, -kv_heads), dim=1)
    if norms:
        for heads, weight in ((query, norms.query), (keys, norms.key)):
            weights = NormWeights(weight, None, norms.eps, norms.offset, centred=False)
            heads[:] = add_norm(heads, 1, None, weights)
    if angles is not None:
        rotate(qkv[:, :-kv_heads], angles)
    store_kv(keys, values, kv, step, fixed_scales)
    return query


def store_kv(
    keys: Tensor, values: Tensor, kv: PagedKV, step: Step, fixed_scales: Tensor | None = None
) -> None:
    (real, slots), page_tokens = step.once(_kv_slots), kv.keys.shape[1]
    kv.store((slots // page_tokens, slots % page_tokens), keys[real], values[real], fixed_scales)


def _kv_slots(step: Step) -> tuple[Tensor | slice, Tensor]:
    """The tokens that have a slot, and those slots."""
    real = step.kv_slots >= 0 if step.query_len > 1 or step.window_slots else slice(None)
    return real, step.kv_slots[real].long()

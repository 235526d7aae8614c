"""The attention backends that ship inside torch: FlashAttention, xFormers' kernel and SDPA.

None of them takes a page table, so they serve multi-token spans and encoders, with the KV gathered
first. Single-token spans stay with the paged kernel, which a CUDA graph can hold. So do
sliding windows.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from stateline.errors import InvalidArgumentError
from stateline.kernels.arena import PagedKV, Slots
from stateline.kernels.interface.attention import AttentionBackend, WindowedKV
from stateline.kernels.step import Segment, Step
from stateline.kernels.transfer import upload


class Packing(NamedTuple):
    """A varlen batch. The starts are FlashAttention's `cu_seqlens`, and so end with the total."""

    query_starts: Tensor
    key_starts: Tensor
    query_counts: list[int]
    key_counts: list[int]
    causal: bool  # the queries are then the last positions among the keys


class _Gather(NamedTuple):
    tokens: Tensor
    slots: Slots
    packing: Packing


class VarlenAttention(AttentionBackend):
    """Runs the kernel called `name` on gathered KV, and leaves single-token spans to `paged`."""

    def __init__(self, name: str, paged: AttentionBackend) -> None:
        self._kernel = _KERNELS[name]
        self._paged = paged

    def causal(self, query: Tensor, kv: PagedKV, scale: float, step: Step) -> Tensor:
        out = self._paged.causal(query, kv, scale, step.once(_single_token_step))
        return self._add_multi_token(out, query, kv, scale, step, step.once(_causal_gather))

    def windowed(self, query: Tensor, kv: WindowedKV, scale: float, step: Step) -> Tensor:
        return self._paged.windowed(query, kv, scale, step)

    def cross(self, query: Tensor, kv: PagedKV, scale: float, step: Step) -> Tensor:
        out = self._paged.cross(query, kv, scale, step.once(_single_token_step))
        return self._add_multi_token(out, query, kv, scale, step, step.once(_cross_gather))

    def encoder(self, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        packing = _pack([len(query)], [len(keys)], False, query.device)
        return self._kernel(query, keys, values, packing, scale)

    def _add_multi_token(
        self,
        out: Tensor,
        query: Tensor,
        kv: PagedKV,
        scale: float,
        step: Step,
        gather: _Gather | None,
    ) -> Tensor:
        if step.multi_token_spans:
            out[step.single_token_spans * step.query_len :] = 0  # for tokens that see no key
        if gather:
            tokens, slots, packing = gather
            keys, values = kv.gather(slots, query.dtype)
            out[tokens] = self._kernel(query[tokens], keys, values, packing, scale)
        return out


def _flash(query: Tensor, keys: Tensor, values: Tensor, packing: Packing, scale: float) -> Tensor:
    if query.dtype == torch.float32:
        raise _cannot_run("flash_attn", "has no float32 kernel")
    _require_head_size("flash_attn", query, largest=256)
    return torch.ops.aten._flash_attention_forward(
        query, keys, values, *_offsets(packing), 0.0, packing.causal, False, scale=scale
    )[0]


def _efficient(
    query: Tensor, keys: Tensor, values: Tensor, packing: Packing, scale: float
) -> Tensor:
    _require_head_size("xformers", query, largest=65536)
    sharing = query.shape[1] // keys.shape[1]  # this kernel wants a KV head for each query head
    keys, values = (
        kv[:, :, None].expand(-1, -1, sharing, -1).flatten(1, 2) for kv in (keys, values)
    )
    mask_type = 2 if packing.causal else 0  # 2 is causal, counted from the last key
    return torch.ops.aten._efficient_attention_forward(
        query[None], keys[None], values[None], None, *_offsets(packing), 0.0, mask_type, scale=scale
    )[0][0]


def _sdpa(query: Tensor, keys: Tensor, values: Tensor, packing: Packing, scale: float) -> Tensor:
    outputs = []
    counts = (packing.query_counts, packing.key_counts, packing.key_counts)
    parts = (
        tensor.split(sizes) for tensor, sizes in zip((query, keys, values), counts, strict=True)
    )
    for part in zip(*parts, strict=True):
        q, k, v = (tensor.transpose(0, 1)[None] for tensor in part)
        past, mask = k.shape[2] - q.shape[2], None
        if packing.causal and past:
            mask = q.new_ones(q.shape[2], k.shape[2], dtype=torch.bool).tril_(past)
        attended = F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=packing.causal and not past, scale=scale, enable_gqa=True
        )
        outputs.append(attended[0].transpose(0, 1))
    return torch.cat(outputs)


_KERNELS = {"flash_attn": _flash, "xformers": _efficient, "torch": _sdpa}


def _single_token_step(step: Step) -> Step:
    singles = slice(step.single_token_spans)
    return replace(step, spans=step.spans[singles], spans_cpu=step.spans_cpu[singles])


def _causal_gather(step: Step) -> _Gather | None:
    segments = step.causal_segments(first_span=step.single_token_spans)
    return _gather(segments, step.arena.kv_table, step.arena.layout.page_tokens, causal=True)


def _cross_gather(step: Step) -> _Gather | None:
    segments = step.cross_segments(first_span=step.single_token_spans)
    return _gather(
        segments, step.arena.cross_table, step.arena.layout.cross_page_tokens, causal=False
    )


def _gather(
    segments: list[Segment], table: Tensor, page_tokens: int, causal: bool
) -> _Gather | None:
    if not segments:
        return None
    rows, tokens, keys = zip(*segments, strict=True)
    query_counts, key_counts = list(map(len, tokens)), list(map(len, keys))
    owners = upload(np.repeat(rows, key_counts), table.device)
    token_indices, positions = (
        upload(np.concatenate([np.arange(one.start, one.stop) for one in ranges]), table.device)
        for ranges in (tokens, keys)
    )
    slots = table[owners, positions // page_tokens].long(), positions % page_tokens
    return _Gather(token_indices, slots, _pack(query_counts, key_counts, causal, table.device))


def _pack(
    query_counts: list[int], key_counts: list[int], causal: bool, device: torch.device
) -> Packing:
    query_starts, key_starts = (
        upload(np.cumsum([0, *counts]), device, np.int32) for counts in (query_counts, key_counts)
    )
    return Packing(query_starts, key_starts, query_counts, key_counts, causal)


def _offsets(packing: Packing) -> tuple[Tensor, Tensor, int, int]:
    longest = max(packing.query_counts), max(packing.key_counts)
    return packing.query_starts, packing.key_starts, *longest


def _require_head_size(backend: str, query: Tensor, largest: int) -> None:
    if query.shape[2] % 8 or query.shape[2] > largest:
        raise _cannot_run(
            backend,
            f"needs a head size that is a multiple of 8 up to {largest}, not {query.shape[2]}",
        )


def _cannot_run(backend: str, reason: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"attention_backend='{backend}' {reason}. Use 'auto' or 'triton'.")

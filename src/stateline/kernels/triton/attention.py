"""Launches the attention kernels: one for single-token spans, and one for multi-token spans.

On Hopper, most multi-token spans go to `kernels/cuda/prefill_attention.cu` instead.
"""

from math import gcd
from typing import Any

import torch
from torch import Tensor

from stateline.kernels.arena import PagedKV
from stateline.kernels.cuda.prefill_attention import hopper_tiling, prefill_attention
from stateline.kernels.interface.attention import AttentionBackend, WindowedKV
from stateline.kernels.step import SCAN_CHUNK, Step
from stateline.kernels.triton.attention_kernels import (
    attend_dense,
    attend_multi_token,
    attend_single_token,
)
from stateline.kernels.triton.attention_work import list_chunks
from stateline.kernels.triton.common import (
    LOG2_E,
    ceil_div,
    dot_width,
    is_hopper,
    power_of_two,
    shared_memory,
)
from stateline.kernels.triton.kv import as_words, dequantize_for_prefill, keep_staged
from stateline.kernels.triton.pdl import with_pdl
from stateline.kernels.triton.split_kv import MAX_SPLITS, PART_EXTRAS, deal_rows, merge_splits

_PROGRAMS_TO_FILL_A_GPU = 512
_RESIDENT_PROGRAMS = 384  # three on each of an H100's SMs
_MAX_SPLITS = MAX_SPLITS.value
_FEW_SPLITS = 8  # too few for a long sequence
_LONG_CONTEXT = 4096  # keys
_QUERY_BYTES = 2**13  # to a program, if a span has several tokens; their sums must fit in registers


class TritonAttention(AttentionBackend):
    """Our own kernels, which read the paged KV in place."""

    def causal(self, query: Tensor, kv: PagedKV, scale: float, step: Step) -> Tensor:
        return _paged(query, kv, scale, step, step.arena.kv_table, None)

    def windowed(self, query: Tensor, kv: WindowedKV, scale: float, step: Step) -> Tensor:
        staged = kv.staged and as_words(kv.staged)
        return _paged(query, kv.kept, scale, step, step.arena.window_table, None, kv.size, staged)

    def cross(self, query: Tensor, kv: PagedKV, scale: float, step: Step) -> Tensor:
        return _paged(query, kv, scale, step, step.arena.cross_table, step.cross_ranges)

    def encoder(self, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        out = query.new_empty(query.shape)
        if keys.stride() != values.stride():
            keys, values = keys.contiguous(), values.contiguous()
        attend_dense[(ceil_div(len(query), SCAN_CHUNK), query.shape[1])](
            query, keys, values, out, len(query), len(keys), scale * LOG2_E.value,
            QUERIES=SCAN_CHUNK, **_sizes(query, keys[:, None]), **_multi_token_config(query, 1),
        )  # fmt: skip
        return out


def _paged(
    query: Tensor, kv: PagedKV, scale: float, step: Step, table: Tensor, ranges: Tensor | None,
    window: int = 0, staged: PagedKV | None = None,
) -> Tensor:  # fmt: skip
    out, (_, heads, head_size) = query.new_empty(query.shape), query.shape
    kv, kv_heads = as_words(kv), kv.keys.shape[2]
    shared = (out, step.spans, ranges, table.stride(0), scale * LOG2_E.value)
    in_window = {"WINDOW": window, "WINDOW_PAGES": table.shape[1] if window else 0}
    causal = ranges is None and not window
    if step.multi_token_spans:
        read, its_table = kv, table
        if kv.scales is not None and causal:
            read, its_table = dequantize_for_prefill(kv, query.dtype, step)
        if causal and (tiling := hopper_tiling(query, read)):
            work = step.once(list_chunks)
            prefill_attention(query, read, its_table, out, scale * LOG2_E.value, work, tiling)
        else:
            # Two wide heads that share keys go together, as one would leave half the SM idle.
            wide = head_size > 192 and query.element_size() == 2
            pack = 2 if wide and heads // kv_heads % 2 == 0 and shared_memory() > 2**17 else 1
            chunks, own = step.scan_chunk_indices, staged or (None, None, None)
            attend_multi_token[(heads // pack, chunks.shape[0])](
                query, *read, its_table, *shared, chunks, *own, PACK=pack, **in_window,
                STAGED_STRIDE=staged.keys.stride(0) if staged else 0,
                **_sizes(query, read.keys), **_multi_token_config(query, pack),
            )  # fmt: skip
    if staged:  # after its spans have read the keys that it replaces, and before single tokens do
        keep_staged(staged, kv, step)
    if singles := step.single_token_spans:
        group, query_len = heads // kv_heads, step.query_len
        tokens = min(max(_QUERY_BYTES // (group * head_size * query.element_size()), 1), query_len)
        programs = kv_heads * ceil_div(query_len, tokens)
        unsplit, parts = power_of_two(singles) * power_of_two(programs), None
        may_be_long = causal and step.arena.requested_tokens > _LONG_CONTEXT
        splits, keys, ahead = _split_keys(query, kv, unsplit, may_be_long)
        rows = step.once(deal_rows) if may_be_long and splits <= _FEW_SPLITS else None
        row_count = singles if rows is None else len(rows)
        if splits > 1 or rows is not None:
            shape = (row_count, query_len, heads, splits, head_size + PART_EXTRAS.value)
            parts = query.new_empty(shape, dtype=torch.float32)
        attend_single_token[(programs, row_count, splits)](
            query, *kv, table, *shared, parts, rows, QUERIES=dot_width(group * tokens),
            TOKENS=tokens, QUERY_LEN=query_len, FIRST_KEY=step.first_key, **in_window,
            **_sizes(query, kv.keys), KEYS=keys, AHEAD=ahead, **with_pdl(),
        )  # fmt: skip
        if parts is not None:
            each = gcd(heads, 4) if splits == 1 else 1  # then most programs have nothing to do
            merge_splits[(heads // each, singles * query_len)](
                parts, out, step.spans, rows, splits, heads, head_size, dot_width(head_size),
                power_of_two(splits, MAX_SPLITS.value), query_len, each, **with_pdl(),
            )  # fmt: skip
    return out


def _sizes(query: Tensor, keys: Tensor) -> dict[str, Any]:
    _, page_tokens, kv_heads, _ = keys.shape
    return {
        "Q_STRIDE": query.stride(0),
        "PAGE_STRIDE": keys.stride(0),
        "PAGE_TOKENS": page_tokens,
        "HEADS": query.shape[1],
        "KV_HEADS": kv_heads,
        "D": query.shape[2],
    }


def _split_keys(
    query: Tensor, kv: PagedKV, programs: int, may_be_long: bool
) -> tuple[int, int, int]:
    """Choose the number of splits of a sequence's keys, the keys of a block, and those to prefetch.

    A small batch has too few `programs` to fill the GPU, so they split its keys (split-KV). In a
    large one, large blocks keep the memory busy while only the longest rows are left. Smaller ones
    were 3% faster on an H100 for rows of one length, but 5% slower for mixed lengths.
    """
    head_bytes = query.shape[2] * query.element_size()
    tuned = query.element_size() == 2 and is_hopper()
    if tuned and may_be_long and programs <= 16 and head_bytes in (256, 512) and kv.scales is None:
        # As many programs as run at once, each with 32 KB of keys and values in flight.
        keys = 2**14 // head_bytes
        return min(_RESIDENT_PROGRAMS // programs, 2 * _MAX_SPLITS), keys, 2 * keys
    splits = min(max(_PROGRAMS_TO_FILL_A_GPU // programs, 1), _MAX_SPLITS)
    if tuned and splits == 1 and head_bytes <= 256:
        return splits, 128, 0
    keys = 32 if head_bytes <= 512 else 16
    return splits, keys if kv.scales is None else 2 * keys, 0  # as many bytes


def _multi_token_config(query: Tensor, pack: int) -> dict[str, Any]:
    """Take as many keys at a time as shared memory holds twice over, beside the queries.

    A program has 64 queries of a head: 128 gained little on an H100.
    """
    head_bytes = query.shape[2] * query.element_size()
    room = (shared_memory() - 2**11) // head_bytes - pack * SCAN_CHUNK
    keys = next((keys for keys in (64, 32) if 4 * keys <= room), 16)
    if query.dtype == torch.float32:  # multiplied in registers, not on the tensor cores
        keys = 16
    return {"KEYS": keys, "num_warps": 4 * pack, "num_stages": 3 if head_bytes <= 256 else 2}

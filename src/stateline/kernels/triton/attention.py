"""Causal attention over paged KV, by the online softmax of FlashAttention."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from stateline.kernels.arena import PagedKV
from stateline.kernels.step import Step
from stateline.kernels.triton.common import (
    CHUNK,
    LOG2_E,
    dot,
    dot_width,
    load_block,
    load_span,
    power_of_two,
)

_PROGRAMS_TO_FILL_A_GPU = 512
_MAX_SPLITS = 32
SINGLE = {"num_warps": 4, "num_stages": 3}
LONG = {"num_warps": 4, "num_stages": 3}


def attention(query: Tensor, kv: PagedKV, scale: float, step: Step) -> Tensor:
    out, (_, heads, head_size) = query.new_empty(query.shape), query.shape
    _, page_tokens, kv_heads, _ = kv.keys.shape
    table, block_d = step.arena.kv_table, dot_width(head_size)
    arguments = (query, *kv, out, step.spans, table, table.shape[1], scale * LOG2_E.value)
    sizes: dict[str, Any] = {
        "Q_STRIDE": query.stride(0),
        "PAGE_STRIDE": kv.keys.stride(0),
        "PAGE_TOKENS": page_tokens,
        "HEADS": heads,
        "KV_HEADS": kv_heads,
        "D": head_size,
        "BLOCK_D": block_d,
        "KEYS": 64 if block_d * query.element_size() <= 256 else 16,  # to fit shared memory
    }
    if singles := step.single_count:
        # A small batch has too few heads to fill the GPU, so its keys are split among programs.
        splits = _PROGRAMS_TO_FILL_A_GPU // power_of_two(singles) // power_of_two(kv_heads)
        splits = min(max(splits, 1), _MAX_SPLITS)
        parts = None
        if splits > 1:
            parts = query.new_empty(singles, heads, splits, block_d + 4, dtype=torch.float32)
        _attend_single[(kv_heads, singles, splits)](
            *arguments, parts, BLOCK_GROUP=dot_width(heads // kv_heads), **sizes, **SINGLE
        )
        if splits > 1:
            _join_splits[(heads, singles)](
                parts, out, step.spans, splits, heads, head_size, block_d, _MAX_SPLITS
            )
    if step.long_count:
        _attend_long[(heads, step.blocks.shape[0])](*arguments, step.blocks, **sizes, **LONG)
    return out


@triton.jit
def _attend(
    queries: tensor, positions: tensor, keys: tensor, values: tensor, pages: tensor,
    first: tensor, last: tensor, scale: tensor, running: tl.tuple,
    PAGE_STRIDE: constexpr, PAGE_TOKENS: constexpr, TOKEN_STRIDE: constexpr, D: constexpr,
    KEYS: constexpr, MASKED: constexpr,
) -> tuple[tensor, tensor, tensor]:  # fmt: skip
    """Add keys `first` to `last` to each query's (largest score, sum of weights, weighted sum)."""
    largest, mass, total = running
    d = tl.arange(0, queries.shape[1])[None, :]
    for block in range(first, last, KEYS):
        key = tl.multiple_of(block, KEYS) + tl.arange(0, KEYS)
        real = key < last
        page = tl.load(pages + key // PAGE_TOKENS, real, 0).to(tl.int64)
        at = (page * PAGE_STRIDE + key % PAGE_TOKENS * TOKEN_STRIDE)[:, None] + d
        written = real[:, None] & (d < D)
        scores = dot(queries, tl.trans(tl.load(keys + at, written, 0.0))) * scale
        if MASKED:
            scores = tl.where(key[None, :] <= positions[:, None], scores, -float("inf"))
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        weights, kept = tl.exp2(scores - new_largest[:, None]), tl.exp2(largest - new_largest)
        block_values = tl.load(values + at, written, 0.0)
        total = dot(weights.to(queries.dtype), block_values, total * kept[:, None])
        largest, mass = new_largest, mass * kept + tl.sum(weights, 1)
    return largest, mass, total


@triton.jit
def _nothing_yet(QUERIES: constexpr, BLOCK_D: constexpr) -> tuple[tensor, tensor, tensor]:
    largest = tl.full((QUERIES,), -float("inf"), tl.float32)
    return largest, tl.zeros((QUERIES,), tl.float32), tl.zeros((QUERIES, BLOCK_D), tl.float32)


@triton.jit(do_not_specialize=["table_width"])
def _attend_single(
    query: tensor, keys: tensor, values: tensor, out: tensor,
    spans: tensor, table: tensor, table_width: tensor, scale: tensor, parts: tensor,
    Q_STRIDE: constexpr, PAGE_STRIDE: constexpr, PAGE_TOKENS: constexpr,
    HEADS: constexpr, KV_HEADS: constexpr, D: constexpr,
    BLOCK_D: constexpr, KEYS: constexpr, BLOCK_GROUP: constexpr,
) -> None:  # fmt: skip
    """A program takes the query heads of one KV head, over one split of one sequence's keys."""
    kv_head, span, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    row, token, size, position = load_span(spans, span)
    if size == 0:
        return
    member, d = tl.arange(0, BLOCK_GROUP), tl.arange(0, BLOCK_D)[None, :]
    head, in_group = kv_head * (HEADS // KV_HEADS) + member, member < HEADS // KV_HEADS
    real = in_group[:, None] & (d < D)
    queries = tl.load(query + token * Q_STRIDE + head[:, None] * D + d, real, 0.0)

    share = tl.cdiv(position + 1, tl.num_programs(2) * KEYS) * KEYS
    largest, mass, total = _attend(
        queries, tl.zeros_like(member) + position,
        keys + kv_head * D, values + kv_head * D, table + row * table_width,
        split * share, tl.minimum((split + 1) * share, position + 1), scale,
        _nothing_yet(BLOCK_GROUP, BLOCK_D), PAGE_STRIDE, PAGE_TOKENS, KV_HEADS * D, D, KEYS, True,
    )  # fmt: skip
    if parts is None:
        tl.store(out + (token * HEADS + head[:, None]) * D + d, total / mass[:, None], real)
    else:
        part = parts + ((span * HEADS + head) * tl.num_programs(2) + split) * (BLOCK_D + 4)
        tl.store(part[:, None] + d, total, in_group[:, None])
        tl.store(part + BLOCK_D, largest, in_group)
        tl.store(part + BLOCK_D + 1, mass, in_group)


@triton.jit(do_not_specialize=["splits"])
def _join_splits(
    parts: tensor, out: tensor, spans: tensor, splits: tensor,
    HEADS: constexpr, D: constexpr, BLOCK_D: constexpr, MAX_SPLITS: constexpr,
) -> None:  # fmt: skip
    head, span = tl.program_id(0), tl.program_id(1)
    _, token, size, _ = load_span(spans, span)
    if size == 0:
        return
    split, d = tl.arange(0, MAX_SPLITS), tl.arange(0, BLOCK_D)
    part, real = parts + ((span * HEADS + head) * splits + split) * (BLOCK_D + 4), split < splits
    totals = tl.load(part[:, None] + d[None, :], real[:, None], 0.0)
    largest = tl.load(part + BLOCK_D, real, -float("inf"))
    masses = tl.load(part + BLOCK_D + 1, real, 0.0)
    weight = tl.exp2(largest - tl.max(largest))
    joined = tl.sum(totals * weight[:, None], 0) / tl.sum(masses * weight)
    tl.store(out + (token * HEADS + head) * D + d, joined, d < D)


@triton.jit(do_not_specialize=["table_width"])
def _attend_long(
    query: tensor, keys: tensor, values: tensor, out: tensor,
    spans: tensor, table: tensor, table_width: tensor, scale: tensor, blocks: tensor,
    Q_STRIDE: constexpr, PAGE_STRIDE: constexpr, PAGE_TOKENS: constexpr,
    HEADS: constexpr, KV_HEADS: constexpr, D: constexpr, BLOCK_D: constexpr, KEYS: constexpr,
) -> None:  # fmt: skip
    """A program takes one head over one chunk. The last chunks have most keys, so they go first."""
    head = tl.program_id(0)
    span, ordinal = load_block(blocks, tl.num_programs(1) - 1 - tl.program_id(1))
    row, first_token, size, start = load_span(spans, span)
    boundary = (start // CHUNK + ordinal) * CHUNK
    positions, d = boundary + tl.arange(0, CHUNK), tl.arange(0, BLOCK_D)[None, :]
    token = (first_token + positions - start)[:, None]
    real = ((positions >= start) & (positions < start + size))[:, None] & (d < D)
    queries = tl.load(query + token * Q_STRIDE + head * D + d, real, 0.0)

    kv_offset, pages = head // (HEADS // KV_HEADS) * D, table + row * table_width
    running = _nothing_yet(CHUNK, BLOCK_D)
    for diagonal in tl.static_range(2):  # only the chunk's own keys need the causal mask
        first = boundary if diagonal else 0
        last = tl.minimum(boundary + CHUNK, start + size) if diagonal else boundary
        running = _attend(
            queries, positions, keys + kv_offset, values + kv_offset, pages, first, last, scale,
            running, PAGE_STRIDE, PAGE_TOKENS, KV_HEADS * D, D, KEYS, diagonal,
        )  # fmt: skip
    _, mass, total = running
    tl.store(out + (token * HEADS + head) * D + d, total / mass[:, None], real)


cross_attention = encoder_attention = None

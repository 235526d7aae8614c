"""MLA over its paged latents, which are loaded once to serve as both keys and values.

Queries run along the columns. Hopper's tensor cores take 64 rows at a time but as few as 8 columns,
so one token's heads fill a dot, and their sums fit in registers.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from stateline.kernels.arena import PagedKV
from stateline.kernels.step import Step
from stateline.kernels.triton.common import (
    LOG2_E,
    SCAN_CHUNK,
    ceil_div,
    dot,
    dot_width,
    is_hopper,
    power_of_two,
)
from stateline.kernels.triton.kv import as_words, load_kv_scales, quantize_heads, unpack_halves
from stateline.kernels.triton.spans import load_chunk, load_span
from stateline.kernels.triton.split_kv import PART_EXTRAS, merge_splits

_PROGRAMS_TO_FILL_A_GPU = 256
_MAX_SPLITS = 32
_SLICE = constexpr(128)  # channels
_LOWEST = constexpr(-1e30)  # finite, so that an empty split gets zeros and no NaN


def store_latents(latents: Tensor, shared_keys: Tensor, kv: PagedKV, step: Step) -> None:
    _store_latents[(len(latents),)](
        latents, shared_keys, step.kv_slots, *kv, latents.stride(0), shared_keys.stride(0),
        kv.keys.stride(0), kv.keys.shape[1], latents.shape[1], shared_keys.shape[1],
    )  # fmt: skip


def attend_to_latents(
    query: Tensor,
    shared_query: Tensor,
    kv: PagedKV,
    scale: float,
    step: Step,
    invariant: bool = False,
) -> Tensor:
    """If `invariant`, single-token spans take the prefill's tile, and their keys aren't split."""
    out, (_, heads, latent_size) = torch.empty_like(query), query.shape
    kv, table = as_words(kv), step.arena.kv_table
    given = (query, shared_query, *kv, table, table.shape[1], out, step.spans, scale * LOG2_E.value)
    sizes = {
        "TOKEN_STRIDE": shared_query.stride(0),
        "HEAD_STRIDE": shared_query.stride(1),
        "PAGE_STRIDE": kv.keys.stride(0),
        "PAGE_TOKENS": kv.keys.shape[1],
        "HEADS": heads,
        "LATENT": latent_size,
        "SHARED": shared_query.shape[2],
    }
    if singles := step.single_token_spans:
        query_len = step.query_len
        programs, config = _programs_and_config(query, kv, query_len, invariant)
        # A small batch can't fill the GPU, so programs split its keys (split-KV).
        splits = _PROGRAMS_TO_FILL_A_GPU // power_of_two(singles) // power_of_two(programs)
        splits, parts = 1 if invariant else min(max(splits, 1), _MAX_SPLITS), None
        if splits > 1:
            shape = (singles * query_len, heads, splits, latent_size + PART_EXTRAS.value)
            parts = query.new_empty(shape, dtype=torch.float32)
        _attend_to_latents[(programs, singles, splits)](*given, parts, None, **sizes, **config)
        if splits > 1:
            merge_splits[(heads, singles * query_len)](
                parts, out, step.spans, None, splits, heads, latent_size, dot_width(latent_size),
                _MAX_SPLITS, query_len, num_warps=8,
            )  # fmt: skip
    if step.multi_token_spans:
        programs, config = _programs_and_config(query, kv, SCAN_CHUNK.value)
        chunks = step.scan_chunk_indices
        _attend_to_latents[(programs, len(chunks))](*given, None, chunks, **sizes, **config)
    return out


def _programs_and_config(
    query: Tensor, kv: PagedKV, tokens: int, invariant: bool = False
) -> tuple[int, dict[str, int]]:
    """Share out the heads of some tokens, in the most that registers and shared memory hold."""
    count = tokens * query.shape[1]
    if query.dtype == torch.float32:  # multiplied in registers, not on the tensor cores
        queries, keys, warps, stages = 16, 16, 8, 1
    elif not is_hopper():
        queries, keys, warps, stages = 16, 32, 8, 2
    elif kv.scales is not None:  # converted in registers, which larger tiles would overflow
        queries, keys, warps, stages = 32, 32, 8, 2
    elif count > 32 or invariant:
        queries, keys, warps, stages = 64, 64, 8, 3
    else:
        queries, keys, warps, stages = 32, 64, 4, 3
    config = {"QUERIES": queries, "KEYS": keys, "num_warps": warps, "num_stages": stages}
    return ceil_div(count, queries), config


@triton.jit
def _store_latents(
    new_latents: tensor, new_shared: tensor, kv_slots: tensor,
    latents: tensor, shared_keys: tensor, scales: tensor,
    LATENT_STRIDE: constexpr, SHARED_STRIDE: constexpr, PAGE_STRIDE: constexpr,
    PAGE_TOKENS: constexpr, LATENT: constexpr, SHARED: constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(kv_slots + token).to(tl.int64)
    if slot < 0:
        return
    page, place = slot // PAGE_TOKENS * PAGE_STRIDE, slot % PAGE_TOKENS
    if scales is not None:
        scales = scales.to(tl.pointer_type(tl.int16)) + page // 2 + place * 2
    new_latents += token * LATENT_STRIDE
    new_shared += token * SHARED_STRIDE
    _store_row(new_latents, latents + page + place * LATENT, scales, 0, LATENT)
    _store_row(new_shared, shared_keys + page + place * SHARED, scales, 1, SHARED)


@triton.jit
def _store_row(
    source: tensor, target: tensor, scales: tensor, WHICH: constexpr, D: constexpr
) -> None:
    d = tl.arange(0, _block(D))[None, :]
    row, place = tl.load(source + d, d < D, 0.0), d
    if scales is not None:
        row, scale = quantize_heads(row.to(tl.float32), 0.0)
        tl.store(scales + tl.full((1, 1), WHICH, tl.int32), scale)
        place = d % (D // 2) * 2 + d // (D // 2)  # the halves alternate, as `kv_format` has it
    tl.store(target + place, row, d < D)


@triton.constexpr_function
def _block(size: int) -> int:
    return max(16, 1 << (size - 1).bit_length())


@triton.jit
def _slice(index: constexpr, WIDTH: constexpr) -> tensor:
    """Some channels, as a row. Threads share their addresses among narrow slices."""
    return index * _SLICE + tl.arange(0, min(_block(WIDTH), _SLICE))[None, :]


@triton.jit
def _load_rows(rows: tensor, real: tensor, WIDTH: constexpr, PARTS: constexpr) -> tl.tuple:
    """Each slice in turn, of each of PARTS parts of WIDTH. FP8 keys come as their two halves."""
    slices: tl.tuple = ()
    for i in tl.static_range((WIDTH + _SLICE - 1) // _SLICE * PARTS):
        d = _slice(i // PARTS, WIDTH)
        slices += (
            tl.load(rows[:, None] + (i % PARTS * WIDTH + d), real[:, None] & (d < WIDTH), 0),
        )
    return slices


@triton.jit
def _dequantize(words: tl.tuple, scales: tensor, DTYPE: constexpr) -> tl.tuple:
    slices: tl.tuple = ()
    for i in tl.static_range(len(words)):
        first, second = unpack_halves(words[i])
        slices += ((first * scales[:, None]).to(DTYPE), (second * scales[:, None]).to(DTYPE))
    return slices


@triton.jit(do_not_specialize=["table_width"])
def _attend_to_latents(
    query: tensor, shared_query: tensor, latents: tensor, shared_keys: tensor, kv_scales: tensor,
    table: tensor, table_width: tensor, out: tensor, spans: tensor, scale: tensor,
    parts: tensor, scan_chunk_indices: tensor,
    TOKEN_STRIDE: constexpr, HEAD_STRIDE: constexpr, PAGE_STRIDE: constexpr, PAGE_TOKENS: constexpr,
    HEADS: constexpr, LATENT: constexpr, SHARED: constexpr, QUERIES: constexpr, KEYS: constexpr,
) -> None:  # fmt: skip
    """A program takes QUERIES of the heads of a span's tokens, or of a scan chunk's.

    It goes over one split of their keys. The longest chunks go first.
    """
    span, ordinal = tl.program_id(1), 0
    if scan_chunk_indices is not None:
        span, ordinal = load_chunk(scan_chunk_indices, tl.num_programs(1) - 1 - span)
    row, first_token, size, start = load_span(spans, span)
    skipped = 0 if scan_chunk_indices is None else ordinal * SCAN_CHUNK - start % SCAN_CHUNK
    member = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)
    offset, head = skipped + member // HEADS, member % HEADS
    real = (offset >= 0) & (offset < size)
    seen = tl.where(real, start + offset + 1, 0)
    end, split = tl.max(seen), tl.program_id(2)
    if end == 0:
        return
    share = tl.cdiv(end, tl.num_programs(2) * KEYS) * KEYS

    PARTS: constexpr = 1 if kv_scales is None else 2
    WIDTH: constexpr = LATENT // PARTS  # as stored, as is the next
    SHARED_WIDTH: constexpr = SHARED // PARTS
    DTYPE: constexpr = query.dtype.element_ty
    token = first_token + offset
    index = token * HEADS + head
    queries = _load_rows(query + index * LATENT, real, WIDTH, PARTS)
    totals: tl.tuple = ()
    for i in tl.static_range(len(queries)):
        totals += (tl.zeros((queries[i].shape[1], QUERIES), tl.float32),)
    shared_query += token * TOKEN_STRIDE + head * HEAD_STRIDE
    queries += _load_rows(shared_query, real, SHARED_WIDTH, PARTS)
    largest, mass = tl.full((QUERIES,), _LOWEST, tl.float32), tl.zeros((QUERIES,), tl.float32)

    for first in range(split * share, tl.minimum((split + 1) * share, end), KEYS):
        key = first + tl.arange(0, KEYS)
        written, place = key < end, key % PAGE_TOKENS
        page = tl.load(table + row * table_width + key // PAGE_TOKENS, written, 0).to(tl.int64)
        at = page * PAGE_STRIDE
        block = _load_rows(latents + at + place * WIDTH, written, WIDTH, 1)
        rest = _load_rows(shared_keys + at + place * SHARED_WIDTH, written, SHARED_WIDTH, 1)
        if kv_scales is not None:
            scales = load_kv_scales(kv_scales + page * (PAGE_STRIDE // 2) + place, written)
            block, rest = _dequantize(block, scales[0], DTYPE), _dequantize(rest, scales[1], DTYPE)
        block += rest
        scores = dot(block[0], tl.trans(queries[0]))
        for i in tl.static_range(1, len(queries)):
            scores = dot(block[i], tl.trans(queries[i]), scores)
        scores = tl.where(key[:, None] < seen[None, :], scores * scale, -float("inf"))

        new_largest = tl.maximum(largest, tl.max(scores, 0))
        weights, kept = tl.exp2(scores - new_largest[None, :]), tl.exp2(largest - new_largest)
        largest, mass = new_largest, mass * kept + tl.sum(weights, 0)
        rounded = weights.to(DTYPE)
        sums: tl.tuple = ()
        for i in tl.static_range(len(totals)):
            sums += (dot(tl.trans(block[i]), rounded, totals[i] * kept[None, :]),)
        totals = sums

    if parts is None:
        rows = out + index * LATENT
    else:
        rows = parts + (index * tl.num_programs(2) + split) * (LATENT + PART_EXTRAS)
        tl.store(rows + LATENT, largest, real)
        tl.store(rows + LATENT + 1, mass, real)
    inverse = 1 / tl.maximum(mass, 1e-30)[None, :]
    for i in tl.static_range(len(totals)):
        d, means = _slice(i // PARTS, WIDTH), tl.trans(totals[i] * inverse)
        tl.store(rows[:, None] + (i % PARTS * WIDTH + d), means, real[:, None] & (d < WIDTH))

"""The GPU's attention: one kernel, with one tile, for decoding, verifying and prefill.

A query meets its keys in blocks that start at fixed positions, and a block that it can't see
changes none of its bits. Runs of keys are dealt in turn to a fixed number of splits, which are
merged in order. A small batch gives each split a program (split-KV), and any other computes them
one after another, with the same result.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from stateline.kernels.arena import PagedKV
from stateline.kernels.interface.attention import WindowedKV
from stateline.kernels.step import Step
from stateline.kernels.triton.attention import TritonAttention
from stateline.kernels.triton.attention_kernels import (
    head_slices,
    load_heads,
    load_queries,
    load_stored,
    rough_log2,
    start_softmax,
    store_heads,
)
from stateline.kernels.triton.common import (
    LOG2_E,
    SCAN_CHUNK,
    ceil_div,
    dot,
    is_hopper,
    power_of_two,
    shared_memory,
)
from stateline.kernels.triton.kv import as_words, keep_staged, load_kv_scales
from stateline.kernels.triton.pdl import let_next_start, wait_for_inputs, with_pdl
from stateline.kernels.triton.spans import load_chunk, load_span
from stateline.kernels.triton.split_kv import PART_EXTRAS

RUN = 512  # keys
# For heads over 384 bytes, whose blocks are slow, so that a short past is split too.
WIDE_RUN = 128
SPLITS = constexpr(32)
_PROGRAMS_TO_FILL_A_GPU = 128


class InvariantAttention(TritonAttention):
    """An encoder takes one input at a time, so its attention stays as it is."""

    def causal(self, query: Tensor, kv: PagedKV, scale: float, step: Step) -> Tensor:
        return _paged(query, kv, scale, step, step.arena.kv_table, None)

    def windowed(self, query: Tensor, kv: WindowedKV, scale: float, step: Step) -> Tensor:
        staged = kv.staged and as_words(kv.staged)
        return _paged(query, kv.kept, scale, step, step.arena.window_table, None, kv.size, staged)

    def cross(self, query: Tensor, kv: PagedKV, scale: float, step: Step) -> Tensor:
        return _paged(query, kv, scale, step, step.arena.cross_table, step.cross_ranges)


def _paged(
    query: Tensor, kv: PagedKV, scale: float, step: Step, table: Tensor, ranges: Tensor | None,
    window: int = 0, staged: PagedKV | None = None,
) -> Tensor:  # fmt: skip
    out, (_, heads, head_size) = query.new_empty(query.shape), query.shape
    kv, (_, page_tokens, kv_heads, _) = as_words(kv), kv.keys.shape
    config = _config(query)

    def programs(tokens: int) -> int:
        return kv_heads * ceil_div(tokens * heads // kv_heads, config["QUERIES"])

    def launch(
        grid: tuple[int, ...], chunks: Tensor | None, own: PagedKV | None, parts: Tensor | None
    ) -> None:
        _attend_in_splits[grid](
            query, *kv, table, table.stride(0), out, step.spans, ranges, scale * LOG2_E.value,
            chunks, *(own or (None, None, None)), parts, step.first_key, query.stride(0),
            kv.keys.stride(0), page_tokens, own.keys.stride(0) if own else 0, heads, kv_heads,
            head_size, window, table.shape[1] if window else 0, **config,
        )  # fmt: skip

    if step.multi_token_spans:
        chunks = step.scan_chunk_indices
        launch((programs(SCAN_CHUNK.value), len(chunks)), chunks, staged, None)
    if staged:  # after its spans have read the keys that it replaces, and before single tokens do
        keep_staged(staged, kv, step)
    if not (singles := step.single_token_spans):
        return out
    grid, tokens = (programs(step.query_len), singles), singles * step.query_len
    if grid[0] * power_of_two(singles) >= _PROGRAMS_TO_FILL_A_GPU:
        launch(grid, None, None, None)
        return out
    shape = (tokens, heads, SPLITS.value, head_size + PART_EXTRAS.value)
    parts = query.new_empty(shape, dtype=torch.float32)
    launch((*grid, SPLITS.value), None, None, parts)
    _merge_parts[(heads, tokens)](
        parts, out, step.spans, ranges, heads, head_size, step.query_len, config["RUN"],
        num_warps=1, enable_fp_fusion=False, **with_pdl(),
    )  # fmt: skip
    return out


def _config(query: Tensor) -> dict[str, Any]:
    """It depends on the model and the card alone.

    The compiler may not fuse a product into a sum, since it might choose differently for each form
    of the kernel.
    """
    head_bytes, queries = query.shape[2] * query.element_size(), 64
    room = (shared_memory() - 2**11) // head_bytes - queries
    keys = next((keys for keys in (64, 32) if 4 * keys <= room), 16)
    stages = 3 if head_bytes <= 256 else 2
    if query.dtype == torch.float32:  # multiplied in registers, not on the tensor cores
        queries, keys = 16, 16
    elif head_bytes > 384:  # its sums leave few registers for the scores
        keys, stages = min(keys, 32), 3 if is_hopper() and head_bytes <= 512 else 2
    options = {"num_warps": 4, "num_stages": stages, "enable_fp_fusion": False, **with_pdl()}
    run = WIDE_RUN if head_bytes > 384 else RUN
    return {"QUERIES": queries, "KEYS": keys, "RUN": run, **options}


@triton.jit(do_not_specialize=["table_width", "first_key"])
def _attend_in_splits(
    query: tensor, keys: tensor, values: tensor, kv_scales: tensor, table: tensor,
    table_width: tensor, out: tensor, spans: tensor, ranges: tensor, scale: tensor,
    scan_chunk_indices: tensor, staged_keys: tensor, staged_values: tensor, staged_scales: tensor,
    parts: tensor, first_key: tensor, Q_STRIDE: constexpr, PAGE_STRIDE: constexpr,
    PAGE_TOKENS: constexpr, STAGED_STRIDE: constexpr, HEADS: constexpr, KV_HEADS: constexpr,
    D: constexpr, WINDOW: constexpr, WINDOW_PAGES: constexpr, QUERIES: constexpr, KEYS: constexpr,
    RUN: constexpr,
) -> None:  # fmt: skip
    """A program takes QUERIES of the queries that a span, or a scan chunk, has for one KV head.

    With `parts`, it takes only one split. The longest chunks go first.
    """
    let_next_start()
    GROUP: constexpr = HEADS // KV_HEADS
    WIDTH: constexpr = D if kv_scales is None else D // 2  # of a stored head
    span, ordinal = tl.program_id(1), 0
    if scan_chunk_indices is not None:
        span, ordinal = load_chunk(scan_chunk_indices, tl.num_programs(1) - 1 - span)
    row, first_token, size, start = load_span(spans, span)
    kv_head = tl.program_id(0) % KV_HEADS
    member = tl.program_id(0) // KV_HEADS * QUERIES + tl.arange(0, QUERIES)
    offset, head = member // GROUP, kv_head * GROUP + member % GROUP
    real = offset < size
    if scan_chunk_indices is not None:
        offset += ordinal * SCAN_CHUNK - start % SCAN_CHUNK
        real = (member < SCAN_CHUNK * GROUP) & (offset >= 0) & (offset < size)
    token = first_token + offset
    if ranges is None:
        oldest, seen = tl.zeros_like(offset) + first_key, tl.where(real, start + offset + 1, 0)
        if WINDOW:
            oldest = tl.maximum(oldest, seen - WINDOW)
    else:
        oldest = tl.load(ranges + 2 * token, real, 0)
        seen = tl.load(ranges + 2 * token + 1, real, 0)
    end = tl.max(seen)
    first = tl.min(tl.where(seen > oldest, oldest, end))
    wait_for_inputs()
    if parts is not None and tl.program_id(2) * RUN >= end:
        return

    queries, scale = load_queries(query + token * Q_STRIDE + head * D, real, scale, D, WIDTH)
    kept = keys + kv_head * WIDTH, values + kv_head * WIDTH, kv_scales, table + row * table_width
    staged = staged_keys, staged_values, staged_scales, first_token, start
    merged = start_softmax(queries)
    first_split, end_split = 0, tl.minimum(tl.cdiv(end, RUN), SPLITS)
    if parts is not None:
        first_split, end_split = tl.program_id(2), tl.program_id(2) + 1
    for split in range(first_split, end_split):
        running = start_softmax(queries)
        # One loop over all the split's runs, so that its loads stay ahead from each to the next.
        skipped = _keys_before(first // KEYS * KEYS, split, RUN)
        for done in range(skipped, _keys_before(end, split, RUN), KEYS):
            key = (done // RUN * SPLITS + split) * RUN + done % RUN + tl.arange(0, KEYS)
            stored = (key >= first) & (key < end)
            places = _find_keys(
                key, stored, kv_head, kept, staged,
                WIDTH, KV_HEADS, PAGE_STRIDE, PAGE_TOKENS, WINDOW_PAGES, STAGED_STRIDE,
            )  # fmt: skip
            visible = (key[None, :] >= oldest[:, None]) & (key[None, :] < seen[:, None])
            running = _take_block(running, queries, scale, places, stored, visible, WIDTH)
        merged = running if parts is not None else _merge(merged, running)

    largest, mass, totals = merged
    if parts is None:
        store_heads(out + (token * HEADS + head) * D, real, totals, mass, D, WIDTH)
    else:
        part = parts + ((token * HEADS + head) * SPLITS + first_split) * (D + PART_EXTRAS)
        PARTS: constexpr = D // WIDTH
        slices = head_slices(WIDTH)
        for i in tl.static_range(len(totals)):
            at, inside = part[:, None] + slices[i // PARTS], slices[i // PARTS] < WIDTH
            tl.store(at + i % PARTS * WIDTH, totals[i], real[:, None] & inside)
        tl.store(part + D, largest, real)
        tl.store(part + D + 1, mass, real)


@triton.jit
def _keys_before(position: tensor, split: tensor, RUN: constexpr) -> tensor:
    """How many of the keys before `position` are dealt to `split`."""
    rounds, rest = position // (SPLITS * RUN), position % (SPLITS * RUN)
    return rounds * RUN + tl.minimum(tl.maximum(rest - split * RUN, 0), RUN)


@triton.jit
def _find_keys(
    key: tensor, stored: tensor, kv_head: tensor, kept: tl.tuple, staged: tl.tuple,
    WIDTH: constexpr, KV_HEADS: constexpr, PAGE_STRIDE: constexpr, PAGE_TOKENS: constexpr,
    WINDOW_PAGES: constexpr, STAGED_STRIDE: constexpr,
) -> tl.tuple:  # fmt: skip
    """The addresses of each key, of its value, and of their scales if they have any."""
    keys, values, scales, pages = kept
    index, place = key // PAGE_TOKENS, key % PAGE_TOKENS
    if WINDOW_PAGES:
        index %= WINDOW_PAGES
    page = tl.load(pages + index, stored, 0).to(tl.int64)
    at = page * PAGE_STRIDE + place * (KV_HEADS * WIDTH)
    keys, values = keys + at, values + at
    if scales is not None:
        scales += page * (PAGE_STRIDE // 2) + kv_head * PAGE_TOKENS + place
    if STAGED_STRIDE:  # a block may hold both older keys and the span's own
        own_keys, own_values, own_scales, first_token, start = staged
        token, is_own = first_token + key - start, key >= start
        keys = tl.where(is_own, own_keys + token * STAGED_STRIDE + kv_head * WIDTH, keys)
        values = tl.where(is_own, own_values + token * STAGED_STRIDE + kv_head * WIDTH, values)
        if scales is not None:
            scales = tl.where(is_own, own_scales + token * (STAGED_STRIDE // 2) + kv_head, scales)
    return (keys, values) if scales is None else (keys, values, scales)


@triton.jit
def _take_block(
    running: tl.tuple, queries: tl.tuple, scale: tensor, places: tl.tuple, stored: tensor,
    visible: tensor, WIDTH: constexpr,
) -> tl.tuple:  # fmt: skip
    """One turn of the online softmax."""
    largest, mass, totals = running
    keys = load_stored(places[0], stored, queries[0].dtype, WIDTH)
    scores = dot(queries[0], tl.trans(keys[0]))
    for i in tl.static_range(1, len(queries)):
        scores = dot(queries[i], tl.trans(keys[i]), scores)
    SCALED: constexpr = len(places) == 3
    if SCALED:
        key_scales, value_scales = load_kv_scales(places[2], stored)
        scores *= key_scales[None, :]
    scores = tl.where(visible, scores * scale, -float("inf"))
    # The weights will carry any scales of the values, and must then still fit float16.
    peaks = tl.max(scores + rough_log2(value_scales)[None, :] if SCALED else scores, 1)
    new_largest = tl.maximum(largest, peaks)
    weights, kept = tl.exp2(scores - new_largest[:, None]), tl.exp2(largest - new_largest)
    mass = mass * kept + tl.sum(weights, 1)
    if SCALED:
        weights *= value_scales[None, :]
    values = load_stored(places[1], stored, queries[0].dtype, WIDTH)
    rounded = weights.to(queries[0].dtype)
    sums: tl.tuple = ()
    for i in tl.static_range(len(queries)):
        sums += (dot(rounded, values[i], totals[i] * kept[:, None]),)
    return new_largest, mass, sums


@triton.jit
def _merge(earlier: tl.tuple, later: tl.tuple) -> tl.tuple:
    """Join two online softmaxes. One that has seen no key leaves the other's bits as they are."""
    largest = tl.maximum(earlier[0], later[0])
    first, second = tl.exp2(earlier[0] - largest), tl.exp2(later[0] - largest)
    totals: tl.tuple = ()
    for i in tl.static_range(len(earlier[2])):
        totals += (earlier[2][i] * first[:, None] + later[2][i] * second[:, None],)
    return largest, earlier[1] * first + later[1] * second, totals


@triton.jit
def _merge_parts(
    parts: tensor, out: tensor, spans: tensor, ranges: tensor,
    HEADS: constexpr, D: constexpr, QUERY_LEN: constexpr, RUN: constexpr,
) -> None:  # fmt: skip
    """Merge the splits of one token and head, in order."""
    let_next_start()
    token, one = tl.program_id(1).to(tl.int64), tl.arange(0, 1)
    _, _, size, start = load_span(spans, token // QUERY_LEN)
    offset = tl.program_id(1) % QUERY_LEN
    end = start + offset + 1 if ranges is None else tl.load(ranges + 2 * token + 1)
    wait_for_inputs()
    if offset >= size:
        return
    index, real = token * HEADS + tl.program_id(0) + one, one == 0
    parts += index * (SPLITS * (D + PART_EXTRAS))
    merged = start_softmax(head_slices(D))
    for split in tl.range(tl.minimum(tl.cdiv(end, RUN), SPLITS), num_stages=4):
        part = parts + split * (D + PART_EXTRAS)
        merged = _merge(
            merged, (tl.load(part + D), tl.load(part + D + 1), load_heads(part, real, D))
        )
    store_heads(out + index * D, real, merged[2], merged[1], D, D)

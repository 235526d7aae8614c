"""Attention by the online softmax of FlashAttention, over pages or over a dense tensor.

Blocks have sides that are powers of two, so a head is a tuple of slices: 160 is 128 and 32.
With FP8 KV it is the slices of both its halves in turn, since a stored word has a channel of each.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from stateline.kernels.triton.common import SCAN_CHUNK, dot
from stateline.kernels.triton.kv import load_kv_scales, unpack_halves
from stateline.kernels.triton.pdl import let_next_start, prefetch, wait_for_inputs
from stateline.kernels.triton.spans import load_chunk, load_span
from stateline.kernels.triton.split_kv import PART_EXTRAS, load_row

_LOWEST = constexpr(-1e30)  # finite, so that a query that sees nothing gets zeros and no NaN


@triton.jit
def head_slices(D: constexpr) -> tl.tuple:
    """The channels of each slice, as [1, width]."""
    PADDED: constexpr = (D + 15) // 16 * 16
    tl.static_assert(PADDED < 1024)
    slices: tl.tuple = ()
    for bit in tl.static_range(9, 3, -1):
        if PADDED & (1 << bit):
            slices += (tl.arange(0, 1 << bit)[None, :] + (PADDED - PADDED % (2 << bit)),)
    return slices


@triton.jit
def load_heads(rows: tensor, real: tensor, D: constexpr) -> tl.tuple:
    slices = head_slices(D)
    loaded: tl.tuple = ()
    for i in tl.static_range(len(slices)):
        loaded += (tl.load(rows[:, None] + slices[i], real[:, None] & (slices[i] < D), 0),)
    return loaded


@triton.jit
def load_stored(rows: tensor, real: tensor, DTYPE: constexpr, WIDTH: constexpr) -> tl.tuple:
    """Keys or values as operands, without any scales."""
    stored = load_heads(rows, real, WIDTH)
    if stored[0].dtype == tl.int16:
        words, stored = stored, ()
        for i in tl.static_range(len(words)):
            first, second = unpack_halves(words[i])
            stored += (first.to(DTYPE), second.to(DTYPE))
    return stored


@triton.jit
def load_queries(
    rows: tensor, real: tensor, scale: tensor, D: constexpr, WIDTH: constexpr
) -> tl.tuple:
    """The queries, and the scale of their scores.

    FP8 converts cheaply only to float16, so 16-bit queries are scaled into that, each by itself.
    """
    queries = load_heads(rows, real, WIDTH)
    if WIDTH < D:
        firsts, seconds, queries = queries, load_heads(rows + WIDTH, real, WIDTH), ()
        largest = tl.full((rows.shape[0], 1), 1e-30, tl.float32)
        for i in tl.static_range(len(firsts)):
            sizes = tl.maximum(tl.abs(firsts[i].to(tl.float32)), tl.abs(seconds[i].to(tl.float32)))
            largest = tl.maximum(largest, tl.max(sizes, 1, keep_dims=True))
        DTYPE: constexpr = tl.float32 if firsts[0].dtype == tl.float32 else tl.float16
        for i in tl.static_range(len(firsts)):
            queries += ((firsts[i] / largest).to(DTYPE), (seconds[i] / largest).to(DTYPE))
        scale *= largest
    return queries, scale


@triton.jit
def store_heads(
    rows: tensor, real: tensor, totals: tl.tuple, mass: tensor, D: constexpr, WIDTH: constexpr
) -> None:
    PARTS: constexpr = D // WIDTH
    slices, share = head_slices(WIDTH), 1 / tl.maximum(mass, 1e-30)[:, None]
    for i in tl.static_range(len(totals)):
        at, inside = rows[:, None] + slices[i // PARTS], slices[i // PARTS] < WIDTH
        tl.store(at + i % PARTS * WIDTH, totals[i] * share, real[:, None] & inside)


@triton.jit
def start_softmax(queries: tl.tuple) -> tl.tuple:
    """The online softmax's start: each query's largest score, mass and weighted sum of values."""
    totals: tl.tuple = ()
    for i in tl.static_range(len(queries)):
        totals += (tl.zeros(queries[i].shape, tl.float32),)
    mass = tl.zeros((queries[0].shape[0],), tl.float32)
    return mass + _LOWEST, mass, totals


@triton.jit
def rough_log2(x: tensor) -> tensor:
    """Within 0.09, from a float32's bits. `tl.log2` takes ten times the instructions."""
    return x.to(tl.int32, bitcast=True).to(tl.float32) * 2.0**-23 - 127


@triton.jit
def _attend(
    running: tl.tuple, queries: tl.tuple, visible: tl.tuple, source: tl.tuple,
    first: tensor, end: tensor, WIDTH: constexpr, KEYS: constexpr, WINDOW_PAGES: constexpr = 0,
) -> tl.tuple:  # fmt: skip
    """Take in keys `first` to `end`. Each query sees all, or only its `visible` range."""
    largest, mass, totals = running
    keys, values, kv_scales, paging, scale = source
    pages, page_tokens, page_stride, token_stride = paging
    for block in range(first, end, KEYS):
        key = block + tl.arange(0, KEYS)
        real, page = key < end, key
        if WINDOW_PAGES:
            page = tl.load(pages + key // page_tokens % WINDOW_PAGES, real, 0)
        elif pages is not None:
            page = tl.load(pages + key // page_tokens, real, 0)
        at = page.to(tl.int64) * page_stride + key % page_tokens * token_stride
        block_keys = load_stored(keys + at, real, queries[0].dtype, WIDTH)
        scores = dot(queries[0], tl.trans(block_keys[0]))
        for i in tl.static_range(1, len(queries)):
            scores = dot(queries[i], tl.trans(block_keys[i]), scores)
        if kv_scales is not None:
            pairs = kv_scales + page.to(tl.int64) * (page_stride // 2) + key % page_tokens
            key_scales, value_scales = load_kv_scales(pairs, real)
            scores *= key_scales[None, :]
        if visible is not None:
            seen = (key[None, :] >= visible[0][:, None]) & (key[None, :] < visible[1][:, None])
            scores = tl.where(seen, scores, -float("inf"))

        if kv_scales is None:
            peaks = tl.max(scores, 1) * scale
        else:  # the weights will carry the values' scales, and must then still fit float16
            peaks = tl.max(scores * scale + rough_log2(value_scales)[None, :], 1)
        new_largest = tl.maximum(largest, peaks)
        weights = tl.exp2(scores * scale - new_largest[:, None])
        kept = tl.exp2(largest - new_largest)
        largest, mass = new_largest, mass * kept + tl.sum(weights, 1)
        if kv_scales is not None:
            weights *= value_scales[None, :]
        block_values = load_stored(values + at, real, queries[0].dtype, WIDTH)
        rounded = weights.to(queries[0].dtype)
        sums: tl.tuple = ()
        for i in tl.static_range(len(queries)):
            sums += (dot(rounded, block_values[i], totals[i] * kept[:, None]),)
        totals = sums
    return largest, mass, totals


@triton.jit
def _attend_in_window(
    running: tl.tuple, queries: tl.tuple, kept: tl.tuple, staged: tl.tuple, position: tensor,
    boundary: tensor, start: tensor, end: tensor,
    WIDTH: constexpr, KEYS: constexpr, WINDOW: constexpr, WINDOW_PAGES: constexpr,
) -> tl.tuple:  # fmt: skip
    """A chunk's keys up to `end`: those before the span's `start` are kept, and the rest staged."""
    own, oldest, zeros = tl.maximum(boundary, start), position + 1 - WINDOW, position * 0
    first = tl.maximum(own + 1 - WINDOW, 0)
    visible = oldest, zeros + start
    running = _attend(running, queries, visible, kept, first, start, WIDTH, KEYS, WINDOW_PAGES)
    # From `shared` to the chunk's own keys, there are whole blocks that every query sees.
    first = tl.maximum(first, start)
    seen_by_all = tl.maximum(own - tl.maximum(first, boundary + SCAN_CHUNK - WINDOW), 0)
    shared = own - seen_by_all // KEYS * KEYS
    visible = oldest, zeros + shared
    running = _attend(running, queries, visible, staged, first, shared, WIDTH, KEYS)
    running = _attend(running, queries, None, staged, shared, own, WIDTH, KEYS)
    return _attend(running, queries, (oldest, position + 1), staged, own, end, WIDTH, KEYS)


@triton.jit(do_not_specialize=["table_width"])
def attend_single_token(
    query: tensor, keys: tensor, values: tensor, kv_scales: tensor, table: tensor, out: tensor,
    spans: tensor, ranges: tensor, table_width: tensor, scale: tensor, parts: tensor, rows: tensor,
    Q_STRIDE: constexpr, PAGE_STRIDE: constexpr, PAGE_TOKENS: constexpr,
    HEADS: constexpr, KV_HEADS: constexpr, D: constexpr, KEYS: constexpr, QUERIES: constexpr,
    TOKENS: constexpr, QUERY_LEN: constexpr, FIRST_KEY: constexpr,
    WINDOW: constexpr, WINDOW_PAGES: constexpr, AHEAD: constexpr = 0,
) -> None:  # fmt: skip
    """A program takes one KV head's queries for TOKENS tokens, over one split of their keys."""
    span, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    if rows is not None:
        wait_for_inputs()  # first, so that `merge_splits` may read `rows` early
        span, first_split, splits, _ = load_row(rows, span, splits)
        split += first_split
    let_next_start()
    GROUP: constexpr = HEADS // KV_HEADS
    kv_head, skipped = tl.program_id(0), 0
    if TOKENS < QUERY_LEN:
        kv_head, skipped = kv_head % KV_HEADS, kv_head // KV_HEADS * TOKENS
    row, first_token, size, start = load_span(spans, span)
    if size <= skipped or split >= splits:
        return
    first, end = tl.full((), FIRST_KEY, tl.int32), start + size
    if WINDOW:
        first = tl.maximum(first, start + skipped + 1 - WINDOW)
    if ranges is not None:  # generated tokens all see the same keys
        first, end = tl.load(ranges + 2 * first_token), tl.load(ranges + 2 * first_token + 1)
    share = tl.cdiv(end - first, splits * KEYS) * KEYS
    first, end = first + split * share, tl.minimum(first + (split + 1) * share, end)
    if AHEAD and first + AHEAD <= end:  # memory is idle until the queries come
        early = first + tl.arange(0, AHEAD)[:, None]
        page = tl.load(table + row * table_width + early // PAGE_TOKENS).to(tl.int64)
        lines = page * PAGE_STRIDE + (early % PAGE_TOKENS * KV_HEADS + kv_head) * D
        lines += tl.arange(0, D // 64)[None, :] * 64
        prefetch(keys + lines)
        prefetch(values + lines)

    wait_for_inputs()
    member = tl.arange(0, QUERIES)
    head, real, token = kv_head * GROUP + member, member < GROUP, first_token
    oldest, seen = tl.zeros_like(member), tl.zeros_like(member) + end
    if QUERY_LEN > 1:
        offset = skipped + member // GROUP
        head, token = kv_head * GROUP + member % GROUP, first_token + offset
        real = (member < TOKENS * GROUP) & (offset < size)
        if ranges is None:
            seen = tl.minimum(seen, start + offset + 1)
        if WINDOW:
            oldest = start + offset + 1 - WINDOW
    WIDTH: constexpr = D if kv_scales is None else D // 2  # of a stored head
    queries, scale = load_queries(query + token * Q_STRIDE + head * D, real, scale, D, WIDTH)
    visible = oldest, seen
    paging = table + row * table_width, PAGE_TOKENS, PAGE_STRIDE, KV_HEADS * WIDTH
    if kv_scales is not None:
        kv_scales += kv_head * PAGE_TOKENS
    source = keys + kv_head * WIDTH, values + kv_head * WIDTH, kv_scales, paging, scale
    running = start_softmax(queries)
    running = _attend(running, queries, visible, source, first, end, WIDTH, KEYS, WINDOW_PAGES)
    largest, mass, totals = running
    if parts is None or (rows is not None and splits == 1):
        store_heads(out + (token * HEADS + head) * D, real, totals, mass, D, WIDTH)
    else:
        place = (tl.program_id(1) * QUERY_LEN + token - first_token) * HEADS + head
        part = parts + (place * tl.num_programs(2) + tl.program_id(2)) * (D + PART_EXTRAS)
        store_heads(part, real, totals, mass, D, WIDTH)
        tl.store(part + D, largest, real)
        tl.store(part + D + 1, mass, real)


@triton.jit(do_not_specialize=["table_width"])
def attend_multi_token(
    query: tensor, keys: tensor, values: tensor, kv_scales: tensor, table: tensor, out: tensor,
    spans: tensor, ranges: tensor, table_width: tensor, scale: tensor, scan_chunk_indices: tensor,
    staged_keys: tensor, staged_values: tensor, staged_scales: tensor,
    Q_STRIDE: constexpr, PAGE_STRIDE: constexpr, PAGE_TOKENS: constexpr,
    HEADS: constexpr, KV_HEADS: constexpr, D: constexpr, KEYS: constexpr, PACK: constexpr,
    STAGED_STRIDE: constexpr, WINDOW: constexpr, WINDOW_PAGES: constexpr,
) -> None:  # fmt: skip
    """A program takes one chunk of PACK heads that share keys. The longest chunks go first."""
    first_head, member = tl.program_id(0) * PACK, tl.arange(0, PACK * SCAN_CHUNK)
    head = first_head + member // SCAN_CHUNK
    span, ordinal = load_chunk(scan_chunk_indices, tl.num_programs(1) - 1 - tl.program_id(1))
    row, first_token, size, start = load_span(spans, span)
    boundary = (start // SCAN_CHUNK + ordinal) * SCAN_CHUNK
    position = boundary + member % SCAN_CHUNK
    token, real = first_token + position - start, (position >= start) & (position < start + size)
    WIDTH: constexpr = D if kv_scales is None else D // 2  # of a stored head
    queries, scale = load_queries(query + token * Q_STRIDE + head * D, real, scale, D, WIDTH)
    kv_head = first_head // (HEADS // KV_HEADS)
    paging = table + row * table_width, PAGE_TOKENS, PAGE_STRIDE, KV_HEADS * WIDTH
    if kv_scales is not None:
        kv_scales += kv_head * PAGE_TOKENS
    source = keys + kv_head * WIDTH, values + kv_head * WIDTH, kv_scales, paging, scale

    running = start_softmax(queries)
    first, end = boundary, tl.minimum(boundary + SCAN_CHUNK, start + size)
    if WINDOW:
        origin = (first_token - start) * STAGED_STRIDE  # so that a key's position is its page
        if staged_scales is not None:
            staged_scales += (first_token - start) * (STAGED_STRIDE // 2) + kv_head
        at = origin + kv_head * WIDTH
        by_token = None, 1, STAGED_STRIDE, 0
        staged = staged_keys + at, staged_values + at, staged_scales, by_token, scale
        running = _attend_in_window(
            running, queries, source, staged, position, boundary, start, end,
            WIDTH, KEYS, WINDOW, WINDOW_PAGES,
        )  # fmt: skip
    elif ranges is None:  # causal: only the chunk's own keys need a mask
        visible = tl.zeros_like(position), position + 1
        running = _attend(running, queries, None, source, 0, first, WIDTH, KEYS)
        running = _attend(running, queries, visible, source, first, end, WIDTH, KEYS)
    else:
        visible = tl.load(ranges + 2 * token, real, 0), tl.load(ranges + 2 * token + 1, real, 0)
        end = tl.max(visible[1])
        first = tl.min(tl.where(visible[1] > visible[0], visible[0], end))
        running = _attend(running, queries, visible, source, first, end, WIDTH, KEYS)
    _, mass, totals = running
    store_heads(out + (token * HEADS + head) * D, real, totals, mass, D, WIDTH)


@triton.jit(do_not_specialize=["query_count", "key_count"])
def attend_dense(
    query: tensor, keys: tensor, values: tensor, out: tensor,
    query_count: tensor, key_count: tensor, scale: tensor,
    Q_STRIDE: constexpr, PAGE_STRIDE: constexpr, PAGE_TOKENS: constexpr,
    HEADS: constexpr, KV_HEADS: constexpr, D: constexpr, KEYS: constexpr, QUERIES: constexpr,
) -> None:  # fmt: skip
    """Unmasked attention over dense KV, in which each key counts as a page of one token."""
    token, head = tl.program_id(0).to(tl.int64) * QUERIES + tl.arange(0, QUERIES), tl.program_id(1)
    queries = load_heads(query + token * Q_STRIDE + head * D, token < query_count, D)
    visible = tl.zeros((QUERIES,), tl.int32), tl.zeros((QUERIES,), tl.int32) + key_count
    kv_offset, whole = head // (HEADS // KV_HEADS) * D, key_count // KEYS * KEYS
    paging = None, PAGE_TOKENS, PAGE_STRIDE, 0
    source = keys + kv_offset, values + kv_offset, None, paging, scale
    running = _attend(start_softmax(queries), queries, None, source, 0, whole, D, KEYS)
    _, mass, totals = _attend(running, queries, visible, source, whole, key_count, D, KEYS)
    store_heads(out + (token * HEADS + head) * D, token < query_count, totals, mass, D, D)

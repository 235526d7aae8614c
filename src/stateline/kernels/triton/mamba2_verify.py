"""Verifies drafts in Mamba-2: a token and its drafts are one small chunk, which is not folded."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from stateline.kernels.triton.common import (
    RING_BLOCK,
    dot,
    find_tile,
    find_tiles,
    nth_tile,
    only_if,
)
from stateline.kernels.triton.mamba2_decode import COLUMNS
from stateline.kernels.triton.mamba2_ring import decay_rate, time_step
from stateline.kernels.triton.pdl import let_next_start, wait_for_inputs
from stateline.kernels.triton.spans import load_folds, load_span
from stateline.kernels.triton.state import (
    as_operand,
    dequantize,
    load_scales,
    store_state,
    times_operand,
)


@triton.jit(do_not_specialize=["state_slot", "scale_slot", "x_slot", "b_slot", "dt_slot"])
def verify(
    x: tensor, b: tensor, c: tensor, y: tensor, a_log: tensor, skip: tensor,
    spans: tensor, table: tensor, states: tensor, state_slot: tensor,
    scales: tensor, scale_slot: tensor,
    ring_x: tensor, x_slot: tensor, ring_b: tensor, b_slot: tensor,
    ring_dt: tensor, dt_slot: tensor,
    dt: tensor, dt_bias: tensor, dt_low: tensor, dt_high: tensor, DT_STRIDE: constexpr,
    STATE_PAGES: constexpr, PAGE_BYTES: constexpr, X_STRIDE: constexpr, B_STRIDE: constexpr,
    H: constexpr, G: constexpr, P: constexpr, N: constexpr, BLOCK_P: constexpr, BLOCK_N: constexpr,
    RING: constexpr, HEADS: constexpr, STAGES: constexpr,
) -> None:  # fmt: skip
    """A program takes HEADS heads of one group of one sequence, as in decoding.

    They share the products of B and C, and their tiles stream through shared memory. The stored
    state is only read, unless the ring is due to be folded. Tokens run along the result's columns.
    """
    let_next_start()
    row, first_token, size, start = load_span(spans, tl.program_id(1))
    folded, fold_to = load_folds(spans, tl.program_id(1))
    if size == 0:
        return
    pages = table + row * STATE_PAGES
    first_head, column = tl.program_id(0) * HEADS, tl.arange(0, COLUMNS)[None, :]
    head, used, group = first_head + column, column < HEADS, first_head // (H // G)
    p, n = tl.arange(0, BLOCK_P)[:, None], tl.arange(0, BLOCK_N)[None, :]
    tiles = find_tiles(states, pages, state_slot + first_head, HEADS, P * N, PAGE_BYTES)
    xs = find_tiles(ring_x, pages, x_slot + first_head, HEADS, RING * P, PAGE_BYTES)
    bs = find_tile(ring_b, pages, b_slot + group, RING * N, PAGE_BYTES)
    dts = find_tile(ring_dt, pages, dt_slot, RING * H, PAGE_BYTES)
    if scales is not None:
        scales = find_tile(scales, pages, scale_slot, H * P, PAGE_BYTES) + first_head * P

    t = tl.arange(0, RING_BLOCK)
    entry, live = (folded + t) % RING, folded + t < start
    past_b = tl.load(bs + entry[:, None] * N + n, live[:, None] & (n < N), 0.0)
    past_dt = tl.load(dts + entry[:, None] * H + head, live[:, None] & used, 0.0)
    rate = decay_rate(tl.load(a_log + head, used, 0.0))
    bias = tl.load(dt_bias + head, used, 0.0)
    # What is left of the state, and of each entry, just before the first token.
    total = tl.sum(past_dt, 0, keep_dims=True)
    decays = tl.exp2(rate * total)
    weights = past_dt * tl.exp2(rate * (total - tl.cumsum(past_dt, 0)))

    wait_for_inputs()
    token, real, newest = first_token + t, t < size, (start + t) % RING
    in_b, in_dt = real[:, None] & (n < N), real[:, None] & used
    new_b = tl.load(b + token[:, None] * B_STRIDE + group * N + n, in_b, 0.0)
    query = tl.load(c + token[:, None] * B_STRIDE + group * N + n, in_b, 0.0)
    raw_dt = tl.load(dt + token[:, None] * DT_STRIDE + head, in_dt, 0.0)
    new_dt = tl.where(in_dt, time_step(raw_dt, bias, dt_low, dt_high), 0.0)
    log_decays = tl.cumsum(new_dt, 0) * rate
    # The ring has entries to spare, so no program is still reading these.
    tl.store(dts + newest[:, None] * H + head, new_dt, in_dt)
    tl.store(bs + newest[:, None] * N + n, new_b, only_if(first_head % (H // G) == 0, in_b))
    past_scores = dot(past_b, tl.trans(query))
    new_scores = tl.where(t[:, None] <= t[None, :], dot(new_b, tl.trans(query)), 0.0)
    queries, query_scale = as_operand(query, scales)

    in_tile, in_ring, in_x = (p < P) & (n < N), (p < P) & live[None, :], (p < P) & real[None, :]
    for folds in tl.static_range(2):  # two loops, so that the usual one is free of the fold
        if (fold_to > folded) == folds:
            for index in tl.range(HEADS, num_stages=STAGES):
                tile, ring, own = nth_tile(tiles, index), nth_tile(xs, index), column == index
                channel = (first_head + index) * P + p
                own_scales = None if scales is None else scales + index * P
                row_scales = load_scales(own_scales, p, only_if(folded > 0, p < P))
                state = tl.load(tile + (p * N + n), only_if(folded > 0, in_tile), 0)
                past_x = tl.load(ring + (entry[None, :] * P + p), in_ring, 0.0)
                new_x = tl.load(x + (token[None, :] * X_STRIDE + channel), in_x, 0.0)
                skipped = tl.load(skip + first_head + index)
                weight, log_decay = _column(weights, own), _column(log_decays, own)
                left = dequantize(tl.sum(tl.where(own, decays, 0.0)), row_scales)

                out = times_operand(state, queries) * (left * tl.trans(query_scale))
                out = dot(past_x, (past_scores * weight[:, None]).to(past_x.dtype), out)
                between = tl.exp2(tl.minimum(log_decay[None, :] - log_decay[:, None], 0.0))
                scores = new_scores * between * _column(new_dt, own)[:, None]
                out = out * tl.exp2(log_decay)[None, :] + new_x * skipped
                out = dot(new_x, scores.to(new_x.dtype), out)
                tl.store(y + (token[None, :] * (H * P) + channel), out, in_x)
                tl.store(ring + (newest[None, :] * P + p), new_x, in_x)
                if folds:
                    weighted = (past_x * weight[None, :]).to(past_b.dtype)
                    updated = dot(weighted, past_b, state.to(tl.float32) * left)
                    store_state(tile, own_scales, p, n, updated, P, N)


@triton.jit
def _column(by_head: tensor, own: tensor) -> tensor:
    return tl.sum(tl.where(own, by_head, 0.0), 1)

"""One token of Mamba-2: a decayed read of the state, plus an attention over the ring."""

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

COLUMNS = RING_BLOCK  # the most heads to a program


@triton.jit(do_not_specialize=["state_slot", "scale_slot", "x_slot", "b_slot", "dt_slot"])
def decode(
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
    """A program takes HEADS heads of one group of one sequence.

    Each head has a column of the small matrices. So the loop over heads is two dots on
    tiles that stream through shared memory, and no thread waits for another's sum.
    Prefetching the state into the L2 cache gains nothing on an H100.
    """
    let_next_start()
    row, token, size, position = load_span(spans, tl.program_id(1))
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

    past = folded + tl.arange(0, RING_BLOCK)
    entry, live = past % RING, past < position
    past_b = tl.load(bs + entry[:, None] * N + n, live[:, None] & (n < N), 0.0)
    past_dt = tl.load(dts + entry[:, None] * H + head, live[:, None] & used, 0.0)
    rate = decay_rate(tl.load(a_log + head, used, 0.0))
    bias = tl.load(dt_bias + head, used, 0.0)
    skipped = tl.load(skip + head, used, 0.0)

    # What is left of the state, and of each entry, just before this token.
    total = tl.sum(past_dt, 0, keep_dims=True)
    decay = tl.exp2(rate * total)
    weights = past_dt * tl.exp2(rate * (total - tl.cumsum(past_dt, 0)))
    row_scales = load_scales(scales, column * P + p, only_if(folded > 0, used & (p < P)))

    wait_for_inputs()
    # C and B are loaded once for each of the ring's rows, so that sums over them stay in a warp.
    repeated = token * B_STRIDE + group * N + tl.broadcast_to(n, past_b.shape)
    query, new_b = tl.load(c + repeated, n < N, 0.0), tl.load(b + repeated, n < N, 0.0)
    new_x = tl.load(x + token * X_STRIDE + head * P + p, used & (p < P), 0.0)
    raw_dt = tl.load(dt + token * DT_STRIDE + head, used, 0.0)
    new_dt = time_step(raw_dt, bias, dt_low, dt_high)
    scores = (weights * tl.sum(past_b.to(tl.float32) * query, 1, keep_dims=True)).to(query.dtype)
    own_weight = new_dt * tl.sum(new_b.to(tl.float32) * query, 1)[None, :] + skipped
    queries, query_scale = as_operand(query, scales)
    state_weight = decay * tl.trans(query_scale)

    # The ring has an entry to spare, so no program is still reading this one.
    newest = position % RING
    once = only_if(first_head % (H // G) == 0, (past == folded)[:, None] & (n < N))
    tl.store(bs + newest * N + tl.broadcast_to(n, new_b.shape), new_b, once)

    from_state = tl.zeros((BLOCK_P, COLUMNS), tl.float32)
    from_ring = tl.zeros((BLOCK_P, COLUMNS), tl.float32)
    in_tile, in_ring = (p < P) & (n < N), (p < P) & live[None, :]
    for folds in tl.static_range(2):  # two loops, so that the usual one is free of the fold
        if (fold_to > folded) == folds:
            if folds:  # Triton doesn't pipeline so small a load, so it is made a turn ahead
                next_scales = load_scales(scales, p, only_if(folded > 0, p < P))
            for index in tl.range(HEADS, num_stages=STAGES):
                tile, own = nth_tile(tiles, index), column == index
                if folds:
                    own_scales = None if scales is None else scales + index * P
                    old_scales, more = next_scales, (folded > 0) & (index + 1 < HEADS)
                    next_scales = load_scales(own_scales, p + P, only_if(more, p < P))
                state = tl.load(tile + (p * N + n), only_if(folded > 0, in_tile), 0)
                past_x = tl.load(nth_tile(xs, index) + (entry[None, :] * P + p), in_ring, 0.0)
                product = times_operand(state, queries)
                from_ring = tl.where(own, dot(past_x, scores), from_ring)
                from_state = tl.where(own, product, from_state)
                if folds:
                    weighted = past_x * tl.sum(tl.where(own, weights, 0.0), 1)[None, :]
                    left = dequantize(tl.sum(tl.where(own, decay, 0.0)), old_scales)
                    updated = dot(weighted.to(past_b.dtype), past_b, state.to(tl.float32) * left)
                    store_state(tile, own_scales, p, n, updated, P, N)

    read = dequantize(from_state * state_weight, row_scales) + from_ring
    out = read * tl.exp2(rate * new_dt) + new_x * own_weight
    tl.store(y + (token * H + head) * P + p, out, used & (p < P))
    tl.store(nth_tile(xs, column) + newest * P + p, new_x, used & (p < P))
    tl.store(dts + newest * H + head, new_dt, used)

"""One token of Mamba-2: a decayed read of the checkpoint, plus an attention over the ring."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from stateline.kernels.triton.common import FOLD, RING, dot, find_tile, load_folds, load_span, only_if
from stateline.kernels.triton.mamba2_ring import decay_rate, fold_ring, time_step


@triton.jit(do_not_specialize=["state_slot", "x_slot", "b_slot", "dt_slot"])
def decode(
    x: tensor, b: tensor, c: tensor, y: tensor, a_log: tensor, skip: tensor,
    spans: tensor, table: tensor, states: tensor, state_slot: tensor,
    ring_x: tensor, x_slot: tensor, ring_b: tensor, b_slot: tensor, ring_dt: tensor, dt_slot: tensor,
    dt: tensor, dt_bias: tensor, dt_low: tensor, dt_high: tensor, DT_STRIDE: constexpr,
    STATE_PAGES: constexpr, PAGE_BYTES: constexpr, X_STRIDE: constexpr, B_STRIDE: constexpr,
    H: constexpr, G: constexpr, P: constexpr, N: constexpr, BLOCK_P: constexpr, BLOCK_N: constexpr,
    HEADS: constexpr, STAGES: constexpr, USE_DOT: constexpr,
) -> None:  # fmt: skip
    """A program takes HEADS heads of one group of one sequence."""
    row, token, size, position = load_span(spans, tl.program_id(1))
    folded, fold_to = load_folds(spans, tl.program_id(1))
    if size == 0:
        return
    pages = table + row * STATE_PAGES
    first_head = tl.program_id(0) * HEADS
    head, group = first_head + tl.arange(0, HEADS), first_head // (H // G)
    p, n = tl.arange(0, BLOCK_P), tl.arange(0, BLOCK_N)
    channel, real = head[:, None] * P + p[None, :], (p < P)[None, :]
    xs = find_tile(ring_x, pages, x_slot + head, RING * P, PAGE_BYTES)[:, None] + p[None, :]
    bs = find_tile(ring_b, pages, b_slot + group, RING * N, PAGE_BYTES)
    dts = find_tile(ring_dt, pages, dt_slot, RING * H, PAGE_BYTES)

    # These loads are under way while the checkpoints are read.
    past = folded + tl.arange(0, FOLD)
    entry, live = past % RING, past < position
    past_x = tl.load(xs[None] + entry[:, None, None] * P, live[:, None, None] & real[None], 0.0)
    past_b = tl.load(bs + entry[:, None] * N + n[None, :], live[:, None] & (n < N)[None, :], 0.0)
    past_dt = tl.load(dts + entry[:, None] * H + head[None, :], live[:, None], 0.0)
    new_x = tl.load(x + token * X_STRIDE + channel, real, 0.0)
    new_b = tl.load(b + token * B_STRIDE + group * N + n, n < N, 0.0)
    query = tl.load(c + token * B_STRIDE + group * N + n, n < N, 0.0)
    raw_dt, bias = tl.load(dt + token * DT_STRIDE + head), tl.load(dt_bias + head)
    rate, skipped = decay_rate(tl.load(a_log + head)), tl.load(skip + head)

    read = tl.zeros((HEADS, BLOCK_P), tl.float32)
    cell, in_tile = p[:, None] * N + n[None, :], (p < P)[:, None] & (n < N)[None, :]
    column = tl.arange(0, 16)[None, :]
    columns = tl.where(column == 0, query[:, None], 0.0).to(query.dtype)
    if fold_to > folded:
        for index in tl.range(HEADS, num_stages=STAGES):
            one = first_head + index
            tile = find_tile(states, pages, state_slot + one, P * N, PAGE_BYTES) + cell
            state = tl.load(tile, only_if(folded > 0, in_tile), 0.0)
            if USE_DOT:
                product = tl.sum(dot(state.to(query.dtype), columns), 1)
            else:
                product = tl.sum(state.to(tl.float32) * query[None, :], 1)
            read = tl.where((head == one)[:, None], product[None, :], read)
            own_xs = find_tile(ring_x, pages, x_slot + one, RING * P, PAGE_BYTES)
            own_rate = decay_rate(tl.load(a_log + one))
            moved = fold_ring(state, own_xs, bs, dts + one, own_rate, folded, fold_to, H, P, N)
            tl.store(tile, moved, in_tile)
    elif folded > 0:
        for index in tl.range(HEADS, num_stages=STAGES):
            one = first_head + index
            tile = find_tile(states, pages, state_slot + one, P * N, PAGE_BYTES) + cell
            state = tl.load(tile, in_tile, 0.0)
            if USE_DOT:
                product = tl.sum(dot(state.to(query.dtype), columns), 1)
            else:
                product = tl.sum(state.to(tl.float32) * query[None, :], 1)
            read = tl.where((head == one)[:, None], product[None, :], read)

    new_dt = time_step(raw_dt, bias, dt_low, dt_high)
    total = tl.sum(past_dt, 0) + new_dt
    weight = past_dt * tl.exp2(rate[None, :] * (total[None, :] - tl.cumsum(past_dt, 0)))
    weight *= tl.sum(past_b.to(tl.float32) * query[None, :], 1)[:, None]
    own_weight = new_dt * tl.sum(new_b.to(tl.float32) * query) + skipped
    out = read * tl.exp2(rate * total)[:, None] + new_x * own_weight[:, None]
    tl.store(y + token * (H * P) + channel, out + tl.sum(past_x * weight[:, :, None], 0), real)

    # The ring has an entry to spare, so no program is still reading this one.
    newest = position % RING
    tl.store(xs + newest * P, new_x, real)
    tl.store(dts + newest * H + head, new_dt)
    tl.store(bs + newest * N + n, new_b, only_if(first_head % (H // G) == 0, n < N))

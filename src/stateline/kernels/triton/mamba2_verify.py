"""Verifies drafts in Mamba-2: a token and its drafts are one small chunk, which is not folded."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from stateline.kernels.triton.common import RING_BLOCK, dot, find_tile, only_if
from stateline.kernels.triton.mamba2_ring import decay_rate, fold_ring, time_step
from stateline.kernels.triton.pdl import let_next_start, wait_for_inputs
from stateline.kernels.triton.spans import load_folds, load_span
from stateline.kernels.triton.state import load_state, store_state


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
    RING: constexpr,
) -> None:  # fmt: skip
    """A program takes one head of one sequence. Tokens run along the columns."""
    let_next_start()
    head = tl.program_id(0)
    row, first_token, size, start = load_span(spans, tl.program_id(1))
    folded, fold_to = load_folds(spans, tl.program_id(1))
    if size == 0:
        return
    pages, group = table + row * STATE_PAGES, head // (H // G)
    p, n = tl.arange(0, BLOCK_P)[:, None], tl.arange(0, BLOCK_N)[None, :]
    t = tl.arange(0, RING_BLOCK)
    tile = find_tile(states, pages, state_slot + head, P * N, PAGE_BYTES)
    if scales is not None:
        scales = find_tile(scales, pages, scale_slot, H * P, PAGE_BYTES) + head * P
    xs = find_tile(ring_x, pages, x_slot + head, RING * P, PAGE_BYTES)
    bs = find_tile(ring_b, pages, b_slot + group, RING * N, PAGE_BYTES)
    dts = find_tile(ring_dt, pages, dt_slot, RING * H, PAGE_BYTES) + head
    rate = decay_rate(tl.load(a_log + head))
    stored = load_state(tile, scales, p, n, folded > 0, P, N)
    rows = tl.arange(0, BLOCK_P)
    state = fold_ring(stored, rows, xs, bs, dts, rate, folded, start, H, P, N, RING)
    bias, skipped = tl.load(dt_bias + head), tl.load(skip + head)

    wait_for_inputs()
    if fold_to > folded:
        store_state(tile, scales, p, n, state, P, N)
    token, real = first_token + t, t < size
    in_x, in_b = real[None, :] & (p < P), real[:, None] & (n < N)
    new_x = tl.load(x + token[None, :] * X_STRIDE + head * P + p, in_x, 0.0)
    new_b = tl.load(b + token[:, None] * B_STRIDE + group * N + n, in_b, 0.0)
    queries = tl.trans(tl.load(c + token[:, None] * B_STRIDE + group * N + n, in_b, 0.0))
    raw_dt = tl.load(dt + token * DT_STRIDE + head, real, 0.0)
    new_dt = tl.where(real, time_step(raw_dt, bias, dt_low, dt_high), 0.0)

    log_decay = tl.cumsum(new_dt, 0) * rate
    between = tl.exp2(tl.minimum(log_decay[None, :] - log_decay[:, None], 0.0)) * new_dt[:, None]
    scores = tl.where(t[:, None] <= t[None, :], dot(new_b, queries) * between, 0.0)
    out = dot(state.to(queries.dtype), queries) * tl.exp2(log_decay)[None, :] + new_x * skipped
    out = dot(new_x, scores.to(new_x.dtype), out)
    tl.store(y + (token[None, :] * H + head) * P + p, out, in_x)

    # The ring has entries to spare, so no program is still reading these.
    entry = (start + t) % RING
    tl.store(xs + entry[None, :] * P + p, new_x, in_x)
    tl.store(dts + entry * H, new_dt, real)
    tl.store(bs + entry[:, None] * N + n, new_b, only_if(head % (H // G) == 0, in_b))

"""The chunked Mamba-2 scan. A program walks one head through one span, its state in registers."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from stateline.kernels.triton.common import FOLD, SCAN_CHUNK, dot, find_tile, only_if
from stateline.kernels.triton.mamba2_ring import decay_rate, fold_ring, time_step
from stateline.kernels.triton.spans import load_chunk, load_first_chunk, load_folds, load_span
from stateline.kernels.triton.state import load_state, store_state

DECAY_ROWS = constexpr(4)
_SLOTS = ["state_slot", "scale_slot", "x_slot", "b_slot", "dt_slot", "first_span"]


@triton.jit
def prepare_decays(
    decays: tensor, a_log: tensor, spans: tensor, scan_chunk_indices: tensor,
    dt: tensor, dt_bias: tensor, dt_low: tensor, dt_high: tensor, DT_STRIDE: constexpr,
    H: constexpr, HEADS: constexpr,
) -> None:  # fmt: skip
    """Compute four rows for each chunk and head, to take the cumsums out of the scan's loop.

    They are: the log of the decay from the chunk's start to each token; each token's dt; its
    weight in the state that the chunk leaves; and, repeated, the decay of the state before.
    """
    span, ordinal = load_chunk(scan_chunk_indices, tl.program_id(0))
    _, first_token, size, start = load_span(spans, span)
    _, fold_to = load_folds(spans, span)
    head = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None]
    t = tl.arange(0, SCAN_CHUNK)[None, :]
    index = ordinal * SCAN_CHUNK - start % SCAN_CHUNK + t
    real = (head < H) & (index >= 0) & (index < size)

    raw = tl.load(dt + (first_token + index) * DT_STRIDE + head, real, 0.0)
    bias = tl.load(dt_bias + head, head < H, 0.0)
    step = tl.where(real, time_step(raw, bias, dt_low, dt_high), 0.0)
    log_decay = tl.cumsum(step, 1) * decay_rate(tl.load(a_log + head, head < H, 0.0))
    final = start + index < fold_to
    total = tl.min(tl.where(final, log_decay, 0.0), 1, keep_dims=True)

    rows = decays + (tl.program_id(0).to(tl.int64) * H + head) * (DECAY_ROWS * SCAN_CHUNK) + t
    weight = tl.where(final, step * tl.exp2(tl.minimum(total - log_decay, 0.0)), 0.0)
    tl.store(rows, log_decay, head < H)
    tl.store(rows + SCAN_CHUNK, step, head < H)
    tl.store(rows + 2 * SCAN_CHUNK, weight, head < H)
    tl.store(rows + 3 * SCAN_CHUNK, tl.exp2(total), head < H)


@triton.jit(do_not_specialize=_SLOTS)
def scan(
    x: tensor, b: tensor, c: tensor, y: tensor, a_log: tensor, skip: tensor,
    spans: tensor, table: tensor, states: tensor, state_slot: tensor,
    scales: tensor, scale_slot: tensor,
    ring_x: tensor, x_slot: tensor, ring_b: tensor, b_slot: tensor,
    ring_dt: tensor, dt_slot: tensor,
    decays: tensor, first_span: tensor,
    STATE_PAGES: constexpr, PAGE_BYTES: constexpr, X_STRIDE: constexpr, B_STRIDE: constexpr,
    H: constexpr, G: constexpr, P: constexpr, N: constexpr, BLOCK_P: constexpr, BLOCK_N: constexpr,
    RING: constexpr, ROWS: constexpr,
) -> None:  # fmt: skip
    """A program takes ROWS channels of one head of one sequence."""
    head, span = tl.program_id(0), first_span + tl.program_id(1)
    group = head // (H // G)
    row, first_token, size, start = load_span(spans, span)
    folded, fold_to = load_folds(spans, span)
    pages = table + row * STATE_PAGES
    within, n, t = tl.arange(0, ROWS), tl.arange(0, BLOCK_N), tl.arange(0, SCAN_CHUNK)
    p = within if ROWS == BLOCK_P else tl.program_id(2) * ROWS + within

    tile = find_tile(states, pages, state_slot + head, P * N, PAGE_BYTES)
    if scales is not None:
        scales = find_tile(scales, pages, scale_slot, H * P, PAGE_BYTES) + head * P
    state = fold_ring(
        load_state(tile, scales, p[:, None], n[None, :], folded > 0, P, N), p,
        find_tile(ring_x, pages, x_slot + head, RING * P, PAGE_BYTES),
        find_tile(ring_b, pages, b_slot + group, RING * N, PAGE_BYTES),
        find_tile(ring_dt, pages, dt_slot, RING * H, PAGE_BYTES) + head,
        decay_rate(tl.load(a_log + head)), folded, start, H, P, N, RING,
    )  # fmt: skip

    skipped = tl.load(skip + head)
    decays += (load_first_chunk(spans, span) * H + head) * (DECAY_ROWS * SCAN_CHUNK)
    for first in range(-(start % SCAN_CHUNK), size, SCAN_CHUNK):
        token, real = first_token + first, ((first + t >= 0) & (first + t < size))[:, None]
        in_x, in_b = real & (p < P)[None, :], real & (n < N)[None, :]
        x_at = token * X_STRIDE + head * P + (t[:, None] * X_STRIDE + p[None, :])
        b_at = token * B_STRIDE + group * N + (t[:, None] * B_STRIDE + n[None, :])
        y_at = token * (H * P) + head * P + (t[:, None] * (H * P) + p[None, :])
        xs, bs = tl.load(x + x_at, in_x, 0.0), tl.load(b + b_at, in_b, 0.0)
        cs = tl.load(c + b_at, in_b, 0.0)
        log_decay, step = tl.load(decays + t), tl.load(decays + SCAN_CHUNK + t)
        weight = tl.load(decays + 2 * SCAN_CHUNK + t)
        decay = tl.load(
            decays + 3 * SCAN_CHUNK + (within if ROWS <= SCAN_CHUNK else within % SCAN_CHUNK)
        )
        decays += H * DECAY_ROWS * SCAN_CHUNK

        between = tl.exp2(log_decay[:, None] - log_decay[None, :]) * step[None, :]
        scores = tl.where(t[:, None] >= t[None, :], dot(cs, tl.trans(bs)) * between, 0.0)
        # Transposed, so that the state is a left operand, which can stay in registers.
        out = dot(state.to(cs.dtype), tl.trans(cs)) * tl.exp2(log_decay)[None, :]
        out = dot(tl.trans(xs), tl.trans(scores.to(xs.dtype)), out + tl.trans(xs) * skipped)
        tl.store(y + y_at, tl.trans(out.to(xs.dtype)), in_x)
        weighted = (tl.trans(xs) * weight[None, :]).to(xs.dtype)
        state = dot(weighted, bs, state * decay[:, None])
    if fold_to > folded:
        store_state(tile, scales, p[:, None], n[None, :], state, P, N)


@triton.jit(do_not_specialize=_SLOTS)
def fill_ring(
    x: tensor, b: tensor, spans: tensor, table: tensor, first_span: tensor,
    ring_x: tensor, x_slot: tensor, ring_b: tensor, b_slot: tensor,
    ring_dt: tensor, dt_slot: tensor,
    dt: tensor, dt_bias: tensor, dt_low: tensor, dt_high: tensor, DT_STRIDE: constexpr,
    STATE_PAGES: constexpr, PAGE_BYTES: constexpr, X_STRIDE: constexpr, B_STRIDE: constexpr,
    H: constexpr, G: constexpr, P: constexpr, N: constexpr, BLOCK_P: constexpr, BLOCK_N: constexpr,
    RING: constexpr, HEADS: constexpr,
) -> None:  # fmt: skip
    """Put a span's tokens from `fold_to` on into the ring."""
    span = first_span + tl.program_id(1)
    row, first_token, size, start = load_span(spans, span)
    _, fold_to = load_folds(spans, span)
    pages = table + row * STATE_PAGES
    first_head = tl.program_id(0) * HEADS
    head, group = first_head + tl.arange(0, HEADS)[None, :], first_head // (H // G)
    p, n = tl.arange(0, BLOCK_P)[None, None, :], tl.arange(0, BLOCK_N)[None, :]
    position = (fold_to + tl.arange(0, FOLD))[:, None]
    token, entry = first_token + position - start, position % RING
    new = (position >= start) & (position < start + size)

    xs = find_tile(ring_x, pages, x_slot + head, RING * P, PAGE_BYTES) + entry * P
    in_x = new[:, :, None] & (p < P)
    values = tl.load(x + (token * X_STRIDE + head * P)[:, :, None] + p, in_x)
    tl.store(xs[:, :, None] + p, values, in_x)

    bs = find_tile(ring_b, pages, b_slot + group, RING * N, PAGE_BYTES) + entry * N
    in_b = only_if(first_head % (H // G) == 0, new & (n < N))
    tl.store(bs + n, tl.load(b + token * B_STRIDE + group * N + n, in_b), in_b)

    dts = find_tile(ring_dt, pages, dt_slot, RING * H, PAGE_BYTES) + entry * H
    raw = tl.load(dt + token * DT_STRIDE + head, new, 0.0)
    tl.store(dts + head, time_step(raw, tl.load(dt_bias + head), dt_low, dt_high), new)

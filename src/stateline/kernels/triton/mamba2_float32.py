"""One token of Mamba-2, for a float32 state beside 16-bit activations.

Such a state can't go from shared memory to the tensor cores as it is, and few of its tiles lie in
two pages. So a program takes a single head, and brings its state up to date in registers.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from stateline.kernels.triton.common import RING_BLOCK, dot, find_tile, only_if
from stateline.kernels.triton.mamba2_ring import decay_rate, time_step
from stateline.kernels.triton.pdl import let_next_start, wait_for_inputs
from stateline.kernels.triton.spans import load_folds, load_span


@triton.jit(do_not_specialize=["state_slot", "x_slot", "b_slot", "dt_slot"])
def decode_float32(
    x: tensor, b: tensor, c: tensor, y: tensor, a_log: tensor, skip: tensor,
    spans: tensor, table: tensor, states: tensor, state_slot: tensor,
    ring_x: tensor, x_slot: tensor, ring_b: tensor, b_slot: tensor,
    ring_dt: tensor, dt_slot: tensor,
    dt: tensor, dt_bias: tensor, dt_low: tensor, dt_high: tensor, DT_STRIDE: constexpr,
    STATE_PAGES: constexpr, PAGE_BYTES: constexpr, X_STRIDE: constexpr, B_STRIDE: constexpr,
    H: constexpr, G: constexpr, P: constexpr, N: constexpr, BLOCK_N: constexpr,
    RING: constexpr, ROWS: constexpr,
) -> None:  # fmt: skip
    """A program takes ROWS channels of one head of one sequence."""
    let_next_start()
    row, token, size, position = load_span(spans, tl.program_id(2))
    folded, fold_to = load_folds(spans, tl.program_id(2))
    if size == 0:
        return
    pages, head = table + row * STATE_PAGES, tl.program_id(1)
    group = head // (H // G)
    p, n = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK_N)
    tile = find_tile(states, pages, state_slot + head, P * N, PAGE_BYTES)
    xs = find_tile(ring_x, pages, x_slot + head, RING * P, PAGE_BYTES)
    bs = find_tile(ring_b, pages, b_slot + group, RING * N, PAGE_BYTES)
    dts = find_tile(ring_dt, pages, dt_slot, RING * H, PAGE_BYTES) + head
    rate, bias = decay_rate(tl.load(a_log + head)), tl.load(dt_bias + head)
    skipped = tl.load(skip + head)
    cells, in_tile = tile + (p[:, None] * N + n[None, :]), (p < P)[:, None] & (n < N)[None, :]
    state = tl.load(cells, only_if(folded > 0, in_tile), 0.0, eviction_policy="evict_first")
    past = folded + tl.arange(0, RING_BLOCK)
    entry, live = past % RING, past < position
    past_dt = tl.load(dts + entry * H, live, 0.0)
    past_x = tl.load(xs + entry[None, :] * P + p[:, None], live[None, :] & (p < P)[:, None], 0.0)
    past_b = tl.load(bs + entry[:, None] * N + n[None, :], live[:, None] & (n < N)[None, :], 0.0)
    total = tl.sum(past_dt)
    weighted = past_x * (past_dt * tl.exp2(rate * (total - tl.cumsum(past_dt, 0))))[None, :]
    state = dot(weighted.to(past_x.dtype), past_b, state * tl.exp2(rate * total))

    wait_for_inputs()
    query = tl.load(c + token * B_STRIDE + group * N + n, n < N, 0.0).to(tl.float32)
    new_b = tl.load(b + token * B_STRIDE + group * N + n, n < N, 0.0)
    new_x = tl.load(x + token * X_STRIDE + head * P + p, p < P, 0.0)
    new_dt = time_step(tl.load(dt + token * DT_STRIDE + head), bias, dt_low, dt_high)
    read = tl.sum(state * query[None, :], 1)
    out = read * tl.exp2(rate * new_dt) + new_x * (new_dt * tl.sum(new_b * query) + skipped)
    tl.store(y + (token * H + head) * P + p, out, p < P)

    # The ring has an entry to spare, so no program is still reading this one.
    newest = position % RING
    tl.store(xs + newest * P + p, new_x, p < P)
    if tl.program_id(0) == 0:
        tl.store(dts + newest * H, new_dt)
        tl.store(bs + newest * N + n, new_b, only_if(head % (H // G) == 0, n < N))
    if fold_to > folded:
        tl.store(cells, state, in_tile, eviction_policy="evict_first")

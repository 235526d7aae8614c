"""Batch-invariant Mamba-2: each block is a decayed read of the state, plus a small attention.

A prompt's walker takes one head through many blocks. To be bound by memory, a decoding one must
take many heads through one or two. Both call `_outputs` and `_fold`, which leave the compiler
nothing to choose: every sum is a dot, or is in integers.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from stateline.kernels.interface.recurrent import Mamba2Memory, Mamba2Weights
from stateline.kernels.invariant.triton_blocks import (
    find_work,
    load_block,
    open_state,
    read_state,
    round_state,
    store_block,
    walk_kernel,
    walk_multi_token,
    walk_single_token,
    write_entry,
)
from stateline.kernels.step import Step
from stateline.kernels.triton.common import (
    SCAN_BLOCK,
    ceil_div,
    dot,
    dot_width,
    find_tile,
    find_tiles,
    is_hopper,
    nth_tile,
    only_if,
    stages_that_fit,
)
from stateline.kernels.triton.mamba2 import heads_to_a_program
from stateline.kernels.triton.mamba2_decode import COLUMNS
from stateline.kernels.triton.mamba2_ring import decay_rate, time_step
from stateline.kernels.triton.pdl import let_next_start, wait_for_inputs
from stateline.kernels.triton.state import dequantize, load_scales, state_columns, tile_arguments

_LEAST_LOG_DECAY = constexpr(-128.0)  # of a token, in base 2. In float32 nothing is left by then
_ELEMENTS_TO_A_WALKER = 64 * 128  # of a state; a fold of more would spill its registers
_MOST_HEADS = 8  # to a decoding walker; with more, those that fold end long after the others
_FIXED_POINT = constexpr(2.0**48)


def mamba2_scan(
    x: Tensor,
    b: Tensor,
    c: Tensor,
    dt: Tensor,
    weights: Mamba2Weights,
    memory: Mamba2Memory,
    step: Step,
) -> Tensor:
    y, (_, heads, head_size), (_, groups, state_size) = x.new_empty(x.shape), x.shape, b.shape
    columns, state_bytes = state_columns(memory.state), memory.state.slots.itemsize
    rows = min(dot_width(head_size), 64, max(_ELEMENTS_TO_A_WALKER // columns, 16))
    if x.dtype == torch.float32:  # every operand of such a dot is in shared memory
        rows = 16
    arguments = (
        *tile_arguments(memory), x, b, c, dt, y, *weights[:3], *weights.dt_limits,
        x.stride(0), b.stride(0), dt.stride(0), heads, groups, head_size, state_size,
        columns, rows,
    )  # fmt: skip
    walkers, has_drafts = heads * ceil_div(head_size, rows), step.query_len > 1
    together = min(
        heads_to_a_program(step.single_token_spans, heads // groups, memory), _MOST_HEADS
    )
    # Three programs then share an SM. With drafts it is slower, and other formats need more.
    lean = x.itemsize == state_bytes == 2 and columns <= 128 and is_hopper()
    registers = 168 if lean else None
    walk_single_token(
        _mamba2_blocks, walkers // together, step, *arguments, together,
        "drafts" if has_drafts else "tokens", stages_that_fit(3, 2 * rows * columns * state_bytes),
        maxnreg=None if has_drafts else registers,
    )  # fmt: skip
    walk_multi_token(_mamba2_blocks, walkers, step, *arguments, 1, "prompts", 3, maxnreg=registers)
    return y


@walk_kernel("x_slot", "b_slot", "dt_slot", "together")
def _mamba2_blocks(
    first_program: tensor, first_span: tensor, spans: tensor, table: tensor,
    states: tensor, state_slot: tensor, scales: tensor, scale_slot: tensor,
    ring_x: tensor, x_slot: tensor, ring_b: tensor, b_slot: tensor,
    ring_dt: tensor, dt_slot: tensor,
    x: tensor, b: tensor, c: tensor, dt: tensor, y: tensor,
    a_log: tensor, dt_bias: tensor, skip: tensor, dt_low: tensor, dt_high: tensor,
    X_STRIDE: constexpr, B_STRIDE: constexpr, DT_STRIDE: constexpr,
    H: constexpr, G: constexpr, P: constexpr, N: constexpr, BLOCK_N: constexpr, ROWS: constexpr,
    together: tensor, SPANS: constexpr, STAGES: constexpr,
    STATE_PAGES: constexpr, PAGE_BYTES: constexpr, RING: constexpr,
) -> None:  # fmt: skip
    """A walker takes ROWS channels of `together` heads of one group.

    SPANS is "prompts" for multi-token spans, and else "tokens" or "drafts".
    """
    let_next_start()
    PARTS: constexpr = (P + ROWS - 1) // ROWS
    walkers = tl.cdiv(H, together) * PARTS
    has_work, program, pages, span = find_work(
        first_program, first_span, spans, table, walkers, STATE_PAGES
    )
    if not has_work:
        return
    if program >= walkers:
        wait_for_inputs()
        write_entry(x, X_STRIDE, ring_x, x_slot, (pages, span), H, P, RING, PAGE_BYTES)
        write_entry(b, B_STRIDE, ring_b, b_slot, (pages, span), G, N, RING, PAGE_BYTES)
        write_entry(dt, DT_STRIDE, ring_dt, dt_slot, (pages, span), 1, H, RING, PAGE_BYTES)
        return

    head = program // PARTS * together
    p = tl.arange(0, ROWS) if PARTS == 1 else program % PARTS * ROWS + tl.arange(0, ROWS)
    n, group = tl.arange(0, BLOCK_N)[None, :], head // (H // G)
    tiles = find_tiles(states, pages, state_slot + head, together, P * N, PAGE_BYTES)
    rings = find_tiles(ring_x, pages, x_slot + head, together, RING * P, PAGE_BYTES)
    ring_b = find_tile(ring_b, pages, b_slot + group, RING * N, PAGE_BYTES)
    ring_dt = find_tile(ring_dt, pages, dt_slot, RING * H, PAGE_BYTES)
    if scales is not None:
        scales = find_tile(scales, pages, scale_slot, H * P, PAGE_BYTES) + head * P
    own = head if SPANS == "prompts" else head + tl.arange(0, COLUMNS)[None, :]
    rate, bias = (
        decay_rate(tl.load(a_log + own, own < H, 0.0)),
        tl.load(dt_bias + own, own < H, 0.0),
    )
    gates = rate, bias, dt_low, dt_high
    shared = (b + group * N, B_STRIDE, n, N, ring_b, N), (c + group * N, B_STRIDE, n, N)
    dts = ((dt, DT_STRIDE, own, H, ring_dt, H),)
    heads = x + head * P, X_STRIDE, y + head * P, skip + head, tiles, rings, p, n

    if SPANS == "prompts":
        _along_blocks(span, heads, scales, shared, dts, gates, H, P, N, RING, STAGES)
    else:
        wait_for_inputs()
        _, folded, _, end, _ = span
        MOST: constexpr = (RING + SCAN_BLOCK - 1) // SCAN_BLOCK
        for blocks in tl.static_range(1, MOST + 1):  # a loop each, so that the usual one is lean
            if tl.minimum(tl.cdiv(end - folded, SCAN_BLOCK), MOST) == blocks:
                _across_heads(
                    span, heads, scales, shared, dts, gates, H, P, N, RING, STAGES,
                    together, blocks, SPANS == "drafts",
                )  # fmt: skip


@triton.jit
def _along_blocks(
    span: tl.tuple, heads: tl.tuple, scales: tensor, shared: tl.tuple, dts: tl.tuple,
    gates: tl.tuple, H: constexpr, P: constexpr, N: constexpr, RING: constexpr, STAGES: constexpr,
) -> None:  # fmt: skip
    """One head's state stays in registers.

    The last block's fold is wasted, but must not go under an `if`: Triton 3.6 would refill the
    buffer of B before that read it.
    """
    x, x_stride, y, skip, tiles, rings, p, n = heads
    _, folded, _, end, fold_to = span
    row, channel, t, tile = p[:, None], p[None, :], tl.arange(0, SCAN_BLOCK), tiles[0]
    state, scale = open_state(tile, scales, span, row, n, P, N)
    own_x, skipped = ((x, x_stride, channel, P, rings[0], P),), tl.load(skip)

    wait_for_inputs()
    # Triton doesn't pipeline so small a load, so it is made a turn ahead.
    next_dt = load_block(dts, span, t + folded, RING)[0]
    for first in tl.range(folded, end, SCAN_BLOCK, num_stages=STAGES):
        xs, bs, cs = load_block(own_x + shared, span, t + first, RING)
        steps, log_decay = _decays(next_dt, gates)
        next_dt = load_block(dts, span, t + first + SCAN_BLOCK, RING)[0]
        read, products = read_state(state, scale, scales, cs), dot(bs, tl.trans(cs))
        out = _outputs(read, products, tl.trans(xs), steps, log_decay, skipped)
        store_block(y, H * P, channel, P, span, t + first, out)
        exact = _fold(state, scale, tl.trans(xs), bs, steps, log_decay)
        state, scale = round_state(exact, first + SCAN_BLOCK == fold_to, tile, scales, row, n, P, N)


@triton.jit
def _across_heads(
    span: tl.tuple, heads: tl.tuple, scales: tensor, shared: tl.tuple, dts: tl.tuple,
    gates: tl.tuple, H: constexpr, P: constexpr, N: constexpr, RING: constexpr, STAGES: constexpr,
    together: tensor, BLOCKS: constexpr, HAS_DRAFTS: constexpr,
) -> None:  # fmt: skip
    """The heads' tiles stream through shared memory. Each head has a column of the decays."""
    x, x_stride, y, skip, tiles, rings, p, n = heads
    _, folded, _, _, fold_to = span
    row, channel, t = p[:, None], p[None, :], tl.arange(0, SCAN_BLOCK)
    written = only_if(folded > 0, row < P)
    next_scales = load_scales(scales, row, written)
    blocks: tl.tuple = ()
    for block in tl.static_range(BLOCKS):
        bs, cs, raw_dt = load_block(shared + dts, span, t + folded + block * SCAN_BLOCK, RING)
        all_steps, log_decays = _decays(raw_dt, gates)
        blocks += ((bs, cs, dot(bs, tl.trans(cs)), all_steps, log_decays),)

    for index in tl.range(together, num_stages=STAGES):
        tile, own_scales = nth_tile(tiles, index), None if scales is None else scales + index * P
        state = open_state(tile, None, span, row, n, P, N)[0]
        scale = dequantize(tl.full(row.shape, 1.0, tl.float32), next_scales)
        next_scales = load_scales(own_scales, row + P, only_if(together > index + 1, written))
        inputs = ((x + index * P, x_stride, channel, P, nth_tile(rings, index), P),)
        skipped, own = tl.load(skip + index), tl.arange(0, COLUMNS)[None, :] == index
        for block in tl.static_range(BLOCKS):
            bs, cs, products, all_steps, log_decays = blocks[block]
            first = folded + block * SCAN_BLOCK
            xs = tl.trans(load_block(inputs, span, t + first, RING)[0])
            steps = tl.sum(tl.where(own, all_steps, 0.0), 1)
            log_decay = tl.sum(tl.where(own, log_decays, 0.0), 1)
            if HAS_DRAFTS or block == BLOCKS - 1:
                read = read_state(state, scale, scales, cs)
                out = _outputs(read, products, xs, steps, log_decay, skipped)
                store_block(y + index * P, H * P, channel, P, span, t + first, out)
            if block < BLOCKS - 1:
                exact = _fold(state, scale, xs, bs, steps, log_decay)
                stores = first + SCAN_BLOCK == fold_to
                state, scale = round_state(exact, stores, tile, own_scales, row, n, P, N)


@triton.jit
def _decays(raw_dt: tensor, gates: tl.tuple) -> tl.tuple:
    """Each token's time step, and the log of the decay from the block's start to the token."""
    rate, bias, low, high = gates
    steps = time_step(raw_dt, bias, low, high)
    fixed = (tl.maximum(steps * rate, _LEAST_LOG_DECAY) * _FIXED_POINT).to(tl.int64)
    return steps, tl.cumsum(fixed, 0).to(tl.float32) * (1 / _FIXED_POINT)


@triton.jit
def _outputs(
    read: tensor, products: tensor, xs: tensor, steps: tensor, log_decay: tensor, skipped: tensor
) -> tensor:
    """[channel, token], as are `xs` and the state's `read` by C. `products` are B's with C."""
    t = tl.arange(0, SCAN_BLOCK)
    between = tl.exp2(tl.minimum(log_decay[None, :] - log_decay[:, None], 0.0)) * steps[:, None]
    scores = tl.where(t[:, None] <= t[None, :], products * between, 0.0)
    return dot(xs, scores.to(xs.dtype), read * tl.exp2(log_decay)[None, :] + xs * skipped)


@triton.jit
def _fold(
    state: tensor, scale: tensor, xs: tensor, bs: tensor, steps: tensor, log_decay: tensor
) -> tensor:
    """The float32 state after a full block."""
    total = tl.min(log_decay)
    added = (xs * (steps * tl.exp2(total - log_decay))[None, :]).to(xs.dtype)
    return dot(added, bs, state.to(tl.float32) * (scale * tl.exp2(total)))

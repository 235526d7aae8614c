"""Batch-invariant Mamba-1. It goes token by token, through the ring and the step alike.

One compiled kernel serves decoding, verifying and prefill.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from stateline.kernels.interface.recurrent import Mamba1Memory, Mamba1Weights
from stateline.kernels.invariant.triton_blocks import (
    find_work,
    load_block,
    open_state,
    round_state,
    store_block,
    walk_kernel,
    walk_multi_token,
    walk_single_token,
    write_entry,
)
from stateline.kernels.step import Step
from stateline.kernels.triton.common import (
    LOG2_E,
    SCAN_BLOCK,
    find_tile,
    power_of_two,
    silu,
    softplus,
)
from stateline.kernels.triton.pdl import let_next_start, wait_for_inputs
from stateline.kernels.triton.state import tile_arguments

_TOKENS_TO_A_LOAD = constexpr(4)


def mamba1_scan(
    x: Tensor,
    dt: Tensor,
    b: Tensor,
    c: Tensor,
    gate: Tensor,
    weights: Mamba1Weights,
    memory: Mamba1Memory,
    step: Step,
) -> Tensor:
    y, inputs = x.new_empty(x.shape), (x, dt, b, c, gate)
    tiles, (rows, state_size) = len(memory.state.page_index), memory.state.slots.shape[2:]
    for walk in (walk_single_token, walk_multi_token):
        walk(
            _mamba1_blocks, tiles, step, *tile_arguments(memory), *inputs, y, *weights,
            *(each.stride(0) for each in inputs), tiles, rows, state_size, power_of_two(state_size),
        )  # fmt: skip
    return y


@walk_kernel("ring_slot")
def _mamba1_blocks(
    first_program: tensor, first_span: tensor, spans: tensor, table: tensor,
    states: tensor, state_slot: tensor, scales: tensor, scale_slot: tensor,
    rings: tensor, ring_slot: tensor,
    x: tensor, dt: tensor, b: tensor, c: tensor, gate: tensor, y: tensor,
    a: tensor, dt_bias: tensor, skip: tensor,
    X_STRIDE: constexpr, DT_STRIDE: constexpr, B_STRIDE: constexpr, C_STRIDE: constexpr,
    GATE_STRIDE: constexpr, TILES: constexpr, ROWS: constexpr, N: constexpr, BLOCK_N: constexpr,
    STATE_PAGES: constexpr, PAGE_BYTES: constexpr, RING: constexpr,
) -> None:  # fmt: skip
    """A walker takes one tile, which has ROWS channels."""
    let_next_start()
    ENTRY: constexpr = 2 * ROWS + N
    has_work, index, pages, span = find_work(
        first_program, first_span, spans, table, TILES, STATE_PAGES
    )
    if not has_work:
        return
    if index >= TILES:
        wait_for_inputs()
        writer, ring_dt, ring_b = (pages, span), rings + ROWS, rings + 2 * ROWS
        write_entry(x, X_STRIDE, rings, ring_slot, writer, TILES, ROWS, RING, PAGE_BYTES, ENTRY)
        write_entry(dt, DT_STRIDE, ring_dt, ring_slot, writer, TILES, ROWS, RING, PAGE_BYTES, ENTRY)
        write_entry(b, B_STRIDE, ring_b, ring_slot, writer, TILES, N, RING, PAGE_BYTES, ENTRY, True)
        return

    _, folded, _, end, fold_to = span
    p, n = tl.arange(0, ROWS), tl.arange(0, BLOCK_N)
    channel, row, column = index * ROWS + p, p[:, None], n[None, :]
    ring = find_tile(rings, pages, ring_slot + index, RING * ENTRY, PAGE_BYTES)
    rate = tl.load(a + channel[:, None] * N + column, column < N, 0.0) * LOG2_E
    bias, skipped = tl.load(dt_bias + channel), tl.load(skip + channel)
    tile = find_tile(states, pages, state_slot + index, ROWS * N, PAGE_BYTES)
    if scales is not None:
        scales = find_tile(scales, pages, scale_slot, TILES * ROWS, PAGE_BYTES) + index * ROWS
    stored, scale = open_state(tile, scales, span, row, column, ROWS, N)
    state, place = stored.to(tl.float32) * scale, tl.arange(0, _TOKENS_TO_A_LOAD)
    inputs = (
        (x + index * ROWS, X_STRIDE, p, ROWS, ring, ENTRY),
        (dt + index * ROWS, DT_STRIDE, p, ROWS, ring + ROWS, ENTRY),
        (b, B_STRIDE, n, N, ring + 2 * ROWS, ENTRY),
        (c, C_STRIDE, n, N),
    )
    own_channel = channel[None, :]
    gates = ((gate, GATE_STRIDE, own_channel, TILES * ROWS),)

    wait_for_inputs()
    # A lone prompt has too few warps to hide the wait for memory, so loads run a turn ahead.
    ahead = _load_tokens(inputs, span, folded, RING)
    for first in range(folded, end, _TOKENS_TO_A_LOAD):
        loaded, last, position = ahead, first + _TOKENS_TO_A_LOAD, place + first
        ahead = _load_tokens(inputs, span, last, RING)
        opening = load_block(gates, span, position, RING)[0]
        out = tl.zeros((ROWS, _TOKENS_TO_A_LOAD), tl.float32)
        for t in tl.static_range(_TOKENS_TO_A_LOAD):
            xs, raw_dt, bs, cs = loaded[t]
            step = softplus(raw_dt + bias)
            added = (step * xs)[:, None] * bs[None, :]
            state = tl.fma(state, tl.exp2(rate * step[:, None]), added)
            read = tl.sum(state * cs[None, :], 1) + skipped * xs
            out = tl.where(place[None, :] == t, read[:, None], out)
        out *= silu(tl.trans(opening).to(tl.float32))
        store_block(y, TILES * ROWS, own_channel, TILES * ROWS, span, position, out)
        if (last % SCAN_BLOCK == 0) & (last < end):
            stored, scale = round_state(state, last == fold_to, tile, scales, row, column, ROWS, N)
            state = stored.to(tl.float32) * scale


@triton.jit
def _load_tokens(inputs: tl.tuple, span: tl.tuple, first: tensor, RING: constexpr) -> tl.tuple:
    loaded: tl.tuple = ()
    for t in tl.static_range(_TOKENS_TO_A_LOAD):
        loaded += (load_block(inputs, span, tl.full((1,), t, tl.int32) + first, RING),)
    return loaded

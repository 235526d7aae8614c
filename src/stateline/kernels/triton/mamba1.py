"""Mamba-1's selective scan. Every element decays at its own rate, so it goes token by token."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from stateline.kernels.interface.recurrent import Mamba1Memory, Mamba1Weights
from stateline.kernels.step import FOLD, Step
from stateline.kernels.triton.common import LOG2_E, find_tile, only_if, power_of_two, silu, softplus
from stateline.kernels.triton.spans import load_folds, load_span
from stateline.kernels.triton.state import load_state, store_state, tile_arguments

TOKENS_TO_A_LOAD = 4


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
    y, layout, inputs = x.new_empty(x.shape), step.arena.layout, (x, dt, b, c, gate)
    (channels, state_size), block = weights.a.shape, memory.state.slots.shape[2]
    tiles = tile_arguments(memory)
    singles, at_once = step.single_token_spans, min(power_of_two(step.query_len), TOKENS_TO_A_LOAD)
    work = ((0, singles, at_once), (singles, step.multi_token_spans, TOKENS_TO_A_LOAD))
    # Without a limit, the compiler defers the ring's loads in a scaled decode, and waits for each.
    registers = 64 if memory.state.scales and state_size <= 16 else None
    for first_span, count, tokens in work:
        if count:
            _selective_scan[(channels // block, count)](
                *inputs, y, *weights, step.spans, first_span, step.arena.state_table, *tiles,
                layout.state_pages, layout.page_bytes, *(each.stride(0) for each in inputs),
                channels, block, state_size, power_of_two(state_size), tokens,
                step.ring_entries, FOLD + layout.drafts,
                maxnreg=registers if tokens == 1 else None,
            )  # fmt: skip
    return y


@triton.jit(do_not_specialize=["first_span", "state_slot", "scale_slot", "ring_slot"])
def _selective_scan(
    x: tensor, dt: tensor, b: tensor, c: tensor, gate: tensor, y: tensor,
    a: tensor, dt_bias: tensor, skip: tensor, spans: tensor, first_span: tensor, table: tensor,
    states: tensor, state_slot: tensor, scales: tensor, scale_slot: tensor,
    rings: tensor, ring_slot: tensor,
    STATE_PAGES: constexpr, PAGE_BYTES: constexpr, X_STRIDE: constexpr, DT_STRIDE: constexpr,
    B_STRIDE: constexpr, C_STRIDE: constexpr, GATE_STRIDE: constexpr,
    CHANNELS: constexpr, BLOCK: constexpr, N: constexpr, BLOCK_N: constexpr, TOKENS: constexpr,
    RING: constexpr, PAST: constexpr,
) -> None:  # fmt: skip
    """A program keeps one block of one sequence's state in registers. TOKENS is 1 for decoding."""
    block, span = tl.program_id(0), first_span + tl.program_id(1)
    row, token, size, start = load_span(spans, span)
    folded, fold_to = load_folds(spans, span)
    if size == 0:
        return
    ENTRY: constexpr = 2 * BLOCK + N
    pages = table + row * STATE_PAGES
    within, n = tl.arange(0, BLOCK), tl.arange(0, BLOCK_N)
    channel, real = block * BLOCK + within, n < N
    tile = find_tile(states, pages, state_slot + block, BLOCK * N, PAGE_BYTES)
    if scales is not None:
        scales = find_tile(scales, pages, scale_slot, CHANNELS, PAGE_BYTES) + block * BLOCK
    ring = find_tile(rings, pages, ring_slot + block, RING * ENTRY, PAGE_BYTES)
    state = load_state(tile, scales, within[:, None], n[None, :], folded > 0, BLOCK, N)
    rate = tl.load(a + channel[:, None] * N + n[None, :], real[None, :], 0.0) * LOG2_E
    bias = tl.load(dt_bias + channel)

    # All the loads go first, so that they wait for memory together.
    past: tl.tuple = ()
    for age in tl.static_range(PAST):
        entry, live = ring + (folded + age) % RING * ENTRY, folded + age < start
        past_x = tl.load(entry + within, only_if(live, within < BLOCK), 0.0)
        past_dt = tl.load(entry + BLOCK + within, only_if(live, within < BLOCK), 0.0)
        past += ((past_x, past_dt, tl.load(entry + 2 * BLOCK + n, only_if(live, real), 0.0)),)
    for age in tl.static_range(PAST):
        if folded + age < start:
            past_x, past_dt, past_b = past[age]
            state = _update(state, rate, past_x, softplus(past_dt + bias), past_b)

    x, dt = x + token * X_STRIDE + channel, dt + token * DT_STRIDE + channel
    b, c = b + token * B_STRIDE + n, c + token * C_STRIDE + n
    gate, y = gate + token * GATE_STRIDE + channel, y + token * CHANNELS + channel
    inputs = (x, X_STRIDE, dt, DT_STRIDE, b, B_STRIDE, c, C_STRIDE, real)
    outputs = (y, CHANNELS, gate, GATE_STRIDE)
    weights = (rate, bias, tl.load(skip + channel))
    final, end = 0, 1
    if TOKENS > 1:
        final, end = tl.maximum(fold_to - start, 0), size
        state = _advance(state, inputs, weights, outputs, 0, final, TOKENS)
    if fold_to > folded:
        store_state(tile, scales, within[:, None], n[None, :], state, BLOCK, N)
    _advance(state, inputs, weights, outputs, final, end, TOKENS)

    tl.debug_barrier()  # every warp has read the ring's b
    for index in range(final, end):
        new_x, new_dt, new_b, _ = _load_tokens(inputs, index, end, 1)[0]
        newest = ring + (start + index) % RING * ENTRY
        tl.store(newest + within, new_x)
        tl.store(newest + BLOCK + within, new_dt)
        tl.store(newest + 2 * BLOCK + n, new_b, real)


@triton.jit
def _advance(
    state: tensor, inputs: tl.tuple, weights: tl.tuple, outputs: tl.tuple,
    first: tensor, end: tensor, TOKENS: constexpr,
) -> tensor:  # fmt: skip
    """Writes the outputs of a span's tokens from `first` to `end`, and returns the state then."""
    rate, bias, skip = weights
    y, y_stride, gate, gate_stride = outputs
    column = tl.arange(0, TOKENS)[None, :]
    ahead = _load_tokens(inputs, first, end, TOKENS)
    for index in range(first, end, TOKENS):
        # A lone prompt has too few warps to hide the wait for memory, so loads run a turn ahead.
        loaded = ahead
        ahead = _load_tokens(inputs, index + TOKENS, end, TOKENS)
        token = (column + index).to(tl.int64)
        gates = tl.load(gate[:, None] + token * gate_stride, token < end, 0.0)
        # Gathered for one store, since a store makes the warps wait for each other.
        read = tl.zeros(gates.shape, tl.float32)
        for t in tl.static_range(TOKENS):
            x, dt, b, c = loaded[t]
            time_step = tl.where(index + t < end, softplus(dt + bias), 0.0)
            state = _update(state, rate, x, time_step, b)
            read = tl.where(column == t, (tl.sum(state * c[None, :], 1) + skip * x)[:, None], read)
        tl.store(y[:, None] + token * y_stride, read * silu(gates.to(tl.float32)), token < end)
    return state


@triton.jit
def _load_tokens(inputs: tl.tuple, first: tensor, end: tensor, TOKENS: constexpr) -> tl.tuple:
    """(x, dt, b, c) for each token. Those from `end` on repeat one that exists."""
    x, x_stride, dt, dt_stride, b, b_stride, c, c_stride, real = inputs
    loaded: tl.tuple = ()
    for t in tl.static_range(TOKENS):
        token = tl.cast(tl.maximum(tl.minimum(first + t, end - 1), 0), tl.int64)
        new_x, new_dt = tl.load(x + token * x_stride), tl.load(dt + token * dt_stride)
        new_b = tl.load(b + token * b_stride, real, 0.0)
        loaded += ((new_x, new_dt, new_b, tl.load(c + token * c_stride, real, 0.0)),)
    return loaded


@triton.jit
def _update(state: tensor, rate: tensor, x: tensor, time_step: tensor, b: tensor) -> tensor:
    return state * tl.exp2(rate * time_step[:, None]) + (time_step * x)[:, None] * b[None, :]

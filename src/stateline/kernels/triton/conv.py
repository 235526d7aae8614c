"""The short causal convolution, continued from each sequence's window of past inputs."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from stateline.kernels.arena import Tiles
from stateline.kernels.step import Step
from stateline.kernels.triton.common import (
    CHUNK,
    ceil_div,
    find_tile,
    load_block,
    load_span,
    only_if,
    power_of_two,
    silu,
)

SINGLE = {"BLOCK": 512, "num_warps": 2}
LONG = {"BLOCK": 256, "TOKENS": 16, "num_warps": 4}


def causal_conv(x: Tensor, taps: Tensor, bias: Tensor | None, window: Tiles, step: Step) -> Tensor:
    out, channels, entries = x.new_empty(x.shape), x.shape[1], window.slots.shape[2]
    layout = step.arena.layout
    arguments = (
        x, taps, bias, out, step.spans, step.arena.state_table, window.slots, window.first_slot,
        layout.state_pages, layout.page_bytes, x.stride(0), channels, taps.shape[0], entries,
    )  # fmt: skip
    if step.single_count:
        _conv_single[(ceil_div(channels, SINGLE["BLOCK"]), step.single_count)](*arguments, **SINGLE)
    if step.long_count:
        grid = (ceil_div(channels, LONG["BLOCK"]), step.blocks.shape[0])
        _conv_long[grid](step.blocks, *arguments, power_of_two(entries), **LONG)
    return out


@triton.jit
def _load_bias(bias: tensor, channel: tensor, real: tensor) -> tensor:
    total = tl.zeros(channel.shape, tl.float32)
    if bias is not None:
        total += tl.load(bias + channel, real, 0.0)
    return total


@triton.jit(do_not_specialize=["slot"])
def _conv_single(
    x: tensor, taps: tensor, bias: tensor, out: tensor,
    spans: tensor, table: tensor, arena: tensor, slot: tensor,
    STATE_PAGES: constexpr, PAGE_BYTES: constexpr, X_STRIDE: constexpr,
    CHANNELS: constexpr, TAPS: constexpr, ENTRIES: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    row, token, size, position = load_span(spans, tl.program_id(1))
    if size == 0:
        return
    channel = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    real = channel < CHANNELS
    window = find_tile(arena, table + row * STATE_PAGES, slot, ENTRIES * CHANNELS, PAGE_BYTES)

    new = tl.load(x + token * X_STRIDE + channel, real, 0.0)
    total = _load_bias(bias, channel, real)
    for back in tl.static_range(TAPS - 1, -1, -1):
        value = new
        if back > 0:
            at = window + (position + ENTRIES - back) % ENTRIES * CHANNELS + channel
            value = tl.load(at, only_if(position >= back, real), 0.0)
        tap = tl.load(taps + (TAPS - 1 - back) * CHANNELS + channel, real, 0.0)
        total += value.to(tl.float32) * tap
    tl.store(out + token * CHANNELS + channel, silu(total), real)
    tl.store(window + position % ENTRIES * CHANNELS + channel, new, real)


@triton.jit(do_not_specialize=["slot"])
def _conv_long(
    blocks: tensor, x: tensor, taps: tensor, bias: tensor, out: tensor,
    spans: tensor, table: tensor, arena: tensor, slot: tensor,
    STATE_PAGES: constexpr, PAGE_BYTES: constexpr, X_STRIDE: constexpr,
    CHANNELS: constexpr, TAPS: constexpr, ENTRIES: constexpr,
    ENTRY_BLOCK: constexpr, BLOCK: constexpr, TOKENS: constexpr,
) -> None:  # fmt: skip
    """Only a span's first block needs the window, so that block also rewrites it."""
    span, ordinal = load_block(blocks, tl.program_id(1))
    row, first_token, size, start = load_span(spans, span)
    channel = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[None, :]
    real = channel < CHANNELS
    x += first_token * X_STRIDE + channel
    out += first_token * CHANNELS + channel
    window = find_tile(arena, table + row * STATE_PAGES, slot, ENTRIES * CHANNELS, PAGE_BYTES)
    window += channel
    offset = _load_bias(bias, channel, real)

    for first in range(ordinal * CHUNK, tl.minimum(size, (ordinal + 1) * CHUNK), TOKENS):
        index = (first + tl.arange(0, TOKENS))[:, None]
        inside = real & (index < size)
        total = tl.zeros((TOKENS, BLOCK), tl.float32) + offset
        for back in tl.static_range(TAPS - 1, -1, -1):
            at = x + (index - back).to(tl.int64) * X_STRIDE
            value = tl.load(at, inside & (index >= back), 0.0)
            tap = tl.load(taps + (TAPS - 1 - back) * CHANNELS + channel, real, 0.0)
            total += value.to(tl.float32) * tap
        if first < TAPS - 1:
            for back in tl.static_range(TAPS - 1, 0, -1):
                position = start + index - back
                at = window + (position + ENTRIES) % ENTRIES * CHANNELS
                value = tl.load(at, inside & (index < back) & (position >= 0), 0.0)
                tap = tl.load(taps + (TAPS - 1 - back) * CHANNELS + channel, real, 0.0)
                total += value.to(tl.float32) * tap
        tl.store(out + index.to(tl.int64) * CHANNELS, silu(total), inside)

    if ordinal == 0:
        tl.debug_barrier()  # every warp has read the old window
        age = tl.arange(0, ENTRY_BLOCK)[:, None]
        last, kept = size - 1 - age, real & (age < tl.minimum(size, ENTRIES))
        newest = tl.load(x + last.to(tl.int64) * X_STRIDE, kept)
        tl.store(window + (start + last) % ENTRIES * CHANNELS, newest, kept)

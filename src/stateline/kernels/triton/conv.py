"""The short causal convolution, continued from each sequence's window of past inputs."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from stateline.kernels.arena import Tiles
from stateline.kernels.interface.basic import ConvGates
from stateline.kernels.step import Step
from stateline.kernels.triton.common import SCAN_CHUNK, ceil_div, find_tile, only_if, silu
from stateline.kernels.triton.pdl import let_next_start, wait_for_inputs, with_pdl
from stateline.kernels.triton.spans import load_chunk, load_span

# Left to itself, the compiler saves registers by waiting for each load before the next.
SINGLE_TOKEN = {"BLOCK": 512, "TOKENS": 1, "num_warps": 2, "maxnreg": 64}
VERIFY = {"BLOCK": 512, "num_warps": 2}
MULTI_TOKEN = {"BLOCK": 512, "TOKENS": 8, "num_warps": 4}


def causal_conv(
    x: Tensor,
    taps: Tensor,
    bias: Tensor | None,
    window: Tiles,
    step: Step,
    gates: ConvGates | None = None,
    skips_inner_chunks: bool = False,
) -> Tensor:
    """Hopper's scan can convolve a span's inner chunks, which cuda/scan_common.cuh defines."""
    out, channels, layout = x.new_empty(x.shape), x.shape[1], step.arena.layout
    single = SINGLE_TOKEN if step.query_len == 1 else {**VERIFY, "TOKENS": step.query_len}
    chunks = step.scan_chunk_indices
    work = ((step.single_token_spans, None, single), (chunks.shape[0], chunks, MULTI_TOKEN))
    for count, scan_chunk_indices, config in work:
        if count:
            _causal_conv[(ceil_div(channels, config["BLOCK"]), count)](
                x, *(gates or (None, None)), taps, bias, out,
                step.spans, scan_chunk_indices, int(skips_inner_chunks), step.arena.state_table,
                window.slots, window.first_slot, layout.state_pages, layout.page_bytes,
                x.stride(0), channels, taps.shape[0], window.slots.shape[2], **config,
                **with_pdl(),
            )  # fmt: skip
    return out


@triton.jit
def _load_input(x: tensor, gate: tensor, at: tensor, real: tensor) -> tensor:
    """A gated input is rounded as the window will hold it."""
    value = tl.load(x + at, real, 0.0)
    if gate is not None:
        value = (value.to(tl.float32) * tl.load(gate + at, real, 0.0)).to(value.dtype)
    return value


@triton.jit(do_not_specialize=["skips_inner_chunks", "slot"])
def _causal_conv(
    x: tensor, before: tensor, after: tensor, taps: tensor, bias: tensor, out: tensor,
    spans: tensor, scan_chunk_indices: tensor, skips_inner_chunks: tensor,
    table: tensor, arena: tensor, slot: tensor, STATE_PAGES: constexpr, PAGE_BYTES: constexpr,
    X_STRIDE: constexpr, CHANNELS: constexpr, TAPS: constexpr, ENTRIES: constexpr,
    BLOCK: constexpr, TOKENS: constexpr,
) -> None:  # fmt: skip
    """A thread slides its channels along a chunk, TOKENS loads at a time.

    Without `scan_chunk_indices`, no span has more than TOKENS.
    """
    let_next_start()
    span, first = tl.program_id(1), tl.zeros((), tl.int32)
    if scan_chunk_indices is not None:
        span, ordinal = load_chunk(scan_chunk_indices, span)
        first = ordinal * SCAN_CHUNK
    row, first_token, size, start = load_span(spans, span)
    if first >= size:
        return
    if scan_chunk_indices is not None:
        inner = tl.cdiv(start + TAPS - 1, SCAN_CHUNK) * SCAN_CHUNK - start
        inner_end = (start + size - 1) // SCAN_CHUNK * SCAN_CHUNK - start
        if (skips_inner_chunks != 0) & (first >= inner) & (first + SCAN_CHUNK <= inner_end):
            return
    channel = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    real = channel < CHANNELS
    window = find_tile(arena, table + row * STATE_PAGES, slot, ENTRIES * CHANNELS, PAGE_BYTES)

    weights: tl.tuple = ()
    recent: tl.tuple = ()
    for tap in tl.static_range(TAPS):
        weights += (tl.load(taps + tap * CHANNELS + channel, real, 0.0).to(tl.float32),)
    if first > 0:  # a later chunk takes its history from this step's inputs
        wait_for_inputs()
    for back in tl.static_range(TAPS - 1, 0, -1):
        at = window + (start + ENTRIES - back) % ENTRIES * CHANNELS
        if first > 0:
            at = x + (first_token + first - back) * X_STRIDE
        value = tl.load(at + channel, only_if(start + first >= back, real), 0.0)
        if before is not None:
            earlier = (first_token + first - back) * X_STRIDE + channel
            gate = tl.load(before + earlier, only_if(first > 0, real), 1.0)
            value = (value.to(tl.float32) * gate).to(value.dtype)
        recent += (value.to(tl.float32),)
    offset = 0.0 if bias is None else tl.load(bias + channel, real, 0.0).to(tl.float32)
    wait_for_inputs()

    end = 1 if scan_chunk_indices is None else tl.minimum(size, first + SCAN_CHUNK)
    for index in range(first, end, TOKENS):
        inputs, token = recent, first_token + index
        for t in tl.static_range(TOKENS):
            inside = only_if(index + t < size, real)
            given = _load_input(x, before, (token + t) * X_STRIDE + channel, inside)
            inputs += (given.to(tl.float32),)
        for t in tl.static_range(TOKENS):
            total = offset
            for tap in tl.static_range(TAPS):
                total += inputs[t + tap] * weights[tap]
            inside = only_if(index + t < size, real)
            if after is None:
                total = silu(total)
            else:
                total *= tl.load(after + (token + t) * X_STRIDE + channel, inside, 0.0)
            tl.store(out + (token + t) * CHANNELS + channel, total, inside)
        recent = inputs[TOKENS:]

    # Only the first chunk reads the window, so it can also rewrite it.
    if first == 0:
        for age in tl.static_range(TOKENS if scan_chunk_indices is None else ENTRIES):
            last, kept = size - 1 - age, only_if(age < size, real)
            newest = _load_input(x, before, (first_token + last) * X_STRIDE + channel, kept)
            tl.store(window + (start + last) % ENTRIES * CHANNELS + channel, newest, kept)

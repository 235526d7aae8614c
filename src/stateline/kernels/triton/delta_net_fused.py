"""One token of a Gated DeltaNet layer in one launch: the convolution, the ring and the gated norm.

A small batch waits for launches, and not for memory. So a program takes a whole head, and brings
its state up to date in registers while the projection before it still runs. On Hopper, Qwen's
layers go to `kernels/cuda/delta_net_layer.cu` instead, at any batch size.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from stateline.kernels.cuda.delta_net_layer import CHANNELS, hopper_delta_net_layer
from stateline.kernels.interface.recurrent import DeltaNetLayer
from stateline.kernels.step import Step
from stateline.kernels.triton.common import (
    RING_BLOCK,
    activation_of,
    dot,
    dot_width,
    find_tile,
    is_hopper,
    only_if,
    silu,
    softplus,
)
from stateline.kernels.triton.delta_net_ring import (
    L2_EPS,
    find_decays,
    read_ring,
    share_of,
    store_token_decay,
)
from stateline.kernels.triton.pdl import issue_loads, let_next_start, wait_for_inputs, with_pdl
from stateline.kernels.triton.spans import load_folds, load_span
from stateline.kernels.triton.state import dequantize, load_scales, quantize_state, tile_arguments

_SMS = 128  # about; each holds one program of 8 warps, or two of 4
_STRIP = constexpr(16)  # columns
_MOST_ELEMENTS = 128 * 128  # of a head's state, which must fit in registers


def decode_delta_net_layer(
    qkv: Tensor, beta: Tensor, dt: Tensor, layer: DeltaNetLayer, step: Step
) -> Tensor | None:
    if dt.dim() == 3:
        return None
    if _suits_hopper_kernel(qkv, layer):
        return hopper_delta_net_layer(qkv, beta, dt, layer, step)
    (tokens, heads), layout = beta.shape, step.arena.layout
    value_size, key_size = layer.memory.state.slots.shape[2:]
    rows, columns = dot_width(value_size), dot_width(key_size)
    most_programs = _SMS if qkv.itemsize == 4 else 2 * _SMS  # a float32 dot needs the 8 warps
    if tokens * heads > most_programs or rows * columns > _MOST_ELEMENTS:
        return None
    y, window, rule = qkv.new_empty(tokens, heads * value_size), layer.window, layer.weights
    gate, norm, eps, activation = layer.norm
    _decode_layer[(heads, step.single_token_spans)](
        qkv, gate, beta, dt, y, layer.taps, rule.a_log, rule.dt_bias, norm, eps,
        step.spans, step.arena.state_table, window.slots, window.first_slot,
        *tile_arguments(layer.memory), layout.state_pages, layout.page_bytes,
        qkv.stride(0), gate.stride(0), beta.stride(0), dt.stride(0),
        len(layer.taps), window.slots.shape[2], rule.max_beta, activation,
        heads, len(layer.memory.keys.page_index), key_size, value_size, columns, rows,
        step.ring_entries, num_warps=8 if tokens * heads <= _SMS else 4, **with_pdl(),
    )  # fmt: skip
    return y


def _suits_hopper_kernel(qkv: Tensor, layer: DeltaNetLayer) -> bool:
    states = layer.memory.state.slots
    fits = states.dtype == torch.float32 and states.shape[2:] == (CHANNELS, CHANNELS)
    return fits and qkv.itemsize == 2 and qkv.is_cuda and is_hopper()


@triton.jit(
    do_not_specialize=[
        "window_slot", "state_slot", "scale_slot", "update_slot", "key_slot", "decay_slot"
    ]
)  # fmt: skip
def _decode_layer(
    qkv: tensor, gate: tensor, beta: tensor, dt: tensor, y: tensor,
    taps: tensor, a_log: tensor, dt_bias: tensor, norm: tensor, eps: tensor,
    spans: tensor, table: tensor, windows: tensor, window_slot: tensor,
    states: tensor, state_slot: tensor, scales: tensor, scale_slot: tensor,
    ring_updates: tensor, update_slot: tensor,
    ring_keys: tensor, key_slot: tensor, ring_decays: tensor, decay_slot: tensor,
    STATE_PAGES: constexpr, PAGE_BYTES: constexpr,
    QKV_STRIDE: constexpr, GATE_STRIDE: constexpr, BETA_STRIDE: constexpr, DT_STRIDE: constexpr,
    TAPS: constexpr, ENTRIES: constexpr,
    MAX_BETA: constexpr, ACTIVATION: constexpr,
    H: constexpr, KH: constexpr, K: constexpr, V: constexpr,
    BLOCK_K: constexpr, BLOCK_V: constexpr, RING: constexpr,
) -> None:  # fmt: skip
    let_next_start()
    head, key_head = tl.program_id(0), tl.program_id(0) // (H // KH)
    row, token, size, position = load_span(spans, tl.program_id(1))
    folded, fold_to = load_folds(spans, tl.program_id(1))
    if size == 0:
        return
    CHANNELS: constexpr = 2 * KH * K + H * V
    pages = table + row * STATE_PAGES
    window = find_tile(windows, pages, window_slot, ENTRIES * CHANNELS, PAGE_BYTES)
    tile = find_tile(states, pages, state_slot + head, V * K, PAGE_BYTES)
    if scales is not None:
        scales = find_tile(scales, pages, scale_slot, H * V, PAGE_BYTES) + head * V
    updates = find_tile(ring_updates, pages, update_slot + head, RING * V, PAGE_BYTES)
    keys = find_tile(ring_keys, pages, key_slot + key_head, RING * K, PAGE_BYTES)
    decays = find_decays(ring_decays, pages, decay_slot, head, H, K, RING, PAGE_BYTES, False)

    # The query's channels, and then the key's.
    k, v, both = tl.arange(0, BLOCK_K), tl.arange(0, BLOCK_V), tl.arange(0, 2 * BLOCK_K)
    qk_channel, in_qk = (both // BLOCK_K * KH + key_head) * K + both % BLOCK_K, both % BLOCK_K < K
    v_channel = 2 * KH * K + head * V + v
    cell, in_tile = _cells_by_strip(V, K, BLOCK_V, BLOCK_K)
    strips = tl.load(tile + cell, only_if(folded > 0, in_tile), 0)
    row_scales = load_scales(scales, v[:, None], only_if(folded > 0, (v < V)[:, None]))
    earlier = folded + tl.arange(0, RING_BLOCK)[None, :]
    in_ring = (v < V)[:, None] & (earlier < position)
    past = tl.load(updates + earlier % RING * V + v[:, None], in_ring, 0.0)
    qk_window = _load_window(window, taps, qk_channel, in_qk, position, CHANNELS, TAPS, ENTRIES)
    v_window = _load_window(window, taps, v_channel, v < V, position, CHANNELS, TAPS, ENTRIES)
    scale, bias = tl.load(norm + head * V + v, v < V, 0.0), tl.load(dt_bias + head)
    log_rate = 0.0 if a_log is None else tl.load(a_log + head)
    issue_loads()
    _, _, past_keys, left, decay = read_ring(
        keys, decays, folded, position, H, K, BLOCK_K, RING, False
    )
    state = dequantize(tl.reshape(strips.to(tl.float32), (BLOCK_V, BLOCK_K)), row_scales)
    state = dot((past * left[None, :]).to(past.dtype), past_keys, state * decay)
    qk_past, v_past, rate = _convolve_past(qk_window), _convolve_past(v_window), tl.exp(log_rate)

    wait_for_inputs()
    raw_qk = tl.load(qkv + token * QKV_STRIDE + qk_channel, in_qk, 0.0)
    raw_value = tl.load(qkv + token * QKV_STRIDE + v_channel, v < V, 0.0)
    raw_gate = tl.load(gate + token * GATE_STRIDE + head * V + v, v < V, 0.0)
    raw_beta = tl.load(beta + token * BETA_STRIDE + head)
    raw_dt = tl.load(dt + token * DT_STRIDE + head)
    issue_loads()
    log_decay = -softplus(raw_dt.to(tl.float32) + bias) * rate
    qk, value = _convolve(raw_qk, qk_past), _convolve(raw_value, v_past)
    query, key = tl.split(tl.trans(tl.reshape(qk.to(tl.float32), (2, BLOCK_K))))
    key_key, key_query, query_query = tl.reduce((key * key, key * query, query * query), 0, _add)
    recalled = tl.sum(state * key[None, :], 1) * tl.exp(log_decay)
    shrink = tl.rsqrt(key_key + L2_EPS)
    update = (value - recalled * shrink) * (share_of(raw_beta, MAX_BETA) * shrink)
    out = tl.sum(state * query[None, :], 1) * tl.exp(log_decay) + update * key_query
    out *= tl.rsqrt(query_query + L2_EPS) * K**-0.5
    out *= tl.rsqrt(tl.sum(out * out) / V + eps) * scale
    opening = activation_of(raw_gate.to(tl.float32), ACTIVATION)
    tl.store(y + (token * H + head) * V + v, out * opening, v < V)

    # The ring and the window each have an entry to spare, so no program is still reading these.
    newest, is_first = position % RING, head % (H // KH) == 0
    window += position % ENTRIES * CHANNELS
    tl.store(window + qk_channel, raw_qk, only_if(is_first, in_qk))
    tl.store(window + v_channel, raw_value, v < V)
    tl.store(updates + newest * V + v, update, v < V)
    tl.store(keys + newest * K + both - BLOCK_K, qk, only_if(is_first, in_qk & (both >= BLOCK_K)))
    store_token_decay(decays, newest, log_decay, k, H, K)
    if fold_to > folded:
        if scales is None:
            stored = state
        else:
            stored, new_scales = quantize_state(state, tile.dtype.element_ty)
            tl.store(scales + v[:, None], new_scales, (v < V)[:, None])
        tl.store(tile + cell, tl.reshape(stored, cell.shape), in_tile)


@triton.jit
def _cells_by_strip(V: constexpr, K: constexpr, BLOCK_V: constexpr, BLOCK_K: constexpr) -> tl.tuple:
    """A state's offsets as [row, strip, column], and which of them exist.

    Strips pass through shared memory in turn on their way to the tensor cores. On an H100, a
    program that took room for the whole state was no faster than the unfused kernels.
    """
    v = tl.arange(0, BLOCK_V)[:, None, None]
    k = tl.arange(0, BLOCK_K // _STRIP)[None, :, None] * _STRIP
    k += tl.arange(0, _STRIP)[None, None, :]
    return v * K + k, (v < V) & (k < K)


@triton.jit
def _add(a: tensor, b: tensor, c: tensor, x: tensor, y: tensor, z: tensor) -> tl.tuple:
    """Three sums at once share their barriers."""
    return a + x, b + y, c + z


@triton.jit
def _load_window(
    window: tensor, taps: tensor, channel: tensor, real: tensor, position: tensor,
    CHANNELS: constexpr, TAPS: constexpr, ENTRIES: constexpr,
) -> tl.tuple:  # fmt: skip
    """A convolution's earlier inputs and its taps, oldest first."""
    inputs: tl.tuple = ()
    weights: tl.tuple = ()
    for back in tl.static_range(TAPS - 1, 0, -1):
        at = window + (position + ENTRIES - back) % ENTRIES * CHANNELS + channel
        inputs += (tl.load(at, only_if(position >= back, real), 0.0),)
    for tap in tl.static_range(TAPS):
        weights += (tl.load(taps + tap * CHANNELS + channel, real, 0.0),)
    return inputs, weights


@triton.jit
def _convolve_past(window: tl.tuple) -> tl.tuple:
    """Return what the earlier tokens add to a convolution, and the newest token's taps."""
    inputs, weights = window
    total = tl.zeros(weights[0].shape, tl.float32)
    for tap in tl.static_range(len(inputs)):
        total += inputs[tap].to(tl.float32) * weights[tap]
    return total, weights[len(inputs)]


@triton.jit
def _convolve(newest: tensor, past: tl.tuple) -> tensor:
    """The result is rounded, as the ring will hold a key."""
    total, taps = past
    return silu(total + newest.to(tl.float32) * taps).to(newest.dtype)

"""The batch-invariant gated delta rule, with one decay for a head or one for each key channel.

A token's update needs the earlier ones. They are found one by one, and each is rounded as the ring
holds it, so it makes no difference whether an earlier step found it. One compiled kernel serves
decoding, verifying and prefill, so no choice of the compiler's can differ between them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from stateline.kernels.interface.recurrent import DeltaNetInputs, DeltaNetMemory, DeltaNetWeights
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
    LOG2_E,
    SCAN_BLOCK,
    ceil_div,
    dot,
    dot_width,
    find_tile,
    softplus,
)
from stateline.kernels.triton.delta_net_ring import (
    LEAST_LOG_DECAY,
    find_decays,
    inverse_length,
    share_of,
)
from stateline.kernels.triton.pdl import let_next_start, prefetch, wait_for_inputs
from stateline.kernels.triton.state import state_columns, tile_arguments

_LEVELS = constexpr(SCAN_BLOCK.value.bit_length() - 1)


def delta_net_scan(
    inputs: DeltaNetInputs, weights: DeltaNetWeights, memory: DeltaNetMemory, step: Step
) -> Tensor:
    query, key, value, beta, dt = inputs
    (tokens, heads), key_size, value_size = beta.shape, key.shape[2], value.shape[2]
    y, config = value.new_empty(tokens, heads, value_size), _config(value)
    for walk in (walk_single_token, walk_multi_token):
        walk(
            _delta_net_blocks, heads * ceil_div(value_size, config["ROWS"]), step,
            *tile_arguments(memory), *inputs, y, *weights, *(each.stride(0) for each in inputs),
            heads, query.shape[1], key.shape[1], value.shape[1], key_size, value_size,
            state_columns(memory.state), dt.dim() == 3, **config,
        )  # fmt: skip
    return y


def _config(value: Tensor) -> dict[str, int]:
    if value.dtype == torch.float32:  # such dots don't run on tensor cores, and take more registers
        return {"ROWS": 16, "num_warps": 8, "maxnreg": 255}
    return {"ROWS": min(dot_width(value.shape[2]), 64), "num_warps": 4}


@walk_kernel("update_slot", "key_slot", "dt_slot")
def _delta_net_blocks(
    first_program: tensor, first_span: tensor, spans: tensor, table: tensor,
    states: tensor, state_slot: tensor, scales: tensor, scale_slot: tensor,
    ring_updates: tensor, update_slot: tensor, ring_keys: tensor, key_slot: tensor,
    ring_dt: tensor, dt_slot: tensor,
    query: tensor, key: tensor, value: tensor, beta: tensor, dt: tensor, y: tensor,
    a_log: tensor, dt_bias: tensor, MAX_BETA: constexpr,
    Q_STRIDE: constexpr, K_STRIDE: constexpr, V_STRIDE: constexpr,
    BETA_STRIDE: constexpr, DT_STRIDE: constexpr,
    H: constexpr, QH: constexpr, KH: constexpr, VH: constexpr, K: constexpr, V: constexpr,
    BLOCK_K: constexpr, BY_CHANNEL: constexpr, ROWS: constexpr,
    STATE_PAGES: constexpr, PAGE_BYTES: constexpr, RING: constexpr,
) -> None:  # fmt: skip
    """A walker takes ROWS value channels of one head, and puts their updates in the ring itself."""
    let_next_start()
    PARTS: constexpr = (V + ROWS - 1) // ROWS
    DECAYS: constexpr = K if BY_CHANNEL else 1  # to a head
    DT_TILES: constexpr = H if BY_CHANNEL else 1
    DT_ENTRY: constexpr = H * DECAYS // DT_TILES
    has_work, program, pages, span = find_work(
        first_program, first_span, spans, table, H * PARTS, STATE_PAGES
    )
    if not has_work:
        return
    if program >= H * PARTS:
        wait_for_inputs()
        writer = pages, span
        write_entry(key, K_STRIDE, ring_keys, key_slot, writer, KH, K, RING, PAGE_BYTES)
        write_entry(dt, DT_STRIDE, ring_dt, dt_slot, writer, DT_TILES, DT_ENTRY, RING, PAGE_BYTES)
        return

    _, first, start, end, fold_to = span
    head, v = program // PARTS, program % PARTS * ROWS + tl.arange(0, ROWS)
    row, channel, key_head = v[:, None], v[None, :], head // (H // KH)
    k, t = tl.arange(0, BLOCK_K)[None, :], tl.arange(0, SCAN_BLOCK)
    tile = find_tile(states, pages, state_slot + head, V * K, PAGE_BYTES)
    if scales is not None:
        scales = find_tile(scales, pages, scale_slot, H * V, PAGE_BYTES) + head * V
    ring_updates = find_tile(ring_updates, pages, update_slot + head, RING * V, PAGE_BYTES)
    ring_keys = find_tile(ring_keys, pages, key_slot + key_head, RING * K, PAGE_BYTES)
    ring_dt = find_decays(ring_dt, pages, dt_slot, head, H, K, RING, PAGE_BYTES, BY_CHANNEL)
    decay = k if BY_CHANNEL else tl.zeros((), tl.int32)  # which of the head's
    own = head * DECAYS + tl.minimum(decay, DECAYS - 1)
    bias, rate = tl.load(dt_bias + own), 1.0 if a_log is None else tl.exp(tl.load(a_log + own))
    line = tl.arange(0, (BLOCK_K + 31) // 32)[None, :] * 32
    prefetch(tile + tl.minimum(row, V - 1) * K + tl.minimum(line, K - 1))
    inputs = (
        (query + head // (H // QH) * K, Q_STRIDE, k, K),
        (key + key_head * K, K_STRIDE, k, K, ring_keys, K),
        (value + head // (H // VH) * V, V_STRIDE, channel, V, ring_updates, V),
        (beta, BETA_STRIDE, head, H),
        (dt + head * DECAYS, DT_STRIDE, decay, DECAYS, ring_dt, DT_ENTRY),
    )

    wait_for_inputs()
    ahead = load_block(inputs, span, t + first, RING)
    # It blocks until the state has come, so it follows the loads that can overlap that.
    state, scale = open_state(tile, scales, span, row, k, V, K)
    # In a `for`, Triton keeps a second copy of the state for the dots, which spills.
    while first < end:
        queries, keys, given, raw_beta, raw_dt = ahead
        last, position = first + SCAN_BLOCK, t + first
        if last < end:
            ahead = load_block(inputs, span, t + last, RING)
        steps = tl.maximum(softplus(raw_dt + bias) * -rate, LEAST_LOG_DECAY) * LOG2_E
        if BY_CHANNEL:
            recalled, out, overlaps, scores = _by_channel(
                state, scale, scales, keys, queries, steps
            )
        else:
            log_decay = tl.cumsum(steps, 0)
            recalled, out, overlaps, scores = _by_head(
                state, scale, scales, keys, queries, log_decay
            )
        gates = share_of(raw_beta, MAX_BETA), inverse_length(keys)
        updates = _substitute(
            tl.trans(given), recalled, overlaps, gates, start - first, end - first
        )
        scores = tl.where(t[:, None] <= t[None, :], scores, 0.0).to(keys.dtype)
        out = dot(updates, scores, out) * (inverse_length(queries) * K**-0.5)[None, :]
        store_block(y + head * V, H * V, channel, V, span, position, out)
        if first >= fold_to:
            is_new = ((position >= start) & (position < end))[:, None] & (channel < V)
            entries = ring_updates + position[:, None] % RING * V
            tl.store(entries + channel, tl.trans(updates), is_new)

        if last < end:
            if BY_CHANNEL:
                total = tl.sum(steps, 0, keep_dims=True)
                left = _decay(steps, t[:, None] > t[None, :], keys.dtype)
                keys = tl.trans((tl.trans(keys) * left).to(keys.dtype))
            else:
                total = tl.min(log_decay)
                updates = (updates * tl.exp2(total - log_decay)[None, :]).to(keys.dtype)
            exact = dot(updates, keys, state.to(tl.float32) * (scale * tl.exp2(total)))
            state, scale = round_state(exact, last == fold_to, tile, scales, row, k, V, K)
        first = last


@triton.jit
def _substitute(
    given: tensor, recalled: tensor, overlaps: tensor, gates: tl.tuple, first: tensor, end: tensor
) -> tensor:
    """A block's updates, as [channel, token], by forward substitution from place `first` to `end`.

    `given` has the updates before those places, and the values at them.
    """
    share, key_scale = gates
    t, share = tl.arange(0, SCAN_BLOCK), share * key_scale
    errors = (given - recalled * key_scale[None, :]) * share[None, :]
    overlaps = tl.where(t[:, None] < t[None, :], overlaps * -(share * key_scale)[None, :], 0.0)
    overlaps = overlaps.to(given.dtype)
    # Rounded at each use and not in place, or Triton would pass them through shared memory.
    updates = tl.where(t[None, :] < first, given.to(tl.float32), 0.0)
    for place in range(tl.maximum(first, 0), tl.minimum(end, SCAN_BLOCK)):
        found = dot(updates.to(given.dtype), overlaps, errors)
        updates = tl.where(t[None, :] == place, found, updates)
    return updates.to(given.dtype)


@triton.jit
def _by_head(
    state: tensor, scale: tensor, scales: tensor, keys: tensor, queries: tensor, log_decay: tensor
) -> tl.tuple:
    """The keys' and the queries' decayed products with the state, and then with earlier keys.

    The last two are [earlier, later], and hold anything for other pairs.
    """
    since_start = tl.exp2(log_decay)[None, :]
    between = tl.exp2(tl.minimum(log_decay[None, :] - log_decay[:, None], 0.0))
    recalled = read_state(state, scale, scales, keys) * since_start
    out = read_state(state, scale, scales, queries) * since_start
    overlaps, scores = dot(keys, tl.trans(keys)), dot(keys, tl.trans(queries))
    return recalled, out, overlaps * between, scores * between


@triton.jit
def _by_channel(
    state: tensor, scale: tensor, scales: tensor, keys: tensor, queries: tensor, steps: tensor
) -> tl.tuple:
    """The same, where decays must go into the operands. `triton/delta_net_channels.py` says how."""
    DTYPE: constexpr = keys.dtype
    other, token = tl.arange(0, SCAN_BLOCK)[:, None], tl.arange(0, SCAN_BLOCK)[None, :]
    scores, overlaps = dot(keys, tl.trans(queries)), tl.zeros((SCAN_BLOCK, SCAN_BLOCK), tl.float32)
    keys, queries = tl.trans(keys), tl.trans(queries)
    since_start = _decay(steps, other <= token, DTYPE)
    recalled = read_state(state, scale, scales, tl.trans((keys * since_start).to(DTYPE)))
    out = read_state(state, scale, scales, tl.trans((queries * since_start).to(DTYPE)))
    for level in range(_LEVELS):
        cut, parted = (token >> level | 1) << level, (token ^ other) >> level == 1
        decay = _decay(steps, (other <= token) != (other < cut), DTYPE)
        at_cut = (keys * decay).to(DTYPE)
        overlaps = tl.where(parted, dot(tl.trans(at_cut), at_cut), overlaps)
        scores = tl.where(parted, dot(tl.trans(at_cut), (queries * decay).to(DTYPE)), scores)
    return recalled, out, overlaps, scores


@triton.jit
def _decay(steps: tensor, mask: tensor, DTYPE: constexpr) -> tensor:
    """[channel, token]: the decay over the tokens that a token's column of `mask` selects."""
    if not DTYPE.is_fp32():  # the logs are within float16's range, and it is finer than bfloat16
        steps = steps.to(tl.float16)
    return tl.exp2(dot(tl.trans(steps), tl.where(mask, 1.0, 0.0).to(steps.dtype)))

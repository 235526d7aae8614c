"""One token of the gated delta rule: its key and its query read the state and the ring."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from stateline.kernels.triton.common import dot, find_tile, only_if
from stateline.kernels.triton.delta_net_ring import (
    find_decays,
    inverse_length,
    load_token_decay,
    read_ring,
    share_of,
    store_token_decay,
)
from stateline.kernels.triton.pdl import let_next_start, prefetch, wait_for_inputs
from stateline.kernels.triton.spans import load_folds, load_span
from stateline.kernels.triton.state import (
    as_operand,
    dequantize,
    load_scales,
    store_state,
    times_operand,
)

MAX_STRIPS = constexpr(8)  # two columns each, of the narrowest `tl.dot`


@triton.jit(do_not_specialize=["state_slot", "scale_slot", "update_slot", "key_slot", "decay_slot"])
def decode(
    query: tensor, key: tensor, value: tensor, beta: tensor, dt: tensor, y: tensor,
    a_log: tensor, dt_bias: tensor, spans: tensor, table: tensor,
    states: tensor, state_slot: tensor, scales: tensor, scale_slot: tensor,
    ring_updates: tensor, update_slot: tensor,
    ring_keys: tensor, key_slot: tensor, ring_decays: tensor, decay_slot: tensor,
    STATE_PAGES: constexpr, PAGE_BYTES: constexpr,
    Q_STRIDE: constexpr, K_STRIDE: constexpr, V_STRIDE: constexpr,
    BETA_STRIDE: constexpr, DT_STRIDE: constexpr, BY_CHANNEL: constexpr, MAX_BETA: constexpr,
    H: constexpr, QH: constexpr, KH: constexpr, VH: constexpr, K: constexpr, V: constexpr,
    BLOCK_K: constexpr, RING: constexpr, ROWS: constexpr, STRIPS: constexpr, STAGES: constexpr,
) -> None:  # fmt: skip
    """A program takes STRIPS strips, each ROWS value channels, of one head of one sequence.

    Each strip has two columns of the small matrices, the key's and the query's. So the loop is two
    dots on strips that stream through shared memory, with no sum across threads.
    """
    let_next_start()
    part, head = tl.program_id(0), tl.program_id(1)
    row, token, size, position = load_span(spans, tl.program_id(2))
    folded, fold_to = load_folds(spans, tl.program_id(2))
    if size == 0:
        return
    pages, key_head = table + row * STATE_PAGES, head // (H // KH)
    tile = find_tile(states, pages, state_slot + head, V * K, PAGE_BYTES)
    if scales is not None:
        scales = find_tile(scales, pages, scale_slot, H * V, PAGE_BYTES) + head * V
    updates = find_tile(ring_updates, pages, update_slot + head, RING * V, PAGE_BYTES)
    keys = find_tile(ring_keys, pages, key_slot + key_head, RING * K, PAGE_BYTES)
    decays = find_decays(ring_decays, pages, decay_slot, head, H, K, RING, PAGE_BYTES, BY_CHANNEL)

    k, strip = tl.arange(0, BLOCK_K), tl.arange(0, MAX_STRIPS)[None, :]
    first_strip = (part * (STRIPS * ROWS) + tl.arange(0, ROWS))[:, None]
    channel = first_strip + strip * ROWS
    owned = (strip < STRIPS) & (channel < V)
    column = tl.arange(0, 2 * MAX_STRIPS)[None, :]
    read_row = first_strip + column // 2 * ROWS
    written = only_if(folded > 0, (column // 2 < STRIPS) & (read_row < V))
    row_scales = load_scales(scales, read_row, written)
    entry, live, past_keys, left, decay = read_ring(
        keys, decays, folded, position, H, K, BLOCK_K, RING, BY_CHANNEL
    )
    if STRIPS == 1:  # in a small batch, the wait for memory can pass under the kernel before
        line = tl.minimum(tl.arange(0, (BLOCK_K + 31) // 32)[None, :] * 32, K - 1)
        prefetch(tile + tl.minimum(first_strip, V - 1) * K + line)
        prefetch(updates + entry * V + part * ROWS)

    wait_for_inputs()
    query += token * Q_STRIDE + head // (H // QH) * K
    key += token * K_STRIDE + key_head * K
    new_query, new_key = tl.load(query + k, k < K, 0.0), tl.load(key + k, k < K, 0.0)
    # Loaded again, in alternate rows, which is quicker than spreading them over the threads.
    is_key = tl.arange(0, 2 * MAX_STRIPS)[:, None] % 2 == 0
    probes = tl.load(tl.where(is_key, key, query) + k[None, :], (k < K)[None, :], 0.0)
    new_value = tl.load(value + token * V_STRIDE + head // (H // VH) * V + channel, owned, 0.0)
    share = share_of(tl.load(beta + token * BETA_STRIDE + head), MAX_BETA)
    log_decay = load_token_decay(dt + token * DT_STRIDE, a_log, dt_bias, head, k, K, BY_CHANNEL)

    if BY_CHANNEL:  # decays that differ along a dot's sum must go into its operands
        decayed = probes * tl.exp(log_decay)[None, :]
        scores = dot(past_keys, tl.trans(decayed.to(probes.dtype))).to(probes.dtype)
        probes = (decayed * decay).to(probes.dtype)
    else:
        scores = (dot(past_keys, tl.trans(probes)) * left[:, None]).to(probes.dtype)
    operands, probe_scales = as_operand(probes, scales)
    from_state = tl.zeros((ROWS, 2 * MAX_STRIPS), tl.float32)
    from_ring = tl.zeros((ROWS, 2 * MAX_STRIPS), tl.float32)
    for folds in tl.static_range(2):  # two loops, so that the usual one is free of the fold
        if (fold_to > folded) == folds:
            for index in tl.range(STRIPS, num_stages=STAGES):
                v, own = first_strip + index * ROWS, column // 2 == index
                if folds:
                    old_scales = load_scales(scales, v, only_if(folded > 0, v < V))
                cells, in_tile = tile + (v * K + k[None, :]), (v < V) & (k < K)[None, :]
                state = tl.load(cells, only_if(folded > 0, in_tile), 0)
                past = tl.load(updates + (entry[None, :] * V + v), (v < V) & live[None, :], 0.0)
                product = times_operand(state, operands)
                from_state = tl.where(own, product, from_state)
                from_ring = tl.where(own, dot(past, scores), from_ring)
                if folds:
                    weighted = (past * left[None, :]).to(past.dtype)
                    kept = state.to(tl.float32) * dequantize(decay, old_scales)
                    store_state(tile, scales, v, k[None, :], dot(weighted, past_keys, kept), V, K)

    if BY_CHANNEL:
        read = dequantize(from_state * tl.trans(probe_scales), row_scales) + from_ring
    else:
        read = dequantize(from_state * (decay * tl.trans(probe_scales)), row_scales) + from_ring
        read *= tl.exp(log_decay)
    recalled, out = tl.split(tl.reshape(read, (ROWS, MAX_STRIPS, 2)))
    shrink = inverse_length(new_key)
    update = (new_value - recalled * shrink) * (share * shrink)
    out += update * tl.sum(new_query.to(tl.float32) * new_key)
    out *= inverse_length(new_query) * K**-0.5
    tl.store(y + (token * H + head) * V + channel, out, owned)

    # The ring has an entry to spare, so no program is still reading this one.
    newest = position % RING
    tl.store(updates + newest * V + channel, update, owned)
    if part == 0:
        store_token_decay(decays, newest, log_decay, k, H, K)
        tl.store(keys + newest * K + k, new_key, only_if(head % (H // KH) == 0, k < K))

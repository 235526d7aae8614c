"""Verifies drafts in Gated DeltaNet. They go into the ring unfolded, so they can be taken back."""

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
from stateline.kernels.triton.pdl import let_next_start, wait_for_inputs
from stateline.kernels.triton.spans import load_folds, load_span
from stateline.kernels.triton.state import load_state, store_state


@triton.jit(do_not_specialize=["state_slot", "scale_slot", "update_slot", "key_slot", "decay_slot"])
def verify(
    query: tensor, key: tensor, value: tensor, beta: tensor, dt: tensor, y: tensor,
    a_log: tensor, dt_bias: tensor, spans: tensor, table: tensor,
    states: tensor, state_slot: tensor, scales: tensor, scale_slot: tensor,
    ring_updates: tensor, update_slot: tensor,
    ring_keys: tensor, key_slot: tensor, ring_decays: tensor, decay_slot: tensor,
    STATE_PAGES: constexpr, PAGE_BYTES: constexpr,
    Q_STRIDE: constexpr, K_STRIDE: constexpr, V_STRIDE: constexpr,
    BETA_STRIDE: constexpr, DT_STRIDE: constexpr, BY_CHANNEL: constexpr, MAX_BETA: constexpr,
    H: constexpr, QH: constexpr, KH: constexpr, VH: constexpr, K: constexpr, V: constexpr,
    BLOCK_K: constexpr, RING: constexpr, ROWS: constexpr,
) -> None:  # fmt: skip
    """A program keeps ROWS value channels of one head in registers, and goes token by token."""
    let_next_start()
    part, head = tl.program_id(0), tl.program_id(1)
    row, first_token, size, start = load_span(spans, tl.program_id(2))
    folded, fold_to = load_folds(spans, tl.program_id(2))
    if size == 0:
        return
    pages, key_head = table + row * STATE_PAGES, head // (H // KH)
    v, k = part * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK_K)
    tile = find_tile(states, pages, state_slot + head, V * K, PAGE_BYTES)
    if scales is not None:
        scales = find_tile(scales, pages, scale_slot, H * V, PAGE_BYTES) + head * V
    updates = find_tile(ring_updates, pages, update_slot + head, RING * V, PAGE_BYTES)
    keys = find_tile(ring_keys, pages, key_slot + key_head, RING * K, PAGE_BYTES)
    decays = find_decays(ring_decays, pages, decay_slot, head, H, K, RING, PAGE_BYTES, BY_CHANNEL)

    entry, live, past_keys, left, decay = read_ring(
        keys, decays, folded, start, H, K, BLOCK_K, RING, BY_CHANNEL
    )
    state = load_state(tile, scales, v[:, None], k[None, :], folded > 0, V, K)
    past = tl.load(
        updates + (entry[None, :] * V + v[:, None]), (v < V)[:, None] & live[None, :], 0.0
    )
    state = dot((past * left[None, :]).to(past.dtype), past_keys, state * decay)
    wait_for_inputs()
    if fold_to > folded:
        store_state(tile, scales, v[:, None], k[None, :], state, V, K)

    for index in range(size):
        token, newest = first_token + index, (start + index) % RING
        new_query = tl.load(query + token * Q_STRIDE + head // (H // QH) * K + k, k < K, 0.0)
        new_key = tl.load(key + token * K_STRIDE + key_head * K + k, k < K, 0.0)
        new_value = tl.load(value + token * V_STRIDE + head // (H // VH) * V + v, v < V, 0.0)
        share = share_of(tl.load(beta + token * BETA_STRIDE + head), MAX_BETA)
        log_decay = load_token_decay(dt + token * DT_STRIDE, a_log, dt_bias, head, k, K, BY_CHANNEL)

        state *= tl.exp(log_decay)
        shrink = inverse_length(new_key)
        update = (new_value - tl.sum(state * new_key[None, :], 1) * shrink) * (share * shrink)
        state += update[:, None] * new_key[None, :]
        out = tl.sum(state * new_query[None, :], 1) * (inverse_length(new_query) * K**-0.5)
        tl.store(y + (token * H + head) * V + v, out, v < V)

        # The ring has entries to spare, so no program is still reading this one.
        tl.store(updates + newest * V + v, update, v < V)
        if part == 0:
            store_token_decay(decays, newest, log_decay, k, H, K)
            tl.store(keys + newest * K + k, new_key, only_if(head % (H // KH) == 0, k < K))

"""The chunked gated delta rule (Yang, Kautz and Hatamizadeh, 2024).

Within a chunk, each token's update depends on the earlier ones. That triangular system doesn't
involve the state, so all chunks solve theirs at once. The scan that follows keeps the state in
registers, and never writes one between chunks.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from stateline.kernels.triton.common import FOLD, LOG2_E, SCAN_CHUNK, dot, find_tile, only_if
from stateline.kernels.triton.delta_net_channels import LEVELS, weigh_by_channel
from stateline.kernels.triton.delta_net_ring import (
    find_decays,
    inverse_length,
    load_channel_decays,
    log_decay_of,
    read_ring,
    share_of,
)
from stateline.kernels.triton.pdl import let_next_start, wait_for_inputs
from stateline.kernels.triton.spans import load_chunk, load_first_chunk, load_folds, load_span
from stateline.kernels.triton.state import load_state, store_state

MATRICES = constexpr(2)
VECTORS = constexpr(4)
_SLOTS = ["state_slot", "scale_slot", "update_slot", "key_slot", "decay_slot", "first_span"]


@triton.jit
def solve_chunks(
    query: tensor, key: tensor, beta: tensor, dt: tensor, a_log: tensor, dt_bias: tensor,
    spans: tensor, scan_chunk_indices: tensor, matrices: tensor, vectors: tensor,
    decayed: tensor, masks: tensor,
    Q_STRIDE: constexpr, K_STRIDE: constexpr, BETA_STRIDE: constexpr, DT_STRIDE: constexpr,
    H: constexpr, QH: constexpr, KH: constexpr, K: constexpr, BLOCK_K: constexpr,
    BY_CHANNEL: constexpr, MAX_BETA: constexpr,
) -> None:  # fmt: skip
    """Solve one chunk and head's triangular system, with the norms and gates multiplied in.

    One matrix turns the errors of the state's recall into updates, and one turns updates into
    outputs. The scan's other factors go into `vectors` and, if they are BY_CHANNEL, `decayed`.
    """
    head = tl.program_id(0) % H
    span, ordinal = load_chunk(scan_chunk_indices, tl.program_id(0) // H)
    _, first_token, size, start = load_span(spans, span)
    _, fold_to = load_folds(spans, span)
    t, k = tl.arange(0, SCAN_CHUNK), tl.arange(0, BLOCK_K)[None, :]
    first = ordinal * SCAN_CHUNK - start % SCAN_CHUNK
    token, real = first_token + first, (first + t >= 0) & (first + t < size)

    in_head = real[:, None] & (k < K)
    query += token * Q_STRIDE + head // (H // QH) * K
    key += token * K_STRIDE + head // (H // KH) * K
    queries = tl.load(query + (t[:, None] * Q_STRIDE + k), in_head, 0.0)
    keys = tl.load(key + (t[:, None] * K_STRIDE + k), in_head, 0.0)
    raw_beta = tl.load(beta + (token + t) * BETA_STRIDE + head, real, 0.0)
    if not BY_CHANNEL:
        raw_dt = tl.load(dt + (token + t) * DT_STRIDE + head, real, 0.0)
    share = tl.where(real, share_of(raw_beta, MAX_BETA), 0.0)
    if not BY_CHANNEL:
        steps = tl.where(real, log_decay_of(raw_dt, a_log, dt_bias, head), 0.0)
        log_decay = tl.cumsum(steps, 0) * LOG2_E
    key_scale, query_scale = inverse_length(keys), inverse_length(queries) * K**-0.5

    final, block = start + first + t < fold_to, tl.program_id(0).to(tl.int64)
    later, earlier = t[:, None], t[None, :]
    matrices += block * (MATRICES * SCAN_CHUNK * SCAN_CHUNK)
    cell = later * SCAN_CHUNK + earlier
    if BY_CHANNEL:
        scores, overlaps = weigh_by_channel(
            queries, keys, query_scale, key_scale, dt + token * DT_STRIDE + later * DT_STRIDE,
            a_log, dt_bias, masks, decayed + token * (3 * H * K) + (later * H + head) * (3 * K),
            vectors + block * K, head, real, final, K,
        )  # fmt: skip
        tl.store(matrices + SCAN_CHUNK * SCAN_CHUNK + cell, scores.to(keys.dtype))
        overlaps = overlaps * share[:, None]
    else:
        _store_vectors(vectors, block, log_decay, key_scale, query_scale, final)
        gap = tl.where(later >= earlier, log_decay[:, None] - log_decay[None, :], -float("inf"))
        between = tl.exp2(gap)
        scores = dot(queries, tl.trans(keys)) * between * query_scale[:, None]
        tl.store(matrices + SCAN_CHUNK * SCAN_CHUNK + cell, scores.to(keys.dtype))
        overlaps = dot(keys, tl.trans(keys)) * between * (share * key_scale)[:, None]
        overlaps *= key_scale[None, :]
    if keys.dtype == tl.float32:
        inverse = _invert_unit_lower(overlaps)
    else:  # no entry exceeds 2, and float16 has 3 bits more than bfloat16
        inverse = _invert_unit_lower(overlaps.to(tl.float16))
        if MAX_BETA > 1 and keys.dtype == tl.float16:  # such reflections damp no rounding error
            inverse = _refine(inverse, overlaps)
    solver = inverse * key_scale[:, None] * share[None, :]
    tl.store(matrices + cell, solver.to(keys.dtype))


@triton.jit
def _store_vectors(
    vectors: tensor, block: tensor, log_decay: tensor, key_scale: tensor, query_scale: tensor,
    final: tensor,
) -> None:  # fmt: skip
    """Store the scan's factors, where a head has one decay.

    They scale each key's reading of the state, each query's reading, each update's part in the
    state that the chunk leaves, and, repeated, the state before.
    """
    total = tl.min(tl.where(final, log_decay, 0.0), 0, keep_dims=True)
    vectors += block * (VECTORS * SCAN_CHUNK) + tl.arange(0, SCAN_CHUNK)
    tl.store(vectors, key_scale * tl.exp2(log_decay))
    tl.store(vectors + SCAN_CHUNK, query_scale * tl.exp2(log_decay))
    tl.store(
        vectors + 2 * SCAN_CHUNK, tl.where(final, tl.exp2(tl.minimum(total - log_decay, 0.0)), 0.0)
    )
    tl.store(vectors + 3 * SCAN_CHUNK, tl.exp2(total))


@triton.jit
def _invert_unit_lower(matrix: tensor) -> tensor:
    """The inverse of the identity plus what lies below the diagonal of `matrix`.

    Diagonal blocks double in size: [[A, 0], [C, B]] has the inverse [[a, 0], [-b C a, b]], where
    a and b invert A and B. Unlike a power series, this meets no large intermediate values.
    """
    row, column = tl.arange(0, SCAN_CHUNK)[:, None], tl.arange(0, SCAN_CHUNK)[None, :]
    negated = tl.where(row > column, -matrix, 0.0).to(matrix.dtype)
    apart = row ^ column  # its highest bit is the level at which the two first share a block
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, negated, 0.0)).to(matrix.dtype)
    for level in range(1, LEVELS):
        corners = dot(dot(inverse, negated).to(matrix.dtype), inverse)
        inverse = tl.where(apart >> level == 1, corners.to(matrix.dtype), inverse)
    return inverse


@triton.jit
def _refine(inverse: tensor, matrix: tensor) -> tensor:
    """One Newton step on a float16 result of `_invert_unit_lower`, towards float32's `matrix`."""
    row, column = tl.arange(0, SCAN_CHUNK)[:, None], tl.arange(0, SCAN_CHUNK)[None, :]
    lower = tl.where(row > column, matrix, 0.0)
    high = lower.to(tl.float16)
    product = dot(
        high, inverse, dot((lower - high).to(tl.float16), inverse, inverse.to(tl.float32))
    )
    residual = tl.where(row == column, 1.0, 0.0) - product
    return dot(inverse, residual.to(tl.float16), inverse.to(tl.float32))


@triton.jit(do_not_specialize=_SLOTS)
def scan(
    query: tensor, key: tensor, value: tensor, y: tensor, matrices: tensor, vectors: tensor,
    decayed: tensor, spans: tensor, table: tensor, first_span: tensor,
    states: tensor, state_slot: tensor, scales: tensor, scale_slot: tensor,
    ring_updates: tensor, update_slot: tensor,
    ring_keys: tensor, key_slot: tensor, ring_decays: tensor, decay_slot: tensor,
    STATE_PAGES: constexpr, PAGE_BYTES: constexpr,
    Q_STRIDE: constexpr, K_STRIDE: constexpr, V_STRIDE: constexpr,
    H: constexpr, QH: constexpr, KH: constexpr, VH: constexpr, K: constexpr, V: constexpr,
    BLOCK_K: constexpr, RING: constexpr, BY_CHANNEL: constexpr, ROWS: constexpr, STAGES: constexpr,
) -> None:  # fmt: skip
    """A program walks ROWS value channels of one head through one span.

    Tokens run along the columns, so that each dot's left operand is already in registers.
    """
    head, span = tl.program_id(1), first_span + tl.program_id(2)
    row, first_token, size, start = load_span(spans, span)
    folded, fold_to = load_folds(spans, span)
    pages, key_head = table + row * STATE_PAGES, head // (H // KH)
    channel = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    v, k, t = channel[:, None], tl.arange(0, BLOCK_K)[None, :], tl.arange(0, SCAN_CHUNK)

    tile = find_tile(states, pages, state_slot + head, V * K, PAGE_BYTES)
    if scales is not None:
        scales = find_tile(scales, pages, scale_slot, H * V, PAGE_BYTES) + head * V
    ring = find_tile(ring_updates, pages, update_slot + head, RING * V, PAGE_BYTES)
    entry, live, past_keys, left, decay = read_ring(
        find_tile(ring_keys, pages, key_slot + key_head, RING * K, PAGE_BYTES),
        find_decays(ring_decays, pages, decay_slot, head, H, K, RING, PAGE_BYTES, BY_CHANNEL),
        folded, start, H, K, BLOCK_K, RING, BY_CHANNEL,
    )  # fmt: skip
    state = load_state(tile, scales, v, k, folded > 0, V, K)
    past = tl.load(ring + (entry[None, :] * V + v), (v < V) & live[None, :], 0.0)
    state = dot((past * left[None, :]).to(past.dtype), past_keys, state * decay)

    query, key = query + head // (H // QH) * K, key + key_head * K
    value, y = value + head // (H // VH) * V, y + head * V
    block = load_first_chunk(spans, span) * H + head
    matrices += block * (MATRICES * SCAN_CHUNK * SCAN_CHUNK)
    FACTORS: constexpr = K if BY_CHANNEL else VECTORS * SCAN_CHUNK
    vectors += block * FACTORS
    cell = t[:, None] * SCAN_CHUNK + t[None, :]
    updates = tl.zeros((ROWS, SCAN_CHUNK), past.dtype)
    for first in tl.range(-(start % SCAN_CHUNK), size, SCAN_CHUNK, num_stages=STAGES):
        token, real = first_token + first, (first + t >= 0) & (first + t < size)
        in_key, in_value = real[:, None] & (k < K), real[None, :] & (v < V)
        if BY_CHANNEL:
            at = decayed + (token * H + head) * (3 * K) + (t[:, None] * (3 * H * K) + k)
            queries, keys = tl.load(at, in_key, 0.0), tl.load(at + K, in_key, 0.0)
        else:
            queries = tl.load(query + token * Q_STRIDE + (t[:, None] * Q_STRIDE + k), in_key, 0.0)
            keys = tl.load(key + token * K_STRIDE + (t[:, None] * K_STRIDE + k), in_key, 0.0)
        values = tl.load(value + token * V_STRIDE + (t[None, :] * V_STRIDE + v), in_value, 0.0)
        solver = tl.load(matrices + cell)
        if BY_CHANNEL:
            key_scale = tl.full((SCAN_CHUNK,), 1.0, tl.float32)
            query_scale, kept = key_scale, tl.load(vectors + k, k < K, 0.0)
        else:
            key_scale, query_scale = tl.load(vectors + t), tl.load(vectors + SCAN_CHUNK + t)
            weight = tl.load(vectors + 2 * SCAN_CHUNK + t)
            kept = tl.load(vectors + 3 * SCAN_CHUNK + tl.arange(0, ROWS) % SCAN_CHUNK)
        vectors += H * FACTORS

        rounded = state.to(keys.dtype)
        errors = values - dot(rounded, tl.trans(keys)) * key_scale[None, :]
        out = dot(rounded, tl.trans(queries)) * query_scale[None, :]
        exact = dot(errors.to(keys.dtype), tl.trans(solver))
        updates = exact.to(keys.dtype)
        # Loaded last, or in float32 the operands would overflow a small card's shared memory.
        scores = tl.load(matrices + SCAN_CHUNK * SCAN_CHUNK + cell)
        matrices += H * MATRICES * SCAN_CHUNK * SCAN_CHUNK
        out = dot(updates, tl.trans(scores), out)
        if BY_CHANNEL:
            state = dot(updates, tl.load(at + 2 * K, in_key, 0.0), state * kept)
        else:
            state = dot((exact * weight[None, :]).to(keys.dtype), keys, state * kept[:, None])
        tl.store(y + token * (H * V) + (t[None, :] * (H * V) + v), out.to(keys.dtype), in_value)
    if fold_to > folded:
        store_state(tile, scales, v, k, state, V, K)

    # The tokens from `fold_to` on are all in the last chunk.
    position = ((start + size - 1) // SCAN_CHUNK * SCAN_CHUNK + t)[None, :]
    in_tail = (position >= tl.maximum(start, fold_to)) & (position < start + size)
    tl.store(ring + (position % RING * V + v), updates, in_tail & (v < V))


@triton.jit
def prepare_gates(
    beta: tensor, dt: tensor, a_log: tensor, dt_bias: tensor,
    spans: tensor, scan_chunk_indices: tensor, vectors: tensor,
    BETA_STRIDE: constexpr, DT_STRIDE: constexpr, H: constexpr, MAX_BETA: constexpr,
    HEADS: constexpr,
) -> None:  # fmt: skip
    """Compute the first four `Factors` of cuda/delta_net_solve.cuh, for HEADS of a chunk."""
    let_next_start()
    span, ordinal = load_chunk(scan_chunk_indices, tl.program_id(0))
    _, first_token, size, start = load_span(spans, span)
    _, fold_to = load_folds(spans, span)
    head = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None]
    t = tl.arange(0, SCAN_CHUNK)[None, :]
    index = ordinal * SCAN_CHUNK - start % SCAN_CHUNK + t
    token, real = first_token + index, (head < H) & (index >= 0) & (index < size)
    wait_for_inputs()

    share = share_of(tl.load(beta + token * BETA_STRIDE + head, real, 0.0), MAX_BETA)
    raw_dt = tl.load(dt + token * DT_STRIDE + head, real, 0.0)
    steps = log_decay_of(raw_dt, a_log, dt_bias, tl.minimum(head, H - 1))
    log_decay = tl.cumsum(tl.where(real, steps, 0.0), 1) * LOG2_E
    final = start + index < fold_to
    total = tl.min(tl.where(final, log_decay, 0.0), 1, keep_dims=True)
    weight = tl.where(final, tl.exp2(tl.minimum(total - log_decay, 0.0)), 0.0)

    vectors += (tl.program_id(0).to(tl.int64) * H + head) * (VECTORS * SCAN_CHUNK) + t
    tl.store(vectors, log_decay, head < H)
    tl.store(vectors + SCAN_CHUNK, tl.where(real, share, 0.0), head < H)
    tl.store(vectors + 2 * SCAN_CHUNK, weight, head < H)
    tl.store(vectors + 3 * SCAN_CHUNK, tl.exp2(total), head < H)


@triton.jit(do_not_specialize=["key_slot", "decay_slot", "first_span"])
def fill_ring(
    key: tensor, dt: tensor, a_log: tensor, dt_bias: tensor,
    spans: tensor, table: tensor, first_span: tensor,
    ring_keys: tensor, key_slot: tensor, ring_decays: tensor, decay_slot: tensor,
    STATE_PAGES: constexpr, PAGE_BYTES: constexpr, K_STRIDE: constexpr, DT_STRIDE: constexpr,
    H: constexpr, KH: constexpr, K: constexpr, BLOCK_K: constexpr, RING: constexpr,
    BY_CHANNEL: constexpr,
) -> None:  # fmt: skip
    """Put the keys and decays of a span's tokens from `fold_to` on into the ring."""
    head, span = tl.program_id(0), first_span + tl.program_id(1)
    row, first_token, size, start = load_span(spans, span)
    _, fold_to = load_folds(spans, span)
    pages, key_head = table + row * STATE_PAGES, head // (H // KH)
    position, k = (fold_to + tl.arange(0, FOLD))[:, None], tl.arange(0, BLOCK_K)[None, :]
    token, entry = first_token + position - start, position % RING
    new = (position >= start) & (position < start + size)

    keys = find_tile(ring_keys, pages, key_slot + key_head, RING * K, PAGE_BYTES) + entry * K
    in_key = only_if(head % (H // KH) == 0, new & (k < K))
    tl.store(keys + k, tl.load(key + token * K_STRIDE + key_head * K + k, in_key), in_key)

    decays = find_decays(ring_decays, pages, decay_slot, head, H, K, RING, PAGE_BYTES, BY_CHANNEL)
    dt += token * DT_STRIDE
    if BY_CHANNEL:
        log_decay = load_channel_decays(dt, a_log, dt_bias, head, k, new & (k < K), K)
        tl.store(decays + entry * K + k, log_decay, new & (k < K))
    else:
        log_decay = log_decay_of(tl.load(dt + head, new, 0.0), a_log, dt_bias, head)
        tl.store(decays + entry * H, log_decay, new)

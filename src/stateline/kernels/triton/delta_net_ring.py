"""The parts of the gated delta rule that decoding and prefill share.

H heads each keep a state of V value channels by K key channels. Queries, keys and values have
QH, KH and VH heads. A token has one decay for a head or, BY_CHANNEL, one for each key channel.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from stateline.kernels.interface import recurrent
from stateline.kernels.triton.common import LOG2_E, RING_BLOCK, find_tile, softplus

L2_EPS = constexpr(recurrent.L2_EPS)
LEAST_LOG_DECAY = constexpr(recurrent.LEAST_LOG_DECAY)


@triton.jit
def log_decay_of(dt: tensor, a_log: tensor, dt_bias: tensor, head: tensor) -> tensor:
    log_decay = -softplus(dt.to(tl.float32) + tl.load(dt_bias + head))
    if a_log is not None:
        log_decay *= tl.exp(tl.load(a_log + head))
    return log_decay


@triton.jit
def load_channel_decays(
    dt: tensor, a_log: tensor, dt_bias: tensor, head: tensor, k: tensor, real: tensor, K: constexpr
) -> tensor:
    """The log decays of a head's channels `k`, or zeros. `dt` points to some tokens' rows."""
    channel = head * K + k
    x = tl.load(dt + channel, real, 0.0).to(tl.float32) + tl.load(dt_bias + channel, k < K, 0.0)
    rate = 1.0 if a_log is None else tl.exp(tl.load(a_log + channel, k < K, 0.0))
    return tl.where(real, tl.maximum(_softplus_by_series(x) * -rate, LEAST_LOG_DECAY), 0.0)


@triton.jit
def _softplus_by_series(x: tensor) -> tensor:
    """Half the instructions of `softplus`, for K times the decays: log(1 + s) is 2 atanh(z)."""
    small = tl.exp2(tl.abs(x) * -LOG2_E)
    z = small / (small + 2)
    series = 2 / 11
    for power in tl.static_range(9, 0, -2):
        series = z * z * series + 2 / power
    return tl.maximum(x, 0) + z * series


@triton.jit
def load_token_decay(
    dt: tensor, a_log: tensor, dt_bias: tensor, head: tensor, k: tensor,
    K: constexpr, BY_CHANNEL: constexpr,
) -> tensor:  # fmt: skip
    """One token's log decay: a scalar, or one for each of `k`."""
    if BY_CHANNEL:
        log_decay = load_channel_decays(dt, a_log, dt_bias, head, k, k < K, K)
    else:
        log_decay = log_decay_of(tl.load(dt + head), a_log, dt_bias, head)
    return log_decay


@triton.jit
def store_token_decay(
    log_decays: tensor, entry: tensor, log_decay: tensor, k: tensor, H: constexpr, K: constexpr
) -> None:
    if len(log_decay.shape):
        tl.store(log_decays + entry * K + k, log_decay, k < K)
    else:
        tl.store(log_decays + entry * H, log_decay)


@triton.jit
def find_decays(
    ring: tensor, pages: tensor, slot: tensor, head: tensor,
    H: constexpr, K: constexpr, RING: constexpr, PAGE_BYTES: constexpr, BY_CHANNEL: constexpr,
) -> tensor:  # fmt: skip
    """The address of a head's log decays in the ring's first entry."""
    if BY_CHANNEL:
        log_decays = find_tile(ring, pages, slot + head, RING * K, PAGE_BYTES)
    else:
        log_decays = find_tile(ring, pages, slot, RING * H, PAGE_BYTES) + head
    return log_decays


@triton.jit
def share_of(beta: tensor, MAX_BETA: constexpr) -> tensor:
    """How much of its error a token corrects."""
    return tl.sigmoid(beta.to(tl.float32)) * MAX_BETA


@triton.jit
def inverse_length(x: tensor) -> tensor:
    wide = x.to(tl.float32)
    return tl.rsqrt(tl.sum(wide * wide, len(x.shape) - 1) + L2_EPS)


@triton.jit
def read_ring(
    keys: tensor, log_decays: tensor, first: tensor, last: tensor,
    H: constexpr, K: constexpr, BLOCK_K: constexpr, RING: constexpr, BY_CHANNEL: constexpr,
) -> tl.tuple:  # fmt: skip
    """One head's entries from position `first` to `last`.

    Returns their indices, which are live, their keys, and what is left at `last` of each one's
    update and of the state before them. Decays BY_CHANNEL go into the keys, and not the updates.
    """
    position, k = first + tl.arange(0, RING_BLOCK), tl.arange(0, BLOCK_K)[None, :]
    entry, live = position % RING, position < last
    past_keys = tl.load(keys + entry[:, None] * K + k, live[:, None] & (k < K), 0.0)
    if BY_CHANNEL:
        log_decay = tl.load(log_decays + entry[:, None] * K + k, live[:, None] & (k < K), 0.0)
    else:
        log_decay = tl.load(log_decays + entry * H, live, 0.0)
    total = tl.sum(log_decay, 0, keep_dims=BY_CHANNEL)
    left = tl.exp(total - tl.cumsum(log_decay, 0))
    if BY_CHANNEL:
        past_keys, left = (past_keys * left).to(past_keys.dtype), tl.full(live.shape, 1, tl.float32)
    return entry, live, past_keys, left, tl.exp(total)

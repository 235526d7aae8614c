"""The parts of the gated delta rule that decoding and prefill share.

H heads each keep a state of V value channels by K key channels. Queries, keys and values have
QH, KH and VH heads.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from stateline.kernels.interface import recurrent
from stateline.kernels.triton.common import RING_BLOCK, softplus

L2_EPS = constexpr(recurrent.L2_EPS)


@triton.jit
def log_decay_of(dt: tensor, a_log: tensor, dt_bias: tensor, head: tensor) -> tensor:
    log_decay = -softplus(dt.to(tl.float32) + tl.load(dt_bias + head))
    if a_log is not None:
        log_decay *= tl.exp(tl.load(a_log + head))
    return log_decay


@triton.jit
def inverse_length(x: tensor) -> tensor:
    wide = x.to(tl.float32)
    return tl.rsqrt(tl.sum(wide * wide, len(x.shape) - 1) + L2_EPS)


@triton.jit
def read_ring(
    keys: tensor, log_decays: tensor, first: tensor, last: tensor,
    H: constexpr, K: constexpr, BLOCK_K: constexpr, RING: constexpr,
) -> tl.tuple:  # fmt: skip
    """One head's entries from position `first` to `last`.

    Returns their indices, which are live, their keys, and what is left at `last` of each one's
    update and of the state before them.
    """
    position, k = first + tl.arange(0, RING_BLOCK), tl.arange(0, BLOCK_K)[None, :]
    entry, live = position % RING, position < last
    past_keys = tl.load(keys + entry[:, None] * K + k, live[:, None] & (k < K), 0.0)
    log_decay = tl.load(log_decays + entry * H, live, 0.0)
    total = tl.sum(log_decay)
    return entry, live, past_keys, tl.exp(total - tl.cumsum(log_decay, 0)), tl.exp(total)
